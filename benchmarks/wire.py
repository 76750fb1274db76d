"""Bytes between the ranks a step, as the loopback interface counts them, so that both sides are counted alike."""

from functools import partial

import lightning as L
import psutil
import torch.distributed as dist

from benchmarks import contenders
from benchmarks.workloads import WORKLOADS
from tests.ranks import world

WARM_UP, COUNTED = 3, 5


def sent_so_far():
    dist.barrier()
    sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    dist.barrier()
    return sent


class Counter(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == WARM_UP:
            self.start = sent_so_far()
        self.sent = sent_so_far() - self.start if trainer.global_step == WARM_UP + COUNTED else None


def ours(workload, **strategy):
    counter = Counter()
    contenders.train(workload, strategy=strategy, callbacks=[counter], batches=workload.batches(WARM_UP + COUNTED))
    return counter.sent / COUNTED / world() / 1e6


def torchrec(workload, table_wise):
    model, optimizer = contenders.build_torchrec(workload, table_wise)
    batches = contenders.as_jagged(workload.batches())
    contenders.bare_loop(model, optimizer, batches[:WARM_UP])
    start = sent_so_far()
    contenders.bare_loop(model, optimizer, batches[WARM_UP : WARM_UP + COUNTED])
    return (sent_so_far() - start) / COUNTED / world() / 1e6


def run():
    print(f"{'MB a rank a step':18} {'ours':>6} {'bf16':>6} {'TorchRec':>9} {'table-wise':>11}")
    for size in (2, 4):
        for name, workload in WORKLOADS.items():
            field = {
                "ours": partial(ours, workload),
                "bf16": partial(ours, workload, wire_dtype="bf16"),
                "own plan": partial(torchrec, workload, False),
                "table-wise": partial(torchrec, workload, True),
            }
            sent = contenders.compare(field, rounds=1, size=size)
            print(
                f"{f'{name}, {size} ranks':18} {sent['ours']:6.2f} {sent['bf16']:6.2f} {sent['own plan']:9.2f} "
                f"{sent['table-wise']:11.2f}"
            )
