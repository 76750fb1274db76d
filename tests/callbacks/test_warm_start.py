"""A warm start trains on as one plain process does that copied the old values by hand."""

import random
import shutil
import warnings

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_shard import CheckpointError, KeyedEmbedding, RankError, WarmStart, consolidate
from lightning_shard import pytorch_lightning as standalone
from lightning_shard.checkpoint.numbered_states import Candidate, pair_up
from lightning_shard.checkpoint.optimizers import WRAPPED_GROUPS
from tests.callbacks.days import (
    MAKERS,
    MONDAY,
    TUESDAY,
    Shop,
    assert_trains_like,
    by_hand,
    save_monday,
    save_plainly,
    shop_batch,
    warm_fit,
)
from tests.examples import as_a_program
from tests.keyed.models import Keyed, as_dict, crowded, keyed_batch
from tests.legs import error_of
from tests.models import LAYOUTS, assert_same, everywhere, fit, loader, train_plainly
from tests.ranks import rank, world
from tests.serving.damage import RunsCode, flip_a_bit

ROWS = everywhere("row_wise")
PARTITIONED = {"partition_optimizer": True}


def monday(optimizer="adagrad", rows=MONDAY, **options):
    return train_plainly(Shop(rows, optimizer, **options), 3, shop_batch, sizes=[2] * 3)


def tuesday(optimizer="adagrad", rows=TUESDAY, **options):
    return Shop(rows, optimizer, seed=1, **options)


def save_shop(path):
    save_monday(Shop(MONDAY), path, everywhere("column_wise"))


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    ranks(2).run(save_shop, path := tmp_path_factory.mktemp("days") / "monday.ckpt")
    return path


def slow_except(quick, cases):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def grows_under(optimizer, folder):
    layouts = [*LAYOUTS, {"sharding": "table_wise"}, {"sharding": "data_parallel"}] * 2
    index = list(MAKERS).index(optimizer)
    save_monday(Shop(MONDAY, optimizer), folder / "sharded", {"*": layouts[index]}, strategy=PARTITIONED)
    save_plainly(old := monday(optimizer), folder / "ordinary")
    for kind, strategy in zip(("sharded", "ordinary"), [PARTITIONED, {}][:: (-1) ** index], strict=True):
        tables = {"*": layouts[index + 1]}
        trainer, _ = warm_fit(tuesday(optimizer), [WarmStart(folder / kind)], tables, strategy=strategy)
        assert_trains_like(trainer, by_hand(tuesday(optimizer), old, first_sum=0.25 * (optimizer == "adagrad")))


@pytest.mark.parametrize("optimizer", slow_except(["sgd", "adamw", "row_wise", "fused"], MAKERS))
def test_tables_grow_come_and_go_under_every_optimizer_plan_and_kind_of_checkpoint(ranks, tmp_path, optimizer):
    ranks(2).run(grows_under, optimizer, tmp_path)


def reports(path):
    trainer, lines = warm_fit(tuesday(), [WarmStart(path)], ROWS)
    assert_trains_like(trainer, by_hand(tuesday(), monday(), first_sum=0.25))
    return lines


def test_it_says_what_it_did_with_each_on_any_count_of_ranks(ranks, saved):
    lines, *others = ranks(3).run(reports, saved)
    assert others == [[], []]
    assert lines[lines.index(f"Warm start from {saved} (step 3)") + 1 :] == [
        "scale loaded; optimizer state kept",
        "shift loaded",
        "tables.city new, starts fresh",
        "tables.item loaded, grown from 20 to 47 rows; optimizer state kept",
        "tables.user loaded; optimizer state kept",
        "tables.tags loaded, grown from 13 to 14 rows; optimizer state kept",
        "mix loaded; optimizer state kept",
        "out loaded, grown from 20 to 47 rows; optimizer state kept",
        "tables.shop only in the checkpoint, skipped",
    ]


def renames(path):
    rename = {"tables.user": "tables.shop", "tables.shop.weight": "tables.user.weight", "mix": None}
    names = {"tables.shop.weight": "tables.user.weight", "tables.user.weight": "tables.shop.weight"}
    trainer, lines = warm_fit(tuesday(rows=MONDAY), [WarmStart(path, rename=rename)], ROWS)
    assert_trains_like(trainer, by_hand(tuesday(rows=MONDAY), monday(), names | {"mix.weight": "", "mix.bias": ""}))
    assert rank() or "tables.shop loaded from tables.user; optimizer state kept" in lines


