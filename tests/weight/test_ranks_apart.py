"""Ranks that do different things with a table, and code that wants its own shard."""

import io
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.models import assert_same, fit, loader, make_trainer, train_plainly
from tests.ranks import Ranks, rank
from tests.whole import ITEMS, LAYOUTS, WIDTH, Recommender, batch_of, calling, gathering, named

ROW_WISE = {"*": LAYOUTS["row_wise"]}
HOOKS = [
    *("on_fit_start", "on_train_start", "on_train_batch_start", "on_before_zero_grad", "on_before_backward"),
    *("on_after_backward", "on_before_optimizer_step", "on_train_batch_end", "on_validation_start"),
    *("on_validation_batch_end", "on_validation_epoch_end", "on_train_epoch_end", "on_train_end", "on_fit_end"),
    "teardown",
]


class Validated(Recommender):
    def validation_step(self, batch, batch_idx):
        self.log("scores", (self.query(batch) @ self.item.weight.T).mean(), batch_size=1)


def reads_alone():
    """The reading rank is slow, so the other runs ahead as far as it can."""

    def run(reader, hook):
        def read(module):
            if rank() in reader:
                time.sleep(0.01)
                gradient = module.item.weight.grad
                module.seen += [module.item.weight.detach().flip(0), gradient is not None and float(gradient.norm())]

        model = Validated()
        trainer = make_trainer(ROW_WISE, callbacks=[calling(**{hook: read})])
        trainer.fit(model, loader(2, batch_of), loader(2 - rank(), batch_of))
        return model.seen

    for index, hook in enumerate(HOOKS):
        with named(hook), gathering(True):
            alone, together = run([index % 2], hook), run([0, 1], hook)
            assert together
            torch.testing.assert_close(alone, together if rank() == index % 2 else [])


def test_a_read_on_one_rank_gets_what_a_read_on_all_would_in_every_hook(ranks):
    ranks(2).run(reads_alone)


def writes_alone():
    @torch.no_grad()
    def halve(module):
        if module.global_rank == 0:
            module.item.weight.mul_(0.5)
        module.item.weight.add_(0.1)

    reference = Recommender(optimizer="sgd")
    for step in range(3):
        halve(train_plainly(reference, 1, batch_of, first=step))
    for layout in LAYOUTS.values():
        trainer = fit(
            Recommender(optimizer="sgd"), {"*": layout}, 3, batch_of, callbacks=[calling(on_train_batch_end=halve)]
        )
        assert_same(trainer, reference)


def test_a_write_on_one_rank_happens_once_and_in_its_turn(ranks):
    ranks(2).run(writes_alone)


def by_index(weight, ids):
    weight[ids] += 1


def by_subtraction(weight, ids):
    weight[ids, :] -= -1


def by_sparse_tensor(weight, ids):
    weight.add_(torch.zeros(ITEMS, WIDTH).index_fill_(0, ids.cpu(), 0.5).to_sparse().to(ids.device), alpha=2)


def adds_to_a_shared_row():
    def add(module):
        ids, expected = torch.tensor([3, 40 + rank()], device=module.device), Recommender().item.weight.detach()
        for write in (by_index, by_subtraction, by_sparse_tensor):
            write(module.item.weight.data, ids)
            expected.index_add_(0, torch.tensor([3, 40, 3, 41]), torch.ones(4, WIDTH))
        module.item.weight.data[ids] *= 2  # no addition, so it happens once
        expected[[3, 40, 41]] *= 2
        torch.testing.assert_close(module.item(torch.arange(ITEMS, device=module.device)).cpu(), expected)

    for layout in LAYOUTS.values():
        with gathering(False):
            fit(Recommender(), {"*": layout}, 1, batch_of, callbacks=[calling(on_train_start=add)])


def test_additions_that_ranks_make_to_one_row_are_summed(ranks):
    ranks(2).run(adds_to_a_shared_row)


def reads_before_a_foreign_barrier():
    def read(module):
        if rank() == 0:
            module.item.weight.norm()
        dist.barrier()

    fit(Recommender(), ROW_WISE, 1, batch_of, {"timeout": timedelta(minutes=5)}, callbacks=[calling(on_train_end=read)])


def test_a_read_that_the_others_cannot_answer_is_an_error_that_names_the_line():
    with Ranks(2) as pool:
        outcomes = pool.outcomes(reads_before_a_foreign_barrier, seconds=60)
    line = reads_before_a_foreign_barrier.__code__.co_firstlineno + 3
    assert all(f"Rank 0 uses a sharded table at {__file__}:{line} " in text for _, text in outcomes), outcomes


