"""A model with keyed tables, and batches of hashed ids that keep bringing new ones."""

import warnings
from contextlib import contextmanager

import lightning as L
import torch
from torch import nn

from lightning_shard import KeyedEmbedding, KeyedEmbeddingBag
from tests.models import OPTIMIZERS

LEAST, MOST = -(2**63), 2**63 - 1
SPECIAL = torch.tensor([LEAST, MOST, -1, 0, 1, 2**40, -(2**40)])


def hashed(ids):
    """The first few ids are the awkward keys."""
    return torch.where(ids < len(SPECIAL), SPECIAL[ids % len(SPECIAL)], ids * 0x2545F4914F6CDD1D)


def keyed_batch(rank, step):
    generator = torch.Generator().manual_seed(1000 * step + rank)

    def draw(*shape):
        hot = torch.randint(20, shape, generator=generator)
        drifting = torch.randint(150, shape, generator=generator) + 25 * step
        return hashed(torch.where(torch.rand(shape, generator=generator) < 0.4, hot, drifting))

    size = 12 + rank
    lengths = torch.randint(5, (size,), generator=generator)
    return {
        "user": draw(size),
        "item": draw(size, 3),
        "tags": draw(int(lengths.sum())),
        "offsets": lengths.cumsum(0) - lengths,
        "country": torch.randint(7, (size,), generator=generator),
        "target": torch.randn(size, generator=generator),
    }


class Keyed(L.LightningModule):
    def __init__(self, optimizer="adagrad", capacity=96, mode="mean", extra=None, **options):
        super().__init__()
        torch.manual_seed(0)
        self.make_optimizer, self.extra = OPTIMIZERS.get(optimizer, optimizer), extra
        self.user = KeyedEmbedding(capacity, 6, **options)
        self.item = KeyedEmbedding(capacity, 6, padding_key=-1, seed=1, **options)
        self.tags = KeyedEmbeddingBag(capacity, 5, mode=mode, padding_key=0, init="uniform(-1, 1)", **options)
        self.country = nn.Embedding(7, 6, sparse=options.get("sparse", False))
        self.head = nn.Linear(6 * 4 + 5, 1)

    def forward(self, batch):
        user, item, country = self.user(batch["user"]), self.item(batch["item"]), self.country(batch["country"])
        parts = [user, item.mean(1), country, self.tags(batch["tags"], batch["offsets"])]
        again = self.user(batch["item"][:, 0])  # in a second round
        return self.head(torch.cat([*parts, again * user], 1)).squeeze(1)

    def loss(self, batch):
        loss = (self(batch).float() - batch["target"]).square().mean() / 4
        return loss + self.extra(self, batch) if self.extra else loss

    def training_step(self, batch):
        return self.loss(batch)

    validation_step = training_step

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def as_dict(table):
    keys, rows = table.items()
    assert len(keys.unique()) == len(keys)
    return dict(zip(keys.tolist(), rows, strict=True))


@contextmanager
def crowded():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*too small for its keys")
        yield
