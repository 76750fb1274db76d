"""`async_checkpoints=True`. A gate holds the background thread, so that the order of events is certain."""

import os
import signal
import threading
import warnings
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import Callback, LambdaCallback, ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_shard import ShardedEmbeddingStrategy
from lightning_shard.checkpoint import local, writer
from lightning_shard.checkpoint.items import TensorPart
from lightning_shard.checkpoint.payload import Payload
from lightning_shard.checkpoint.reader import Reader
from lightning_shard.checkpoint.snapshot import NoRoom, Snapshots
from lightning_shard.plan.estimate import EstimatedPlan
from tests.checkpoint.saves import assert_at, load
from tests.legs import error_of
from tests.models import Zoo, assert_same, everywhere, fit, loader, make_trainer, train_plainly
from tests.ranks import Ranks, rank

ASYNC = {"async_checkpoints": True}
TABLES = {
    "user": {"sharding": "column_wise"},
    "item": {"sharding": "row_wise", "storage": "host"},
    "bias": {"sharding": "data_parallel"},
}


@contextmanager
def before_each_write(action):
    """`action` gets the checkpoint's path."""
    real = writer._write_items
    with mock.patch.object(writer, "_write_items", lambda place, *args: (action(str(place)), real(place, *args))[1]):
        yield


def held_by(gate):
    def wait(_):
        assert threading.current_thread() is not threading.main_thread() and gate.wait(60)

    return before_each_write(wait)


def before_batch(index, action):
    return LambdaCallback(on_train_batch_start=lambda trainer, _, batch, at: at == index and action(trainer))


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


class Counting(Callback):
    def __init__(self):
        self.seen = torch.zeros(())

    def on_train_batch_start(self, *_):
        self.seen += 1

    def state_dict(self):
        return {"seen": self.seen}


def trains_on_while_saving(folder, save_last):
    def release_first(trainer):
        assert visible(folder) == []
        held = trainer.strategy.runtime.saver._snapshots.held_bytes
        assert 0.8 < held / trainer.strategy.plan.snapshot_bytes(rank()) < 1.01  # once, for both saves
        trainer.strategy.barrier()
        gate.set()
        trainer.strategy.wait_for_checkpoints()
        assert trainer.strategy.runtime.saver._snapshots.held_bytes == 0
        gate.clear()

    def release_second(trainer):
        assert visible(folder) == ["last.ckpt", "step=3.ckpt"]  # which top-k has asked to remove
        for name in visible(folder):
            assert_at(folder / name, train_plainly(Zoo(), 3), 3)
            assert load(folder / name)["callbacks"]["Counting"]["seen"] == 3
        trainer.strategy.barrier()
        gate.set()

    def at_the_end(*_):
        assert visible(folder) == ["last.ckpt", "step=9.ckpt"]

    gate, saving = threading.Event(), ModelCheckpoint(folder, "{step}", save_last=save_last, every_n_train_steps=3)
    checks = [before_batch(5, release_first), before_batch(8, release_second), LambdaCallback(on_train_end=at_the_end)]
    with held_by(gate):
        trainer = fit(Zoo(), TABLES, 9, strategy=ASYNC, callbacks=[saving, Counting(), *checks])
    assert_same(trainer, reference := train_plainly(Zoo(), 9))
    assert_at(folder / "last.ckpt", reference, 9)
    assert Reader(folder / "last.ckpt").manifest["format"] == 1
    assert not [thread for thread in threading.enumerate() if "checkpoints" in thread.name]
    trainer.save_checkpoint(folder / "after.ckpt")
    assert_at(folder / "after.ckpt", reference, 9)


@pytest.mark.parametrize(("size", "save_last"), [(2, True), (2, "link"), pytest.param(1, True, marks=pytest.mark.slow)])
def test_a_checkpoint_holds_its_own_step_and_the_old_one_stays_until_it_is_committed(ranks, tmp_path, size, save_last):
    ranks(size).run(trains_on_while_saving, tmp_path, save_last)


def saves_under_one_name(folder):
    def release(trainer):
        assert saving.file_exists(folder / "same.ckpt", trainer) and visible(folder) == []
        trainer.strategy.barrier()
        gate.set()

    gate = threading.Event()
    saving = ModelCheckpoint(folder, "same", monitor="step", save_top_k=-1, every_n_train_steps=2)
    with held_by(gate):
        fit(Zoo(), TABLES, 4, strategy=ASYNC, callbacks=[saving, before_batch(3, release)])


def test_a_save_that_is_under_way_has_taken_its_name(ranks, tmp_path):
    ranks(2).run(saves_under_one_name, tmp_path)
    assert [load(tmp_path / name)["global_step"] for name in visible(tmp_path)] == [4, 2]


