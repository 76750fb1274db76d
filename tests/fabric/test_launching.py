"""Programs that start their own ranks, and how they end."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from lightning_shard import consolidate
from tests.fabric import script
from tests.ranks import free_port

slow = pytest.mark.slow


def run(folder, ending, launcher, *options):
    port = free_port()
    python = [sys.executable]
    if launcher == "torchrun":
        python += ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
        launcher = "popen"
    return subprocess.run(
        [*python, script.__file__, str(folder), ending, launcher, *options],
        env=os.environ | {"MASTER_PORT": str(port), "PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "read popen shard_dense",
        pytest.param("read popen", marks=slow),
        pytest.param("read spawn shard_dense", marks=slow),
        pytest.param("read torchrun shard_dense", marks=slow),
        pytest.param("read fork", marks=slow),
        pytest.param("destroy popen", marks=slow),
    ],
)
def test_a_program_trains_saves_and_ends_cleanly_after_one_rank_has_read_alone(tmp_path, arguments):
    result = run(tmp_path, *arguments.split())
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr and "terminate called" not in result.stderr, result.stderr
    reference, optimizer = script.build()
    for _ in range(script.STEPS):
        optimizer.zero_grad()
        ((script.loss_of(reference, 0) + script.loss_of(reference, 1)) / 2).backward()
        optimizer.step()
    consolidate(tmp_path / "last.ckpt", tmp_path / "whole.ckpt")
    torch.testing.assert_close(torch.load(tmp_path / "whole.ckpt")["state_dict"], reference.state_dict())
    if arguments.startswith("read"):
        torch.testing.assert_close(torch.load(tmp_path / "loss.pt"), script.loss_of(reference, 0))


@slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("error popen shard_dense", "RankError: Rank 1 failed with ValueError: on purpose"),
        ("error popen", "RankError: Rank 1 failed with ValueError: on purpose"),
        ("vanish popen", "RankError"),
    ],
)
def test_one_ranks_failure_ends_the_program_long_before_the_timeout(tmp_path, arguments, message):
    result = run(tmp_path, *arguments.split())
    assert time.time() - (tmp_path / "failed").stat().st_mtime < 30
    was_killed_first = "Child process with PID" in result.stderr and arguments.startswith("vanish")  # by Lightning
    assert result.returncode != 0 and (message in result.stderr or was_killed_first), result.stderr
    assert "terminate called" not in result.stderr and not (tmp_path / "last.ckpt").exists()
