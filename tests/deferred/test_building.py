"""Tables that are built, resized, tied and replaced before they have a place. Plain torch gives the right values."""

import copy
import io
import pickle
import random
import warnings
from contextlib import nullcontext
from functools import partial
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.dlpack import to_dlpack

from lightning_shard import deferred
from lightning_shard.deferred import Deferred, draws
from lightning_shard.kinds import deferring_tables
from tests.memory import start_peak
from tests.models import LAYOUTS, Batches, everywhere, make_trainer
from tests.nn.test_first_values import Built
from tests.ranks import rank

pytestmark = pytest.mark.filterwarnings("ignore:.*built whole in host memory")
WIDTH = 4


def outcome(program, context, seed=0):
    """What a program returns, and the generator's state after it."""
    torch.manual_seed(seed)
    with context():
        return program(), torch.get_rng_state()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


def assert_as_in_torch(program):
    assert_identical(outcome(program, deferring_tables), outcome(program, nullcontext))


def stays_deferred():
    return warnings.catch_warnings(action="error", category=UserWarning)


# One operation at a time. Each gets a new table of 6 rows, and returns tensors or numbers.


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def written(write):
    def run(table):
        with torch.no_grad():
            write(table.weight)

    return run


def assigned(make):
    return lambda table: setattr(table.weight, "data", make(table.weight.data))


def views_follow_writes(table):
    views = [table.weight.data[1:4], table.weight.detach().t(), table.weight[2], table.weight.data.view(-1)[3:9]]
    views[0].mul_(2)
    table.weight.data.add_(torch.arange(4.0))
    views[1][0] = 7
    table.weight.data[2:].uniform_()
    return views


def views_keep_the_old_data(table):
    view = table.weight.data[:2]
    table.weight.data = torch.ones(3, WIDTH)
    view.mul_(2)
    return view


def takes_a_larger_tables_data(table):
    big = nn.Embedding(8, WIDTH)
    nn.init.zeros_(big.weight)
    table.weight.data = big.weight.data
    table.weight.data[-2:] = 1
    return big.weight


def gives_its_data_away(table):
    head = nn.Linear(WIDTH, 3)
    head.weight.data = table.weight.data
    table.weight.data[0] = 1
    head.weight.data[1] = 2
    return head.weight


def is_set_as_memory(table):
    other = torch.empty(0).set_(table.weight.data)
    other[0] = 3
    return other


def shares_with(wrap):
    def run(table):
        other = wrap(table.weight)
        table.weight.data[0] = 1
        other.data[1] = 2
        return other

    return run


def gradient_of(compute):
    def run(table):
        seen = []
        table.weight.register_hook(seen.append)
        compute(table.weight).square().sum().backward()
        return table.weight.grad, seen, torch.autograd.grad(compute(table.weight).sum(), table.weight)

    return run


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        return weight + weight

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def without_torch_function(table):
    nn.init.trunc_normal_(table.weight)
    with torch._C.DisableTorchFunction():
        total = table.weight.detach().sum()
        table.weight.detach().add_(torch.ones(WIDTH))
    return total, nn.Parameter(table.weight)


def in_inference_mode(table):
    with torch.inference_mode():
        total = table.weight[1:].sum()
    table(torch.tensor([1])).sum().backward()
    return total, table.weight.grad


def swapped(table):
    other = nn.Embedding(3, WIDTH)
    torch.utils.swap_tensors(table.weight, other.weight)
    return other.weight


