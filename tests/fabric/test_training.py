"""A hand-written loop equals one plain process, however it is written."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from lightning.fabric.plugins import MixedPrecision
from torch import nn

from lightning_shard import CombinedOptimizer, RankError, dense_parameters, table_parameters
from lightning_shard.deferred import Deferred
from lightning_shard.fabric import ShardedEmbeddingStrategy
from lightning_shard.scoring.tensor import Scores
from lightning_shard.weight.tensors import ShardedTensor
from tests.fabric.loops import accumulates_and_clips, ending, make_fabric, set_up, train
from tests.keyed.models import Keyed, crowded, keyed_batch
from tests.models import OPTIMIZERS, Zoo, assert_same, everywhere, fit, train_plainly, zoo_batch
from tests.ranks import rank, world
from tests.trainer.helpers import MIXED

ROWS = everywhere("row_wise")


def usual_loops():
    cases = [("adagrad", MIXED, {}), ("adamw", ROWS, {"partition_optimizer": True}), ("row_wise", None, {})]
    for name, tables, options in cases:
        fabric = make_fabric(tables, options)
        train(fabric, *set_up(fabric, Zoo(name)))
        assert_same(fabric, train_plainly(Zoo(name)))


def separate_set_up():
    fabric = make_fabric(MIXED)
    model = fabric.setup_module(Zoo(seed=rank()))  # rank 0's values win
    model.mark_forward_method("loss")
    with torch.no_grad():
        torch.testing.assert_close(model(zoo_batch(0, 0)), Zoo()(zoo_batch(0, 0)))
    train(fabric, model, fabric.setup_optimizers(OPTIMIZERS["adagrad"](model.parameters())))
    assert_same(fabric, train_plainly(Zoo()))
    assert fabric.strategy.plan.specs["item"].update.state_per_element == 1


def an_optimizer_that_is_never_set_up():
    fabric = make_fabric(MIXED)
    model = fabric.setup(Zoo())
    model.mark_forward_method("loss")
    train(fabric, model, OPTIMIZERS["adamw"](model.parameters()))
    assert_same(fabric, train_plainly(Zoo("adamw")))


def accumulation_and_clipping():
    accumulates_and_clips(make_fabric(MIXED), lambda: Zoo("momentum"), zoo_batch)


def two_forwards_and_a_combined_optimizer():
    fabric, plain = make_fabric(MIXED), Zoo()
    make = OPTIMIZERS["adagrad"]
    optimizer = CombinedOptimizer(make(table_parameters(plain)), make(dense_parameters(plain)))
    model, optimizer = fabric.setup(plain, optimizer)
    for step in (0, 2):
        batches = [zoo_batch(rank(), step), zoo_batch(rank(), step + 1)]
        fabric.backward(sum(F.mse_loss(model(batch), batch["target"]) for batch in batches) / 2)
        optimizer.step()
        optimizer.zero_grad()
    assert_same(fabric, train_plainly(Zoo(), accumulate=2))


def resharding():
    fabric = make_fabric(ROWS)
    model, optimizer = set_up(fabric, Zoo("adamw"))
    train(fabric, model, optimizer, 1)
    assert not fabric.strategy.reshard(everywhere("column_wise")).deferred
    results = []
    train(fabric, model, optimizer, 1, first=1, before_step=lambda: results.append(fabric.strategy.reshard(MIXED)))
    assert results[0].deferred
    for step, sharding in ((2, "data_parallel"), (3, "row_wise")):  # between a forward and its backward pass
        optimizer.zero_grad()
        loss = model.loss(zoo_batch(rank(), step))
        fabric.strategy.reshard(everywhere(sharding))
        fabric.backward(loss)
        optimizer.step()
    assert_same(fabric, train_plainly(Zoo("adamw")))
    with fabric.strategy.local_shards():
        assert len(model.item.weight) == len(fabric.strategy.plan.tables["item"].shard_on(rank()).rows)
    fabric.strategy.unshard()
    torch.testing.assert_close(model.state_dict(), train_plainly(Zoo("adamw")).state_dict(), atol=1e-5, rtol=0)
    assert type(model.item) is nn.Embedding


def freezing():
    def toggle(model, step):
        model.head[0].requires_grad_(step % 2 == 1)

    fabric, plain, reference = make_fabric(ROWS), Zoo(), Zoo()
    plain.head[0].requires_grad_(False)
    model, optimizer = set_up(fabric, plain)
    for step in range(4):
        toggle(model, step)
        train(fabric, model, optimizer, 1, first=step)
    toggle(reference, 0)
    assert_same(fabric, train_plainly(reference, before_step=lambda model, step: toggle(model, step + 1)))


def keyed_tables():
    with crowded():
        fabric = make_fabric(ROWS)
        train(fabric, *set_up(fabric, Keyed()), make_batch=keyed_batch)
        assert_same(fabric, train_plainly(Keyed(), make_batch=keyed_batch))


def unbuilt_tables():
    fabric = make_fabric(ROWS)
    with fabric.init_module():
        plain = Zoo()
    optimizer = plain.configure_optimizers()
    assert isinstance(plain.item.weight, Deferred)
    model, optimizer = fabric.setup(plain, optimizer)
    model.mark_forward_method("loss")
    assert isinstance(optimizer.state[plain.item.weight]["sum"], ShardedTensor)
    train(fabric, model, optimizer)
    assert_same(fabric, train_plainly(Zoo()))

    fabric = make_fabric(ROWS)
    with torch.device("meta"):
        plain = Zoo()
    model, optimizer = set_up(fabric, plain)
    reference = Zoo()
    reference.load_state_dict(fabric.strategy.full_state_dict())
    train(fabric, model, optimizer)
    assert_same(fabric, train_plainly(reference))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.item, self.mix = nn.Embedding(61, 8), nn.Linear(8, 8)

    def forward(self, ids):
        return self.mix(self.item(ids)) @ self.item.weight.T

    def loss(self, ids):
        return outside_loss(self, self(ids), ids)

    def configure_optimizers(self):
        return OPTIMIZERS["adagrad"](self.parameters())


def outside_loss(model, scores, ids):
    return F.cross_entropy(scores, ids.roll(1)) + 0.01 * model.item.weight.square().sum()


def ids_of(rank, step):
    return torch.randint(61, (5,), generator=torch.Generator().manual_seed(10 * step + rank))


def scores_and_weight_outside_forward():
    fabric = make_fabric(ROWS)
    model, optimizer = set_up(fabric, Tied())
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # a gather would warn
        for step in range(4):
            scores = model(ids_of(rank(), step))
            assert isinstance(scores, Scores) or world() == 1
            optimizer.zero_grad()
            fabric.backward(outside_loss(model, scores, ids_of(rank(), step)))
            optimizer.step()
    assert_same(fabric, train_plainly(Tied(), make_batch=ids_of))


def precisions():
    fabric = make_fabric(MIXED, precision="64-true")
    train(fabric, *set_up(fabric, Zoo("momentum")))
    assert_same(fabric, train_plainly(Zoo("momentum").double()), tolerance=1e-7)

    fabric = make_fabric(MIXED, precision="bf16-mixed")
    train(fabric, *set_up(fabric, Zoo("sgd")))
    assert_same(fabric, train_plainly(Zoo("sgd")), tolerance=0.02)


def an_overflow_in_one_shard():
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    fabric = make_fabric(ROWS, plugins=MixedPrecision("16-mixed", "cpu", scaler))
    model, optimizer = set_up(fabric, Zoo("sgd"))
    fabric.backward(model.loss(zoo_batch(rank(), 9)) + model.user(torch.tensor([0])).sum() * torch.inf)
    optimizer.step()
    assert scaler.get_scale() == 2
    train(fabric, model, optimizer, before_step=lambda: fabric.clip_gradients(model, optimizer, max_norm=100))
    assert_same(fabric, train_plainly(Zoo("sgd")), tolerance=0.01)


def a_closure():
    def make(parameters):
        return torch.optim.LBFGS(parameters, lr=0.1, max_iter=2)

    fabric, reference = make_fabric(ROWS), Zoo(make)
    model, optimizer = set_up(fabric, Zoo(make))

    def closure():
        optimizer.zero_grad()
        loss = model.loss(zoo_batch(rank(), 0))
        fabric.backward(loss)
        return loss

    def plain_closure():
        reference.zero_grad()
        loss = sum(reference.loss(zoo_batch(other, 0)) for other in range(world())) / world()
        loss.backward()
        return loss

    with warnings.catch_warnings(action="ignore"):  # it gathers the tables
        optimizer.step(closure)
    reference.configure_optimizers().step(plain_closure)
    assert_same(fabric, reference, tolerance=1e-4)


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.top = Zoo(), nn.Linear(1, 1)

    def loss(self, batch):
        return F.mse_loss(self.top(self.body(batch)[:, None])[:, 0], batch["target"])

    def configure_optimizers(self):
        return OPTIMIZERS["adagrad"](self.parameters())


def a_second_module_without_tables():
    for order in (("body", "top"), ("top", "body")):
        fabric, parts, optimizers = make_fabric(MIXED), Stacked(), []
        for name in order:
            part = getattr(parts, name)
            wrapped, optimizer = fabric.setup(part, OPTIMIZERS["adagrad"](part.parameters()))
            setattr(parts, name, wrapped)
            optimizers.append(optimizer)
        for step in range(4):
            fabric.backward(parts.loss(zoo_batch(rank(), step)))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        reference = train_plainly(Stacked())
        assert_same(fabric, reference.body)
        torch.testing.assert_close(parts.top.state_dict(), reference.top.state_dict())


def buffers_come_from_rank_0():
    fabric = make_fabric(ROWS)
    plain = nn.Sequential(nn.Embedding(61, 4), nn.BatchNorm1d(4))
    model, optimizer = fabric.setup(plain, OPTIMIZERS["sgd"](plain.parameters()))
    first, second = (model(ids_of(rank(), step)).pow(3).mean() for step in range(2))
    own = plain[1].running_mean.clone()
    fabric.backward(first)
    optimizer.step()
    assert torch.equal(plain[1].running_mean, fabric.broadcast(own))
    assert second.grad_fn is not None


def runs_take_turns():
    """Two loops, a copy and a Trainer in one process."""
    first, second = make_fabric(ROWS), make_fabric(MIXED)
    loops = [(first, *set_up(first, Zoo())), (second, *set_up(second, Zoo("adamw")))]
    for step in range(4):
        for loop in loops:
            train(*loop, 1, first=step)
        if step == 1:
            assert_same(fit(Zoo(), ROWS, steps=1), train_plainly(Zoo(), 1))
    assert_same(first, train_plainly(Zoo()))
    assert_same(second, train_plainly(Zoo("adamw")))
    twin = copy.deepcopy(loops[1][1])
    with torch.no_grad():
        torch.testing.assert_close(twin(zoo_batch(0, 0)), loops[1][1](zoo_batch(0, 0)))


LOOPS = [
    usual_loops,
    separate_set_up,
    an_optimizer_that_is_never_set_up,
    accumulation_and_clipping,
    two_forwards_and_a_combined_optimizer,
    resharding,
    freezing,
    keyed_tables,
    unbuilt_tables,
    scores_and_weight_outside_forward,
    precisions,
    an_overflow_in_one_shard,
    a_closure,
    a_second_module_without_tables,
    buffers_come_from_rank_0,
    runs_take_turns,
]


@pytest.mark.parametrize("size", [2, pytest.param(1, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_equals_one_plain_process(ranks, loop, size):
    ranks(size).run(ending, loop)


def test_one_process_needs_no_process_group(ranks):
    ranks(1).run(ending, usual_loops)


def compiled(is_before_set_up):
    operators = []

    def backend(graph, _):
        operators.extend(str(node.target) for node in graph.graph.nodes)
        return graph.forward

    torch.compiler.reset()
    fabric, plain = make_fabric(ROWS), Zoo()
    given = torch.compile(plain, backend=backend) if is_before_set_up else plain
    model, optimizer = fabric.setup(given, plain.configure_optimizers())
    if not is_before_set_up:
        model = torch.compile(model, backend=backend)
    for step in range(4):
        batch = zoo_batch(rank(), step)
        optimizer.zero_grad()
        fabric.backward(F.mse_loss(model(batch), batch["target"]))
        optimizer.step()
    assert_same(fabric, train_plainly(Zoo()))
    assert any("linear" in operator for operator in operators)


@pytest.mark.parametrize("is_before_set_up", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_compiled_model_trains(ranks, is_before_set_up):
    ranks(2).run(ending, compiled, is_before_set_up)


def mistakes():
    batch = zoo_batch(rank(), 0)
    fabric = make_fabric(ROWS)
    model, optimizer = set_up(fabric, Zoo())
    for loss in (model.loss(batch), model.item(batch["item"]).sum()):
        with pytest.raises(RuntimeError, match=r"fabric\.backward"):
            loss.backward()
    model.head(torch.ones(91)).sum().backward()
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):
        optimizer.step()
    optimizer.zero_grad()
    with fabric.no_backward_sync(model):
        fabric.backward(model.loss(batch))
    with pytest.raises(RuntimeError, match="inside `no_backward_sync`"):
        optimizer.step()

    with pytest.raises(RankError, match="inside `no_backward_sync`"), fabric.no_backward_sync(model, rank() == 0):
        fabric.backward(model.loss(batch))
    fabric.backward(model.loss(batch))
    model.head(torch.full((91,), 1.0 + rank())).sum().backward()
    with pytest.raises(RuntimeError, match="each rank's own"):
        optimizer.step()
    fabric.backward(model.loss(batch))
    with mock.patch.dict(optimizer.param_groups[0], lr=0.1 + rank()), pytest.raises(RuntimeError, match="rates"):
        optimizer.step()

    batch["user"][0] = 37 * rank()
    with pytest.raises(IndexError if rank() else RankError, match="'user' was asked for id 37"):
        fabric.backward(model.loss(batch))
    train(fabric, model, optimizer)  # none of it has left a trace
    assert_same(fabric, train_plainly(Zoo()))

    later = set_up(fabric, Zoo())
    with pytest.raises(
        RuntimeError, match=r"Table 'user' belongs to a module that was set up earlier.*one `nn.Module`"
    ):
        model(batch)
    with pytest.raises(RuntimeError, match="replaced by another"):
        optimizer.step()
    reference = train_plainly(Zoo())
    with torch.no_grad():  # it can still teach
        torch.testing.assert_close(model(zoo_batch(rank(), 0)), reference(zoo_batch(rank(), 0)))
    train(fabric, *later)
    assert_same(fabric, train_plainly(Zoo()))


def test_mistakes_are_errors_that_name_the_fix(ranks):
    ranks(2).run(ending, mistakes)


def leaves_a_layer_out(options):
    fabric = make_fabric(ROWS, options)
    model, optimizer = set_up(fabric, Zoo())
    fabric.backward(model.loss(zoo_batch(0, 0)) if rank() else model.head[2](model.user.weight[:1, :5]).sum())
    optimizer.step()
    weights = fabric.all_gather(model.head[0].weight)
    assert torch.equal(weights[0], weights[1])


def test_a_parameter_that_one_rank_does_not_use_needs_ddps_option(ranks):
    ranks(2).run(ending, leaves_a_layer_out, {"find_unused_parameters": True})


@pytest.mark.slow
def test_without_that_option_all_ranks_raise(ranks):
    outcomes = ranks(2).outcomes(leaves_a_layer_out, {}, seconds=60)
    assert [not ok and "find_unused_parameters" in text for ok, text in outcomes] == [True, True]


def test_options_are_checked_as_the_trainers_are():
    with pytest.raises(ValueError, match="kernel"):
        ShardedEmbeddingStrategy(kernel="fast")
    with pytest.raises(TypeError, match=r"no option 'static_graph'.*tables.*timeout.*find_unused_parameters"):
        ShardedEmbeddingStrategy(static_graph=True)
    with pytest.raises(ValueError, match="log_traffic needs a Trainer"):
        ShardedEmbeddingStrategy(log_traffic=True)


@pytest.mark.gpu
@pytest.mark.parametrize("loop", [usual_loops, keyed_tables])
def test_a_loop_runs_on_an_accelerator(gpus, loop):
    gpus.run(ending, loop)
