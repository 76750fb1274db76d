"""Random chains of tensor operations on `weight` and `.grad`, beside the same chains on plain tensors."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F

from tests.models import fit
from tests.ranks import rank, world
from tests.whole import ITEMS, LAYOUTS, Recommender, batch_of, gathering, named, small_tiles


def numbers(like, seed, *shape):
    return torch.randn(shape or like.shape, generator=torch.Generator().manual_seed(seed)).to(like.device)


def ids_in(x, seed, count=5):
    return torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))[:count].to(x.device)


# Each takes a tensor, another whole table, and a number.
VIEWS = [
    lambda x, y, n: x[n % 7 :],
    lambda x, y, n: x[: -(n % 5) - 1],
    lambda x, y, n: x[n % 20 : n % 20 + 9],
    lambda x, y, n: x[n % len(x)],
    lambda x, y, n: x[:: n % 3 + 1],
    lambda x, y, n: x[..., 1:5],
    lambda x, y, n: x[:, n % 4],
    lambda x, y, n: x.transpose(0, -1),
    lambda x, y, n: x.T if x.dim() == 2 else x,
    lambda x, y, n: x.view(-1),
    lambda x, y, n: x.view(len(x), 2, -1),
    lambda x, y, n: x.reshape(-1, 3),
    lambda x, y, n: x.unsqueeze(n % 2),
    lambda x, y, n: x.chunk(2, n % 2)[1],
    lambda x, y, n: x.unbind(-1)[0],
    lambda x, y, n: x.detach(),
    lambda x, y, n: x.data,
    lambda x, y, n: x.contiguous(),
    lambda x, y, n: x.float(),
]
READS = [
    lambda x, y, n: x * 1.5 - 0.2,
    lambda x, y, n: 1 - x / 3,
    lambda x, y, n: -(x.abs() ** 2),
    lambda x, y, n: torch.tanh(x) + x,
    lambda x, y, n: x + y,
    lambda x, y, n: x * y[: len(x)],
    lambda x, y, n: torch.lerp(x, y[-len(x) :], 0.3),
    lambda x, y, n: x * numbers(x, n),
    lambda x, y, n: numbers(x, n, x.shape[-1]) + x,
    lambda x, y, n: x * numbers(x, n, len(x), 1),
    lambda x, y, n: x - y[n % 9],
    lambda x, y, n: x - x.mean(0),
    lambda x, y, n: x / (x.norm(dim=-1, keepdim=True) + 1),
    lambda x, y, n: torch.where(x > 0.1, x, 0.5 * x),
    lambda x, y, n: x.clamp(-0.5, 0.7),
    lambda x, y, n: x.masked_fill(y < 0, 2.0),
    lambda x, y, n: F.normalize(x + 3, dim=-1),
    lambda x, y, n: F.softmax(x, n % 2),
    lambda x, y, n: x.cumsum(n % 2) / 9,
    lambda x, y, n: F.cosine_similarity(x + 3, y),
    lambda x, y, n: x.clone(),
    lambda x, y, n: x.double().sin().float(),
    lambda x, y, n: torch.zeros_like(x) + x + torch.full_like(x, 2),
    lambda x, y, n: x[ids_in(x, n)],
    lambda x, y, n: x[ids_in(x, n).tolist(), 1:],
    lambda x, y, n: x[numbers(x, n, len(x)) > 0],
    lambda x, y, n: x.index_select(n % 2, ids_in(x, n) % 3),
    lambda x, y, n: F.embedding(ids_in(x, n), x, padding_idx=int(ids_in(x, n)[0])),
    lambda x, y, n: F.embedding_bag(ids_in(x, n, 4).view(2, -1), x, mode=("sum", "mean")[n % 2]),
    lambda x, y, n: x @ numbers(x, n, x.shape[-1], 4),
    lambda x, y, n: torch.cat([x, y]),
    lambda x, y, n: x.flip(0),
    lambda x, y, n: x.sum(n % 2) / 9,
    lambda x, y, n: x.mean(),
    lambda x, y, n: x.mean((0, -1), keepdim=True),
    lambda x, y, n: x.norm(n % 3 + 1) / 9,
    lambda x, y, n: torch.linalg.vector_norm(x, float("inf"), dim=n % 2),
    lambda x, y, n: torch.linalg.norm(x) / 9,
    lambda x, y, n: x.max() - x.amin(0),
    lambda x, y, n: (x + numbers(x, n)).std(n % 2) + x.var(False),
    lambda x, y, n: (x > 0.05).sum(n % 2) / 9 + (x > 9).any() + (x < 9).all(),
    lambda x, y, n: F.mse_loss(x, y) + torch.equal(x, x) + torch.allclose(x, y),
]
WRITES = [
    lambda x, y, n: x.mul_(0.9),
    lambda x, y, n: x.add_(y, alpha=0.1),
    lambda x, y, n: x.sub_(numbers(x, n) / 9),
    lambda x, y, n: x.clamp_(-1, 1),
    lambda x, y, n: x.copy_(numbers(x, n)),
    lambda x, y, n: x.copy_(y[-len(x) :].clone()),
    lambda x, y, n: x[1:].copy_(x[:-1].clone()),
    lambda x, y, n: x.fill_(0.3),
    lambda x, y, n: x.normal_(generator=torch.Generator(x.device).manual_seed(n)),
    lambda x, y, n: x.masked_fill_(x < -0.55, 0),
    lambda x, y, n: x.div_(x.norm(dim=-1, keepdim=True) + 1),
    lambda x, y, n: x.__iadd__(0.1),
    lambda x, y, n: x.__setitem__(n % len(x), 0.25),
    lambda x, y, n: x.__setitem__(slice(3, None), numbers(x, n)[3:]),
    lambda x, y, n: x.__setitem__(ids_in(x, n), numbers(x, n)[:5]),
    lambda x, y, n: x.__setitem__((ids_in(x, n), 1), 0.75),
    lambda x, y, n: x.__setitem__(x > 0.85, 0.1),
    lambda x, y, n: x.index_add_(0, ids_in(x, n) // 2, numbers(x, n)[:5]),
    lambda x, y, n: x.index_fill_(n % 2, ids_in(x, n) % 3, -0.4),
    lambda x, y, n: x.renorm_(2, 0, 1.1),
    lambda x, y, n: x.cumsum_(0).tanh_() if x.is_contiguous() else x.tril_(),
    lambda x, y, n: torch.mul(x, 0.8, out=x),
    lambda x, y, n: torch._foreach_mul_([x, y], 0.95),
    lambda x, y, n: F.relu(x, inplace=True),
]


def close(actual, expected):
    kinds = [(x.shape.numel(), x.shape, x.dtype, x.requires_grad) for x in (actual, expected)]
    assert kinds[0] == kinds[1], kinds
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4, equal_nan=True)


def advance(draw, steps, pair, others):
    """One step on the plain tensor and then on ours. A step that plain torch refuses is left out."""
    step, number = draw.choice(steps), draw.randrange(1000)
    if steps is WRITES:  # tried on a copy first, so that a refusal leaves nothing half written
        try:
            step(pair[1].clone(), others[1].clone(), number)
        except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
            return pair
    try:
        expected = step(pair[1], others[1], number)
    except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError, AssertionError):
        return pair
    with named(f"line {step.__code__.co_firstlineno}, number {number}"):
        actual = step(pair[0], others[0], number)
    return pair if steps is WRITES else (actual, expected)


class Chains(Recommender):
    def __init__(self, seeds):
        super().__init__(build=lambda model: setattr(model, "other", torch.nn.Embedding(ITEMS, 6)))
        self.seeds, self.automatic_optimization = seeds, False
        self.twins = [table.weight.detach().clone() for table in (self.item, self.other)]

    def training_step(self, batch, batch_idx):
        ours = [self.item.weight, self.other.weight]
        twins = [twin.to(self.device).requires_grad_() for twin in self.twins]
        for seed in self.seeds:
            with named(f"seed {seed}"):
                self.zero_grad()
                self.read_and_differentiate(seed, ours, twins)
                with torch.no_grad():
                    self.write(random.Random(-seed), ours, twins)
                    self.write(random.Random(seed + 0.5), [x.grad for x in ours], [x.grad for x in twins])
                    for tensor in (*ours, *twins):
                        tensor.add_(numbers(tensor, seed)).tanh_()  # no ties, and no growth

    def read_and_differentiate(self, seed, ours, twins):
        """In every other case each rank has a chain of its own. The twins get the mean of all ranks' gradients."""
        for twin in twins:
            twin.grad = None
        for other in range(world()):
            draw = random.Random(seed * 10 + other * (seed % 2))
            tensors = ours if other == rank() else twins
            pair, others = (tensors[0], twins[0]), (tensors[1], twins[1])
            for _ in range(draw.randint(1, 4)):
                pair = advance(draw, draw.choice([VIEWS, READS, READS]), pair, others)
            close(*pair)
            rows = batch_of(other, seed)["item"].to(self.device)
            losses = [(x * numbers(x, seed)).sum() if x.shape else x for x in pair]
            (losses[1] + twins[0][rows].sum() + twins[1][rows].sum()).div(world()).backward()
            if other == rank():
                own = losses[0] + self.item(rows).sum() + self.other(rows).sum() + 0 * self.mix(self.mix.bias).sum()
        self.manual_backward(own)
        for weight, twin in zip(ours, twins, strict=True):
            close(weight.grad, twin.grad)

    @staticmethod
    def write(draw, ours, twins):
        """What was derived before a write must keep its values, and views must follow it."""
        others, held = (ours[1], twins[1]), []
        for _ in range(3):
            pair = (ours[0], twins[0])
            for _ in range(draw.randint(0, 2)):
                pair = advance(draw, draw.choice([VIEWS, VIEWS, READS]), pair, others)
            held.append(pair)
            advance(draw, WRITES, draw.choice(held), others)
        for actual, expected in [*held, *zip(ours, twins, strict=True)]:
            close(actual.detach(), expected.detach())


def run_chains(tables, seeds):
    with gathering(True), small_tiles():
        warnings.filterwarnings("ignore", "Using a target size|.*degrees of freedom")
        fit(Chains(seeds), tables, 1, batch_of)


@pytest.mark.parametrize(
    ("size", "first", "second"),
    [
        pytest.param(2, "row_wise", "row_wise", marks=pytest.mark.slow),
        (2, "column_wise", "row_wise"),
        pytest.param(2, "cached", "column_wise", marks=pytest.mark.slow),
        pytest.param(2, "table_wise", "data_parallel", marks=pytest.mark.slow),
        pytest.param(2, "data_parallel", "cached", marks=pytest.mark.slow),
        pytest.param(1, "row_wise", "cached", marks=pytest.mark.slow),
        (4, "grid", "row_wise"),
    ],
)
def test_chains_of_operations_equal_plain_torch(ranks, size, first, second):
    tables = {name: LAYOUTS.get(x, {"sharding": x}) for name, x in (("item", first), ("other", second))}
    start = 100 * (len(first) + size)
    ranks(size).run(run_chains, tables, range(start, start + 60 // size))
