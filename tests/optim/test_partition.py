"""`partition_optimizer=True` divides the dense optimizer state and changes no result."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import Callback, OnExceptionCheckpoint
from torch import nn, optim

from tests.legs import assert_holds, assert_identical, contents, error_of, leg
from tests.models import Zoo, assert_same, everywhere, fit, loader, make_trainer, train_plainly
from tests.ranks import world

ON = {"partition_optimizer": True}
ROWS = everywhere("row_wise")
OPTIMIZERS = {
    "momentum": "momentum",
    "adagrad": partial(optim.Adagrad, lr=0.1, eps=1e-3, initial_accumulator_value=0.1),
    "adamw": "adamw",
    "fused": partial(optim.AdamW, lr=0.02, eps=1e-3, fused=True),
    "foreach": partial(optim.Adam, lr=0.02, eps=1e-3, foreach=True, amsgrad=True),
    "nadam": partial(optim.NAdam, lr=0.02, eps=1e-3),
    "rmsprop": partial(optim.RMSprop, lr=0.01, eps=1e-3, centered=True, momentum=0.5),
    "row_wise": "row_wise",
}


class Shapes(Zoo):
    """Adds a scalar, and a four-dimensional parameter that is not contiguous and spans several slices."""

    def __init__(self, optimizer="adamw", seed=0):
        super().__init__(optimizer, seed=seed)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.filter = nn.Parameter(torch.randn(3, 5, 7, 11).contiguous(memory_format=torch.channels_last))

    def forward(self, batch):
        return super().forward(batch) * self.scale + self.filter.sin().mean()


def run_leg(optimizer, load, save, strategy, **options):
    leg(Shapes(OPTIMIZERS[optimizer], seed=int(load is not None)), ROWS, load, save, strategy=strategy, **options)


@pytest.mark.parametrize(
    "optimizer",
    [pytest.param(x, marks=() if x in ("adagrad", "fused", "row_wise") else pytest.mark.slow) for x in OPTIMIZERS],
)
def test_weights_and_state_equal_one_process_across_world_sizes_and_settings(ranks, tmp_path, optimizer):
    a, b, c = (tmp_path / name for name in "abc")
    ranks(3).run(run_leg, optimizer, None, a, ON)
    ranks(2).run(run_leg, optimizer, a, b, ON)
    ranks(2).run(run_leg, optimizer, b, c, {}, number=3)
    assert_holds(c, train_plainly(Shapes(OPTIMIZERS[optimizer]), 9, sizes=[3] * 3 + [2] * 6))


def dense_state_sizes(make_model):
    model = make_model()
    trainer = fit(model, ROWS, strategy=ON)
    assert_same(trainer, train_plainly(make_model()))
    dense = [parameter for name, parameter in model.named_parameters() if name.startswith(("head", "scale", "filter"))]
    held = sum(trainer.optimizers[0].state[parameter]["exp_avg"].untyped_storage().nbytes() for parameter in dense)
    return held // 4, sum(parameter.numel() for parameter in dense)


def test_each_rank_holds_about_its_share_and_no_padding(ranks):
    held, totals = zip(*ranks(3).run(dense_state_sizes, Shapes), strict=True)
    assert sum(held) == totals[0]
    assert max(held) < totals[0] / 3 + 4


class Tiny(Zoo):
    """Five dense values: with three ranks, the last slice is all padding."""

    def __init__(self, optimizer="adamw", seed=0):
        super().__init__(optimizer, seed=seed)
        self.head = nn.Sequential(nn.AdaptiveAvgPool1d(4), nn.Linear(4, 1))


def test_a_rank_whose_slice_is_all_padding_holds_nothing(ranks):
    assert [held for held, _ in ranks(3).run(dense_state_sizes, Tiny)] == [4, 1, 0]


def with_and_without(model, precision, folder):
    for name, strategy in (("on", ON), ("off", {})):
        run = partial(leg, tables=ROWS, strategy=strategy, precision=precision, save=folder / name)
        run(model(OPTIMIZERS["rmsprop"]))
        run(model(OPTIMIZERS["rmsprop"], seed=1), load=folder / name)


@pytest.mark.parametrize(
    "precision", ["bf16-true", *(pytest.param(x, marks=pytest.mark.slow) for x in ("32-true", "16-true"))]
)
def test_checkpoints_hold_no_padding_and_equal_unpartitioned_ones(ranks, tmp_path, precision):
    ranks(3).run(with_and_without, Tiny, precision, tmp_path)
    assert_identical(tmp_path / "on", tmp_path / "off")


def passed_on(precision, load, save, strategy):
    trainer = make_trainer(ROWS, strategy, precision=precision, max_epochs=1)
    trainer.fit(Shapes(OPTIMIZERS["rmsprop"], seed=1), loader(3), ckpt_path=load)
    assert trainer.global_step == 3
    trainer.save_checkpoint(save)


@pytest.mark.parametrize("precision", ["bf16-true", pytest.param("16-true", marks=pytest.mark.slow)])
def test_odd_16_bit_slices_are_cut_anew_without_changing_a_bit(ranks, tmp_path, precision):
    ranks(3).run(passed_on, precision, None, tmp_path / "a", ON)
    ranks(2).run(passed_on, precision, tmp_path / "a", tmp_path / "b", ON)
    assert_identical(tmp_path / "a", tmp_path / "b")
    assert contents(tmp_path / "b")["optimizer_states"][0]["state"][1]["square_avg"].stride() == (385, 1, 55, 5)


class Grouped(Shapes):
    def __init__(self):
        super().__init__()
        self.head[2].weight.requires_grad_(False)

    def configure_optimizers(self):
        biases = [self.head[0].bias, self.head[2].bias]
        rest = [parameter for parameter in self.parameters() if all(parameter is not bias for bias in biases)]
        optimizer = self.make_optimizer([{"params": rest}, {"params": biases, "lr": 0.1, "weight_decay": 0}])
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.1], total_steps=5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def with_everything():
    trainer = fit(Grouped(), ROWS, 8, strategy=ON, gradient_clip_val=0.3, accumulate_grad_batches=2)

    def clip(model, _):
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.3) > 0.3

    assert_same(trainer, train_plainly(Grouped(), 8, accumulate=2, before_step=clip))
    assert torch.equal(trainer.lightning_module.head[2].weight, Grouped().head[2].weight)


def test_groups_schedulers_clipping_accumulation_and_frozen_parameters_work(ranks):
    ranks(3).run(with_everything)


class Momentum(Callback):
    def on_train_batch_start(self, trainer, *_):
        trainer.optimizers[0].param_groups[0]["momentum"] = 0.9


def with_late_momentum(load, save):
    leg(Shapes(partial(optim.SGD, lr=0.1, weight_decay=0.01)), ROWS, load, save, strategy=ON, callbacks=[Momentum()])


def test_state_that_appears_during_the_run_is_saved_whole(ranks, tmp_path):
    ranks(3).run(with_late_momentum, None, tmp_path / "a")
    ranks(2).run(with_late_momentum, tmp_path / "a", tmp_path / "b")
    assert_holds(tmp_path / "b", train_plainly(Shapes("momentum"), 6, sizes=[3] * 3 + [2] * 3))


class Thawing(Shapes):
    def __init__(self):
        super().__init__()
        self.filter.requires_grad_(False)

    def configure_optimizers(self):
        self.optimizer = self.make_optimizer([parameter for parameter in self.parameters() if parameter.requires_grad])
        return self.optimizer

    def thaw(self):
        self.optimizer.add_param_group({"params": [self.filter.requires_grad_()]})

    def on_train_batch_end(self, output, batch, batch_idx):
        if batch_idx == 1:
            self.thaw()


def with_a_new_group():
    model = Thawing()
    trainer = fit(model, ROWS, strategy=ON)
    assert_same(trainer, train_plainly(Thawing(), before_step=lambda plain, step: step == 1 and plain.thaw()))
    assert model.optimizer.state[model.filter]["exp_avg"].numel() < model.filter.numel() / world() + 4


def test_a_group_added_during_the_fit_is_partitioned_too(ranks):
    ranks(2).run(with_a_new_group)


class Fragile(optim.SGD):
    def step(self, closure=None):
        if closure is not None:
            closure()
            raise ValueError("out of memory")


def failing_in_the_step(folder):
    return error_of(leg, Shapes(partial(Fragile, lr=0.1)), ROWS, strategy=ON, callbacks=[OnExceptionCheckpoint(folder)])


def test_a_save_after_a_failed_step_has_whole_parameters(ranks, tmp_path):
    assert all("out of memory" in error for error in ranks(2).run(failing_in_the_step, tmp_path))
    saved = contents(tmp_path / "on_exception.ckpt")["state_dict"]
    torch.testing.assert_close(dict(saved), dict(Shapes().state_dict()), atol=0, rtol=0)


class Torn(optim.SGD):
    def step(self, closure=None):
        if closure is not None:
            closure()
            for parameter in self.param_groups[0]["params"][:3]:
                parameter.data.add_(1e-3)
            raise ValueError("out of memory")


def failing_after_a_write(folder):
    with pytest.warns(UserWarning, match="partway through an optimizer step"):
        return error_of(
            leg, Shapes(partial(Torn, lr=0.1)), ROWS, strategy=ON, callbacks=[OnExceptionCheckpoint(folder)]
        )


def test_nothing_is_saved_after_a_failed_step_that_had_begun_to_write(ranks, tmp_path):
    assert all("out of memory" in x for x in ranks(2).run(failing_after_a_write, tmp_path))
    assert not list(tmp_path.iterdir())


def with_adafactor():
    return error_of(fit, Zoo(optim.Adafactor), everywhere("data_parallel"), strategy=ON)


def test_an_optimizer_that_needs_whole_tensors_is_refused(ranks):
    assert all("needs an element-wise optimizer, but Adafactor" in error for error in ranks(2).run(with_adafactor))
