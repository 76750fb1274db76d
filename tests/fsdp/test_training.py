"""Training with the dense part under FSDP2 equals one plain process."""

import copy
from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from lightning_shard import CombinedOptimizer, Reshard, ShardingPlan, dense_parameters, table_parameters
from lightning_shard.cli import main
from tests.fsdp.models import ROW_WISE, Block, ByHand, Language, Normalized, fit_sharded, is_sharded, text
from tests.models import OPTIMIZERS, Zoo, assert_same, everywhere, fit, train_plainly
from tests.ranks import Ranks, hardware, rank


def plainly(model, steps=3, **options):
    return train_plainly(model, steps, text, **options)


def blocks_of(model):
    return [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]


def trains(optimizer="adamw", **options):
    model = Language(optimizer)
    assert_same(fit_sharded(model, **options), plainly(Language(optimizer)))
    return blocks_of(model)


LAYERS = ["layers.0", "layers.1", "layers.2"]


@pytest.mark.parametrize(
    ("option", "blocks"),
    [
        (True, [*LAYERS, "mix.0"]),
        ([Block], LAYERS),
        (["Block", "mix"], [*LAYERS, "mix"]),
        ("layers.*", LAYERS),
        (["layers", "layers.0.up"], ["layers.0", "layers.0.up", "layers.1", "layers.2"]),
        ([Language], [""]),
    ],
    ids=str,
)
def test_shard_dense_makes_the_named_blocks_and_trains_exactly(ranks, option, blocks):
    assert ranks(2).run(trains, shard_dense=option) == [blocks] * 2


def test_one_rank_needs_no_blocks(ranks):
    assert ranks(1).run(trains) == [[]]


def test_three_ranks_of_which_some_have_no_rows_of_a_parameter(ranks):
    ranks(3).run(trains, "row_wise")


@pytest.mark.parametrize(
    "optimizer",
    [
        "momentum",
        "adagrad",
        partial(OPTIMIZERS["adamw"], foreach=True),
        partial(OPTIMIZERS["adamw"], fused=True),
        Normalized,
        pytest.param(partial(torch.optim.NAdam, eps=1e-3), marks=pytest.mark.slow),
        pytest.param(partial(torch.optim.ASGD, lr=0.1), marks=pytest.mark.slow),
    ],
    ids=["momentum", "adagrad", "foreach", "fused", "unknown", "nadam", "asgd"],
)
def test_optimizers_step_tables_blocks_and_the_rest_together(ranks, optimizer):
    ranks(2).run(trains, optimizer, strategy={"partition_optimizer": optimizer == "momentum"})


def by_hand(**options):
    assert_same(fit_sharded(ByHand(**options), shard_dense=False), plainly(Language()))


@pytest.mark.parametrize("root", [False, True])
@pytest.mark.parametrize("size", [1, 2])
def test_a_model_may_call_fully_shard_itself_and_its_tables_stay_ours(ranks, size, root):
    if size > 1:
        ranks(size).run(by_hand, root=root)
        return
    with Ranks(1) as alone:  # since it starts a process group
        alone.run(by_hand, root=root)


def clips(algorithm):
    def clip(model, _):
        function = nn.utils.clip_grad_norm_ if algorithm == "norm" else nn.utils.clip_grad_value_
        function(model.parameters(), 0.05)

    options = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm, "accumulate_grad_batches": 2}
    assert_same(fit_sharded(Language("sgd"), 5, **options), plainly(Language("sgd"), 5, accumulate=2, before_step=clip))


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_accumulated_gradients_are_clipped_as_a_whole(ranks, algorithm):
    ranks(2).run(clips, algorithm)


