"""One channel's link to the other ranks, and the error that is raised when it breaks."""

from __future__ import annotations

import zlib
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import lru_cache

import numpy as np
import torch
import torch.distributed as dist

from lightning_shard.comm.connections import Connections
from lightning_shard.comm.headers import Contents, Headers, header_length
from lightning_shard.comm.mesh import Mesh
from lightning_shard.compat import profiler_label
from lightning_shard.tuning import Poller

# Some transport errors are plain `RuntimeError`s: gloo's, and NCCL's from torch 2.15. Their messages have one of these.
_TRANSPORT_SIGNS = (
    "gloo/",
    "caused pair closure",
    "NCCL communicator was aborted",
    "NCCL Async Error",
    "NCCL operation timed out",
)


class RankError(RuntimeError):
    """Another rank failed, vanished, or is waiting for something else."""


@lru_cache(maxsize=256)
def point_code(point: str) -> int:
    """The integer that stands for a named point in a header."""
    return zlib.crc32(point.encode())


def outside_inference() -> AbstractContextManager[object]:
    """For making tensors that gloo fills. It writes from its own thread, which is never in inference mode."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


class Link:
    """The state that the parts of a `Channel` share. With one rank it has no connections."""

    def __init__(self, mesh: Mesh, connections: Connections | None, polls: bool) -> None:
        self.mesh = mesh
        self.connections = connections
        self.poller = Poller(polls)
        self.bytes_sent = 0
        self.is_mid_exchange = False  # it stays set if an exception cuts an exchange short
        self.advice = ""  # is added to the explanation of a lost contact
        self._least_length = header_length(mesh.size)
        self._headers: Headers | None = None

    @property
    def headers(self) -> Headers:
        """For the next exchange. Its length is kept with the connections, since ranks may meet on different links."""
        assert self.connections is not None
        length = max(self._least_length, self.connections.longest_header.length)
        if self._headers is None or self._headers.length != length:
            self._headers = Headers(self.mesh, length, self.connections.sockets)
        return self._headers

    @property
    def broken(self) -> bool:
        return self.connections is not None and self.connections.closed

    def send_headers(
        self, headers: Headers, point: str, status: int, contents: Contents, timeout: timedelta
    ) -> np.ndarray:
        """Send a header to every rank, and wait for theirs. Returns them as [ranks, headers.length]."""
        with profiler_label("wait_for_headers"):
            headers.start(point_code(point), status, contents, timeout)
            self.bytes_sent += headers.nbytes
            return headers.finish(self.poller)

    def is_lost_contact(self, error: BaseException) -> bool:
        """Whether the error comes from the transport, and not from the program."""
        if isinstance(error, dist.DistError):
            return True
        if type(error) is not RuntimeError:
            return False
        if any(sign in str(error) for sign in _TRANSPORT_SIGNS):
            return True
        # Once the group has been aborted, whatever else NCCL says follows from that.
        return self.broken and "NCCL" in str(error)

    def close(self, what: str) -> str:
        """Give up on the connections while waiting for `what`. Returns the best explanation there is."""
        assert self.connections is not None
        cause = self.connections.close()
        if not cause:
            cause = (
                f"Rank {self.mesh.rank} lost contact with another rank while waiting for {what}. That rank was "
                f"killed, or did not get there within the strategy's `timeout` ({self.mesh.timeout}); its own output "
                "may say why."
            )
        return f"{cause} {self.advice}" if self.advice else cause


class WaitingFor(AbstractContextManager[None]):
    """Around a collective. Turns a transport error, which names no rank and no cause, into a `RankError` that does."""

    def __init__(self, link: Link, what: str) -> None:
        self._link = link
        self._what = what

    def __enter__(self) -> None:
        if self._link.broken:  # a collective that starts while NCCL is being aborted can kill the process
            cause = self._link.close(self._what)
            raise RankError(
                f"Cannot wait for {self._what}: an earlier failure closed the connections between the ranks. {cause}"
            )

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RuntimeError) and self._link.mesh.size > 1 and self._link.is_lost_contact(error):
            raise RankError(self._link.close(self._what)) from error
