"""Predict whether a user will like a film, with the user and film tables sharded over two ranks.

    python examples/movielens.py
    python examples/movielens.py --data ml-32m/ratings.csv
    python examples/movielens.py --table-dtype bf16
    python examples/movielens.py --output model.pt

The data is MovieLens (Harper and Konstan, 2015). The model is a plain LightningModule: only the Trainer's `strategy`
knows about sharding.
"""

import argparse
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import lightning as L
import torch
from ratings import Ratings, RatingsError, load_ratings
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import BinaryAUROC
from torchmetrics.functional.classification import binary_auroc

from lightning_shard import ShardedEmbeddingStrategy


class Recommender(L.LightningModule):
    def __init__(self, users: int, films: int, width: int = 16) -> None:
        super().__init__()
        self.user = nn.Embedding(users, width)
        self.film = nn.Embedding(films, width)
        nn.init.normal_(self.user.weight, std=0.05)
        nn.init.normal_(self.film.weight, std=0.05)
        self.head = nn.Sequential(nn.Linear(3 * width, 32), nn.ReLU(), nn.Linear(32, 1))
        self.auroc = BinaryAUROC()

    def forward(self, user: Tensor, film: Tensor) -> Tensor:
        taste, traits = self.user(user), self.film(film)  # [batch, width] each
        return self.head(torch.cat([taste, traits, taste * traits], dim=1)).squeeze(1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        user, film, liked = batch
        loss = nn.functional.binary_cross_entropy_with_logits(self(user, film), liked.float())
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        user, film, liked = batch
        self.auroc.update(self(user, film).sigmoid(), liked)
        self.log("auroc", self.auroc, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=0.03)


def make_loaders(ratings: Ratings, batch_size: int) -> tuple[DataLoader, DataLoader]:
    """A film is liked at four stars or more. A random tenth of the ratings is held out."""
    samples = TensorDataset(*map(torch.from_numpy, (ratings.user, ratings.film, ratings.stars >= 4)))
    training, validation = random_split(samples, [0.9, 0.1], torch.Generator().manual_seed(0))
    return DataLoader(training, batch_size, shuffle=True), DataLoader(validation, 4 * batch_size)


@torch.no_grad()
def score_saved(file: Path, ratings: Ratings, batches: DataLoader) -> float:
    """The AUROC of a saved state dict, in this process alone and without the strategy."""
    model = Recommender(ratings.user_count, len(ratings.titles))
    model.load_state_dict(torch.load(file))
    scores, labels = zip(*((model(user, film).sigmoid(), liked) for user, film, liked in batches), strict=True)
    return binary_auroc(torch.cat(scores), torch.cat(labels)).item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a ratings.csv, ratings.dat or u.data (default: 100,004 ratings)")
    parser.add_argument("--devices", type=int, default=2, help="CPU ranks (default: 2)")
    parser.add_argument("--epochs", type=int, default=2, help="(default: 2)")
    parser.add_argument("--batch-size", type=int, default=256, help="ratings a rank a step (default: 256)")
    parser.add_argument("--table-dtype", choices=["bf16"], help="store the tables at half size (default: float32)")
    parser.add_argument("--output", type=Path, help="where to keep the model's state dict (default: a temporary file)")
    args = parser.parse_args(argv)
    if args.output is not None and (args.output.is_dir() or not args.output.parent.is_dir()):
        parser.error(f"--output needs the name of a file in a folder that exists, not {args.output}")
    try:
        ratings = load_ratings(args.data)
    except RatingsError as error:
        parser.error(str(error))

    warnings.filterwarnings("ignore", ".*does not have many workers")  # the data is already in memory
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch has deprecated
    torch.manual_seed(0)
    model = Recommender(ratings.user_count, len(ratings.titles))
    # Without `sharding` the planner chooses, and it would not split tables as small as these.
    options = {"sharding": "row_wise", "dtype": args.table_dtype}
    trainer = L.Trainer(
        strategy=ShardedEmbeddingStrategy(tables={"user": options, "film": options}),
        accelerator="cpu",
        devices=args.devices,
        max_epochs=args.epochs,
        callbacks=[L.pytorch.callbacks.TQDMProgressBar()],  # the same bar, whether or not `rich` is installed
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    training, validation = make_loaders(ratings, args.batch_size)
    trainer.fit(model, training, validation)
    if trainer.is_global_zero:
        with tempfile.TemporaryDirectory() as folder:
            file = args.output or Path(folder) / "model.pt"
            torch.save(model.state_dict(), file)  # whole tables: the other ranks send their rows
            print(f"AUROC of the saved model, in one process: {score_saved(file, ratings, validation):.3f}")
        print(f"Validation AUROC: {trainer.callback_metrics['auroc']:.3f}")


if __name__ == "__main__":
    main()
