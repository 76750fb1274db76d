"""Other libraries' optimizers on sharded tables, against one process."""

import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch

from tests.models import assert_same, fit, loader, make_trainer
from tests.ranks import world
from tests.whole import LAYOUTS, Recommender, batch_of, gathering

PARTS = 6  # of the sweep


def seed_step(step):
    """Some optimizers draw random numbers."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(step)


class Seeded(Recommender):
    """In float64, since several optimizers take signs, or divide by a small number."""

    def __init__(self, make):
        super().__init__(optimizer=make)
        self.double()

    def on_before_optimizer_step(self, optimizer):
        seed_step(self.global_step)

    def configure_optimizers(self):
        seed_step(0)
        optimizer = super().configure_optimizers()
        getattr(optimizer, "train", bool)()  # the schedule-free ones
        return optimizer


def in_one_process(make, steps, nudge=0.0):
    model = Seeded(make)
    model.mix.weight.data.mul_(1 + nudge)
    optimizer = model.configure_optimizers()
    for step in range(steps):

        @torch.enable_grad()
        def closure(step=step):
            optimizer.zero_grad()
            loss = sum(model.loss(batch_of(other, step)) for other in range(world())) / world()
            loss.backward()
            seed_step(step)
            return loss.detach()

        optimizer.step(closure)
    return model


def compare(make, layout, steps, expected=None):
    trainer = fit(Seeded(make), {"*": LAYOUTS[layout]}, steps, batch_of)
    assert_same(trainer, expected or in_one_process(make, steps), 1e-6)
    return trainer


def comparable(part):
    """Each optimizer's name and class, and the model that one process trains with it."""
    import pytorch_optimizer

    for name in pytorch_optimizer.get_supported_optimizers()[part::PARTS]:
        make = pytorch_optimizer.load_optimizer(name)
        warnings.simplefilter("ignore")
        try:
            expected = in_one_process(make, 6)
        except Exception:  # it needs other arguments, or a loop of its own
            continue
        pairs = zip(expected.parameters(), in_one_process(make, 6, nudge=1e-14).parameters(), strict=True)
        # Otherwise one process does not repeat its own result after a rounding error, or ends in NaN.
        if all(torch.allclose(first, second, rtol=0, atol=1e-6) for first, second in pairs):
            yield name, make, expected


def sweep(part):
    """The names of the optimizers that were compared."""
    compared, failures = [], []
    for name, make, expected in comparable(part):
        for layout in ("row_wise", "column_wise"):
            try:
                compare(make, layout, 6, expected)
            except Exception as error:
                failures.append(f"{name}, {layout}: {error!r}")
        compared.append(name)
    assert not failures, "\n".join(failures)
    return compared


def sweep_with_blocks(part):
    """The names of the optimizers that were not refused."""
    compared, failures = [], []
    for name, make, expected in comparable(part):
        try:
            trainer = fit(Seeded(make), {"*": LAYOUTS["row_wise"]}, 6, batch_of, {"shard_dense": True})
        except Exception as error:
            if "FSDP2" not in str([error, getattr(error, "__notes__", "")]):
                failures.append(f"{name}: {error!r}")
            continue
        try:
            assert_same(trainer, expected, 1e-6)
        except AssertionError as error:
            failures.append(f"{name}: {error!r}")
        compared.append(name)
    assert not failures, "\n".join(failures)
    return compared


@pytest.fixture(scope="module", autouse=True)
def new_ranks_afterwards(ranks):
    """PyKEEN cannot be imported beside `pytorch_optimizer`, since it wants every optimizer's name to be unique."""
    yield
    ranks(2).close()


@pytest.mark.parametrize("part", range(PARTS))
def test_pytorch_optimizers_classes_equal_one_process(ranks, part):
    assert len(ranks(2).run(sweep, part, seconds=280)[0]) >= 15


@pytest.mark.parametrize("part", range(PARTS))
def test_under_fsdp2_they_equal_one_process_or_are_refused(ranks, part):
    assert len(ranks(2).run(sweep_with_blocks, part, seconds=280)[0]) >= 8


def optimizer_named(name):
    import dadaptation
    import prodigyopt
    import pytorch_optimizer
    import transformers
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

    return {
        "Prodigy": prodigyopt.Prodigy,
        "DAdaptAdam": partial(dadaptation.DAdaptAdam, d0=1e-3),
        "LAMB": partial(pytorch_optimizer.Lamb, lr=0.02),
        "torch's Adafactor": partial(torch.optim.Adafactor, lr=0.02),
        "transformers' Adafactor": transformers.Adafactor,
        "pytorch_optimizer's Adafactor": pytorch_optimizer.AdaFactor,
        "pytorch_optimizer's Prodigy": pytorch_optimizer.Prodigy,
        "TorchRec's RowWiseAdagrad": lambda parameters: RowWiseAdagrad([x for x in parameters if x.dim() == 2], lr=0.1),
    }[name]


def without_gathering(name, folder):
    make, steps = optimizer_named(name), 150 if name == "Prodigy" else 8
    with gathering(False):
        compare(make, "row_wise", steps)
        compare(make, "column_wise", 4).save_checkpoint(folder / "a.ckpt")
        resumed = make_trainer({"*": LAYOUTS["row_wise"]}, max_epochs=2)
        resumed.fit(Seeded(make), loader(4, batch_of, first=4), ckpt_path=folder / "a.ckpt")
    assert_same(resumed, in_one_process(make, 8), 1e-6)


@pytest.mark.parametrize(
    "name",
    [
        *("Prodigy", "DAdaptAdam", "LAMB", "torch's Adafactor", "transformers' Adafactor"),
        *("pytorch_optimizer's Adafactor", "pytorch_optimizer's Prodigy", "TorchRec's RowWiseAdagrad"),
    ],
)
def test_optimizers_that_use_whole_tensors_train_and_resume_without_a_gather(ranks, name, tmp_path):
    ranks(2).run(without_gathering, name, tmp_path)
