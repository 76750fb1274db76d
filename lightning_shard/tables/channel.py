"""Meetings: how ranks learn what the others are doing, so that none waits for something that will not come.

Note [Every wait is a meeting]
Before a rank enters a collective, it swaps a fixed-size header with all ranks on a gloo group of its own. The header
says where the rank is: asking for rows, failed, or at a named point such as "the backward pass". A rank at a named
point answers those who ask until nobody does. So ranks may make different lookups and have different numbers of
evaluation batches; one rank's exception is raised on all; and ranks at different points get an error, not a hang.
"""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from lightning_shard.internals import phase
from lightning_shard.tables.threads import Waiter

Words = Sequence[Sequence[int]]  # one list of integers for each rank

ASKING = "the answer to a lookup"
_FAILED = "the other ranks to hear of a failure"
_HEADER_WORDS = 64
_GRACE = timedelta(seconds=10)
_FAILURE_KEY = "lightning_shard/failure"


class RankError(RuntimeError):
    """Another rank failed, vanished, or is waiting for something else."""


@lru_cache(maxsize=256)
def _code(point: str) -> int:
    return zlib.crc32(point.encode())


def outside_inference() -> AbstractContextManager[Any]:
    """For making tensors that gloo fills. It writes from its own thread, which is never in inference mode."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


class _Headers:
    """The memory for one swap of headers at a time.

    A header is: the point, the count of words, the largest count sent to any rank, the words that fit.
    """

    def __init__(self, ranks: int, length: int) -> None:
        self.outgoing, self.incoming = np.zeros((2, ranks, length), dtype=np.int64)
        self._room = length - 3
        with outside_inference():
            self._tensors = torch.from_numpy(self.incoming), torch.from_numpy(self.outgoing)
        self._options = dist.AllToAllOptions()

    def send(self, group: Any, point: str, words: Words | None, timeout: timedelta) -> Any:
        if words is None:
            self.outgoing[:, :3] = _code(point), 0, 0
        else:
            code, longest = _code(point), max(map(len, words))
            for rank, message in enumerate(words):
                header = [code, len(message), longest, *message[: self._room]]
                self.outgoing[rank, : len(header)] = header
        self._options.timeout = timeout
        return group.alltoall_base(*self._tensors, [], [], self._options)


class Channel:
    """This rank's line to the others. With one rank it has no group and every call returns at once."""

    _control_groups: ClassVar[dict[Any, Any]] = {}

    def __init__(self, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        self.rank, self.size, self.device, self.timeout = rank, size, device, timeout
        self.serve: Callable[[Words], None] | None = None
        self.bytes_sent = 0
        self.waiter = Waiter()
        self._settled: BaseException | None = None  # the last exception that all ranks already know of
        self.broken, self._cause = False, ""
        self._group: Any = None
        self._headers = _Headers(size, _HEADER_WORDS)
        self._under_way: Any = None
        if size > 1:
            if dist.group.WORLD not in self._control_groups:
                self._control_groups.clear()
                self._control_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timeout)
            self._group = self._control_groups[dist.group.WORLD]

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
            self._under_way = self._headers.send(self._group, point, words, self.timeout)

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
            with self.waiting_for(point), outside_inference():
                dist.all_gather_object(values, value, group=self._group)
        return values

    @contextmanager
    def together(self, point: str) -> Iterator[None]:
        """Run local work of any length, and raise on every rank if it fails on one."""
        try:
            yield
        except Exception as error:
            self.announce(error, self.timeout)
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
        self.broken = True
        self._cause = (
            f"Rank {self.rank} lost contact with another rank while waiting for {what}. That rank was killed, or did "
            f"not get there within the strategy's `timeout` ({self.timeout}); its own output may say why."
        )
        with suppress(RuntimeError):
            store = self._group.get_group_store()
            if store.check([_FAILURE_KEY]):
                self._cause = store.get(_FAILURE_KEY).decode()
        return self._cause

    def announce(self, error: BaseException, patience: timedelta = _GRACE) -> None:
        """Make the other ranks raise too.

        Ranks that reach a meeting within `patience` hear it there, and the groups stay usable. Otherwise they may be
        stuck in a collective that is not ours, such as DDP's: the message is left in the store and the connections
        are closed under them.
        """
        if self.size == 1 or self.broken or error is self._settled or isinstance(error, RankError):
            return
        self._settled = error
        message = f"Rank {self.rank} failed with {type(error).__name__}: {error}".removesuffix(": ")
        with suppress(RuntimeError):
            self._group.get_group_store().set(_FAILURE_KEY, message)
            if self._under_way is None:  # otherwise the others have been told to expect something else
                self._swap_headers(_FAILED, None, patience)
                self._hear_failures(message, patience)
                return
        self._cause = message
        self._hang_up()

    def _hear_failures(self, own: str | None, patience: timedelta) -> str:
        # A header that was set out early does not show that its rank is listening, but a second one does.
        self._swap_headers(_FAILED, None, patience)
        if own is not None:
            self._group.get_group_store().delete_key(_FAILURE_KEY)
        return "\n".join(filter(None, self.gather(_FAILED, own)))

    def _hang_up(self) -> None:
        self.broken = True
        with suppress(RuntimeError):
            if dist.get_backend() == "gloo":  # gloo has no abort, but it closes its sockets when a wait times out
                never = torch.empty(1, device="cpu")
                work = dist.irecv(never, (self.rank + 1) % self.size, tag=_code(_FAILED) >> 1)
                assert work is not None
                work.wait(timedelta(milliseconds=1))
            else:
                self._control_groups.clear()
                dist.group.WORLD.abort()  # type: ignore[union-attr]
        time.sleep(1)  # the store may live in this process, and the others have yet to read it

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
        if self.size == 1:
            return [_code(point)], words or [[]]
        if self.broken:
            raise RankError(
                f"Cannot wait for {point}: an earlier failure closed the connections between the ranks. {self._cause}"
            )
        with self.waiting_for(point):
            headers = self._swap_headers(point, words, self.timeout)
            codes, counts, longest_by_rank = headers[:, :3].T.tolist()
            if _code(_FAILED) in codes:
                raise RankError(self._hear_failures(None, self.timeout))
            length = 3 + max(longest_by_rank)
            if length > _HEADER_WORDS:
                headers = self._swap_headers(point, words, self.timeout, _Headers(self.size, length))
        return codes, [heard[:count] for heard, count in zip(headers[:, 3:length].tolist(), counts, strict=True)]

    def _swap_headers(
        self, point: str, words: Words | None, timeout: timedelta, headers: _Headers | None = None
    ) -> np.ndarray:
        headers = headers or self._headers
        work, self._under_way = self._under_way or headers.send(self._group, point, words, timeout), None
        with phase("wait_for_headers"):
            self.waiter.wait(work)
        self.bytes_sent += headers.outgoing[1:].nbytes
        return headers.incoming

    def _disagree(self, point: str) -> NoReturn:
        ranks_at: dict[str, list[int]] = {}
        for rank, other in enumerate(self.gather(point, point)):
            ranks_at.setdefault(other, []).append(rank)
        places = "; ".join(f"ranks {ranks} are waiting for {other}" for other, ranks in ranks_at.items())
        raise RankError(f"The ranks are out of step: {places}. Every rank must make the same collective calls.")


def is_transport_error(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo/" in str(error))
