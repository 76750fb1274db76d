"""What other people's models do with `weight`, in steps and in hooks, against one plain process."""

import copy
import io
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import grad_norm
from torch import nn

from tests.ranks import world
from tests.whole import ITEMS, LAYOUTS, USERS, WIDTH, batch_of, check, named, tie, tied_loss

slow = pytest.mark.slow


def layouts(*slow_ones):
    return pytest.mark.parametrize("layout", [pytest.param(x, marks=[slow] * (x in slow_ones)) for x in LAYOUTS])


def penalty(model, batch):
    return 0.01 * sum(p.square().sum() for p in model.parameters())


def graph_layer(model, batch):
    nodes = torch.cat([model.user.weight, model.item.weight])
    edges = torch.rand(len(nodes), len(nodes), generator=torch.Generator().manual_seed(0)).lt(0.1).float().to_sparse()
    return torch.sparse.mm(edges.to(nodes.device), nodes)[batch["user"]].tanh().mean()


def scores(weight_of):
    return lambda model, batch: F.cross_entropy(model.query(batch) @ weight_of(model).T, batch["item"])


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


def is_first_rank(batch):
    return len(batch["user"]) == 4


IN_A_STEP = {
    "full softmax": {"extra": scores(lambda m: m.item.weight)},
    "normalised rows": {"extra": scores(lambda m: F.normalize(m.item.weight))},
    "all but the last row": {"extra": lambda m, b: F.linear(m.query(b), m.item.weight[:-1]).logsumexp(1).mean()},
    "indexed": {"extra": lambda m, b: m.item.weight[b["item"] - 5].square().mean(), "gathers": False},
    "a few rows": {"extra": lambda m, b: m.item.weight[28:33].sin().sum() + m.user.weight[3, 1], "gathers": False},
    "penalty": {"extra": penalty, "gathers": False},
    "penalty under AdamW": {"extra": penalty, "gathers": False, "optimizer": "adamw"},
    "penalty under RowWiseAdagrad": {"extra": penalty, "gathers": False, "optimizer": "row_wise"},
    "penalty, accumulated": {"extra": penalty, "gathers": False, "accumulate": 2, "steps": 4},
    "penalty on a sparse table": {"extra": penalty, "gathers": False, "sparse": True},
    "Adam on a sparse table that gets a dense gradient": {
        "extra": lambda m, b: m.item.weight[b["item"]].square().mean() + m.user.weight.norm(),
        "sparse": True,
        "optimizer": partial(torch.optim.Adam, lr=0.05, eps=1e-3),
    },
    "norms": {
        "extra": lambda m, b: (
            m.item.weight.norm(dim=1).mean() + m.user.weight.abs().max() + m.item.weight.norm(p=1) / 99
        ),
        "gathers": False,
    },
    "on one rank, in some steps": {
        "extra": lambda m, b: m.item.weight.norm() if is_first_rank(b) and b["user"][0] % 2 else 0,
        "gathers": False,
    },
    "another read on each rank": {
        "extra": lambda m, b: m.item.weight.var() if is_first_rank(b) else m.user.weight.T.flip(0)[2].sum()
    },
    "graph layer": {"extra": graph_layer},
    "a learned scale": {"extra": lambda m, b: (m.item.weight * m.mix.bias).square().mean()},
    "autograd.Function": {"extra": lambda m, b: Scaled.apply(m.item.weight).square().mean()},
    "vmap": {"extra": lambda m, b: torch.vmap(m.item)(b["item"][:, None]).square().mean()},
}


@layouts("cached", "table_wise")
def test_weight_in_a_step(ranks, layout):
    ranks(2).run(run_cases, "IN_A_STEP", layout)


def xavier(model):
    for parameter in model.parameters():
        if parameter.dim() > 1:
            nn.init.xavier_normal_(parameter.data)
    model.seen.append(torch.rand(3))  # the generator is where it would be


def other_initialisers(model):
    nn.init.trunc_normal_(model.item.weight, std=0.3)
    nn.init.kaiming_uniform_(model.user.weight)
    nn.init.constant_(model.item.weight[7], 0.25)
    nn.init.orthogonal_(model.user.weight[:12])
    model.seen.append(torch.rand(3))


@torch.no_grad()
def top_three(model):
    model.seen.append(list((torch.ones(2, WIDTH, device=model.device) @ model.item.weight.T).topk(3)))


@torch.no_grad()
def normalise(model):
    model.item.weight.copy_(F.normalize(model.item.weight))
    model.user.weight.data = F.normalize(model.user.weight.data, p=1)
    model.item.weight.renorm_(2, 0, 0.9)


