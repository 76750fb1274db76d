"""Unix sockets between ranks that all share a Linux host. They carry headers, and nothing else.

A gloo message passes through two more threads at each end, and leaves only once its receiver has asked for it. Here the
calling thread writes straight into the receiver's buffer, so the last rank to arrive finds the others' headers waiting.

Any process on the host can see these addresses and call them. So both ends check that the other is the same user, and a
caller must know a secret that travelled on the gloo group. No socket blocks: connecting waits only in that group's
collectives, which time out. If a stranger gets in the way, all ranks keep their headers on gloo.
"""

from __future__ import annotations

import os
import secrets
import select
import socket
import struct
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

MOST_RANKS = 32
_BACKLOG = 128
_CREDENTIALS = struct.Struct("iII")  # Linux's `ucred`: the process, the user and the group


class HostSockets:
    """A connected socket to each other rank."""

    def __init__(self) -> None:
        self.peers: dict[int, socket.socket] = {}  # by rank

    @classmethod
    def connect(cls, group: ProcessGroup, name: str) -> HostSockets | None:
        """A collective on a gloo group. None unless every rank can reach every other. `name` is the same on all."""
        rank = group.rank()
        size = group.size()
        secret = _shared_secret(group)
        sockets = cls()
        listener = None
        try:
            is_listening = False
            with suppress(OSError):
                if sys.platform == "linux" and size <= MOST_RANKS:
                    listener = _new_socket()
                    listener.bind(f"\0{name}/{rank}")  # an abstract address, which leaves no file behind
                    listener.listen(_BACKLOG)
                    is_listening = True
            if not _all(group, is_listening):
                return None
            # Each rank calls the lower ranks, and then answers the higher ones.
            if not _all(group, sockets._call(name, rank, secret)):
                return None
            assert listener is not None
            if not _all(group, sockets._answer(listener, range(rank + 1, size), secret)):
                return None
        finally:
            if listener is not None:
                listener.close()
        return sockets

    def _call(self, name: str, rank: int, secret: bytes) -> bool:
        try:
            for other in range(rank):
                peer = self.peers[other] = _new_socket()
                peer.connect(f"\0{name}/{other}")
                if _user_of(peer) != os.geteuid():
                    return False
                peer.send(secret + bytes([rank]), socket.MSG_NOSIGNAL)
        except OSError:  # that rank is on another host or in another container, or strangers have filled its queue
            return False
        return True

    def _answer(self, listener: socket.socket, callers: range, secret: bytes) -> bool:
        """Whether each of `callers` was in the queue. They have all called and sent their greetings by now."""
        awaited = set(callers)
        for _ in range(_BACKLOG + 1):  # the most that the queue holds, so strangers who keep calling prolong nothing
            if not awaited:
                break
            try:
                peer = listener.accept()[0]
            except OSError:  # the queue is empty
                break
            caller = _caller_of(peer, secret)
            if caller is not None and caller in awaited:
                awaited.remove(caller)
                self.peers[caller] = peer
            else:
                peer.close()
        return not awaited

    def shut_down(self) -> None:
        """End every wait, at both ends. Any thread may call it."""
        for peer in self.peers.values():
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        for peer in self.peers.values():
            peer.close()


class Exchange:
    """One short message to every peer, and one from each. It is waited for as the work of a collective is."""

    def __init__(
        self, sockets: HostSockets, outgoing: Sequence[np.ndarray], incoming: Sequence[np.ndarray], timeout: timedelta
    ) -> None:
        """`outgoing` and `incoming` have a buffer for each rank."""
        self._missing = dict(sockets.peers)  # the peers whose messages have not arrived
        self._incoming = incoming
        self._timeout = timeout
        self._lost: int | None = None  # a rank whose connection has closed
        for rank, peer in sockets.peers.items():
            # No rank gets more than one exchange ahead, so the buffer has room. A lost peer shows when it is read.
            with suppress(OSError):
                peer.send(outgoing[rank].data, socket.MSG_NOSIGNAL)

    def is_completed(self) -> bool:
        for rank, peer in list(self._missing.items()):
            try:
                size = peer.recv_into(self._incoming[rank].data)
            except BlockingIOError:
                continue
            except OSError:
                size = 0
            if not size:
                self._lost = rank
            del self._missing[rank]
        return not self._missing or self._lost is not None

    def wait(self) -> None:
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not self.is_completed():
            left = deadline - time.monotonic()
            if left <= 0:
                raise dist.DistNetworkError(f"Timed out after {self._timeout} waiting for ranks {list(self._missing)}.")
            readable = select.poll()
            for peer in self._missing.values():
                readable.register(peer, select.POLLIN)
            readable.poll(1e3 * min(left, 3600))  # which takes at most 24 days
        if self._lost is not None:
            raise dist.DistNetworkError(f"The connection to rank {self._lost} was closed.")


def _new_socket() -> socket.socket:
    new = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    new.setblocking(False)
    return new


def _user_of(peer: socket.socket) -> int:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1]


def _caller_of(peer: socket.socket, secret: bytes) -> int | None:
    """The rank that a new connection's greeting names, or None for a stranger."""
    try:
        peer.setblocking(False)
        greeting = peer.recv(len(secret) + 1)
        is_ours = _user_of(peer) == os.geteuid() and secrets.compare_digest(greeting[:-1], secret)
    except OSError:  # it has sent nothing
        return None
    return greeting[-1] if is_ours else None


def _shared_secret(group: ProcessGroup) -> bytes:
    """A collective. The sum of random numbers from every rank."""
    with torch.inference_mode(False):
        numbers = torch.tensor([secrets.randbits(32) for _ in range(4)], device="cpu")
        group.allreduce([numbers]).wait()
    return numbers.numpy().tobytes()


def _all(group: ProcessGroup, is_true: bool) -> bool:
    with torch.inference_mode(False):
        flag = torch.tensor([int(is_true)], device="cpu")
        group.allreduce([flag]).wait()
    return int(flag) == group.size()
