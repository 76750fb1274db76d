"""What belongs to a tensor object and not to its values: its `data`, its shape and its hooks."""

import pytest
import torch
from torch import nn

from tests.whole import check, named


def assign_to_gradient(model):
    weight, held = model.item.weight, model.item.weight.grad
    before = held.data
    weight.grad.data = weight.grad.data * 2 + 1
    model.user.weight.grad.data = torch.ones(model.user.weight.shape, device=model.device)
    model.seen += [held is weight.grad, held.tolist(), before.tolist()]


def reshape_in_place(model):
    data = model.item.weight.data
    data /= data.norm(dim=1).unsqueeze_(1)
    data.t_()[1].mul_(2)
    gathered = data.clone()
    gathered.tolist()
    changed = [data, gathered.unsqueeze_(0), data.clone().resize_(2, 3), model.user.weight.data.set_(data[0] + 1)]
    changed.append(model.user.weight.data.clone().resize_as_(model.item.weight).fill_(1))
    model.seen += [(tensor.shape, tensor.tolist(), torch.asarray(tensor, copy=True).shape) for tensor in changed]


def straight_through(model, batch):
    signs = model.item.weight.clone()
    signs.data = signs.data.sign()
    return (signs * model.item.weight).mean()


def hook_on_a_view(model, batch):
    rows = model.item.weight[1:]
    rows.register_hook(lambda gradient: gradient * 3)
    return rows.square().mean()


def gradient_of_a_view(model, batch):
    model.columns = model.item.weight.T
    model.columns.retain_grad()
    return model.columns.square().mean()


def keep_a_hooked_view(model):
    model.rows = model.item.weight[1:]
    model.rows.register_hook(lambda gradient: gradient)


def write_what_needs_a_gradient(model, batch):
    weight, queries, ids = model.item.weight, model.query(batch), batch["item"]
    sums, assigned, sliced = torch.zeros_like(weight), weight.detach().clone(), torch.ones_like(weight)
    detached, added = (weight * 2).detach(), torch.zeros_like(weight)
    sums.index_add_(0, ids, queries)
    assigned[ids[:1]] = queries[:1]
    sliced[2:4].mul_(queries[:2])
    detached[5] = queries[0]
    added.add_(weight)
    written = (sums, assigned, sliced, detached, added)
    assert all(tensor.requires_grad for tensor in written)
    return sum((tensor * weight).sum() for tensor in written) / 50


def change_a_leaf(model):
    shared, copied = nn.Parameter(model.item.weight.data), nn.Parameter(model.item.weight.data.clone())
    for _ in range(2):
        (shared.square().sum() + copied.square().sum()).backward()
        model.item.weight.data.mul_(0.5)
        copied.data = copied.data * 3
    model.seen += [shared.grad, copied.grad]


def assign_to_ordinary_tensors(model):
    ids = torch.arange(3, device=model.device)
    for value in (
        model.item.weight,
        model.item.weight.data * 2,
        model.item(ids),
        model.user(ids) @ model.item.weight.T,
    ):
        ordinary = torch.zeros(1, device=model.device)
        ordinary.data = value
        model.seen.append(ordinary.tolist())


def with_nested_ids(model, batch):
    ids = torch.nested.nested_tensor([batch["item"][:1], batch["item"][1:]], layout=torch.jagged)
    return nn.functional.embedding(ids, model.item.weight).values().square().mean()


CASES = {
    "ordinary.data = ...": {"after_batch": assign_to_ordinary_tensors},
    "a function of nested ids": {"extra": with_nested_ids},
    "grad.data = ...": {"after_backward": assign_to_gradient},
    "shapes changed in place": {"after_batch": reshape_in_place},
    "straight through": {"extra": straight_through},
    "writes that need a gradient": {"extra": write_what_needs_a_gradient, "optimizer": "sgd"},
    "a leaf whose values change": {"after_batch": change_a_leaf},
    "a hook on a view": {"extra": hook_on_a_view},
    "a hooked view that is kept": {"start": keep_a_hooked_view, "extra": lambda m, b: m.rows.square().mean()},
    "retain_grad on a view": {
        "extra": gradient_of_a_view,
        "after_backward": lambda model: model.seen.append(model.columns.grad.sign()),
    },
}


@pytest.mark.parametrize(
    "layout", ["row_wise", "column_wise", pytest.param("cached", marks=pytest.mark.slow), "data_parallel"]
)
def test_changes_to_the_object_equal_plain_torch(ranks, layout):
    ranks(2).run(run_cases, layout)


def run_cases(layout):
    for case, options in CASES.items():
        with named(case):
            check(layout, steps=2, **options)
