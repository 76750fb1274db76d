"""The memory budget respects the limits that containers and job schedulers set."""

import psutil
import pytest

from lightning_shard.reshard.machine import host_memory

GiB = 1 << 30


@pytest.mark.parametrize(
    ("groups", "limits", "expected"),
    [
        ("0::/", {"memory.max": GiB}, GiB),
        ("0::/job/step/task", {"job/memory.max": GiB // 2, "job/step/memory.max": GiB}, GiB // 2),
        ("0::/job", {"job/memory.max": "max", "other/memory.max": 1}, None),
        ("5:cpu:/x\n4:memory:/slurm/job_7/step_0", {"memory/slurm/job_7/memory.limit_in_bytes": GiB}, GiB),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": GiB}, GiB),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, None),
        (None, {}, None),
    ],
    ids=["container", "parent", "unlimited", "version 1", "version 1 container", "version 1 unlimited", "not Linux"],
)
def test_the_least_limit_of_the_processs_groups_counts(tmp_path, groups, limits, expected):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory(tmp_path) == (expected or psutil.virtual_memory().total)
