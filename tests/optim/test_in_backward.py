"""Tables under `_apply_optimizer_in_backward` train as under an ordinary optimizer."""

import warnings

import pytest
import torch
from torch import nn

from tests.models import LAYOUTS, Zoo, assert_same, everywhere, fit, loader, make_trainer, train_plainly, zoo_batch

ADAGRAD = {"lr": 0.1, "eps": 1e-3, "initial_accumulator_value": 0.01}


def tables_of(model):
    return [module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]


def in_backward(model, kind=torch.optim.Adagrad, settings=ADAGRAD):
    from torch.distributed.optim import _apply_optimizer_in_backward

    _apply_optimizer_in_backward(kind, tables_of(model), settings)
    return model


class Ordinary(Zoo):
    """The Trainer's optimizer lists the tables too. Under `in_backward` it never finds a gradient there."""

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), **ADAGRAD)

    def validation_step(self, batch):
        self.loss(batch)


def trains_and_resumes(directory):
    half, whole = train_plainly(Ordinary(), 2), train_plainly(Ordinary(), 4, lambda r, step: zoo_batch(r, step % 2))
    layouts = [*LAYOUTS, {"sharding": "data_parallel"}]
    for layout, other in zip(layouts, layouts[1:] + layouts[:1], strict=True):
        model = in_backward(Ordinary())
        trainer = fit(model, {"*": layout}, 2)
        assert_same(trainer, half)
        assert all(weight.grad is None for weight in tables_of(model))
        trainer.save_checkpoint(directory / "a.ckpt")
        resumed = make_trainer({"*": other}, max_epochs=2)
        resumed.fit(in_backward(Ordinary(seed=1)), loader(2), ckpt_path=directory / "a.ckpt")
        assert_same(resumed, whole)


def test_tables_step_in_the_same_batch_and_resume(ranks, tmp_path):
    ranks(2).run(trains_and_resumes, tmp_path)


def steps_in_every_backward(kind, settings):
    """The oracle is torch's own hook. The head is stepped by another kind of optimizer, once in two batches."""
    reference = train_plainly(
        in_backward(Zoo("momentum", sparse=kind is torch.optim.SparseAdam), kind, settings), accumulate=2
    )
    model = in_backward(Zoo("momentum"), kind, settings)
    assert_same(fit(model, everywhere("table_wise"), accumulate_grad_batches=2), reference)


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.AdamW])
def test_tables_step_in_every_backward_pass_as_in_torch(ranks, kind):
    ranks(2).run(steps_in_every_backward, kind, {"lr": 0.02, "eps": 1e-3})


def outlives_trainers():
    """The state is made before an evaluation places the tables, and another evaluation moves them."""
    reference, model = in_backward(Zoo("sgd")), in_backward(Ordinary())
    model.configure_optimizers = lambda: torch.optim.SGD(model.head.parameters(), lr=0.2)
    for index, layout in enumerate(LAYOUTS):
        make_trainer({"*": LAYOUTS[index - 2]}).validate(model, loader(1), verbose=False)
        trainer = fit(model, {"*": layout}, 2)
        assert_same(trainer, train_plainly(reference, 2))
    trainer.strategy.unshard()
    before = model.user.weight.clone()
    model.loss(zoo_batch(0, 0)).backward()
    assert model.user.weight.grad is None
    assert not torch.equal(model.user.weight, before)


def test_the_state_follows_its_table_from_trainer_to_trainer(ranks):
    ranks(2).run(outlives_trainers)


class Late(Ordinary):
    def configure_model(self):
        self.user = nn.Embedding(37, 10)
        with warnings.catch_warnings(action="error", category=UserWarning):  # that the table is built whole
            in_backward(self)


def on_meta():
    model = Ordinary()
    model.user = nn.Embedding(37, 10, device="meta")
    return in_backward(model)


def starts_without_values(build):
    reference = Ordinary()
    reference.load_state_dict(fit(build(), everywhere("row_wise"), limit_train_batches=0).strategy.full_state_dict())
    assert_same(fit(build(), {"*": LAYOUTS[-1]}, 2), train_plainly(reference, 2))


@pytest.mark.parametrize("build", [on_meta, Late])
def test_a_table_that_has_no_values_yet_can_step_in_backward(ranks, build):
    ranks(2).run(starts_without_values, build)
