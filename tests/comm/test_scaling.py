"""A step's work in Python, and its count of headers, do not grow with the ranks or with the routes."""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from torch import nn

import lightning_shard
from lightning_shard.comm import headers, packing
from tests.models import OPTIMIZERS, assert_same, fit, train_plainly
from tests.ranks import CPU, SIMULATED

PACKAGE = Path(lightning_shard.__file__).parent
STEPS = 6  # the dense parameters are not compared in the last
MIXED = {
    "tables.[01]": {"sharding": "data_parallel"},
    "tables.2": {"sharding": "table_wise", "ranks": [1]},
    "tables.3": {"sharding": "column_wise", "ranks": [0, 1]},
    "*": {"sharding": "row_wise"},
}


class Wide(L.LightningModule):
    """Each width is a store, and so a route, of its own. The last table's bags are summed by their owners."""

    def __init__(self, widths, optimizer="adagrad"):
        super().__init__()
        torch.manual_seed(0)
        self.tables = nn.ModuleList(nn.EmbeddingBag(400, width, mode="sum") for width in widths)
        self.head = nn.Linear(sum(widths), 1)
        self.make_optimizer = OPTIMIZERS[optimizer]

    def loss(self, ids):
        results = [table(ids[:, :1]) for table in self.tables[:-1]]
        return self.head(torch.cat([*results, self.tables[-1](ids)], 1) / 10).square().mean()

    def training_step(self, ids):
        return self.loss(ids)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def ids_of(rank, step):
    return torch.randint(400, (15, 20), generator=torch.Generator().manual_seed(10 * step + rank))


class InLastStep(L.Callback):
    def __init__(self, context):
        self.context = context

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == STEPS - 1:
            self.result = self.context.__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == STEPS - 1:
            self.context.__exit__(None, None, None)


def watch_last_step(context, widths, optimizer="adagrad"):
    """Packs as many ranks do."""
    watch = InLastStep(context)
    with mock.patch.object(packing, "MOST_SLICED", 0):
        trainer = fit(Wide(widths, optimizer), MIXED, STEPS, ids_of, callbacks=[watch])
    assert_same(trainer, train_plainly(Wide(widths, optimizer), STEPS, ids_of), 1e-4)
    return watch.result


@contextmanager
def counting_lines():
    """How often each line of the package runs."""
    lines = Counter()

    def trace(frame, event, _):
        file = Path(frame.f_code.co_filename)
        if not file.is_relative_to(PACKAGE):
            return None
        lines[file.relative_to(PACKAGE).as_posix(), frame.f_lineno] += event == "line"
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(earlier)


def lines_of_a_step(optimizer):
    return watch_last_step(counting_lines(), [3, 5, 3, 12, 5, 7, 7], optimizer)


@pytest.mark.parametrize("optimizer", ["adagrad", "row_wise"])
@pytest.mark.parametrize("hardware", [CPU, pytest.param(SIMULATED, marks=pytest.mark.slow)], ids=["cpu", "simulated"])
def test_no_line_of_a_step_runs_once_for_each_rank(ranks, hardware, optimizer):
    two, three, four = (ranks(size, hardware).run(lines_of_a_step, optimizer)[0] for size in (2, 3, 4))
    growing = [line for line in four if 0 < three[line] - two[line] == four[line] - three[line]]
    # Sockets serve few ranks, and polls depend on timing.
    loops = [f"{file}:{number}" for file, number in growing if file not in ("comm/sockets.py", "tuning.py")]
    assert not loops, ", ".join(loops)
    assert sum(count for (file, _), count in four.items() if file == "comm/packing.py") > 0


def headers_of_a_step(most_direct):
    spy = mock.patch.object(headers.Headers, "start", autospec=True, side_effect=headers.Headers.start)
    with mock.patch.object(headers, "MOST_DIRECT", most_direct):
        return watch_last_step(spy, range(2, 30)).call_count


@pytest.mark.parametrize(("hardware", "most_direct"), [(CPU, 32), (SIMULATED, 1)], ids=["direct", "relayed"])
def test_a_steady_step_takes_four_headers_however_many_routes_it_has(ranks, hardware, most_direct):
    assert ranks(2, hardware).run(headers_of_a_step, most_direct) == [4, 4]


def test_headers_become_short_again_and_a_huge_one_is_not_kept():
    longest = headers.LongestHeader()
    for length in (100, 10_000, *[5] * 30):
        longest.note(length)
        assert longest.length == 100
    for _ in range(3):
        longest.note(5)
    assert longest.length == 5
