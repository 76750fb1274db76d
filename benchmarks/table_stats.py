"""What `TableStats` costs at its default interval, with a CSV logger, as a share of the mean step.

The time is taken inside its hooks, waiting for the other rank included. Two runs differ by more than it costs.
"""

import tempfile
import time
from collections import Counter
from functools import partial, wraps

from lightning.pytorch.loggers import CSVLogger

from benchmarks import contenders
from benchmarks.workloads import WORKLOADS, Clock, Model
from lightning_shard import TableStats
from tests.models import Batches, make_trainer

INTERVAL = TableStats().every_n_steps
INTERVALS = 2  # measured, after one to warm up


def timed(hook):
    @wraps(hook)
    def call(self, trainer, *args):
        start = time.perf_counter()
        hook(self, trainer, *args)
        if trainer.fit_loop.epoch_loop.batch_idx >= INTERVAL:
            self.seconds[hook.__name__] += time.perf_counter() - start

    return call


class Timed(TableStats):
    on_before_optimizer_step = timed(TableStats.on_before_optimizer_step)
    on_train_batch_end = timed(TableStats.on_train_batch_end)

    def __init__(self):
        super().__init__()
        self.seconds = Counter()


def measure(workload):
    """Milliseconds a step: without the callback's hooks, marking rows, and logging."""
    stats, clock, steps = Timed(), Clock(), INTERVAL * INTERVALS
    with tempfile.TemporaryDirectory() as folder, contenders.quietly():
        trainer = make_trainer(callbacks=[stats, clock], logger=CSVLogger(folder))
        trainer.fit(Model(workload), Batches(workload.batches(INTERVAL + steps)))
    whole = clock.ticks[-1] - clock.ticks[INTERVAL - 1]
    seconds = (
        whole - stats.seconds.total(),
        stats.seconds["on_before_optimizer_step"],
        stats.seconds["on_train_batch_end"],
    )
    return [1e3 * own / steps for own in seconds]


def run(names=tuple(WORKLOADS)):
    print(f"{'ms a step':12}{'step':>8}{'marking':>10}{'logging':>10}{'cost':>8}")
    for name in names:
        step, marking, logging = contenders.on_fresh_ranks(partial(measure, WORKLOADS[name]))
        print(f"{name:12}{step:8.2f}{marking:10.3f}{logging:10.3f}{(marking + logging) / step:8.1%}")