OPERATIONS = {
    "drop rows": assigned(lambda data: data[2:]),
    "drop columns": assigned(lambda data: data[:, 1:]),
    "transpose": assigned(lambda data: data.t()),
    "reshape": assigned(lambda data: data.view(3, 8)),
    "append rows": assigned(lambda data: torch.cat([data, torch.zeros(2, WIDTH)])),
    "scale": assigned(lambda data: data * 0.1 + 1),
    "draw again": assigned(torch.randn_like),
    "another dtype": assigned(lambda data: data.double()),
    "write by numpy": lambda table: table.weight.data.numpy().__setitem__(slice(None), np.ones((6, WIDTH))),
    "write by dlpack": lambda table: torch.from_dlpack(table.weight.detach()).fill_(2),
    "asarray": lambda table: np.asarray(table.weight.detach()),
    "tolist": lambda table: table.weight.tolist(),
    "item": lambda table: float(table.weight.data[1, 2]),
    "iterate": lambda table: list(table.weight),
    "print": lambda table: list(f"{table.weight!r} {table.weight[0]} {table.weight.data[0, 0]:.3f}".encode()),
    "pickle": lambda table: pickle.loads(pickle.dumps(table)).weight,
    "save": lambda table: saved_and_loaded(table.state_dict()),
    "copy": shares_with(copy.copy),
    "deepcopy": shares_with(copy.deepcopy),
    "deepcopy of data": shares_with(lambda weight: copy.deepcopy(weight.data[:3])),
    "clone": shares_with(torch.clone),
    "parameter": shares_with(nn.Parameter),
    "parameter of its class": shares_with(lambda weight: type(weight)(weight.data, requires_grad=False)),
    "from_pretrained": shares_with(lambda weight: nn.Embedding.from_pretrained(weight).weight),
    "tensor": shares_with(torch.tensor),
    "as_tensor": shares_with(torch.as_tensor),
    "as_tensor in double": shares_with(partial(torch.as_tensor, dtype=torch.float64)),
    "Tensor": shares_with(lambda weight: torch.Tensor(weight.data)),
    "new_tensor": shares_with(torch.zeros(1).new_tensor),
    "as_subclass": shares_with(lambda weight: weight.as_subclass(torch.Tensor)),
    "bits": shares_with(lambda weight: weight.data.view(torch.int32)),
    "integers": lambda table: table.weight.long(),
    "data_ptr": lambda table: table.weight[1].data_ptr() - table.weight.data_ptr(),
    "storage": lambda table: table.weight.untyped_storage().tolist(),
    "share_memory": lambda table: table.share_memory().weight.is_shared(),
    "apply_": lambda table: table.weight.data.apply_(abs),
    "set_": written(lambda weight: weight.set_(torch.ones(2, 3))),
    "set_ to another table": written(lambda weight: weight.set_(nn.Embedding(3, 3).weight)),
    "set_ to a part of it": shares_with(lambda weight: torch.empty(0).set_(weight.data, 2, (3, 2))),
    "resize_": lambda table: table.requires_grad_(False).weight.resize_(3, WIDTH),
    "t_": written(lambda weight: weight.t_()),
    "out": written(lambda weight: torch.mul(weight, 2, out=weight)),
    "out of a factory": lambda table: torch.randn(6, WIDTH, out=table.weight.data),
    "out that resizes": lambda table: torch.ones(9, 2, out=table.requires_grad_(False).weight.resize_(0)),
    "foreach": written(lambda weight: torch._foreach_mul_([weight], 2)),
    "rows by ids": written(lambda weight: weight.__setitem__([1, 3], 0)),
    "every other row": written(lambda weight: weight[::2].normal_()),
    "columns": written(lambda weight: weight[:, :2].normal_()),
    "own generator": written(lambda weight: weight.normal_(generator=torch.Generator().manual_seed(3))),
    "orthogonal": lambda table: nn.init.orthogonal_(table.weight),
    "half and back": lambda table: table.half().float().weight,
    "to_empty": lambda table: table.to("meta").to_empty(device="cpu").reset_parameters(),
    "skip_init": lambda table: nn.init.uniform_(nn.utils.skip_init(nn.Embedding, 5, 5).weight),
    "load": lambda table: table.load_state_dict({"weight": torch.ones(6, WIDTH)}),
    "load another table": lambda table: table.load_state_dict(nn.Embedding(6, WIDTH).state_dict()),
    "load by assigning": lambda table: table.load_state_dict(nn.Embedding(6, WIDTH).state_dict(), assign=True),
    "weight_norm": lambda table: nn.utils.parametrizations.weight_norm(table).weight,
    "trace": lambda table: torch.jit.trace(table, torch.tensor([1]))(torch.tensor([2])),
    "compile": lambda table: torch.compile(torch.sin, backend="eager")(table.weight),
    "lookup": gradient_of(lambda weight: nn.functional.embedding(torch.tensor([1, 1, 4]), weight)),
    "gradient of a view": gradient_of(lambda weight: weight[1:][:2].t()),
    "gradient of a copy": gradient_of(lambda weight: weight.double() * weight.clone()),
    "gradient of a changed copy": gradient_of(lambda weight: weight.clone().mul_(3)),
    "gradient of a function": gradient_of(Doubled.apply),
    **{
        function.__name__: function
        for function in (
            views_follow_writes,
            views_keep_the_old_data,
            takes_a_larger_tables_data,
            gives_its_data_away,
            is_set_as_memory,
            without_torch_function,
            in_inference_mode,
            swapped,
        )
    },
}


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_what_it_gives_in_torch(name):
    if name == "trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("torch 2.16 has no tracing")

    def program():
        table = nn.Embedding(6, WIDTH)
        result = OPERATIONS[name](table)
        return result, table.weight, isinstance(table.weight, nn.Parameter), table.weight.requires_grad

    assert_as_in_torch(program)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight[0].zero_(),
        lambda weight: weight.data.normal_(std=-1),
        lambda weight: weight.data[9],
        lambda weight: weight.data[1:].copy_(weight.data[:-1]),
        lambda weight: weight.data.copy_(nn.Embedding(5, WIDTH).weight.data),
        lambda weight: weight.numpy(),
        lambda weight: setattr(weight, "data", torch.zeros(6, WIDTH, dtype=torch.int64)),
        lambda weight: setattr(weight, "data", np.zeros((6, WIDTH))),
        lambda weight: copy.deepcopy(weight[0]),
        lambda weight: nn.Embedding(-1, WIDTH),
    ],
)
def test_a_mistake_raises_torchs_error(mistake):
    def program():
        weight = nn.Embedding(6, WIDTH).weight
        with pytest.raises((RuntimeError, IndexError, TypeError)) as raised:
            mistake(weight)
        return list(str(raised.value)[:20].encode()), weight

    assert_as_in_torch(program)


