"""Which plan a run gets from its options, a plan file and a checkpoint."""

from dataclasses import dataclass
from unittest import mock

from lightning_shard import ShardingPlan, TableOptions
from lightning_shard.plan.specs import Cluster, TableSpec
from lightning_shard.reshard import planning
from lightning_shard.reshard.settings import Settings, fingerprint_of
from tests.models import Zoo, assert_same, everywhere, fit, loader, make_trainer, train_plainly


def resumed(path, tables):
    trainer = make_trainer(tables, max_epochs=2)
    trainer.fit(Zoo(seed=9), loader(1, first=1), ckpt_path=path)
    assert_same(trainer, train_plainly(Zoo(), 2))
    return trainer.strategy.plan.tables["item"].sharding


def resumes_after_a_reshard(folder):
    first = fit(Zoo(), everywhere("row_wise"), 1)
    first.strategy.reshard({"item": {"sharding": "column_wise", "queries_per_sample": 2}})
    first.save_checkpoint(folder / "moved.ckpt")
    assert resumed(folder / "moved.ckpt", everywhere("row_wise")) == "column_wise"
    assert resumed(folder / "moved.ckpt", everywhere("table_wise")) == "table_wise"
    with mock.patch.object(planning, "fingerprint_of", return_value="of another release"):
        assert resumed(folder / "moved.ckpt", everywhere("row_wise")) == "row_wise"

    listed = first.strategy.plan.to_dict() | {"unsharded": {"item": "its weight is tied to head.weight"}}
    del listed["tables"]["item"]
    trainer = fit(Zoo(), {"item": {"sharding": "row_wise"}}, 1, strategy={"plan": ShardingPlan.from_dict(listed)})
    assert trainer.strategy.plan.tables["item"].sharding == "row_wise"
    assert_same(trainer, train_plainly(Zoo(), 1))


def test_a_resume_keeps_a_resharded_layout_and_new_options_win(ranks, tmp_path):
    ranks(2).run(resumes_after_a_reshard, tmp_path)


def test_a_new_option_changes_the_fingerprint_only_where_it_is_set():
    @dataclass(frozen=True, kw_only=True)
    class LaterOptions(TableOptions):
        novelty: int = 0

    def fingerprint(options):
        specs = [TableSpec(name="user", rows=9, cols=4)]
        return fingerprint_of(Settings(tables={}), {"user": options}, specs, Cluster(world_size=2, ranks_per_host=2))

    assert fingerprint(TableOptions()) == fingerprint(LaterOptions()) != fingerprint(LaterOptions(novelty=1))
