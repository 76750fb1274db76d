"""Headers: a few integers that every rank sends to every other.

Ranks that share a host use sockets of their own, and others a gloo group. There, up to 32 ranks take one all-to-all.
Beyond that, a message to each rank would cost more than the step, so headers are relayed in two hops of about √ranks
messages each (Bruck's algorithm, with that radix).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from lightning_shard.comm.mesh import Mesh
from lightning_shard.comm.sockets import Exchange, HostSockets
from lightning_shard.tuning import Poller

Payloads = Sequence[Sequence[int]]  # an encoded header for each rank: see `encoding.py`

MOST_DIRECT = 32  # ranks
FIXED_WORDS = 4  # the sender's point, its status, the count of words here, the most that it sends to any


class Bundle(NamedTuple):
    """One message of a hop. Each rank sends it `shift` ranks ahead, and gets its like from `shift` ranks behind."""

    shift: int
    distances: np.ndarray  # the headers in it, by how far each one's receiver is ahead of its first sender


def header_length(ranks: int) -> int:
    """In words. A longer message takes a second exchange."""
    return 64 if ranks <= MOST_DIRECT else 18


def relay_hops(ranks: int) -> list[list[Bundle]]:
    """Each hop takes a header on by one of the two digits of its distance. Empty if headers go direct."""
    if ranks <= MOST_DIRECT:
        return []
    radix, distances = math.isqrt(ranks - 1) + 1, np.arange(ranks)
    hops = []
    for unit in (1, radix):
        bundles = (Bundle(digit * unit, distances[distances // unit % radix == digit]) for digit in range(1, radix))
        hops.append([bundle for bundle in bundles if len(bundle.distances)])
    return hops


def header_cost(ranks: int, length: int | None = None) -> tuple[int, int]:
    """The messages and the bytes that a rank sends in one exchange."""
    sizes = [len(bundle.distances) for hop in relay_hops(ranks) for bundle in hop] or [1] * (ranks - 1)
    return len(sizes), sum(sizes) * (length or header_length(ranks)) * 8


class Headers:
    """The memory for one exchange at a time."""

    def __init__(self, mesh: Mesh, length: int, sockets: HostSockets | None = None) -> None:
        ranks = mesh.size
        self._group: Any = mesh.control_group  # whose low-level methods have no annotations
        self._rank = mesh.rank
        self._ranks = ranks
        self._sockets = sockets
        self.length = length
        self._outgoing, self._incoming = np.zeros((2, ranks, length), dtype=np.int64)
        self._tensors = _tensor(self._incoming), _tensor(self._outgoing)
        self._rows = list(self._outgoing), list(self._incoming)
        self._options, self._hops = dist.AllToAllOptions(), relay_hops(ranks)
        self.nbytes = header_cost(ranks, length)[1]
        self._work: Any = None
        self._finished: Any = None  # or gloo's thread would free its tensors, which aborts a Python that is exiting

    @property
    def under_way(self) -> bool:
        return self._work is not None

    def start(self, code: int, status: int, payloads: Payloads | None, timeout: timedelta) -> None:
        if payloads is None:
            self._outgoing[:, :FIXED_WORDS] = code, status, 0, 0
        else:
            longest, room = max(map(len, payloads)), self.length - FIXED_WORDS
            for rank, message in enumerate(payloads):
                header = [code, status, len(message), longest, *message[:room]]
                self._outgoing[rank, : len(header)] = header
        if self._sockets is not None and not self._hops:
            self._work = Exchange(self._sockets, *self._rows, timeout)
            self._incoming[self._rank] = self._outgoing[self._rank]
            return
        self._options.timeout = timeout
        if self._hops:
            self._held = np.roll(self._outgoing, -self._rank, axis=0)  # by distance
            self._work = self._post(0)
        else:
            self._work = self._group.alltoall_base(*self._tensors, [], [], self._options)

    def finish(self, poller: Poller) -> np.ndarray:
        """[ranks, length]: each rank's header for this one."""
        work, self._work = self._work, None
        if isinstance(work, Exchange):
            # Not `poller.wait`, which waits on after a signal's exception, maybe for a header that was already read.
            poller.poll(work)
            work.wait()
            return self._incoming
        if not self._hops:
            self._finished = work
            poller.wait(work)
            return self._incoming
        self._take(work)
        self._take(self._post(1))
        return np.roll(self._held[::-1], self._rank + 1, axis=0)

    def _post(self, hop: int) -> list[tuple[Bundle, np.ndarray, list[Any]]]:
        posted = []
        for bundle in self._hops[hop]:
            sent = self._held[bundle.distances]
            received = np.empty_like(sent)
            works = [
                self._group.recv([_tensor(received)], (self._rank - bundle.shift) % self._ranks, hop),
                self._group.send([_tensor(sent)], (self._rank + bundle.shift) % self._ranks, hop),
            ]
            posted.append((bundle, received, works))
        return posted

    def _take(self, posted: list[tuple[Bundle, np.ndarray, list[Any]]]) -> None:
        for bundle, received, works in posted:
            for work in works:
                work.wait(self._options.timeout)
            self._held[bundle.distances] = received


def _tensor(array: np.ndarray) -> torch.Tensor:
    with torch.inference_mode(False):  # gloo fills it from its own thread, which is never in inference mode
        return torch.from_numpy(array)
