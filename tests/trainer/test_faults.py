"""One rank's failure is raised on all, with its rank and its message."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_shard import RankError
from tests.models import Zoo, assert_same, fit, loader, make_trainer, train_plainly, zoo_batch
from tests.ranks import Ranks, rank
from tests.trainer.helpers import MIXED, failing_as_rank_0_steps, rescuer


class Evaluated(Zoo):
    def __init__(self):
        super().__init__()
        self.register_buffer("constant", torch.ones(1))  # which DDP broadcasts before each step

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), sync_dist=True, batch_size=1)

    def predict_step(self, batch, batch_idx):
        return self(batch)


def fail_on_rank_1(*args):
    if rank() == 1:
        raise ValueError("no luck")


def raises_everywhere(kind=ValueError, message="no luck"):
    if rank() == 1:
        return pytest.raises(kind, match=message)
    return pytest.raises(RankError, match=f"^Rank 1 failed with {kind.__name__}.*{message}")


def meets_a_bad_id(table, bad):
    def make_batch(other, step):
        batch = zoo_batch(other, step)
        if (other, step) == (1, 2):
            batch[table][0] = bad
        return batch

    model, trainer = Zoo(), make_trainer(MIXED)
    with raises_everywhere(IndexError, f"Table '.*{table}' was asked for id {bad},"):
        trainer.fit(model, loader(4, make_batch))
    reference = train_plainly(Zoo(), 2)
    assert_same(trainer, reference)
    assert_same(fit(model, MIXED), train_plainly(reference))


@pytest.mark.parametrize(("table", "bad"), [("user", 37), ("history", -1)])
def test_a_bad_id_raises_on_every_rank_changes_no_row_and_leaves_the_ranks_usable(ranks, table, bad):
    ranks(3).run(meets_a_bad_id, table, bad)


class Breaking:
    def __iter__(self):
        yield from loader(2)
        fail_on_rank_1()
        yield from loader(2)


class SizedBreaking(Breaking):
    def __len__(self):
        return 4


def loader_fails(stage, kind):
    ends = []
    callback = LambdaCallback(
        **{f"on_{name}_epoch_end": lambda *_: ends.append(1) for name in ("train", "validation", "predict")}
    )
    with raises_everywhere():
        getattr(make_trainer(MIXED, callbacks=[callback]), stage)(Evaluated(), kind())
    assert not ends


@pytest.mark.parametrize(
    ("stage", "kind"), [("fit", Breaking), ("fit", SizedBreaking), ("validate", SizedBreaking), ("predict", Breaking)]
)
def test_a_loaders_error_never_looks_like_the_end_of_an_epoch(ranks, stage, kind):
    ranks(2).run(loader_fails, stage, kind)


def hook_fails(hook):
    model, trainer = Evaluated(), make_trainer(MIXED)
    if rank() == 1:
        setattr(model, hook, fail_on_rank_1)
    with raises_everywhere():
        trainer.fit(model, loader(2), loader(1))


@pytest.mark.parametrize(
    "hook",
    [
        *("configure_optimizers", "on_fit_start", "on_train_batch_start", "loss", "on_after_backward"),
        *("on_train_batch_end", "on_validation_batch_end", "on_validation_end", "on_train_end"),
    ],
)
def test_an_error_in_one_ranks_hook_raises_on_every_rank(ranks, hook):
    ranks(2).run(hook_fails, hook)


def waits_in_on_exception():
    barrier = LambdaCallback(on_exception=lambda trainer, *_: trainer.strategy.barrier())
    with raises_everywhere():
        fit(Zoo(), MIXED, callbacks=[barrier, LambdaCallback(on_train_batch_end=fail_on_rank_1)])


def test_a_callback_that_waits_for_the_others_in_on_exception_does_not_hide_the_cause(ranks):
    ranks(2).run(waits_in_on_exception)


def at_step(step, action):
    return lambda trainer, *_: action() if trainer.global_step == step else None


def saves_on_exception(folder, terminate):
    def send_sigterm():
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    saver = rescuer(folder)
    fault = LambdaCallback(on_train_batch_start=at_step(1, send_sigterm) if terminate else at_step(2, fail_on_rank_1))
    with raises_everywhere(SIGTERMException, ".*") if terminate else raises_everywhere():
        fit(Zoo(), MIXED, callbacks=[saver, fault])
    trainer = make_trainer(MIXED)
    trainer.predict(Predicts(), loader(1), ckpt_path=folder / "rescued.ckpt")
    assert_same(trainer, train_plainly(Zoo(), 2))


class Predicts(Zoo):
    def predict_step(self, batch, batch_idx):
        return self(batch)


@pytest.mark.parametrize("terminate", [False, True], ids=["exception", "SIGTERM"])
def test_all_ranks_stop_and_save_the_last_whole_step_after_one_fails(ranks, tmp_path, terminate):
    ranks(2).run(saves_on_exception, tmp_path, terminate)


def fails_between_backward_and_step(folder):
    saver = rescuer(folder)
    with pytest.raises(RuntimeError, match=r"different steps \(\[3, 2\]\)") as caught, failing_as_rank_0_steps(2):
        fit(Zoo(), MIXED, callbacks=[saver])
    assert "no luck" in str(caught.value.__context__)


def test_no_checkpoint_mixes_shards_from_before_and_after_a_step(tmp_path):
    with Ranks(2) as pool:
        pool.run(fails_between_backward_and_step, tmp_path)
    assert not list(tmp_path.iterdir())


class StopsAlone(Zoo):
    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.should_stop = rank() == 0


def falls_out_of_step():
    with pytest.raises(RankError, match=r"\[0\] are waiting for the end of training; ranks \[1\] .* training step"):
        fit(StopsAlone(), MIXED)
    assert_same(fit(Zoo(), MIXED), train_plainly(Zoo()))


def test_what_only_one_rank_does_ends_in_an_error_that_says_where_each_waits(ranks):
    ranks(2).run(falls_out_of_step)


class Gathers(Zoo):
    def training_step(self, batch, batch_idx):
        rows = self.user(batch["user"][:2]) if rank() == 0 else torch.zeros(2, 10)
        self.gathered = self.all_gather(rows)
        return self.loss(batch)


def gathers_a_pending_result():
    model = Gathers()
    fit(model, MIXED, steps=1)
    assert torch.equal(model.gathered[0], Zoo().user(zoo_batch(0, 0)["user"][:2]))


def test_a_lookup_that_only_one_rank_makes_may_go_straight_into_a_collective(ranks):
    ranks(2).run(gathers_a_pending_result)


# The rest break the connections, so each has ranks of its own. They mostly wait, and so run side by side.


class FailsInBackward(Zoo):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if batch_idx == 2:
            loss.register_hook(fail_on_rank_1)
        return loss


def fails_in_backward():
    with raises_everywhere():
        fit(FailsInBackward(), MIXED)


def fails_beside_a_foreign_collective(folder):
    def fail_or_reduce(*_):
        fail_on_rank_1()
        dist.all_reduce(torch.ones(1))

    callbacks = [rescuer(folder), LambdaCallback(on_train_batch_end=fail_or_reduce)]
    with pytest.raises(RankError, match=r"closed the connections.*Rank 1 failed with ValueError: no luck"):
        fit(Zoo(), MIXED, callbacks=callbacks)


def loses_a_rank():
    def die():
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    # No comparison of the dense parameters follows step 5, so the survivor's next wait is for a lookup.
    fit(Zoo(), MIXED, steps=6, callbacks=[LambdaCallback(on_train_batch_end=at_step(5, die))])


def looks_up_after_the_others_have_left():
    model = Zoo()
    fit(model, MIXED, strategy={"timeout": timedelta(seconds=8)})
    if rank() == 0:
        torch.testing.assert_close(model.user(torch.tensor([36])), train_plainly(Zoo()).user(torch.tensor([36])))


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    def run(function, *args):
        with Ranks(2) as pool:
            return pool.outcomes(function, *args, seconds=60)  # less than any timeout that the ranks have

    cases = [
        (fails_in_backward,),
        (fails_beside_a_foreign_collective, tmp_path_factory.mktemp("unsaved")),
        (loses_a_rank,),
        (looks_up_after_the_others_have_left,),
    ]
    with ThreadPoolExecutor(len(cases)) as threads:
        runs = {case[0]: threads.submit(run, *case) for case in cases}
    return {function: future.result() for function, future in runs.items()}


def test_an_error_inside_backward_reaches_ranks_that_wait_in_ddp(broken):
    assert broken[fails_in_backward] == [(True, None)] * 2


def test_an_error_reaches_ranks_that_wait_in_a_collective_of_their_own(broken):
    assert broken[fails_beside_a_foreign_collective] == [(True, None)] * 2


def test_a_killed_rank_ends_in_an_error_that_says_what_was_awaited(broken):
    (_, survivor), victim = broken[loses_a_rank]
    assert victim == (False, "died")
    assert "RankError: Rank 0 lost contact with another rank while waiting for the answer to a lookup" in survivor


def test_a_lone_lookup_after_the_fit_is_answered(broken):
    assert broken[looks_up_after_the_others_have_left] == [(True, None)] * 2
