"""How often a steady step would make the host wait for an accelerator, and how many headers it takes on CPU."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.loops.optimization import _AutomaticOptimization
from torch import nn
from torch.profiler import ProfilerActivity, profile

from lightning_shard.comm.headers import Headers
from tests.models import OPTIMIZERS, Zoo, assert_same, everywhere, fit, train_plainly, zoo_batch
from tests.ranks import CPU, SIMULATED, rank
from tests.whole import named

# Operators whose result's size, or whose result itself, the host must get from the device.
WAITING = ("item", "is_nonzero", "equal", "nonzero", "bincount", "masked_select", "isin", "coalesce")


class Varied(L.LightningModule):
    """Tables of two widths, with padding, fixed and ragged bags, long and short."""

    def __init__(self, copies, optimizer="adagrad"):
        super().__init__()
        torch.manual_seed(0)
        self.make_optimizer, self.head = OPTIMIZERS[optimizer], nn.Linear(8, 1)
        kinds = [
            lambda: nn.Embedding(500, 8, padding_idx=2),
            lambda: nn.EmbeddingBag(500, 8, mode="mean", padding_idx=0),
            lambda: nn.EmbeddingBag(500, 4, mode="sum", include_last_offset=True),
            lambda: nn.EmbeddingBag(500, 4, mode="sum"),
        ]
        self.tables = nn.ModuleList(make() for _ in range(copies) for make in kinds)

    def loss(self, batch):
        ids, offsets, factors = batch
        calls = [(ids[:4],), (ids, offsets[:-1]), (ids, offsets, factors), (ids[:8].view(4, 2),)]
        results = [table(*calls[index % 4]) for index, table in enumerate(self.tables)]
        return self.head(torch.cat(results, 1).view(-1, 8)).float().square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def varied_batch(rank, step):
    generator = torch.Generator().manual_seed(10 * step + rank)
    ids = torch.cat([torch.tensor([2, 0]), torch.randint(500, (298,), generator=generator)])
    return ids, torch.tensor([0, 10, 10, 70, 300]), torch.rand(300, generator=generator)


class InStep(L.Callback):
    def __init__(self, context, step=5):
        self.context, self.step = context, step

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == self.step:
            self.result = self.context.__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == self.step:
            self.context.__exit__(None, None, None)


def is_inside_an_operator(event):
    parent = event.cpu_parent
    if parent is None or parent.name == "PythonSubclass":  # a round runs inside the first use of a result
        return False
    is_indexing = parent.name in ("aten::index", "aten::index_put_", "aten::_index_put_impl_")  # by a mask, it waits
    is_own = parent.name.startswith("aten::") and not is_indexing
    return is_own or is_inside_an_operator(parent)


@contextmanager
def counting_waits():
    """Only the package's: torch's own optimizers read their step counts, which stay on the host."""
    waits, tolist, repeat = Counter(), torch.Tensor.tolist, torch.repeat_interleave

    def counted(tensor):
        waits["tolist"] += 1
        return tolist(tensor)

    def repeated(*args, **kwargs):
        waits["repeat_interleave"] += "output_size" not in kwargs
        return repeat(*args, **kwargs)

    with (
        mock.patch.object(torch.Tensor, "tolist", counted),
        mock.patch.object(torch, "repeat_interleave", repeated),
        mock.patch("torch.optim.adagrad._get_value", lambda step: step.numpy()),
        mock.patch("torch.optim.adam._get_value", lambda step: float(step.numpy())),
        profile(activities=[ProfilerActivity.CPU]) as profiled,
    ):
        yield waits
    for event in profiled.events():
        name = event.name.removeprefix("aten::")
        if (name in WAITING or "unique" in name) and not is_inside_an_operator(event):
            waits[name] += 1


HOST = {"storage": "host", "cache_load_factor": 0.9}
CASES = {
    "table-wise": (everywhere("table_wise"), {}, 1),
    "row-wise, under autocast": (everywhere("row_wise"), {"precision": "bf16-mixed"}, 1),
    "column-wise": (everywhere("column_wise"), {}, 1),
    "replicated": (everywhere("data_parallel"), {}, 1),
    "mixed": ({"*[02468]": {"sharding": "data_parallel"}, "*": {"sharding": "row_wise"}}, {}, 1),
    "dense updates": (everywhere("row_wise"), {"optimizer": "adamw"}, 1),
    "cached": ({"*[013]": {"sharding": "row_wise", **HOST}, "*": {"sharding": "row_wise"}}, {}, 2),
}


def test_a_steady_step_waits_once_for_the_device_and_once_more_for_caches(ranks):
    ranks(2, SIMULATED).run(run_waits)


def run_waits():
    for name, (tables, options, most) in CASES.items():
        for copies in (1, 3):
            trainer_options, watch = dict(options), InStep(counting_waits())
            model = copies, trainer_options.pop("optimizer", "adagrad")
            trainer = fit(Varied(*model), tables, 6, varied_batch, callbacks=[watch], **trainer_options)
            with named((name, copies, watch.result)):
                assert watch.result.total() == most
                if not trainer_options:
                    assert_same(trainer, train_plainly(Varied(*model), 6, varied_batch), 1e-4)


def test_the_count_sees_each_kind_of_wait():
    values = torch.arange(4)
    with counting_waits() as waits:
        _ = values.tolist(), values[values > 1], int(values[0]), bool(values.any()), values.unique(), values.bincount()
    assert waits.total() == 6


@pytest.mark.parametrize("tables", [None, everywhere("row_wise"), everywhere("table_wise", ranks=[1])])
def test_a_steady_step_takes_four_headers(ranks, tables):
    """One for the lookups, one on each side of autograd's pass, and one before the update."""
    header = ["start", "finish"]
    assert ranks(2, CPU).run(headers_in_a_step, tables) == [[*header, "zero_grad", *header * 3]] * 2