def test_memory_that_does_not_exist_is_never_handed_out():
    with deferring_tables(), pytest.raises(RuntimeError, match="data pointer"):
        to_dlpack(nn.Embedding(6, WIDTH).weight.data)


def test_a_table_that_cannot_fit_is_printed_and_resized_and_is_not_built():
    with deferring_tables():
        old, new = nn.Embedding(10**11, 64), nn.Embedding(10**11 + 5, 64)
    new.weight.data[:-5] = old.weight.data
    new.weight.data = new.weight.data[2:].double()
    assert "not built" in repr(new.weight)
    assert torch.equal(new.weight.data[7:9].clone(), old.weight.data[9:11].double())
    with pytest.raises(MemoryError, match=r"`sum` needs a .* table whole.*`init` option"):
        new.weight.sum()


def test_what_the_trainer_does_to_a_model_does_not_build_its_tables():
    with deferring_tables():
        model = table_and_linear()
    with stays_deferred():
        model.to("cpu").double().requires_grad_(True).zero_grad()
        model.load_state_dict(copy.deepcopy(model).state_dict())
        optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5)
    assert deferred.recipe_of(model.item) is not None
    assert (optimizer.state[model.item.weight]["sum"] == 0.5).all()


def test_spawned_ranks_get_a_table_that_is_not_built_yet():
    def program():
        table = nn.Embedding(6, WIDTH)
        with stays_deferred():
            weight, view = pickle.loads(ForkingPickler.dumps((table.weight, table.weight.data[2:])))
            view.zero_()
        assert isinstance(weight, nn.Parameter)
        return weight

    expected, _ = outcome(lambda: nn.Embedding(6, WIDTH).weight.data, nullcontext)
    expected[2:] = 0
    assert_identical(outcome(program, deferring_tables)[0], expected)


# Random values

