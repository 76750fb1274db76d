"""This process's connections to the other ranks, and how they are closed under ranks that wait for one that has failed.

Note [Freeing blocked ranks]
A failed rank leaves a notice in the rendezvous store, with the count of collectives that it has started on the default
group. A thread on every rank watches for notices. A rank that has started more collectives than the failed one is
waiting for something that will not come, such as DDP's reduction, so its thread closes that rank's connections and
tells all others to close theirs. Every rank must close its own: aborting an NCCL communicator frees no other rank.

A rank that has long been asking for rows alone leaves its counts for every group, the user's too. Another gives up on
it only if it is ahead on a group of both, and cannot get past that collective. A slow rank is left alone.
"""

from __future__ import annotations

import atexit
import json
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from lightning_shard import compat
from lightning_shard.comm.mesh import Mesh
from lightning_shard.comm.order import CollectiveCounter, Counts, place_of_wait
from lightning_shard.comm.sockets import HostSockets
from lightning_shard.tensors import devices

_POLL = 0.4  # seconds between looks at the store
_PATIENCE = 5  # polls before a rank says that it is asking, and twice that before another gives up on it
_UNUSED_TAG = 1 << 20


class Notice(NamedTuple):
    message: str  # empty from a rank that only closes, and knows no cause
    collectives: int
    closing: bool
    groups: Sequence[str]  # the names of further groups to close, on which ranks are stuck


class Connections:
    """Those from `get` are shared by all Trainers of a process, as the default group is."""

    _current: ClassVar[Connections | None] = None

    def __init__(self, mesh: Mesh, may_use_sockets: bool) -> None:
        """A collective."""
        data, control = mesh.data_group, mesh.control_group
        assert data is not None and control is not None
        self.data, self.control = data, control
        self._is_gloo = dist.get_backend(data) == "gloo"
        self.counter = CollectiveCounter(data, control)
        self.store: Any = self.control.get_group_store()
        # torchrun keeps its store when it restarts the ranks, with the notices of the attempt that failed.
        attempt = [uuid.uuid4().hex]
        with torch.inference_mode(False):
            dist.broadcast_object_list(attempt, 0, group=self.control)
        self.name = f"lightning_shard/{attempt[0]}"
        self.sockets = HostSockets.connect(self.control, self.name) if may_use_sockets else None
        self.closed, self._cause = False, ""
        self._settled = 0  # failures that all ranks have heard of with the connections intact
        self._closing, self._stop = threading.Lock(), threading.Event()
        self._watcher: threading.Thread | None = None
        self.question: str | None = None  # what to say if this rank's present request is never answered

    @classmethod
    def get(cls, mesh: Mesh) -> Connections:
        """A collective the first time."""
        if cls._current is None or cls._current.control is not mesh.control_group:
            cls._current = cls(mesh, may_use_sockets=True)
        return cls._current

    @property
    def collectives(self) -> int:
        return compat.collectives_started(self.data)

    def post(self, message: str, closing: bool = False, groups: Sequence[str] = ()) -> None:
        with suppress(RuntimeError):  # the store has gone with its process
            self.store.append(self._key, json.dumps(Notice(message, self.collectives, closing, groups)) + "\n")

    @contextmanager
    def asking(self, complaint: str) -> Iterator[None]:
        self.question = complaint
        try:
            yield
        finally:
            self.question = None

    def settle(self) -> None:
        """All ranks have heard of the failure, so its notices no longer count."""
        self._settled += 1

    @property
    def _key(self) -> str:
        return f"{self.name}/failure/{self._settled}"

    def _notices(self, key: str) -> list[Notice]:
        lines = self.store.get(key).splitlines() if self.store.check([key]) else []
        return [Notice(*json.loads(line)) for line in lines]

    def close(self) -> str:
        """End every wait of this rank and tell the others to do so. Returns the ranks' failures, if any are known."""
        with self._closing:
            if self.closed:
                return self._cause
            notices: list[Notice] = []
            with suppress(RuntimeError):
                notices = self._notices(self._key)
            self._cause = "\n".join(dict.fromkeys(notice.message for notice in notices if notice.message))
            self.closed = True
            if not any(notice.closing for notice in notices):
                self.post("", closing=True)
                # Let the others read the notices first. The store may end with this process, and NCCL's watchdog kills
                # a process, without our message, if it finds a peer gone.
                time.sleep(2 * _POLL)
            elif not self._is_gloo:
                # A collective that starts during the abort can kill the process. `closed` stops the package's next one,
                # and this lets one that is already past that check be queued first.
                time.sleep(_POLL)
            if self.sockets is not None:
                self.sockets.shut_down()
            _close_gloo(self.control)
            if devices.simulated or not self._is_gloo:
                with suppress(RuntimeError):
                    self.data.abort()
            if self._is_gloo:
                _close_gloo(self.data)
            stuck = {name for notice in notices for name in notice.groups}
            for name, group in self.counter.groups().items():
                if name in stuck and group is not self.data:
                    _close_users_group(group)
            return self._cause

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.stop_watching()
        self._stop = threading.Event()
        arguments = self._stop, threading.get_ident()
        self._watcher = threading.Thread(target=self._watch, args=arguments, name="lightning_shard", daemon=True)
        self._watcher.start()
        atexit.register(self.stop_watching)  # a thread that is inside torch when Python exits aborts the process
        try:
            yield
        finally:
            self.stop_watching()

    def stop_watching(self) -> None:
        atexit.unregister(self.stop_watching)
        self._stop.set()
        if self._watcher is not None:
            self._watcher.join(5)  # it can hang only on a store whose host is cut off

    def _watch(self, stop: threading.Event, thread: int) -> None:
        """`thread` is the one that runs the Trainer."""
        own, others = _OwnQuestion(self), _OthersQuestion(self, thread)
        while not stop.wait(_POLL) and not self.closed:
            started, key = self.collectives, self._key  # in this order, or the count could be from after `settle`
            try:
                is_blocked = any(notice.closing or notice.collectives < started for notice in self._notices(key))
                own.publish(f"{key}/asking")
                is_blocked = others.give_up(f"{key}/asking") or is_blocked
            except RuntimeError:  # the store has gone, and so has rank 0 or its launcher
                is_blocked = True
            if is_blocked:
                self.close()


