"""How time and memory grow, and one rank beside plain Lightning."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks import contenders
from benchmarks.workloads import WORKLOADS, Workload
from tests.ranks import rank

BASE = Workload((200_000,) * 8, batch=1024)
TENFOLD = {
    "rows": (replace(BASE, rows=(2_000_000,) * 8), 1.25),
    "batch": (replace(BASE, batch=10_240), 11),
    "tables": (replace(BASE, rows=(200_000,) * 80), 11),
}


def peak_over_share(workload):
    contenders.train(Workload((10,) * 2), batches=Workload((10,) * 2).batches(2))  # loads what is loaded on first use
    batches = workload.batches()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    baseline = psutil.Process().memory_info().rss
    memory = contenders.train(workload, batches=batches)[0].strategy.plan.memory(rank())
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return (peak - baseline) / (memory.weights + memory.optimizer_state)


def run():
    field = {"base": BASE} | {name: workload for name, (workload, _) in TENFOLD.items()}
    times = contenders.compare({name: partial(contenders.ours, workload) for name, workload in field.items()})
    for name, (_, limit) in TENFOLD.items():
        print(f"ten times the {name:7} {times[name] / times['base']:5.2f}x the step time  (at most {limit}x)")
    for name, workload in WORKLOADS.items():
        ratio = contenders.on_fresh_ranks(partial(peak_over_share, workload))
        print(f"peak memory, {name:10} {ratio:.2f}x the rank's weights and state  (at most 1.1x)")
    for name, workload in WORKLOADS.items():
        field = {"ours": partial(contenders.ours, workload), "plain": partial(contenders.plain_lightning, workload)}
        times = contenders.compare(field, size=1)
        print(f"one rank, {name:10} {times['plain'] / times['ours']:.2f}x plain Lightning's speed  (at least 1x)")
