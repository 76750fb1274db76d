import csv
import math
import re
import sys
from unittest import mock

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from torch.utils._python_dispatch import TorchDispatchMode

from examples.dlrm.__main__ import main
from examples.dlrm.criteo import read_file
from examples.dlrm.data import Criteo
from examples.dlrm.model import DLRM, NormalisedEntropy
from lightning_shard import ShardedEmbeddingStrategy, ShardingPlan, cli
from tests.examples import ROOT, as_a_program, launch, printed
from tests.examples.criteo_files import line, write, write_rows

LAPTOP = ["--config", str(ROOT / "examples/dlrm/laptop.yaml")]
SMALL = [*LAPTOP, "--model.max_rows=500", "--data.batch_size=10", "--trainer.enable_progress_bar=false"]


@pytest.mark.slow
def test_the_laptop_config_learns_from_generated_rows_and_says_what_they_are(tmp_path):
    output = launch(tmp_path, "-m", "examples.dlrm", "fit", *LAPTOP, "--data.generated_batches=100")
    assert "using generated rows" in output
    assert "Sharding plan: 26 tables" in output
    auroc, entropy = map(float, re.search(r"AUROC: (\S+), normalised entropy: (\S+)\n$", output).groups())
    assert auroc > 0.7 and entropy < 0.9


def run(folder, arguments):
    """The steps taken, the metrics, and the rows that went into them over all ranks."""
    compute, rows = NormalisedEntropy.compute, []

    def counting(metric):
        rows.append(int(metric.samples))
        return compute(metric)

    with as_a_program(folder), mock.patch.object(NormalisedEntropy, "compute", counting):
        trainer = main(arguments).trainer
    return trainer.global_step, {name: float(value) for name, value in trainer.callback_metrics.items()}, rows[-1:]


def test_uneven_files_end_training_together_and_every_validation_row_counts_once(ranks, tmp_path):
    for name, rows in {"day_0.gz": 90, "day_1.gz": 40, "val_0.gz": 7, "val_1.gz": 56}.items():
        write_rows(tmp_path / name, range(rows))
    files = ["--data.train=day_*.gz", "--data.val=val_*.gz"]
    (steps, metrics, rows), other = ranks(2).run(run, tmp_path, ["fit", *SMALL, *files])
    assert (steps, rows) == (other[0], other[2]) == (4, [63])

    (checkpoint,) = tmp_path.glob("lightning_logs/*/checkpoints/*.ckpt")
    alone = ["validate", *SMALL, *files, "--trainer.devices=1", "--data.workers=2", f"--ckpt_path={checkpoint}"]
    ((_, again, rows),) = ranks(1).run(run, tmp_path, alone)
    assert rows == [63]
    assert again == pytest.approx({name: metrics[name] for name in ("auroc", "normalised_entropy")}, abs=1e-5)


def keys_held(folder, arguments):
    with as_a_program(folder):
        return main(arguments).model.tables[3].items()[0].tolist()


def test_keyed_tables_hold_the_files_raw_hashes(ranks, tmp_path):
    write_rows(tmp_path / "day_0.gz", range(40))
    held, _ = ranks(2).run(keys_held, tmp_path, ["fit", *SMALL, "--data.train=day_0.gz", "--model.keyed=true"])
    assert sorted(held) == sorted(set(next(read_file(tmp_path / "day_0.gz", 40)).ids[:, 3].tolist()))


def failure(folder, arguments):
    with pytest.raises(Exception) as raised:
        printed(folder, main, arguments)
    return str(raised.value)


def test_one_ranks_malformed_row_stops_every_rank_with_its_file_and_line(ranks, tmp_path):
    write_rows(tmp_path / "day_0.gz", range(90))
    write(tmp_path / "day_1.gz", line(0) * 34 + line(0, label="yes"))
    for message in ranks(2).run(failure, tmp_path, ["fit", *SMALL, "--data.train=day_*.gz"]):
        assert "day_1.gz, line 35: label is 'yes'" in message


def test_a_glob_that_matches_nothing_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="No file matches"):
        Criteo(train=str(tmp_path / "day_*.gz"))


class Largest(TorchDispatchMode):
    """The bytes behind the largest tensor that any operation has returned."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.layout == torch.strided and not result.is_meta:
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


def rows_and_rounds(folder):
    arguments = [*LAPTOP, "--data.batch_size=10", "--data.generated_batches=6", "--trainer.limit_val_batches=0"]
    arguments += [f"--model.rows={[100_000] + [50] * 25}", "--trainer.strategy.log_traffic=true"]
    arguments += ["--trainer.strategy.tables={tables.0: {sharding: row_wise}}", "--trainer.enable_checkpointing=false"]
    arguments += ["--trainer.logger={class_path: CSVLogger, init_args: {save_dir: .}}"]
    with as_a_program(folder), Largest() as largest:
        trainer = main(["fit", *arguments]).trainer
    return largest.size // (16 * 4), trainer.logger.log_dir


def test_no_rank_builds_a_whole_table_and_all_tables_share_one_round(ranks, tmp_path):
    (first, logs), (second, _) = ranks(2).run(rows_and_rounds, tmp_path)
    assert 50_000 <= first < 100_000 and 50_000 <= second < 100_000
    with (tmp_path / logs / "metrics.csv").open() as file:
        (logged,) = csv.DictReader(file)
    assert [float(value) for name, value in logged.items() if "rounds" in name] == [1]


def test_normalised_entropy_is_log_loss_over_that_of_the_click_rate():
    clicked, metric = torch.tensor([1, 0, 0, 0]), NormalisedEntropy()
    assert metric(torch.full((4,), 0.25).logit(), clicked) == pytest.approx(1)
    entropy = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    assert metric(torch.zeros(4), clicked) == pytest.approx(math.log(2) / entropy)


@pytest.mark.parametrize(("name", "hosts"), [("one_host", 1), ("several_hosts", 4)])
def test_the_gpu_configs_parse_and_their_tables_fit_on_16_gib_devices(name, hosts, tmp_path):
    path = ROOT / f"examples/dlrm/{name}.yaml"
    config = yaml.safe_load(path.read_text())
    assert (config["trainer"]["devices"], config["trainer"].get("num_nodes", 1)) == (8, hosts)
    with as_a_program(tmp_path):
        parsed = LightningCLI(DLRM, Criteo, args=[f"--config={path}", "--trainer.accelerator=cpu"], run=False)
    assert isinstance(parsed.trainer.strategy, ShardedEmbeddingStrategy)

    tables = config["trainer"]["strategy"]["init_args"].get("tables", {})
    command = ["plan", "--model=examples.dlrm.model.DLRM", f"--init-args={config['model']}", f"--options={tables}"]
    command += [f"--ranks={8 * hosts}", f"--hosts={hosts}", "--device=cuda", "--memory=16GiB", "--json=plan.json"]
    with mock.patch.object(sys, "path", list(sys.path)):
        printed(tmp_path, cli.main, command)
    plan = ShardingPlan.read(tmp_path / "plan.json")
    assert [table.storage for table in plan.tables.values()] == ["device"] * 26
