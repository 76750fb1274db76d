"""The transport of headers: a few integers that every rank sends to every other.

Ranks that share a host use sockets of their own, and others a gloo group. There, up to 32 ranks take one all-to-all.
Beyond that, a message to each rank would cost more than the step, so headers are relayed in two hops of about √ranks
messages each (Bruck's algorithm, with that radix).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from lightning_shard.comm.mesh import Mesh
from lightning_shard.comm.sockets import Exchange, HostSockets
from lightning_shard.tuning import Poller

Payloads = Sequence[Sequence[int]]  # an encoded header for each rank: see `encoding.py`

MOST_DIRECT = 32  # ranks
# A header begins with the sender's point, its status, the length of this payload, and that of its longest to any rank.
FIXED_WORDS = 4


class Bundle(NamedTuple):
    """One message of a hop. Each rank sends one `shift` ranks ahead, and gets one from `shift` ranks behind."""

    shift: int
    distances: np.ndarray  # the headers in it, by how far each one's receiver is ahead of its first sender


def header_length(ranks: int) -> int:
    """In words. A longer message takes a second exchange."""
    return 64 if ranks <= MOST_DIRECT else 18


def relay_hops(ranks: int) -> list[list[Bundle]]:
    """Each hop takes a header on by one of the two digits of its distance. Empty if headers go direct."""
    if ranks <= MOST_DIRECT:
        return []
    radix = math.isqrt(ranks - 1) + 1
    distances = np.arange(ranks)
    hops = []
    for unit in (1, radix):
        digits = distances // unit % radix
        bundles = [Bundle(digit * unit, distances[digits == digit]) for digit in range(1, radix)]
        hops.append([bundle for bundle in bundles if len(bundle.distances)])
    return hops


def header_cost(ranks: int, length: int | None = None) -> tuple[int, int]:
    """The messages and the bytes that a rank sends in one exchange."""
    relayed = [len(bundle.distances) for hop in relay_hops(ranks) for bundle in hop]
    headers_in_message = relayed or [1] * (ranks - 1)
    header_bytes = 8 * (length or header_length(ranks))
    return len(headers_in_message), sum(headers_in_message) * header_bytes


class Headers:
    """The memory for one exchange at a time, and the choice of its transport."""

    def __init__(self, mesh: Mesh, length: int, sockets: HostSockets | None = None) -> None:
        self._mesh = mesh
        self._sockets = sockets
        self._hops = relay_hops(mesh.size)
        self.length = length
        _, self.nbytes = header_cost(mesh.size, length)
        self._outgoing = np.zeros((mesh.size, length), dtype=np.int64)
        self._incoming = np.zeros((mesh.size, length), dtype=np.int64)
        # The same memory, as the sockets take it and as gloo does.
        self._rows = list(self._outgoing), list(self._incoming)
        self._tensors = _tensor(self._incoming), _tensor(self._outgoing)
        # It is kept when it has finished, or gloo's thread would free its tensors, which aborts an exiting Python.
        self._work: Exchange | _Relay | dist.Work | None = None

    def start(self, code: int, status: int, payloads: Payloads | None, timeout: timedelta) -> None:
        """Payloads that do not fit are cut short. The fixed words tell the receiver so."""
        if payloads is None:
            self._outgoing[:, :FIXED_WORDS] = code, status, 0, 0
        else:
            longest = max(map(len, payloads))
            room = self.length - FIXED_WORDS
            for rank, payload in enumerate(payloads):
                header = [code, status, len(payload), longest, *payload[:room]]
                self._outgoing[rank, : len(header)] = header

        if self._hops:
            self._work = _Relay(self._mesh, self._hops, self._outgoing, timeout)
        elif self._sockets is not None:
            self._work = Exchange(self._sockets, *self._rows, timeout)
            self._incoming[self._mesh.rank] = self._outgoing[self._mesh.rank]
        else:
            assert self._mesh.control_group is not None
            options = dist.AllToAllOptions()
            options.timeout = timeout
            self._work = self._mesh.control_group.alltoall_base(*self._tensors, [], [], options)

    def finish(self, poller: Poller) -> np.ndarray:
        """[ranks, length]: each rank's header for this one."""
        work = self._work
        assert work is not None
        if isinstance(work, _Relay):
            return work.finish()
        if isinstance(work, Exchange):
            # `poller.wait` would go on waiting after a signal's exception, maybe for a header that was already read.
            poller.poll(work)
            work.wait()
        else:
            poller.wait(work)
        return self._incoming


class _Relay:
    """One exchange in hops."""

    def __init__(self, mesh: Mesh, hops: list[list[Bundle]], outgoing: np.ndarray, timeout: timedelta) -> None:
        self._mesh = mesh
        self._hops = hops
        self._timeout = timeout
        self._held = np.roll(outgoing, -mesh.rank, axis=0)  # [ranks, length]: the headers on this rank, by distance

    def finish(self) -> np.ndarray:
        for tag, bundles in enumerate(self._hops):
            self._hop(tag, bundles)
        # The header of distance d has come from d ranks behind.
        return np.roll(self._held[::-1], self._mesh.rank + 1, axis=0)

    def _hop(self, tag: int, bundles: list[Bundle]) -> None:
        mesh = self._mesh
        assert mesh.control_group is not None
        works = []
        arrivals = []
        for bundle in bundles:
            sent = self._held[bundle.distances]
            received = np.empty_like(sent)
            works.append(mesh.control_group.recv([_tensor(received)], (mesh.rank - bundle.shift) % mesh.size, tag))
            works.append(mesh.control_group.send([_tensor(sent)], (mesh.rank + bundle.shift) % mesh.size, tag))
            arrivals.append(received)
        for work in works:
            work.wait(self._timeout)
        for bundle, received in zip(bundles, arrivals, strict=True):
            self._held[bundle.distances] = received


def _tensor(array: np.ndarray) -> torch.Tensor:
    with torch.inference_mode(False):  # gloo fills it from its own thread, which is never in inference mode
        return torch.from_numpy(array)
