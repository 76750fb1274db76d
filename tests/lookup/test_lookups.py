"""Everything that torch's Embedding and EmbeddingBag offer, forward and backward."""

import copy
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn

from tests.models import Batches, assert_same, everywhere, fit, make_trainer, train_plainly
from tests.ranks import rank

ROWS = 97
LAYOUTS = ["table_wise", "row_wise", "column_wise", "data_parallel"]


def draw_case(seed):
    """A random table, and a function that draws arguments for it."""
    generator = torch.Generator().manual_seed(seed)

    def pick(*choices):
        return choices[torch.randint(len(choices), (), generator=generator)]

    width, padding, dtype = pick(1, 4, 10, 64), pick(None, None, 0, ROWS - 1), pick(torch.int64, torch.int32)
    mode, longest = pick(None, "sum", "sum", "mean", "max"), pick(1, 3, 30)
    ragged, has_end, weighted = pick(False, True), pick(False, True), mode == "sum" and pick(None, "fixed", "learned")
    shape = pick((), (5,), (2, 3), (2, 1, 4), (0,))
    if mode is None:
        table = nn.Embedding(ROWS, width, padding_idx=padding)
    else:
        table = nn.EmbeddingBag(ROWS, width, mode=mode, padding_idx=padding, include_last_offset=has_end and ragged)

    def arguments(source, gain):
        draw = partial(torch.randint, generator=source, dtype=dtype)
        if mode is None:
            return (draw(ROWS, shape),)
        bags = int(draw(1, 5, ()))
        ends = draw(longest + 1, (bags,)).cumsum(0).to(dtype)
        ids = draw(ROWS, (int(ends[-1]),) if ragged else (bags, 2 * longest))
        ids = ids if ragged else ids[:, ::2]
        ids[ids % 5 == 1] = padding or 0
        offsets = torch.cat([ends[:1] * 0, ends if has_end else ends[:-1]]) if ragged else None
        weights = torch.rand(ids.shape, generator=source) if weighted else None
        return ids, offsets, weights * gain if weighted == "learned" else weights

    return table, arguments


class Menagerie(L.LightningModule):
    def __init__(self, first_seed):
        super().__init__()
        torch.manual_seed(0)
        tables, self.draws = zip(*(draw_case(seed) for seed in range(first_seed, first_seed + 40)), strict=True)
        self.tables = nn.ModuleList(tables)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, seed):
        source = torch.Generator().manual_seed(seed)
        return [table(*draw(source, self.gain)) for table, draw in zip(self.tables, self.draws, strict=True)]

    def loss(self, seed):
        return self.gain.square() + sum(result.sin().sum() for result in self(seed)) / 50

    def training_step(self, seed):
        return self.loss(seed)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def seed_batch(rank, step):
    return 100 * step + rank


