"""Answering other ranks' lookups and requests while no Trainer runs.

Note [Answering between runs]
Once the Trainer has returned, a rank runs code of the user's and reaches no header. So a thread answers in its place,
on a gloo group of its own. The thread sleeps on a key of the rendezvous store, and a rank that needs the others sets
that key. All threads then exchange their ranks' `Status`. If access is granted, a *session* follows: the ranks that
asked use the model's channel as they would during a run, and the threads of the others serve them.

A read is granted at once. A write is granted only when every rank is at it, since a slower one may still be reading.
Another rank may read a shard at any time, so a rank keeps a model's shards until all have dropped that model, and
stays at the end of its program until all have reached theirs.
"""

from __future__ import annotations

import gc
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing.util import Finalize
from typing import ClassVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist

from lightning_shard import compat
from lightning_shard.comm.channel import OTHER_THREAD, Channel, JointWrite
from lightning_shard.comm.connections import Connections
from lightning_shard.comm.link import RankError
from lightning_shard.comm.mesh import Mesh
from lightning_shard.comm.stall_detector import StallDetector
from lightning_shard.comm.standby_status import WAY_OUT, AccessRequest, ProgramState, Status, reason_to_end, refusal_of

_POLL = 0.2  # seconds between the calls of a rank that waits for the others
_DROP_PATIENCE = 0.5  # seconds for which the garbage collector waits for the other ranks to drop a model too
_LINGER = 2.0  # seconds that a failed rank stays after the last read that it has answered
_LONGEST_LINGER = 30.0  # seconds that it stays in all
_GRACE = 5.0  # seconds for which a failed rank tries to say so
_LONGEST_WAIT = timedelta(days=20)  # about the longest that a store takes
_END_OF_SESSION = "the end of a read of a sharded table"


class StandbyChannel(Channel):
    """One model's channel between runs."""

    is_standby = True

    def __init__(self, like: Channel) -> None:
        """A collective."""
        self.number = 0  # which names the model on every rank. It is 0 until the ranks have agreed on it
        self._responder = Responder.get(like.mesh)
        mesh = replace(self._responder.mesh, device=like.mesh.device, timeout=like.mesh.timeout)
        super().__init__(mesh, polls=False, connections=self._responder.connections)
        self.link.advice = WAY_OUT
        self.is_open = False  # whether the model uses it now
        counts = like.all_gather_int("the tables to be taken over", self._responder.count)
        self.number = max(counts) + 1
        self._responder.add(self)

    def excluding_other_threads(self) -> AbstractContextManager[object]:
        """Around the model's change to another channel."""
        return self._responder.asking

    def retire(self) -> None:
        """Every rank calls it. No rank will ask through this channel again."""
        self._responder.forget(self.number)

    def is_for(self, channel: Channel) -> bool:
        """Whether it suits a model that has run on `channel`."""
        return self._responder is Responder.get(channel.mesh) and self.mesh.device == channel.mesh.device

    def session(self, write: JointWrite | None = None) -> AbstractContextManager[None]:
        self.refuse_forked_process()
        return self._responder.session(self, write)

    @contextmanager
    def pausing_answers(self) -> Iterator[None]:
        with self._responder.lock:
            yield
            self.finish_kernels()

    def finish_kernels(self) -> None:
        """Before another thread, which has another stream, may use the shards."""
        if self.mesh.device.type == "cuda":
            torch.cuda.current_stream(self.mesh.device).synchronize()

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        """A collective of the user's blocks the default stream until the rank that is reading has joined it."""
        if self.mesh.device.type != "cuda":
            yield
            return
        torch.cuda.set_device(self.mesh.device)
        with torch.cuda.stream(torch.cuda.Stream(self.mesh.device)):
            yield
            self.finish_kernels()

    def __del__(self) -> None:
        """This rank has dropped the model. The channel refers to its shards, so keeping it keeps them."""
        if self.number:
            self._responder.keep(self)


