"""Runs a library's model under plain DDP and under the strategy, and compares the two.

The tests import their libraries inside functions, so that only the ranks pay for it.
"""

from copy import deepcopy
from functools import cache

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lightning_shard import ShardedEmbeddingStrategy
from tests.models import Batches, everywhere
from tests.ranks import rank, world

LAYOUTS = {
    "row_wise": {"sharding": "row_wise"},
    "column_wise": {"sharding": "column_wise"},
    "host": {"sharding": "row_wise", "storage": "host"},
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
STEPS = 4
TOLERANCE = 1e-5


def adam(parameters):
    """With the default `eps`, Adam turns the rounding error of a gradient that should be zero into a whole step."""
    return torch.optim.Adam(parameters, lr=0.02, eps=1e-3)


class Wrapper(L.LightningModule):
    """All that a model from a library without Lightning needs. `make_batch` is given a `drawer`."""

    def __init__(self, model, loss, make_batch, optimizer=adam):
        super().__init__()
        self.model, self.loss, self.make_batch, self.make_optimizer = model, loss, make_batch, optimizer

    def training_step(self, batch, batch_idx):
        return self.loss(self.model, batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())

    def train_dataloader(self):
        return Batches(self.make_batch(drawer(1000 * step + rank())) for step in range(STEPS))


def drawer(seed):
    """`draw(high, *shape)` gives integers below `high`, and leaves the global generator alone."""
    generator = torch.Generator().manual_seed(seed)
    return lambda high, *shape: torch.randint(high, shape, generator=generator)


def trainer_options(**options):
    return {
        "accelerator": "cpu",
        "devices": world(),
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    } | options


def tables_in(layout):
    return everywhere(**LAYOUTS[layout])


def trainer_for(layout, **options):
    """No layout means plain DDP."""
    strategy = ShardedEmbeddingStrategy(tables_in(layout)) if layout else DDPStrategy()
    return L.Trainer(strategy=strategy, **trainer_options(**options))


def seeded(build):
    torch.manual_seed(0)
    return build()


def tables_of(module):
    """The names of the modules that hold each table. Tied modules hold the same one."""
    holders = {}
    for name, child in module.named_modules(remove_duplicate=False):
        if isinstance(child, nn.Embedding | nn.EmbeddingBag):
            holders.setdefault(id(child.weight), []).append(name)
    assert holders
    return list(holders.values())


def assert_sharded(plan, tables, layout):
    assert not plan.unsharded, plan.unsharded
    for names in tables:
        planned = [plan.tables[name] for name in names if name in plan.tables]
        assert planned, f"The plan lacks {names}."
        for table in planned:
            assert table.sharding == LAYOUTS[layout]["sharding"], (names, table.sharding)
            assert table.storage == LAYOUTS[layout].get("storage", "device"), (names, table.storage)
            one_column = layout == "column_wise" and len(table.shards) == len(table.shards[0].cols) == 1
            assert one_column or {shard.rank for shard in table.shards} == set(range(world())), names


def assert_equal(actual, expected, tolerance=TOLERANCE):
    assert list(actual) == list(expected)
    torch.testing.assert_close(dict(actual), dict(expected), atol=tolerance, rtol=0)


@cache
def train_with_ddp(build, **options):
    """The trained module. Each of its tables has moved by much more than the tolerance."""
    module = seeded(build)
    before = deepcopy(module.state_dict())
    trainer_for(None, **options).fit(module)
    for name, *_ in tables_of(module):
        moved = (module.get_submodule(name).weight - before[f"{name}.weight"]).abs().max()
        assert moved > 20 * TOLERANCE, f"Under DDP, {name} moved by {moved}."
    return module


def train_sharded(build, layout, ckpt_path=None, **options):
    module = seeded(build)
    tables = tables_of(module)
    trainer = trainer_for(layout, **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    assert_sharded(trainer.strategy.plan, tables, layout)
    return trainer


def equals_ddp(build, layout, **options):
    expected = train_with_ddp(build, **options).state_dict()
    assert_equal(train_sharded(build, layout, **options).strategy.full_state_dict(), expected)
