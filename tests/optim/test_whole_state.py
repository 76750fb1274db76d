"""A table's optimizer state is whole, and any optimizer trains a table exactly."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn, optim

from lightning_shard import KeyedEmbedding, Reshard, RowWiseAdagrad
from lightning_shard.optim import known
from tests.legs import contents
from tests.models import assert_same, fit, loader, make_trainer, train_plainly
from tests.ranks import rank, world
from tests.whole import ITEMS, LAYOUTS, WIDTH, Recommender, batch_of, calling, check, gathering, named

close = partial(torch.testing.assert_close, atol=2e-5, rtol=1e-4, check_device=False)


def optimizer_of(model):
    return model.trainer.optimizers[0] if model._trainer else model.trained_with[0]


def state_of(model):
    return optimizer_of(model).state[model.item.weight]


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def arrays(model):
    return [value for value in state_of(model).values() if value.dim()]


def set_a_row(model):
    for array in arrays(model):
        array[3] = 9


def scale_and_read(model):
    before = [array.clone() for array in arrays(model)]
    for array in arrays(model):
        array.mul_(2)
    model.seen += [x.sum(0) for x in (*before, *arrays(model), *getattr(model, "earlier", ()))]
    model.earlier = [array.clone() for array in arrays(model)]


def replace_arrays(model):
    state = state_of(model)
    first, *others = [name for name, value in state.items() if value.dim()]
    state[first] = torch.full(state[first].shape, 0.5)
    for name in others:
        state[name].data = state[name] + 1


def save_and_load(model):
    saved = through_a_file(optimizer_of(model).state_dict())
    model.seen.append(copy.deepcopy(saved["state"]))
    optimizer_of(model).load_state_dict(getattr(model, "saved", saved))
    model.saved = copy.deepcopy(saved)


def load_a_copy(model):
    optimizer = optimizer_of(model)
    optimizer.load_state_dict(getattr(model, "saved", None) or optimizer.state_dict())
    model.saved = copy.deepcopy(optimizer.state_dict())


def edits_state(layout):
    for optimizer in ("adagrad", "adamw", "row_wise", partial(Subclassed, lr=0.02, eps=1e-3)):
        for edit in (set_a_row, scale_and_read, replace_arrays, save_and_load, load_a_copy):
            with named((optimizer, edit.__name__)):
                check(layout, after_batch=edit, optimizer=optimizer, gathers=edit is save_and_load)


@pytest.mark.parametrize(
    "layout",
    ["row_wise", *(pytest.param(x, marks=pytest.mark.slow) for x in ("column_wise", "cached", "data_parallel"))],
)
def test_hooks_read_write_save_and_load_whole_state(ranks, layout):
    ranks(2).run(edits_state, layout)


def loads_across_a_reshard():
    def keep(model):
        model.kept = {"file": through_a_file(optimizer_of(model).state_dict()), "alias": state_of(model)["sum"]}
        model.kept["copy"] = copy.deepcopy(optimizer_of(model).state_dict())

    def move_and_load(model):
        if model.global_step == 1:
            keep(model)
            model.trainer.strategy.reshard({"*": LAYOUTS["column_wise"]})
        elif model.global_step == 2:
            close(model.kept["alias"], state_of(model)["sum"])
        if model.global_step in (2, 3):
            optimizer_of(model).load_state_dict(model.kept["file" if model.global_step == 2 else "copy"])

    reference = train_plainly(Recommender(), 1, batch_of)
    saved, optimizer = copy.deepcopy(reference.trained_with[0].state_dict()), reference.trained_with[0]
    reference.configure_optimizers = lambda: optimizer
    for step in (1, 2, 3):
        train_plainly(reference, 1, batch_of, first=step)
        optimizer.load_state_dict(copy.deepcopy(saved))
    with gathering(True):
        callbacks = [calling(on_train_batch_end=move_and_load)]
        assert_same(fit(Recommender(), {"*": LAYOUTS["row_wise"]}, 4, batch_of, callbacks=callbacks), reference)


def test_state_that_is_kept_across_a_reshard_loads(ranks):
    ranks(2).run(loads_across_a_reshard)


def assigns_a_shard():
    def inside(model):
        with model.trainer.strategy.local_shards():
            assert state_of(model)["sum"].shape == model.item.weight.shape != (ITEMS, WIDTH)
            state_of(model)["sum"] = torch.full(model.item.weight.shape, 1.0 + rank())
        assert state_of(model)["sum"][:, 0].tolist() == [1] * 31 + [2] * 30

    def outside(model):
        state_of(model)["sum"] = torch.ones(31 - rank(), WIDTH)

    with gathering(True):
        fit(Recommender(), {"*": LAYOUTS["row_wise"]}, 2, batch_of, callbacks=[calling(on_train_batch_end=inside)])
    with pytest.raises(ValueError, match=r"state 'sum' for table 'item' has shape.*local_shards"):
        fit(Recommender(), {"*": LAYOUTS["row_wise"]}, 2, batch_of, callbacks=[calling(on_train_batch_end=outside)])


def test_a_shard_of_state_is_taken_only_inside_local_shards(ranks):
    ranks(2).run(assigns_a_shard)


def loads_shards(layout):
    def load(model):
        with model.trainer.strategy.local_shards():
            optimizer_of(model).load_state_dict(saved)

    model = Recommender(optimizer="adamw")
    with fit(model, {"*": LAYOUTS[layout]}, 2, batch_of).strategy.local_shards():
        saved = through_a_file(optimizer_of(model).state_dict())
    trainer = make_trainer({"*": LAYOUTS[layout]}, callbacks=[calling(on_train_start=load)])
    trainer.fit(model, loader(2, batch_of, first=2))
    assert_same(trainer, train_plainly(Recommender(optimizer="adamw"), 4, batch_of))


@pytest.mark.parametrize("layout", ["cached", "table_wise"])
def test_a_new_optimizer_loads_each_ranks_shards_inside_local_shards(ranks, layout):
    ranks(2).run(loads_shards, layout)


class SteppedByHand(Recommender):
    automatic_optimization = False

    def on_train_start(self):
        def look(optimizer, *_):
            self.seen.append([tuple(x.shape) for x in optimizer.param_groups[0]["params"]])

        optimizer_of(self).register_step_pre_hook(look)
        optimizer_of(self).register_step_post_hook(look)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers(use_pl_optimizer=False).step()


def steps_by_hand():
    fit(model := SteppedByHand(optimizer="adamw"), {"*": LAYOUTS["row_wise"]}, 1, batch_of)
    assert model.seen == [[tuple(x.shape) for x in Recommender().parameters()]] * 2


def test_the_hooks_of_a_step_that_lightning_does_not_make_see_whole_tables(ranks):
    ranks(2).run(steps_by_hand)


KNOWN = [
    *(partial(kind, lr=0.02) for kind in (optim.Adadelta, optim.ASGD, optim.Rprop, optim.RAdam, optim.SGD)),
    *(partial(kind, lr=0.02, eps=1e-3) for kind in (optim.Adamax, optim.NAdam, optim.RMSprop, RowWiseAdagrad)),
    partial(optim.RMSprop, lr=0.01, eps=1e-3, momentum=0.5, centered=True),
    partial(optim.Adam, lr=0.02, eps=1e-3, amsgrad=True),
    partial(optim.Adagrad, lr=0.1, eps=1e-3, weight_decay=0.1),
    partial(optim.SGD, lr=0.1, momentum=0.5),
]


def steps_shards():
    for make in KNOWN:
        with named(make):
            _, model, reference = check("column_wise", optimizer=make, gathers=False)
            close(dict(state_of(model)), dict(state_of(reference)))
            names = known.array_names(optimizer_of(model), optimizer_of(model).param_groups[0])
            assert {name for name, value in state_of(reference).items() if value.dim()} == set(names)


def test_torchs_element_wise_optimizers_step_shards_and_keep_the_listed_state(ranks):
    ranks(2).run(steps_shards)


class Subclassed(optim.Adam):
    pass


class Capped(optim.SGD):
    """Element-wise on any small tensor."""

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        parameters = self.param_groups[0]["params"]
        nn.utils.clip_grad_norm_(parameters, 0.5)
        for parameter in parameters:
            parameter.sub_(parameter.grad, alpha=self.defaults["lr"])
            parameter.mul_((15 / parameter.norm()).clamp(max=1))
        return loss


class Flattening(optim.Optimizer):
    """Keeps flattened state and one step size for all parameters, as optimizers that learn their rate do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"rate": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        group, progress = self.param_groups[0], 0.0
        for parameter in group["params"]:
            state, gradient = self.state[parameter], parameter.grad.flatten()
            if not state:
                state.update(start=parameter.flatten().clone(), total=torch.zeros_like(gradient))
            progress += torch.dot(gradient, state["start"] - parameter.flatten()).item()
            state["total"].mul_(0.9).add_(gradient)
            state["previous"] = parameter.grad * 0.5 + state.get("previous", 0) * 0.5
        group["rate"] += abs(progress) / 10
        for parameter in group["params"]:
            update = self.state[parameter]["total"].view_as(parameter) + self.state[parameter]["previous"]
            parameter.data = parameter.data - group["rate"] * update
        return loss


