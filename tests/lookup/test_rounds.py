"""What a step costs, in counts that do not depend on the machine."""

import warnings
from collections import Counter
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile

from tests.models import OPTIMIZERS, Zoo, assert_same, everywhere, fit, train_plainly


class Many(L.LightningModule):
    def __init__(
        self, count, rows=100, one_by_one=False, optimizer="adagrad", offsets=None, dim=1, mode="sum", **options
    ):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, 8, mode=mode, **options) for _ in range(count))
        self.one_by_one, self.optimizer, self.offsets, self.dim = one_by_one, optimizer, offsets, dim

    def training_step(self, ids):
        results = []
        for table, own in zip(self.tables, ids, strict=True):
            result = table(own) if self.offsets is None else table(own.view(-1), self.offsets)
            results.append(result.relu() if self.one_by_one else result)
        return torch.cat(results, self.dim).square().mean()

    def configure_optimizers(self):
        options = {"fused": True} if self.optimizer == "adamw" else {}  # or torch itself steps table by table
        return OPTIMIZERS[self.optimizer](self.parameters(), **options)


def batches(count, length=1):
    """The same ids for each table, so that the count of tables does not decide which messages need padding."""
    return lambda rank, step: ((torch.arange(4 * length) * 27 + step) % 100).view(4, length).repeat(count, 1, 1)


class DuringLastStep(L.Callback):
    def __init__(self, context):
        self.context = context

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 2:
            self.entered = self.context.__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 2:
            self.context.__exit__(None, None, None)


def data_collectives(count):
    watch = DuringLastStep(mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single))
    fit(Many(count), None, 3, batches(count), callbacks=[watch])
    return watch.entered.call_count


def test_separate_modules_share_one_round(ranks):
    assert ranks(2).run(data_collectives, 2) == ranks(2).run(data_collectives, 26) == [3, 3]  # ids, rows, gradients


# These only make views or read shapes, and so neither launch a kernel nor wait for a device.
FREE = {
    *("view", "reshape", "_reshape_alias", "as_strided", "slice", "select", "narrow", "unsqueeze", "detach", "alias"),
    *("to", "empty", "coalesce", "is_coalesced", "indices", "values", "_indices", "_values", "_nnz", "_coalesced_"),
    *("sparse_dim", "dense_dim", "sparse_coo_tensor", "_sparse_coo_tensor_unsafe", "split", "split_with_sizes"),
    *("_sparse_coo_tensor_with_dims_and_tensors", "_has_compatible_shallow_copy_type", "unbind", "result_type"),
    *("resize_", "new_empty"),  # of the empty tensors in a sparse gradient
}


# Ids a bag, then options of the model and of the Trainer.
STEPS = {
    "fetch": (1, {}, {}),
    "pool": (40, {}, {}),
    "results made one by one": (1, {"dim": 0}, {}),
    "ragged means": (3, {"mode": "mean", "offsets": torch.tensor([0, 1, 1, 5]), "padding_idx": 0}, {}),
    "maxima": (3, {"mode": "max"}, {}),
    "row-wise Adagrad": (1, {"optimizer": "row_wise"}, {}),
    "sparse AdamW": (1, {"optimizer": "adamw", "sparse": True}, {}),
    "dense AdamW": (1, {"optimizer": "adamw"}, {"accumulate_grad_batches": 2}),
    "accumulation": (1, {}, {"accumulate_grad_batches": 3}),
    "clipped norm": (1, {}, {"gradient_clip_val": 0.1}),
    "clipped values": (1, {}, {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}),
}


def is_launch(event):
    return event.name.startswith("aten::") and event.name.removeprefix("aten::") not in FREE


def is_inner(event):
    """Whether it is part of the CPU's way of doing an operator that is one launch on CUDA.

    A round runs inside the operator that first uses a pending result, and does count.
    """
    parent = event.cpu_parent
    return parent is not None and parent.name != "PythonSubclass" and (is_launch(parent) or is_inner(parent))


def operators(count, sharding, step):
    length, model_options, trainer_options = STEPS[step]
    watch = DuringLastStep(profile(activities=[ProfilerActivity.CPU]))
    model = Many(count, **model_options)
    fit(
        model,
        everywhere(sharding),
        3,
        batches(count, length),
        {"kernel": "torch"},
        callbacks=[watch],
        **trainer_options,
    )
    events = watch.entered.events()
    return Counter(x.name for x in events if is_launch(x) and not is_inner(x)), {event.name for event in events}


