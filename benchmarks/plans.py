"""Whether the planner's model of time is true: its plan beside the three uniform ones."""

from functools import partial

from benchmarks import contenders
from benchmarks.workloads import WORKLOADS, Workload
from tests.models import everywhere

UNEQUAL = Workload((4_000_000, 200_000, 50_000, 5_000, 300, 40, 10), lengths=(30, 1, 5, 1, 1, 2, 1))


def run():
    print(f"{'ms a step':10} {'auto':>6} {'table':>6} {'row':>6} {'column':>7} {'auto / best':>12}  (at most 1.05)")
    for name, workload in {"criteo": WORKLOADS["criteo"], "unequal": UNEQUAL}.items():
        field = {
            kind: partial(contenders.ours, workload, everywhere(f"{kind}_wise")) for kind in ("table", "row", "column")
        }
        # Bag lengths cannot be known before the first batch, so the planner is told them.
        lengths = workload.lengths if isinstance(workload.lengths, tuple) else ()
        hints = {f"tables.{number}": {"ids_per_sample": length} for number, length in enumerate(lengths)}
        times = contenders.compare({"auto": partial(contenders.ours, workload, hints)} | field, rounds=5)
        best = min(times[kind] for kind in field)
        print(
            f"{name:10} {times['auto']:6.1f} {times['table']:6.1f} {times['row']:6.1f} {times['column']:7.1f} "
            f"{times['auto'] / best:12.2f}"
        )
