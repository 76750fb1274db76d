"""`TableStats` logs what one plain process would compute from whole tables."""

import csv
import math
import random
import warnings

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.optim import _apply_optimizer_in_backward

from lightning_shard import Reshard, TableStats, consolidate, dense_parameters, table_parameters
from tests.keyed.models import Keyed, crowded, keyed_batch
from tests.models import OPTIMIZERS, SHARDINGS, Zoo, everywhere, fit, loader, make_trainer, zoo_batch
from tests.ranks import rank, world
from tests.trainer.helpers import MIXED, logged

QUANTITIES = ("weight_norm", "grad_norm", "rows_touched", "rows_never_touched", "non_finite_")


class Recording(Logger):
    name = version = "recording"

    def __init__(self):
        super().__init__()
        self.steps = {}

    def log_metrics(self, metrics, step=None):
        if own := {key[9:]: value for key, value in metrics.items() if key[9:].startswith(QUANTITIES)}:
            self.steps.setdefault(step, {}).update(own)

    def log_hyperparams(self, *_):
        pass


class Masked(Zoo):
    """Rows of one table get a gradient only in their first columns, or only in their last."""

    def __init__(self, *args):
        super().__init__(*args)
        self.user.register_forward_hook(lambda _, ids, rows: rows * (torch.arange(10) // 5 == ids[0][:, None] % 2))


def expected(model, steps, every, make_batch=zoo_batch, accumulate=1, skip=None, size=None):
    optimizer, size, logs = model.make_optimizer(model.parameters()), size or world(), {}
    names = {parameter: name.removesuffix(".weight") for name, parameter in model.named_parameters()}
    weights = {names[weight]: weight for weight in table_parameters(model)}
    ever, recent = ({name: torch.zeros(len(x), dtype=torch.bool) for name, x in weights.items()} for _ in range(2))
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        for index in range((step - 1) * accumulate, step * accumulate):
            (sum(model.loss(make_batch(other, index)) for other in range(size)) / size / accumulate).backward()
        gradients = {name: x.grad.to_dense().clone() for name, x in weights.items() if step != skip}
        if gradients:
            optimizer.step()
        for name, gradient in gradients.items():
            ever[name] |= gradient.any(1)
            recent[name] |= gradient.any(1)
        for name, weight in weights.items() if step % every == 0 else ():
            values = {"weight_norm": weight.detach().norm(), "non_finite_weights": 0}
            values |= {
                "rows_touched": recent[name].double().mean(),
                "rows_never_touched": (~ever[name]).double().mean(),
            }
            values |= {"grad_norm": gradients[name].norm(), "non_finite_gradients": 0} if gradients else {}
            logs.setdefault(step, {}).update({f"{key}/{name}": float(value) for key, value in values.items()})
            recent[name].zero_()
    return logs


def watch(model, tables, batches, every, *, callbacks=(), ckpt_path=None, **options):
    trainer = make_trainer(tables, callbacks=[*callbacks, TableStats(every)], logger=Recording(), **options)
    trainer.fit(model, batches, ckpt_path=ckpt_path)
    return trainer


def check(trainer, logs):
    if rank() == 0:
        assert list(trainer.logger.steps) == list(logs)
        for step, values in logs.items():
            assert trainer.logger.steps[step] == pytest.approx(values, rel=1e-4), step
    last = logs[max(logs)]  # every rank has them, for callbacks that monitor one
    assert {key: float(trainer.callback_metrics[f"sharding/{key}"]) for key in last} == pytest.approx(last, rel=1e-4)


def random_layout(draw, storages):
    sharding = draw.choice(SHARDINGS)
    return {"sharding": sharding, "storage": "device" if sharding == "data_parallel" else draw.choice(storages)}


def follows_random_plans(seeds, folder):
    for seed in seeds:
        draw, optimizer = random.Random(seed), ("adagrad", "adamw", "row_wise")[seed % 3]
        storages = ["device", "host"] + ["disk"] * (optimizer != "adamw")
        first, second, third = ({name: random_layout(draw, storages) for name in MIXED} for _ in range(3))
        every, accumulate = draw.choice([1, 2, 3]), draw.choice([1, 2])
        options = {"callbacks": [Reshard({1: second, 4: third})], "accumulate_grad_batches": accumulate}
        trainer = watch(Masked(optimizer), first, loader(6 * accumulate), every, default_root_dir=folder, **options)
        check(trainer, expected(Masked(optimizer), 6, every, accumulate=accumulate))


@pytest.mark.parametrize(
    ("size", "seeds"),
    [
        (2, [1, 2]),
        pytest.param(2, [3, 4], marks=pytest.mark.slow),
        pytest.param(1, [0], marks=pytest.mark.slow),
        pytest.param(4, [7, 8], marks=pytest.mark.slow),
    ],
)
def test_the_values_are_the_whole_tables_under_any_plan_storage_accumulation_and_reshard(ranks, tmp_path, size, seeds):
    ranks(size).run(follows_random_plans, seeds, tmp_path)


def neighbour_moves():
    def model():
        zoo = Zoo(lambda parameters: OPTIMIZERS["adagrad"]([x for x in parameters if x.requires_grad]))
        zoo.bags["history"].requires_grad_(False)
        return zoo

    move = Reshard({2: {"bags.history": {"sharding": "column_wise"}}})  # out of the store that it shares with `tags`
    still, moved = (watch(model(), everywhere("row_wise"), loader(8), 8, callbacks=x) for x in ([], [move]))
    torch.testing.assert_close(moved.callback_metrics, still.callback_metrics)


def test_rows_are_still_counted_after_a_frozen_neighbour_is_resharded(ranks):
    ranks(2).run(neighbour_moves)


def resumes(folder):
    logs = expected(Masked(), 6, 2)
    trainer = watch(Masked(), everywhere("column_wise"), loader(3), 2)
    trainer.strategy.reshard({"item": {"sharding": "row_wise"}})
    trainer.save_checkpoint(folder / "half.ckpt")
    consolidate(folder / "half.ckpt", file := folder / f"{rank()}.ckpt")
    for path, tables in ((folder / "half.ckpt", MIXED), (file, everywhere("data_parallel"))):
        resumed = watch(Masked(), tables, loader(3, first=3), 2, ckpt_path=path, max_epochs=2)
        check(resumed, {step: logs[step] for step in (4, 6)})
    trainer.fit_loop.max_epochs = 2
    trainer.fit(trainer.lightning_module, loader(3, first=3))
    shares = {key: value for key, value in logs[6].items() if key.startswith("rows_")}  # the optimizer starts anew
    assert {key: float(trainer.callback_metrics[f"sharding/{key}"]) for key in shares} == pytest.approx(shares)

    fit(Zoo(), MIXED, 1).save_checkpoint(folder / "without.ckpt")
    with logged() as messages:
        watch(Zoo(), MIXED, loader(1), 2, ckpt_path=folder / "without.ckpt", max_epochs=2)
    assert any("counts rows from step 1" in message for message in messages) == (rank() == 0)


def test_a_resumed_run_goes_on_counting_in_the_middle_of_an_interval(ranks, tmp_path):
    ranks(2).run(resumes, tmp_path)


class Evaluated(Zoo):
    def test_step(self, batch):
        return self.loss(batch)


def saves_after_a_test(path):
    trainer = watch(Evaluated(), MIXED, loader(2), 2)
    trainer.save_checkpoint(path)
    trainer.test(trainer.lightning_module, loader(1), ckpt_path=path, verbose=False)
    trainer.save_checkpoint(path)
    resumed = watch(Evaluated(), MIXED, loader(2, first=2), 2, ckpt_path=path, max_epochs=2)
    check(resumed, {4: expected(Evaluated(), 4, 2)[4]})


def test_testing_a_checkpoint_keeps_the_counts(ranks, tmp_path):
    ranks(2).run(saves_after_a_test, tmp_path / "best.ckpt")


def watches_keyed(folder, optimizer):
    with crowded():
        moves = [Reshard({2: {"user": {"sharding": "table_wise"}}})]
        batches, options = loader(8, keyed_batch), {"callbacks": moves, "accumulate_grad_batches": 2}
        trainer = watch(Keyed(optimizer, 256), everywhere("row_wise"), batches, 2, **options)
        check(trainer, expected(Keyed(optimizer, 256), 4, 2, keyed_batch, accumulate=2))
        trainer.save_checkpoint(folder / "keyed.ckpt")
        grown, batches = Keyed(optimizer, 512), loader(1, keyed_batch, first=8)
        trainer = watch(grown, everywhere("row_wise"), batches, 1, ckpt_path=folder / "keyed.ckpt", max_epochs=2)
    held = int(trainer.strategy.full_state_dict()["user.last_used"].count_nonzero())
    assert float(trainer.callback_metrics["sharding/rows_never_touched/user"]) == 1 - held / 512


@pytest.mark.parametrize("optimizer", ["adamw", pytest.param("adagrad", marks=pytest.mark.slow)])
def test_a_keyed_tables_rows_are_its_slots_also_after_it_has_grown(ranks, tmp_path, optimizer):
    ranks(2).run(watches_keyed, tmp_path, optimizer)


class Overflows(Zoo):
    """In the second step, one rank's gradient for one table is infinite."""

    def training_step(self, batch, batch_idx):
        with torch.autocast(self.device.type, enabled=False):
            rows = self.bags["history"](batch["history"])
            if batch_idx == 1 and rank() == 1:
                rows.register_hook(lambda gradient: gradient + math.inf)
            return self.loss(batch) + 0 * rows.sum()


def fused(parameters):
    return OPTIMIZERS["adamw"](parameters, fused=True)


def scales():
    for optimizer in ("adagrad", fused):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=1))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*non-finite")
            trainer = watch(Overflows(optimizer), MIXED, loader(4), 1, plugins=[plugin])
        check(trainer, expected(Zoo(optimizer), 4, 1, skip=2))


