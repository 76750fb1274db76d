"""Which tables are sharded, and where their first values come from."""

import sys
from functools import partial
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_shard import ShardedEmbeddingStrategy, deferred
from lightning_shard.deferred import initializer
from lightning_shard.optim.rules import FBGEMM_RULES
from lightning_shard.plan.kernels import AUTOMATIC
from lightning_shard.reshard import planning
from lightning_shard.store.kernels.fbgemm import fbgemm_problem
from tests.models import SHARDINGS, Zoo, assert_same, everywhere, fit, make_trainer, train_plainly
from tests.ranks import rank


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Named(nn.Embedding):
    label = "subclass"


class Assorted(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.nested = nn.Sequential(nn.Sequential(Named(9, 4)))
        self.frozen = nn.Embedding.from_pretrained(torch.randn(9, 4))
        self.pretrained = nn.Embedding.from_pretrained(torch.randn(9, 4), freeze=False)
        self.shared, self.sharer = nn.Embedding(9, 4), nn.EmbeddingBag(9, 4)
        self.sharer.weight = self.shared.weight
        self.again = self.pretrained
        self.tied, self.output = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.output.weight = self.tied.weight
        self.scaled = Scaled(9, 4)
        self.capped = nn.Embedding(9, 4, max_norm=100.0)
        self.by_frequency = nn.Embedding(9, 4, scale_grad_by_freq=True)

    def loss(self, ids):
        tables = [
            self.nested,
            self.frozen,
            self.again,
            self.shared,
            self.tied,
            self.scaled,
            self.capped,
            self.by_frequency,
        ]
        return self.output(sum([self.sharer(ids[:, None]), *(table(ids) for table in tables)])).sin().mean()

    def training_step(self, ids):
        return self.loss(ids)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.1, eps=1e-3)


def ids_batch(rank, step):
    return torch.randint(9, (5,), generator=torch.Generator().manual_seed(10 * step + rank))


def assorted_tables(sharding):
    model = Assorted()
    trainer = fit(model, everywhere(sharding), 3, ids_batch)
    assert_same(trainer, train_plainly(Assorted(), 3, ids_batch))
    assert torch.equal(trainer.strategy.full_state_dict()["frozen.weight"], Assorted().frozen.weight)
    assert not model.frozen.weight.requires_grad
    assert isinstance(model.nested[0][0], Named)
    return trainer.strategy.plan


@pytest.mark.parametrize("sharding", ["row_wise", "table_wise", "data_parallel"])
def test_each_table_is_planned_or_listed_with_the_reason(ranks, sharding):
    plan = ranks(2).run(assorted_tables, sharding)[0]
    assert list(plan.tables) == ["nested.0.0", "frozen", "pretrained", "shared", "tied", "scaled", "capped"]
    reasons = {"by_frequency": "scale_grad_by_freq"}
    assert list(plan.unsharded) == list(reasons)
    assert all(reason in plan.unsharded[name] and plan.unsharded[name] in str(plan) for name, reason in reasons.items())


def refused(tables, message):
    model = Assorted()
    with pytest.raises(ValueError, match=message):
        fit(model, tables, 1, ids_batch)
    assert type(model.shared) is nn.Embedding
    assert_same(fit(model, None, 2, ids_batch), train_plainly(Assorted(), 2, ids_batch))


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"by_frequency": {"sharding": "row_wise"}}, "'by_frequency' cannot be sharded: scale_grad_by_freq"),
        ({"frozzen": {}}, "nearest names are 'frozen'"),
        ({"frozen": {"ranks": [2]}}, "rank 2, but the ranks are 0 to 1"),
    ],
)
def test_a_bad_request_fails_before_training_and_leaves_the_model_usable(ranks, tables, message):
    ranks(2).run(refused, tables, message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tables": {"a": {"sharding": "rows"}}}, "Choose from: auto, table_wise, row_wise"),
        ({"tables": {"a": {"shards": 2}}}, "Choose from: sharding, ranks"),
        ({"kernel": "cuda"}, "Choose from: auto, fbgemm, numba, torch, triton"),
        ({"wire_dtype": "int8"}, "Choose from: bf16, fp16"),
        ({"tabels": {}}, "no option 'tabels'. Choose from: tables, plan"),
    ],
)
def test_an_unknown_option_names_the_valid_ones(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ShardedEmbeddingStrategy(**options)


def differing_ranks():
    with pytest.raises(ValueError, match="ranks differ in the option tables"):
        fit(Zoo(), everywhere(["row_wise", "column_wise"][rank()]))
    model = Zoo()
    model.user = nn.Embedding(37 + rank(), 10)
    with pytest.raises(ValueError, match=r"ranks differ in table 'user': rank 0 has \(37, 10"):
        fit(model)


def test_ranks_whose_models_or_options_differ_are_told(ranks):
    ranks(2).run(differing_ranks)


class Alone(L.LightningModule):
    def __init__(self, build=None, late=False):
        super().__init__()
        self.build = build or (lambda: nn.Embedding(9, 3))
        self.table = None if late else self.build()

    def configure_model(self):
        self.table = self.table or self.build()

    def loss(self, ids):
        return self.table(ids).sin().sum()

    def training_step(self, ids):
        return self.loss(ids)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.1)


