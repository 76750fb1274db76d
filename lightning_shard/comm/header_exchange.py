"""One exchange of headers between all ranks. See Note [Headers come before collectives]."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lightning_shard.comm import objects
from lightning_shard.comm.collective_counts import uneven_groups
from lightning_shard.comm.encoding import Header, decode
from lightning_shard.comm.failures import FAILED, share_failures
from lightning_shard.comm.headers import FIXED_WORDS, Contents, Headers
from lightning_shard.comm.link import Link, RankError, WaitingFor, point_code

# A header's status word has the signals in its lowest bits, then a count of collectives, and then the clock.
_COUNT_SHIFT = 8
_CLOCK_SHIFT = 24
_SIGNAL_MASK = (1 << _COUNT_SHIFT) - 1
_COUNT_MASK = (1 << (_CLOCK_SHIFT - _COUNT_SHIFT)) - 1
_FAILED_CODE = point_code(FAILED)
_POINT, _STATUS, _LENGTH = range(FIXED_WORDS)


class ReceivedHeaders(NamedTuple):
    """See Note [A step never loops over the ranks]."""

    words: np.ndarray  # [ranks, words]: each rank's header for this one, with zeros up to the longest
    points: set[int]  # the `point_code` of each place where a rank is
    signals: int  # the union of the ranks' bit masks
    has_uneven_collectives: bool  # the ranks may have started different numbers of collectives

    @property
    def contents(self) -> np.ndarray:
        """[ranks, words]"""
        return self.words[:, FIXED_WORDS:]

    @property
    def clocks(self) -> np.ndarray:
        """[ranks]: see `Channel.clock`."""
        return self.words[:, _STATUS] >> _CLOCK_SHIFT

    def ranks_at(self, code: int) -> np.ndarray:
        return np.flatnonzero(self.words[:, _POINT] == code)

    def decode_each(self, header_class: type[Header], ranks: np.ndarray | slice) -> list[Header]:
        """The headers of these ranks. Equal ones are decoded once."""
        rows = list(map(tuple, self.words[ranks, _LENGTH:].tolist()))
        headers = {row: _decode_row(header_class, row) for row in set(rows)}
        return list(map(headers.__getitem__, rows))

    def decode_distinct(self, header_class: type[Header]) -> list[Header]:
        rows = map(tuple, self.words[:, _LENGTH:].tolist())
        return [_decode_row(header_class, row) for row in dict.fromkeys(rows)]


def _decode_row(header_class: type[Header], row: tuple[int, ...]) -> Header:
    length, *words = row
    return decode(header_class, words[:length])


def exchange_once(link: Link, point: str, contents: Contents, clock: int, signals: int) -> ReceivedHeaders:
    """Tell every rank that this one is at `point`. Raises `RankError` if another says that it has failed."""
    connections = link.connections
    if connections is None:
        code = point_code(point)
        own = [*contents.shared, *[column[0] for column in contents.columns]]
        return ReceivedHeaders(np.array([[code, 0, len(own), *own]], dtype=np.int64), {code}, signals, False)

    collectives = connections.counter.count_for_header() & _COUNT_MASK
    own_status = (clock << _CLOCK_SHIFT) | (collectives << _COUNT_SHIFT) | signals
    with WaitingFor(link, point):
        link.is_mid_exchange = True
        headers = link.headers
        words = link.send_headers(headers, point, own_status, contents, link.mesh.timeout)  # [ranks, length]
        points, statuses, lengths = map(set, words[:, :FIXED_WORDS].T.tolist())
        if _FAILED_CODE in points:
            raise RankError(share_failures(link, None))
        length = FIXED_WORDS + max(lengths)
        if length > headers.length:  # some rank's contents did not fit, so all send theirs again
            words = link.send_headers(Headers(link.mesh, length), point, own_status, contents, link.mesh.timeout)
        connections.longest_header.note(length)
        link.is_mid_exchange = False

    counts = set()
    for status in statuses:
        counts.add((status >> _COUNT_SHIFT) & _COUNT_MASK)
        signals |= status & _SIGNAL_MASK
    return ReceivedHeaders(words[:, :length].copy(), points, signals, len(counts) > 1)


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
