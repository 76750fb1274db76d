"""Unix sockets between ranks that all share a Linux host. They carry headers, and nothing else.

A gloo message passes through two more threads at each end, and leaves only once its receiver has asked for it. Here the
calling thread writes straight into the receiver's buffer, so the last rank to arrive finds the others' headers waiting.
"""

from __future__ import annotations

import select
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

MOST_RANKS = 32


class HostSockets:
    def __init__(self) -> None:
        self.peers: dict[int, socket.socket] = {}  # by rank

    @classmethod
    def connect(cls, group: Any, name: str) -> HostSockets | None:
        """A collective on a gloo group. None unless every rank can reach every other. `name` is the same on all."""
        sockets, rank, size = cls(), group.rank(), group.size()
        listener = None
        with suppress(OSError):
            if sys.platform == "linux" and size <= MOST_RANKS:
                listener = _new_socket()
                listener.bind(f"\0{name}/{rank}")  # an abstract address, which leaves no file behind
                listener.listen(size)
        try:
            if not _all(group, listener is not None) or not _all(group, sockets._call(name, rank)):
                return None
            assert listener is not None
            for _ in range(rank + 1, size):  # they have all called, so nothing here waits
                peer = listener.accept()[0]
                sockets.peers[peer.recv(1)[0]] = peer
        finally:
            if listener is not None:
                listener.close()
        for peer in sockets.peers.values():
            peer.setblocking(False)
        return sockets

    def _call(self, name: str, rank: int) -> bool:
        try:
            for other in range(rank):
                peer = self.peers[other] = _new_socket()
                peer.connect(f"\0{name}/{other}")
                peer.send(bytes([rank]))
        except OSError:  # that rank is on another host, or in another container
            return False
        return True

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
        self, sockets: HostSockets, outgoing: Sequence[Any], incoming: Sequence[Any], timeout: timedelta
    ) -> None:
        """`outgoing` and `incoming` have a buffer for each rank."""
        self._missing, self._incoming, self._timeout = dict(sockets.peers), incoming, timeout
        self._lost: int | None = None
        for rank, peer in sockets.peers.items():
            # No rank gets more than one exchange ahead, so the buffer has room. A lost peer shows when it is read.
            with suppress(OSError):
                peer.send(outgoing[rank], socket.MSG_NOSIGNAL)

    def is_completed(self) -> bool:
        for rank, peer in list(self._missing.items()):
            try:
                size = peer.recv_into(self._incoming[rank])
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
            if (left := deadline - time.monotonic()) <= 0:
                raise dist.DistNetworkError(f"Timed out after {self._timeout} waiting for ranks {list(self._missing)}.")
            readable = select.poll()
            for peer in self._missing.values():
                readable.register(peer, select.POLLIN)
            readable.poll(1e3 * min(left, 3600))  # which takes at most 24 days
        if self._lost is not None:
            raise dist.DistNetworkError(f"The connection to rank {self._lost} was closed.")


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _all(group: Any, is_true: bool) -> bool:
    with torch.inference_mode(False):
        flag = torch.tensor([int(is_true)], device="cpu")
        group.allreduce([flag]).wait()
    return int(flag) == group.size()
