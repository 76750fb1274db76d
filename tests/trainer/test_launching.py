"""Real launches of `script.py`, which compares its results with plain torch itself."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from tests.models import make_trainer
from tests.ranks import free_port

SCRIPT = Path(__file__).with_name("script.py")


@contextmanager
def started(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(SCRIPT.parents[2]), "OMP_NUM_THREADS": "1"}
    for name in ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        environment.pop(name, None)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, *map(str, arguments)], cwd=folder, env=environment, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def output_of(process):
    return process.communicate(timeout=200)[0]


def test_a_plain_script_starts_its_ranks_and_exits_with_the_failing_ranks_message(tmp_path):
    with started(tmp_path, SCRIPT, "by_subprocess") as process:
        output = output_of(process)
    assert "rank 0 on node 0 matches" in output and "rank 1 on node 0 matches" in output, output
    assert "RankError: Rank 1 failed with IndexError: Table 'user' was asked for id 37" in output
    assert process.returncode != 0


def test_torchrun_joins_two_nodes_on_loopback(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with (
        started(tmp_path, *torchrun, "--node-rank=0", SCRIPT, "by_torchrun") as first,
        started(tmp_path, *torchrun, "--node-rank=1", SCRIPT, "by_torchrun") as second,
    ):
        for node, process in enumerate([first, second]):
            output = output_of(process)
            assert f"rank {node} on node {node} matches" in output and process.returncode == 0, output


@pytest.mark.slow  # the notebook's test is the quick case
def test_fork_and_spawn_give_the_parent_the_trained_tables_even_from_the_meta_device(tmp_path):
    with started(tmp_path, SCRIPT, "from_a_notebook") as process:
        output = output_of(process)
    assert "matches after fork" in output and "matches after spawn" in output and process.returncode == 0, output


NOTEBOOK = """
import sys
sys.ps1 = ">>> "  # as in any interactive session
import torch
from tests.models import assert_same, make_trainer, train_plainly, Zoo
from tests.trainer.script import Launched

class Threaded(Launched):
    def on_train_start(self):
        torch.ones(1 << 20).exp()

torch.set_num_threads(2)
torch.ones(1 << 20).exp()  # starts OpenMP's threads, which a fork does not copy
trainer = make_trainer(devices=2)
trainer.fit(Threaded())
assert trainer.strategy.plan.cluster.world_size == 2
assert_same(trainer, train_plainly(Zoo(), sizes=[2] * 4))
make_trainer(devices=2).test(Threaded(), verbose=False)
print("the notebook matches")
"""


def test_a_notebook_needs_no_argument_even_after_it_has_used_threads(tmp_path):
    with started(tmp_path, "-c", NOTEBOOK) as process:
        output = output_of(process)
    assert "the notebook matches" in output and process.returncode == 0, output
    assert "only this rank's shard" not in output, output


def test_in_a_notebook_a_launch_that_cannot_work_names_fork(monkeypatch):
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.accelerator_connector._IS_INTERACTIVE", True)
    for options in ({"strategy": {"start_method": "spawn"}}, {"plugins": [TorchElasticEnvironment()]}):
        for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(ValueError, match='start_method="fork"'):
            make_trainer(devices=2, accelerator="cpu", **options)
    assert make_trainer(devices=1).strategy.launcher is None