INITIALISERS = {
    "default": lambda weight: None,
    "xavier": nn.init.xavier_uniform_,
    "kaiming": nn.init.kaiming_normal_,
    "truncated": partial(nn.init.trunc_normal_, std=0.02, a=-0.04, b=0.04),
    "truncated narrowly": partial(nn.init.trunc_normal_, a=-0.25, b=0.25),
    "some rows": lambda weight: nn.init.normal_(weight[1:], std=0.1),
}


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        pytest.param(torch.float64, marks=pytest.mark.slow),
        torch.bfloat16,
        pytest.param(torch.float16, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("name", INITIALISERS)
def test_initialisers_draw_torchs_values_and_leave_the_generator_where_torch_does(name, dtype):
    for shape in [(3, 3), (2, 8), (7, 5), (65539, 1), (38_001, 7)]:

        def program(shape=shape):
            table = nn.EmbeddingBag(*shape, padding_idx=0, dtype=dtype)
            INITIALISERS[name](table.weight)
            return table, torch.randn(3)

        (plain, after), state = outcome(program, nullcontext)
        with stays_deferred():
            (table, our_after), our_state = outcome(program, deferring_tables)
        assert_identical((our_after, our_state), (after, state))
        for first in (0, shape[0] - 2):
            part = torch.empty(shape[0] - first, shape[1], dtype=dtype)
            deferred.recipe_of(table).read_into(part, range(first, shape[0]), range(shape[1]))
            assert_identical(part, plain.weight.data[first:])


def test_large_and_meta_tables_leave_the_generator_alone():
    before = torch.get_rng_state()
    with deferring_tables():
        nn.Embedding(draws.LARGEST_DRAW // 4 + 1, 1)
        nn.Embedding(6, WIDTH, device="meta")
        with torch.device("meta"):
            nn.Embedding(6, WIDTH)
    with deferring_tables(draws=False):
        nn.Embedding(6, WIDTH)
    assert torch.equal(torch.get_rng_state(), before)


def table_and_linear():
    return nn.ModuleDict({"item": nn.Embedding(101, 6, padding_idx=3), "head": nn.Linear(6, 2)})


class KeepsGenerator(L.Callback):
    def on_fit_start(self, trainer, module):
        self.state = torch.get_rng_state()


def starts_as_under_ddp(how):
    for layout in LAYOUTS:
        keeper = KeepsGenerator()
        trainer = make_trainer({"*": layout}, limit_train_batches=0, callbacks=[keeper])
        torch.manual_seed(rank())
        with trainer.init_module():
            model = Built(table_and_linear, late=how == "configure_model")
        trainer.fit(model, [])
        expected, _ = outcome(lambda: Built(table_and_linear, late=False).state_dict(), nullcontext)
        assert_identical(dict(trainer.strategy.full_state_dict()), dict(expected))
        assert_identical(keeper.state, outcome(table_and_linear, nullcontext, seed=rank())[1])


@pytest.mark.parametrize("how", ["configure_model", "init_module"])
def test_a_seeded_model_starts_with_ddps_values(ranks, how):
    ranks(2).run(starts_as_under_ddp, how)


def memory_of_many_tables():
    peak = start_peak()
    with deferring_tables():
        tables = [nn.Embedding(1 << 18, 64) for _ in range(4)]  # 64 MiB each
    for table in tables:
        deferred.recipe_of(table).read_into(torch.empty(8, 64), range((1 << 18) - 8, 1 << 18), range(64))
    return peak()


def test_exact_values_never_need_a_whole_table(ranks):
    assert ranks(1).run(memory_of_many_tables)[0] < 32 << 20


# Chains of operations


class Chain:
    """A seeded program. It reads nothing from its tensors but their shapes and dtypes."""

    def __init__(self, seed, length=12):
        self.random, self.length = random.Random(seed), length
        self.parts, self.views, self.trace = nn.ModuleDict(), [], []

    def run(self):
        self.build("a")
        self.build("b")
        steps = [self.build, self.fill, self.fill, self.fill, self.scale, self.copy_rows, self.grow, self.shrink]
        steps += [self.tie, self.clone, self.cast, self.load, self.keep_view, self.write_through_view, self.add_layer]
        if self.random.random() < 0.5:
            steps += [self.share_data, self.replace_data, self.write_values]
        for _ in range(self.length):
            step, name = self.random.choice(steps), self.random.choice(self.tables())
            self.trace.append(f"{step.__name__}({name})")
            step(name)
        return self.parts

    def tables(self):
        return [name for name, part in self.parts.items() if not isinstance(part, nn.Linear)]

    def other(self):
        return self.parts[self.random.choice(self.tables())]

    def some_rows(self, name):
        data = self.parts[name].weight.data
        start = self.random.randrange(len(data))
        return self.random.choice([data, data[start], data[start:], data[: start + 1]])

    def build(self, name):
        kind = self.random.choice([nn.Embedding, nn.EmbeddingBag])
        self.parts[name] = kind(self.random.randint(3, 12), WIDTH, padding_idx=self.random.choice([None, 0]))

    def fill(self, name):
        fills = [nn.init.normal_, nn.init.uniform_, nn.init.trunc_normal_, nn.init.ones_, torch.Tensor.zero_]
        self.random.choice(fills)(self.some_rows(name))

    def scale(self, name):
        weight = self.parts[name].weight
        if self.random.random() < 0.5:
            weight.data[1:] *= 0.3
        else:
            weight.data = weight.data / 3 - 1

    def copy_rows(self, name):
        target, source = self.parts[name].weight.data, self.other().weight.data
        count = self.random.randint(1, min(len(target), len(source)))
        target[-count:] = source[:count].clone()

    def grow(self, name):
        old = self.parts[name].weight
        new = self.parts[name] = nn.Embedding(len(old) + 3, WIDTH, dtype=old.dtype)
        with torch.no_grad():
            new.weight[: len(old)] = old

    def shrink(self, name):
        weight = self.parts[name].weight
        if len(weight) > 3:
            weight.data = self.random.choice([weight.data[1:], weight.data[:-1]])

    def tie(self, name):
        if self.random.random() < 0.5:
            self.parts[name].weight = self.other().weight
        else:
            self.parts[f"head_of_{name}"] = head = nn.Linear(WIDTH, 2, bias=False)
            head.weight = self.parts[name].weight

    def clone(self, name):
        table = self.parts[name]
        copies = [
            lambda: copy.deepcopy(table),
            lambda: nn.Embedding.from_pretrained(table.weight.clone(), freeze=False),
            lambda: nn.Embedding.from_pretrained(table.weight, freeze=False),
        ]
        self.parts[self.random.choice("abc")] = self.random.choice(copies)()

    def cast(self, name):
        self.parts[name].to(self.random.choice([torch.float64, torch.bfloat16]))
        self.fill(name)
        self.parts[name].float()

    def load(self, name):
        source = nn.Embedding(*self.parts[name].weight.shape)
        self.parts[name].load_state_dict(source.state_dict(), assign=self.random.random() < 0.5)

    def keep_view(self, name):
        self.views.append(self.some_rows(name))

    def write_through_view(self, name):
        if self.views:
            self.random.choice(self.views).uniform_()

    def add_layer(self, name):
        self.parts["layer"] = nn.Linear(3, 3)

    def share_data(self, name):
        self.parts["sharer"] = sharer = nn.Linear(WIDTH, 2, bias=False)
        self.random.choice([sharer, self.other()]).weight.data = self.parts[name].weight.data

    def replace_data(self, name):
        weight = self.parts[name].weight
        weight.data = torch.cat([weight.data, torch.randn(2, WIDTH)])

    def write_values(self, name):
        self.some_rows(name).numpy()[...] = self.random.random()


def values_after(chain):
    """Each tensor is then written to, so that memory that is shared in one run and not in the other shows."""
    tensors = [*chain.run().state_dict().values(), *chain.views]
    for index, tensor in enumerate(tensors):
        tensor.add_(index)
    return tensors


@pytest.mark.parametrize("chains", [80, pytest.param(300, marks=pytest.mark.slow)])
def test_chains_of_operations_give_torchs_values(chains):
    still_deferred = 0
    for seed in range(chains):
        chain = Chain(seed)
        actual = outcome(partial(values_after, chain), deferring_tables, seed)
        still_deferred += all(getattr(chain.parts[name].weight, "recipe", None) for name in chain.tables())
        expected = outcome(partial(values_after, Chain(seed)), nullcontext, seed)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0, msg=f"Chain {seed}: {chain.trace}")
    assert still_deferred > chains / 2


def test_chains_on_large_tables_give_the_same_values_by_block_as_whole():
    for seed in range(60):
        with mock.patch.object(draws, "LARGEST_DRAW", 0), deferring_tables():
            chain = Chain(seed)
            chain.run()
        for name in chain.tables():
            if (recipe := deferred.recipe_of(chain.parts[name])) is not None:
                rows = torch.empty(recipe.shape[0] - 1, 2)
                recipe.seeded(seed, name).read_into(rows, range(1, recipe.shape[0]), range(2, 4))
                assert_identical(rows, chain.parts[name].weight.data[1:, 2:])


class Trained(Built):
    def __init__(self, build, late):
        super().__init__(build, late)
        self.older = nn.Embedding(4, WIDTH)

    def training_step(self, ids):
        parts = [self.older, *self.parts.values()]
        outputs = [part(torch.ones(part.in_features) if isinstance(part, nn.Linear) else ids) for part in parts]
        return sum(output.sin().sum() for output in outputs)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trains_as_in_torch(build, layout):
    """`build` takes the module. Every rank has the same batch, so one plain step is DDP's."""
    ids = torch.tensor([[0, 2], [1, 2]])

    def model_for(seed):
        torch.manual_seed(seed)
        model = Trained(lambda: build(model), late=True)
        return model

    plain = model_for(0)
    plain.configure_model()
    plain.training_step(ids).backward()
    plain.configure_optimizers().step()
    trainer = make_trainer({"*": layout})
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(model_for(rank()), Batches([ids]))
    torch.testing.assert_close(dict(trainer.strategy.full_state_dict()), dict(plain.state_dict()))
    return trainer.strategy.plan


def fits_chains():
    for seed in range(12):
        trains_as_in_torch(lambda _, seed=seed: Chain(seed).run(), LAYOUTS[seed % len(LAYOUTS)])


def test_chains_of_operations_in_configure_model_train_as_in_torch(ranks):
    ranks(2).run(fits_chains)


def older_table_takes_new_data(model):
    model.older.weight.data = nn.Embedding(6, WIDTH).weight.data
    return nn.ModuleDict()


def head_takes_the_tables_data(model):
    parts = nn.ModuleDict({"item": nn.Embedding(6, WIDTH), "head": nn.Linear(WIDTH, 6)})
    parts.head.weight.data = parts.item.weight.data
    return parts


def tables_overlap(model):
    parts = nn.ModuleDict({"item": nn.Embedding(6, WIDTH), "tail": nn.Embedding(4, WIDTH)})
    parts.tail.weight.data = parts.item.weight.data[2:]
    model.older.weight.data = torch.randn(8, WIDTH)
    parts["older_tail"] = nn.Embedding.from_pretrained(model.older.weight.data[1:], freeze=False)
    return parts


def tables_are_halves_of_one(model):
    halves = nn.Embedding(8, WIDTH).weight.data
    return nn.ModuleDict(
        {
            name: nn.Embedding.from_pretrained(half, freeze=False)
            for name, half in [("a", halves[:4]), ("b", halves[4:])]
        }
    )


def changed_by(name, model):
    parts = nn.ModuleDict({"item": nn.Embedding(6, WIDTH)})
    OPERATIONS[name](parts.item)
    return parts


def rank_zero_alone_reads(model):
    parts = nn.ModuleDict({"first": nn.Embedding(6, WIDTH), "second": nn.Embedding(6, WIDTH)})
    (parts.first if rank() == 0 else parts.second).weight.std()
    return parts


@pytest.mark.parametrize(
    ("build", "unsharded"),
    [
        (older_table_takes_new_data, []),
        (head_takes_the_tables_data, ["parts.item"]),
        (tables_overlap, ["older", "parts.item", "parts.older_tail", "parts.tail"]),
        (tables_are_halves_of_one, []),
        (partial(changed_by, "takes_a_larger_tables_data"), []),
        (partial(changed_by, "drop rows"), []),
        (partial(changed_by, "write by numpy"), []),
        (rank_zero_alone_reads, []),
    ],
)
def test_a_table_that_is_resized_or_shares_memory_trains_as_in_torch(ranks, build, unsharded):
    plan = ranks(2).run(trains_as_in_torch, build, {"sharding": "row_wise"})[0]
    assert sorted(plan.unsharded) == unsharded


def keeps_a_view_and_copies():
    kept = {}

    def build():
        table = nn.Embedding(6, WIDTH)
        kept.update(view=table.weight.data[:2], copy=table.weight.detach().clone(), tracked=table.weight.clone())
        return table

    for limit in (draws.LARGEST_DRAW, 0):
        trainer = make_trainer(everywhere("row_wise"), limit_train_batches=0)
        with mock.patch.object(draws, "LARGEST_DRAW", limit), warnings.catch_warnings(action="ignore"):
            torch.manual_seed(0 if limit else rank())
            trainer.fit(Built(build, late=True), [])
            weight = trainer.strategy.full_state_dict()["parts.weight"]
            assert torch.equal(kept["copy"], weight) and torch.equal(kept["tracked"], weight)
        with pytest.raises(RuntimeError, match=r"before the table was sharded.*weight.detach\(\)"):
            kept["tracked"].sum().backward()
        with pytest.raises(RuntimeError, match=r"before the table was sharded.*clone\(\)"):
            kept["view"].sum()


def test_a_copy_outlives_the_set_up_and_a_view_says_that_it_cannot(ranks):
    ranks(2).run(keeps_a_view_and_copies)


def test_a_copy_of_a_weight_does_not_belong_to_its_table():
    with deferring_tables():
        weight = nn.Embedding(6, WIDTH).weight
    weight._sharded_table = object()
    for twin in (copy.deepcopy(weight), weight.detach(), weight.clone(), pickle.loads(ForkingPickler.dumps(weight))):
        assert isinstance(twin, Deferred) and not hasattr(twin, "_sharded_table")
