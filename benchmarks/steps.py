"""Step time beside TorchRec, which has the same settings for its process."""

import gc
from contextlib import ExitStack, contextmanager

import numpy as np

from benchmarks import contenders
from benchmarks.workloads import STEPS, WARM_UP, WORKLOADS, Model
from tests.ranks import Ranks

TARGETS = {"criteo": 2.2, "multi_hot": 2.2, "uniform": 1.5, "small": 1.4, "wide": 1.5}
FIELD = ("ours", "own plan", "table-wise")
_built = {}  # on a rank: its contender's model, which lasts while only the ids change


def take_turn(contender, workload, number, steps):
    if (shape := (workload.rows, workload.width, workload.batch)) not in _built:
        _built.clear()
        gc.collect()
        is_ours = contender == "ours"
        _built[shape] = Model(workload) if is_ours else contenders.build_torchrec(workload, contender == "table-wise")
    batches = workload.batches(WARM_UP + steps, seed=number)
    if contender == "ours":
        return contenders.train(workload, batches=batches, model=_built[shape])[1].milliseconds()
    return contenders.torchrec(workload, parts=_built[shape], batches=batches)


@contextmanager
def field():
    """Each contender has processes of its own, so that its heap and imports touch no other."""
    with ExitStack() as stack:
        yield {contender: stack.enter_context(Ranks(2)) for contender in FIELD}


def beside_torchrec(pools, workload, steps=STEPS):
    """Milliseconds a step: ours, and TorchRec's under the faster of its two plans."""
    rounds = [
        [ranks.run(take_turn, contender, workload, number, steps, seconds=900)[0] for contender, ranks in pools.items()]
        for number in range(3)
    ]
    ours, *theirs = np.median(rounds, axis=0)
    return ours, min(theirs)


def run(names=tuple(WORKLOADS)):
    print(f"{'ms a step':10} {'ours':>8} {'TorchRec':>9} {'ratio':>7}  goal")
    for name in names:
        with field() as pools:
            ours, theirs = beside_torchrec(pools, WORKLOADS[name])
        print(f"{name:10} {ours:8.1f} {theirs:9.1f} {theirs / ours:6.2f}x  {TARGETS[name]}x")
