"""`cross_entropy` and `top_k`, on plain and on sharded tables."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_shard import cross_entropy, top_k
from tests.models import Batches, fit, loader, make_trainer
from tests.ranks import rank
from tests.whole import (
    ITEMS,
    LAYOUTS,
    WIDTH,
    Recommender,
    batch_of,
    check,
    gathering,
    named,
    small_tiles,
    tie,
    tied_loss,
)


@pytest.mark.parametrize("seed", range(30))
def test_cross_entropy_of_a_plain_table_and_its_gradients_equal_torchs(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    rows, leading = draw.randint(1, 40), draw.choice([(), (0,), (5,), (2, 4)])
    table, queries = nn.Embedding(rows, 3).double(), (9 * torch.randn(*leading, 3).double()).requires_grad_()
    bias = draw.choice([None, torch.randn(rows).double().requires_grad_()])
    targets = torch.randint(rows, leading)
    options = {
        "ignore_index": draw.choice([-100, 0]),
        "label_smoothing": draw.choice([0.0, 0.3]),
        "reduction": draw.choice(["mean", "sum", "none"]),
    }
    with small_tiles():
        actual = cross_entropy(queries, table, targets, bias=bias, **options)
    expected = F.cross_entropy(F.linear(queries, table.weight, bias).view(-1, rows), targets.view(-1), **options)
    inputs, weights = [queries, table.weight, *([] if bias is None else [bias])], torch.rand_like(actual)
    expected = expected.view_as(actual)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs, weights) for loss in (actual, expected)))


def ranked_plainly(queries, weight, k, bias=0, exclude=()):
    scores = queries @ weight.T + bias
    for query, ids in enumerate(exclude):
        scores[query, [id_ for id_ in ids if id_ >= 0]] = -torch.inf
    return tuple(tensor[:, :k] for tensor in scores.sort(dim=1, descending=True, stable=True))


def with_ties(seed, count):
    """Whole numbers, so that many scores are exactly equal."""
    generator = torch.Generator().manual_seed(seed)
    queries, bias = (torch.randint(-1, 2, shape, generator=generator).float() for shape in ((count, WIDTH), (ITEMS,)))
    return queries, bias, torch.randint(-9, ITEMS, (count, 20), generator=generator)


def with_whole_numbers(model):
    model.item.weight.data.round_()


@pytest.mark.parametrize("k", [0, 1, 7, 8, ITEMS])
def test_top_k_of_a_plain_table_gives_ties_to_the_lower_id(k):
    table, (queries, bias, exclude) = Recommender(build=with_whole_numbers).item, with_ties(k, 11)
    expected = ranked_plainly(queries, table.weight.detach(), k, bias, exclude.tolist())
    lists = [ids[ids >= 0].tolist() for ids in exclude]
    mask = F.one_hot(exclude + 9, ITEMS + 9).sum(1)[:, 9:] > 0
    with small_tiles():
        for form in (exclude, lists, mask):
            torch.testing.assert_close(top_k(queries, table, k, bias=bias, exclude=form), expected, atol=0, rtol=0)


class Ranking(Recommender):
    def validation_step(self, batch, batch_idx):
        queries, bias, exclude = (tensor.to(self.device) for tensor in with_ties(rank(), batch))
        weight, k = self.whole.to(self.device), 3 + 30 * batch_idx
        expected = ranked_plainly(queries, weight, k, bias, exclude.tolist())
        torch.testing.assert_close(top_k(queries, self.item, k, bias=bias, exclude=exclude), expected, atol=0, rtol=0)
        scores, targets = queries @ self.item.weight.T, exclude[:, 0].clamp(min=0)
        torch.testing.assert_close(tuple(scores.topk(k)), ranked_plainly(queries, weight, k), atol=0, rtol=0)
        expected = F.cross_entropy(queries @ weight.T, targets)
        torch.testing.assert_close(F.cross_entropy(scores, targets), expected, equal_nan=True)
        self.seen.append(batch)


def ranks_unevenly():
    batches = [[5, 0], [9], []][rank()]
    for name, layout in LAYOUTS.items():
        model = Ranking(build=with_whole_numbers)
        model.whole = model.item.weight.detach().clone()
        with named(name), small_tiles(), gathering(False):
            make_trainer({"*": layout}).validate(model, Batches(batches), verbose=False)
        assert model.seen == batches
        torch.testing.assert_close(
            top_k(model.whole[:2], model.item, 4), ranked_plainly(model.whole[:2], model.whole, 4)
        )


def test_ranks_with_different_queries_or_none_get_the_same_answers_under_every_plan(ranks):
    ranks(3).run(ranks_unevenly)


def explicit_loss(model, batch):
    options = {"bias": model.head.bias, "label_smoothing": 0.1, "ignore_index": int(batch_of(0, 0)["item"][0])}
    values, _ = top_k(model.query(batch), model.item, 2)
    return cross_entropy(model.query(batch), model.item, batch["item"], **options) + values.mean() / 9


def adversarial_loss(model, batch):
    queries = model.query(batch)
    (gradient,) = torch.autograd.grad(F.cross_entropy(model.head(queries), batch["item"]), queries)
    return F.cross_entropy(model.head(queries + gradient), batch["item"])


def gradient_of_the_bias(model, batch):
    (gradient,) = torch.autograd.grad(tied_loss(model, batch), model.head.bias)
    return (gradient * model.head.bias).sum()


def differentiates_by_hand():
    check("row_wise", build=tie, extra=adversarial_loss, gathers=False)
    check("row_wise", build=tie, extra=gradient_of_the_bias)


def test_autograd_grad_is_exact_and_for_the_queries_needs_no_gather(ranks):
    ranks(2).run(differentiates_by_hand)


def trains_explicitly():
    for layout in LAYOUTS:
        with named(layout), small_tiles():
            check(layout, build=tie, extra=explicit_loss, gathers=False)


def test_a_model_that_uses_the_functions_trains_alike_with_and_without_the_strategy(ranks):
    ranks(2).run(trains_explicitly)


def in_mixed_precision(precision):
    """Against torch's own operators on the whole scores."""

    def train(layout, loss_of=tied_loss):
        model = Recommender(lambda m, b: m.seen.append(loss := loss_of(m, b)) or loss, tie, "sgd")
        with gathering(False):
            trainer = fit(model, {"*": LAYOUTS[layout]}, 2, batch_of, precision=precision)
        return model.seen, dict(trainer.strategy.full_state_dict())

    def whole_loss(model, batch):
        return F.cross_entropy(F.linear(model.query(batch), model.item.weight + 0, model.head.bias), batch["item"])

    expected = train("data_parallel", whole_loss)
    for layout in ("row_wise", "column_wise", "data_parallel"):
        torch.testing.assert_close(train(layout), expected, atol=0.03, rtol=0.02)

    def entropy(model, batch):
        scores = model.head(model.query(batch)).float()
        scores[:, 0] = torch.finfo(torch.float32).min
        return -(scores.softmax(1) * scores).mean()

    assert all(loss.isfinite() for loss in train("data_parallel", entropy)[0])

    def masked_loss(model, batch, is_whole=False):
        """The first query's target is among the masked scores."""
        scores, targets = model.head(model.query(batch)), batch["item"]
        scores = (torch.cat([scores]) if is_whole else scores).float()
        return F.cross_entropy(
            scores.scatter(1, targets[:1].expand(len(targets), 1), 3.0), targets, label_smoothing=0.1
        )

    with small_tiles():
        actual, expected = train("row_wise", masked_loss), train("data_parallel", partial(masked_loss, is_whole=True))
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0.02)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_low_precision_gives_torchs_dtypes_and_values(ranks, precision):
    ranks(2).run(in_mixed_precision, precision)


