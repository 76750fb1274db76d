"""`TableOptions(dtype="bf16")` on real ranks."""

import copy
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_shard import Rebalance, Reshard, WarmStart, consolidate, load_from_checkpoint
from tests.examples import as_a_program
from tests.half import assert_rounded_alike, half, rounding, rounding_writes, tables_in, to_nearest
from tests.keyed.models import Keyed, crowded, keyed_batch
from tests.models import Batches, Zoo, everywhere, fit, loader, make_trainer, train_plainly
from tests.ranks import SIMULATED, rank, world
from tests.whole import LAYOUTS, Recommender, batch_of, calling, gathering, named, small_tiles, tie, tied_loss

NO_COMPILING = {"kernel": "torch"}  # of numba's loops, for tables that are not half-size
NADAM = partial(torch.optim.NAdam, lr=0.02, eps=1e-3)  # which has scalar state that is not a count


def weights(trainer):
    return dict(trainer.strategy.full_state_dict())


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def stored_dtypes(trainer):
    with trainer.strategy.local_shards():
        return {weight.dtype for weight in tables_in(trainer.lightning_module).values()}


def plans_agree(optimizers, layouts):
    for optimizer in optimizers:
        expected = train_plainly(rounding(Zoo(optimizer))).state_dict()
        for layout in layouts:
            with named((optimizer, layout)):
                trainer = fit(Zoo(optimizer), half(LAYOUTS[layout]))
                assert_rounded_alike(weights(trainer), expected)
                assert stored_dtypes(trainer) == {torch.bfloat16}
                states = trainer.optimizers[0].state.values()
                assert {x.dtype for state in states for x in state.values()} <= {torch.float32}


def test_every_plan_trains_as_one_process_that_rounds(ranks):
    ranks(2).run(plans_agree, ["adagrad"], list(LAYOUTS))
    ranks(2).run(plans_agree, ["row_wise", "adamw"], ["column_wise"])
    ranks(1).run(plans_agree, ["row_wise"], ["table_wise"])


@pytest.mark.slow
def test_every_plan_does_so_under_other_optimizers(ranks):
    ranks(2).run(plans_agree, ["row_wise", "adamw"], list(LAYOUTS))
    ranks(2).run(plans_agree, ["sgd", "momentum"], ["column_wise"])


def test_the_accelerators_code_path_does_too(ranks):
    ranks(2, SIMULATED).run(plans_agree, ["adagrad", "momentum"], ["row_wise", "cached"])


def mixed_with_others():
    tables = {"item": {"sharding": "row_wise"}, "*": {"sharding": "row_wise", "dtype": "bf16"}}
    trainer = fit(Zoo(), tables, strategy=NO_COMPILING, gradient_clip_val=0.1, precision="bf16-mixed")
    is_rounded = {key: torch.equal(x, x.bfloat16().float()) for key, x in weights(trainer).items()}
    assert is_rounded["user.weight"] and not is_rounded["item.weight"]
    assert not torch.equal(weights(trainer)["user.weight"], to_nearest(Zoo()).user.weight)
    expected = train_plainly(rounding(Zoo()), accumulate=2).state_dict()
    for layout, lazy in (("row_wise", True), ("data_parallel", True), ("data_parallel", False)):
        with named((layout, lazy)):
            trainer = fit(Zoo(), half(layout), strategy={"lazy_lookups": lazy}, accumulate_grad_batches=2)
            assert_rounded_alike(weights(trainer), expected)


def test_it_works_beside_float32_tables_and_with_accumulation_and_eager_lookups(ranks):
    ranks(2).run(mixed_with_others)


class Drifting(L.LightningModule):
    """Each of 200 updates lowers every value by a twentieth of bf16's spacing."""

    def __init__(self, momentum):
        super().__init__()
        self.table, self.momentum = nn.Embedding.from_pretrained(torch.full((32, 32), 1.5), freeze=False), momentum
        self.automatic_optimization = False

    def training_step(self, _):
        optimizer = self.optimizers(use_pl_optimizer=False)  # so `global_step` does not even move
        optimizer.zero_grad()
        self.manual_backward(self.table(torch.arange(32)).sum())
        optimizer.step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=2**-7 / 20, momentum=self.momentum)


