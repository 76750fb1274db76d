"""The user's optimizer, on tables."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import optim

from lightning_shard import RowWiseAdagrad
from lightning_shard.reshard import planning
from tests.models import Zoo, assert_same, everywhere, fit, train_plainly


class Lars(optim.Optimizer):
    """Scales each step by the whole tensor's norm."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            parameter -= self.scale(parameter) * self.param_groups[0]["lr"] * parameter.grad
        return loss

    def scale(self, parameter):
        return parameter.norm()


class ElementWise(Lars):
    def scale(self, parameter):
        return parameter.abs()


EXACT = {
    "adagrad with rate decay": partial(optim.Adagrad, lr=0.1, lr_decay=0.3, initial_accumulator_value=0.2),
    "adagrad with weight decay": partial(optim.Adagrad, lr=0.1, weight_decay=0.1, eps=1e-3),
    "maximize": partial(optim.SGD, lr=0.01, maximize=True),
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.5, nesterov=True),
    "rmsprop": partial(optim.RMSprop, lr=0.003, eps=1e-3, centered=True),
    "nadam": partial(optim.NAdam, eps=1e-3),
    "fused adam": partial(optim.Adam, eps=1e-3, fused=True),
    "a stranger's": ElementWise,
}


def matches(optimizer, sharding):
    assert_same(fit(Zoo(optimizer), everywhere(sharding)), train_plainly(Zoo(optimizer)))


@pytest.mark.parametrize("name", EXACT)
def test_element_wise_optimizers_are_exact(ranks, name):
    ranks(3).run(matches, EXACT[name], "column_wise")


class Lazy:
    """Plain Adam on the used rows: it steps everything, and the unused rows and their state are put back."""

    def __init__(self, make, parameters):
        self.inner = make(parameters)
        self.zero_grad = self.inner.zero_grad

    @torch.no_grad()
    def step(self):
        kept = []
        for parameter in self.inner.param_groups[0]["params"]:
            if parameter.grad.is_sparse:
                unused = torch.ones(len(parameter), dtype=torch.bool)
                unused[parameter.grad.coalesce().indices()[0]] = False
                state = {key: value.clone() for key, value in self.inner.state[parameter].items()}
                kept.append((parameter, unused, parameter.clone(), state))
                parameter.grad = parameter.grad.to_dense()
        self.inner.step()
        for parameter, unused, weight, state in kept:
            parameter[unused] = weight[unused]
            for key, value in self.inner.state[parameter].items():
                if key != "step":
                    value[unused] = state[key][unused] if state else 0


def lazily(make, sharding, by_option):
    tables = everywhere(sharding, sparse_updates=by_option or None)
    assert_same(fit(Zoo(make, sparse=not by_option), tables), train_plainly(Zoo(partial(Lazy, make), sparse=True)))


@pytest.mark.parametrize("sharding", ["row_wise", "column_wise", "data_parallel"])
@pytest.mark.parametrize(
    ("make", "by_option"),
    [
        (partial(optim.AdamW, lr=0.02, eps=1e-3, weight_decay=0.1), True),
        (partial(optim.Adam, lr=0.02, eps=1e-3, weight_decay=0.1, amsgrad=True), False),
    ],
    ids=["adamw", "amsgrad"],
)
def test_sparse_updates_make_adam_touch_only_used_rows(ranks, make, by_option, sharding):
    ranks(2).run(lazily, make, sharding, by_option)


def sparse_adam(parameters):
    return optim.SparseAdam([p for p in parameters if p.requires_grad], lr=0.02, eps=1e-3)


def matches_sparse_adam(sharding):
    model, reference = Zoo(sparse_adam, sparse=True), Zoo(sparse_adam, sparse=True)
    for zoo in (model, reference):
        zoo.head.requires_grad_(False)
    assert_same(fit(model, everywhere(sharding)), train_plainly(reference))


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "data_parallel"])
def test_sparse_adam_is_exact(ranks, sharding):
    ranks(2).run(matches_sparse_adam, sharding)


def refused(make, message, **options):
    with pytest.raises(ValueError, match=message):
        fit(Zoo(make), everywhere("row_wise", **options))


@pytest.mark.parametrize("sharding", ["row_wise", "data_parallel"])
def test_an_optimizer_that_needs_whole_tensors_is_exact(ranks, sharding):
    ranks(2).run(matches, Lars, sharding)


def test_sparse_updates_are_refused_where_they_would_change_the_mathematics(ranks):
    ranks(2).run(refused, optim.RMSprop, "moves unused rows", sparse_updates=True)


def advice():
    planning._say_once.cache_clear()
    with mock.patch.object(planning.log, "warning") as warning:
        for optimizer in ("adagrad", "adamw", "adamw"):
            fit(Zoo(optimizer))
    return [call.args[0] for call in warning.call_args_list]


def test_the_cost_of_dense_updates_is_said_once_with_the_remedy(ranks):
    (message,) = ranks(1).run(advice)[0]
    assert "sparse_updates=True" in message


class Halving(Zoo):
    def on_after_backward(self):
        self.user.weight.grad.mul_(0.5)
        self.item.weight.grad = self.item.weight.grad * 3
        self.bias.weight.grad = None


def edited_gradients():
    reference = train_plainly(Halving("sgd"), before_step=lambda model, _: model.on_after_backward())
    assert_same(fit(Halving("sgd"), everywhere("row_wise")), reference)


def test_a_hook_that_edits_table_gradients_is_obeyed(ranks):
    ranks(2).run(edited_gradients)


@pytest.mark.parametrize("sparse", [False, True])
def test_row_wise_adagrad_follows_its_formula(sparse):
    matrix, vector, scalar = (torch.nn.Parameter(torch.zeros(shape)) for shape in ((3, 2), (2,), ()))
    optimizer = RowWiseAdagrad([matrix, vector, scalar], lr=1.0, eps=0.0, initial_accumulator_value=11.0)
    gradient = torch.tensor([[1.0, 3.0], [0.0, 0.0], [-7.0, 1.0]])  # mean squares 5, 0 and 25
    matrix.grad = gradient.to_sparse(1) if sparse else gradient
    vector.grad, scalar.grad = torch.tensor([5.0, 0.0]), torch.tensor(5.0)
    optimizer.step()
    assert optimizer.state[matrix]["sum"].tolist() == [16, 11, 36]
    torch.testing.assert_close(matrix.data, -gradient / torch.tensor([[4], [1], [6]]))
    assert [*vector.tolist(), scalar.item()] == pytest.approx([-5 / 6, 0, -5 / 6])
