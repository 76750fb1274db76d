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

from tests.models import Zoo, assert_same, everywhere, fit, train_plainly


class Many(L.LightningModule):
    def __init__(self, count, one_by_one=False):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(500, 8, mode="sum") for _ in range(count))
        self.one_by_one = one_by_one

    def training_step(self, ids):
        results = [
            table(own).relu() if self.one_by_one else table(own) for table, own in zip(self.tables, ids, strict=True)
        ]
        return torch.cat(results, 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters())


def batches(count, length=1):
    return lambda rank, step: torch.randint(500, (count, 4, length))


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


def operators(count, sharding, length):
    watch = DuringLastStep(profile(activities=[ProfilerActivity.CPU]))
    fit(Many(count), everywhere(sharding), 3, batches(count, length), callbacks=[watch])
    events = watch.entered.events()

    def is_inner(event):  # the CPU's way of doing an operator that is one launch on CUDA
        parent = event.cpu_parent
        return parent is not None and (
            is_inner(parent) or (parent.name[:6] == "aten::" and parent.name[6:] not in FREE)
        )

    names = [
        event.name.removeprefix("aten::") for event in events if event.name[:6] == "aten::" and not is_inner(event)
    ]
    return Counter(name for name in names if name not in FREE), {event.name for event in events}


@pytest.mark.parametrize("length", [1, 40], ids=["fetch", "pool"])
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_operators_a_step_do_not_grow_with_the_tables(ranks, sharding, length):
    (few, labels), (many, _) = (ranks(2).run(operators, count, sharding, length)[0] for count in (4, 24))
    assert few == many
    assert few["_fused_adagrad_"] == 1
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
    trainer = fit(Many(2), everywhere("table_wise"), 4, same_ids, options, log_every_n_steps=2)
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