def small_updates():
    for momentum in (0, 1e-9):
        trainer = make_trainer(half())
        trainer.fit(Drifting(momentum), Batches(range(200)))
        spacings = (1.5 - weights(trainer)["table.weight"]) * 2**7
        assert spacings.mean() == pytest.approx(10, abs=0.4)
        assert spacings.std() == pytest.approx((200 * 0.05 * 0.95) ** 0.5, rel=0.15)  # as for independent draws


def test_updates_too_small_for_bf16_add_up(ranks):
    ranks(1).run(small_updates)


def resume(path, model, tables, first=2, steps=2):
    trainer = make_trainer(tables, max_epochs=2)
    trainer.fit(model, loader(steps, first=first), ckpt_path=path)
    return trainer


def checkpoints(folder):
    for name, optimizer in (("rows", "row_wise"), ("dense", NADAM)):
        with named(name):
            expected = weights(fit(Zoo(optimizer), half()))
            first = fit(Zoo(optimizer), half(), steps=2)
            first.save_checkpoint(folder / name)
            assert_equal(weights(resume(folder / name, Zoo(optimizer, seed=1), half())), expected)
            assert_rounded_alike(weights(resume(folder / name, Zoo(optimizer), half("column_wise"))), expected)

    saved, path = weights(first), folder / "dense"
    assert_equal(dict(load_from_checkpoint(Zoo, path).state_dict()), saved)
    seen = []
    model = Zoo(NADAM)
    model.on_load_checkpoint = lambda checkpoint: seen.append(checkpoint["state_dict"]["item.weight"].dtype)
    look = calling(on_train_start=lambda module: seen.append(weights(module.trainer)))
    wide = make_trainer(everywhere("row_wise"), max_epochs=2, callbacks=[look])
    wide.fit(model, loader(2), ckpt_path=path)
    assert seen[0] == torch.bfloat16 and stored_dtypes(wide) == {torch.float32}
    assert_equal(seen[1], saved)

    wide.save_checkpoint(folder / "wide")
    fit(Zoo(NADAM), half(), steps=1, callbacks=[WarmStart(folder / "wide"), look])
    make_trainer(half(), max_epochs=3, callbacks=[look]).fit(Zoo(NADAM), loader(2), ckpt_path=folder / "wide")
    nearest = dict(to_nearest(load_from_checkpoint(Zoo, folder / "wide")).state_dict())
    assert_equal(seen[2:], [nearest, nearest])


def test_a_resume_continues_exactly_and_checkpoints_load_across_dtypes(ranks, tmp_path):
    ranks(2).run(checkpoints, tmp_path)


def shrink(model):
    with torch.no_grad():
        model.item.weight.mul_(0.999)


def writes_around_a_save(folder):
    def writing(**hooks):
        """The write at a batch's end and that at the next one's start have the same `global_step`."""
        return [calling(on_train_batch_start=shrink, on_train_batch_end=shrink, **hooks)]

    def save(model):
        if model.global_step == 2:
            model.trainer.save_checkpoint(folder / "a")

    expected = weights(fit(Zoo(), half(), callbacks=writing()))
    assert_equal(weights(fit(Zoo(), half(), callbacks=[*writing(), calling(on_train_batch_end=save)])), expected)
    fit(Zoo(), half(), steps=2, callbacks=writing()).save_checkpoint(folder / "b")
    if rank() == 0:
        consolidate(folder / "b", folder / "b.ckpt")
    torch.distributed.barrier()
    for name, layout, check in (("b", "row_wise", assert_equal), ("b.ckpt", "column_wise", assert_rounded_alike)):
        trainer = make_trainer(half(layout), max_epochs=2, callbacks=writing())
        trainer.fit(Zoo(seed=1), loader(2, first=2), ckpt_path=folder / name)
        check(weights(trainer), expected)


def test_a_resume_between_two_writes_of_one_step_continues_exactly(ranks, tmp_path):
    ranks(2).run(writes_around_a_save, tmp_path)


