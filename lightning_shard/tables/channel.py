"""Meetings: how ranks learn what the others are doing, so that none waits for something that will not come.

Note [Every wait is a meeting]
Before a rank enters a collective, it swaps a fixed-size header with all ranks on a gloo group of its own. The header
says where the rank is: asking for rows, failed, or at a named point such as "the backward pass". A rank at a named
point answers those who ask until nobody does. So ranks may make different lookups and have different numbers of
evaluation batches; one rank's exception is raised on all; and ranks at different points get an error, not a hang.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import lru_cache, reduce
from operator import or_
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from lightning_shard.internals import phase
from lightning_shard.tables.connections import Connections
from lightning_shard.tables.headers import FIXED_WORDS, Headers, Words, header_length
from lightning_shard.tables.threads import Waiter

ASKING = "the answer to a lookup"
_FAILED = "the other ranks to hear of a failure"
_GRACE = timedelta(seconds=10)


class RankError(RuntimeError):
    """Another rank failed, vanished, or is waiting for something else."""


@lru_cache(maxsize=256)
def _code(point: str) -> int:
    return zlib.crc32(point.encode())


def outside_inference() -> AbstractContextManager[Any]:
    """For making tensors that gloo fills. It writes from its own thread, which is never in inference mode."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


class Channel:
    """This rank's line to the others. With one rank it has no group and every call returns at once."""

    def __init__(self, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        self.rank, self.size, self.device, self.timeout = rank, size, device, timeout
        self.serve: Callable[[Words], None] | None = None
        self.bytes_sent = 0
        self.waiter = Waiter()
        # Bit masks. Every header carries the first; the second is the same on all ranks between two exchanges.
        self.own_signals = self.shared_signals = 0
        self._settled: BaseException | None = None  # the last exception that all ranks already know of
        self._exchanging = False  # stays set if an exception cuts an exchange short
        self._connections = Connections.get(timeout) if size > 1 else None
        self._group: Any = self._connections and self._connections.control
        self._headers = Headers(self._group, rank, size, header_length(size))

    @property
    def broken(self) -> bool:
        return self._connections is not None and self._connections.closed

    @property
    def is_mid_exchange(self) -> bool:
        """Whether the others expect more of an exchange from this rank, which therefore cannot start another."""
        return self._exchanging or self._headers.under_way

    def watching(self) -> AbstractContextManager[None]:
        """See Note [Freeing blocked ranks]."""
        return nullcontext() if self._connections is None else self._connections.watching()

    def ask(self, words: Words) -> Words:
        """Open a round. Returns what each rank asks of this one."""
        codes, heard = self._talk(ASKING, words)
        return self._requests(codes, heard)

    def meet(
        self, point: str, words: Words | None = None, *, oblige: Mapping[str, Callable[[], Any]] | None = None
    ) -> Words:
        """Answer lookups until every rank is at `point`, and return the words that each sent to this one.

        `oblige` names other points at which ranks may stop meanwhile, with this rank's part in what they do there.
        """
        while True:
            codes, heard = self._gather_at(point, words)
            if len(set(codes)) == 1:
                return heard
            duty = next((duty for other, duty in (oblige or {}).items() if _code(other) in codes), None)
            if duty is None:
                self._disagree(point)
            duty()

    def set_out(self, point: str, words: Words) -> None:
        """Send the header of a `meet` that is sure to be this rank's next, so that work can hide its latency."""
        if self.size > 1 and not self.broken:
            self._headers.start(_code(point), self.own_signals, words, self.timeout)

    def meet_or_pass(self, point: str, passed: str) -> bool:
        """Like `meet`, but ranks that oblige `point` from `passed` count as well. Returns whether there were none."""
        codes, _ = self._gather_at(point, None)
        if not set(codes) <= {_code(point), _code(passed)}:
            self._disagree(point)
        return len(set(codes)) == 1

    def vote(self, point: str, value: int) -> list[int]:
        """Every rank's `value`."""
        return [words[0] for words in self.meet(point, [[value]] * self.size)]

    def share(self, point: str, value: Any) -> list[Any]:
        """Every rank's picklable `value`."""
        self.meet(point)
        return self.gather(point, value)

    def gather(self, point: str, value: Any) -> list[Any]:
        """`share`, for ranks that have just met."""
        values = [value] * self.size
        if self.size > 1:
            with self._sending_objects(point):
                dist.all_gather_object(values, value, group=self._group)
        return values

    def collect(self, point: str, value: Any) -> list[Any]:
        """Every rank's `value` on rank 0, and nothing on the others. For ranks that have just met."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            with self._sending_objects(point):
                dist.gather_object(value, values or None, group=self._group)
        return values

    def broadcast(self, point: str, value: Any) -> Any:
        """Rank 0's picklable `value`."""
        self.meet(point)
        values = [value]
        if self.size > 1:
            with self._sending_objects(point):
                dist.broadcast_object_list(values, 0, group=self._group)
        return values[0]

    @contextmanager
    def _sending_objects(self, point: str) -> Iterator[None]:
        self._exchanging = True
        with self.waiting_for(point), outside_inference():
            yield
        self._exchanging = False

    @contextmanager
    def together(self, point: str) -> Iterator[None]:
        """Run local work of any length, and raise on every rank if it fails on one."""
        try:
            yield
        except BaseException as error:
            self.announce(error, self.timeout if isinstance(error, Exception) else _GRACE)
            raise
        self.meet(point)

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """Turn a transport error, which names no rank and no cause, into one that says what is known."""
        try:
            yield
        except RuntimeError as error:
            if self.size == 1 or not is_transport_error(error):
                raise
            raise RankError(self.lose(what)) from error

    def lose(self, what: str) -> str:
        """Give up on the connections. Returns the best explanation there is."""
        assert self._connections is not None
        own = (
            f"Rank {self.rank} lost contact with another rank while waiting for {what}. That rank was killed, or did "
            f"not get there within the strategy's `timeout` ({self.timeout}); its own output may say why."
        )
        return self._connections.close() or own

    def announce(self, error: BaseException, patience: timedelta = _GRACE) -> None:
        """Make the other ranks raise too.

        If all reach a meeting within `patience` they hear it there, and the groups stay usable. Otherwise the
        connections are closed under them: see Note [Freeing blocked ranks].
        """
        if self._connections is None or self.broken or error is self._settled or isinstance(error, RankError):
            return
        self._settled = error
        message = f"Rank {self.rank} failed with {type(error).__name__}: {error}".removesuffix(": ")
        self._connections.post(message)
        if not self.is_mid_exchange:
            with suppress(RuntimeError):
                self._swap_headers(_FAILED, None, patience)
                self._hear_failures(message, patience)
                return
        self._connections.close()

    def _hear_failures(self, own: str | None, patience: timedelta) -> str:
        assert self._connections is not None
        # A header that was sent early does not show that its rank is listening, but a second one does.
        self._swap_headers(_FAILED, None, patience)
        messages, counts = zip(*self.gather(_FAILED, (own, self._connections.collectives)), strict=True)
        if len(set(counts)) > 1:  # on NCCL a rank can get here while its device waits in a collective
            self._connections.close()
        else:
            self._connections.settle()
        return "\n".join(filter(None, messages))

    def _gather_at(self, point: str, words: Words | None) -> tuple[list[int], Words]:
        while True:
            codes, heard = self._talk(point, words)
            if _code(ASKING) not in codes:
                return codes, heard
            assert self.serve is not None
            self.serve(self._requests(codes, heard))

    @staticmethod
    def _requests(codes: list[int], heard: Words) -> Words:
        return [words if code == _code(ASKING) else [] for code, words in zip(codes, heard, strict=True)]

    def _talk(self, point: str, words: Words | None) -> tuple[list[int], Words]:
        if self._connections is None:
            self.shared_signals |= self.own_signals
            return [_code(point)], words or [[]]
        if self.broken:
            raise RankError(
                f"Cannot wait for {point}: an earlier failure closed the connections between the ranks. "
                f"{self.lose(point)}"
            )
        with self.waiting_for(point):
            self._exchanging = True
            headers = self._swap_headers(point, words, self.timeout)
            codes, signals, counts, longest_by_rank = headers[:, :FIXED_WORDS].T.tolist()
            if _code(_FAILED) in codes:
                raise RankError(self._hear_failures(None, self.timeout))
            self.shared_signals = reduce(or_, signals, self.shared_signals)
            length = FIXED_WORDS + max(longest_by_rank)
            if length > self._headers.length:
                longer = Headers(self._group, self.rank, self.size, length)
                headers = self._swap_headers(point, words, self.timeout, longer)
            self._exchanging = False
        heard = headers[:, FIXED_WORDS:length].tolist()
        return codes, [own[:count] for own, count in zip(heard, counts, strict=True)]

    def _swap_headers(
        self, point: str, words: Words | None, timeout: timedelta, headers: Headers | None = None
    ) -> np.ndarray:
        headers = headers or self._headers
        if not headers.under_way:
            headers.start(_code(point), self.own_signals, words, timeout)
        self.bytes_sent += headers.nbytes
        with phase("wait_for_headers"):
            return headers.finish(self.waiter)

    def _disagree(self, point: str) -> NoReturn:
        ranks_at: dict[str, list[int]] = {}
        for rank, other in enumerate(self.gather(point, point)):
            ranks_at.setdefault(other, []).append(rank)
        places = "; ".join(f"ranks {ranks} are waiting for {other}" for other, ranks in ranks_at.items())
        raise RankError(f"The ranks are out of step: {places}. Every rank must make the same collective calls.")


def is_transport_error(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo/" in str(error))