def gradients_under_autocast(loss_of, dtype, *inputs):
    """Scaled as a `GradScaler` would."""
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = loss_of(*inputs)
    return [gradient / 4096 for gradient in torch.autograd.grad(loss * 4096, inputs)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("sureness", "label_smoothing"), [(1, 0.0), (20, 0.0), (20, 0.001)])
def test_low_precision_keeps_the_gradient_of_a_model_that_is_nearly_sure(dtype, sureness, label_smoothing):
    torch.manual_seed(0)
    rows, targets = F.normalize(torch.randn(60, 32)), torch.randint(60, (8,))
    inputs, options = (sureness * rows[targets], rows), {"label_smoothing": label_smoothing}
    expected = gradients_under_autocast(lambda q, w: F.cross_entropy(q @ w.T, targets, **options), None, *inputs)
    with small_tiles():
        actual = gradients_under_autocast(lambda q, w: cross_entropy(q, w, targets, **options), dtype, *inputs)
    for found, wanted in zip(actual, expected, strict=True):
        assert (found - wanted).norm() < 0.03 * wanted.norm()


def test_loss_scaling_keeps_the_gradients_of_unlikely_rows_in_float16():
    inputs, targets = (torch.ones(1, 1), torch.tensor([[0.0], [0.0], [-18.0]])), torch.tensor([0])
    expected = gradients_under_autocast(lambda q, w: F.cross_entropy(q @ w.T, targets), None, *inputs)
    actual = gradients_under_autocast(lambda q, w: cross_entropy(q, w, targets), torch.float16, *inputs)
    torch.testing.assert_close(actual[1], expected[1], atol=0, rtol=0.01)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_discarded_loss_of_scores_that_are_all_masked_has_no_gradient(dtype):
    def loss_of(queries, rows):
        bias = torch.full((3,), -torch.inf)
        return cross_entropy(queries, rows, torch.tensor([0]), bias=bias, reduction="none").nansum()

    assert not any(x.any() for x in gradients_under_autocast(loss_of, dtype, torch.ones(1, 2), torch.ones(3, 2)))