def test_rename_swaps_and_skips_in_a_directory_and_in_its_consolidated_file(ranks, saved, tmp_path):
    consolidate(saved, tmp_path / "whole.ckpt")
    for path in (saved, tmp_path / "whole.ckpt"):
        ranks(2).run(renames, path)


def starts_state_afresh(path, weights):
    cases = [
        ("adagrad", WarmStart(path, optimizer_state=False), "mix loaded"),
        ("adagrad", WarmStart(weights), "mix loaded; optimizer state starts fresh (none was saved)"),
        (
            "adamw",
            WarmStart(path),
            "mix loaded; optimizer state starts fresh (the saved state does not fit this optimizer)",
        ),
    ]
    for optimizer, callback, line in cases:
        trainer, lines = warm_fit(tuesday(optimizer), [callback], ROWS)
        assert_trains_like(trainer, by_hand(tuesday(optimizer), monday(), with_state=False))
        assert rank() or line in lines


def test_state_starts_fresh_if_it_is_not_wanted_not_saved_or_another_optimizers(ranks, saved, tmp_path):
    consolidate(saved, tmp_path / "weights.safetensors")
    ranks(2).run(starts_state_afresh, saved, tmp_path / "weights.safetensors")


class Split(Shop):
    """Two optimizers inside a wrapper, one of which lists its parameters in an order of its own."""

    def configure_optimizers(self):
        tables = [self.tables[name].weight for name in sorted(self.tables, reverse=True)]
        dense = [x for name, x in self.named_parameters() if not name.startswith("tables")]
        return self.make_optimizer(MAKERS["adagrad"](tables), MAKERS["adamw"](dense))


class Both:
    def __init__(self, *leaves):
        self.leaves, self.defaults = leaves, {}

    param_groups = property(lambda self: [group for leaf in self.leaves for group in leaf.param_groups])
    state = property(lambda self: {p: leaf.state[p] for leaf in self.leaves for p in leaf.param_groups[0]["params"]})

    def step(self, closure=None):
        self.leaves[0].step(closure)
        self.leaves[1].step()

    def zero_grad(self):
        for leaf in self.leaves:
            leaf.zero_grad()

    def state_dict(self):
        return {"leaves": [leaf.state_dict() for leaf in self.leaves]}

    def load_state_dict(self, saved):
        raise AssertionError("A warm start fills the leaves itself.")


def through_named_wrappers(folder):
    old_rows, rows = {"user": 20, "shop": 20, "item": 20}, {"item": 31, "user": 22, "city": 5}
    save_monday(Split(old_rows, Both), folder / "a", ROWS)
    old = train_plainly(Split(old_rows, Both), 3, shop_batch)
    trainer, _ = warm_fit(Split(rows, Both, seed=1), [WarmStart(folder / "a")], ROWS, strategy=PARTITIONED)
    assert_trains_like(trainer, by_hand(Split(rows, Both, seed=1), old, first_sum=0.25))


def test_state_inside_a_wrapper_follows_its_parameters_names(ranks, tmp_path):
    ranks(2).run(through_named_wrappers, tmp_path)


def save_without_names(model, path):
    """As release 0.2.0 saved a wrapper, or as another strategy does."""
    save_monday(model, sharded := path.with_suffix(".sharded"), ROWS)
    if rank() == 0:
        consolidate(sharded, path)
        torch.save({key: value for key, value in torch.load(path).items() if key != WRAPPED_GROUPS}, path)
    torch.distributed.barrier()


def through_wrappers(folder):
    old_rows, rows = {"user": 20, "shop": 7, "item": 20}, {"item": 31, "user": 22, "city": 5}
    save_without_names(Split(old_rows, Both), folder / "a")
    old = train_plainly(Split(old_rows, Both), 3, shop_batch)
    trainer, _ = warm_fit(Split(rows, Both, seed=1), [WarmStart(folder / "a")], ROWS, strategy=PARTITIONED)
    assert_trains_like(trainer, by_hand(Split(rows, Both, seed=1), old, first_sum=0.25))

    # The dropped table has the shape of the others, and could have been anywhere in the list.
    save_without_names(Split(MONDAY, Both), folder / "b")
    _, lines = warm_fit(Split(rows, Both), [WarmStart(folder / "b")], ROWS)
    assert rank() or any(line.startswith("tables.user") and "cannot be told from others" in line for line in lines)


