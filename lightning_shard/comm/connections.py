"""This process's connections to the other ranks, and how they are closed under ranks that wait for one that has failed.

Note [Freeing blocked ranks]
A failed rank leaves a notice in the rendezvous store, with the count of collectives that it has started on the default
group. A thread on every rank watches for notices. A rank that has started more collectives than the failed one is
waiting for something that will not come, such as DDP's reduction, so its thread closes that rank's connections and
tells all others to close theirs. Every rank must close its own: aborting an NCCL communicator frees no other rank.

A rank that has long been asking for rows alone leaves a like notice, and the others compare their counts with that.
"""

from __future__ import annotations

import atexit
import json
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from lightning_shard import compat
from lightning_shard.comm.sockets import HostSockets
from lightning_shard.tensors import devices

_POLL = 0.4  # seconds between looks at the store
_PATIENCE = 5  # polls before a rank says that it is asking, and twice that before another gives up on it
_UNUSED_TAG = 1 << 20


class Notice(NamedTuple):
    message: str  # empty from a rank that only closes, and knows no cause
    collectives: int
    closing: bool


class Connections:
    """Those from `get` are shared by all Trainers of a process, as the default group is."""

    _current: ClassVar[Connections | None] = None

    def __init__(self, data: Any, control: Any, may_use_sockets: bool) -> None:
        """A collective. `data` is the process group for rows and gradients, and `control` a gloo group for the rest."""
        self.data, self.control = data, control
        self._is_gloo = dist.get_backend(data) == "gloo"
        self.store = self.control.get_group_store()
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
        self._question: str | None = None  # what to say if this rank's present request is never answered

    @classmethod
    def get(cls, timeout: timedelta) -> Connections:
        """A collective the first time."""
        if cls._current is None or cls._current.data is not dist.group.WORLD:
            cls._current = cls(dist.group.WORLD, dist.new_group(backend="gloo", timeout=timeout), may_use_sockets=True)
        return cls._current

    @property
    def collectives(self) -> int:
        return compat.collectives_started(self.data)

    def post(self, message: str, closing: bool = False) -> None:
        with suppress(RuntimeError):  # the store has gone with its process
            self.store.append(self._key, json.dumps(Notice(message, self.collectives, closing)) + "\n")

    @contextmanager
    def asking(self, complaint: str) -> Iterator[None]:
        self._question = complaint
        try:
            yield
        finally:
            self._question = None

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
            if self.sockets is not None:
                self.sockets.shut_down()
            _close_gloo(self.control)
            if devices.simulated or not self._is_gloo:
                with suppress(RuntimeError):
                    self.data.abort()
            if self._is_gloo:
                _close_gloo(self.data)
            return self._cause

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.stop_watching()
        self._stop = threading.Event()
        self._watcher = threading.Thread(target=self._watch, args=[self._stop], name="lightning_shard", daemon=True)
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

    def _watch(self, stop: threading.Event) -> None:
        asked = ignored = 0  # polls for which this rank has been asking, and for which it has kept another waiting
        question = None
        while not stop.wait(_POLL) and not self.closed:
            started, key = self.collectives, self._key  # in this order, or the count could be from after `settle`
            try:
                is_blocked = any(notice.closing or notice.collectives < started for notice in self._notices(key))
                was_said, is_same, question = asked >= _PATIENCE, self._question is question, self._question
                asked = asked + 1 if question and is_same else 0
                if was_said or asked >= _PATIENCE:
                    text = json.dumps(Notice(question or "", started, False)) if asked else ""
                    self.store.set(f"{key}/asking", text)
                waiting = [notice for notice in self._notices(f"{key}/asking") if notice.collectives < started]
                ignored = ignored + 1 if waiting and not question else 0
                if ignored >= 2 * _PATIENCE:
                    self.post(waiting[0].message)
                    is_blocked = True
            except RuntimeError:  # the store has gone, and so has rank 0 or its launcher
                is_blocked = True
            if is_blocked:
                self.close()


def _close_gloo(group: Any) -> None:
    """gloo has no abort, but it closes all of a group's sockets when a wait times out."""
    for peer in range(group.size()):  # a wait for a peer that has gone fails at once, and closes nothing
        if peer != group.rank():
            with suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