def follows_ddp(precision):
    def options():
        if precision == "scaled":  # the first step overflows
            scaler = torch.amp.GradScaler(hardware().device, init_scale=2.0**19, backoff_factor=2.0**-10)
            return {"plugins": MixedPrecision("16-mixed", hardware().device, scaler), "gradient_clip_val": 1.0}
        return {"precision": precision}

    expected = fit_sharded(Language("sgd"), shard_dense=False, **options()).strategy.full_state_dict()
    tolerance = 0.02 if precision == "bf16-true" else 1e-4
    assert_same(fit_sharded(Language("sgd"), **options()), expected, tolerance)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true", "scaled"])
def test_every_precision_gives_what_it_gives_under_ddp(ranks, precision):
    ranks(2).run(follows_ddp, precision)


def computes_in_bf16():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    trainer = fit_sharded(ByHand("sgd", root=True, mp_policy=policy), shard_dense=False)
    assert_same(trainer, plainly(Language("sgd")), tolerance=0.02)


def test_a_blocks_mixed_precision_policy_covers_its_tables(ranks):
    ranks(2).run(computes_in_bf16)


class Combined(Language):
    def configure_optimizers(self):
        tables, dense = table_parameters(self), dense_parameters(self)
        return CombinedOptimizer(OPTIMIZERS["row_wise"](tables), OPTIMIZERS["adamw"](dense))


class BuiltEarly(Language):
    def __init__(self):
        super().__init__()
        self.built = OPTIMIZERS["adagrad"](self.parameters())

    def configure_optimizers(self):
        return self.built


class Thaws(Language):
    """A block and a part of DDP's are frozen at first, and later another block."""

    def __init__(self):
        super().__init__()
        self.thaw(0)

    def thaw(self, step):
        self.layers[0].requires_grad_(step > 0)
        self.norm.requires_grad_(step > 0)
        self.layers[2].up.requires_grad_(step < 2)

    def on_train_batch_start(self, batch, batch_idx):
        self.thaw(batch_idx)


class Manual(Language):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        with torch.no_grad():
            self.loss(batch)
        self.optimizers().step()


class Routed(Block):
    """A batch of two samples, which only rank 0 has, takes another expert."""

    def __init__(self):
        super().__init__(has_memory=False)
        self.other = nn.Linear(7, 6)
        self.unused = nn.Linear(7, 6)
        self.scale = nn.Parameter(torch.tensor(0.5))  # FSDP2 refuses a scalar

    def forward(self, hidden, ids):
        expert = self.other if len(hidden) == 2 else self.down
        return hidden + self.scale * expert(self.up(hidden))


class Experts(Language):
    def __init__(self):
        super().__init__()
        self.layers[0] = Routed()


class Shares(Language):
    """One block runs twice, two share a layer, and a weight is tied across blocks."""

    def __init__(self):
        super().__init__()
        self.layers.append(self.layers[0])
        self.layers[2].up = self.layers[1].up
        self.layers[2].down.weight = self.layers[1].down.weight


def special(make):
    before_step = (lambda model, step: model.thaw(step + 1)) if make is Thaws else None
    moves = Reshard(at={1: everywhere("column_wise")})
    assert_same(fit_sharded(make(), callbacks=[moves]), plainly(make(), before_step=before_step))


@pytest.mark.parametrize("make", [Combined, BuiltEarly, Thaws, Manual, Experts, Shares])
def test_other_ways_to_train_stay_exact_across_a_reshard(ranks, make):
    ranks(2).run(special, make)


def unseeded():
    assert_same(fit_sharded(Language(seed=rank())), plainly(Language()))


def test_the_blocks_start_from_rank_0s_values(ranks):
    ranks(2).run(unseeded)


def on_meta(make):
    with torch.device("meta"):
        model = make()
    torch.manual_seed(3)
    return model


def from_meta(make):
    expected = fit_sharded(on_meta(Language), shard_dense=False).strategy.full_state_dict()
    model = on_meta(make)
    assert_same(fit_sharded(model, shard_dense=make is Language), expected)
    assert is_sharded(model)


@pytest.mark.parametrize("make", [Language, ByHand])
def test_a_meta_model_gets_the_values_that_it_gets_without_blocks(ranks, make):
    ranks(2).run(from_meta, make)