@torch.no_grad()
def normalise_own_rows(model):
    ranks = [model.global_rank] if model._trainer else range(world())
    ids = torch.cat([batch_of(rank, 0)["item"] for rank in ranks]).to(model.device)
    model.item.weight[ids] = F.normalize(model.item.weight[ids])


@torch.no_grad()
def moving_average(model):
    weight = model.item.weight
    if not hasattr(model, "average"):
        model.average, model.first = weight.detach().clone(), weight * 2
        model.seen += [model.average, model.first]
    model.average.mul_(0.9).add_(weight, alpha=0.1)
    if model._trainer:  # the first values, the last average and the one before it, which goes with the next header
        assert len(model.trainer.strategy.runtime.sharded.service.arrays.stored) <= 3


def swap(model):
    kept = model.item.weight.data
    model.item.weight.data = kept * 0.5
    model.seen.append(model.item(torch.arange(3, device=model.device)).detach() + 0)
    model.item.weight.data = kept


def alone(read):
    """Only rank 0 reads, and every rank compares what that saw."""

    def hook(model):
        value = read(model) if model.global_rank == 0 else None
        model.seen.append(model.trainer.strategy.broadcast(value) if model._trainer else value)

    return hook


def save_and_load(model):
    stream = io.BytesIO()
    torch.save(model.state_dict(), stream)
    return dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))


def reload(model):
    state = {key: value * 0.5 for key, value in model.state_dict().items()}
    model.load_state_dict(state)
    model.load_state_dict({key: value + 0.1 for key, value in save_and_load(model).items()})


def teach(model):
    teacher = copy.deepcopy(model.item).requires_grad_(False)
    assert type(teacher) is nn.Embedding
    vars(model)["teacher"] = teacher


def fill_row(model):
    model.item.weight.data[40].fill_(0.5)
    model.item.weight.data[3, 2:] += 1


IN_A_HOOK = {
    "xavier": {"start": xavier, "gathers": False},
    "other initialisers": {"start": other_initialisers},
    "top three": {"after_batch": top_three},
    "one row": {"after_batch": fill_row, "gathers": False},
    "normalised": {"after_batch": normalise, "gathers": False},
    "clamped": {"after_batch": lambda m: m.item.weight.data.clamp_(max=1), "gathers": False},
    "each rank's own rows": {"after_batch": normalise_own_rows, "gathers": False},
    "moving average": {"after_batch": moving_average, "steps": 6, "gathers": False},
    "swapped and swapped back": {"after_batch": swap, "gathers": False},
    "saved on rank 0": {"after_batch": alone(save_and_load)},
    "a norm on rank 0": {"after_batch": alone(lambda m: m.item.weight.norm().item()), "gathers": False},
    "numpy on rank 0": {"after_batch": alone(lambda m: m.item.weight.detach().cpu().numpy().tolist())},
    "a lookup on rank 0": {"after_batch": alone(lambda m: m.item(torch.arange(ITEMS, device=m.device)).tolist())},
    "loaded": {"after_batch": reload},
    "a frozen teacher": {
        "start": teach,
        "extra": lambda m, b: (m.item(b["item"]) - 2 * m.teacher(b["item"])).square().mean(),
        "gathers": False,
    },
}


@layouts("column_wise", "table_wise")
def test_weight_in_a_hook(ranks, layout):
    ranks(2).run(run_cases, "IN_A_HOOK", layout)


def train_new_rows_only(model):
    mask = (torch.arange(ITEMS, device=model.device) >= 30).float()[:, None]
    model.item.weight.register_hook(lambda gradient: gradient * mask)


def hooks_that_read(model):
    model.item.weight.register_hook(lambda gradient: model.seen.append(gradient.norm()))
    model.item.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    model.user.weight.register_post_accumulate_grad_hook(lambda weight: model.seen.append(weight.grad.abs().sum()))


def zero_in_a_copy(gradient):
    gradient = gradient.clone()
    gradient[:20] = 0
    return gradient


def sparse_parts(model):
    gradient = model.item.weight.grad
    assert gradient.is_sparse and gradient.shape == (ITEMS, WIDTH)
    model.item.weight.grad = gradient = gradient.coalesce()
    model.seen += [gradient.indices().clone(), gradient.values().clone(), gradient.to_dense().sum(0)]
    gradient.values().clamp_(-0.2, 0.2)
    model.user.weight.grad = model.user.weight.grad * 0.5


def dense_parts(model):
    gradient = model.item.weight.grad
    assert not gradient.is_sparse and gradient.shape == (ITEMS, WIDTH)
    model.seen += [gradient, gradient.clone(), gradient.isfinite().all(), gradient.ne(0).any(1).sum()]