def test_unnamed_state_inside_a_wrapper_is_kept_unless_it_is_ambiguous(ranks, tmp_path):
    ranks(2).run(through_wrappers, tmp_path)


class ByName(Both):
    """It saves state under names of its own, as TorchRec's optimizers do."""

    def state_dict(self):
        return {"state": {name: dict(self.state[parameter]) for name, parameter in self.params.items()}}


class Sparse(Shop):
    def configure_optimizers(self):
        for table in self.tables.values():
            table.sparse = True
        dense = [x for name, x in self.named_parameters() if not name.startswith("tables")]
        wrapper = ByName(torch.optim.SparseAdam(self.tables.parameters(), 0.02, eps=1e-3), MAKERS["adamw"](dense))
        wrapper.params = {name.removeprefix("tables."): x for name, x in self.named_parameters()}
        return wrapper


def through_names(path):
    old_rows, rows = {"user": 20, "shop": 20}, {"city": 20, "user": 22}
    save_monday(Sparse(old_rows), path, ROWS)
    old = train_plainly(Sparse(old_rows), 3, shop_batch)
    trainer, _ = warm_fit(Sparse(rows, seed=1), [WarmStart(path)], everywhere("row_wise", storage="host"))
    assert_trains_like(trainer, by_hand(Sparse(rows, seed=1), old))


def test_sparse_adams_state_is_kept_in_a_wrapper_that_saves_by_name(ranks, tmp_path):
    ranks(2).run(through_names, tmp_path / "a")


class Early(Shop):
    def __init__(self, *args, **kwargs):
        from torch.distributed.optim import _apply_optimizer_in_backward

        super().__init__(*args, **kwargs)
        settings = {"lr": 0.1, "initial_accumulator_value": 0.25}
        _apply_optimizer_in_backward(torch.optim.Adagrad, [self.tables["user"].weight], settings)


def steps_in_backward(path):
    save_monday(Early({"user": 20}), path, ROWS)
    trainer, _ = warm_fit(Early({"user": 25}, seed=1), [WarmStart(path)], ROWS)
    assert_trains_like(trainer, by_hand(tuesday(rows={"user": 25}), monday(rows={"user": 20}), first_sum=0.25))


def test_an_optimizer_that_steps_in_backward_keeps_its_state(ranks, tmp_path):
    ranks(2).run(steps_in_backward, tmp_path / "a")


def test_unnamed_state_goes_to_its_own_parameter_or_to_none():
    draw, decided = random.Random(0), 0
    for _ in range(500):
        shapes = [(draw.randint(1, 3), 4) for _ in range(draw.randint(1, 8))]
        held = [index for index in range(len(shapes)) if draw.random() < 0.7]
        candidates = [Candidate(str(i), shape, i in held and draw.random() < 0.6) for i, shape in enumerate(shapes)]
        pairing = pair_up([{"sum": torch.empty(shapes[index])} for index in held], candidates)
        assert pairing.keys() >= set(map(str, held))
        assert all(place is None or held[place] == int(key) for key, place in pairing.items())
        if len(held) == len(shapes) or len(set(shapes)) == len(shapes):
            assert None not in pairing.values()
            decided += 1
    assert decided > 100


class Late(Shop):
    def __init__(self, how):
        super().__init__({"user": 2})
        self.how = how
        if how == "meta":
            self.tables["user"] = nn.Embedding(33, 9, padding_idx=-1, device="meta")

    def configure_model(self):
        if self.how == "configure_model":
            self.tables["user"] = nn.Embedding(33, 9, padding_idx=-1)

    def on_fit_start(self):
        self.first = self.trainer.strategy.full_state_dict()["tables.user.weight"]


def fills_late_tables(path):
    for how in ("meta", "configure_model"):
        warm_fit(cold := Late(how), [], ROWS, steps=1)
        warm_fit(warm := Late(how), [WarmStart(path)], everywhere("column_wise"), steps=1)
        torch.testing.assert_close(warm.first[:20], monday().tables["user"].weight.detach())
        assert torch.equal(warm.first[20:], cold.first[20:])
        assert warm.first[20:-1].all() and not warm.first[-1].any()


def test_new_rows_of_a_deferred_table_are_those_of_a_run_without_it(ranks, saved):
    ranks(2).run(fills_late_tables, saved)


class Watching(L.Callback):
    def on_fit_start(self, trainer, model):
        self.held = as_dict(model.user)


