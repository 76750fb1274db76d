"""Where a step's time goes, by the profiler's labels, and the floor under each part."""

import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import lightning as L
import numpy as np
import torch
import torch.distributed as dist

from benchmarks import contenders
from benchmarks.workloads import STEPS, WARM_UP, WORKLOADS, Workload
from lightning_shard import compat
from lightning_shard.comm import wire
from lightning_shard.tuning import Poller, batch_policy_for_socket_threads


class Timed(L.Callback):
    """Times the labels by itself, since the profiler would slow the step, and notes each message's sizes."""

    def __init__(self):
        self.seconds, self.messages = Counter(), {}

    @contextmanager
    def label(self, name):
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == WARM_UP:
            self.seconds.clear()


def median_ms(function):
    times = []
    for _ in range(30):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1e3 * np.median(times)


def bare_all_to_all(sent, received):
    buffers, poller = [torch.ones(sum(sizes), dtype=torch.uint8) for sizes in (received, sent)], Poller()
    with batch_policy_for_socket_threads():
        return median_ms(lambda: poller.wait(dist.all_to_all_single(*buffers, received, sent, async_op=True)))


def phases(workload: Workload):
    timed, exchange = Timed(), wire._exchange_bytes

    def noting(channel, what, sent, *sizes):
        timed.messages[what] = sizes[:2]
        return exchange(channel, what, sent, *sizes)

    with mock.patch.object(compat, "labeller", timed.label), mock.patch.object(wire, "_exchange_bytes", noting):
        batches = workload.batches()
        step = contenders.train(workload, callbacks=[timed], batches=batches)[1].milliseconds()
    times = {name: 1e3 * seconds / STEPS for name, seconds in timed.seconds.items()}
    times |= {"all the rest": step - sum(times.values()), "step": step}
    for what in ("the ids of a lookup", "the rows of a lookup", "the tables' gradients"):
        times[f"bare all-to-all of {what}"] = bare_all_to_all(*timed.messages[what])
    source, target = torch.ones(2, 1 << 26, dtype=torch.uint8)
    a_row = median_ms(lambda: target.copy_(source)) / len(source) * workload.width * 4
    mine, both = batches[-1][0], [None, None]
    dist.all_gather_object(both, [own.tolist() for own in mine])
    distinct = sum(len(np.unique(ids)) for ids in zip(*both, strict=True)) / 2
    times["copying the results once"] = a_row * workload.batch * len(workload.rows)
    times["copying the touched rows once"] = a_row * distinct
    return times | {"the dense part alone": contenders.dense_alone(workload)}


def run():
    times = {name: contenders.on_fresh_ranks(partial(phases, workload)) for name, workload in WORKLOADS.items()}
    print(f"{'ms a step':45}", *(f"{name:>10}" for name in times))
    for phase in times["criteo"]:
        print(f"{phase:45}", *(f"{own.get(phase, 0):10.1f}" for own in times.values()))