def works_on_its_shard():
    def edit(module):
        strategy, weight = module.trainer.strategy, module.item.weight
        shard, before = strategy.plan.tables["item"].shard_on(rank()), weight.detach() + 0
        part = (slice(shard.rows.start, shard.rows.stop), slice(shard.cols.start, shard.cols.stop))
        with strategy.local_shards():
            assert weight.shape == weight.grad.shape == module.state_dict()["item.weight"].shape != (ITEMS, WIDTH)
            weight.data.mul_(2)
            own, state = weight.detach().clone(), {key: value + 1 for key, value in module.state_dict().items()}
        assert torch.equal(own, (before * 2)[part]) and torch.equal(weight, before * 2)
        with strategy.local_shards():
            weight.data = own * 2
        assert torch.equal(weight, before * 4)
        with strategy.local_shards():
            module.item.load_state_dict({"weight": state["item.weight"]})
        assert torch.equal(weight, before * 2 + 1)
        with strategy.local_shards():
            weight.data.copy_(own / 2)
        assert torch.equal(module.item(torch.arange(ITEMS, device=module.device)), before)

    for layout in ("row_wise", "column_wise", "cached"):
        with gathering(True):
            trainer = fit(
                Recommender(), {"*": LAYOUTS[layout]}, 3, batch_of, callbacks=[calling(on_train_batch_end=edit)]
            )
        assert_same(trainer, train_plainly(Recommender(), 3, batch_of))


def test_shards_can_be_read_written_assigned_and_loaded(ranks):
    ranks(2).run(works_on_its_shard)


def after_the_run():
    model, ids = Recommender(), torch.arange(3)
    trainer = fit(model, ROW_WISE, 2, batch_of)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with trainer.strategy.local_shards():
            assert len(model.item.weight + 0) < ITEMS
    captures = [lambda *arguments: torch.export.export(*arguments).module()]
    captures += [torch.jit.trace] if hasattr(torch.jit, "trace") else []  # torch 2.16 has none
    for capture in captures:
        with pytest.raises(Exception, match=r"unshard\(\)"):
            capture(model.item, (ids,))
    with pytest.raises(RuntimeError, match=r"unshard\(\)"):
        torch.fx.symbolic_trace(model.item)
    with pytest.raises(ValueError, match=r"To resize a table, call `strategy.unshard\(\)`"):
        model.item.weight.data = torch.zeros(ITEMS + 1, WIDTH)
    trainer.strategy.unshard()
    expected = train_plainly(Recommender(), 2, batch_of).item(ids)
    for capture in captures:
        torch.testing.assert_close(capture(model.item, (ids,))(ids), expected)

    model = Recommender()
    fit(model, ROW_WISE, 2, batch_of, callbacks=[calling(on_fit_end=lambda module: module.trainer.strategy.unshard())])
    torch.testing.assert_close(model.item(ids), expected)


def test_what_needs_the_plain_model_names_unshard_and_leaves_it_possible(ranks):
    ranks(2).run(after_the_run)


class Holder(torch.nn.Module):
    def __init__(self, held):
        super().__init__()
        self.held = held

    def forward(self, ids):
        return ids + 1


def scripts_a_module_that_holds_the_weight():
    fit(model := Recommender(), ROW_WISE, 1, batch_of)
    weight = model.item.weight
    for held in (weight, weight.detach(), [weight.detach() * 2]):
        with pytest.raises(RuntimeError, match=r"'item' is sharded.*unshard\(\)"):
            torch.jit.save(torch.jit.script(Holder(held)), io.BytesIO())
    torch.jit.save(torch.jit.script(Holder(torch.tensor(weight))), io.BytesIO())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_gets_no_tensor_whose_memory_it_would_crash_on(ranks):
    ranks(2).run(scripts_a_module_that_holds_the_weight)


def warns_of_gathers():
    model = Recommender(lambda model, batch: model.item.weight.flip(0)[0].sum())
    with pytest.warns(UserWarning, match=r"gathers all of table 'item' \(1\.4\d* KiB\)") as caught:
        fit(model, ROW_WISE, 3, batch_of)
    assert [warning.filename for warning in caught if "gathers" in str(warning.message)] == [__file__]


def test_a_gather_is_reported_once_with_its_bytes_and_line(ranks):
    ranks(2).run(warns_of_gathers)


def refuses():
    def reinterpret(module):
        module.item.weight.data.view(torch.int32).zero_()

    def in_backward(module):
        module.mix.weight.register_hook(lambda gradient: gradient * module.item.weight.norm())

    cases = [
        (lambda module: module.item.weight.zero_(), RuntimeError, "a leaf Variable that requires grad"),
        (lambda module: module.item.weight[[ITEMS]], IndexError, f"'item' was asked for id {ITEMS}"),
        (lambda module: module.item.weight.detach().cpu().numpy().fill(0), ValueError, "read-only"),
        (lambda module: module.item.weight.norm().backward(), RuntimeError, "strategy did not start"),
        (reinterpret, RuntimeError, "through a view with another dtype"),
        (in_backward, RuntimeError, "during the backward pass"),
    ]
    for hook, kind, message in cases:
        with gathering(True), pytest.raises(kind, match=message):
            fit(Recommender(), ROW_WISE, 1, batch_of, callbacks=[calling(on_train_start=hook)])


def test_what_cannot_be_done_right_is_an_error(ranks):
    ranks(2).run(refuses)
