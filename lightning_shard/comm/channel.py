"""Header exchanges: how ranks learn what the others are doing, so that none waits in vain.

Note [Headers come before collectives]
Before a rank enters a collective, it exchanges a small header with all ranks, apart from the data. The header
says where the rank is: asking for something, failed, or at a named point such as "the backward pass". A rank at a named
point answers those who ask until nobody does. So ranks may make different lookups and have different numbers of
evaluation batches; one rank's exception is raised on all; and ranks at different points get an error, not a hang.
"""

from __future__ import annotations

import os
import threading
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import lru_cache, reduce
from operator import or_
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from lightning_shard.comm.asking import LOOKUP_PRIORITY, LookupHeader, RequestHeader
from lightning_shard.comm.connections import Connections
from lightning_shard.comm.encoding import Header, decode, encode
from lightning_shard.comm.forks import refuse_if_withheld
from lightning_shard.comm.headers import FIXED_WORDS, Headers, Payloads, header_length
from lightning_shard.comm.mesh import Mesh
from lightning_shard.comm.order import uneven_groups
from lightning_shard.compat import profiler_label
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tuning import Poller

ASKING = "the answer to a lookup"
_REQUESTING = "the answer to a read or write of a table's weight"
# A header's status word has the signals in its lowest bits, then a count of collectives, and then the clock.
_SIGNAL_BITS, _COUNT_BITS = 8, 16
_FAILED = "the other ranks to hear of a failure"
_GRACE = timedelta(seconds=10)
_NO_SESSION = nullcontext()
OTHER_THREAD = (
    "While the Trainer runs, only its own thread can use a sharded table, or a tensor derived from one. Give other "
    "threads an ordinary tensor, such as `torch.tensor(weight)`."
)
# In the messages of transport errors that are no `DistError`: gloo's, and NCCL's from torch 2.15.
_TRANSPORT_SIGNS = (
    "gloo/",
    "caused pair closure",
    "NCCL communicator was aborted",
    "NCCL Async Error",
    "NCCL operation timed out",
)


Duties = Mapping[str, Callable[[], object]]


class JointWrite(NamedTuple):
    """A change to a table that every rank must make."""

    digest: int  # equal on ranks that are at the same one
    description: str


class RankError(RuntimeError):
    """Another rank failed, vanished, or is waiting for something else."""


@lru_cache(maxsize=256)
def _code(point: str) -> int:
    return zlib.crc32(point.encode())


