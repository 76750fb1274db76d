"""One rank's own work on many ranks: the package's functions in one process, over a transport that does nothing."""

import time
import tracemalloc
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from lightning_shard import tuning
from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.headers import LongestHeader
from lightning_shard.comm.mesh import Mesh
from lightning_shard.comm.request_headers import RouteSizes
from lightning_shard.plan.layout import even_shards
from lightning_shard.plan.placement import TablePlan
from lightning_shard.store.build import build_stores
from lightning_shard.store.table import Table

SIZES = (2, 64, 1024)
KEYS = 16_384  # that a rank asks for in a route
TABLES = 1000
DONE = SimpleNamespace(wait=lambda *_: None, is_completed=lambda: True)


class Echo:
    """In place of a gloo group. A rank gets back the headers that it sends."""

    def __init__(self):
        self.waiting = []

    def alltoall_base(self, received, sent, *_):
        received.copy_(sent)
        return DONE

    def recv(self, tensors, *_):
        self.waiting.append(tensors[0])
        return DONE

    def send(self, tensors, *_):
        self.waiting.pop(0).copy_(tensors[0])
        return DONE


@contextmanager
def lone_channel(ranks):
    counter = SimpleNamespace(count_for_header=lambda: 0, note_meeting=lambda: None)
    connections = SimpleNamespace(closed=False, sockets=None, counter=counter, longest_header=LongestHeader())
    mesh = Mesh(size=ranks, timeout=timedelta(seconds=1), control_group=Echo())
    with mock.patch.object(dist, "all_to_all_single", lambda *_, **__: DONE):
        yield Channel(mesh, polls=False, connections=connections)


def least_ms(function, repeats=50):
    times = []
    for _ in range(repeats):
        start = time.thread_time()
        function()
        times.append(time.thread_time() - start)
    return 1e3 * min(times)


def round_ms(ranks, widths):
    """A round's header and its two all-to-alls, with a route for each width. Each owner gets an odd count of keys."""
    counts = [KEYS // ranks + 1] * ranks
    routes = [RouteSizes(label, counts, counts) for label in range(len(widths))]
    keys = [torch.zeros(sum(counts), dtype=torch.int32) for _ in widths]
    rows = [torch.zeros(sum(counts), width) for width in widths]

    with lone_channel(ranks) as channel:

        def exchange(tensors):
            expected = [(wire.TensorSpec(tensor.shape, tensor.dtype), counts) for tensor in tensors]
            wire.all_to_all_split(channel, "a benchmark", [(tensor, counts) for tensor in tensors], expected)

        stages = [lambda: channel.open_round(routes), lambda: exchange(keys), lambda: exchange(rows)]
        return [least_ms(stage) for stage in stages]


def header_ms(ranks):
    with lone_channel(ranks) as channel:
        return least_ms(lambda: channel.all_gather_int("a benchmark", 0))


def lay_out(tables, ranks):
    """The tables are one column wide, so that their own rows take little memory."""
    plans = {}
    for table in tables:
        shards = even_shards(table.rows, 1, "row_wise", range(ranks))
        plans[table] = TablePlan(rows=table.rows, cols=1, sharding="row_wise", shards=shards)
    return plans, build_stores(plans, Mesh(size=ranks), Path(), {})


def layout_cost(ranks):
    """Seconds, and the peak in MB."""
    tables = [Table({str(number): nn.Embedding(100_000 + number, 1, device="meta")}) for number in range(TABLES)]
    seconds = least_ms(lambda: lay_out(tables, ranks), repeats=1) / 1e3
    tracemalloc.start()
    lay_out(tables, ranks)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak / 1e6


def run():
    def row(name, values):
        print(f"{name:44}", *(f"{value:10.3f}" for value in values))

    torch.set_num_threads(1)
    tuning.keep_freed_memory()  # as a run on CPU does
    print(f"{'ranks':44}", *(f"{ranks:10}" for ranks in SIZES))
    row("a header that is the same for all, ms", map(header_ms, SIZES))
    for name, widths in (("one route", [16]), ("two routes", [16, 4])):
        times = [round_ms(ranks, widths) for ranks in SIZES]
        for stage, values in zip(("header", "ids", "rows"), zip(*times, strict=True), strict=True):
            row(f"a round of {name}: {stage}, ms", values)
        row(f"a round of {name}: in all, ms", map(sum, times))
    seconds, megabytes = zip(*map(layout_cost, SIZES), strict=True)
    row(f"laying out {TABLES:,} row-wise tables, s", seconds)
    row(f"laying out {TABLES:,} row-wise tables, MB", megabytes)
