"""Which ranks are answered next, when several ask at once. See Note [Requests take turns]."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from lightning_shard.comm.header_exchange import ReceivedHeaders
from lightning_shard.comm.link import point_code
from lightning_shard.comm.request_headers import LOOKUP_PRIORITY, RequestHeader, RouteSizes, decode_routes

# The points in the headers of ranks that ask for something.
LOOKING_UP = "the answer to a lookup"
REQUESTING = "the answer to a read or write of a table's weight"
GATHERING = "the parameters of a block under FSDP2"
_LOOKING_UP_CODE = point_code(LOOKING_UP)
_REQUESTING_CODE = point_code(REQUESTING)
_GATHERING_CODE = point_code(GATHERING)
ASKING_CODES = frozenset({_LOOKING_UP_CODE, _REQUESTING_CODE, _GATHERING_CODE})


class Turn(NamedTuple):
    """A round of lookups, some ranks' requests, or a dense block's all-gather. Every rank computes the same one."""

    lookup_ranks: Sequence[int]
    requests: dict[int, RequestHeader]  # by rank
    clock: int | None  # of the earliest request that waits, if any does
    block: int | None = None  # the number of the dense block


def next_turn(received: ReceivedHeaders) -> Turn:
    """The ranks that are furthest behind go first, and among them those with the lowest priority number."""
    if received.points == {_LOOKING_UP_CODE}:
        return Turn(range(len(received.words)), {}, None)
    lookup_ranks = received.ranks_at(_LOOKING_UP_CODE)
    gathering_ranks = received.ranks_at(_GATHERING_CODE)
    if _REQUESTING_CODE not in received.points:
        return _turn_of_readers(received, lookup_ranks, gathering_ranks, None)

    clocks = received.clocks
    requesting_ranks = received.ranks_at(_REQUESTING_CODE)
    clock = int(clocks[requesting_ranks].min())
    earliest_ranks = requesting_ranks[clocks[requesting_ranks] == clock]
    requests = received.decode_each(RequestHeader, earliest_ranks)
    priorities = list(map(attrgetter("priority"), requests))
    priority = min(priorities)

    is_earlier = clocks <= clock if priority > LOOKUP_PRIORITY else clocks < clock  # [ranks]: if it reads
    earlier_lookups = lookup_ranks[is_earlier[lookup_ranks]]
    earlier_gathers = gathering_ranks[is_earlier[gathering_ranks]]
    if len(earlier_lookups) or len(earlier_gathers):
        return _turn_of_readers(received, earlier_lookups, earlier_gathers, clock)
    by_rank = zip(earliest_ranks.tolist(), requests, strict=True)
    return Turn([], dict(compress(by_rank, map(priority.__eq__, priorities))), clock)


def _turn_of_readers(
    received: ReceivedHeaders, lookup_ranks: np.ndarray, gathering_ranks: np.ndarray, clock: int | None
) -> Turn:
    """Lookups go first, since the ranks that make them mostly want the same block next."""
    if len(lookup_ranks):
        return Turn(lookup_ranks.tolist(), {}, clock)
    return Turn([], {}, clock, block=int(received.contents[gathering_ranks, 0].min()))


def asked_routes(turn: Turn, received: ReceivedHeaders) -> list[RouteSizes]:
    """What the ranks ask of this one in a round. A rank whose turn it is not asks nothing."""
    contents = received.contents
    if len(turn.lookup_ranks) == len(contents):
        return decode_routes(contents)
    asked = np.zeros_like(contents)
    asked[turn.lookup_ranks] = contents[turn.lookup_ranks]
    return decode_routes(asked)