class _OwnQuestion:
    """Tells the other ranks when this one has long been asking."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._question: str | None = None
        self._polls = 0  # for which it has been asked

    def publish(self, key: str) -> None:
        question, was_published = self._connections.question, self._polls >= _PATIENCE
        self._polls = self._polls + 1 if question and question is self._question else 0
        self._question = question
        if self._polls >= _PATIENCE:
            self._connections.store.set(key, json.dumps([question, self._connections.counter.now()]))
        elif was_published:
            self._connections.store.set(key, "")


class _OthersQuestion:
    """Finds that another rank's question will never be answered, because this one waits for that rank."""

    def __init__(self, connections: Connections, thread: int) -> None:
        self._connections, self._thread = connections, thread
        self._place: object = None
        self._polls = 0  # for which this rank has been stuck

    def give_up(self, key: str) -> bool:
        """Whether it is time to. The question is then posted as the cause."""
        store, counter = self._connections.store, self._connections.counter
        text = store.get(key) if store.check([key]) else b""
        if not text or self._connections.question:
            self._place, self._polls = None, 0
            return False
        question, theirs = json.loads(text)
        ahead = counter.now().ahead_of(Counts(*theirs))
        # On gloo the collective may be asynchronous or another thread's, and this rank may yet come to answer.
        place = place_of_wait(self._thread) if ahead else None
        is_waiting = place is not None and place == self._place
        is_stuck = is_waiting or any(map(counter.stalls_device, ahead))
        self._place, self._polls = place, self._polls + 1 if is_stuck else 0
        if self._polls < 2 * _PATIENCE:
            return False
        self._connections.post(question, groups=ahead)
        return True


def _close_users_group(group: Any) -> None:
    if dist.get_backend(group) == "gloo":
        _close_gloo(group)
    else:
        with suppress(RuntimeError):
            group.abort()


def _close_gloo(group: Any) -> None:
    """gloo has no abort, but it closes all of a group's sockets when a wait times out."""
    for peer in range(group.size()):  # a wait for a peer that has gone fails at once, and closes nothing
        if peer != group.rank():
            with suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
