"""Dense parameters that differ between the ranks are reported once, and equal ones never."""

import warnings
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_shard import compat
from lightning_shard.trainer import drift
from tests.models import Zoo, assert_same, loader, make_trainer, train_plainly
from tests.ranks import rank
from tests.trainer.helpers import MIXED


def test_comparisons_thin_out():
    due = [steps for steps in range(4100) if drift.is_due(steps)]
    assert due == [1, 2, 3, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 3072, 4096]


def warnings_of(trainer, model, batches):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, batches)
    return [str(warning.message) for warning in caught if "differs between ranks" in str(warning.message)]


def perturbs(after_step, steps):
    def perturb(trainer, model, *_):
        if rank() == 1 and trainer.global_step == after_step:
            bias = model.head[0].bias.data
            bias[2] = bias[2].nextafter(bias.new_tensor(9))

    trainer = make_trainer(MIXED, callbacks=[LambdaCallback(on_train_batch_end=perturb)])
    return warnings_of(trainer, Zoo(), loader(steps))


@pytest.mark.parametrize(("after_step", "steps", "noticed"), [(1, 3, 1), (5, 5, 5)], ids=["early", "at the end"])
def test_a_change_of_one_bit_on_one_rank_is_named_once(ranks, after_step, steps, noticed):
    (message,), others = ranks(2).run(perturbs, after_step, steps)
    assert f"'head.0.bias' differs between ranks 0 and 1 at step {noticed} (1 of 4 differ)" in message
    assert others == []


class Stream:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def trains_on_uneven_streams(partition):
    model, steps, real = Zoo("adamw"), [], drift.DriftCheck._checksums
    trainer = make_trainer(MIXED, {"partition_optimizer": partition}, accumulate_grad_batches=2)
    with mock.patch.object(drift.DriftCheck, "_checksums", lambda x: steps.append(trainer.global_step) or real(x)):
        assert warnings_of(trainer, model, Stream(loader(12 + 3 * rank()))) == []
    assert steps == [1, 2, 3, 4, 6]
    assert_same(trainer, train_plainly(Zoo("adamw"), 12, accumulate=2))


@pytest.mark.parametrize("partition", [False, True])
def test_an_ordinary_fit_is_silent_and_reads_the_weights_only_when_due(ranks, partition):
    ranks(2).run(trains_on_uneven_streams, partition)


def keeps_a_parameter_of_its_own():
    model = Zoo()
    model.head.own = torch.nn.Parameter(torch.tensor(float(rank())))
    model.unset = torch.nn.Parameter(torch.tensor(torch.nan), requires_grad=False)
    setattr(model, compat.DDP_IGNORE, ["head.own"])
    return warnings_of(make_trainer(MIXED, gradient_clip_val=0.1), model, loader(2))


def test_clipping_nan_and_a_parameter_that_ddp_is_told_to_ignore_are_no_drift(ranks):
    assert ranks(2).run(keeps_a_parameter_of_its_own) == [[], []]
