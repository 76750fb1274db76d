"""Step time beside TorchRec and DDP."""

from functools import partial

from benchmarks import contenders
from benchmarks.workloads import WORKLOADS

TARGETS = {"criteo": 1.5, "multi_hot": 1.3, "uniform": 1.1}


def beside_torchrec(workload, rounds=3, **others):
    """Milliseconds a step by contender. The faster of TorchRec's two plans counts."""
    field = {
        "ours": partial(contenders.ours, workload),
        "own plan": partial(contenders.torchrec, workload),
        "table-wise": partial(contenders.torchrec, workload, table_wise=True),
        "helped": partial(contenders.torchrec_helped, workload),
    }
    times = contenders.compare(field | {name: partial(run, workload) for name, run in others.items()}, rounds)
    return times | {"torchrec": min(times["own plan"], times["table-wise"])}


def plain_ddp(workload):
    """Apart from the others, because gloo's reduction of sparse gradients now and then crashes a rank."""
    try:
        return contenders.compare({"ddp": partial(contenders.ddp, workload)})["ddp"]
    except AssertionError as error:
        print(f"Plain DDP failed: {str(error).splitlines()[-1]}")
        return float("nan")


def run():
    columns = ("ours", "own plan", "table-wise", "helped", "dense", "ddp")
    print(f"{'ms a step':10}", *(f"{column:>10}" for column in columns), f"{'ratio':>7}  goal")
    for name, workload in WORKLOADS.items():
        times = beside_torchrec(workload, dense=contenders.dense_alone) | {"ddp": plain_ddp(workload)}
        ratio = times["torchrec"] / times["ours"]
        print(f"{name:10}", *(f"{times[column]:10.1f}" for column in columns), f"{ratio:6.2f}x  {TARGETS[name]}x")