def grows_keyed_tables(folder, optimizer, capacity, min_count):
    def later(rank, step):
        return keyed_batch(rank, step + 3)

    with crowded():
        fit(Keyed(optimizer, min_count=min_count), ROWS, 3, keyed_batch).save_checkpoint(folder / "sharded")
        old = train_plainly(Keyed(optimizer, min_count=min_count), 3, keyed_batch)
        save_plainly(old, folder / "ordinary")
        new, expected = Keyed(optimizer, capacity, min_count=min_count), as_dict(old.user)
        new.load_state_dict(old.state_dict())
        (stepper := new.configure_optimizers()).load_state_dict(old.trained_with[0].state_dict())
        new.configure_optimizers = lambda: stepper
        train_plainly(new, 3, later)
        for kind in ("sharded", "ordinary"):
            callbacks = [WarmStart(folder / kind), watching := Watching()]
            trainer, lines = warm_fit(Keyed(optimizer, capacity, min_count=min_count), callbacks, ROWS, later)
            torch.testing.assert_close(watching.held, expected)
            assert_same(trainer, new)
            assert not any("skipped" in line for line in lines)
    growth = "" if capacity == 96 else f", grown from 96 to {capacity} slots"
    assert rank() or f"user loaded{growth}; optimizer state kept" in lines


@pytest.mark.parametrize(
    ("optimizer", "capacity", "min_count"),
    [
        pytest.param("adagrad", 224, 1, marks=pytest.mark.slow),
        pytest.param("row_wise", 96, 2, marks=pytest.mark.slow),
        ("adamw", 192, 2),
    ],
)
def test_a_keyed_table_keeps_its_keys_and_their_state_when_it_grows(ranks, tmp_path, optimizer, capacity, min_count):
    ranks(2).run(grows_keyed_tables, tmp_path, optimizer, capacity, min_count)


def stays_out_of_a_begun_run(path, folder):
    def callbacks():
        return [WarmStart(path), ModelCheckpoint(folder, save_last=True)]

    warm_fit(tuesday(), callbacks(), ROWS, ckpt_path="last")  # there is none yet
    trainer, lines = warm_fit(tuesday(), callbacks(), ROWS, ckpt_path="last", max_epochs=2)
    assert rank() or f"No warm start from {path}: this run has already begun." in lines
    reference = by_hand(tuesday(), monday(), first_sum=0.25)
    assert_same(trainer, train_plainly(reference, 6, lambda rank, step: shop_batch(rank, step % 3)))
    trainer.fit_loop.max_epochs = 3
    trainer.fit(trainer.lightning_module, loader(3, shop_batch))
    del reference.configure_optimizers  # another fit builds another optimizer
    assert_same(trainer, train_plainly(reference, 3, shop_batch))


def test_it_does_nothing_in_a_run_that_is_resumed_or_continued(ranks, saved, tmp_path):
    ranks(2).run(stays_out_of_a_begun_run, saved, tmp_path)


class Validated(Shop):
    def validation_step(self, ids):
        self.seen = getattr(self, "seen", None) or float(self.loss(ids))

    def val_dataloader(self):
        return loader(1, shop_batch)


def averages(path):
    callbacks = [WarmStart(path), L.pytorch.callbacks.WeightAveraging()]
    warm_fit(model := Validated(MONDAY, seed=1), callbacks, ROWS, num_sanity_val_steps=1, steps=1)
    assert model.seen == pytest.approx(monday().loss(shop_batch(rank(), 0)).item(), rel=1e-4)


@pytest.mark.skipif(not hasattr(L.pytorch.callbacks, "WeightAveraging"), reason="new in Lightning 2.6")
def test_an_average_of_the_weights_starts_from_the_old_ones(ranks, saved):
    ranks(2).run(averages, saved)


class Twin(pl.LightningModule):
    loss, training_step = Shop.loss, Shop.training_step

    def __init__(self):
        super().__init__()
        shop = tuesday()
        self.scale, self.shift = shop.scale, nn.Buffer(shop.shift)
        self.tables, self.mix, self.out = shop.tables, shop.mix, shop.out

    def configure_optimizers(self):
        return MAKERS["adagrad"](self.parameters())


class Configured(Shop):
    def __init__(self):
        super().__init__(TUESDAY, seed=1)

    def train_dataloader(self):
        return loader(3, shop_batch)


CONFIG = """
trainer:
  strategy: sharded_embedding
  callbacks:
    - class_path: lightning_shard.WarmStart
      init_args:
        path: {path}
        rename: {{tables.shop: tables.user, mix.bias: null}}
"""