def add_noise(model):
    noise = torch.randn(USERS, WIDTH, generator=torch.Generator().manual_seed(0))
    model.user.weight.grad += noise.to(model.device)


def clip(model, order=2.0):
    model.seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3, order))


def own_gradients(model, batch):
    loss = (model.query(batch) * model.item(batch["item"])).sum(1).square().mean() + model.user.weight.norm()
    gradients = torch.autograd.grad(loss, model.parameters(), create_graph=True)
    return 1e-3 * sum(gradient.square().sum() for gradient in gradients)


GRADIENTS = {
    "a mask in a hook": {"start": train_new_rows_only, "gathers": False},
    "a mask in a hook, accumulated": {"start": train_new_rows_only, "accumulate": 2, "steps": 4},
    "hooks that read": {"start": hooks_that_read, "gathers": False},
    "a copy in a hook": {"start": lambda m: m.item.weight.register_hook(zero_in_a_copy), "gathers": False},
    "zeroed rows": {"after_backward": lambda m: m.item.weight.grad[:50].zero_(), "gathers": False},
    "a few zeroed rows": {"after_backward": lambda m: m.item.weight.grad[:20].zero_(), "optimizer": "row_wise"},
    "grad_norm": {"after_backward": lambda m: m.seen.append(grad_norm(m, 2)), "gathers": False},
    "a norm on rank 0": {"after_backward": alone(lambda m: m.item.weight.grad.norm().item())},
    "a norm on rank 0, after the step": {"after_backward": alone(lambda m: m.item.weight.norm().item())},
    "clipped": {"after_backward": clip, "gathers": False},
    "clipped under AdamW": {"after_backward": clip, "gathers": False, "optimizer": "adamw"},
    "clipped by the largest": {"after_backward": partial(clip, order=math.inf), "gathers": False},
    "clipped by value": {"after_backward": lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.05), "gathers": False},
    "noise": {"after_backward": add_noise, "gathers": False, "optimizer": "row_wise"},
    "looks dense": {"after_backward": dense_parts, "gathers": False},
    "looks sparse": {"after_backward": sparse_parts, "sparse": True, "gathers": False},
    "autograd.grad": {"extra": own_gradients, "tolerance": 1e-4},
}


@layouts("row_wise", "cached")
def test_gradients(ranks, layout):
    ranks(2).run(run_cases, "GRADIENTS", layout)


class ScaledEmbedding(nn.Embedding):
    def forward(self, ids):
        return F.embedding(ids, self.weight) * 1.5 + super().forward(ids)


def share_with_other_padding(model):
    model.again = nn.Embedding(ITEMS, WIDTH, padding_idx=int(batch_of(0, 0)["item"][0]))
    model.again.weight = model.item.weight


def jagged(model, batch):
    ids = torch.nested.nested_tensor_from_jagged(batch["item"], batch["item"].new_tensor([0, 1, len(batch["item"])]))
    return model.item(ids).values().square().mean()


def bags_with_max_norm(model):
    model.bags = nn.EmbeddingBag(ITEMS, WIDTH, max_norm=1.0, padding_idx=2)


def set_options(model):
    model.item.padding_idx, model.user.max_norm = int(batch_of(1, 0)["item"][0]), 1.0


MODULES = {
    "tied": {"build": tie, "extra": tied_loss},
    "tied, with padding": {"build": partial(tie, padding_idx=int(batch_of(0, 0)["item"][0])), "extra": tied_loss},
    "its own forward": {"build": lambda m: setattr(m, "item", ScaledEmbedding(ITEMS, WIDTH)), "gathers": False},
    "max_norm": {"build": lambda m: setattr(m.item, "max_norm", 1.0), "gathers": False},
    "bags with max_norm": {"build": bags_with_max_norm, "extra": lambda m, b: m.bags(b["item"][None]).square().sum()},
    "options set in a hook": {"start": set_options, "gathers": False},
    "shared, with other padding": {"build": share_with_other_padding, "extra": lambda m, b: m.again(b["item"]).sum()},
    "jagged ids": {"extra": jagged, "gathers": False},
}


@layouts()
def test_modules(ranks, layout):
    ranks(2).run(run_cases, "MODULES", layout)


@pytest.mark.parametrize(
    ("size", "layout"), [(1, "row_wise"), pytest.param(1, "cached", marks=slow), pytest.param(4, "grid", marks=slow)]
)
def test_other_world_sizes(ranks, size, layout):
    for group in ("IN_A_STEP", "IN_A_HOOK", "GRADIENTS"):
        ranks(size).run(run_cases, group, layout)


def run_cases(group, layout):
    for name, case in globals()[group].items():
        with named(name):
            check(layout, **case)
