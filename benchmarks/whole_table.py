"""Peak memory and time of code that uses the `weight` of a 1 GiB table, under SGD."""

import copy
import time
from functools import partial

import torch.nn.functional as F
from torch import nn

from benchmarks import contenders
from tests.memory import Large, ids_below, start_peak
from tests.models import everywhere, fit
from tests.ranks import world
from tests.whole import calling, gathering

ROWS, TABLE_BYTES, STEPS = 1 << 22, 1 << 30, 4


class Penalized(Large):
    def training_step(self, ids):
        return super().training_step(ids) + 1e-4 * self.tables[0].weight.norm()


def weight(module):
    return module.tables[0].weight.data


def average(module):
    if not hasattr(module, "average"):
        vars(module)["average"] = copy.deepcopy(module.tables[0])
    module.average.weight.data.lerp_(weight(module), 0.01)


def write_rows(module):
    ids = ids_below(ROWS)(module.global_rank, module.global_step)
    weight(module)[ids] = F.normalize(weight(module)[ids])


USES = {
    "only lookups": (Large, {}),
    "norm penalty": (Penalized, {}),
    "clip_grad_norm_": (Large, {"on_after_backward": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1)}),
    "renorm_": (Large, {"on_train_batch_end": lambda m: weight(m).renorm_(2, 0, 1.0)}),
    "copy_(normalize)": (Large, {"on_train_batch_end": lambda m: weight(m).copy_(F.normalize(weight(m)))}),
    "moving average": (Large, {"on_train_batch_end": average}),
    "row writes": (Large, {"on_train_batch_end": write_rows}),
    "xavier_normal_": (Large, {"on_train_batch_end": lambda m: nn.init.xavier_normal_(weight(m))}),
}


def measure(use, sharding):
    """The peak in shards, the table's own included, and the seconds a step."""
    kind, hooks = USES[use]
    peak, times = start_peak(), []
    clock = calling(on_train_batch_start=lambda _: times.append(time.perf_counter()))
    with contenders.quietly(), gathering(False):
        fit(kind(ROWS, "sgd"), everywhere(sharding), STEPS, ids_below(ROWS), callbacks=[clock, calling(**hooks)])
    return peak() / (TABLE_BYTES / world()), times[-1] - times[-2]


def run():
    setups = [(2, "row_wise"), (4, "row_wise"), (4, "column_wise")]
    print(f"{'peak in shards, s a step':25}", *(f"{f'{size} ranks, {sharding}':>22}" for size, sharding in setups))
    for use in USES:
        results = [contenders.on_fresh_ranks(partial(measure, use, sharding), size) for size, sharding in setups]
        print(f"{use:25}", *(f"{shards:14.2f} {seconds:7.3f}" for shards, seconds in results))
