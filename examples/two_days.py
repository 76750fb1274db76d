"""The whole cycle: train on Monday, serve, train on Tuesday, and send the server only what has changed.

    python examples/two_days.py
    python examples/two_days.py --data ml-32m/ratings.csv --output run

The data is MovieLens (Harper and Konstan, 2015). "Monday" is the older nine tenths of the liked films, and "Tuesday"
the rest. The tables are keyed, so Tuesday's new users and films need no larger model.
"""

import argparse
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import lightning as L
import numpy as np
import torch
from ratings import Ratings, RatingsError, load_ratings
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_shard import (
    KeyedEmbedding,
    ShardedEmbeddingStrategy,
    WarmStart,
    apply_changes,
    consolidate,
    export_changes,
    load_from_checkpoint,
    load_quantized,
    top_k,
)

TOP = 20


class Retriever(L.LightningModule):
    def __init__(self, users: int, films: int, width: int = 32) -> None:
        super().__init__()
        self.save_hyperparameters()
        # Meta tables never exist whole on a rank, nor as floats under `load_quantized`.
        self.user = KeyedEmbedding(users, width, init="normal(std=0.05)", seed=0, device="meta")
        self.film = KeyedEmbedding(films, width, init="normal(std=0.05)", seed=1, device="meta")

    def training_step(self, pairs: Tensor) -> Tensor:
        """`pairs` is [batch, 2]: a user and a film that they liked. The batch's other films are the wrong answers."""
        taste, traits = self.user(pairs[:, 0]), self.film(pairs[:, 1])
        repeats = (pairs[:, 1] == pairs[:, 1:]).sum(1)
        scores = taste @ traits.T - repeats.log()  # so that a popular film counts as one wrong answer, like any other
        return nn.functional.cross_entropy(scores, torch.arange(len(pairs), device=self.device))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=0.05)

    def recommend(self, users: Tensor, seen: list[Tensor]) -> Tensor:
        """[users, TOP]: the keys of the best films that each has not seen."""
        return top_k(self.user(users), self.film, min(TOP, self.film.capacity), exclude=seen)[1]


def split(ratings: Ratings) -> list[Tensor]:
    """The pairs with four stars or more: Monday's, Tuesday's, and a random tenth of both that is held out."""
    order = np.argsort(ratings.time, kind="stable")
    pairs = torch.from_numpy(np.stack([ratings.user, ratings.film], axis=1)[order[ratings.stars[order] >= 4]])
    is_held_out = torch.randperm(len(pairs), generator=torch.Generator().manual_seed(0)) % 10 == 0
    is_monday = torch.arange(len(pairs)) < 0.9 * len(pairs)
    return [pairs[is_monday & ~is_held_out], pairs[~is_monday & ~is_held_out], pairs[is_held_out]]


def train(model: Retriever, day: Tensor, devices: int, callbacks: list[L.Callback]) -> L.Trainer:
    trainer = L.Trainer(
        # Without `tables` the planner chooses, and it would not split tables as small as these.
        strategy=ShardedEmbeddingStrategy(tables={"*": {"sharding": "row_wise"}}),
        accelerator="cpu",
        devices=devices,
        max_epochs=3,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(day, batch_size=256, shuffle=True))
    return trainer


@torch.inference_mode()
def recall(model: Retriever, known: Tensor, held_out: Tensor) -> float:
    """The share of the held-out pairs whose film is recommended to their user."""
    users, user_of_pair = held_out[:, 0].unique(return_inverse=True)
    by_user = known[known[:, 0].argsort()]
    starts, stops = (torch.searchsorted(by_user[:, 0].contiguous(), users, right=right) for right in (False, True))
    recommended = model.recommend(users, [by_user[start:stop, 1] for start, stop in zip(starts, stops, strict=True)])
    return (recommended[user_of_pair] == held_out[:, 1:]).any(1).float().mean().item()


def full_load(checkpoint: Path, quantize: str | None, sizes: tuple[int, int]) -> tuple[Retriever, Path]:
    """A server's model, and the file that it came from."""
    file = checkpoint.with_suffix(f".{quantize or 'float32'}.safetensors")
    consolidate(checkpoint, file, quantize)
    if quantize is None:
        return load_from_checkpoint(Retriever, checkpoint).eval(), file
    return load_quantized(Retriever(*sizes), file), file


def serve(folder: Path, sizes: tuple[int, int], known: Tensor, held_out: Tensor) -> None:
    """Nothing in here needs the other ranks."""
    monday, tuesday = folder / "monday.ckpt", folder / "tuesday.ckpt"
    print(f"\n{'':8} {'KiB':^18} {f'Recall@{TOP}':^27}")
    print(f"{'Rows':8} {'full':>8} {'changes':>8} {'Monday':>8} {'patched':>8} {'fresh':>8}")
    for quantize in (None, "int8", "int4"):
        server, _ = full_load(monday, quantize, sizes)
        recalls = [recall(server, known, held_out)]

        changes = folder / f"changes.{quantize or 'float32'}.safetensors"
        export_changes(monday, tuesday, changes, quantize)
        apply_changes(server, changes)

        fresh, full = full_load(tuesday, quantize, sizes)
        recalls += recall(server, known, held_out), recall(fresh, known, held_out)
        kibs = (f"{file.stat().st_size / 1024:8,.0f}" for file in (full, changes))
        print(f"{quantize or 'float32':8}", *kibs, *(f"{value:8.4f}" for value in recalls))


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
        parser.error(f"{args.data} has too few ratings of four stars or more for two days.")

    warnings.filterwarnings("ignore", ".*does not have many workers")  # the data is already in memory
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch has deprecated
    torch.manual_seed(0)
    sizes = 2 * ratings.user_count, 2 * len(ratings.titles)  # at half load, nearly every key finds room
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.output or Path(scratch)  # for a save and a warm start, rank 0's path counts
        train(Retriever(*sizes), monday, args.devices, []).save_checkpoint(folder / "monday.ckpt")
        trainer = train(Retriever(*sizes), tuesday, args.devices, [WarmStart(folder / "monday.ckpt")])
        trainer.save_checkpoint(folder / "tuesday.ckpt")
        if trainer.is_global_zero:
            serve(folder, sizes, torch.cat([monday, tuesday]), held_out)


if __name__ == "__main__":
    main()
