"""Where a step's time goes, from the profiler's labels."""

from collections import Counter
from functools import partial

import lightning as L
from torch.profiler import ProfilerActivity, profile

from benchmarks import contenders
from benchmarks.workloads import STEPS, WARM_UP, WORKLOADS, Workload


class Profiled(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == WARM_UP:
            self.profile = profile(activities=[ProfilerActivity.CPU])
            self.profile.start()
        elif trainer.global_step == WARM_UP + STEPS:
            self.profile.stop()


def phases(workload: Workload):
    profiled = Profiled()
    _, clock = contenders.train(workload, callbacks=[profiled])
    times = Counter()
    for event in profiled.profile.events():
        if event.name.startswith("lightning_shard::"):
            times[event.name.removeprefix("lightning_shard::")] += event.cpu_time_total / 1e3 / STEPS
    return {**times, "all the rest": clock.milliseconds() - times.total()}


def run():
    times = {name: contenders.on_fresh_ranks(partial(phases, workload)) for name, workload in WORKLOADS.items()}
    print(f"{'ms a step, profiled':20}", *(f"{name:>10}" for name in times))
    for phase in times["criteo"]:
        print(f"{phase:20}", *(f"{own.get(phase, 0):10.1f}" for own in times.values()))
