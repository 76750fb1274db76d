"""Optimizers that wrap others train and resume as they do in plain torch, or are refused."""

from functools import partial

import pytest
import torch
from torch import nn

from lightning_shard import consolidate
from tests.models import LAYOUTS, OPTIMIZERS, Zoo, assert_same, everywhere, fit, loader, make_trainer, zoo_batch
from tests.ranks import rank, world


class Keyed(torch.optim.Optimizer):
    """Shaped like TorchRec's: no `Optimizer.__init__`, and state by name that loads only into existing tensors."""

    def __init__(self, params, make):
        self._optimizer = make(list(params.values()))
        self.params, self.state, self.param_groups = params, self._optimizer.state, self._optimizer.param_groups
        self._optimizer_step_pre_hooks, self.defaults = {}, {}

    def step(self, closure=None):
        self._optimizer.step(closure=closure)

    def zero_grad(self):
        self._optimizer.zero_grad()

    def state_dict(self):
        names = {parameter: name for name, parameter in self.params.items()}
        return {"state": {names[parameter]: dict(state) for parameter, state in self.state.items()}}

    def load_state_dict(self, saved):
        assert len(saved["state"]) == len(self.state)
        for name, state in saved["state"].items():
            for key, value in state.items():
                self.state[self.params[name]][key].copy_(value)


class Combined(Keyed):
    params = property(lambda self: {name: p for _, inner in self.optimizers for name, p in inner.params.items()})
    state = property(lambda self: {p: state for _, inner in self.optimizers for p, state in inner.state.items()})
    param_groups = property(lambda self: [group for _, inner in self.optimizers for group in inner.param_groups])

    def __init__(self, *optimizers):
        self.optimizers, self.defaults = [("", inner) for inner in optimizers], {}

    def step(self, closure=None):
        for _, inner in self.optimizers:
            inner.step(closure=closure)

    def zero_grad(self):
        for _, inner in self.optimizers:
            inner.zero_grad()


class Lookahead:
    """Not an Optimizer at all. It computes with the weights, and leaves saving and loading to the one inside."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state = inner.state

    def step(self, closure=None):
        self.inner.step(closure)
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["slow"] = state.get("slow", parameter.data.clone()).lerp_(parameter.data, 0.5)
            parameter.data.copy_(state["slow"])

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["inner"])


class Sharing(torch.optim.Optimizer):
    """It shares the inner state and groups, and so inherits saving and loading."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.state = inner, inner.state

    def step(self, closure=None):
        self.inner.step(closure)


class Clipping(Keyed):
    def step(self, closure=None):
        closure()
        nn.utils.clip_grad_norm_(self.params.values(), 0.1)
        self._optimizer.step()


def combined(model):
    tables = {name: parameter for name, parameter in model.named_parameters() if not name.startswith("head")}
    dense = {name: parameter for name, parameter in model.named_parameters() if name not in tables}
    return Combined(Keyed(tables, OPTIMIZERS["adagrad"]), Keyed(dense, OPTIMIZERS["adamw"]))


def lookahead(model):
    return Lookahead(OPTIMIZERS["adagrad"](model.parameters()))


def sharing(model):
    return Sharing(OPTIMIZERS["adamw"](model.parameters()))


class Wrapped(Zoo):
    def configure_optimizers(self):
        return self.make_optimizer(self)

    def on_train_epoch_start(self):
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = 0.1 / (1 + self.current_epoch)


def train_with_closures(model, epochs, steps=2):
    """As Lightning steps it: a combined optimizer runs the closure once for each optimizer in it."""
    optimizer = model.configure_optimizers()

    def closure(step):
        optimizer.zero_grad()
        (sum(model.loss(zoo_batch(other, step)) for other in range(world())) / world()).backward()

    for epoch in range(epochs):
        for group in optimizer.param_groups:
            group["lr"] = 0.1 / (1 + epoch)
        for step in range(steps):
            optimizer.step(partial(closure, step))
    return model, optimizer


def trains_and_resumes(wrap, directory):
    (half, plain), (whole, _) = train_with_closures(Wrapped(wrap), 1), train_with_closures(Wrapped(wrap), 2)
    strategy = {"partition_optimizer": wrap is combined}
    for layout, other in zip(LAYOUTS, LAYOUTS[1:] + LAYOUTS[:1], strict=True):
        trainer = fit(Wrapped(wrap), {"*": layout}, 2, strategy=strategy)
        assert_same(trainer, half)
        trainer.save_checkpoint(directory / "sharded.ckpt")
        resumed = make_trainer({"*": other}, strategy, max_epochs=2)
        resumed.fit(Wrapped(wrap, seed=1), loader(2), ckpt_path=directory / "sharded.ckpt")
        assert_same(resumed, whole)
        assert "step" not in vars(resumed.optimizers[0])

    consolidate(directory / "sharded.ckpt", file := directory / f"{rank()}.ckpt")
    saved, expected = torch.load(file)["optimizer_states"][0], plain.state_dict()
    torch.testing.assert_close(saved.get("inner", saved)["state"], expected.get("inner", expected)["state"])
    resumed = make_trainer(everywhere("row_wise"), max_epochs=2)
    resumed.fit(Wrapped(wrap, seed=1), loader(2), ckpt_path=file)
    assert_same(resumed, whole)


@pytest.mark.parametrize("wrap", [combined, lookahead, sharing])
def test_a_wrapper_trains_saves_and_resumes_as_in_plain_torch(ranks, tmp_path, wrap):
    ranks(2).run(trains_and_resumes, wrap, tmp_path)


def clipping(model):
    return Clipping(dict(model.named_parameters()), OPTIMIZERS["adamw"])


def takes_a_norm():
    for layout in LAYOUTS:
        assert_same(fit(Wrapped(clipping), {"*": layout}, 2), train_with_closures(Wrapped(clipping), 1)[0])


def test_a_wrapper_that_takes_a_norm_sees_whole_tables(ranks):
    ranks(2).run(takes_a_norm)


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Zoo(partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adagrad, lr=0.1))
    with pytest.raises(ValueError, match=r"ZeroRedundancyOptimizer cannot.*`partition_optimizer=True`"):
        fit(model, everywhere("row_wise"))
    torch.testing.assert_close(model.cpu().state_dict(), Zoo().state_dict())


def test_zero_redundancy_is_refused_before_it_touches_a_table(ranks):
    ranks(2).run(zero_redundancy)
