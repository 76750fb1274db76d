"""What a reshard costs, and what Rebalance gains."""

import tempfile
import time
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.distributed as dist

from benchmarks import contenders
from benchmarks.workloads import STEPS, WORKLOADS, Model, Workload
from lightning_shard import Rebalance
from lightning_shard.lookup.traffic import TrafficCounter
from tests.models import Batches, everywhere, make_trainer
from tests.ranks import rank

MOVED = Workload((500_000,) * 4)
LOPSIDED = Workload((200_000,) * 8, batch=1024, lengths=(20,) * 4 + (1,) * 4)
SORTED = Workload((1_000_000,), batch=16_384, shuffled=False)


def timed(action):
    dist.barrier()
    start = time.perf_counter()
    result = action()
    dist.barrier()
    return time.perf_counter() - start, result


def reshard_costs(directory, first, second):
    trainer, _ = contenders.train(MOVED, everywhere(first), batches=MOVED.batches(2))
    times = []
    for target in (second, first, second):
        seconds, result = timed(partial(trainer.strategy.reshard, everywhere(target)))
        memory = trainer.strategy.plan.memory(rank())
        shards = torch.ones(memory.weights + memory.optimizer_state, dtype=torch.uint8)
        sent = torch.ones(result.bytes_moved // 2, dtype=torch.uint8)
        sizes = [len(sent) * (other != rank()) for other in range(2)]
        wire, _ = timed(partial(dist.all_to_all_single, torch.zeros_like(sent), sent, sizes, sizes))
        times.append((seconds, wire, timed(shards.clone)[0]))

    def save_and_load():
        trainer.save_checkpoint(directory / "moved.ckpt")
        make_trainer(everywhere(first)).fit(Model(MOVED), Batches(MOVED.batches(2)), ckpt_path=directory / "moved.ckpt")

    with contenders.quietly():
        return result.bytes_moved, *np.median(times, axis=0), timed(save_and_load)[0]


def placed(first_rank):
    return {f"tables.{number}": {"ranks": [0 if number in first_rank else 1]} for number in range(8)}


def rebalanced(workload, tables):
    batches = workload.batches(30 + STEPS)
    return contenders.train(workload, tables, callbacks=[Rebalance(every_n_steps=10)], batches=batches)[
        1
    ].milliseconds()


def busiest_share(callbacks):
    trainer, _ = contenders.train(SORTED, everywhere("row_wise"), {"log_traffic": True}, callbacks, SORTED.batches(100))
    return float(trainer.callback_metrics["sharding/busiest_rank_share"])


class TimedCounting(L.Callback):
    """Counting is too small a part of a step to show between two runs, so it is timed directly."""

    def on_train_start(self, trainer, module):
        counter, self.seconds = TrafficCounter(list(trainer.strategy.runtime.sharded.tables.values())), []

        def observer(routes):
            start = time.perf_counter()
            counter(routes)
            self.seconds.append(time.perf_counter() - start)

        trainer.strategy.runtime.sharded.engine.observer = observer


def counting_share(workload):
    counting = TimedCounting()
    _, clock = contenders.train(workload, callbacks=[counting])
    return np.median(counting.seconds) * 1e3 / clock.milliseconds()


def run():
    for first, second in (("table_wise", "row_wise"), ("row_wise", "column_wise")):
        with tempfile.TemporaryDirectory() as directory:
            costs = contenders.on_fresh_ranks(partial(reshard_costs, Path(directory), first, second))
        moved, seconds, wire, copy, restart = costs
        print(
            f"{first} <-> {second}: {moved / 2**20:.0f} MiB in {seconds:.2f} s, {seconds / (wire + copy):.2f}x an "
            f"all-to-all ({wire:.2f} s) plus a copy ({copy:.2f} s)  (at most 2x); save and load {restart:.2f} s"
        )
    field = {
        "lopsided": partial(contenders.ours, LOPSIDED, placed([0, 1, 2, 3])),
        "rebalanced": partial(rebalanced, LOPSIDED, placed([0, 1, 2, 3])),
        "table-wise": partial(contenders.ours, LOPSIDED, placed([0, 1, 4, 5])),
        "row-wise": partial(contenders.ours, LOPSIDED, everywhere("row_wise")),
        "column-wise": partial(contenders.ours, LOPSIDED, everywhere("column_wise")),
    }
    times = contenders.compare(field, rounds=5)
    best = min(times[name] for name in ("table-wise", "row-wise", "column-wise"))
    print(
        f"busy tables on one rank: {times['lopsided']:.1f} ms; after Rebalance {times['rebalanced']:.1f} ms, "
        f"{times['rebalanced'] / best:.2f}x the best plan by hand  (at most 1.1x)"
    )
    before, after = (contenders.on_fresh_ranks(partial(busiest_share, given)) for given in ([], [Rebalance(10, 1000)]))
    print(f"ids sorted by frequency: the busiest rank serves {before:.0%} of the rows; after Rebalance {after:.0%}")
    for name, workload in WORKLOADS.items():
        share = contenders.on_fresh_ranks(partial(counting_share, workload))
        print(f"counting traffic, {name}: {share:.1%} of a step  (under 2%)")
