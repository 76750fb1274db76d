"""Train DLRM on Criteo's click logs.

python -m examples.dlrm fit --config examples/dlrm/laptop.yaml
python -m examples.dlrm fit --config examples/dlrm/laptop.yaml --data.train 'logs/day_*.gz' --data.val logs/last.gz
"""

import warnings

from lightning.pytorch.cli import LightningCLI

from .data import Criteo
from .model import DLRM


def main(argv: list[str] | None = None) -> LightningCLI:
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch has deprecated
    warnings.filterwarnings("ignore", ".*tensorboardX")  # logging to CSV will do
    cli = LightningCLI(DLRM, Criteo, args=argv)
    metrics = cli.trainer.callback_metrics
    if cli.trainer.is_global_zero and "auroc" in metrics:
        print(f"Validation AUROC: {metrics['auroc']:.3f}, normalised entropy: {metrics['normalised_entropy']:.3f}")
    return cli


if __name__ == "__main__":
    main()