def fails_in_the_background(folder, victim, steps):
    def fill_the_disk(path):
        if rank() == victim and "step=6" in path:
            assert steps == 6 or gate.wait(60)
            raise OSError("No space left")

    def let_it_fail(trainer, *_):
        if trainer.global_step == 7:
            gate.set()
            trainer.strategy.runtime.saver._worker.wait()

    gate, saving = threading.Event(), ModelCheckpoint(folder, "{step}", every_n_train_steps=3)
    trainer = make_trainer(TABLES, ASYNC, callbacks=[saving, LambdaCallback(on_train_batch_end=let_it_fail)])
    with before_each_write(fill_the_disk):
        error = error_of(trainer.fit, Zoo(), loader(steps))
    assert f"Cannot write {folder}/step=6.ckpt: No space left" in error
    return trainer.global_step


@pytest.mark.parametrize(("victim", "steps", "stops_at"), [(1, 12, 7), (0, 6, 6)])
def test_a_background_error_is_raised_on_all_ranks_and_nothing_is_removed(ranks, tmp_path, victim, steps, stops_at):
    assert ranks(2).run(fails_in_the_background, tmp_path, victim, steps) == [stops_at] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["step=3.ckpt"]
    assert_at(tmp_path / "step=3.ckpt", train_plainly(Zoo(), 3, sizes=[2] * 3), 3)


def fails_while_saving(folder, is_killed):
    def fail(_):
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL) if is_killed else 1 / 0

    gate, saving = threading.Event(), ModelCheckpoint(folder, "{step}", every_n_train_steps=3)
    callbacks = [saving, before_batch(4, fail), LambdaCallback(on_exception=lambda *_: gate.set())]
    with held_by(gate), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        error = error_of(fit, Zoo(), TABLES, 6, strategy=ASYNC, callbacks=callbacks)
    return error, any("A background save failed" in str(warning.message) for warning in said)


def test_a_save_that_is_under_way_when_training_fails_is_still_committed(ranks, tmp_path):
    for error, has_failed in ranks(2).run(fails_while_saving, tmp_path, False):
        assert "ZeroDivisionError" in error and not has_failed
    assert_at(tmp_path / "step=3.ckpt", train_plainly(Zoo(), 3, sizes=[2] * 3), 3)


def test_a_rank_that_is_killed_during_a_background_save_leaves_nobody_waiting(tmp_path):
    with Ranks(2) as doomed:
        (_, (error, has_failed)), victim = doomed.outcomes(fails_while_saving, tmp_path, True, seconds=45)
    assert (victim, has_failed, visible(tmp_path)) == ((False, "died"), True, [])
    assert "lost contact" in error


