"""Configs and pickles hold full import paths, so those of every release keep working."""

import pickle
import pkgutil
from pathlib import Path

import lightning as L
import pytest

import lightning_shard
from tests.models import Zoo, assert_same, loader, train_plainly

PATHS_OF_0_1_0 = [
    "callbacks.Rebalance",
    "callbacks.Reshard",
    "optim.clipping.clip_grad_norm_",
    "optim.row_wise_adagrad.RowWiseAdagrad",
    "plan.options.TableOptions",
    "plan.plan.ShardingPlan",
    "state.export.consolidate",
    "state.reader.CheckpointError",
    "state.resharding.ReshardResult",
    "strategy.ShardedEmbeddingStrategy",
    "tables.channel.RankError",
]


@pytest.mark.parametrize("path", PATHS_OF_0_1_0)
def test_a_public_name_is_found_at_its_first_path(path):
    module, _, name = f"lightning_shard.{path}".rpartition(".")
    public = getattr(lightning_shard, name)
    assert pkgutil.resolve_name(f"{module}.{name}") is pickle.loads(f"c{module}\n{name}\n.".encode()) is public


def trains_with_the_pickled_strategy():
    strategy = pickle.loads(Path(__file__).with_name("strategy_0_1_0.pickle").read_bytes())
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, barebones=True)
    trainer.fit(Zoo(), loader(4))
    assert_same(trainer, train_plainly(Zoo()))
    return strategy.plan.tables["user"].sharding, strategy.runtime.options.lazy_lookups


def test_a_strategy_that_0_1_0_pickled_trains_with_its_options(ranks):
    assert ranks(2).run(trains_with_the_pickled_strategy) == [("column_wise", False)] * 2


def test_no_folder_holds_more_than_a_quarter_of_the_package():
    def lines(folder):
        return sum(len(file.read_text().splitlines()) for file in folder.rglob("*.py"))

    package = Path(lightning_shard.__path__[0])
    assert [path.name for path in package.iterdir() if path.is_dir() and lines(path) > lines(package) / 4] == []