def random_lookups_match(sharding, first_seed, **strategy):
    model = Menagerie(first_seed)
    trainer = fit(model, sharding and everywhere(sharding), 3, seed_batch, strategy)
    reference = train_plainly(Menagerie(first_seed), 3, seed_batch)
    assert_same(trainer, reference)
    torch.testing.assert_close(model(7 + rank()), reference(7 + rank()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("first_seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (40, 80))])
@pytest.mark.parametrize("sharding", [*LAYOUTS, None])
def test_random_lookups_of_every_kind_match_torch(ranks, sharding, first_seed):
    ranks(3).run(random_lookups_match, sharding, first_seed)


@pytest.mark.parametrize(
    "strategy",
    [pytest.param({"kernel": "fbgemm"}, marks=pytest.mark.fbgemm), {"lazy_lookups": False}],
    ids=["fbgemm", "eager"],
)
@pytest.mark.parametrize("size", [1, 2])
def test_random_lookups_match_under_other_settings(ranks, size, strategy):
    ranks(size).run(random_lookups_match, "row_wise", 120, **strategy)


class Uses(L.LightningModule):
    def __init__(self, use, optimizer=torch.optim.Adagrad):
        super().__init__()
        torch.manual_seed(0)
        self.use, self.optimizer = use, optimizer
        self.table, self.other = nn.Embedding(20, 6, padding_idx=2), nn.Embedding(20, 6)
        self.bag = nn.EmbeddingBag(20, 6, mode="sum", include_last_offset=True)
        self.most = nn.EmbeddingBag(20, 6, mode="max", padding_idx=2, include_last_offset=True)
        self.extra = nn.Parameter(torch.ones(4, 6))

    def loss(self, ids):
        return USES[self.use](self, ids).sin().sum() + (0 if self.use == "aliased gradient" else self.extra.sum())

    def training_step(self, ids):
        return self.loss(ids)

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=0.1, eps=1e-3)


def in_place_on_a_view(model, ids):
    _, result = model.other(ids), model.table(ids)
    result[1:, :2] *= 3
    return result.unsqueeze_(0).relu_()


def gradient_of_the_result(model, ids):
    result = model.table(ids)
    (slope,) = torch.autograd.grad(result.square().sum(), result, create_graph=True)
    return result + slope.norm()


def frozen_then_live(model, ids):
    ids = ids.clone()
    with torch.no_grad():
        target = model.table(ids)
        ids.add_(1).remainder_(20)
    return model.table(ids) - target


def replaces_data(model, ids):
    result = model.table(ids)
    earlier = result.view(4, 6)
    result.data = result.data * 2
    return torch.cat([result, model.other(ids), result[:]], 1).cumsum(1) + earlier.sum()


USES = {
    "twice": lambda m, ids: m.table(ids) * m.table(ids.flip(0)),
    "one after the other": lambda m, ids: m.other(m.table(ids).argmax(1)) + m.table(ids),
    "unused result": lambda m, ids: (m.other(ids), m.table(ids))[1],
    "only some ranks": lambda m, ids: m.table(ids) + m.other(ids) if ids[0] % 2 else m.extra,
    "views": lambda m, ids: m.table(ids).view(2, 2, 6).transpose(0, 2)[1:].unsqueeze(0).expand(2, -1, -1, -1),
    "stack": lambda m, ids: torch.stack([m.table(ids), m.other(ids)], 1).cumsum(1),
    "stack with others": lambda m, ids: torch.stack([m.extra, m.other(ids), m.table(ids)], -2).cumsum(1),
    "stack with two others": lambda m, ids: torch.stack(
        [m.extra, x := m.table(ids), m.other(ids), m.extra.exp(), x], 1
    ).cumsum(1),
    "maxima in two rounds": lambda m, ids: m.most(ids[:, None]).exp() + m.most(ids, torch.tensor([0, 2, 2, 3, 4])),
    "maxima of no ids": lambda m, ids: m.most(ids[:0], torch.tensor([0, 0])).exp() + m.most(ids[None]),
    "maxima past the last offset": lambda m, ids: m.most(ids, torch.tensor([0, 2, 3])),
    "data replaced": replaces_data,
    "cat, and used again": lambda m, ids: torch.cat([x := m.table(ids), m.other(ids), x], -1).cumsum(1) * x.sum(),
    "cat of sequences": lambda m, ids: torch.cat([m.table(ids.view(2, 2)), m.other(ids.view(2, 2))], 2).cumsum(2),
    "cat along the batch": lambda m, ids: torch.cat([m.table(ids), m.other(ids)]).cumsum(0),
    "stack last": lambda m, ids: torch.stack([m.table(ids), m.other(ids)], -1).cumsum(1),
    "cat of long bags": lambda m, ids: torch.cat([m.bag(ids.repeat(1, 2)), m.bag(ids.repeat(1, 3))], 1).cumsum(1) / 9,
    "split": lambda m, ids: torch.mul(*m.table(ids).chunk(2, 1)),
    "to python": lambda m, ids: m.table(ids) * m.other(ids).tolist()[0][0] * m.other(ids).detach().numpy()[0, 1],
    "deepcopy": lambda m, ids: m.table(ids) + copy.deepcopy(m.other(ids).detach()),
    "in place": in_place_on_a_view,
    "gradient penalty": gradient_of_the_result,
    "ids reused": frozen_then_live,
    "weights from a table": lambda m, ids: m.bag(ids[None], None, m.other(ids)[:, 0][None]),
    "ids past the last offset": lambda m, ids: m.bag(ids, torch.tensor([0, 1, 3])),
    "nested ids": lambda m, ids: m.bag(torch.nested.nested_tensor([ids[:1], ids[1:]], layout=torch.jagged)),
    "aliased gradient": lambda m, ids: m.table(ids[None]) + m.extra[None],
    "shape of the weight": lambda m, ids: m.table(ids) * m.table.weight.shape[0] / m.table.weight.size(1),
}


def ids_batch(rank, step):
    return torch.randint(20, (4,), generator=torch.Generator().manual_seed(seed_batch(rank, step)))


def use_matches(use, sharding):
    reference = Uses(use)
    if use == "ids past the last offset":  # torch's own backward differs between its code paths here
        reference.bag.register_forward_pre_hook(lambda _, args: (args[0][:3], args[1]))
    trainer = fit(Uses(use), everywhere(sharding), 4, ids_batch)
    assert_same(trainer, train_plainly(reference, 4, ids_batch))


@pytest.mark.parametrize(
    "sharding", [pytest.param("table_wise", marks=pytest.mark.slow), "column_wise", "data_parallel"]
)
@pytest.mark.parametrize("use", USES)
def test_a_pending_result_behaves_as_a_tensor(ranks, use, sharding):
    ranks(2).run(use_matches, use, sharding)


class StepsByHand(Uses):
    """Freezes a table between forward and backward, and steps its optimizer while a lookup waits."""

    def __init__(self):
        super().__init__("stack")
        self.automatic_optimization, self.seen = False, []

    def step(self, batches, backward, optimizer):
        loss = sum(self.loss(ids) for ids in batches) / len(batches)
        self.other.requires_grad_(False)
        backward(loss)
        self.other.requires_grad_(True)
        before = self.table(batches[0] * 0 + 5).detach()
        optimizer.step()
        optimizer.zero_grad()
        self.seen.append(before.clone())

    def training_step(self, ids):
        self.step([ids], self.manual_backward, self.optimizers(use_pl_optimizer=False))


def steps_by_hand(sharding):
    def make_batch(rank, step):
        return ids_batch(rank, step) % 3 + 4

    model, reference = StepsByHand(), StepsByHand()
    optimizer = reference.configure_optimizers()
    for step in range(3):
        reference.step([make_batch(other, step) for other in range(2)], torch.Tensor.backward, optimizer)
    assert_same(fit(model, everywhere(sharding), 3, make_batch), reference)
    torch.testing.assert_close(model.seen, reference.seen)


@pytest.mark.parametrize("sharding", ["row_wise", "data_parallel"])
def test_freezing_and_stepping_take_effect_where_they_are_written(ranks, sharding):
    ranks(2).run(steps_by_hand, sharding)


class Keeps(Uses):
    def loss(self, ids):
        self.kept = [self.table(ids), self.other(ids)]
        return torch.cat(self.kept, 1).sum() + self.extra.sum()


def reads_a_kept_result(sharding, move):
    model, expected = Keeps(""), Keeps("")
    strategy = fit(model, everywhere(sharding), 1, ids_batch).strategy
    strategy.unshard() if move == "unshard" else strategy.reshard(everywhere(move))
    expected.loss(ids_batch(rank(), 0))
    assert torch.equal(torch.cat(model.kept, 1), torch.cat(expected.kept, 1))
    assert torch.equal(model.kept[1].clone(), expected.kept[1])


@pytest.mark.parametrize("move", ["row_wise", "unshard"])
@pytest.mark.parametrize("sharding", ["column_wise", "data_parallel"])
def test_a_kept_result_outlives_the_plan_that_it_came_from(ranks, sharding, move):
    ranks(2).run(reads_a_kept_result, sharding, move)


def padding_row_stays(sharding):
    model = Uses("twice", partial(torch.optim.AdamW, weight_decay=0.5))
    with torch.no_grad():
        model.table.weight[2] = 7
    trainer = fit(model, everywhere(sharding, sparse_updates=True), 2, lambda *_: torch.tensor([2, 5, 2, 6]))
    assert trainer.strategy.full_state_dict()["table.weight"][2].tolist() == [7] * 6


@pytest.mark.parametrize("sharding", LAYOUTS)
def test_the_padding_row_never_moves(ranks, sharding):
    ranks(2).run(padding_row_stays, sharding)


def bad_id_changes_nothing(sharding, bad):
    trainer = make_trainer(everywhere(sharding))
    with pytest.raises((IndexError, RuntimeError), match=f"Table 'table' was asked for id {bad}.* 0 to 19"):
        trainer.fit(Uses("twice"), Batches([torch.tensor([1, bad if rank() == 1 else 3, 4, 5])]))
    assert_same(trainer, Uses("twice"), tolerance=0)


@pytest.mark.parametrize("bad", [20, -1])
@pytest.mark.parametrize("sharding", LAYOUTS)
def test_a_bad_id_names_the_table_and_changes_no_row(ranks, sharding, bad):
    ranks(2).run(bad_id_changes_nothing, sharding, bad)


def bad_arguments_are_refused(sharding):
    model, ids = Uses("twice"), torch.arange(4)
    fit(model, everywhere(sharding), 1, ids_batch)
    with pytest.raises(TypeError, match=r"'table' needs its ids as an int64 or int32 tensor, not torch\.float32"):
        model.table(ids.float())
    with pytest.raises(ValueError, match=r"'bag'.*1-D ids with 1-D offsets"):
        model.bag(ids)
    with pytest.raises(ValueError, match=r"'bag'.*per_sample_weights"):
        model.bag(ids[None], None, torch.ones(3))
    for offsets in ([1, 2, 4], [0, 3, 2, 4], [0, 2, 9]):
        with pytest.raises(ValueError, match="'bag' got bad offsets"):
            model.bag(ids, torch.tensor(offsets))
    assert model.bag(ids[:0], torch.tensor([0])).shape == (0, 6)
    assert model.bag(ids[:0], torch.tensor([0, 0])).tolist() == [[0] * 6]


@pytest.mark.parametrize("sharding", ["row_wise", "data_parallel"])
def test_bad_arguments_name_the_table(ranks, sharding):
    ranks(2).run(bad_arguments_are_refused, sharding)


class Direct(Uses):
    def __init__(self, how):
        super().__init__("twice")
        self.how, self.kept = how, [self.table.weight]

    def loss(self, ids):
        if self.how == "scores":
            return (self.other(ids) @ self.table.weight.T).logsumexp(1).sum() + super().loss(ids)
        weights = self.kept if self.how == "kept" else self.parameters()
        return sum(weight.square().sum() for weight in weights) / 10 + super().loss(ids)


def direct_use(how):
    for sharding in ("row_wise", "data_parallel"):
        assert_same(fit(Direct(how), everywhere(sharding), 3, ids_batch), train_plainly(Direct(how), 3, ids_batch))


@pytest.mark.parametrize("how", ["scores", "kept", "parameters"])
def test_a_weight_used_directly_is_the_whole_table(ranks, how):
    ranks(2).run(direct_use, how)
