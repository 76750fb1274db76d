"""Whole fits on the Triton kernel, against one plain process."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from lightning_shard.reshard.kernels import kernel_problem
from lightning_shard.store.base import RowStore
from lightning_shard.store.kernels.stock import TorchKernel
from tests.half import assert_rounded_alike, half, rounding
from tests.legs import STEPS, assert_holds, leg
from tests.models import OPTIMIZERS, Zoo, assert_same, everywhere, fit, train_plainly
from tests.ranks import CPU, device_of, rank
from tests.trainer.helpers import MIXED

pytest_plugins = ["tests.interpreter"]

TRITON = {"kernel": "triton"}
RULES = OPTIMIZERS | {"sparse_adam": partial(torch.optim.SparseAdam, lr=0.02, eps=1e-3)}


class Bags(Zoo):
    """Tables of one width, and so few launches, with single ids and weighted, padded bags."""

    def __init__(self, optimizer):
        super().__init__(RULES[optimizer])
        del self.item, self.bias, self.bags, self.head
        sparse = optimizer == "sparse_adam"
        self.user = nn.Embedding(37, 8, padding_idx=3, sparse=sparse)
        self.tags = nn.EmbeddingBag(41, 8, mode="sum", padding_idx=0, sparse=sparse)
        self.register_parameter("shift", None if sparse else nn.Parameter(torch.zeros(())))

    def forward(self, batch):
        tags = self.tags(batch["tags"] % 7, batch["offsets"], batch["tags"] / 41)
        scores = (self.user(batch["user"] % 5) * tags).sum(1) / 4
        return scores if self.shift is None else scores + self.shift


def fits(make_model, tables, steps=2, **options):
    """A fit in which every update is fused, and the torch kernel sums nothing."""
    assert kernel_problem("triton", device_of(rank())) is None  # the check runs the torch kernel, so it goes first
    with (
        mock.patch("torch.embedding_bag", side_effect=AssertionError("The torch kernel summed.")),
        mock.patch.object(TorchKernel, "_sum_by_slot", side_effect=AssertionError("The torch kernel stepped.")),
        mock.patch.object(RowStore, "sum_and_update", autospec=True, side_effect=RowStore.sum_and_update) as fused,
    ):
        trainer = fit(make_model(), tables, steps, strategy=TRITON, **options)
    assert {table.kernel for table in trainer.strategy.plan.tables.values()} == {"triton"}
    trainer.fused_updates = fused.call_count
    return trainer


def matches(optimizer, tables):
    make_model = partial(Bags, optimizer)
    assert_same(fits(make_model, tables), train_plainly(make_model(), 2))


def matches_in_bf16(optimizer, layout):
    trainer = fits(partial(Bags, optimizer), half(layout))
    assert_rounded_alike(trainer.strategy.full_state_dict(), train_plainly(rounding(Bags(optimizer)), 2).state_dict())


def test_a_fit_on_two_ranks_matches_one_process(interpreted):
    interpreted(2).run(matches, "adagrad", everywhere("row_wise"))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "row_wise", "sparse_adam"])
def test_every_rule_matches_in_every_layout_and_in_bf16(interpreted, optimizer):
    for sharding in ("table_wise", "column_wise", "data_parallel"):
        interpreted(2).run(matches, optimizer, everywhere(sharding))
    interpreted(2).run(matches_in_bf16, optimizer, {"sharding": "row_wise", "storage": "host"})


def zoo_matches(optimizer, tables):
    trainer = fit(Zoo(optimizer), tables, 2, strategy=TRITON)
    assert_same(trainer, train_plainly(Zoo(optimizer), 2))


@pytest.mark.slow
def test_every_kind_of_lookup_matches_also_under_a_dense_optimizer_and_on_the_cpus_path(interpreted):
    interpreted(2).run(zoo_matches, "adamw", MIXED)
    interpreted(1, CPU).run(zoo_matches, "adagrad", None)


def changes_kernel(folder):
    leg(Bags("adagrad"), everywhere("row_wise"), save=folder / "first.ckpt", strategy=TRITON)
    leg(Bags("adagrad"), None, folder / "first.ckpt", folder / "second.ckpt", strategy={"kernel": "torch"})
    leg(Bags("adagrad"), None, folder / "second.ckpt", folder / "third.ckpt", number=3, strategy=TRITON)
    assert_holds(folder / "third.ckpt", train_plainly(Bags("adagrad"), 3 * STEPS))
    fits(partial(Bags, "sgd"), None, 1).strategy.plan.save(folder / f"{rank()}.json")
    trainer = fit(Bags("sgd"), strategy={"plan": folder / f"{rank()}.json", "kernel": "torch"})
    assert {table.kernel for table in trainer.strategy.plan.tables.values()} == {"torch"}


@pytest.mark.slow
def test_checkpoints_and_plans_open_under_another_kernel(interpreted, tmp_path):
    interpreted(1).run(changes_kernel, tmp_path)
