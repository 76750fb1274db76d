import io
import re
import shlex
from contextlib import redirect_stderr
from dataclasses import fields
from datetime import timedelta
from inspect import signature
from unittest import mock

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_shard import (
    Rebalance,
    Reshard,
    ShardedEmbeddingStrategy,
    TableOptions,
    TableStats,
    WarmStart,
    read_table,
)
from tests.examples import ROOT, as_a_program
from tests.models import Batches
from tests.ranks import world

PAGE = (ROOT / "docs/cli.md").read_text(encoding="utf-8")
CONFIG, DAILY = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
STRATEGY = "--trainer.strategy=lightning_shard.ShardedEmbeddingStrategy"
QUIET = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]


def documented_flags():
    (command,) = [block for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL) if "callbacks+" in block]
    return shlex.split(command.replace("\\\n", ""))[3:]


class Model(L.LightningModule):
    """Every rank has the same batches, so the result does not depend on how many ranks there are."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.user = nn.Embedding(30, 8)
        self.bags = nn.ModuleList(nn.EmbeddingBag(20, 8) for _ in range(2))
        self.head = nn.Linear(8, 1)

    def training_step(self, ids):
        return self.head(self.user(ids[:, 0]) * self.bags[0](ids) + self.bags[1](ids)).square().mean()

    def train_dataloader(self):
        return Batches(torch.randint(20, (12, 4, 3), generator=torch.Generator().manual_seed(0)))

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.1, eps=1e-3)

    def on_train_start(self):
        self.first_step, self.first_plan = self.global_step, self.trainer.strategy.plan


def fit(folder, *arguments):
    with as_a_program(folder):
        cli = LightningCLI(Model, args=["fit", *QUIET, *arguments, f"--trainer.devices={world()}"])
    trainer = cli.trainer
    first, last = (
        {name: (table.sharding, [shard.rank for shard in table.shards]) for name, table in plan.tables.items()}
        for plan in (cli.model.first_plan, trainer.strategy.plan)
    )
    return {
        "steps": (cli.model.first_step, trainer.global_step),
        "plans": (first, last),
        "timeout": trainer.strategy._timeout,
        "rebalance": [callback.every_n_steps for callback in trainer.callbacks if isinstance(callback, Rebalance)],
        "weights": dict(trainer.strategy.full_state_dict()),
    }


def output_of(folder, *arguments):
    with as_a_program(folder) as output, pytest.raises(SystemExit) as stop:
        LightningCLI(Model, args=["fit", *arguments])
    assert not stop.value.code
    return output.getvalue()


@pytest.mark.parametrize("source", ["yaml", "flags", "printed"])
def test_the_documented_settings_take_effect(source, ranks, tmp_path):
    arguments = documented_flags()
    if source != "flags":
        text = CONFIG if source == "yaml" else output_of(tmp_path, *arguments, "--print_config")
        (tmp_path / "config.yaml").write_text(text)
        arguments = ["--config=config.yaml"]
    result, _ = ranks(2).run(
        fit, tmp_path, *arguments, "--trainer.max_steps=21", "--trainer.enable_checkpointing=false"
    )
    first, last = result["plans"]
    assert first == {"user": ("row_wise", [0, 1]), "bags.0": ("column_wise", [1, 0]), "bags.1": ("table_wise", [1])}
    assert last == first | {"bags.0": ("row_wise", [0, 1])}
    assert result["timeout"] == timedelta(minutes=10)
    assert result["rebalance"] == [500]


def runs_daily(folder):
    with as_a_program(folder):
        arguments = ["fit", *QUIET, f"--trainer.devices={world()}", "--trainer.max_epochs=1"]
        yesterday = LightningCLI(Model, args=[*arguments, "--trainer.strategy=sharded_embedding"]).trainer
        yesterday.save_checkpoint("yesterday.ckpt")
        today = LightningCLI(Model, args=[*arguments, "--config=daily.yaml"]).trainer
    norm = today.strategy.full_state_dict()["bags.0.weight"].norm()
    assert today.callback_metrics["sharding/weight_norm/bags.0"].item() == pytest.approx(norm.item(), rel=1e-4)
    assert next(iter(today.optimizers[0].state.values()))["step"] == 24
    rows = read_table(today.checkpoint_callback.best_model_path, "user").float()
    assert torch.equal(rows, rows.bfloat16().float())


def test_the_documented_daily_job_runs(ranks, tmp_path):
    (tmp_path / "daily.yaml").write_text(DAILY)
    ranks(2).run(runs_daily, tmp_path)


def test_a_printed_config_prints_itself(tmp_path):
    (tmp_path / "given.yaml").write_text(CONFIG)
    first = output_of(tmp_path, "--config=given.yaml", "--print_config")
    (tmp_path / "printed.yaml").write_text(first)
    assert output_of(tmp_path, "--config=printed.yaml", "--print_config") == first
    assert list(yaml.safe_load(first)["trainer"]["strategy"]["init_args"]["tables"]) == ["user", "bags.*", "bags.0"]


def test_a_fit_resumes_on_another_number_of_devices(ranks, tmp_path):
    arguments = [STRATEGY, "--trainer.strategy.tables={'*': {sharding: row_wise}}"]
    ranks(2).run(fit, tmp_path, *arguments, "--trainer.max_epochs=1")
    (checkpoint,) = tmp_path.glob("lightning_logs/*/checkpoints/*.ckpt")
    saved = f"--config={checkpoint.parents[1] / 'config.yaml'}"
    resumed, *_ = ranks(3).run(fit, tmp_path, saved, "--trainer.max_epochs=2", f"--ckpt_path={checkpoint}")
    (uninterrupted,) = ranks(1).run(fit, tmp_path, *arguments, "--trainer.max_epochs=2")
    assert resumed["steps"] == (12, 24)
    assert resumed["plans"][0]["user"] == ("row_wise", [0, 1, 2])
    torch.testing.assert_close(resumed["weights"], uninterrupted["weights"], atol=1e-5, rtol=0)


class Scaled(Model):
    def __init__(self, scale: float = 1.0):
        super().__init__()
        self.save_hyperparameters()


def scale_in_a_fit(folder, *arguments):
    arguments += (STRATEGY, "--trainer.strategy.kernel=torch", "--trainer.devices=1")
    with as_a_program(folder):
        return LightningCLI(Scaled, args=["fit", *QUIET, *arguments]).model.hparams.scale


@pytest.mark.skipif(not hasattr(LightningCLI, "_parse_ckpt_path"), reason="this Lightning reads no hyperparameters")
def test_a_resume_takes_the_models_hyperparameters_from_the_directory(ranks, tmp_path):
    ranks(1).run(scale_in_a_fit, tmp_path, "--model.scale=3", "--trainer.max_epochs=1")
    (checkpoint,) = tmp_path.glob("lightning_logs/*/checkpoints/*.ckpt")
    assert ranks(1).run(scale_in_a_fit, tmp_path, f"--ckpt_path={checkpoint}", "--trainer.max_epochs=2") == [3]
    assert len(list(tmp_path.glob("lightning_logs/*/checkpoints/epoch=1-step=24.ckpt"))) == 1


def help_for(folder, key, kind):
    return " ".join(output_of(folder, f"--trainer.{key}.help=lightning_shard.{kind.__name__}").split())


@pytest.mark.parametrize(
    ("key", "kind"),
    [
        ("strategy", ShardedEmbeddingStrategy),
        *(("callbacks", kind) for kind in (Reshard, Rebalance, TableStats, WarmStart)),
    ],
)
def test_help_describes_each_option(key, kind, tmp_path):
    text = help_for(tmp_path, key, kind)
    for name in signature(kind).parameters.keys() - {"ddp_options"}:
        opening = " ".join(re.search(rf"\n +{name}: (.*)", kind.__doc__)[1].split()[:4])
        assert re.search(rf"--trainer\.{key}\.{name}\+? \S+ {re.escape(opening)}", text), name


def test_help_names_each_table_option(tmp_path):
    text = help_for(tmp_path, "strategy", ShardedEmbeddingStrategy)
    described = text.rpartition("--trainer.strategy.tables TABLES ")[2].partition("--trainer.strategy.plan")[0]
    assert [field.name for field in fields(TableOptions) if field.name not in described] == []


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("user: {sharding", "user: {shardng", "Table 'user': Unknown option 'shardng'. Choose from: sharding, ranks"),
        ("column_wise", "colum_wise", "Table 'bags.0': Unknown sharding 'colum_wise'. Choose from: auto, table_wise"),
        ("bags.0: {sharding: row_wise", "bags.0: {sharding: rows", "Table 'bags.0': Unknown sharding 'rows'. Choose"),
        ("kernel: auto", "kernel: torhc", "Unknown kernel 'torhc'. Choose from: auto, fbgemm, numba, torch, triton"),
        ("kernel: auto", "kernal: auto", "Option 'kernal' is not accepted"),
        ("every_n_steps", "every_n_step", "Option 'every_n_step' is not accepted"),
        ('"0:10:00"', "600", 'Expected a string with form "h:m:s"'),
        ("user:", "usr:", "The key 'usr' of `tables` matches no table. The nearest names are 'user'"),
    ],
    ids=["table option", "sharding", "schedule", "kernel", "strategy option", "callback option", "timeout", "table"],
)
def test_a_typing_mistake_fails_before_training_and_is_named(right, wrong, message, ranks, tmp_path):
    assert CONFIG.count(right) == 1
    (tmp_path / "config.yaml").write_text(CONFIG.replace(right, wrong))
    for text in ranks(2).run(refusal, tmp_path):
        assert message in text


def refusal(folder):
    with (
        mock.patch.object(Model, "on_train_start", side_effect=AssertionError("training began")),
        redirect_stderr(io.StringIO()) as errors,
        pytest.raises((SystemExit, ValueError)) as raised,
    ):
        fit(folder, "--config=config.yaml")
    return f"{raised.value} {errors.getvalue()}"
