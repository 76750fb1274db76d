"""How ranks learn what the others are doing, so that none waits in vain.

Note [Headers come before collectives]
Before a rank enters a collective, it exchanges a small header with all ranks, apart from the data. The header
says where the rank is: asking for something, failed, or at a named point such as "the backward pass". A rank at a named
point answers those who ask until nobody does. So ranks may make different lookups and have different numbers of
evaluation batches; one rank's exception is raised on all; and ranks at different points get an error, not a hang.

Note [A step takes four headers]
User code may read a table on one rank, so each stretch of it ends in a header before the ranks do what they cannot
undo: start a round, enter the dense gradients' reduction, or update their rows. The fourth follows autograd, which
alone decides which lookups get gradients. Every rank needs that on the host, to size the all-to-all and to know which
`.grad` is None. Sent with the gradients, it would cost a wait for the device.

Note [A step never loops over the ranks]
A loop in Python over a thousand ranks costs more than the rest of a round. So sizes by rank stay in arrays and lists
that are handled whole, and headers that are equal are decoded once. `tests/comm/test_scaling.py` holds that.

A `Channel` asks and answers. One exchange is in `header_exchange.py`, the order of answers in `turns.py`, the way of an
exception in `failures.py`, and the collectives of objects in `objects.py`.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import NamedTuple, TypeVar

import numpy as np

from lightning_shard.comm import objects
from lightning_shard.comm.connections import Connections
from lightning_shard.comm.encoding import Header, encode
from lightning_shard.comm.failures import GRACE, FailureReporter
from lightning_shard.comm.fork_memory import refuse_if_withheld
from lightning_shard.comm.header_exchange import ReceivedHeaders, exchange_once, has_pending_collectives
from lightning_shard.comm.headers import Contents
from lightning_shard.comm.link import Link, RankError, WaitingFor, point_code
from lightning_shard.comm.mesh import Mesh
from lightning_shard.comm.request_headers import RequestHeader, RouteSizes, encode_routes
from lightning_shard.comm.turns import ASKING_CODES, GATHERING, LOOKING_UP, REQUESTING, Turn, asked_routes, next_turn

OTHER_THREAD = (
    "While the Trainer runs, only its own thread can use a sharded table, or a tensor derived from one. Give other "
    "threads an ordinary tensor, such as `torch.tensor(weight)`."
)
_NOTHING = nullcontext()
_NO_CONTENTS = Contents()

T = TypeVar("T")
Duties = Mapping[str, Callable[[], object]]  # for each point, a function that joins the ranks which wait there


class JointWrite(NamedTuple):
    """A change to a table that every rank must make."""

    digest: int  # equal on ranks that are at the same write
    description: str


class Channel:
    """This rank's communicator. With one rank it has no group and every call returns at once."""

    is_standby = False  # see Note [Answering between runs]

    def __init__(self, mesh: Mesh, polls: bool = True, connections: Connections | None = None) -> None:
        if mesh.size > 1 and connections is None:
            connections = Connections.get(mesh)
        self.mesh = mesh
        self.link = Link(mesh, connections if mesh.size > 1 else None, polls)
        # For one turn this may be another group: see Note [Answers avoid pending collectives].
        self.data_group = mesh.data_group
        self._failures = FailureReporter(self.link)

        # `LookupEngine.connect` and `Service.connect` set these to their own `_serve`. The second returns the ranks
        # whose requests it has served.
        self.serve_lookups: Callable[[Sequence[RouteSizes]], None] | None = None
        self.serve_requests: Callable[[Mapping[int, RequestHeader]], Collection[int]] | None = None
        self._is_serving_requests = False
        self.serve_block: Callable[[int], None] | None = None  # joins the all-gather of a dense block under FSDP2

        self.clock = 0  # the steps and batches that this rank has begun or ended since all were at one point
        self.turn = (0, 0)  # the same on all ranks: how often they were at one point, and the clock being served
        self.own_signals = 0  # a bit mask that every header carries
        self.shared_signals = 0  # the union of those, which is the same on all ranks between two exchanges

        self._process = os.getpid()
        self.thread: int | None = None  # the only one that may ask, once a model uses the channel

    @property
    def bytes_sent(self) -> int:
        return self.link.bytes_sent

    # Asking the other ranks

    def session(self, write: JointWrite | None = None) -> AbstractContextManager[None]:
        """Around a lookup or a request. During a run the others answer from their next header, so it only checks."""
        self.refuse_forked_process()
        if self.mesh.size > 1 and self.thread not in (None, threading.get_ident()):
            raise RuntimeError(OTHER_THREAD)
        return _NOTHING

    def refuse_forked_process(self) -> None:
        if self.mesh.size > 1 and os.getpid() != self._process:
            raise RuntimeError(
                "A sharded table, or a tensor derived from one, cannot be used in a forked process such as a "
                "DataLoader's worker, which has no connection to the other ranks. Give it an ordinary tensor, such as "
                "`torch.tensor(weight)`, or use `num_workers=0`."
            )
        refuse_if_withheld()

    def pausing_answers(self) -> AbstractContextManager[None]:
        """Around a change to this rank's shards that no other rank takes part in."""
        return _NOTHING

    def open_round(self, routes: Sequence[RouteSizes], where: str | None = None) -> list[RouteSizes]:
        """Open a round. Returns what the ranks ask of this one. `where` is the user's line, if it may ask alone."""
        contents = Contents(columns=encode_routes(routes))
        while True:
            received = self._ask(LOOKING_UP, contents, where)
            turn = self._begin_turn(received)
            if self.mesh.rank in turn.lookup_ranks:
                return asked_routes(turn, received)
            self._serve(turn, received)

    def request(self, header: RequestHeader, where: str) -> None:
        """Return once `serve_requests` has served this rank."""
        contents = Contents(encode(header))
        while True:
            received = self._ask(REQUESTING, contents, where)
            served_ranks = self._serve(self._begin_turn(received), received)
            if self.mesh.rank in served_ranks:
                return

    def open_all_gather(self, block: int, where: str | None) -> None:
        """Return once every rank is about to all-gather that dense block, for itself or through `serve_block`."""
        contents = Contents([block])
        while True:
            received = self._ask(GATHERING, contents, where)
            turn = self._begin_turn(received)
            if turn.block == block:
                return
            self._serve(turn, received)

    def _ask(self, point: str, contents: Contents, where: str | None) -> ReceivedHeaders:
        if where is None or self.link.connections is None:
            return self._exchange(point, contents)
        # Only the header is watched. While a request is served, the others may rightly wait for this rank's part.
        with self.link.connections.asking(self._complaint(f"at {where}")):
            return self._exchange(point, contents)

    def _complaint(self, where: str) -> str:
        return (
            f"Rank {self.mesh.rank} uses a sharded table {where} and needs the other ranks to answer, but they are "
            "waiting for it in a collective that the strategy does not know of. Use `trainer.strategy.barrier()`, "
            "`broadcast` or `all_gather` there, which keep answering, or run that line on every rank."
        )

    # Waiting for all ranks to reach a point

    def exchange_headers(self, point: str, *, join_meanwhile: Duties | None = None) -> None:
        """Wait until every rank is at `point`, and answer those that ask meanwhile.

        `join_meanwhile` has other points at which ranks may be, and for each a function that joins them there.
        """
        self._meet(point, _NO_CONTENTS, join_meanwhile or {})

    def are_all_at(self, point: str, others: Iterable[str]) -> bool:
        """`exchange_headers`, where ranks may also wait at one of the `others`. Returns whether none does."""
        points = self._serve_until_none_asks(point, _NO_CONTENTS).points
        allowed = {point_code(name) for name in (point, *others)}
        if not points <= allowed:
            raise self._out_of_step(point)
        return len(points) == 1

    def all_gather_headers(self, point: str, header: Header) -> list[Header]:
        """`exchange_headers`, with the same contents for every rank. Returns each rank's."""
        return self._meet(point, Contents(encode(header)), {}).decode_each(type(header), slice(None))

    def distinct_headers(self, point: str, header: Header) -> list[Header]:
        """`all_gather_headers` without the repeats, which mostly leaves one."""
        return self._meet(point, Contents(encode(header)), {}).decode_distinct(type(header))

    def all_to_all_words(self, point: str, contents: Contents) -> np.ndarray:
        """`exchange_headers`, with contents for each rank. Returns each one's for this rank, as [ranks, words]."""
        return self._meet(point, contents, {}).contents

    def all_gather_int(self, point: str, value: int) -> list[int]:
        """Every rank's `value`."""
        return self.all_to_all_words(point, Contents([value]))[:, 0].tolist()

    def all_gather_object(self, point: str, value: T) -> list[T]:
        """Every rank's picklable `value`."""
        self.exchange_headers(point)
        return self.all_gather_unannounced(point, value)

    def broadcast_object(self, point: str, value: T) -> T:
        """Rank 0's picklable `value`."""
        self.exchange_headers(point)
        return objects.broadcast(self.link, point, value)

    def all_gather_unannounced(self, point: str, value: T) -> list[T]:
        """`all_gather_object`, for ranks that have just exchanged a header."""
        return objects.all_gather(self.link, point, value)

    def gather_unannounced(self, point: str, value: T) -> list[T]:
        """Every rank's `value` on rank 0, and nothing on the others. For ranks that have just exchanged a header."""
        return objects.gather(self.link, point, value)

    def _meet(self, point: str, contents: Contents, duties: Duties) -> ReceivedHeaders:
        while True:
            received = self._serve_until_none_asks(point, contents)
            if len(received.points) == 1:
                return received
            due = [duty for other, duty in duties.items() if point_code(other) in received.points]
            if not due:
                raise self._out_of_step(point)
            due[0]()

    def _out_of_step(self, point: str) -> RankError:
        """A collective."""
        ranks_at: dict[str, list[int]] = {}
        for rank, other in enumerate(self.all_gather_unannounced(point, point)):
            ranks_at.setdefault(other, []).append(rank)
        places = "; ".join(f"ranks {ranks} are waiting for {other}" for other, ranks in ranks_at.items())
        return RankError(f"The ranks are out of step: {places}. Every rank must make the same collective calls.")

    # Answering

    def _serve_until_none_asks(self, point: str, contents: Contents) -> ReceivedHeaders:
        received = self._exchange(point, contents)
        while not ASKING_CODES.isdisjoint(received.points):
            self._serve(self._begin_turn(received), received)
            received = self._exchange(point, contents)
        if len(received.points) == 1 and not self._is_serving_requests:  # all ranks have caught up
            self.clock = 0
            self.turn = (self.turn[0] + 1, 0)
            if self.link.connections is not None:
                self.link.connections.counter.note_meeting()
        return received

    def _exchange(self, point: str, contents: Contents) -> ReceivedHeaders:
        received = exchange_once(self.link, point, contents, self.clock, self.own_signals)
        self.shared_signals |= received.signals
        self.data_group = self.mesh.data_group
        if received.has_uneven_collectives and not ASKING_CODES.isdisjoint(received.points):
            assert self.link.connections is not None
            complaint = self.link.connections.question
            if complaint is None and point in (LOOKING_UP, GATHERING):
                complaint = self._complaint("in its step")
            if has_pending_collectives(self.link, point, complaint):
                self.data_group = self.mesh.control_group
        return received

    def _begin_turn(self, received: ReceivedHeaders) -> Turn:
        turn = next_turn(received)
        if turn.clock is not None:
            self.turn = (self.turn[0], turn.clock)
        return turn

    def _serve(self, turn: Turn, received: ReceivedHeaders) -> Collection[int]:
        """Returns the ranks whose requests were served."""
        assert self.serve_lookups is not None and self.serve_requests is not None
        if turn.lookup_ranks:
            self.serve_lookups(asked_routes(turn, received))
            return ()
        if turn.block is not None:
            assert self.serve_block is not None
            self.serve_block(turn.block)
            return ()
        self._is_serving_requests = True
        try:
            return self.serve_requests(turn.requests)
        finally:
            self._is_serving_requests = False

    # Failures

    @property
    def broken(self) -> bool:
        """Whether a failure has closed the connections."""
        return self.link.broken

    @property
    def is_mid_exchange(self) -> bool:
        """Whether the others expect more of an exchange from this rank, which therefore cannot start another."""
        return self.link.is_mid_exchange

    def watching(self) -> AbstractContextManager[None]:
        """Around a run. See Note [Freeing blocked ranks]."""
        return _NOTHING if self.link.connections is None else self.link.connections.watching()

    def waiting_for(self, what: str) -> AbstractContextManager[None]:
        """Around a collective. Turns a transport error into a `RankError` that says what is known of the cause."""
        return WaitingFor(self.link, what)

    def is_lost_contact(self, error: BaseException) -> bool:
        return self.link.is_lost_contact(error)

    def explain_or_report(self, error: BaseException) -> None:
        """For the error that ends a run. If it only follows from another rank's failure, it is given that cause."""
        self._failures.explain_or_report(error)

    def report_failure(self, error: BaseException, patience: timedelta = GRACE) -> None:
        """Make the other ranks raise too. They have `patience` to reach a header exchange."""
        self._failures.report(error, patience)

    @contextmanager
    def raising_on_all(self, point: str) -> Iterator[None]:
        """Run local work of any length, and raise on every rank if it fails on one."""
        try:
            yield
        except Exception as error:
            self.report_failure(error, self.mesh.timeout)
            raise
        except BaseException as interrupt:  # the user will not wait for the other ranks' work
            self.report_failure(interrupt)
            raise
        self.exchange_headers(point)

    def leave_failed_run(self) -> None:
        """Wait until all ranks leave, so that no exit makes a launcher kill a rank that is still saving.

        A rank that tries a collective meanwhile, such as a save that the others skipped, gets an error and comes here.
        """
        while not self.broken:
            with suppress(RankError):
                self.exchange_headers("the end of the failed run")
                return
