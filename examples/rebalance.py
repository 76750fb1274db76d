"""Start with both busy tables on one rank, and let `Rebalance` spread the load while training goes on.

python examples/rebalance.py
"""

import warnings

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_shard import Rebalance, ShardedEmbeddingStrategy

ROWS = 20_000
IDS_A_BAG = {"clicks": 40, "views": 40, "city": 1, "device": 1}


class Ranker(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleDict({name: nn.EmbeddingBag(ROWS, 32) for name in IDS_A_BAG})
        self.head = nn.Linear(len(IDS_A_BAG) * 32, 1)

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        bags = [table(batch[name]) for name, table in self.tables.items()]  # [batch, 32] each
        return (self.head(torch.cat(bags, dim=1)) - 1).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=0.05)


def main() -> None:
    warnings.filterwarnings("ignore", ".*does not have many workers")  # the data is already in memory
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch has deprecated
    torch.manual_seed(0)
    batches = [{name: torch.randint(ROWS, (256, ids)) for name, ids in IDS_A_BAG.items()} for _ in range(80)]
    strategy = ShardedEmbeddingStrategy(
        tables={
            "tables.clicks": {"sharding": "table_wise", "ranks": [0]},
            "tables.views": {"sharding": "table_wise", "ranks": [0]},
            "tables.*": {"sharding": "table_wise", "ranks": [1]},
        }
    )
    trainer = L.Trainer(
        strategy=strategy,
        callbacks=[Rebalance(every_n_steps=10, horizon=1000)],
        accelerator="cpu",
        devices=2,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Ranker(), DataLoader(batches, batch_size=None))  # prints the plan that it starts from
    if trainer.is_global_zero:
        print(f"\nAfter rebalancing:\n{strategy.plan}")


if __name__ == "__main__":
    main()