def moves():
    at = {1: everywhere("column_wise"), 2: half("data_parallel"), 3: everywhere("row_wise", storage="host")}
    for optimizer in ("row_wise", "adamw"):
        trainer = fit(Zoo(optimizer), half(), steps=5, callbacks=[Reshard(at), Rebalance(4)])
        assert_rounded_alike(weights(trainer), train_plainly(rounding(Zoo(optimizer)), 5).state_dict())
        assert stored_dtypes(trainer) == {torch.bfloat16}
        assert {spec.stored_dtype for spec in trainer.strategy.plan.specs.values()} == {"bfloat16"}
    with pytest.raises(ValueError, match="cannot change its `dtype`"):
        fit(Zoo(), everywhere("row_wise"), steps=1).strategy.reshard(half())


def test_resharding_keeps_the_dtype_and_the_result(ranks):
    ranks(2).run(moves)


def reads(model):
    weight = model.item.weight
    kinds = [weight.dtype, weight.data.dtype, weight.grad.dtype, model.state_dict()["item.weight"].dtype]
    assert set(kinds) == {torch.float32} and weight.element_size() == 4
    values = [weight.norm(), weight[3], weight[[5, 50]], (weight / 3).sum(0), weight.grad.abs().sum()]
    model.seen.append([x.detach().clone() for x in (*values, copy.deepcopy(model.item).weight[7:9])])


def writes(model, after_each=lambda name: None):
    with torch.no_grad():
        model.item.weight.mul_(0.7)
        after_each("item")
        model.user.weight[2] = 0.123
        after_each("user")
        model.user.weight.index_add_(0, torch.tensor([4, 17]), torch.full((2, 6), 0.011))
        after_each("user")
        model.user.weight.data[10:12, 1] += 0.3
        after_each("user")


SMALL_WRITES = {
    "in place": lambda weight: weight.mul_(0.999),
    "assigned": lambda weight: setattr(weight, "data", weight.data * 0.999),
    "from a copy": lambda weight: weight.copy_(torch.tensor(weight) * 0.999),
    "by ids": lambda weight: weight.index_copy_(0, torch.arange(32), weight[torch.arange(32)] * 0.999),
    "added": lambda weight: weight.index_add_(0, torch.arange(32), weight[torch.arange(32)] * -0.001),
}


def small_writes(names):
    for layout in ("row_wise", "data_parallel"):
        trainer = make_trainer(half(layout))
        trainer.fit(model := Drifting(0), Batches([]))
        for name in names:
            with named((layout, name)), torch.no_grad():
                model.load_state_dict({"table.weight": torch.full((32, 32), 1.501)})
                assert model.table.weight.eq(1.5).all()  # a load is rounded to nearest
                for _ in range(30):
                    SMALL_WRITES[name](model.table.weight)
                assert model.table.weight.mean().item() == pytest.approx(1.5 * 0.999**30, abs=0.002)
        if layout == "data_parallel":
            with trainer.strategy.local_shards():
                own = model.table.weight.detach().float()
            assert torch.equal(*trainer.strategy.all_gather(own))


@pytest.mark.parametrize(
    "names", [["in place", "by ids"], pytest.param(["assigned", "from a copy", "added"], marks=pytest.mark.slow)]
)
def test_writes_too_small_for_bf16_add_up(ranks, names):
    ranks(2).run(small_writes, names)


def uses(model, batch):
    weight, query = model.item.weight, model.query(batch)
    bags = F.embedding_bag(batch["item"][None], weight, mode="sum", per_sample_weights=query[None, :, 0])
    terms = [weight.square().sum() / 50, (query @ weight[5:].T).logsumexp(1).mean(), weight[batch["user"]].mean()]
    return sum(terms) + tied_loss(model, batch) + bags.mean() + model.user.weight.cumsum(0).mean()


def whole_tables(cases):
    for layout, optimizer in cases:
        with named(layout), gathering(True), small_tiles():
            reference = rounding(Recommender(uses, tie, optimizer))
            writes(reference, rounding_writes(reference))
            train_plainly(reference, 2, batch_of, before_step=lambda model, _: reads(model))
            model = Recommender(uses, tie, optimizer)
            callback = calling(on_train_start=writes, on_before_optimizer_step=reads)
            trainer = fit(model, half(LAYOUTS[layout]), 2, batch_of, callbacks=[callback])
            torch.testing.assert_close(model.seen[0], reference.seen[0], atol=1e-5, rtol=1e-5, check_device=False)
            assert_rounded_alike(weights(trainer), reference.state_dict())