OTHERS = {
    "subclass": partial(Subclassed, lr=0.02, eps=1e-3),
    "capped": partial(Capped, lr=0.3),
    "flattening": Flattening,
    "adafactor": partial(optim.Adafactor, lr=0.05, weight_decay=0.1),
    "foreach": partial(Subclassed, lr=0.02, eps=1e-3, foreach=True),
}


def held_whole(model):
    """The table-sized entries of the state of which this rank has all values."""
    with model.trainer.strategy.local_shards():
        return [
            name for name, x in state_of(model).items() if getattr(x, "shape", ())[:1] in ((ITEMS,), (ITEMS * WIDTH,))
        ]


def trains_moves_and_resumes(name, folder):
    make = OTHERS[name]
    for layout in LAYOUTS:
        with named(layout):
            _, model, reference = check(layout, optimizer=make, gathers=False)
            close(dict(state_of(model)), dict(state_of(reference)))
            assert layout not in ("row_wise", "cached") or not held_whole(model)

    reference = train_plainly(Recommender(optimizer=make), 6, lambda rank, step: batch_of(rank, step % 3))
    moves = Reshard({1: {"*": LAYOUTS["data_parallel"]}, 2: {"*": LAYOUTS["column_wise"]}})
    with gathering(False):
        trainer = fit(Recommender(optimizer=make), {"*": LAYOUTS["row_wise"]}, 3, batch_of, callbacks=[moves])
        trainer.save_checkpoint(folder / "a.ckpt")
        trainer = make_trainer({"*": LAYOUTS["cached"]}, max_epochs=2)
        trainer.fit(model := Recommender(optimizer=make), loader(3, batch_of), ckpt_path=folder / "a.ckpt")
        trainer.save_checkpoint(folder / "b.ckpt")
    assert_same(trainer, reference, 5e-5)
    assert not held_whole(model)
    expected = {index: state for index, state in reference.trained_with[0].state_dict()["state"].items() if state}
    close(contents(folder / "b.ckpt")["optimizer_states"][0]["state"], expected)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ("flattening", "adafactor") else pytest.mark.slow) for x in OTHERS]
)
def test_any_other_optimizer_is_exact_without_a_gather_and_its_state_is_sharded(ranks, name, tmp_path):
    ranks(2).run(trains_moves_and_resumes, name, tmp_path)


