"""The headers with which a rank asks the others for something. See Note [Headers come before collectives]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LOOKUP_PRIORITY = 1  # on the scale of `RequestHeader.priority`


class RouteSizes(NamedTuple):
    """One route's part of a round's header. It is sent with sizes for each owner, and arrives with each requester's."""

    label: int  # names the store and the kind of route, in the same way on every rank
    keys: list[int]  # that the owner gets
    rows: list[int]  # that it returns


class RequestHeader(NamedTuple):
    """Asks for a computation with whole tables. See Note [Requests take turns]."""

    priority: int
    digest: int  # of the request. Ranks whose digests are all equal need not send the request itself
    released: Sequence[int]  # the numbers of the stored arrays that this rank no longer refers to


def encode_routes(routes: Sequence[RouteSizes]) -> list[list[int]]:
    """As the `columns` of a header's contents."""
    columns: list[list[int]] = []
    for label, keys, rows in routes:
        columns += [label] * len(keys), keys, rows
    return columns


def decode_routes(words: np.ndarray) -> list[RouteSizes]:
    """From [ranks, words], where ranks may list different routes. Returns those that are not empty, by label."""
    columns = words.T.tolist()
    sizes: dict[int, list[list[int]]] = {}
    for labels, keys, rows in zip(columns[0::3], columns[1::3], columns[2::3], strict=False):
        distinct = set(labels)
        for label in distinct:
            if len(distinct) == 1 and label not in sizes:
                sizes[label] = [keys, rows]
            else:
                own = np.where(np.equal(labels, label), [keys, rows], 0)
                sizes[label] = (own + sizes.get(label, 0)).tolist()
    return [RouteSizes(label, keys, rows) for label, (keys, rows) in sorted(sizes.items()) if any(rows) or any(keys)]
