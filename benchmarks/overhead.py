"""The time that does not depend on the data: a batch of 1 on one rank, with 2 tables and with 26."""

from functools import partial

import lightning as L

from benchmarks import contenders
from benchmarks.workloads import Clock, Model, Workload
from tests.models import Batches

STEPS = 300


class WithoutTables(Model):
    def __init__(self, workload):
        super().__init__(workload)
        self.tables = [lambda ids: ids.float().expand(-1, workload.width)] * len(self._modules.pop("tables"))


def ours(workload):
    return contenders.train(workload, batches=workload.batches(STEPS))[1].milliseconds(STEPS)


def lightning_alone(workload):
    clock, quiet = Clock(), ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = L.Trainer(accelerator="cpu", devices=1, max_epochs=1, callbacks=[clock], **dict.fromkeys(quiet, False))
    trainer.fit(WithoutTables(workload), Batches(workload.batches(STEPS)))
    return clock.milliseconds(STEPS)


def run():
    field = {
        (f, count): partial(f, Workload((1000,) * count, batch=1)) for f in (ours, lightning_alone) for count in (2, 26)
    }
    times = contenders.compare(field, size=1)
    few, many = (times[ours, count] - times[lightning_alone, count] for count in (2, 26))
    print(f"With 26 tables: {times[ours, 26]:.2f} ms a step, and {times[lightning_alone, 26]:.2f} without them")
    print(f"Beyond that: {few - (many - few) / 12:.2f} ms a step and {(many - few) / 24:.3f} ms a table")