def test_the_weight_acts_as_the_float32_table(ranks):
    ranks(2).run(whole_tables, [("column_wise", "adagrad"), ("data_parallel", "adagrad"), ("table_wise", "adamw")])
    ranks(1).run(whole_tables, [("table_wise", "sgd")])


@pytest.mark.slow
def test_it_does_so_under_every_plan(ranks):
    ranks(2).run(whole_tables, [(layout, "adagrad") for layout in LAYOUTS])


def gradients_on_request():
    def look(model, batch):
        model.seen.append(torch.autograd.grad(model.item(batch["item"]).sin().sum(), model.item.weight)[0].cpu())
        return 0

    reference = to_nearest(Recommender())
    look(reference, batch_of(0, 0))
    for layout in ("row_wise", "data_parallel"):
        with named(layout):
            fit(model := Recommender(look), half(layout), 1, batch_of)
            torch.testing.assert_close(model.seen, reference.seen)


def test_autograd_grad_gives_float32(ranks):
    ranks(1).run(gradients_on_request)


def keyed_tables():
    for optimizer in ("adagrad", "adamw"):
        with named(optimizer), crowded():
            plain = train_plainly(Keyed(optimizer), 4, keyed_batch).state_dict()
            first, second = (
                weights(fit(Keyed(optimizer), half(LAYOUTS[layout]), 4, keyed_batch))
                for layout in ("table_wise", "cached")
            )
            assert_rounded_alike(first, second)
            assert torch.equal(first["user.weight"], first["user.weight"].bfloat16().float())
            torch.testing.assert_close(first, dict(plain), atol=0.03, rtol=0.02)  # which holds the keys exactly


def test_keyed_tables_hold_the_same_keys_and_agree_between_plans(ranks):
    ranks(2).run(keyed_tables)


def later_trainers():
    model = Zoo(partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.1))
    seen = []
    look = calling(on_train_start=lambda module: seen.append(weights(module.trainer)))
    before = weights(fit(model, everywhere("row_wise"), 1))
    for tables, dtype in ((half(), torch.bfloat16), (None, torch.bfloat16), (everywhere("row_wise"), torch.float32)):
        trainer = fit(model, tables, 1, callbacks=[look])
        assert_equal(seen[-1]["item.weight"], before["item.weight"].bfloat16().float())
        assert stored_dtypes(trainer) == {dtype}
        assert trainer.optimizers[0].state[model.item.weight]["sum"].min() == torch.tensor(0.1)
        before = weights(trainer)

    trainer = fit(model, half(), 1)
    with pytest.raises(ValueError, match="The plan counts on table 'user' being stored in bf16"):
        fit(Zoo(), strategy={"plan": trainer.strategy.plan})
    assert stored_dtypes(fit(Zoo(), half("auto"), 1, strategy={"plan": trainer.strategy.plan})) == {torch.bfloat16}
    trainer = make_trainer(precision="64-true")
    trainer.fit(model, Batches([]))
    assert stored_dtypes(trainer) == {torch.float64}

    trainer = fit(model := Zoo(), half(), 1)
    expected = weights(trainer)
    trainer.strategy.unshard()
    assert_equal(dict(model.state_dict()), expected)
    assert not torch.equal(train_plainly(model, 1).user.weight, expected["user.weight"])
    for precision, dtype in (("bf16-true", "bfloat16"), ("64-true", "float64")):
        with pytest.raises(ValueError, match=f"Table 'user' has dtype='bf16'.* the table is {dtype}"):
            fit(Zoo(), half(), precision=precision)


def test_a_later_trainer_converts_the_tables_and_other_dtypes_are_refused(ranks):
    ranks(2).run(later_trainers)


class Configured(Zoo):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return loader(1)


def from_a_config(folder):
    (folder / "config.yaml").write_text(f"""
trainer:
  accelerator: cpu
  devices: {world()}
  max_steps: 1
  barebones: true
  strategy:
    class_path: lightning_shard.ShardedEmbeddingStrategy
    init_args:
      tables:
        "*": {{dtype: bf16}}
""")
    with as_a_program(folder):
        cli = LightningCLI(Configured, save_config_callback=None, args=["fit", f"--config={folder / 'config.yaml'}"])
    assert stored_dtypes(cli.trainer) == {torch.bfloat16}


def test_it_can_be_set_in_a_config(ranks, tmp_path):
    ranks(1).run(from_a_config, tmp_path)
