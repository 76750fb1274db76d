"""Train a two-tower retriever on a sharded film table, then serve it as a plain module in one process.

    python examples/two_tower.py

One tower turns the films that a user liked into a query, and the other turns a film into a candidate. Both read the
same table. The data is MovieLens (Harper and Konstan, 2015).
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
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MeanMetric

from lightning_shard import ShardedEmbeddingStrategy, consolidate, top_k

PADDING = 0  # films are numbered from 1
TOP = 20


class TwoTower(L.LightningModule):
    def __init__(self, films: int, width: int = 32, negatives: int = 512) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.films, self.negatives = films, negatives
        self.film = nn.Embedding(films + 1, width, padding_idx=PADDING)
        nn.init.normal_(self.film.weight[1:], std=0.05)
        self.query_tower = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.recall = MeanMetric()

    def forward(self, history: Tensor) -> Tensor:
        """[users, films liked] → [users, width]"""
        lengths = (history != PADDING).sum(1, keepdim=True)
        return self.query_tower(self.film(history).sum(1) / lengths.clamp(min=1))

    def recommend(self, history: Tensor, count: int = TOP) -> Tensor:
        """For each user, the best films that are not in their history."""
        return best_unseen(self(history), self.film, history, count)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        history, target = batch
        sampled = torch.randint(1, self.films + 1, (self.negatives,), device=self.device)
        # No result is used until all three lookups are made, so they share one round between the ranks.
        positive, negatives, query = self.film(target), self.film(sampled), self(history)
        wrong = (query @ negatives.T).masked_fill(sampled == target[:, None], -torch.inf)
        scores = torch.cat([(query * positive).sum(1, keepdim=True), wrong], dim=1)  # [users, 1 + negatives]
        loss = -scores.log_softmax(1)[:, 0].mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        history, held_out = batch
        self.recall.update(recall(self.recommend(history), held_out))
        self.log("recall", self.recall, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=0.05)


def best_unseen(queries: Tensor, table: nn.Embedding, history: Tensor, count: int = TOP) -> Tensor:
    """Each rank scores its own rows, so neither the table nor the scores are ever whole."""
    seen = nn.functional.pad(history, (0, 1), value=PADDING)
    return top_k(queries, table, min(count, table.num_embeddings - 1), exclude=seen)[1]


def recall(recommended: Tensor, held_out: Tensor) -> Tensor:
    """For each user, the share of their held-out films that was recommended."""
    real = held_out != PADDING
    found = (held_out[:, :, None] == recommended[:, None, :]).any(2) & real
    return found.sum(1) / real.sum(1)


def split_by_user(ratings: Ratings) -> list[tuple[Tensor, Tensor]]:
    """For each user who gave five films four stars or more: those films, with a random fifth held out."""
    liked = np.random.default_rng(0).permutation(np.flatnonzero(ratings.stars >= 4))
    liked = liked[ratings.user[liked].argsort(kind="stable")]
    by_user = torch.from_numpy(ratings.film[liked] + 1).split(np.bincount(ratings.user[liked]).tolist())
    return [(films[len(films) // 5 :], films[: len(films) // 5]) for films in by_user if len(films) >= 5]


class GuessTheFilm(Dataset):
    """Each liked film is a target, to be found from a random sample of the same user's other films."""

    def __init__(self, histories: list[Tensor], sample_size: int = 16) -> None:
        self.histories, self.sample_size = [history.numpy() for history in histories], sample_size
        self.targets = [(user, place) for user, history in enumerate(histories) for place in range(len(history))]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.int64]:
        user, place = self.targets[index]
        history = self.histories[user]
        others = (place + np.random.randint(1, len(history), self.sample_size)) % len(history)
        return history[others], history[place]


def pad(users: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [pad_sequence(list(films), batch_first=True, padding_value=PADDING) for films in zip(*users, strict=True)]


def popularity_recall(users: list[tuple[Tensor, Tensor]], films: int) -> float:
    """The baseline: recommend the most liked films to everyone."""
    likes = torch.cat([history for history, _ in users]).bincount(minlength=films + 1).float()
    table = nn.Embedding.from_pretrained(likes[:, None])
    metric = MeanMetric(sync_on_compute=False)
    for history, held_out in DataLoader(users, 128, collate_fn=pad):
        metric.update(recall(best_unseen(torch.ones(len(history), 1), table, history), held_out))
    return float(metric.compute())


def serve(file: Path, history: Tensor, titles: list[str]) -> None:
    """No Trainer, strategy or process group: an ordinary checkpoint, loaded into the ordinary class."""
    model = TwoTower.load_from_checkpoint(file).eval()
    with torch.inference_mode():
        recommended = model.recommend(history[None], count=5)[0]
    for heading, films in ("Someone who liked", history), ("may also like", recommended):
        print(heading, *(titles[film - 1] for film in films), sep="\n  ")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a ratings.csv, ratings.dat or u.data (default: 100,004 ratings)")
    parser.add_argument("--devices", type=int, default=2, help="CPU ranks (default: 2)")
    parser.add_argument("--epochs", type=int, default=4, help="(default: 4)")
    parser.add_argument("--output", type=Path, help="keep the consolidated model in this .ckpt file")
    args = parser.parse_args(argv)
    try:
        ratings = load_ratings(args.data)
    except RatingsError as error:
        parser.error(str(error))
    if not (users := split_by_user(ratings)):
        parser.error(f"No user in {args.data} gave five films four stars or more.")

    warnings.filterwarnings("ignore", ".*does not have many workers")  # the data is already in memory
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch has deprecated
    trainer = L.Trainer(
        strategy=ShardedEmbeddingStrategy(tables={"film": {"sharding": "row_wise"}}),
        accelerator="cpu",
        devices=args.devices,
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    # Each rank draws its own samples. The model starts from rank 0's values all the same.
    torch.manual_seed(trainer.local_rank)
    np.random.seed(trainer.local_rank)
    training = DataLoader(GuessTheFilm([history for history, _ in users]), 256, shuffle=True)
    trainer.fit(TwoTower(len(ratings.titles)), training, DataLoader(users, 128, collate_fn=pad))

    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(trainer.strategy.broadcast(scratch)) / "sharded.ckpt"
        trainer.save_checkpoint(directory, weights_only=True)  # on every rank, as each writes its own shard
        if trainer.is_global_zero:
            baseline = popularity_recall(users, len(ratings.titles))
            print(f"Recall@{TOP}: {trainer.callback_metrics['recall']:.3f} (most popular films: {baseline:.3f})")
            file = args.output or Path(scratch) / "model.ckpt"
            consolidate(directory, file)
            serve(file, users[-1][0][:5], ratings.titles)


if __name__ == "__main__":
    main()