class Responder:
    """The thread that answers for all models of this process. See Note [Answering between runs]."""

    _current: ClassVar[Responder | None] = None

    def __init__(self, of_runs: Mesh) -> None:
        self._runs = Connections.get(of_runs)
        self.mesh = of_runs.on_new_group()
        self.connections = Connections(self.mesh, may_use_sockets=False)
        self._channel = Channel(self.mesh, polls=False, connections=self.connections)
        self._channels: WeakValueDictionary[int, StandbyChannel] = WeakValueDictionary()
        self.count = 0  # of the models that have had a channel
        self.lock = threading.RLock()  # held while this rank's shards are served
        self._in_use: dict[int, threading.Event] = {}  # by number. It is set once all ranks have dropped the model
        self._waited_at = 0.0  # when the garbage collector last waited for such an event in vain
        self._served_at = 0.0  # when this rank last answered a read
        self._kept: dict[int, StandbyChannel] = {}  # of the models that this rank has dropped
        self._state = ProgramState.RUNNING
        self._process = os.getpid()
        self._request: AccessRequest | None = None
        self.asking = threading.RLock()  # the user's threads ask one at a time
        self._next_call = 0  # the number in the key that wakes the threads next
        self._stalls = StallDetector()
        self._ended: str | None = None  # why the thread has ended, once it has
        self._has_ended = threading.Event()  # a `join` that Ctrl-C cuts short takes the thread for ended
        waiter = self.connections.store.clone()  # a connection serves one call at a time, and its waits are long
        self._thread = threading.Thread(target=self._run, args=[waiter], name="table_responder", daemon=True)
        self._thread.start()
        Finalize(None, self.leave, exitpriority=100)  # unlike `atexit`, it also runs in a forked rank

    @classmethod
    def get(cls, of_runs: Mesh) -> Responder:
        """A collective the first time."""
        if cls._current is None or cls._current._runs is not Connections.get(of_runs):
            cls._current = cls(of_runs)
        return cls._current

    # On the user's threads

    @contextmanager
    def session(self, channel: StandbyChannel, write: JointWrite | None) -> Iterator[None]:
        with self.asking:
            if self._request is not None:  # this thread is already in a session
                yield
                return
            if not channel.is_open:
                raise RuntimeError(OTHER_THREAD)
            request = self._request = AccessRequest(channel.number, write)
            try:
                self._wait_for_answer(request)
                with _postponing_interrupt():  # which would cut an exchange short, and so close the connections
                    try:
                        request.has_begun = True
                        yield
                        channel.exchange_headers(_END_OF_SESSION)
                        channel.finish_kernels()
                    except BaseException as error:
                        channel.report_failure(error)
                        raise
            finally:
                self._request = None
                request.done.set()

    def _wait_for_answer(self, request: AccessRequest) -> None:
        while self._ended is None:
            self._call()
            if request.answered.wait(_POLL):
                break
        if not request.answered.is_set():
            raise RankError(f"The other ranks no longer answer for their shards. {self._ended} {WAY_OUT}")
        if request.refusal is not None:
            raise RankError(request.refusal)

    def add(self, channel: StandbyChannel) -> None:
        self.count = channel.number
        self._channels[channel.number] = channel
        self._in_use[channel.number] = threading.Event()

    def forget(self, number: int) -> None:
        self._kept.pop(number, None)
        is_dropped = self._in_use.pop(number, None)
        if is_dropped is not None:
            is_dropped.set()

    def keep(self, channel: StandbyChannel) -> None:
        """Called by the garbage collector. If the other ranks drop the model now too, this very pass frees it."""
        is_dropped = self._in_use.get(channel.number)
        if is_dropped is None or self._ended is not None or os.getpid() != self._process:
            return
        self._kept[channel.number] = channel
        self._call()
        has_waited = time.monotonic() - self._waited_at < _DROP_PATIENCE  # for another model in the same pass
        may_wait = not has_waited and threading.current_thread() is not self._thread
        if may_wait and not is_dropped.wait(_DROP_PATIENCE):
            self._waited_at = time.monotonic()
        if is_dropped.is_set():
            self._kept.pop(channel.number, None)

    def leave(self) -> None:
        """At the end of the program. A rank that has shards waits for the others, but not for long if it has failed."""
        error = sys.exception() or getattr(sys, "last_value", None)
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        has_failed = error is not None and not is_clean_exit
        start = time.monotonic()
        try:
            self._state = ProgramState.FINISHED if self._in_use else ProgramState.FAILED
            if self._runs.sockets is not None:  # a rank that waits in the strategy's barrier would wait for ever
                self._runs.sockets.shut_down()
            while self._state == ProgramState.FINISHED and not self._has_ended.is_set():
                self._call()
                self._has_ended.wait(_POLL)
                # After a failure, another rank may be saving the model in an `except` block.
                deadline = min(max(start, self._served_at) + _LINGER, start + _LONGEST_LINGER)
                if (has_failed or self._runs.closed) and time.monotonic() > deadline:
                    break
        finally:  # Python aborts if it exits while a thread is inside torch
            self._state = ProgramState.FAILED
            self._call()
            self._thread.join(_GRACE)
            if self._thread.is_alive():
                self.connections.close()
                self._thread.join(_GRACE)

    def _call(self) -> None:
        """Wake every rank's thread. Calls that are made together count as one."""
        if self._ended is None:
            with suppress(RuntimeError):  # the store has gone, which ends the thread's wait too
                self.connections.store.set(self._key(self._next_call), "")

    def _key(self, call: int) -> str:
        return f"{self.connections.name}/call/{call}"

    # On its own thread

    def _run(self, waiter: dist.Store) -> None:
        try:
            while self._ended is None:
                key = self._key(self._next_call)
                _wait_for_key(waiter, key)
                self._next_call += 1  # before the request is read, so that a later one makes a new call
                self._answer_call()
                if self.mesh.rank == 0:
                    waiter.delete_key(key)
        except RankError as error:
            self._ended = str(error)
        except RuntimeError:
            self._ended = "Rank 0 or its launcher has ended."
        finally:
            self._ended = self._ended or f"The thread of rank {self.mesh.rank} has failed."
            self._has_ended.set()

    def _answer_call(self) -> None:
        """Exchange statuses with the other ranks' threads, and grant, serve or refuse what is asked."""
        request = self._request
        if request is not None and request.answered.is_set():
            request = None
        own = self._status(request)
        statuses = self._channel.all_gather_headers("an answer", own)
        self._ended = reason_to_end(statuses)
        if self._ended is not None:
            return
        dropped_by_all = set.intersection(*(set(status.dropped) for status in statuses))
        self._release(dropped_by_all)

        # Reads go first, one model at a time.
        model_to_read = min((status.model for status in statuses if status.model and not status.write), default=0)
        if own.write:
            is_granted = all(status.access == own.access for status in statuses)
        else:
            is_granted = own.model == model_to_read

        if request is not None and is_granted:
            self._grant(request)
        elif model_to_read:
            self._served_at = math.inf
            self._serve(model_to_read)
            self._served_at = time.monotonic()
            if request is not None:
                request.waiting_since = time.monotonic()
                self._call()
        elif request is not None:
            request.refusal = refusal_of(request, own, statuses)
            if request.refusal is not None:
                request.answered.set()

    def _status(self, request: AccessRequest | None) -> Status:
        model = write = 0
        if request is not None:
            model = request.model
            if request.write is not None:
                write = request.write.digest or 1
        collectives = self._runs.collectives + compat.collectives_started(self._runs.control)
        dropped = [number for number in list(self._in_use) if number not in self._channels]
        return Status(self._state, self._stalls.look(), collectives, model, write, dropped)

    def _release(self, numbers: set[int]) -> None:
        for number in numbers:
            self.forget(number)
        if numbers:
            gc.collect()  # a model is a cycle. This does nothing if a collection is already waiting in `keep`

    def _grant(self, request: AccessRequest) -> None:
        """The user's thread takes this rank's part in the session."""
        request.answered.set()
        request.done.wait()
        if not request.has_begun:  # an interrupt has ended its wait
            self._serve(request.model)

    def _serve(self, model: int) -> None:
        channel = self._open_channel(model)
        try:
            with self.lock, channel.on_own_stream():
                channel.exchange_headers(_END_OF_SESSION)  # a rank that waits for headers answers those who ask
        except Exception as error:  # the ranks that asked raise it
            channel.report_failure(error)

    def _open_channel(self, model: int) -> StandbyChannel:
        """The rank that asks may be the first to have left the Trainer."""
        deadline = time.monotonic() + self.mesh.timeout.total_seconds()
        while time.monotonic() < deadline and self._state != ProgramState.FAILED:
            channel = self._channels.get(model) or self._kept.get(model)
            if channel is not None and channel.is_open:
                return channel
            time.sleep(0.001)
        self.connections.post(f"Rank {self.mesh.rank} was asked for a table that its Trainer is still using.")
        raise RankError(self.connections.close())


@contextmanager
def _postponing_interrupt() -> Iterator[None]:
    """Ctrl-C is raised at the end, and a second one at once."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, signal.default_int_handler))
    try:
        yield
    finally:
        was_interrupted = signal.signal(signal.SIGINT, signal.default_int_handler) is signal.default_int_handler
    if was_interrupted:
        raise KeyboardInterrupt


def _wait_for_key(store: dist.Store, key: str) -> None:
    while True:
        start = time.monotonic()
        try:
            return store.wait([key], _LONGEST_WAIT)
        except RuntimeError:
            if time.monotonic() - start < _LONGEST_WAIT.total_seconds():
                raise
