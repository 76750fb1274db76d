"""Code that takes a block's parameter for an ordinary tensor gets the plain result, or an error with the fix."""

import io
import pickle

import lightning as L
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.fsdp.models import Language, fit_sharded, text
from tests.legs import error_of
from tests.models import assert_same, train_plainly
from tests.ranks import rank


class SideLoss(Language):
    """Each layer leaves a loss aside, after it has computed its output."""

    def __init__(self, kind):
        super().__init__("sgd")
        self.kind = kind
        self.aside = []
        for layer in self.layers:
            layer.gate.register_forward_hook(self.keep)
            layer.register_forward_hook(self.penalise)

    def keep(self, gate, args, output):
        if self.kind == "inner":
            self.aside.append(output.square().mean())

    def penalise(self, layer, args, output):
        if self.kind == "weight":
            self.aside.append(layer.up.weight.square().mean())
        elif self.kind != "inner":
            self.aside.append(layer.up(args[0]).square().mean())

    def loss(self, batch):
        self.aside = []
        hidden = self.words(batch)
        for layer in self.layers:
            is_recomputed = self.kind == "recomputed"
            hidden = checkpoint(layer, hidden, batch, use_reentrant=False) if is_recomputed else layer(hidden, batch)
        return sum(self.aside) + (0 if self.kind == "inner" else hidden.square().mean())


def trains_with_a_side_loss(kind):
    options = {"find_unused_parameters": True}
    trainer = fit_sharded(SideLoss(kind), shard_dense=["Block"], strategy=options)
    assert_same(trainer, train_plainly(SideLoss(kind), 3, text))


@pytest.mark.parametrize("kind", ["weight", "input", "inner", "recomputed"])
def test_a_loss_may_use_what_a_block_has_left_aside(ranks, kind):
    ranks(2).run(trains_with_a_side_loss, kind)


def clamp(layer):
    layer.weight.data.clamp_(-0.1, 0.1)


def shrink(layer):
    layer.weight.data *= 0.5


@torch.no_grad()
def copy(layer):
    layer.weight.copy_(layer.weight.clamp(-0.1, 0.1))


def zero_column(layer):
    layer.weight.data[:, 1].zero_()


def assign(layer):
    layer.weight.data = layer.weight.data.clamp(-0.1, 0.1)


def assign_gradient(layer):
    layer.weight.grad.data = layer.weight.grad * 3


def zero_row(layer):
    layer.weight.data[0].zero_()


def fill_slice(layer):
    layer.bias.data[:1].fill_(3)


class Writes(Language):
    def __init__(self, write, in_call):
        super().__init__("sgd")
        self.write = None if in_call else write
        if in_call:
            self.layers[0].up.register_forward_pre_hook(lambda layer, _: write(layer))

    def on_before_optimizer_step(self, optimizer):
        if self.write:
            self.write(self.layers[0].up)


def writes(write):
    reference = train_plainly(Writes(write, False), 3, text, before_step=lambda model, _: write(model.layers[0].up))
    assert_same(fit_sharded(Writes(write, False)), reference)


@pytest.mark.parametrize("write", [clamp, shrink, copy, zero_column])
def test_a_write_in_place_between_calls_takes_effect(ranks, write):
    ranks(2).run(writes, write)


def refuses_write(write, in_call):
    return error_of(fit_sharded, Writes(write, in_call))


@pytest.mark.parametrize(
    ("write", "in_call", "message"),
    [
        (assign, False, "assigning to `.data` would not change"),
        (assign_gradient, False, "assigning to `.data` would not change"),
        (zero_row, False, "indexing them gives a copy"),
        (fill_slice, False, "indexing them gives a copy"),
        (assign, True, "assigning to `.data` would not change"),
        (clamp, True, "Block 'layers.0' has changed one of its parameters"),
        (shrink, True, "Block 'layers.0' has changed one of its parameters"),
        (copy, True, "Block 'layers.0' has changed one of its parameters"),
    ],
)
def test_a_write_that_would_be_lost_is_refused(ranks, write, in_call, message):
    for error in ranks(2).run(refuses_write, write, in_call):
        assert message in error


def saves():
    model = Language()
    trainer = fit_sharded(model, 1)
    for state in (model.state_dict(), trainer.optimizers[0].state_dict()):
        with pytest.raises(pickle.PicklingError, match="full_state_dict"):
            torch.save(state, io.BytesIO())
    file = io.BytesIO()
    torch.save(trainer.strategy.full_state_dict(), file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file), train_plainly(Language(), 1, text).state_dict())


def test_one_ranks_rows_are_not_saved_as_if_they_were_the_model(ranks):
    ranks(2).run(saves)


class ComputesAlone(L.Callback):
    def __init__(self, method):
        self.method = method

    def on_train_batch_end(self, trainer, model, *_):
        if rank() == 0:
            getattr(model.layers[0].up.weight, self.method)()


def computes_alone(method):
    return error_of(fit_sharded, Language(), callbacks=[ComputesAlone(method)])


@pytest.mark.parametrize("method", ["std", "full_tensor"])
def test_one_rank_that_needs_a_whole_parameter_does_not_hang(ranks, method):
    for error in ranks(2).run(computes_alone, method, seconds=30):
        assert "the whole of a tensor under FSDP2" in error
