"""A small model with every kind of lookup, its data, and the oracle: one process that trains it in plain torch."""

from functools import partial

import lightning as L
import torch
from torch import nn

from lightning_shard import RowWiseAdagrad, ShardedEmbeddingStrategy
from tests.ranks import device_of, hardware, rank, world

SHARDINGS = ["table_wise", "row_wise", "column_wise", "table_row_wise", "grid", "data_parallel"]
LAYOUTS = [{"sharding": "row_wise"}, {"sharding": "column_wise"}, {"sharding": "row_wise", "storage": "host"}]
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.2),
    "momentum": partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adagrad": partial(torch.optim.Adagrad, lr=0.1, eps=1e-3),
    "adamw": partial(torch.optim.AdamW, lr=0.02, eps=1e-3, weight_decay=0.1),
    "row_wise": partial(RowWiseAdagrad, lr=0.1, eps=1e-3),
}


class Zoo(L.LightningModule):
    def __init__(self, optimizer="adagrad", sparse=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.make_optimizer = OPTIMIZERS.get(optimizer, optimizer)
        self.user = nn.Embedding(37, 10, sparse=sparse)
        self.item = nn.Embedding(53, 64, padding_idx=3, sparse=sparse)
        self.bias = nn.Embedding(2, 1, sparse=sparse)
        self.bags = nn.ModuleDict(
            {
                "tags": nn.EmbeddingBag(41, 8, mode="mean", padding_idx=0, sparse=sparse),
                "history": nn.EmbeddingBag(211, 8, mode="sum", sparse=sparse),
            }
        )
        self.head = nn.Sequential(nn.Linear(10 + 64 + 1 + 8 + 8, 5), nn.Tanh(), nn.Linear(5, 1))

    def forward(self, batch):
        parts = [
            self.user(batch["user"]),
            self.item(batch["item"]),
            self.bias(batch["user"] % 2),
            self.bags["tags"](batch["tags"], batch["offsets"]),
            self.bags["history"](batch["history"]),
        ]
        parts[1] = parts[1].mean(1)
        parts[4] = parts[4] / 4
        return self.head(torch.cat(parts, 1)).squeeze(1)

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch).to(batch["target"].dtype), batch["target"])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def zoo_batch(rank, step, size=None):
    """Ranks have batches of different sizes."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    size = size or 4 + rank
    draw = partial(torch.randint, generator=generator)
    lengths = draw(5, (size,))
    return {
        "user": draw(37, (size,)),
        "item": draw(53, (size, 3), dtype=torch.int32),
        "tags": draw(41, (int(lengths.sum()),)),
        "offsets": lengths.cumsum(0) - lengths,
        "history": draw(211, (size, 16)),
        "target": torch.randn(size, generator=generator),
    }


class Batches:
    """A sized loader that Lightning leaves as it is."""

    def __init__(self, batches):
        self.batches = list(batches)

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def loader(steps, make_batch=zoo_batch, first=0):
    return Batches(make_batch(rank(), step) for step in range(first, first + steps))


def everywhere(sharding, **options):
    return {"*": {"sharding": sharding, **options}}


def make_trainer(tables=None, strategy=None, classes=(L.Trainer, ShardedEmbeddingStrategy), **options):
    defaults = {
        "accelerator": hardware().device,
        "devices": world(),
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": any(
            isinstance(c, L.pytorch.callbacks.Checkpoint) for c in options.get("callbacks", ())
        ),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    strategy, options = strategy or {}, defaults | options
    if hardware().device == "cuda":  # Lightning's own choice would be NCCL, and a GPU for each rank
        places = [device_of(index) for index in range(options["devices"])]
        strategy = {"parallel_devices": places, "process_group_backend": hardware().backend} | strategy
        options["devices"] = 1
    return classes[0](strategy=classes[1](tables, **strategy), **options)


def fit(model, tables=None, steps=4, make_batch=zoo_batch, strategy=None, **options):
    trainer = make_trainer(tables, strategy, **options)
    trainer.fit(model, loader(steps, make_batch))
    return trainer


def train_plainly(model, steps=4, make_batch=zoo_batch, *, sizes=None, accumulate=1, before_step=None, first=0):
    """Train on the mean of the ranks' losses. `sizes` has the count of ranks at each step."""
    configured = model.configure_optimizers()
    optimizer = configured["optimizer"] if isinstance(configured, dict) else configured
    for step in range(steps):
        size = sizes[step] if sizes else world()
        loss = sum(model.loss(make_batch(other, first + step)) for other in range(size)) / size
        (loss / accumulate).backward()
        if (step + 1) % accumulate == 0 or step == steps - 1:
            if before_step:
                before_step(model, step)
            with torch.sparse.check_sparse_tensor_invariants(False):
                optimizer.step()
            optimizer.zero_grad()
            if isinstance(configured, dict):
                configured["lr_scheduler"]["scheduler"].step()
    model.trained_with = [optimizer]
    return model


def assert_same(trainer, reference, tolerance=1e-5):
    expected = reference if isinstance(reference, dict) else reference.state_dict()
    actual = trainer.strategy.full_state_dict()
    assert list(actual) == list(expected)
    torch.testing.assert_close(dict(actual), dict(expected), atol=tolerance, rtol=0)