@contextmanager
def noting_headers():
    calls = []

    def noting(owner, name):
        real = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *args: calls.append(name.rpartition("optimizer_")[2]) or real(*args)
        )

    with noting(Headers, "start"), noting(Headers, "finish"), noting(_AutomaticOptimization, "_optimizer_zero_grad"):
        yield calls


def headers_in_a_step(tables):
    watch = InStep(noting_headers())
    assert_same(fit(Varied(1), tables, 6, varied_batch, callbacks=[watch]), train_plainly(Varied(1), 6, varied_batch))
    return watch.result


class Reading(L.Callback):
    def on_before_backward(self, trainer, module, loss):
        module.read()


class GainsHooks(Varied):
    """From its third step on, rank 0 reads a table between forward and backward."""

    def __init__(self, way):
        super().__init__(1)
        self.way, self.reads = way, []

    def read(self, *_):
        if rank() == 0:
            self.reads.append(self.tables[0].weight[:3].tolist())

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2 and self.way == "callback":
            self.trainer.callbacks.append(Reading())
        elif self.way == "replaced callback":  # as when a new one gets the address of one that has gone
            if batch_idx == 0:
                self.trainer.callbacks.append(L.Callback())
            elif batch_idx == 2:
                self.trainer.callbacks[-1].__class__ = Reading
        elif batch_idx == 2 and self.way == "zero_grad":
            optimizer = self.trainer.optimizers[0]
            stock = optimizer.zero_grad
            optimizer.zero_grad = lambda: self.read() or stock()
        elif batch_idx == 2:
            setattr(self, self.way, self.read)


def gain_hooks():
    hooks = ("on_before_zero_grad", "on_before_backward", "on_before_optimizer_step")
    for way in ("callback", "replaced callback", "zero_grad", *hooks):
        with named(way):
            trainer = fit(model := GainsHooks(way), everywhere("row_wise"), 5, varied_batch)
            assert_same(trainer, train_plainly(Varied(1), 5, varied_batch))
            assert len(model.reads) == (0 if rank() else 3)


def test_hooks_that_are_added_during_a_fit_may_use_the_tables(ranks):
    ranks(2).run(gain_hooks)


class Unsteady(Zoo):
    """In some steps one rank, or both, leave a result unused or use a weight directly."""

    def loss(self, batch):
        unused = self.user(batch["user"])
        loss = super().loss(batch) if batch["event"] != "detached" else unused.detach().sum() * self.head[0].bias.sum()
        loss = loss + sum(0 * parameter.sum() for parameter in self.head.parameters())
        if batch["event"] == "direct":
            loss = loss + self.item.weight.square().mean()
        return loss if batch["event"] in ("unused", "detached") else loss + unused.square().mean()


def unsteady_batch(rank, step):
    events = {(2, 0): "unused", (5, 1): "direct", (8, 0): "detached", (8, 1): "detached"}
    return zoo_batch(rank, step) | {"event": events.get((step, rank), "")}


@pytest.mark.parametrize("tables", [everywhere("row_wise"), everywhere("table_wise", ranks=[0])])
def test_steps_whose_gradients_do_not_follow_the_last_round_equal_one_process(ranks, tables):
    ranks(2, CPU).run(run_unsteady, tables)


def run_unsteady(tables):
    trainer = fit(Unsteady("adamw", seed=rank()), tables, 10, unsteady_batch)
    assert_same(trainer, train_plainly(Unsteady("adamw"), 10, unsteady_batch), 5e-5)
