"""Train on one day's ratings, go on the next day with more users and films, and then serve the model.

    python examples/two_days.py
    python examples/two_days.py --data ml-32m/ratings.csv --output run

The data is MovieLens (Harper and Konstan, 2015). "Monday" is the older half of the ratings and "Tuesday" the newer.
Users and films are numbered as they first appear, so Tuesday's tables are Monday's with more rows.
"""

import argparse
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import torch
from ratings import Ratings, RatingsError, load_ratings
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import binary_auroc

from lightning_shard import (
    ShardedEmbeddingStrategy,
    WarmStart,
    consolidate,
    load_from_checkpoint,
    load_quantized,
    read_table,
)


class Recommender(L.LightningModule):
    def __init__(self, users: int, films: int, width: int = 32) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.head = nn.Sequential(nn.Linear(3 * width, 32), nn.ReLU(), nn.Linear(32, 1))

    def configure_model(self) -> None:
        """Tables that are built here never exist whole on a rank, nor as floats under `load_quantized`."""
        if not hasattr(self, "user"):
            self.user = nn.Embedding(self.hparams.users, self.hparams.width)
            self.film = nn.Embedding(self.hparams.films, self.hparams.width)
            nn.init.normal_(self.user.weight, std=0.05)
            nn.init.normal_(self.film.weight, std=0.05)

    def forward(self, user: Tensor, film: Tensor) -> Tensor:
        taste, traits = self.user(user), self.film(film)  # [batch, width] each
        return self.head(torch.cat([taste, traits, taste * traits], dim=1)).squeeze(1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        user, film, liked = batch
        return nn.functional.binary_cross_entropy_with_logits(self(user, film), liked.float())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=0.03)


def split(ratings: Ratings) -> list[TensorDataset]:
    """Monday, Tuesday, and a random tenth of both that is held out. A film is liked at four stars or more."""
    order = np.argsort(ratings.time, kind="stable")
    user, film = (torch.from_numpy(pd.factorize(ids[order])[0]) for ids in (ratings.user, ratings.film))
    liked, place = torch.from_numpy(ratings.stars[order] >= 4), torch.arange(len(order))
    is_held_out = torch.randperm(len(order), generator=torch.Generator().manual_seed(0)) % 10 == 0
    is_monday = place < len(order) // 2
    parts = (is_monday & ~is_held_out, ~is_monday & ~is_held_out, is_held_out)
    return [TensorDataset(user[part], film[part], liked[part]) for part in parts]


def train(model: Recommender, day: TensorDataset, devices: int, callbacks: list[L.Callback]) -> L.Trainer:
    trainer = L.Trainer(
        # Without `tables` the planner chooses, and it would not split tables as small as these.
        strategy=ShardedEmbeddingStrategy(tables={"*": {"sharding": "row_wise"}}),
        accelerator="cpu",
        devices=devices,
        max_epochs=1,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(day, batch_size=256, shuffle=True))
    return trainer


def serve(checkpoint: Path, held_out: TensorDataset) -> None:
    """Nothing in here needs the other ranks."""
    user, film, liked = held_out.tensors
    floats = load_from_checkpoint(Recommender, checkpoint).eval()
    print(f"\n{'Rows':8} {'File, KiB':>9} {'AUROC':>8}")
    for kind in ("float32", "int8", "int4"):
        file = checkpoint.with_name(f"{kind}.safetensors")
        consolidate(checkpoint, file, quantize=None if kind == "float32" else kind)
        model = floats if kind == "float32" else load_quantized(Recommender(**floats.hparams), file)
        with torch.inference_mode():
            auroc = binary_auroc(model(user, film).sigmoid(), liked)
        print(f"{kind:8} {file.stat().st_size / 1024:9,.0f} {auroc:8.5f}")
    films = read_table(checkpoint, "film")
    print(f"\nFor a nearest-neighbour index: {len(films):,} films of width {films.shape[1]}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a ratings.csv, ratings.dat or u.data (default: 100,004 ratings)")
    parser.add_argument("--devices", type=int, default=2, help="CPU ranks (default: 2)")
    parser.add_argument("--output", type=Path, help="a folder for the checkpoints and exports (default: keep none)")
    args = parser.parse_args(argv)
    try:
        ratings = load_ratings(args.data)
    except RatingsError as error:
        parser.error(str(error))
    monday, tuesday, held_out = split(ratings)
    if not (len(monday) and len(tuesday)):
        parser.error(f"{args.data} has too few ratings for two days.")

    warnings.filterwarnings("ignore", ".*does not have many workers")  # the data is already in memory
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch has deprecated
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.output or Path(scratch)  # for a save and a warm start, rank 0's path counts
        users, films = (int(ids.max()) + 1 for ids in monday.tensors[:2])
        train(Recommender(users, films), monday, args.devices, []).save_checkpoint(folder / "monday.ckpt")

        grown = Recommender(ratings.user_count, len(ratings.titles))
        trainer = train(grown, tuesday, args.devices, [WarmStart(folder / "monday.ckpt")])
        trainer.save_checkpoint(folder / "tuesday.ckpt")
        if trainer.is_global_zero:
            serve(folder / "tuesday.ckpt", held_out)


if __name__ == "__main__":
    main()