def test_under_a_scaler_gradients_are_unscaled_and_a_skipped_step_counts_for_nothing(ranks):
    ranks(2).run(scales)


def finds_non_finite():
    spoiled, huge = Zoo(), Zoo()
    with torch.no_grad():
        spoiled.bags["history"].weight[zoo_batch(0, 0)["history"][0, 0], :3] = math.nan
        huge.user.weight[0] = 1e30
    for model, steps, message in ((spoiled, 2, "weight, before the update at step 1"), (Overflows(), 3, "gradient at")):
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer = watch(model, MIXED, loader(steps), 1)
        said = [str(warning.message) for warning in caught if "non-finite" in str(warning.message)]
        assert len(said) == (rank() == 0)
        assert all(f"Table 'bags.history' has non-finite values in its {message}" in text for text in said)
        whole = trainer.strategy.full_state_dict()["bags.history.weight"]
        assert trainer.callback_metrics["sharding/non_finite_weights/bags.history"] == (~whole.isfinite()).sum() > 0
    huge.user.requires_grad_(False)
    metrics = watch(huge, MIXED, loader(1), 1).callback_metrics
    assert float(metrics["sharding/weight_norm/user"]) == pytest.approx(1e30 * 10**0.5)
    assert metrics["sharding/non_finite_weights/user"] == 0 and "sharding/grad_norm/user" not in metrics