def tables_alone():
    torch.manual_seed(rank())
    trainer = fit(Alone(), everywhere("row_wise"), 3, ids_batch)
    torch.manual_seed(0)
    assert_same(trainer, train_plainly(Alone(), 3, ids_batch))


def test_a_model_of_tables_alone_trains_from_rank_zeros_values(ranks):
    ranks(3).run(tables_alone)


class Largest(TorchDispatchMode):
    """The most values that any operator allocated."""

    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.device.type == "cpu" and not result.is_sparse:
            self.values = max(self.values, result.untyped_storage().nbytes() // result.element_size())
        return result


ROWS, COLS = 40_000, 24


def custom_table(std):
    table = nn.Embedding(ROWS, COLS, padding_idx=5)
    nn.init.trunc_normal_(table.weight, std=std, a=-0.25, b=0.25)
    table.weight.data[100:200].fill_(3)
    return table


def first_values(how, sharding, init=None, std=None):
    build = partial(custom_table, std)
    if how == "meta":
        build = partial(nn.Embedding, ROWS, COLS, padding_idx=5, device="meta")
    torch.manual_seed(rank())
    trainer = make_trainer(everywhere(sharding, init=init), limit_train_batches=0)
    with Largest() as largest:
        if how == "init_module":
            with trainer.init_module():
                model = Alone(build)
        else:
            model = Alone(build, late=how == "configure_model")
        trainer.fit(model, [])
    assert sharding not in ("row_wise", "column_wise") or largest.values <= ROWS * COLS // 2
    return trainer.strategy.full_state_dict()["table.weight"].numpy()


@pytest.mark.parametrize(
    ("how", "std"),
    [
        ("meta", None),
        ("configure_model", 0.08),
        ("init_module", 0.08),
        # With this much cut off, torch draws the table about 30 times.
        pytest.param("configure_model", 0.5, marks=pytest.mark.slow),
        pytest.param("init_module", 0.5, marks=pytest.mark.slow),
    ],
)
def test_a_deferred_table_is_never_whole_and_has_the_same_values_under_every_plan(ranks, how, std):
    first, *others = [ranks(3).run(first_values, how, sharding, std=std)[1] for sharding in SHARDINGS]
    others.append(ranks(1).run(first_values, how, "table_wise", std=std)[0])
    assert all((first == other).all() for other in others)
    assert len({tuple(row) for row in first[200:]}) == ROWS - 200
    if how == "meta":
        assert not first[5].any()
        assert first.std() == pytest.approx(1, abs=0.01)
    else:
        assert (first[100:200] == 3).all()
        assert 0.24 < abs(first[200:]).max() <= 0.25


@pytest.mark.parametrize(
    ("init", "bound"),
    [("uniform(-0.1, 0.1)", 0.1), (nn.init.ones_, 1), (nn.init.xavier_uniform_, (6 / (ROWS + COLS)) ** 0.5)],
)
def test_the_init_option_fills_a_meta_table(ranks, init, bound):
    values = ranks(2).run(first_values, "meta", "column_wise", init)[0]
    assert abs(values).max() == pytest.approx(bound, rel=1e-3)
    assert not values[5].any()


def values_that_cannot_be_replayed(assign):
    pretrained = torch.randn(9, 3, generator=torch.Generator().manual_seed(1))

    def build():
        table = nn.Embedding(9, 3)
        if assign:
            table.weight.data = pretrained.clone()
        else:
            with pytest.warns(UserWarning, match="built whole in host memory"):
                table.weight.data.copy_(pretrained)
        return table

    trainer = make_trainer(everywhere("row_wise"), limit_train_batches=0)
    trainer.fit(Alone(build, late=True), [])
    assert_same(trainer, {"table.weight": pretrained}, tolerance=0)


@pytest.mark.parametrize("assign", [False, True])
def test_values_given_in_configure_model_are_kept(ranks, assign):
    ranks(2).run(values_that_cannot_be_replayed, assign)


def whole_model_on_meta():
    with torch.device("meta"):
        model = Zoo()
    state = fit(model).strategy.full_state_dict()
    assert all(value.isfinite().all() and value.any() for value in state.values())
    return state["head.0.weight"].tolist()


def test_a_model_that_is_all_meta_is_built(ranks):
    first, second = ranks(2).run(whole_model_on_meta)
    assert first == second


def too_large():
    model = Alone(partial(nn.Embedding, 10**10, 64, device="meta"))
    with pytest.raises(ValueError, match=r"(?s)short.*table"):
        fit(model, {"table": {"storage": "device"}}, 1, ids_batch, {"memory_per_rank": "8GiB"})


def test_a_model_that_cannot_fit_fails_before_allocating(ranks):
    ranks(2).run(too_large)


@pytest.mark.parametrize("init", [None, "trunc_normal(std=0.5)", "uniform(a=-2, b=2)"])
def test_a_deferred_table_gets_the_values_of_one_thread_and_the_default_generator_from_any_threads(init):
    shape, threads = (9000, 64), torch.get_num_threads()
    fill = initializer(init) if init else lambda block: block.normal_().mul_(3)
    recipe = deferred.recipe_from(fill, shape, None)
    if init is None:
        recipe.steps = [deferred.Step("normal_", range(9000)), deferred.Step("mul_", range(9000), (3,))]
    expected = []
    for index, height in enumerate([4096, 4096, 808]):
        torch.manual_seed(index)
        expected.append(fill(torch.zeros(height, 64)))
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            recipe.read_into(target := torch.empty(8990, 60), range(10, 9000), range(4, 64))
            assert torch.equal(target, torch.cat(expected)[10:, 4:])
    finally:
        torch.set_num_threads(threads)


def with_mismatched_fbgemm():
    class Mismatched:
        def find_spec(self, name, *_):
            if name == "fbgemm_gpu":
                raise OSError("undefined symbol")

    loaded = {name: module for name, module in sys.modules.items() if not name.startswith("fbgemm_gpu")}
    fbgemm_problem.cache_clear()
    try:
        with (
            mock.patch.dict(sys.modules, loaded, clear=True),
            mock.patch.object(sys, "meta_path", [Mismatched(), *sys.meta_path]),
        ):
            problem = fbgemm_problem(torch.device("cpu"), FBGEMM_RULES)
        with pytest.raises(RuntimeError, match=r"fbgemm 1\.\d+\.\d+ does not work with torch 2\.\d+.*pip install"):
            fit(Zoo(), strategy={"kernel": "fbgemm"})
        with mock.patch.object(planning.log, "warning") as warning:
            assert_same(fit(Zoo()), train_plainly(Zoo()))
            assert not warning.called  # on CPU, `auto` has no use for it
            with mock.patch.dict(AUTOMATIC, cpu=("fbgemm", "torch")):
                for _ in range(2):
                    assert_same(fit(Zoo()), train_plainly(Zoo()))
        assert [problem in call.args[0] for call in warning.call_args_list] == [True]
    finally:
        fbgemm_problem.cache_clear()


@pytest.mark.fbgemm
def test_a_mismatched_fbgemm_is_said_once_or_refused_with_both_versions(ranks):
    ranks(1).run(with_mismatched_fbgemm)


class Renormalises(Zoo):
    """As models of knowledge graphs do."""

    def renormalise(self, *_):
        self.user.weight.data = nn.functional.normalize(self.user.weight.data)

    on_before_optimizer_step = on_train_batch_end = renormalise


def assigns_to_data(sharding, optimizer):
    reference, pretrained = Renormalises(optimizer), torch.rand(37, 10, generator=torch.Generator().manual_seed(1))
    reference.user.weight.data = pretrained.clone()
    configure = reference.make_optimizer

    def hooked(parameters):
        made = configure(parameters)
        made.register_step_post_hook(reference.renormalise)
        return made

    reference.make_optimizer = hooked
    load = LambdaCallback(on_train_start=lambda _, model: setattr(model.user.weight, "data", pretrained.clone()))
    trainer = fit(Renormalises(optimizer), everywhere(sharding), callbacks=[load])
    assert_same(trainer, train_plainly(reference, before_step=Renormalises.renormalise))


@pytest.mark.parametrize("optimizer", ["adagrad", "adamw"])
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "data_parallel"])
def test_a_shard_or_a_whole_table_assigned_to_weight_data_is_what_trains(ranks, sharding, optimizer):
    ranks(2).run(assigns_to_data, sharding, optimizer)


def assigns_another_shape():
    shrink = LambdaCallback(on_train_start=lambda _, model: setattr(model.user.weight, "data", torch.zeros(3, 10)))
    with pytest.raises(ValueError, match=r"'user' had a \(3, 10\) tensor assigned.*whole table, \(37, 10\)"):
        fit(Zoo(), everywhere("row_wise"), callbacks=[shrink])


def test_any_other_shape_assigned_to_weight_data_is_refused(ranks):
    ranks(2).run(assigns_another_shape)


def swaps_without_a_copy():
    model = Zoo()
    strategy = fit(model, everywhere("row_wise"), steps=1).strategy
    with (
        pytest.raises(RuntimeError, match=r"'user' had a tensor assigned.*still held.*clone\(\)"),
        strategy.local_shards(),
    ):
        kept, values = model.user.weight.data, model.user.weight.data.clone()
        model.user.weight.data = torch.zeros_like(kept)
    assert torch.equal(kept, values)


def test_a_shard_that_is_still_held_is_never_overwritten_by_what_replaced_it(ranks):
    ranks(2).run(swaps_without_a_copy)
