"""The time that does not depend on the data: one rank, a batch of 2, and tables of 1,000 x 16."""

from importlib.util import find_spec

from benchmarks import contenders
from benchmarks.workloads import Collection, Workload

TABLES = (1, 26, 200)
ROUNDS = 7


def collection(workload):
    """TorchRec's `EmbeddingBagCollection`, unchanged, under the strategy."""
    batches = contenders.as_jagged(workload.batches())
    return contenders.train(workload, batches=batches, model=Collection(workload))[1].milliseconds()


def measure():
    """The contenders take turns in one process. Other work only ever adds time, so each one's best round counts."""
    field = {"plain Lightning": contenders.plain_lightning, "ours": contenders.ours}
    if find_spec("torchrec"):
        field["EmbeddingBagCollection"] = collection
    times = {name: {count: [] for count in TABLES} for name in field}
    for _ in range(ROUNDS):
        for count in TABLES:
            for name, contender in field.items():
                times[name][count].append(contender(Workload((1000,) * count, batch=2, width=16)))
    return {name: [min(rounds) for rounds in own.values()] for name, own in times.items()}


def run():
    times = contenders.on_fresh_ranks(measure, size=1)
    plain = times["plain Lightning"][0]
    print(f"{'ms a step, by tables':24}", *(f"{count:8}" for count in TABLES), " a table  above plain")
    for name, own in times.items():
        a_table = (own[-1] - own[0]) / (TABLES[-1] - TABLES[0])
        print(f"{name:24}", *(f"{time:8.2f}" for time in own), f"{a_table:8.3f} {own[0] - plain:12.2f}")
