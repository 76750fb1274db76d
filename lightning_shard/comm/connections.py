"""This process's connections to the other ranks, and how they are closed under ranks that wait for one that has failed.

Note [Freeing blocked ranks]
A failed rank leaves a notice in the rendezvous store, with the count of collectives that it has started on the default
group. A thread on every rank watches for notices. A rank that has started more collectives than the failed one is
waiting for something that will not come, such as DDP's reduction, so its thread closes that rank's connections and
tells all others to close theirs. Every rank must close its own: aborting an NCCL communicator frees no other rank.

A rank that reads a table alone can be blocked too, if the others wait for it in a collective of the user's. After a
while it publishes its count of collectives for every group. Another rank closes the connections only if it has started
more on a group that they share, and cannot get past that collective. So a rank that is merely slow is left alone.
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
from torch.distributed import ProcessGroup

from lightning_shard import compat
from lightning_shard.comm.collective_counts import CollectiveCounter, Counts, place_of_wait
from lightning_shard.comm.headers import LongestHeader
from lightning_shard.comm.mesh import Mesh
from lightning_shard.comm.sockets import HostSockets
from lightning_shard.tensors import devices

_POLL = 0.4  # seconds between looks at the store
_MOST_LOOKS = 400  # that all ranks together take in that time. With more ranks, each looks less often
_PATIENCE = 5  # polls before a rank says that it is asking, and twice that before another gives up on it
_UNUSED_TAG = 1 << 20


class Notice(NamedTuple):
    """What a rank that has failed, or that closes its connections, leaves in the store."""

    message: str  # empty from a rank that only closes, and knows no cause
    collectives: int  # that it has started on the default group
    closing: bool  # it tells every rank to close its connections
    groups: Sequence[str]  # the names of further groups to close, on which ranks are stuck


class Connections:
    """Those from `get` are shared by all Trainers of a process, as the default group is."""

    _current: ClassVar[Connections | None] = None

    def __init__(self, mesh: Mesh, may_use_sockets: bool) -> None:
        """A collective."""
        assert mesh.data_group is not None and mesh.control_group is not None
        self.data = mesh.data_group
        self.control = mesh.control_group
        self._is_gloo = dist.get_backend(self.data) == "gloo"
        self.counter = CollectiveCounter(self.data, self.control)
        self.store: Any = self.control.get_group_store()  # torch's stubs lack its `append` and `clone`
        # torchrun keeps its store when it restarts the ranks, with the notices of the attempt that failed.
        attempt = [uuid.uuid4().hex]
        with torch.inference_mode(False):
            dist.broadcast_object_list(attempt, 0, group=self.control)
        self.name = f"lightning_shard/{attempt[0]}"
        self.sockets = HostSockets.connect(self.control, self.name) if may_use_sockets else None
        self.longest_header = LongestHeader()
        self.closed = False
        self._cause = ""  # the failures that were known when they were closed
        self._settled = 0  # failures that all ranks have heard of with the connections intact
        self._closing = threading.Lock()
        self._stop = threading.Event()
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
        """How many this rank has started on the default group."""
        return compat.collectives_started(self.data)

    def post(self, message: str, closing: bool = False, groups: Sequence[str] = ()) -> None:
        """Leave a notice for the other ranks' watching threads."""
        notice = Notice(message, self.collectives, closing, groups)
        with suppress(RuntimeError):  # the store has gone with its process
            self.store.append(self._key, json.dumps(notice) + "\n")

    @contextmanager
    def asking(self, complaint: str) -> Iterator[None]:
        """Around a wait for an answer. If it can never come, all ranks raise `complaint`."""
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

    @property
    def _poll_seconds(self) -> float:
        return _POLL * max(1, self.control.size() / _MOST_LOOKS)

    def _notices(self, key: str) -> list[Notice]:
        if not self.store.check([key]):
            return []
        return [Notice(*json.loads(line)) for line in self.store.get(key).splitlines() if line]

    def close(self) -> str:
        """End every wait of this rank and tell the others to do so. Returns the ranks' failures, if any are known."""
        with self._closing:
            if self.closed:
                return self._cause
            notices: list[Notice] = []
            with suppress(RuntimeError):
                notices = self._notices(self._key)
            messages = dict.fromkeys(notice.message for notice in notices if notice.message)
            self._cause = "\n".join(messages)
            self.closed = True
            if not any(notice.closing for notice in notices):
                self.post("", closing=True)
                # Let the others read the notices first. The store may end with this process, and NCCL's watchdog kills
                # a process, without our message, if it finds a peer gone.
                time.sleep(2 * self._poll_seconds)
            elif not self._is_gloo:
                # A collective that starts during the abort can kill the process. `closed` stops the package's next one,
                # and this lets one that is already past that check be queued first.
                time.sleep(_POLL)
            self._close_groups(stuck={name for notice in notices for name in notice.groups})
            return self._cause

    def _close_groups(self, stuck: set[str]) -> None:
        """Close the package's own, and those of the user's that are named in `stuck`."""
        if self.sockets is not None:
            self.sockets.shut_down()
        _close_gloo(self.control)
        if devices.simulated or not self._is_gloo:
            with suppress(RuntimeError):
                self.data.abort()
        if self._is_gloo:
            _close_gloo(self.data)
        for name, group in self.counter.groups().items():
            if name in stuck and group is not self.data:
                _close_users_group(group)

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
        publisher = _WaitPublisher(self)
        detector = _DeadlockDetector(self, thread)
        while not stop.wait(self._poll_seconds) and not self.closed:
            started = self.collectives  # before the key is read, or the count could be from after `settle`
            key = self._key
            try:
                publisher.poll(key)
                if not self.store.check([key]):  # which is all that a healthy run asks of the store
                    detector.reset()
                    continue
                is_blocked = any(notice.closing or notice.collectives < started for notice in self._notices(key))
                if detector.poll(key):
                    is_blocked = True
            except RuntimeError:  # the store has gone, and so has rank 0 or its launcher
                is_blocked = True
            if is_blocked:
                self.close()


