"""Products with a whole table, as people write them: exact, and without a gather."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchmetrics.functional import accuracy

from tests.whole import ITEMS, LAYOUTS, check, named, small_tiles, tie, tied_loss


def scores(model, batch):
    return model.query(batch) @ model.item.weight.T


def sequences(model, batch):
    """[users, 3 positions, items]"""
    hidden = model.query(batch)[:, None] * torch.arange(1, 4, device=model.device)[:, None] / 2
    return model.head(hidden) if hasattr(model, "head") else hidden @ model.item.weight.t()


def labels(batch):
    return torch.stack([batch["item"], batch["user"], batch["item"].flip(0)], 1).masked_fill(
        batch["user"][:, None] < 4, -100
    )


def loss(change=lambda x, model, batch: x, **options):
    return lambda m, b: F.cross_entropy(change(scores(m, b), m, b), b["item"].clamp(2, ITEMS - 3), **options).sum()


def with_parameters(model):
    model.temperature, model.bias = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.randn(ITEMS))


def all_used(extra):
    return lambda m, b: extra(m, b) + 0 * (m.temperature + m.bias.sum())


def causal(model, batch):
    logits = sequences(model, batch).float()
    shifted = logits[..., :-1, :].contiguous().view(-1, logits.size(-1))
    return F.cross_entropy(shifted, labels(batch)[..., 1:].reshape(-1), reduction="sum") / 9


def without_padding(scores, model, batch):
    scores[:, 0] = -torch.inf
    scores[..., [1, -1]] = -7.0
    scores /= 1.5
    return scores


def seen(batch):
    return torch.stack([batch["item"].clamp(2, ITEMS - 3) + 1, torch.ones_like(batch["item"])], 1)


def without_seen(scores, model, batch):
    scores[torch.arange(len(scores), device=scores.device)[:, None], seen(batch)] = -9.0
    return scores


def column_mask(model):
    return torch.arange(ITEMS, device=model.device) < 2


def last_position(model, batch):
    logits = sequences(model, batch)[:, -1]
    logits[:, 0] = -torch.inf
    return -logits.log_softmax(-1).gather(1, batch["item"].clamp(min=1)[:, None]).mean()


def ranked(model, batch):
    x = scores(model, batch)
    values, ids = x.scatter(1, seen(batch), -torch.inf).topk(5)
    worst = x.log_softmax(1).topk(2, largest=False).values
    return (values * ids.cos()).mean() + (x.max(1).values * x.argmax(-1).sin()).mean() + worst.mean() / 9


def twice(model, batch):
    x = scores(model, batch)
    return F.cross_entropy(x, batch["item"]) + F.cross_entropy(x, batch["user"]) + x.logsumexp(1).square().mean() / 9


def on_one_rank(model, batch):
    some = {name: ids[: 0 if len(ids) == 4 else None] for name, ids in batch.items()}
    return F.cross_entropy(model.head(model.query(some)), some["item"], reduction="sum")


def weighted_and_smoothed(model, batch):
    logits, weight = sequences(model, batch), torch.linspace(1, 2, ITEMS, device=model.device)
    logits[..., 0] = -3.0
    logits[0, 1, 5] = -2.0
    return sum(
        F.cross_entropy(logits.mT, labels(batch), weight, label_smoothing=0.2, reduction=reduction).mean()
        for reduction in ("mean", "none")
    )


def written_out(model, batch):
    """Hugging Face's label smoother, and the ways to pick a target's score."""
    x, targets = sequences(model, batch), batch["item"]
    costs, last = -x.log_softmax(-1), x[:, -1].softmax(-1)
    smoothed = costs.take_along_dim(targets.view(-1, 1, 1), 2) + costs.sum(-1, keepdim=True) / ITEMS
    picked = last[range(len(last)), targets].log() + x[:, 0].mean(1) + x[..., [3, -1]].mean()
    return (
        smoothed.mean() - picked.mean() + torch.topk(input=last, k=2).values.sum() * costs.argmin(axis=2).sin().mean()
    )


def as_in_recbole(model, batch):
    """The model returns flat scores, and the caller still holds them while it masks a view."""
    flat, users = scores(model, batch).view(-1), torch.arange(len(batch["user"]), device=model.device)
    x = flat.view(-1, ITEMS)
    x[:, 0] = -torch.inf
    x[users, seen(batch)[:, 0]] = -torch.inf
    positives = torch.zeros_like(x, dtype=torch.int)
    positives[users, batch["item"]] = 1
    values, ids = x.topk(20)
    recall = accuracy(x, batch["item"], "multiclass", num_classes=ITEMS, top_k=20)
    return (values * (positives.gather(1, ids) + recall)).mean()


def one_user_at_a_time(model, batch):
    x = scores(model, batch)
    for user, ids in enumerate(seen(batch).tolist()):
        x[user, ids[:user]] = -torch.inf
        x[user][[1, 9 + user]] = 2.0
    return sum(row.logsumexp(0) for row in x) / 9


def in_chunks(model, batch):
    logits = (sequences(model, batch).mT / 2).mT.view(-1, ITEMS)  # dividing keeps the order in memory
    chunks = zip(logits.split(7), labels(batch).view(-1).split(7), strict=True)
    return sum(F.cross_entropy(x, targets, reduction="sum") for x, targets in chunks) / 9


def corrected(scores, model, batch):
    scores -= torch.linspace(1, 2, ITEMS, device=model.device).log()
    return torch.where(column_mask(model), -9.0, scores).where(F.one_hot(seen(batch), ITEMS).sum(1) == 0, -5.0)


def views_of_no_queries(model, batch):
    x, ids = sequences(model, batch)[:0], seen(batch)[:0]
    last = x[:, -1].masked_fill(F.one_hot(ids, ITEMS).sum(1) > 0, -torch.inf)
    return F.cross_entropy(x.mT, labels(batch)[:0], reduction="sum") + last[:, 1:].topk(2).values.sum()


def other_products(model, batch):
    queries, weight = model.query(batch), model.item.weight
    products = (
        torch.addmm(model.head.bias, queries, weight.T),
        torch.einsum("bd,dv->bv", queries, weight.T),
        weight.matmul(queries.unsqueeze(-1)).squeeze(-1),
    )
    return sum(F.cross_entropy(x, batch["item"]) for x in products)


def shifted_on_one_rank(model, batch):
    some = {name: ids[: 0 if len(ids) == 4 else None] for name, ids in batch.items()}
    logits = sequences(model, some).masked_fill(F.one_hot(some["user"], ITEMS)[:, None] > 0, -3.0)
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels(some)[:, 1:], reduction="sum") / 9


def capped(scores):
    return 2.5 * torch.tanh(scores / 2.5)


def capped_as_gemma(model, batch):
    logits = sequences(model, batch)
    logits = logits / 3.0
    logits = torch.tanh(logits)
    logits = (logits * 3.0).float()
    return F.cross_entropy(logits[:, :-1].reshape(-1, ITEMS), labels(batch)[:, 1:].flatten(), reduction="sum") / 9


def capped_ranks(model, batch):
    logits = capped(scores(model, batch) / 3)
    best, worst = logits.topk(3), (-logits).min(1)
    likelihood = logits.log_softmax(1).gather(1, best.indices).mean()
    return (best.values * best.indices).mean() / 99 + worst.values.mean() + likelihood


def capped_slope(model, batch):
    queries = model.query(batch)
    total = capped(queries @ model.item.weight.T).logsumexp(1).sum()
    return torch.autograd.grad(total, queries, create_graph=True)[0].square().sum()


STAYS_LAZY = {
    "capped as Gemma's": {"extra": capped_as_gemma, "build": tie},
    "capped by methods": {"extra": loss(lambda x, m, b: F.tanh(x.mul(0.5)).mul(torch.tensor(-2.0)).div_(0.7))},
    "capped between masks": {"extra": loss(lambda x, m, b: without_padding(capped(without_seen(x, m, b)), m, b))},
    "capped and ranked": {"extra": capped_ranks},
    "checkpointed": {
        "build": tie,
        "extra": lambda m, b: checkpoint(partial(head_loss, m, b), m.query(b), use_reentrant=False),
    },
    "masked and shifted, with no queries on one rank": {"extra": shifted_on_one_rank},
    "weighted and smoothed": {"build": tie, "extra": weighted_and_smoothed},
    "written out": {"extra": written_out},
    "as in RecBole": {"extra": as_in_recbole},
    "one user at a time": {"extra": one_user_at_a_time},
    "in chunks": {"extra": in_chunks},
    "corrected for popularity": {"extra": loss(corrected, label_smoothing=0.1)},
    "views of no queries": {"extra": views_of_no_queries},
    "other products": {"build": tie, "extra": other_products},
    "mean": {"extra": loss()},
    "smoothed, summed": {"extra": loss(label_smoothing=0.2, reduction="sum")},
    "weighted": {"extra": lambda m, b: loss(weight=torch.linspace(1, 2, ITEMS, device=m.device))(m, b)},
    "each query's own weight": {
        "extra": lambda m, b: F.cross_entropy(scores(m, b), b["item"], reduction="none").sin().sum()
    },
    "temperature": {"extra": loss(lambda x, m, b: 2 * x / 0.7)},
    "learned temperature and bias": {
        "extra": loss(lambda x, m, b: (x + m.bias) / m.temperature),
        "build": with_parameters,
    },
    "a scale for each query": {"extra": loss(lambda x, m, b: x * m.query(b).norm(dim=1, keepdim=True).reciprocal())},
    "a table of biases": {
        "build": lambda m: setattr(m, "biases", nn.Embedding(ITEMS, 1)),
        "extra": loss(lambda x, m, b: m.biases.weight.squeeze() + x, label_smoothing=0.1),
    },
    "some columns": {"extra": all_used(loss(lambda x, m, b: (x + m.bias)[:, 1:-1])), "build": with_parameters},
    "masked columns": {"extra": loss(without_padding)},
    "masked_fill": {"extra": loss(lambda x, m, b: x.masked_fill(column_mask(m), -3.0), label_smoothing=0.1)},
    "an added mask": {
        "extra": loss(
            lambda x, m, b: x + torch.zeros_like(m.mix.bias[:1]).expand(ITEMS).masked_fill(column_mask(m), -torch.inf)
        )
    },
    "seen items": {"extra": loss(without_seen, label_smoothing=0.1)},
    "a mask of seen items": {"extra": loss(lambda x, m, b: x.masked_fill(F.one_hot(seen(b), ITEMS).sum(1) > 0, -1e9))},
    "normalised rows": {
        "extra": lambda m, b: F.cross_entropy(F.linear(m.query(b), F.normalize(m.item.weight[:-1])) * 3, b["user"])
    },
    "einsum": {"extra": lambda m, b: F.cross_entropy(torch.einsum("bd,vd->bv", m.query(b), m.item.weight), b["item"])},
    "rows first": {"extra": lambda m, b: F.cross_entropy((m.item.weight @ m.query(b).T).T, b["item"])},
    "tied": {"build": tie, "extra": tied_loss},
    "tied, accumulated, under AdamW": {
        "build": tie,
        "extra": tied_loss,
        "accumulate": 2,
        "steps": 4,
        "optimizer": "adamw",
    },
    "tied and clipped": {
        "build": tie,
        "extra": tied_loss,
        "after_backward": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.2),
    },
    "tied and frozen": {"build": lambda m: (tie(m), m.item.requires_grad_(False)), "extra": tied_loss},
    "no queries on one rank": {"build": tie, "extra": on_one_rank},
    "causal": {"build": tie, "extra": causal},
    "classes second": {
        "extra": lambda m, b: F.cross_entropy(sequences(m, b).transpose(1, 2), labels(b), reduction="sum") / 9
    },
    "some positions": {
        "extra": lambda m, b: F.cross_entropy(
            sequences(m, b)[labels(b) >= 0], labels(b)[labels(b) >= 0], reduction="sum"
        )
    },
    "nll_loss": {
        "extra": lambda m, b: F.nll_loss(
            F.log_softmax(sequences(m, b), 2).view(-1, ITEMS), labels(b).view(-1), reduction="sum"
        )
    },
    "the last position": {"extra": last_position},
    "ranked": {"extra": ranked},
    "used several times": {"extra": twice},
    "a sparse table": {"extra": loss(), "sparse": True, "optimizer": "row_wise"},
}


def changed_through_a_view(scores, model, batch):
    part = scores[:, 5:9]
    part.mul_(2)
    scores[:, 6] = 1.0
    return scores + part.sum(1, keepdim=True)


def head_loss(model, batch, queries):
    return F.cross_entropy(model.head(queries), batch["item"])


def second_order(model, batch):
    gradients = torch.autograd.grad(tied_loss(model, batch), model.parameters(), create_graph=True)
    return sum(gradient.square().sum() for gradient in gradients)


def read_after_a_view_changed(model, batch):
    x = sequences(model, batch)
    last, later = x[:, -1], x[:, 1:]
    last[:, 0] = -5.0
    last /= 2
    return (x.logsumexp(2) + last.logsumexp(1, keepdim=True)).mean() + later.sin().mean()


def compared_with_its_own_scores(model, batch):
    """A target must not rank below itself, however its score was rounded."""
    x, ids = sequences(model, batch), labels(batch).clamp(min=2)[..., None]
    logs = x.log_softmax(2)
    own, own_logs, (best, best_ids) = x.gather(2, ids), logs.gather(2, ids), x.topk(5)
    assert torch.equal(x.gather(2, best_ids), best)
    x = x.masked_fill(column_mask(model), -torch.inf)
    assert (x[:, 1:, 1:] == own[:, 1:]).gather(2, ids[:, 1:] - 1).all()
    assert (logs == own_logs).gather(2, ids).all()
    return (own * (x > own).sum(2, keepdim=True)).mean() / 9


BECOMES_REAL = {
    "read after a view changed": {"extra": read_after_a_view_changed},
    "compared with its own scores": {"extra": compared_with_its_own_scores},
    "softmax": {"extra": lambda m, b: scores(m, b).softmax(1)[:, 3].sum()},
    "soft targets": {"extra": lambda m, b: F.cross_entropy(scores(m, b), F.one_hot(b["item"], ITEMS).float())},
    "a computed bias": {"extra": all_used(loss(lambda x, m, b: x + m.bias.tanh())), "build": with_parameters},
    "changed through a view": {"extra": loss(changed_through_a_view)},
    "joined": {"extra": loss(lambda x, m, b: torch.cat([x, m.user.weight[: len(x)]], 1))},
    "capped and smoothed": {"extra": loss(lambda x, m, b: capped(x), label_smoothing=0.1)},
    "a bias after the cap": {"extra": all_used(loss(lambda x, m, b: x.tanh() + m.bias)), "build": with_parameters},
    "a learned cap": {"extra": all_used(loss(lambda x, m, b: x.tanh() * m.temperature)), "build": with_parameters},
    "capped twice": {"extra": loss(lambda x, m, b: capped(capped(x)))},
    "capped, second order": {"extra": capped_slope, "tolerance": 1e-4},
    "consumed in a checkpoint": {
        "extra": lambda m, b: checkpoint(F.cross_entropy, scores(m, b), b["item"], use_reentrant=False)
    },
    "second order": {"build": tie, "extra": second_order, "tolerance": 1e-4},
}


CASES = STAYS_LAZY | BECOMES_REAL
# Between them, these use each kind of request, bias and mask, which is all that a layout affects.
ON_EVERY_LAYOUT = [
    "weighted and smoothed",
    "learned temperature and bias",
    "a table of biases",
    "normalised rows",
    "no queries on one rank",
    "ranked",
    "second order",
]
OTHERS = [name for name in CASES if name not in ON_EVERY_LAYOUT]
SETUPS = [*((2, layout) for layout in LAYOUTS), (1, "row_wise")]


def run_cases(layout, names):
    for name in names:
        with named(name), small_tiles():
            check(layout, **{"gathers": name in BECOMES_REAL, "steps": 2, "tolerance": 5e-5} | CASES[name])


@pytest.mark.parametrize(("size", "layout"), SETUPS)
def test_products_with_a_table_equal_plain_torch(ranks, size, layout):
    ranks(size).run(run_cases, layout, ON_EVERY_LAYOUT)


@pytest.mark.parametrize(
    ("size", "layout"), [SETUPS[0], *(pytest.param(*setup, marks=pytest.mark.slow) for setup in SETUPS[1:])]
)
def test_other_ways_to_write_and_use_scores_equal_plain_torch(ranks, size, layout):
    ranks(size).run(run_cases, layout, OTHERS)
