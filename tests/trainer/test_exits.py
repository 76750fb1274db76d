"""A rank stays to answer the others at the end of its program, and the program still ends promptly."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.ranks import free_port
from tests.trainer.helpers import quick_and_slow

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def run(folder, ending, launcher):
    """The script's path is relative, so under Lightning's launcher the ranks spell it differently."""
    port = free_port()
    start = [*TORCHRUN, f"--master-port={port}"] if launcher == "torchrun" else [sys.executable]
    method = launcher if launcher in ("spawn", "fork") else "popen"
    return subprocess.run(
        [*start, "./exit_script.py", str(folder), ending, method],
        cwd=Path(__file__).parent,
        env=os.environ | {"MASTER_PORT": str(port), "PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.parametrize("launcher", quick_and_slow(["popen", "torchrun", "fork"], ["popen"]))
def test_one_rank_saves_the_model_after_the_other_has_ended(tmp_path, launcher):
    result = run(tmp_path, "save", launcher)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr and "terminate called" not in result.stderr
    assert torch.equal(torch.load(tmp_path / "model.pt")["item.weight"], torch.full((101, 2), 0.25))


@pytest.mark.parametrize(
    ("ending", "sign"),
    [
        ("error", "on purpose"),
        pytest.param("interrupt", "KeyboardInterrupt", marks=pytest.mark.slow),
        pytest.param("barrier", "barrier", marks=pytest.mark.slow),
    ],
)
def test_the_program_ends_when_a_rank_fails_or_waits_for_one_that_has_ended(tmp_path, ending, sign):
    result = run(tmp_path, ending, "popen")
    assert result.returncode != 0 and sign in result.stderr, result.stderr
    assert "terminate called" not in result.stderr and not list(tmp_path.iterdir())