class _WaitPublisher:
    """Tells the other ranks when this one has long been waiting for an answer."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._question: str | None = None
        self._polls = 0  # for which it has been the same

    def poll(self, key: str) -> None:
        question = self._connections.question
        was_published = self._polls >= _PATIENCE
        self._polls = self._polls + 1 if question and question is self._question else 0
        self._question = question
        store = self._connections.store
        if self._polls == _PATIENCE:
            store.append(key, "\n")  # the others look no further until that key exists
        if self._polls >= _PATIENCE:
            store.set(f"{key}/asking", json.dumps([question, self._connections.counter.now()]))
        elif was_published:
            store.set(f"{key}/asking", "")


class _DeadlockDetector:
    """Finds that another rank will never get its answer, because this one waits for that rank in a collective."""

    def __init__(self, connections: Connections, thread: int) -> None:
        self._connections = connections
        self._thread = thread
        self._place: object = None  # where that thread was waiting at the last poll
        self._polls = 0  # for which this rank has been stuck

    def reset(self) -> None:
        self._place = None
        self._polls = 0

    def poll(self, key: str) -> bool:
        """Whether it is time to give up. The other rank's complaint is then posted as the cause."""
        store = self._connections.store
        counter = self._connections.counter
        published = store.get(f"{key}/asking") if store.check([f"{key}/asking"]) else b""
        if not published or self._connections.question:
            self.reset()
            return False
        complaint, their_counts = json.loads(published)
        groups_ahead = counter.now().ahead_of(Counts(*their_counts))
        # On gloo the collective may be asynchronous or another thread's, and this rank may yet come to answer.
        place = place_of_wait(self._thread) if groups_ahead else None
        is_waiting = place is not None and place == self._place
        self._place = place
        is_stuck = is_waiting or any(counter.stalls_device(name) for name in groups_ahead)
        self._polls = self._polls + 1 if is_stuck else 0
        if self._polls < 2 * _PATIENCE:
            return False
        self._connections.post(complaint, groups=groups_ahead)
        return True


def _close_users_group(group: ProcessGroup) -> None:
    if dist.get_backend(group) == "gloo":
        _close_gloo(group)
    else:
        with suppress(RuntimeError):
            group.abort()


def _close_gloo(group: ProcessGroup) -> None:
    """gloo has no abort, but it closes all of a group's sockets when a wait times out."""
    for peer in range(group.size()):  # a wait for a peer that has gone fails at once, and closes nothing
        if peer != group.rank():
            with suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
