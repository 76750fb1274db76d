"""The same comparison with one thing changed at a time. None may fall behind TorchRec."""

from dataclasses import replace
from functools import partial

import numpy as np

from tests.benchmarks import contenders
from tests.benchmarks.workloads import Workload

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


def each(contender):
    return [contender(replace(BASE, **change)) for change in VARIATIONS.values()]


def run():
    field = [contenders.ours, contenders.torchrec, partial(contenders.torchrec, table_wise=True)]
    rounds = [[contenders.on_fresh_ranks(partial(each, contender)) for contender in field] for _ in range(3)]
    print(f"{'ms a step':15} {'ours':>6} {'TorchRec':>9} {'ratio':>7}")
    for name, (ours, *theirs) in zip(VARIATIONS, np.median(rounds, axis=0).T, strict=True):
        print(f"{name:15} {ours:6.1f} {min(theirs):9.1f} {min(theirs) / ours:6.2f}x")
