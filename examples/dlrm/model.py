"""The Deep Learning Recommendation Model (Naumov and others, 2019), as a plain LightningModule."""

from itertools import pairwise

import lightning as L
import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.classification import BinaryAUROC

from lightning_shard import KeyedEmbedding, RowWiseAdagrad

from .criteo import COUNTS, DISTINCT_IDS, MISSING


class NormalisedEntropy(Metric):
    """Log loss over that of always predicting the click rate. Below 1, the model has learned something."""

    higher_is_better = False
    loss: Tensor
    clicks: Tensor
    samples: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("loss", torch.tensor(0.0, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("clicks", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("samples", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, logits: Tensor, clicked: Tensor) -> None:
        self.loss += nn.functional.binary_cross_entropy_with_logits(logits, clicked.float(), reduction="sum")
        self.clicks += clicked.sum()
        self.samples += len(clicked)

    def compute(self) -> Tensor:
        rate = self.clicks / self.samples
        return (self.loss / self.samples / (torch.special.entr(rate) + torch.special.entr(1 - rate))).float()


def mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


class DLRM(L.LightningModule):
    """Predicts a click from 13 counts and 26 ids.

    Args:
        width: The width of every table.
        rows: For each of the 26 features, the rows that its ids are hashed into.
        max_rows: A cap on the rows of each table. Unset, no cap.
        bottom: The hidden widths of the network that reads the counts.
        top: The hidden widths of the network that reads the interactions.
        learning_rate: Of row-wise Adagrad, which trains the whole model.
        keyed: Give each raw hash a row of its own, in keyed tables whose capacities are `rows`.
    """

    def __init__(
        self,
        width: int = 64,
        rows: tuple[int, ...] = tuple(max(count, 1000) for count in DISTINCT_IDS),  # few ids should seldom collide
        max_rows: int | None = None,
        bottom: tuple[int, ...] = (512, 256),
        top: tuple[int, ...] = (512, 256),
        learning_rate: float = 0.01,
        keyed: bool = False,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.width, self.learning_rate, self.keyed = width, learning_rate, keyed
        self.rows = [count if max_rows is None else min(count, max_rows) for count in rows]
        if len(self.rows) != len(DISTINCT_IDS) or min(self.rows) < 2:
            raise ValueError(f"`rows` and `max_rows` must give 26 tables of at least 2 rows, not {self.rows}.")
        vectors = 1 + len(self.rows)
        self.register_buffer("pairs", torch.triu_indices(vectors, vectors, offset=1), persistent=False)
        self.bottom = mlp(COUNTS, *bottom, width)
        top = (width + self.pairs.shape[1], *top)
        self.top = nn.Sequential(mlp(*top), nn.Linear(top[-1], 1))
        self.tables = nn.ModuleList()
        self.auroc = BinaryAUROC(thresholds=500)  # binned, so that its memory does not grow with the data
        self.entropy = NormalisedEntropy()

    def configure_model(self) -> None:
        """Tables built here take no memory until they are sharded, so no rank ever holds a whole one."""
        if self.tables:  # Lightning calls this before every fit, validate, test and predict
            return
        for feature, rows in enumerate(self.rows):
            if self.keyed:
                self.tables.append(KeyedEmbedding(rows, self.width, init="normal(std=0.02)", seed=feature, sparse=True))
            else:
                self.tables.append(nn.Embedding(rows, self.width, sparse=True))
                nn.init.normal_(self.tables[-1].weight, std=0.02)

    def forward(self, counts: Tensor, ids: Tensor) -> Tensor:
        # No result is used until all 26 tables are called, so they share one round between the ranks.
        # An empty field is a key like any other, or else row 0.
        embedded = [
            table(column if self.keyed else torch.where(column == MISSING, 0, 1 + column % (rows - 1)))
            for table, rows, column in zip(self.tables, self.rows, ids.T, strict=True)
        ]
        dense = self.bottom(counts.clamp(min=0).log1p())
        vectors = torch.stack([dense, *embedded], dim=1)  # [batch, 27, width]
        interactions = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]  # [batch, 27 × 26 / 2]
        return self.top(torch.cat([dense, interactions], dim=1)).squeeze(1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        clicked, counts, ids = batch
        loss = nn.functional.binary_cross_entropy_with_logits(self(counts, ids), clicked.float())
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        clicked, counts, ids = batch
        logits = self(counts, ids).float()
        self.auroc.update(logits.sigmoid(), clicked)
        self.entropy.update(logits, clicked)
        self.log_dict({"auroc": self.auroc, "normalised_entropy": self.entropy}, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return RowWiseAdagrad(self.parameters(), lr=self.learning_rate)
