"""Predict the film that a user rates next, with self-attention and a full softmax over a sharded table.

    python examples/next_item.py
    python examples/next_item.py --devices 1    # the same figures

The output layer is tied to the film table, and the loss is plain `F.cross_entropy`. No rank ever holds the whole table
or a whole row of scores. The data is MovieLens (Harper and Konstan, 2015).
"""

import argparse
import warnings
from collections.abc import Sequence

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from ratings import Ratings, load_ratings
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import MetricCollection
from torchmetrics.retrieval import RetrievalNormalizedDCG, RetrievalRecall

from lightning_shard import ShardedEmbeddingStrategy, top_k

PADDING = 0  # films are numbered from 1
LENGTH, BATCH, TOP, HELD_OUT = 20, 64, 10, 3  # films in a window, windows in a step of all ranks; the last ones a user

Case = tuple[int, Tensor, Tensor]  # its number, all that a user has rated so far, and what they rated next


class NextItem(L.LightningModule):
    def __init__(self, films: int, width: int = 32) -> None:
        super().__init__()
        self.film = nn.Embedding(films + 1, width, padding_idx=PADDING)
        nn.init.normal_(self.film.weight[1:], std=0.05)
        self.position = nn.Parameter(torch.zeros(LENGTH, width))
        self.attention = nn.TransformerEncoderLayer(width, 2, 2 * width, 0, "gelu", batch_first=True, norm_first=True)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, films + 1)
        self.head.weight = self.film.weight
        self.metrics = ranking_metrics()

    def forward(self, films: Tensor) -> Tensor:
        """[users, LENGTH] → [users, LENGTH, width]: at each place, a query for the next film."""
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, self.device, self.position.dtype)
        return self.norm(self.attention(self.film(films) + self.position, mask, is_causal=True))

    def training_step(self, windows: Tensor) -> Tensor:
        scores = self.head(self(windows[:, :-1])).flatten(0, 1)  # [users × LENGTH, films], never worked out whole
        targets = windows[:, 1:].flatten()
        # Padding counts in the divisor, so that the mean of the ranks' losses does not depend on their number.
        loss = F.cross_entropy(scores, targets, ignore_index=PADDING, reduction="sum") / len(targets)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor, Tensor, Tensor]) -> None:
        numbers, seen, recent, target = batch
        last = (recent != PADDING).sum(1) - 1
        queries = self(recent)[torch.arange(len(last)), last]
        _, best = top_k(queries, self.film, TOP, bias=self.head.bias, exclude=seen)
        record(self.metrics, numbers, best, target)

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self.metrics.compute(), sync_dist=True)
        self.metrics.reset()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01, eps=1e-6)


def ranking_metrics(**options: bool) -> MetricCollection:
    return MetricCollection({"recall": RetrievalRecall(**options), "ndcg": RetrievalNormalizedDCG(**options)})


def record(metrics: MetricCollection, numbers: Tensor, best: Tensor, target: Tensor) -> None:
    """`best` is each case's top ten of all films, so a target that is not among them counts as a miss."""
    order = torch.arange(TOP, 0, -1.0, device=best.device).expand_as(best)
    metrics.update(order, best == target[:, None], numbers[:, None].expand_as(best))


def padded(films: Tensor, length: int) -> Tensor:
    return F.pad(films, (0, length - len(films)), value=PADDING)


def split_in_time(ratings: Ratings) -> tuple[list[Tensor], list[Case]]:
    """Windows of each user's earlier films to train on, and their last films to predict."""
    order = np.lexsort((ratings.time, ratings.user))
    users = torch.from_numpy(ratings.film[order] + 1).split(np.bincount(ratings.user).tolist())
    starts = [(films[:-HELD_OUT], start) for films in users for start in range(0, len(films) - HELD_OUT - 1, LENGTH)]
    windows = [padded(films[start : start + LENGTH + 1], LENGTH + 1) for films, start in starts]
    pairs = [(films[:place], films[place]) for films in users for place in range(-HELD_OUT, 0)]
    return windows, [(number, *pair) for number, pair in enumerate(pairs)]


def collate(cases: list[Case]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    numbers, histories, targets = zip(*cases, strict=True)
    seen = F.pad(pad_sequence(list(histories), batch_first=True, padding_value=PADDING), (0, 1), value=PADDING)
    recent = torch.stack([padded(history[-LENGTH:], LENGTH) for history in histories])
    return torch.tensor(numbers), seen, recent, torch.stack(targets)


def popularity(windows: list[Tensor], cases: DataLoader, films: int) -> dict[str, Tensor]:
    """The baseline: the most rated films that the user has not seen. It is a table of width 1."""
    counts = torch.stack(windows)[:, 1:].flatten().bincount(minlength=films + 1).float()[:, None]
    metrics = ranking_metrics(sync_on_compute=False)
    for numbers, seen, _, target in cases:
        record(metrics, numbers, top_k(torch.ones(len(seen), 1), counts, TOP, exclude=seen)[1], target)
    return metrics.compute()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=2, choices=[1, 2, 4, 8], help="CPU ranks (default: 2)")
    parser.add_argument("--epochs", type=int, default=3, help="(default: 3)")
    args = parser.parse_args(argv)
    ratings = load_ratings()
    films, (windows, cases) = len(ratings.titles), split_in_time(ratings)

    warnings.filterwarnings("ignore", ".*does not have many workers")  # the data is already in memory
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch has deprecated
    trainer = L.Trainer(
        strategy=ShardedEmbeddingStrategy(tables={"film": {"queries_per_sample": LENGTH}}, batch_size=BATCH),
        accelerator="cpu",
        devices=args.devices,
        max_epochs=args.epochs,
        check_val_every_n_epoch=args.epochs,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    torch.manual_seed(0)
    # However many ranks there are, a step has the same windows.
    sampler = DistributedSampler(windows, trainer.world_size, trainer.local_rank, drop_last=True)
    training = DataLoader(windows, BATCH // trainer.world_size, sampler=sampler, drop_last=True)
    validation = DataLoader(cases, 128, collate_fn=collate)
    trainer.fit(NextItem(films), training, validation)
    if trainer.is_global_zero:
        baseline = popularity(windows, validation, films)
        for name, label in ("recall", "Recall"), ("ndcg", "NDCG"):
            print(f"{label}@{TOP}: {trainer.callback_metrics[name]:.4f} (most popular films: {baseline[name]:.4f})")


if __name__ == "__main__":
    main()
