"""The same comparison with one thing changed at a time. None may fall behind TorchRec."""

from dataclasses import replace

from benchmarks.steps import beside_torchrec
from benchmarks.workloads import Workload

BASE = Workload((200_000,) * 8)
VARIATIONS = {
    "base": {},
    "width 16": {"width": 16},
    "width 128": {"width": 128},
    "batch 256": {"batch": 256},
    "batch 8,192": {"batch": 8192},
    "3 ids a bag": {"lengths": 3},
    "5 ids a bag": {"lengths": 5},
    "50 ids a bag": {"lengths": 50, "batch": 512},
    "no skew": {"skew": 0.0},
    "no skew, 3 ids": {"skew": 0.0, "lengths": 3},
    "skew 1.3": {"skew": 1.3},
    "2 tables": {"rows": (200_000,) * 2},
    "64 tables": {"rows": (25_000,) * 64, "batch": 512},
}


def run():
    columns = ("ours", "torchrec", "helped")
    print(f"{'ms a step':15}", *(f"{column:>9}" for column in columns), f"{'ratio':>7}")
    for name, change in VARIATIONS.items():
        times = beside_torchrec(replace(BASE, **change))
        print(f"{name:15}", *(f"{times[x]:9.1f}" for x in columns), f"{times['torchrec'] / times['ours']:6.2f}x")
