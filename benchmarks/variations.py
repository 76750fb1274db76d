"""The same comparison over a grid of shapes. The goal is 1.2x in every cell."""

from itertools import product

from benchmarks.steps import beside_torchrec, field
from benchmarks.workloads import Workload

STEPS = 15
COLUMNS = list(product((256, 4096), (0.8, 1.3)))  # batches and Zipf exponents


def run():
    print("width  ids", *(f"{f'batch {batch}, Zipf {skew}':>24}" for batch, skew in COLUMNS))
    with field() as pools:
        for width, ids in product((16, 32, 128), (1, 4, 10)):
            workloads = [Workload((200_000,) * 8, batch, ids, skew, width) for batch, skew in COLUMNS]
            times = [beside_torchrec(pools, workload, STEPS) for workload in workloads]
            print(f"{width:5} {ids:4}", *(f"{ours:8.1f} {theirs:8.1f} {theirs / ours:5.2f}x" for ours, theirs in times))
