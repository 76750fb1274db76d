"""Tensors that outlive the moment they were made in, and the user's code around steps and collectives."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch

from lightning_shard.weight import reads
from tests.models import assert_same, fit, loader, make_trainer, train_plainly
from tests.ranks import rank
from tests.whole import ITEMS, LAYOUTS, Recommender, batch_of, calling, check, gathering

ROW_WISE = {"*": LAYOUTS["row_wise"]}


def stored_arrays(module):
    return len(module.trainer.strategy.runtime.sharded.service.arrays.stored)


def keeps_gradients_over_a_reshard():
    def move(module):
        gradient = module.item.weight.grad
        kept, doubled, expected = gradient, gradient * 2, gradient.flip(0).flip(0)
        module.trainer.strategy.reshard({"*": LAYOUTS["column_wise"]})
        assert expected.any() and torch.equal(kept, expected) and torch.equal(doubled, expected * 2)

    with gathering(True):
        fit(Recommender(), ROW_WISE, 1, batch_of, callbacks=[calling(on_train_batch_end=move)])


def test_a_kept_gradient_has_its_values_after_a_reshard(ranks):
    ranks(2).run(keeps_gradients_over_a_reshard)


def hooks_its_optimizer():
    def hook(optimizer, weight):
        optimizer.register_step_post_hook(lambda *_: (weight.data.renorm_(2, 0, 1), None)[1])
        return optimizer

    def optimizer(parameters):
        parameters = list(parameters)
        return hook(torch.optim.SGD(parameters, 0.2), parameters[1])

    check("column_wise", optimizer=optimizer, gathers=False)

    def hook_late(module):
        module.trainer.optimizers[0].register_step_pre_hook(lambda *_: module.seen.append(len(module.item.weight)))

    fit(model := Recommender(), ROW_WISE, 2, batch_of, callbacks=[calling(on_train_start=hook_late)])
    assert model.seen == [ITEMS] * 2


def test_the_hooks_of_an_optimizers_step_see_whole_tables(ranks):
    ranks(2).run(hooks_its_optimizer)


def steps_in_a_hook():
    def step_again(module):
        before = module.item.weight.detach().clone()
        module.trainer.optimizers[0].step()
        assert (module.item.weight.detach() - before).abs().sum() > 0

    fit(Recommender(), ROW_WISE, 2, batch_of, callbacks=[calling(on_train_batch_end=step_again)])


def test_a_copy_keeps_its_values_over_a_step_that_a_hook_makes(ranks):
    ranks(2).run(steps_in_a_hook)


def sends_tables():
    def send(module):
        strategy, weight, expected = module.trainer.strategy, module.item.weight, Recommender().item.weight.detach()
        close = partial(torch.testing.assert_close, check_device=False)
        close(strategy.broadcast(module.state_dict())["item.weight"], expected)
        close(strategy.broadcast(copy.deepcopy(module.item), src=1).weight.detach(), expected)
        for collective in (lambda x: module.all_gather(x)[1], strategy.reduce):
            norms = weight.detach().norm(dim=1)
            if rank() == 0:
                norms.tolist()  # after which this rank has no need of the others
            close(collective(norms), expected.norm(dim=1))

    with gathering(True):
        fit(Recommender(), ROW_WISE, 1, batch_of, callbacks=[calling(on_train_start=send)])


def test_the_strategys_collectives_take_whole_tables(ranks):
    ranks(2).run(sends_tables)


def writes_overlapping_rows():
    def double(module):
        module.item.weight.data[10 * rank() : 10 * rank() + 40].mul_(2)
        expected = Recommender().item.weight.detach()
        expected[:50] *= 2
        torch.testing.assert_close(module.item.weight.detach().cpu(), expected)

    with gathering(True):
        fit(Recommender(), ROW_WISE, 1, batch_of, callbacks=[calling(on_train_start=double)])


def test_rows_that_two_ranks_change_from_one_line_change_once(ranks):
    ranks(2).run(writes_overlapping_rows)


def frees_stored_values():
    def keep_then_drop(module):
        module.seen.append(stored_arrays(module))
        module.kept = module.item.weight.detach().clone() if module.global_step in (1, 4) else None

    fit(model := Recommender(), ROW_WISE, 5, batch_of, callbacks=[calling(on_train_batch_end=keep_then_drop)])
    assert model.seen == [0, 1, 0, 0, 1]

    def keep(module):
        module.kept = module.item.weight.detach().clone()

    fit(model := Recommender(), ROW_WISE, 1, batch_of, callbacks=[calling(on_train_start=keep)])
    assert stored_arrays(model) == 1
    model.kept = None
    fit(model, ROW_WISE, 1, batch_of)
    assert stored_arrays(model) == 0


def test_stored_values_are_freed_without_a_later_read(ranks):
    ranks(2).run(frees_stored_values)


def collects_norms():
    def collect(module):
        module.seen.append(module.item.weight.norm())
        assert stored_arrays(module) <= 2

    fit(model := Recommender(), ROW_WISE, 6, batch_of, callbacks=[calling(on_train_batch_end=collect)])
    assert len(model.seen) == 6

    def delayed(read, steps):
        def extra(model, batch):
            model.seen.append(read(model.item.weight))
            return model.seen[-1 - steps] if len(model.seen) > steps else 0

        return Recommender(extra)

    fit(delayed(lambda weight: (weight * 2).norm(), 1), ROW_WISE, 4, batch_of)
    fit(delayed(lambda weight: weight[1:].sum(), 3), ROW_WISE, 4, batch_of)
    with pytest.raises(RuntimeError, match="as it was several steps ago"):
        fit(delayed(torch.norm, 3), ROW_WISE, 4, batch_of)


def test_numbers_that_keep_their_graph_do_not_each_keep_a_table(ranks):
    ranks(2).run(collects_norms)


def ends_without_room():
    def keep(module):
        module.kept = module.item.weight.detach().clone()

    with patch.object(reads, "ALWAYS_FITS", 0), patch.object(reads, "_room", lambda *_: 0):
        fit(model := Recommender(), ROW_WISE, 1, batch_of, callbacks=[calling(on_train_start=keep)])
    torch.testing.assert_close(model.kept.norm().cpu(), Recommender().item.weight.detach().norm())


def test_a_copy_that_does_not_fit_stays_sharded_when_the_run_ends(ranks):
    ranks(2).run(ends_without_room)


def keeps_a_view_over_two_runs():
    def halve(module):
        if not hasattr(module, "rows"):
            module.rows = module.item.weight.data[1:]
        module.rows.mul_(0.5)

    model, reference = Recommender(optimizer="sgd"), Recommender(optimizer="sgd")
    for _ in range(2):
        trainer = fit(model, ROW_WISE, 1, batch_of, callbacks=[calling(on_train_batch_end=halve)])
        halve(train_plainly(reference, 1, batch_of))
        assert_same(trainer, reference)
        torch.testing.assert_close(model.rows.cpu(), reference.rows)


def test_a_kept_view_is_one_of_the_table_in_the_next_run_too(ranks):
    ranks(2).run(keeps_a_view_over_two_runs)


def loads_after_a_failure(folder):
    def keep_and_fail(module):
        module.kept = module.item.weight.detach().clone()
        raise ValueError("on purpose")

    trainer = fit(Recommender(), ROW_WISE, 1, batch_of)
    trainer.save_checkpoint(folder / "a.ckpt")
    with pytest.raises(ValueError, match="on purpose"):
        fit(model := Recommender(), ROW_WISE, 1, batch_of, callbacks=[calling(on_train_start=keep_and_fail)])
    make_trainer(ROW_WISE, max_epochs=2).fit(model, loader(1, batch_of), ckpt_path=folder / "a.ckpt")
    torch.testing.assert_close(model.kept.cpu(), Recommender().item.weight.detach())


def test_a_copy_from_a_failed_run_keeps_its_values_when_the_next_restores(ranks, tmp_path):
    ranks(2).run(loads_after_a_failure, tmp_path)


def writes_through_another_dtype():
    def later(module):
        view = module.item.weight.data.view(torch.int32)
        module.item.weight.norm()
        view.zero_()

    for write in (later, torch.inference_mode()(later)):
        with gathering(True), pytest.raises(RuntimeError, match="through a view with another dtype"):
            fit(Recommender(), ROW_WISE, 1, batch_of, callbacks=[calling(on_train_start=write)])


def test_a_write_through_another_dtype_is_an_error_however_late_and_in_inference_mode(ranks):
    ranks(2).run(writes_through_another_dtype)


class Shrinking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        weight.data.clamp_(-1, 1)
        return weight.sum(0)


def writes_in_a_function():
    for layout in ("row_wise", "data_parallel"):
        check(layout, start=lambda module: Shrinking.apply(module.item.weight))
    check("column_wise", after_batch=lambda module: Shrinking.apply(module.item.weight.T[:, 3:9]))


def test_what_an_autograd_function_writes_to_a_weight_reaches_the_table(ranks):
    ranks(2).run(writes_in_a_function)
