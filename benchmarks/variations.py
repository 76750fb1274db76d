"""The same comparison over a grid of shapes. The goal is 1.2x in every cell."""

from itertools import product

from benchmarks.steps import beside_torchrec, field
from benchmarks.workloads import Workload

STEPS = 15
COLUMNS = list(product((1, 4, 10), (0.8, 1.3)))  # ids a bag and Zipf exponents


def run():
    print("width batch", *(f"{f'{ids} ids, Zipf {skew}':>20}" for ids, skew in COLUMNS))
    with field() as pools:
        for width, batch in product((16, 32, 128), (256, 4096)):
            workloads = [Workload((200_000,) * 8, batch, ids, skew, width) for ids, skew in COLUMNS]
            times = [beside_torchrec(pools, workload, STEPS) for workload in workloads]
            print(
                f"{width:5} {batch:5}", *(f"{ours:6.1f} {theirs:6.1f} {theirs / ours:5.2f}x" for ours, theirs in times)
            )