def operator_cases():
    """Each kind of step is quick under one plan, and each plan with one or two kinds."""
    quick = {
        "table_wise": ["fetch", "pool"],
        "row_wise": STEPS,
        "column_wise": ["row-wise Adagrad"],
        "data_parallel": ["fetch"],
    }
    return [
        pytest.param(sharding, step, marks=() if step in quick[sharding] else pytest.mark.slow)
        for sharding in quick
        for step in STEPS
    ]


@pytest.mark.parametrize(("sharding", "step"), operator_cases())
def test_operators_a_step_do_not_grow_with_the_tables(ranks, sharding, step):
    few, many = (ranks(2).run(operators, count, sharding, step)[0][0] for count in (4, 24))
    assert few == many


def test_nor_do_they_grow_where_replicas_are_reduced_whole(ranks):
    few, many = (ranks(3).run(operators, count, "data_parallel", "pool")[0] for count in (4, 24))
    assert few[0] == many[0]
    assert few[0]["aten::index_add_"] == 1


def test_the_count_of_operators_sees_every_phase_and_each_has_a_label(ranks):
    counts, labels = ranks(2).run(operators, 4, "table_wise", "fetch")[0]
    assert counts["aten::_fused_adagrad_"] == 1
    assert counts["aten::embedding_bag"] == 4  # the gradients' sums at both ends, and two reads for the update
    assert {f"lightning_shard::{phase}" for phase in ("route", "send_rows", "send_gradients", "update_rows")} <= labels


def warned_of_many_rounds():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(Many(8, one_by_one=True), None, 3, batches(8))
    return [str(warning.message) for warning in caught if "rounds" in str(warning.message)]


def test_many_rounds_are_reported_once_with_the_call_site(ranks):
    (message,) = ranks(2).run(warned_of_many_rounds)[0]
    assert "test_rounds.py:" in message
    assert "call all the tables first" in message


def traffic(wire_dtype=None, length=1):
    def same_ids(rank, step):
        return torch.arange(200).repeat(2)[: 400 // length * length].view(1, -1, length).expand(2, -1, -1)

    options = {"log_traffic": True, "wire_dtype": wire_dtype}
    trainer = fit(Many(2, rows=500), everywhere("table_wise"), 4, same_ids, options, log_every_n_steps=2)
    return {name.removeprefix("sharding/"): float(value) for name, value in trainer.callback_metrics.items()}


def test_traffic_is_logged_and_duplicate_ids_do_not_travel(ranks):
    logged = ranks(2).run(traffic)[0]
    assert (logged["lookups"], logged["unique_ids"], logged["rounds"]) == (2, 400, 1)
    row_bytes = 2 * 200 * 8 * 4  # one table's distinct rows cross, and their gradients
    assert row_bytes < logged["bytes"] < 1.3 * row_bytes
    assert logged["bytes"] - ranks(2).run(traffic, "bf16")[0]["bytes"] == row_bytes / 2


def test_long_bags_are_pooled_on_the_owner(ranks):
    assert ranks(2).run(traffic, length=20)[0]["bytes"] < 200 * 8 * 4


def rounded_on_the_wire(wire_dtype):
    trainer = fit(Zoo("sgd"), everywhere("row_wise"), strategy={"wire_dtype": wire_dtype})
    reference = train_plainly(Zoo("sgd"))
    assert_same(trainer, reference, tolerance=5e-3)
    assert not torch.equal(trainer.strategy.full_state_dict()["user.weight"], reference.user.weight)


@pytest.mark.parametrize("wire_dtype", ["bf16", "fp16"])
def test_half_size_rows_stay_close(ranks, wire_dtype):
    ranks(2).run(rounded_on_the_wire, wire_dtype)


def operators_of_cached_tables(steps):
    for step in steps:
        (length, model_options, trainer_options), counts = STEPS[step], []
        for count in (4, 12):
            watch = DuringLastStep(profile(activities=[ProfilerActivity.CPU]))
            tables = everywhere("row_wise", storage="host", cache_load_factor=1.0)
            model, strategy = Many(count, **model_options), {"kernel": "torch"}
            fit(model, tables, 3, batches(count, length), strategy, callbacks=[watch], **trainer_options)
            counts.append(Counter(x.name for x in watch.entered.events() if is_launch(x) and not is_inner(x)))
        assert counts[0] == counts[1], (step, counts[1] - counts[0], counts[0] - counts[1])


def test_nor_do_they_grow_with_offloaded_tables(ranks):
    ranks(2).run(operators_of_cached_tables, ["fetch", "ragged means", "sparse AdamW", "dense AdamW", "accumulation"])