def starts_from_other_doors(path, folder):
    classes = (pl.Trainer, standalone.ShardedEmbeddingStrategy)
    trainer, _ = warm_fit(Twin(), [standalone.WarmStart(path)], ROWS, classes=classes)
    assert_trains_like(trainer, by_hand(tuesday(), monday(), first_sum=0.25))

    (config := folder / f"{rank()}.yaml").write_text(CONFIG.format(path=path))
    flags = ["accelerator=cpu", f"devices={world()}", "max_epochs=1", "barebones=true"]
    with as_a_program(folder):
        arguments = ["fit", f"--config={config}", *(f"--trainer.{flag}" for flag in flags)]
        trainer = LightningCLI(Configured, args=arguments, save_config_callback=None).trainer
    names = {"tables.user.weight": "tables.shop.weight", "mix.bias": ""}
    assert_trains_like(trainer, by_hand(tuesday(), monday(), names, first_sum=0.25))


def test_it_works_in_the_standalone_package_and_from_a_config(ranks, saved, tmp_path):
    ranks(2).run(starts_from_other_doors, saved, tmp_path)


def with_keyed_users():
    model = tuesday(rows=MONDAY)
    model.tables["user"] = KeyedEmbedding(32, 9)
    return model


def refuses(path, untied):
    def error(model, path=path, **options):
        return error_of(warm_fit, model, [WarmStart(path, **options)], ROWS)

    wider = tuesday(rows=MONDAY)
    wider.tables["user"] = nn.Embedding(20, 10)
    assert "'tables.user.weight' has shape (20, 10) in the model and (20, 9)" in (text := error(wider))
    assert "width" in text and "rename={'tables.user': None}" in text
    assert "which to drop" in error(tuesday(rows={"user": 19}))
    assert "keyed table's in the model and not in the checkpoint" in error(with_keyed_users())
    assert "checkpoint has no 'tables.usr'. The nearest names there are 'tables.user'" in error(
        tuesday(), rename={"tables.usr": "tables.user"}
    )
    assert "model has no 'tables.shop'" in error(tuesday(), rename={"tables.user": "tables.shop"})
    assert "gives both" in error(tuesday(), rename={"tables.user": "tables.city", "tables.shop": "tables.city"})
    assert "No name in the checkpoint is in the model" in error(Keyed())
    assert f"Cannot load {path}.typo" in error(tuesday(), f"{path}.typo")
    save_plainly(monday(tied=False), untied)
    assert "are one tied tensor in the model" in error(tuesday(), untied)
    assert "`WarmStart(path)`" in error_of(warm_fit, tuesday(rows=MONDAY | {"user": 21}), [], ckpt_path=path)


def test_what_cannot_be_matched_is_an_error_with_its_fix(ranks, saved, tmp_path):
    ranks(1).run(refuses, saved, tmp_path / "untied.ckpt")


def meets_damage(path, folder):
    rescue = L.pytorch.callbacks.OnExceptionCheckpoint(folder)
    with warnings.catch_warnings(action="ignore"), pytest.raises((CheckpointError, RankError), match="is damaged"):
        warm_fit(tuesday(rows=MONDAY), [WarmStart(path), rescue], ROWS)
    assert not list(folder.glob("on_exception*"))


def test_damage_is_raised_on_every_rank_and_nothing_is_saved(ranks, saved, tmp_path):
    flip_a_bit(shutil.copytree(saved, tmp_path / "a"), "state_dict.tables.user.weight")
    ranks(2).run(meets_damage, tmp_path / "a", tmp_path)


def meets_code(folder):
    torch.save({"state_dict": monday().state_dict(), "extra": RunsCode(folder / "ran")}, folder / "a")
    assert "weights_only=False" in error_of(warm_fit, tuesday(), [WarmStart(folder / "a")])
    assert not (folder / "ran").exists()
    warm_fit(tuesday(), [WarmStart(folder / "a", weights_only=False)])
    assert (folder / "ran").exists()


def test_code_in_a_checkpoint_runs_only_when_it_is_trusted(ranks, tmp_path):
    ranks(1).run(meets_code, tmp_path)


@pytest.mark.parametrize(
    "arguments", [{"path": None}, {"path": ""}, {"path": "a", "rename": ["b"]}, {"path": "a", "rename": {"b": 1}}]
)
def test_bad_arguments_are_refused_at_once(arguments):
    with pytest.raises(ValueError, match="WarmStart needs"):
        WarmStart(**arguments)
