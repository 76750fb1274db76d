"""Configs and pickles hold full import paths, so those of every release keep working."""

import pickle
import pkgutil
from pathlib import Path

import pytest

import lightning_shard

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


def test_no_folder_holds_more_than_a_quarter_of_the_package():
    def lines(folder):
        return sum(len(file.read_text().splitlines()) for file in folder.rglob("*.py"))

    package = Path(lightning_shard.__path__[0])
    assert [path.name for path in package.iterdir() if path.is_dir() and lines(path) > lines(package) / 4] == []
