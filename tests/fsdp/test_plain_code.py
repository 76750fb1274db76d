"""Code that takes a block's parameter for an ordinary tensor gets the plain result, or an error with the fix."""

import io
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from tests.fabric.loops import ending, make_fabric
from tests.fsdp.models import ROW_WISE, Language, fit_sharded, text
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


def writes_in_a_call(write):
    assert_same(fit_sharded(Writes(write, True)), train_plainly(Writes(write, True), 3, text))


@pytest.mark.parametrize("write", [clamp, zero_column, zero_row, fill_slice])
def test_a_block_may_change_its_own_parameters(ranks, write):
    ranks(2).run(writes_in_a_call, write)


class InitialisesItself(Language):
    def __init__(self):
        super().__init__("sgd")
        self.first_call = self.layers[0].up.register_forward_pre_hook(self.initialise)

    def initialise(self, layer, args):
        copy(layer)
        self.first_call.remove()


def initialises_itself():
    assert_same(fit_sharded(InitialisesItself()), train_plainly(InitialisesItself(), 3, text))


def test_a_block_may_set_its_parameters_in_its_first_call(ranks):
    ranks(2).run(initialises_itself)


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


class Penalty(Language):
    def loss(self, batch):
        rows = self.words(batch)
        (slope,) = torch.autograd.grad(self.layers[0](rows, batch).sum(), rows, create_graph=True)
        return super().loss(batch) + slope.square().mean()


def penalises():
    return error_of(fit_sharded, Penalty())


def test_a_gradient_penalty_is_refused_before_it_reads_freed_memory(ranks):
    for error in ranks(2).run(penalises):
        assert "does not support `create_graph=True`" in error


def wrapped():
    model = Language()
    model.layers[0] = checkpoint_wrapper(model.layers[0])
    model.layers[1].up = checkpoint_wrapper(model.layers[1].up)
    return model


def loads_wrapped():
    model = wrapped()
    trainer = fit_sharded(model, 1)
    state = Language(seed=1).state_dict()
    model.load_state_dict(state)
    torch.testing.assert_close(trainer.strategy.full_state_dict(), state)


def test_whole_weights_load_through_wrappers_that_rename_keys(ranks):
    ranks(2).run(loads_wrapped)


class Thaws(BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.layers[2])

    def finetune_function(self, model, epoch, optimizer):
        self.unfreeze_and_add_param_group(model.layers[2], optimizer, initial_denom_lr=1)


def of_the_trainable(parameters):
    return torch.optim.SGD([parameter for parameter in parameters if parameter.requires_grad], lr=0.1)


def distinct_parameters():
    """Lightning leaves out a parameter whose values equal another's."""
    model = Language(of_the_trainable)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


def thaws():
    assert_same(fit_sharded(distinct_parameters(), callbacks=[Thaws()]), train_plainly(distinct_parameters(), 3, text))


def test_lightnings_finetuning_callback_thaws_a_block(ranks):
    ranks(2).run(thaws)


def keeps_parameters():
    plain = Language()
    earlier = list(plain.layers[0].parameters())
    optimizer = torch.optim.SGD(earlier, lr=0.1)
    make_fabric(ROW_WISE, {"shard_dense": True}).setup(plain)
    for use in (optimizer.step, lambda: nn.utils.clip_grad_norm_(earlier, 1.0)):
        with pytest.raises(RuntimeError, match=r"reference to 'layers\.0\.norm\.weight' from before `shard_dense`"):
            use()


def test_parameters_from_before_the_set_up_are_not_skipped_in_silence(ranks):
    ranks(2).run(ending, keeps_parameters)