def outside_inference() -> AbstractContextManager[Any]:
    """For making tensors that gloo fills. It writes from its own thread, which is never in inference mode."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


class Channel:
    """This rank's communicator. With one rank it has no group and every call returns at once."""

    is_standby = False  # see Note [Answering between runs]

    def __init__(self, mesh: Mesh, polls: bool = True, connections: Connections | None = None) -> None:
        self.mesh = mesh
        self.serve_lookups: Callable[[Sequence[LookupHeader]], None] | None = None
        self.serve_requests: Callable[[Mapping[int, RequestHeader]], Collection[int]] | None = None
        self.clock = 0  # the steps and batches that this rank has begun or ended since all were at one point
        self.turn = (0, 0)  # the same on all ranks: how often they were at one point, and the clock being served
        self._clocks, self._is_serving = [0] * mesh.size, False
        self.bytes_sent = 0
        self.poller = Poller(polls)
        # Bit masks. Every header carries the first; the second is the same on all ranks between two exchanges.
        self.own_signals = self.shared_signals = 0
        self._settled: BaseException | None = None  # the last exception that all ranks already know of
        self._exchanging = False  # stays set if an exception cuts an exchange short
        self._announced = ""  # the point of the last header that was sent ahead
        self._connections = (connections or Connections.get(mesh)) if mesh.size > 1 else None
        self.data_group = mesh.data_group  # for one turn it may be another: see Note [Collectives of the user's]
        self._process = os.getpid()
        self.thread: int | None = None  # the only one that may ask, once a model uses the channel
        sockets = self._connections.sockets if self._connections else None
        self._headers = Headers(mesh, header_length(mesh.size), sockets)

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

    def session(self, write: JointWrite | None = None) -> AbstractContextManager[None]:
        """Around a lookup or a request. During a run the others answer from their next header, so it does nothing."""
        self.refuse_forked_process()
        if self.mesh.size > 1 and self.thread not in (None, threading.get_ident()):
            raise RuntimeError(OTHER_THREAD)
        return _NO_SESSION

    def refuse_forked_process(self) -> None:
        if self.mesh.size > 1 and os.getpid() != self._process:
            raise RuntimeError(
                "A sharded table, or a tensor derived from one, cannot be used in a forked process such as a "
                "DataLoader's worker, which has no connection to the other ranks. Give it an ordinary tensor, such as "
                "`torch.tensor(weight)`, or use `num_workers=0`."
            )
        refuse_if_withheld()

    def pausing_answers(self) -> AbstractContextManager[Any]:
        """Around a change to this rank's shards that no other rank takes part in."""
        return _NO_SESSION

    def request_rows(self, headers: Sequence[LookupHeader], where: str | None = None) -> list[LookupHeader]:
        """Open a round. Returns what each rank asks of this one. `where` is the user's line, if it may be alone."""
        payloads = [encode(header) for header in headers]
        while True:
            with self._asking(where):
                codes, received = self._exchange_once(ASKING, payloads)
            looking_up, requesting = self._next_turn(codes, received)
            if self.mesh.rank in looking_up:
                return self._lookups(looking_up, received)
            self._serve_turn(looking_up, requesting, received)

    def request(self, header: RequestHeader, where: str) -> None:
        """Return once `serve_requests` has served this rank."""
        payloads = [encode(header)] * self.mesh.size
        while True:
            with self._asking(where):
                codes, received = self._exchange_once(_REQUESTING, payloads)
            looking_up, requesting = self._next_turn(codes, received)
            if self.mesh.rank in self._serve_turn(looking_up, requesting, received):
                return

    def _asking(self, where: str | None) -> AbstractContextManager[None]:
        """Only around the header. While a request is served, the others may rightly wait for this rank's part."""
        if where is None or self._connections is None:
            return nullcontext()
        return self._connections.asking(self._complaint(f"at {where}"))

    def _complaint(self, where: str) -> str:
        return (
            f"Rank {self.mesh.rank} uses a sharded table {where} and needs the other ranks to answer, but they are "
            "waiting for it in a collective that the strategy does not know of. Use `trainer.strategy.barrier()`, "
            "`broadcast` or `all_gather` there, which keep answering, or run that line on every rank."
        )

    def _next_turn(self, codes: list[int], received: Payloads) -> tuple[list[int], list[int]]:
        """The ranks whose lookups go next, or else those whose requests do."""
        looking_up = [rank for rank, code in enumerate(codes) if code == _code(ASKING)]
        if _code(_REQUESTING) not in codes:
            return looking_up, []
        places = {
            rank: (self._clocks[rank], decode(RequestHeader, received[rank]).priority)
            for rank, code in enumerate(codes)
            if code == _code(_REQUESTING)
        }
        first = min(places.values())
        self.turn = self.turn[0], first[0]
        looking_up = [rank for rank in looking_up if (self._clocks[rank], LOOKUP_PRIORITY) < first]
        if looking_up:
            return looking_up, []
        return [], [rank for rank, place in places.items() if place == first]

    def _serve_turn(self, looking_up: list[int], requesting: list[int], received: Payloads) -> Collection[int]:
        """Returns the ranks whose requests were served."""
        assert self.serve_lookups is not None and self.serve_requests is not None
        if looking_up:
            self.serve_lookups(self._lookups(looking_up, received))
            return ()
        self._is_serving = True
        try:
            return self.serve_requests({rank: decode(RequestHeader, received[rank]) for rank in requesting})
        finally:
            self._is_serving = False

    def exchange_headers(self, point: str, *, join_meanwhile: Duties | None = None) -> None:
        """Wait until every rank is at `point`, and answer those that ask meanwhile.

        `join_meanwhile` has other points at which ranks may be, and for each a function that joins them there.
        """
        self._meet(point, None, join_meanwhile or {})

    def all_gather_headers(self, point: str, header: Header) -> list[Header]:
        """`exchange_headers`, with the same contents for every rank. Returns each rank's."""
        received = self._meet(point, [encode(header)] * self.mesh.size, {})
        return [decode(type(header), payload) for payload in received]

    def all_to_all_headers(self, point: str, headers: Sequence[Header]) -> list[Header]:
        """`exchange_headers`, with contents for each rank. Returns what each has for this one."""
        received = self._meet(point, [encode(header) for header in headers], {})
        return [decode(type(headers[0]), payload) for payload in received]

    def start_all_to_all_headers(self, point: str, headers: Sequence[Header]) -> None:
        """Start the `all_to_all_headers` that is sure to be this rank's next, so that work can hide its latency."""
        if self.mesh.size > 1 and not self.broken:
            self._announced = point
            self._headers.start(_code(point), self._status(), [encode(header) for header in headers], self.mesh.timeout)

    def _meet(self, point: str, payloads: Payloads | None, duties: Duties) -> Payloads:
        while True:
            codes, received = self._serve_until_none_asks(point, payloads)
            if len(set(codes)) == 1:
                return received
            duty = next((duty for other, duty in duties.items() if _code(other) in codes), None)
            if duty is None:
                self._raise_out_of_step(point)
            duty()

    def are_all_at(self, point: str, others: Iterable[str]) -> bool:
        """`exchange_headers`, for a `point` that ranks which wait at one of the `others` join from there."""
        codes, _ = self._serve_until_none_asks(point, None)
        if not set(codes) <= {_code(point), *map(_code, others)}:
            self._raise_out_of_step(point)
        return len(set(codes)) == 1

    def all_gather_int(self, point: str, value: int) -> list[int]:
        """Every rank's `value`."""
        return [integer for (integer,) in self._meet(point, [[value]] * self.mesh.size, {})]

    def all_gather_object(self, point: str, value: Any) -> list[Any]:
        """Every rank's picklable `value`."""
        self.exchange_headers(point)
        return self.all_gather_unannounced(point, value)

    def all_gather_unannounced(self, point: str, value: Any) -> list[Any]:
        """`all_gather_object`, for ranks that have just exchanged a header."""
        values = [value] * self.mesh.size
        if self.mesh.size > 1:
            with self._sending_objects(point):
                dist.all_gather_object(values, value, group=self.mesh.control_group)
        return values

    def gather_unannounced(self, point: str, value: Any) -> list[Any]:
        """Every rank's `value` on rank 0, and nothing on the others. For ranks that have just exchanged a header."""
        values = [value] * self.mesh.size if self.mesh.rank == 0 else []
        if self.mesh.size > 1:
            with self._sending_objects(point):
                dist.gather_object(value, values or None, group=self.mesh.control_group)
        return values

    def broadcast_object(self, point: str, value: Any) -> Any:
        """Rank 0's picklable `value`."""
        self.exchange_headers(point)
        values = [value]
        if self.mesh.size > 1:
            with self._sending_objects(point):
                dist.broadcast_object_list(values, 0, group=self.mesh.control_group)
        return values[0]

    @contextmanager
    def _sending_objects(self, point: str) -> Iterator[None]:
        self._exchanging = True
        with self.waiting_for(point), outside_inference():
            yield
        self._exchanging = False

    @contextmanager
    def raising_on_all(self, point: str) -> Iterator[None]:
        """Run local work of any length, and raise on every rank if it fails on one."""
        try:
            yield
        except BaseException as error:
            self.report_failure(error, self.mesh.timeout if isinstance(error, Exception) else _GRACE)
            raise
        self.exchange_headers(point)

    def waiting_for(self, what: str) -> AbstractContextManager[None]:
        """Turn a transport error, which names no rank and no cause, into one that says what is known."""
        return _Waiting(self, what)

    def is_lost_contact(self, error: BaseException) -> bool:
        if is_transport_error(error):
            return True
        # Once the group has been aborted, whatever else NCCL says follows from that.
        return self.broken and type(error) is RuntimeError and "NCCL" in str(error)

    def close(self, what: str) -> str:
        """Give up on the connections. Returns the best explanation there is."""
        assert self._connections is not None
        own = (
            f"Rank {self.mesh.rank} lost contact with another rank while waiting for {what}. That rank was killed, or "
            f"did not get there within the strategy's `timeout` ({self.mesh.timeout}); its own output may say why."
        )
        return self._connections.close() or own

    def explain_or_report(self, error: BaseException) -> None:
        """For the error that ends a run. If it only follows from another rank's failure, it is given that cause."""
        if self.mesh.size == 1 or error is self._settled or isinstance(error, RankError):
            return
        if self.is_lost_contact(error):
            error.args = (f"{self.close('a collective of DDP or of the module')}\n{error}",)
        elif self.broken and not takes_cpu_path(
            self.mesh.device
        ):  # an aborted NCCL collective returns arbitrary values
            error.add_note(f"The connections between the ranks were closed. {self.close('a collective')}")
        else:
            self.report_failure(error)
        self._settled = error

    def report_failure(self, error: BaseException, patience: timedelta = _GRACE) -> None:
        """Make the other ranks raise too.

        If all reach a header exchange within `patience` they hear it there, and the groups stay usable. Otherwise the
        connections are closed under them: see Note [Freeing blocked ranks].
        """
        if self._connections is None or self.broken or error is self._settled or isinstance(error, RankError):
            return
        self._settled = error
        message = f"Rank {self.mesh.rank} failed with {type(error).__name__}: {error}".removesuffix(": ")
        self._connections.post(message)
        if not self.is_mid_exchange:
            with suppress(RuntimeError):
                self._send_and_wait(_FAILED, None, patience)
                self._hear_failures(message, patience)
                return
        self._connections.close()

    def leave_failed_run(self) -> None:
        """Wait until all ranks leave, so that no exit makes a launcher kill a rank that is still saving.

        A rank that tries a collective meanwhile, such as a save that the others skipped, gets an error and comes here.
        """
        while not self.broken:
            with suppress(RankError):
                self.exchange_headers("the end of the failed run")
                return

    def _hear_failures(self, own: str | None, patience: timedelta) -> str:
        assert self._connections is not None
        # A header that was sent early does not show that its rank is listening, but a second one does.
        self._send_and_wait(_FAILED, None, patience)
        messages, counts = zip(*self.all_gather_unannounced(_FAILED, (own, self._connections.collectives)), strict=True)
        if len(set(counts)) > 1:  # on NCCL a rank can get here while its device waits in a collective
            self._connections.close()
        else:
            self._connections.settle()
        return "\n".join(filter(None, messages))

    def _serve_until_none_asks(self, point: str, payloads: Payloads | None) -> tuple[list[int], Payloads]:
        while True:
            codes, received = self._exchange_once(point, payloads)
            if _code(ASKING) in codes or _code(_REQUESTING) in codes:
                self._serve_turn(*self._next_turn(codes, received), received)
                continue
            if len(set(codes)) == 1 and not self._is_serving:
                self.clock, self.turn = 0, (self.turn[0] + 1, 0)
                if self._connections is not None:
                    self._connections.counter.note_meeting()
            return codes, received

    @staticmethod
    def _lookups(ranks: list[int], received: Payloads) -> list[LookupHeader]:
        """What these ranks ask. The others ask nothing."""
        return [decode(LookupHeader, payload if rank in ranks else []) for rank, payload in enumerate(received)]

    def _status(self) -> int:
        assert self._connections is not None
        count = self._connections.counter.count_for_header() % (1 << _COUNT_BITS)
        return (self.clock << _COUNT_BITS | count) << _SIGNAL_BITS | self.own_signals

    def _exchange_once(self, point: str, payloads: Payloads | None) -> tuple[list[int], Payloads]:
        if self._connections is None:
            self.shared_signals |= self.own_signals
            return [_code(point)], payloads or [[]]
        with self.waiting_for(point):
            self._exchanging = True
            headers = self._send_and_wait(point, payloads, self.mesh.timeout)
            codes, statuses, counts, longest_by_rank = headers[:, :FIXED_WORDS].T.tolist()
            if _code(_FAILED) in codes:
                raise RankError(self._hear_failures(None, self.mesh.timeout))
            self.shared_signals |= reduce(or_, statuses) % (1 << _SIGNAL_BITS)
            self._clocks = [word >> _SIGNAL_BITS + _COUNT_BITS for word in statuses]
            length = FIXED_WORDS + max(longest_by_rank)
            if length > self._headers.length:
                longer = Headers(self.mesh, length)
                headers = self._send_and_wait(point, payloads, self.mesh.timeout, longer)
            self._exchanging = False
        self.data_group = self.mesh.data_group
        is_uneven = len({(word >> _SIGNAL_BITS) % (1 << _COUNT_BITS) for word in statuses}) > 1
        if is_uneven and (_code(ASKING) in codes or _code(_REQUESTING) in codes):
            self._avoid_pending_collectives(point)
        received = headers[:, FIXED_WORDS:length].tolist()
        return codes, [own[:count] for own, count in zip(received, counts, strict=True)]

    def _avoid_pending_collectives(self, point: str) -> None:
        """A collective, before the ranks answer one that asks. See Note [Collectives of the user's]."""
        assert self._connections is not None
        counter, question = self._connections.counter, self._connections.question
        if point == ASKING and question is None:
            question = self._complaint("in its step")
        counts, questions = zip(*self.all_gather_unannounced(point, (counter.at_header, question)), strict=True)
        uneven = sorted(uneven_groups(counts))
        is_stalled = any(map(counter.stalls_device, uneven))
        if uneven and any(self.all_gather_unannounced(point, is_stalled)):  # a rank knows only the groups that it is in
            message = next(filter(None, questions))
            self._connections.post(message, groups=uneven)
            self._connections.close()
            raise RankError(message)
        if uneven:
            self.data_group = self.mesh.control_group

    def _send_and_wait(
        self, point: str, payloads: Payloads | None, timeout: timedelta, headers: Headers | None = None
    ) -> np.ndarray:
        headers = headers or self._headers
        if not headers.under_way:
            headers.start(_code(point), self._status(), payloads, timeout)
        elif point != self._announced:
            raise RuntimeError(f"Cannot wait for {point}: the other ranks have been told to expect {self._announced}.")
        self.bytes_sent += headers.nbytes
        with profiler_label("wait_for_headers"):
            return headers.finish(self.poller)

    def _raise_out_of_step(self, point: str) -> NoReturn:
        ranks_at: dict[str, list[int]] = {}
        for rank, other in enumerate(self.all_gather_unannounced(point, point)):
            ranks_at.setdefault(other, []).append(rank)
        places = "; ".join(f"ranks {ranks} are waiting for {other}" for other, ranks in ranks_at.items())
        raise RankError(f"The ranks are out of step: {places}. Every rank must make the same collective calls.")


class _Waiting(AbstractContextManager[None]):
    def __init__(self, channel: Channel, what: str) -> None:
        self._channel, self._what = channel, what

    def __enter__(self) -> None:
        if self._channel.broken:  # a collective that starts while NCCL is being aborted can kill the process
            cause = self._channel.close(self._what)
            raise RankError(
                f"Cannot wait for {self._what}: an earlier failure closed the connections between the ranks. {cause}"
            )

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, RuntimeError) and self._channel.mesh.size > 1 and self._channel.is_lost_contact(error):
            raise RankError(self._channel.close(self._what)) from error


def is_transport_error(error: BaseException) -> bool:
    if isinstance(error, dist.DistError):
        return True
    return type(error) is RuntimeError and any(sign in str(error) for sign in _TRANSPORT_SIGNS)
