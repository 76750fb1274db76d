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

MOST_DIRECT = 32  # ranks
FIXED_WORDS = 3  # a header begins with the sender's point, its status, and the length of its contents
_MOST_KEPT_WORDS = 512  # longer headers always take a second exchange
_KEPT_FOR = 32  # exchanges


class Contents(NamedTuple):
    """What a rank's headers say after their fixed words. See `encoding.py`."""

    shared: Sequence[int] = ()  # the same for every receiver
    columns: Sequence[Sequence[int]] = ()  # each has one more word for each receiver


class Bundle(NamedTuple):
    """One message of a hop. Each rank sends one `shift` ranks ahead, and gets one from `shift` ranks behind."""

    shift: int
    distances: np.ndarray  # the headers in it, by how far each one's receiver is ahead of its first sender


def header_length(ranks: int) -> int:
    """In words, unless longer ones have been needed lately."""
    return 64 if ranks <= MOST_DIRECT else 18


class LongestHeader:
    """The longest recent header. One that did not fit took a second exchange, which the next like it is spared.

    Both ends must know a header's length beforehand. All ranks see the same exchanges, so they agree on this.
    """

    def __init__(self) -> None:
        self.length = 0
        self._age = 0  # the exchanges since one was that long

    def note(self, length: int) -> None:
        self._age += 1
        if length <= _MOST_KEPT_WORDS and (length >= self.length or self._age > _KEPT_FOR):
            self.length = length
            self._age = 0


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
    return [hop for hop in hops if hop]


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
        self._hops = [_Hop(mesh, tag, bundles, length) for tag, bundles in enumerate(relay_hops(mesh.size))]
        self.length = length
        _, self.nbytes = header_cost(mesh.size, length)
        self._outgoing = np.zeros((mesh.size, length), dtype=np.int64)
        self._incoming = np.zeros((mesh.size, length), dtype=np.int64)
        # The same memory, as the sockets take it and as gloo does.
        self._rows = list(self._outgoing), list(self._incoming)
        self._tensors = _tensor(self._incoming), _tensor(self._outgoing)
        # It is kept when it has finished, or gloo's thread would free its tensors, which aborts an exiting Python.
        self._work: Exchange | _Relay | dist.Work | None = None

    def start(self, code: int, status: int, contents: Contents, timeout: timedelta) -> None:
        """Contents that do not fit are left out, as their length tells the receiver. Unused words are zero."""
        shared, columns = contents
        length = len(shared) + len(columns)
        self._outgoing.fill(0)
        if FIXED_WORDS + length > self.length:
            self._outgoing[:, :FIXED_WORDS] = code, status, length
        else:
            first_column = FIXED_WORDS + len(shared)
            self._outgoing[:, :first_column] = code, status, length, *shared
            if columns:
                self._outgoing.T[first_column : FIXED_WORDS + length] = columns

        if self._hops:
            self._work = _Relay(self._mesh.rank, self._hops, self._outgoing, timeout)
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


class _Hop:
    """The messages of one hop, with the memory that they are sent from and received in."""

    def __init__(self, mesh: Mesh, tag: int, bundles: list[Bundle], length: int) -> None:
        self._group = mesh.control_group
        self._tag = tag
        self._distances = np.concatenate([bundle.distances for bundle in bundles])
        self._sent = np.empty((len(self._distances), length), dtype=np.int64)
        self._received = np.empty_like(self._sent)
        cuts = np.cumsum([len(bundle.distances) for bundle in bundles[:-1]], dtype=np.int64)
        self._sends = []
        self._receives = []
        for bundle, sent, received in zip(
            bundles, np.split(self._sent, cuts), np.split(self._received, cuts), strict=True
        ):
            self._sends.append(([_tensor(sent)], (mesh.rank + bundle.shift) % mesh.size))
            self._receives.append(([_tensor(received)], (mesh.rank - bundle.shift) % mesh.size))

    def pass_on(self, held: np.ndarray, timeout: timedelta) -> None:
        """Replace the headers that travel in this hop with those that arrive."""
        assert self._group is not None
        self._sent[:] = held[self._distances]
        works = [self._group.recv(tensors, peer, self._tag) for tensors, peer in self._receives]
        works += [self._group.send(tensors, peer, self._tag) for tensors, peer in self._sends]
        for work in works:
            work.wait(timeout)
        held[self._distances] = self._received


class _Relay:
    """One exchange in hops."""

    def __init__(self, rank: int, hops: list[_Hop], outgoing: np.ndarray, timeout: timedelta) -> None:
        self._rank = rank
        self._hops = hops
        self._timeout = timeout
        self._held = np.roll(outgoing, -rank, axis=0)  # [ranks, length]: the headers on this rank, by distance

    def finish(self) -> np.ndarray:
        for hop in self._hops:
            hop.pass_on(self._held, self._timeout)
        # The header of distance d has come from d ranks behind.
        return np.roll(self._held[::-1], self._rank + 1, axis=0)


def _tensor(array: np.ndarray) -> torch.Tensor:
    with torch.inference_mode(False):  # gloo fills it from its own thread, which is never in inference mode
        return torch.from_numpy(array)
