"""`lightning-shard plan`."""

import lightning as L
import pytest
import torch
from torch import nn

from lightning_shard import ShardingPlan
from lightning_shard.cli import main
from lightning_shard.store.kernels.compiled import numba_problem
from tests.models import Zoo, assert_same, fit, train_plainly


class Huge(L.LightningModule):
    def __init__(self, width=64):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(10**9, width) for _ in range(3))
        self.head = nn.Linear(width, 1)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters())


def test_a_model_of_terabytes_is_planned_without_allocating_it(tmp_path, capsys):
    arguments = "plan --model tests.test_cli.Huge --ranks 64 --hosts 8 --device cuda --memory 80GiB --init-args"
    files = ["--json", str(tmp_path / "plan.json"), "--picture", str(tmp_path / "plan.svg")]
    main([*arguments.split(), "{width: 128}", *files])
    plan = ShardingPlan.read(tmp_path / "plan.json")
    memories = [plan.memory(rank) for rank in range(64)]
    assert sum(memory.optimizer_state for memory in memories) == pytest.approx(3 * 10**9 * 128 * 4, rel=1e-3)
    assert max(memory.total for memory in memories) <= 80 * 2**30
    assert "tables.2" in capsys.readouterr().out
    assert "<svg" in (tmp_path / "plan.svg").read_text()


def trains_under(path):
    trainer = fit(Zoo(), strategy={"plan": path})
    assert_same(trainer, train_plainly(Zoo()))
    assert trainer.strategy.plan.tables == ShardingPlan.read(path).tables


def test_a_written_plan_is_used_as_it_is(ranks, tmp_path):
    options = "{item: {sharding: column_wise, ranks: [1, 0]}}"
    kernel = ["--kernel", "torch"] if numba_problem() else []  # the command does not look at what is installed
    main(
        [
            "plan",
            "--model",
            "tests.models.Zoo",
            "--ranks",
            "2",
            "--options",
            options,
            "--json",
            str(tmp_path / "p.json"),
            *kernel,
        ]
    )
    assert [shard.rank for shard in ShardingPlan.read(tmp_path / "p.json").tables["item"].shards] == [1, 0]
    ranks(2).run(trains_under, tmp_path / "p.json")


def test_a_list_of_tables_is_planned(tmp_path, capsys):
    (tmp_path / "tables.yaml").write_text("- {name: user, rows: 1e6, cols: 64, sharding: row-wise}")
    main(["plan", "--tables", str(tmp_path / "tables.yaml"), "--ranks", "4", "--optimizer", "sgd"])
    assert "row_wise" in capsys.readouterr().out


@pytest.mark.parametrize(("typed", "choice"), [("RowWiseAdagrad", "row_wise_adagrad"), ("AdamW", "adam")])
def test_an_optimizer_may_be_given_by_the_name_of_its_class(tmp_path, capsys, typed, choice):
    (tmp_path / "tables.yaml").write_text("- {name: user, rows: 1e6, cols: 64}")
    reports = []
    for optimizer in (typed, choice, "adagrad"):
        main(["plan", "--tables", str(tmp_path / "tables.yaml"), "--ranks", "2", "--optimizer", optimizer])
        reports.append(capsys.readouterr().out)
    assert reports[0] == reports[1] != reports[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model no.such.Model --ranks 2", "Cannot build no.such.Model"),
        ("--tables missing.yaml --ranks 2", "missing.yaml"),
        ("--model tests.models.Zoo --ranks 3 --hosts 2", "a multiple of --hosts"),
        ("--model tests.models.Zoo --ranks 2 --picture plan.png", ".svg or .html"),
        ("--model tests.models.Zoo --ranks 2 --memory lots", "lots"),
    ],
)
def test_a_mistake_is_one_line_and_no_traceback(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["plan", *arguments.split()])
