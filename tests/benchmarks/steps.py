"""Step time beside TorchRec and DDP."""

from functools import partial

from tests.benchmarks import contenders
from tests.benchmarks.workloads import WORKLOADS

TARGETS = {"criteo": 1.5, "multi_hot": 1.3, "uniform": 1.1}


def beside_torchrec(workload, rounds=3, **others):
    """Milliseconds a step by contender. The faster of TorchRec's two plans counts."""
    field = {
        "ours": partial(contenders.ours, workload),
        "own plan": partial(contenders.torchrec, workload),
        "table-wise": partial(contenders.torchrec, workload, table_wise=True),
    }
    times = contenders.compare(field | {name: partial(run, workload) for name, run in others.items()}, rounds)
    return times | {"torchrec": min(times["own plan"], times["table-wise"])}


def run():
    print(f"{'ms a step':10} {'ours':>6} {'TorchRec':>9} {'table-wise':>11} {'DDP':>6} {'dense':>6} {'ratio':>9}  goal")
    for name, workload in WORKLOADS.items():
        times = beside_torchrec(workload, ddp=contenders.ddp, dense=contenders.dense_alone)
        print(
            f"{name:10} {times['ours']:6.1f} {times['own plan']:9.1f} {times['table-wise']:11.1f} {times['ddp']:6.1f} "
            f"{times['dense']:6.1f} {times['torchrec'] / times['ours']:8.2f}x  {TARGETS[name]}x"
        )
