"""Which ranks are answered next, when several ask at once. See Note [Requests take turns]."""

from __future__ import annotations

from typing import NamedTuple

from lightning_shard.comm.encoding import decode
from lightning_shard.comm.header_exchange import ReceivedHeaders
from lightning_shard.comm.link import point_code
from lightning_shard.comm.request_headers import LOOKUP_PRIORITY, LookupHeader, RequestHeader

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

    lookup_ranks: list[int]
    requests: dict[int, RequestHeader]  # by rank
    clock: int | None  # of the earliest request that waits, if any does
    block: int | None = None  # the number of the dense block


def next_turn(received: ReceivedHeaders) -> Turn:
    """The ranks that are furthest behind go first, and among them those with the lowest priority number."""
    lookup_ranks = [rank for rank, point in enumerate(received.points) if point == _LOOKING_UP_CODE]
    gathering_ranks = [rank for rank, point in enumerate(received.points) if point == _GATHERING_CODE]
    if _REQUESTING_CODE not in received.points:
        return _turn_of_readers(received, lookup_ranks, gathering_ranks, None)

    requests = {
        rank: decode(RequestHeader, received.payloads[rank])
        for rank, point in enumerate(received.points)
        if point == _REQUESTING_CODE
    }
    places = {rank: (received.clocks[rank], request.priority) for rank, request in requests.items()}
    first_place = min(places.values())
    clock, _ = first_place
    earlier_lookups = [rank for rank in lookup_ranks if (received.clocks[rank], LOOKUP_PRIORITY) < first_place]
    earlier_gathers = [rank for rank in gathering_ranks if (received.clocks[rank], LOOKUP_PRIORITY) < first_place]
    if earlier_lookups or earlier_gathers:
        return _turn_of_readers(received, earlier_lookups, earlier_gathers, clock)
    return Turn([], {rank: requests[rank] for rank, place in places.items() if place == first_place}, clock)


def _turn_of_readers(
    received: ReceivedHeaders, lookup_ranks: list[int], gathering_ranks: list[int], clock: int | None
) -> Turn:
    """Lookups go first, since the ranks that make them mostly want the same block next."""
    if lookup_ranks:
        return Turn(lookup_ranks, {}, clock)
    return Turn([], {}, clock, block=min(received.payloads[rank][0] for rank in gathering_ranks))


def lookup_headers(turn: Turn, received: ReceivedHeaders) -> list[LookupHeader]:
    """What each rank asks of this one in a round. A rank whose turn it is not asks nothing."""
    headers = [LookupHeader(routes=[])] * len(received.payloads)
    for rank in turn.lookup_ranks:
        headers[rank] = decode(LookupHeader, received.payloads[rank])
    return headers
