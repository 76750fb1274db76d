"""A model with every kind of table, built in any of the ways that defer its memory."""

import lightning as L
import torch
from torch import nn

from lightning_shard import KeyedEmbedding, KeyedEmbeddingBag
from tests.keyed.models import crowded, hashed
from tests.models import everywhere, fit

TABLES = ["item", "tags", "peaks", "user", "words"]


class Scaled(nn.Embedding):
    def forward(self, input):
        return super().forward(input) * 2


class Catalog(L.LightningModule):
    def __init__(self, how="plainly", capacity=128, films=50):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        if how != "late":
            with torch.device("meta" if how == "meta" else "cpu"):
                self.configure_model()

    def configure_model(self):
        if hasattr(self, "item"):
            return
        self.item = Scaled(self.hparams.films, 8, padding_idx=0)
        self.tags = nn.EmbeddingBag(30, 5, mode="mean")
        self.peaks = nn.EmbeddingBag(30, 3, mode="max", padding_idx=2)
        self.user = KeyedEmbedding(self.hparams.capacity, 7, padding_key=-1, max_idle_steps=2)
        self.words = KeyedEmbeddingBag(self.hparams.capacity, 4, mode="sum", min_count=2)
        self.head = nn.Sequential(nn.Linear(8 + 5 + 3 + 7 + 4, 8), nn.BatchNorm1d(8))
        self.out = nn.Linear(8, self.hparams.films)
        self.out.weight = self.item.weight

    def forward(self, ids):
        bags = [self.tags(ids % 30), self.peaks(ids % 30), self.words(hashed(ids % 40))]
        return self.out(self.head(torch.cat([self.item(ids[:, 0] % 50), self.user(hashed(ids[:, 1])), *bags], 1)))

    def training_step(self, ids):
        return nn.functional.cross_entropy(self(ids), ids[:, 2] % 50)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.1)


def catalog_batch(rank, step):
    return torch.randint(200, (8, 3), generator=torch.Generator().manual_seed(100 * step + rank))


def save_catalog(path):
    """Returns the state dict."""
    with crowded():
        trainer = fit(Catalog(), everywhere("row_wise") | {"item": {"sharding": "column_wise"}}, 6, catalog_batch)
    trainer.save_checkpoint(path)
    return {key: value.numpy() for key, value in trainer.strategy.full_state_dict().items()}
