"""The MovieLens recommender in a hand-written loop, under Lightning Fabric.

    python examples/fabric_loop.py
    python examples/fabric_loop.py --checkpoint run.ckpt --epochs 1
    python examples/fabric_loop.py --checkpoint run.ckpt --epochs 2 --devices 3    # resumes

The data is MovieLens (Harper and Konstan, 2015). Only Fabric's `strategy` knows about sharding.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import lightning as L
import torch
from movielens import make_loaders
from ratings import RatingsError, load_ratings
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAUROC

from lightning_shard.fabric import ShardedEmbeddingStrategy


class Recommender(nn.Module):
    def __init__(self, users: int, films: int, width: int = 16) -> None:
        super().__init__()
        self.user = nn.Embedding(users, width)
        self.film = nn.Embedding(films, width)
        nn.init.normal_(self.user.weight, std=0.05)
        nn.init.normal_(self.film.weight, std=0.05)
        self.head = nn.Sequential(nn.Linear(3 * width, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, user: Tensor, film: Tensor) -> Tensor:
        taste, traits = self.user(user), self.film(film)  # [batch, width] each
        return self.head(torch.cat([taste, traits, taste * traits], dim=1)).squeeze(1)


def train_epoch(fabric: L.Fabric, model: nn.Module, optimizer: torch.optim.Optimizer, batches: DataLoader) -> None:
    for user, film, liked in batches:
        optimizer.zero_grad()
        fabric.backward(nn.functional.binary_cross_entropy_with_logits(model(user, film), liked.float()))
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()


@torch.no_grad()
def auroc_of(model: nn.Module, batches: DataLoader) -> float:
    """Each rating counts once, although the ranks may get unequal numbers of them."""
    auroc = BinaryAUROC()
    for user, film, liked in batches:
        auroc.update(model(user, film).sigmoid(), liked)
    return auroc.compute().item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a ratings.csv, ratings.dat or u.data (default: 100,004 ratings)")
    parser.add_argument("--devices", type=int, default=2, help="CPU ranks (default: 2)")
    parser.add_argument("--epochs", type=int, default=2, help="in all, with those of the checkpoint (default: 2)")
    parser.add_argument("--checkpoint", type=Path, help="where to save after each epoch. If it exists, the run resumes")
    args = parser.parse_args(argv)
    try:
        ratings = load_ratings(args.data)
    except RatingsError as error:
        parser.error(str(error))

    # Without `sharding` the planner chooses, and it would not split tables as small as these.
    strategy = ShardedEmbeddingStrategy(tables={"*": {"sharding": "row_wise"}})
    fabric = L.Fabric(strategy=strategy, accelerator="cpu", devices=args.devices)
    fabric.launch()
    torch.manual_seed(0)
    with fabric.init_module():  # no rank builds a whole table
        model = Recommender(ratings.user_count, len(ratings.titles))
    model, optimizer = fabric.setup(model, torch.optim.Adagrad(model.parameters(), lr=0.03))
    training, validation = fabric.setup_dataloaders(*make_loaders(ratings, batch_size=256))

    state = {"model": model, "optimizer": optimizer, "epoch": 0}
    if args.checkpoint is not None and args.checkpoint.exists():
        fabric.load(args.checkpoint, state)
    while state["epoch"] < args.epochs:
        train_epoch(fabric, model, optimizer, training)
        state["epoch"] += 1
        fabric.print(f"Epoch {state['epoch']}: validation AUROC {auroc_of(model, validation):.3f}")
        if args.checkpoint is not None:
            fabric.save(args.checkpoint, state)


if __name__ == "__main__":
    main()