class SlowWeights(optim.Optimizer):
    """A wrapper with state of its own."""

    def __init__(self, parameters):
        self.inner = optim.Adagrad(parameters, lr=0.1, eps=1e-3)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure=None):
        loss = self.inner.step(closure)
        for parameter in self.param_groups[0]["params"]:
            slow = self.state[parameter].setdefault("slow", parameter.detach().clone())
            parameter.data.copy_(slow.lerp_(parameter.detach(), 0.5))
        return loss

    def state_dict(self):
        return super().state_dict() | {"inner": self.inner.state_dict()}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.inner.load_state_dict(saved["inner"])


def resumes_a_wrapper(folder):
    with gathering(False):
        fit(Recommender(optimizer=SlowWeights), {"*": LAYOUTS["row_wise"]}, 2, batch_of).save_checkpoint(folder / "a")
        trainer = make_trainer({"*": LAYOUTS["column_wise"]}, max_epochs=2)
        trainer.fit(Recommender(optimizer=SlowWeights), loader(2, batch_of, first=2), ckpt_path=folder / "a")
    assert_same(trainer, train_plainly(Recommender(optimizer=SlowWeights), 4, batch_of))


def test_a_wrapper_resumes_with_its_own_state(ranks, tmp_path):
    ranks(2).run(resumes_a_wrapper, tmp_path)


def searches_along_all_parameters():
    make = partial(optim.LBFGS, lr=0.5, max_iter=3, line_search_fn="strong_wolfe")
    reference = Recommender(optimizer=make)
    optimizer = reference.configure_optimizers()
    for step in range(2):

        def closure(step=step):
            optimizer.zero_grad()
            loss = sum(reference.loss(batch_of(other, step)) for other in range(world())) / world()
            loss.backward()
            return loss

        optimizer.step(closure)
    with gathering(True):
        assert_same(fit(Recommender(optimizer=make), {"*": LAYOUTS["row_wise"]}, 2, batch_of), reference, 1e-3)


def test_an_optimizer_that_steers_by_the_loss_gets_the_ranks_mean(ranks):
    ranks(2).run(searches_along_all_parameters)


def evicts_keys():
    def batch(rank, step):
        return {"user": torch.arange(60) % 19, "item": torch.arange(60) + 100 * rank + 1000 * step}

    build = lambda model: setattr(model, "item", KeyedEmbedding(256, WIDTH))  # noqa: E731
    tables = {"item": LAYOUTS["row_wise"]}
    model, reference = (Recommender(build=build, optimizer=OTHERS["subclass"]) for _ in range(2))
    assert_same(fit(model, tables, 5, batch), train_plainly(reference, 5, batch), 1e-4)
    with pytest.raises(ValueError, match="cannot be trained by Adafactor"):
        fit(Recommender(build=build, optimizer=OTHERS["adafactor"]), tables, 5, batch)


def test_a_new_key_starts_with_fresh_state_under_any_optimizer_that_keeps_rows_apart(ranks):
    ranks(2).run(evicts_keys)
