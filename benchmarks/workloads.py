"""The models and ids that the step benchmarks run."""

import time
from dataclasses import dataclass
from functools import cache

import lightning as L
import numpy as np
import torch
from torch import nn

from tests.ranks import rank

CRITEO = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)
WARM_UP, STEPS = 10, 40
LEARNING_RATE = 0.05


@dataclass(frozen=True)
class Workload:
    rows: tuple[int, ...]
    batch: int = 2048
    lengths: tuple[int, ...] | int = 1  # ids a bag
    skew: float = 1.05
    width: int = 64
    shuffled: bool = True  # otherwise ids are sorted by frequency

    def batches(self, count=WARM_UP + STEPS, seed=0):
        """For each step, one [batch, length] tensor of ids a table, and the labels."""
        generator = np.random.default_rng([rank(), seed])
        lengths = [self.lengths] * len(self.rows) if isinstance(self.lengths, int) else self.lengths
        ids = []
        for number, (rows, length) in enumerate(zip(self.rows, lengths, strict=True)):
            drawn = np.searchsorted(_zipf(rows, self.skew), generator.random((count, self.batch, length)))
            ids.append(
                torch.from_numpy(np.random.default_rng(number).permutation(rows)[drawn] if self.shuffled else drawn)
            )
        labels = torch.from_numpy(generator.integers(2, size=(count, self.batch))).float()
        return [([table[step] for table in ids], labels[step]) for step in range(count)]

    def head(self):
        return nn.Sequential(nn.Linear(len(self.rows) * self.width, 16), nn.ReLU(), nn.Linear(16, 1))


@cache
def _zipf(rows, skew):
    cumulative = np.cumsum(np.arange(1, rows + 1, dtype=np.float64) ** -skew)
    return cumulative / cumulative[-1]


WORKLOADS = {
    "criteo": Workload(tuple(min(rows, 1_000_000) for rows in CRITEO)),
    "multi_hot": Workload((500_000,) * 8, batch=1024, lengths=20),
    "uniform": Workload((500_000,) * 8, skew=0.0),
    "small": Workload((200_000,) * 8, batch=256),
    "wide": Workload((20_000,) * 150, batch=512, width=32),
}


def loss_of(head, features, labels):
    return nn.functional.binary_cross_entropy_with_logits(head(features).squeeze(1), labels)


class Model(L.LightningModule):
    def __init__(self, workload, device="meta"):
        super().__init__()
        bags = (nn.EmbeddingBag(rows, workload.width, mode="sum", sparse=True, device=device) for rows in workload.rows)
        self.tables, self.head = nn.ModuleList(bags), workload.head()

    def forward(self, ids, labels):
        return loss_of(
            self.head, torch.cat([table(own) for table, own in zip(self.tables, ids, strict=True)], 1), labels
        )

    def training_step(self, batch):
        return self(*batch)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=LEARNING_RATE)


class Collection(Model):
    """The same model on TorchRec's `EmbeddingBagCollection`. It takes the batches of `as_jagged`."""

    def __init__(self, workload, device="meta"):
        from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

        super().__init__(workload)
        configs = [
            EmbeddingBagConfig(name=f"t{number}", num_embeddings=rows, embedding_dim=workload.width)
            for number, rows in enumerate(workload.rows)
        ]
        self.tables = EmbeddingBagCollection(configs, device=torch.device(device))

    def forward(self, ids, labels):
        return loss_of(self.head, self.tables(ids).values(), labels)


class Clock(L.Callback):
    """Times whole steps, from the end of one to the end of the next."""

    def __init__(self):
        self.ticks = []

    def on_train_batch_end(self, *_):
        self.tick()

    def tick(self):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ticks.append(time.perf_counter())

    def milliseconds(self, last=STEPS):
        return float(np.median(np.diff(self.ticks)[WARM_UP - 1 :][-last:])) * 1e3
