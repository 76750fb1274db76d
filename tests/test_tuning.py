"""What is done to gloo's threads lasts only as long as a stage, and waiting gives way to other processes."""

import os
import sys
import time
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_shard import tuning
from lightning_shard.tuning import Poller, socket_threads
from tests.models import Zoo, fit
from tests.ranks import rank

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems are left alone")


def policies():
    return sorted(os.sched_getscheduler(thread) for thread in socket_threads())


def policies_during_and_after(fails):
    seen = []

    def note(*_):
        seen.append(policies())
        if fails:
            raise ValueError("no luck")

    try:
        fit(Zoo(), steps=1, callbacks=[LambdaCallback(on_train_batch_end=note)])
    except ValueError:
        assert fails
    return *seen, policies(), os.sched_getscheduler(0)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="gloo does not name its threads, so they are left alone")
@pytest.mark.parametrize("fails", [False, True])
def test_socket_threads_preempt_nobody_during_a_stage_and_are_restored_after_it(ranks, fails):
    for during, after, own in ranks(2).run(policies_during_and_after, fails):
        assert len(during) >= 2  # the default group's, and that of the headers
        assert (set(during), set(after), own) == ({os.SCHED_BATCH}, {os.SCHED_OTHER}, os.SCHED_OTHER)


def tuning_in_a_fit(tune_process):
    seen = []
    with (
        mock.patch.object(tuning, "keep_freed_memory") as heap,
        mock.patch.object(tuning.time, "process_time", side_effect=time.process_time) as polls,
    ):
        callback = LambdaCallback(on_train_batch_end=lambda *_: (seen.extend(policies()), time.sleep(0.02 * rank())))
        fit(Zoo(), strategy={"tune_process": tune_process}, callbacks=[callback])
    return os.SCHED_BATCH in seen or (tune_process and not seen), polls.called, heap.called


@pytest.mark.parametrize("tune_process", [False, True])
def test_one_option_turns_off_the_thread_policy_the_polling_and_the_heap_setting(ranks, tune_process):
    assert ranks(2).run(tuning_in_a_fit, tune_process)[0] == (tune_process,) * 3


class Work:
    """Never completes while it is polled."""

    def __init__(self, absence=0.0):
        self.absence, self.polls, self.waits = absence, 0, 0

    def is_completed(self):
        self.polls += 1
        time.sleep(self.absence)
        return False

    def wait(self):
        self.waits += 1


def test_polling_ends_in_a_real_wait_and_pauses_when_the_core_was_lost(monkeypatch):
    monkeypatch.setattr("lightning_shard.tuning._PAUSE", 3600)
    poller, crowded, following = Poller(), Work(absence=0.02), Work()
    poller.wait(crowded)
    poller.wait(following)
    assert crowded.polls and not following.polls
    assert crowded.waits == following.waits == 1