def whole_blocks_while_building():
    model = on_meta(Language)
    counts = []

    def reset_and_count(layer):
        nn.Linear.reset_parameters(layer)
        weights = [block.up.weight for block in model.layers]
        counts.append(sum(not weight.is_meta and not isinstance(weight, DTensor) for weight in weights))

    for block in model.layers:
        block.up.reset_parameters = partial(reset_and_count, block.up)
    fit_sharded(model, 1)
    return counts


def test_only_one_block_of_a_meta_model_is_whole_at_a_time(ranks):
    assert ranks(2).run(whole_blocks_while_building) == [[1, 1, 1]] * 2


def unshards(make):
    model = make()
    trainer = fit_sharded(model, shard_dense=make is Language)
    trainer.strategy.unshard()
    reference = plainly(Language())
    assert not blocks_of(model)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    torch.testing.assert_close(copy.deepcopy(model.layers).state_dict(), reference.layers.state_dict())
    if rank() == 0:
        torch.testing.assert_close(model(text(0, 0)), reference(text(0, 0)))
    assert_same(fit_sharded(model, shard_dense=make is Language), plainly(reference), 1e-4)
    assert is_sharded(model)
    trainer.strategy.unshard()
    assert_same(fit(model, ROW_WISE, 3, text) if make is Language else fit_sharded(model), plainly(reference), 1e-4)


@pytest.mark.parametrize("make", [Language, partial(ByHand, root=True)], ids=["option", "by hand"])
def test_unshard_gives_back_a_plain_model_that_can_be_trained_again(ranks, make):
    ranks(2).run(unshards, make)


class Wide(Zoo):
    def __init__(self):
        super().__init__("adamw")
        self.extra = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(10)))


def dense_memory(shard_dense):
    options = {"shard_dense": shard_dense, "find_unused_parameters": True}
    cluster = fit(Wide(), steps=1, strategy=options).strategy.plan.cluster
    return cluster.dense_weights, cluster.dense_optimizer_state, cluster.dense_buffers


def test_the_planner_counts_a_ranks_share_of_the_blocks(ranks):
    head, layer = 4 * (91 * 5 + 5 + 5 + 1), 4 * 100 * 100
    weights = head + 5 * layer
    assert ranks(2).run(dense_memory, ["extra.*"]) == [(weights, 2 * weights, weights + head + 4 * layer)] * 2


class WithMemory(Language):
    def __init__(self, rows=1 << 22):
        super().__init__("sgd")
        self.layers[1].memory = nn.Embedding(rows, 6, device="meta")


def rows_of_memory():
    table = fit(WithMemory(), None, 1, text, {"shard_dense": True}).strategy.plan.tables["layers.1.memory"]
    return [len(shard.rows) for shard in table.shards]


def test_a_large_table_beside_blocks_is_split_evenly(ranks):
    assert ranks(2).run(rows_of_memory) == [[1 << 21] * 2] * 2


def test_the_plan_command_counts_the_blocks_as_a_fit_does(tmp_path, capsys):
    plans = []
    for flags in ([], ["--shard-dense"], ["--shard-dense", "layers.*"]):
        model = "--model=tests.fsdp.test_training.WithMemory"
        main(["plan", model, "--ranks=2", f"--json={tmp_path}/plan.json", *flags])
        plans.append(ShardingPlan.read(tmp_path / "plan.json"))
    whole, default, layers = (plan.cluster.dense_weights for plan in plans)
    assert whole > layers > default > whole / 2
    assert plans[1].tables["layers.1.memory"].sharding == "row_wise"


@pytest.mark.gpu
def test_blocks_train_on_gpus(gpus):
    gpus.run(trains, partial(OPTIMIZERS["adamw"], fused=True))
    gpus.run(clips, "norm")
    gpus.run(special, Experts)
    gpus.run(follows_ddp, "scaled")
