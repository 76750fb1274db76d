"""How many operators a steady step would launch on an accelerator, for its lookups and updates, under Triton."""

from collections import Counter
from unittest import mock

import pytest
from torch.profiler import ProfilerActivity, profile, record_function

from tests.lookup.test_rounds import DuringLastStep, Many, batches, is_inner, is_launch
from tests.models import everywhere, fit

pytest_plugins = ["tests.interpreter"]

TABLES = 26


def is_the_packages(event):
    while event is not None and not event.name.startswith("lightning_shard::"):
        event = event.cpu_parent
    return event is not None


def launches(sharding, length):
    from lightning_shard.store.kernels.triton.launch import Program

    launch = Program.__call__

    def as_one_operator(program, grid, *arguments):
        if 0 not in grid:
            with record_function(f"aten::triton{program.function.__name__}"):
                launch(program, grid, *arguments)

    watch = DuringLastStep(profile(activities=[ProfilerActivity.CPU]))
    with mock.patch.object(Program, "__call__", as_one_operator):
        fit(Many(TABLES), everywhere(sharding), 3, batches(TABLES, length), {"kernel": "triton"}, callbacks=[watch])
    events = watch.entered.events()
    return Counter(x.name for x in events if is_launch(x) and not is_inner(x) and is_the_packages(x))


@pytest.mark.parametrize(
    ("sharding", "length", "most"),
    [("table_wise", 1, 25), ("row_wise", 1, 25), ("table_wise", 8, 25), ("row_wise", 8, 49)],
    ids=["whole tables", "rows", "long bags", "long bags that are split among owners"],
)
def test_lookups_and_updates_of_26_tables_take_few_operators(interpreted, sharding, length, most):
    counts = interpreted(2).run(launches, sharding, length)[0]
    assert counts["aten::triton_step_rows"] == 1
    assert counts.total() <= most, counts