def has_no_room(folder):
    def check(_):
        assert_at(folder / "step=2.ckpt", train_plainly(Zoo(), 2), 2)

    threads, saving = [], ModelCheckpoint(folder, "{step}", every_n_train_steps=2)
    with (
        mock.patch.object(EstimatedPlan, "spare_host_memory", lambda _, rank: 1024 if rank else 1 << 30),
        before_each_write(lambda _: threads.append(threading.current_thread())),
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        fit(Zoo(), everywhere("row_wise"), 3, strategy=ASYNC, callbacks=[saving, before_batch(2, check)])
    assert threads == [threading.main_thread()]
    return [str(warning.message) for warning in said if "foreground" in str(warning.message)]


def test_if_one_rank_lacks_the_memory_all_save_in_the_foreground_and_say_so(ranks, tmp_path):
    (message,), others = ranks(2).run(has_no_room, tmp_path)
    assert "on rank 1, which has 1.0 KiB to spare" in message and not others


def plans(**options):
    strategy = fit(Zoo(), everywhere("row_wise"), 1, strategy={"memory_per_rank": "64MiB"} | options).strategy
    return strategy.plan, strategy.runtime.sharded.fingerprint, strategy.runtime.saver.memory_notes(strategy.plan)


def test_the_plan_counts_the_memory_and_is_not_changed_by_the_options(ranks):
    (_, plain, silence), _ = ranks(2).run(plans)
    (plan, fingerprint, (note,)), _ = ranks(2).run(plans, incremental_checkpoints=True, storage_options={}, **ASYNC)
    assert (fingerprint, silence) == (plain, []) and "more host memory" in note and "foreground" not in note
    if plan.cluster.device == "cpu":
        assert plan.spare_host_memory(0) == (64 << 20) - plan.memory(0).total
    assert plan.row_hash_bytes(0) + plan.row_hash_bytes(1) == (37 + 53 + 2 + 41 + 211) * 2 * 2 * 8


def test_snapshots_share_only_equal_bits_and_stay_within_their_room():
    def parts(**tensors):
        return Payload({key: TensorPart(x.shape, x.dtype, [((0,), x)]) for key, x in tensors.items()}, {}, {})

    snapshots, same, zeros = Snapshots(), torch.full((4,), torch.nan), torch.zeros(4)
    first = snapshots.take(parts(same=same, zeros=zeros), 32)
    zeros.neg_()
    with pytest.raises(NoRoom):
        snapshots.take(parts(same=same, zeros=zeros), 47)
    second = snapshots.take(parts(same=same, zeros=zeros), 48)
    assert [x.tensors["zeros"].pieces[0][1].signbit().all() for x in (first, second)] == [False, True]
    del first
    assert snapshots.held_bytes == 32


def is_requeued(folder):
    def scontrol(_):
        seen.append(load(folder / "hpc_ckpt_1.ckpt")["global_step"])
        return 0

    seen, ask = [], before_batch(1, lambda trainer: trainer.strategy._stage.signals._on_requeue(signal.SIGUSR1, None))
    trainer = make_trainer(TABLES, ASYNC, callbacks=[ask], default_root_dir=folder)
    with (
        mock.patch.dict(os.environ, SLURM_JOB_ID="77"),
        mock.patch.object(
            type(trainer.strategy.cluster_environment), "requeue_signal", SLURMEnvironment().requeue_signal, create=True
        ),
        mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", scontrol),
        before_each_write(lambda _: seen.append(threading.current_thread() is threading.main_thread())),
    ):
        trainer.fit(Zoo(), loader(3))
    return seen


def test_slurms_checkpoint_is_committed_before_the_job_is_requeued(ranks, tmp_path):
    assert ranks(1).run(is_requeued, tmp_path) == [[True, 2]]


def test_the_options_come_from_a_config_file_and_are_checked():
    parser, given = LightningArgumentParser(), {"storage_options": {"client_kwargs": {"region_name": "x"}}}
    parser.add_class_arguments(ShardedEmbeddingStrategy, "strategy")
    config = parser.parse_object({"strategy": given | ASYNC | {"incremental_checkpoints": True}})
    options = parser.instantiate_classes(config).strategy.runtime.options
    assert options.async_checkpoints and options.incremental_checkpoints
    assert options.storage_options == given["storage_options"] and "region_name" not in repr(options)
    for name in ("async_checkpoints", "incremental_checkpoints", "storage_options"):
        with pytest.raises(TypeError, match=f"{name} must be"):
            ShardedEmbeddingStrategy(**{name: "false"})


def links(folder, strategy, has_links):
    def remove(path):
        real(path)
        seen.append(load(folder / "last.ckpt")["global_step"])

    real, seen = local.remove, []
    saving = ModelCheckpoint(folder, "{step}", save_last="link", every_n_train_steps=1)
    symlink = os.symlink if has_links else mock.Mock(side_effect=PermissionError)
    with mock.patch.object(local, "remove", remove), mock.patch.object(os, "symlink", symlink):
        fit(Zoo(), TABLES, 3, strategy=strategy, callbacks=[saving])
    assert seen == ([2, 3] if has_links else [1, 2])
    assert sorted(os.listdir(folder)) == ["last.ckpt", "step=3.ckpt"] and len(os.listdir(folder / "last.ckpt")) == 2
    assert_at(folder / "last.ckpt", train_plainly(Zoo(), 3), 3)


@pytest.mark.parametrize(("strategy", "has_links"), [({}, True), (ASYNC, True), (ASYNC, False)])
def test_a_linked_last_checkpoint_stays_whole_while_top_k_removes_its_target(ranks, tmp_path, strategy, has_links):
    ranks(1).run(links, tmp_path, strategy, has_links)


class Listening(DummyLogger):
    def __init__(self):
        super().__init__()
        self.heard = []

    def after_save_checkpoint(self, checkpoint_callback):
        assert threading.current_thread() is threading.main_thread()
        self.heard.append(Reader(checkpoint_callback.best_model_path).manifest["global_step"])


def tells_its_logger(folder, fails):
    def write(path):
        assert gate.wait(60)
        if fails and path.endswith("step=4.ckpt"):
            raise OSError("no space")

    def release(_):
        assert logger.heard == []
        gate.set()

    gate, logger = threading.Event(), Listening()
    callbacks = [ModelCheckpoint(folder, "{step}", every_n_train_steps=2), before_batch(3, release)]
    trainer = make_trainer(TABLES, ASYNC, callbacks=callbacks, logger=logger)
    with before_each_write(write), pytest.raises(Exception, match="no space") if fails else nullcontext():
        trainer.fit(Zoo(), loader(6))
    return logger.heard


@pytest.mark.parametrize(("fails", "steps"), [(False, [2, 4, 6]), (True, [2])])
def test_a_logger_hears_of_each_save_once_it_is_committed(ranks, tmp_path, fails, steps):
    assert ranks(2).run(tells_its_logger, tmp_path, fails) == [steps, []]
