"""One exchange of headers between all ranks. See Note [Headers come before collectives]."""

from __future__ import annotations

from typing import NamedTuple

from lightning_shard.comm import objects
from lightning_shard.comm.collective_counts import uneven_groups
from lightning_shard.comm.failures import FAILED, share_failures
from lightning_shard.comm.headers import FIXED_WORDS, Headers, Payloads
from lightning_shard.comm.link import Link, RankError, WaitingFor, point_code

# A header's status word has the signals in its lowest bits, then a count of collectives, and then the clock.
_COUNT_SHIFT = 8
_CLOCK_SHIFT = 24
_SIGNAL_MASK = (1 << _COUNT_SHIFT) - 1
_COUNT_MASK = (1 << (_CLOCK_SHIFT - _COUNT_SHIFT)) - 1
_FAILED_CODE = point_code(FAILED)


class ReceivedHeaders(NamedTuple):
    """The lists have an item for each rank."""

    points: list[int]  # where each rank is, as a `point_code`
    payloads: Payloads
    clocks: list[int]  # see `Channel.clock`
    signals: int  # the union of the ranks' bit masks
    has_uneven_collectives: bool  # the ranks may have started different numbers of collectives


def exchange_once(link: Link, point: str, payloads: Payloads | None, clock: int, signals: int) -> ReceivedHeaders:
    """Tell every rank that this one is at `point`. Raises `RankError` if another says that it has failed."""
    if link.connections is None:
        return ReceivedHeaders([point_code(point)], payloads or [[]], [0], signals, False)

    collectives = link.connections.counter.count_for_header() & _COUNT_MASK
    own_status = (clock << _CLOCK_SHIFT) | (collectives << _COUNT_SHIFT) | signals
    with WaitingFor(link, point):
        link.is_mid_exchange = True
        words = link.send_headers(link.headers, point, own_status, payloads, link.mesh.timeout)  # [ranks, length]
        points, statuses, payload_lengths, longest_payloads = words[:, :FIXED_WORDS].T.tolist()
        if _FAILED_CODE in points:
            raise RankError(share_failures(link, None))
        length = FIXED_WORDS + max(longest_payloads)
        if length > link.headers.length:  # a payload did not fit, so all ranks send theirs again
            words = link.send_headers(Headers(link.mesh, length), point, own_status, payloads, link.mesh.timeout)
        link.is_mid_exchange = False

    clocks = []
    counts = set()
    for status in statuses:
        clocks.append(status >> _CLOCK_SHIFT)
        counts.add((status >> _COUNT_SHIFT) & _COUNT_MASK)
        signals |= status & _SIGNAL_MASK
    padded = words[:, FIXED_WORDS:length].tolist()
    received = [payload[:count] for payload, count in zip(padded, payload_lengths, strict=True)]
    return ReceivedHeaders(points, received, clocks, signals, len(counts) > 1)


def has_pending_collectives(link: Link, point: str, complaint: str | None) -> bool:
    """A collective. Whether some ranks have started a gloo collective that others have not.

    If it is one of NCCL's, no rank can be answered, and all raise the `complaint` of a rank that asks.
    See Note [Answers avoid pending collectives].
    """
    connections = link.connections
    assert connections is not None
    reports = objects.all_gather(link, point, (connections.counter.at_header, complaint))
    uneven = sorted(uneven_groups([counts for counts, _ in reports]))
    if not uneven:
        return False
    # A rank knows the back ends only of the groups that it is in, so the ranks pool what they know.
    is_stalled = any(connections.counter.stalls_device(name) for name in uneven)
    if any(objects.all_gather(link, point, is_stalled)):
        message = next(text for _, text in reports if text)
        connections.post(message, groups=uneven)
        connections.close()
        raise RankError(message)
    return True