def test_a_warning_names_the_table_where_non_finite_values_begin(ranks):
    ranks(2).run(finds_non_finite)


class Manual(Zoo):
    automatic_optimization = False

    def configure_optimizers(self):
        return [self.make_optimizer(table_parameters(self)), self.make_optimizer(dense_parameters(self))]

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()


class InBackward(Zoo):
    def __init__(self):
        super().__init__()
        _apply_optimizer_in_backward(torch.optim.Adagrad, table_parameters(self), {"lr": 0.1, "eps": 1e-3})

    def configure_optimizers(self):
        return self.make_optimizer(dense_parameters(self))


def steps_otherwise():
    logs = expected(Zoo(), 4, 2)
    check(watch(Manual(), MIXED, loader(4), 4), {2 * step: values for step, values in logs.items()})
    check(watch(InBackward(), MIXED, loader(4), 2), logs)


def test_manual_optimization_and_optimizers_in_backward_are_watched_too(ranks):
    ranks(2).run(steps_otherwise)


def logs_to_files(folder, with_tensorboard):
    loggers = [CSVLogger(folder, "csv", 0), *([TensorBoardLogger(folder, "tb", 0)] if with_tensorboard else [])]
    fit(Zoo(), MIXED, 4, callbacks=[TableStats(2)], logger=loggers)


def test_the_csv_logger_gets_the_values(ranks, tmp_path):
    ranks(2).run(logs_to_files, tmp_path, False)
    with open(tmp_path / "csv/version_0/metrics.csv") as stream:
        rows = {int(row.pop("step")): {key[9:]: float(x) for key, x in row.items()} for row in csv.DictReader(stream)}
    assert rows == {step: pytest.approx(values, rel=1e-4) for step, values in expected(Zoo(), 4, 2, size=2).items()}


def test_tensorboard_gets_the_values(ranks, tmp_path):
    ranks(2).run(logs_to_files, tmp_path, True)
    found = EventAccumulator(str(tmp_path / "tb/version_0")).Reload()
    for step, values in expected(Zoo(), 4, 2, size=2).items():
        own = {key: next(x.value for x in found.Scalars(f"sharding/{key}") if x.step == step) for key in values}
        assert own == pytest.approx(values, rel=1e-4)


def test_a_bad_interval_or_another_strategy_is_refused():
    with pytest.raises(ValueError, match="every_n_steps must be a whole number of at least 1"):
        TableStats(0)
    with pytest.raises(ValueError, match="TableStats needs Trainer"):
        L.Trainer(accelerator="cpu", callbacks=[TableStats()], max_epochs=1, barebones=True).fit(Zoo(), loader(1))
