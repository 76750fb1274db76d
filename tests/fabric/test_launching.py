"""Programs that start their own ranks, and how they end."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_shard import read_table
from tests.ranks import free_port

slow = pytest.mark.slow


def run(folder, ending, start_method):
    return subprocess.run(
        [sys.executable, str(Path(__file__).with_name("script.py")), str(folder), ending, start_method],
        env=os.environ | {"MASTER_PORT": str(free_port()), "PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.parametrize(
    ("ending", "start_method"),
    [
        ("save", "popen"),
        pytest.param("save", "spawn", marks=slow),
        pytest.param("save", "fork", marks=slow),
        pytest.param("destroy", "popen", marks=slow),
    ],
)
def test_a_program_ends_cleanly_after_one_rank_has_saved_alone(tmp_path, ending, start_method):
    result = run(tmp_path, ending, start_method)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr and "terminate called" not in result.stderr, result.stderr
    expected = torch.full((101, 2), 0.5)
    assert torch.equal(torch.as_tensor(read_table(tmp_path / "last.ckpt", "0")), expected)
    if ending == "save":
        assert torch.equal(torch.load(tmp_path / "model.pt")["0.weight"], expected)


@slow
def test_one_ranks_exception_is_raised_on_the_other(tmp_path):
    result = run(tmp_path, "error", "popen")
    assert result.returncode != 0 and "RankError: Rank 1 failed with ValueError: on purpose" in result.stderr
    assert "terminate called" not in result.stderr and not list(tmp_path.iterdir())