def test_sums_are_in_float32():
    table = nn.Embedding.from_pretrained(torch.zeros(100_000, 2, dtype=torch.bfloat16))
    loss = cross_entropy(torch.ones(1, 2, dtype=torch.bfloat16), table, torch.tensor([0]))
    torch.testing.assert_close(loss, torch.tensor(100_000.0).log())


def bad_target():
    model = Recommender(lambda m, b: F.cross_entropy(m.query(b) @ m.item.weight.T, b["item"] * 0 + ITEMS * rank()))
    with pytest.raises(Exception, match=f"Target {ITEMS} is out of bounds for the scores of table 'item'"):
        make_trainer({"*": LAYOUTS["row_wise"]}).fit(model, loader(1, batch_of))


def test_a_bad_target_names_the_table_and_the_id_on_every_rank(ranks):
    ranks(2).run(bad_target)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, t: cross_entropy(q, t, torch.tensor([0, -1])), "Target -1 is out of bounds"),
        (lambda q, t: cross_entropy(q, t, torch.tensor([0.0, 1.0])), "one integer target a query"),
        (lambda q, t: cross_entropy(q, t, torch.tensor([0, 1]), reduction="average"), "reduction must be"),
        (lambda q, t: cross_entropy(q, t, torch.tensor([0, 1]), label_smoothing=2), "label_smoothing must be"),
        (lambda q, t: top_k(q[:, :2], t, 1), "rows of width 3"),
        (lambda q, t: top_k(q, t, 6), "k must be a whole number from 0 to 5"),
        (lambda q, t: top_k(q, t, 1, bias=torch.zeros(4)), "the bias has shape"),
        (lambda q, t: top_k(q, t, 1, exclude=[[1]]), "exclude needs integer ids"),
        (lambda q, t: top_k(q, t, 1, exclude=[[1], [5]]), "exclude has id 5"),
        (lambda q, t: top_k(q, nn.Linear(3, 5), 1), "bias would be left out"),
        (lambda q, t: top_k(q, nn.ReLU(), 1), "table must be an nn.Embedding"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, IndexError, TypeError), match=message):
        call(torch.ones(2, 3), nn.Embedding(5, 3))
