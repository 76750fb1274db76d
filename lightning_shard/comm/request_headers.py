"""The headers with which a rank asks the others for something. See Note [Headers come before collectives]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

LOOKUP_PRIORITY = 1  # on the scale of `RequestHeader.priority`


class RouteSize(NamedTuple):
    """What one route of a round has for one owner."""

    label: int  # names the store and the kind of route, in the same way on every rank
    keys: int  # that the owner gets
    rows: int  # that it returns


class LookupHeader(NamedTuple):
    """Opens a round of lookups."""

    routes: Sequence[RouteSize]


class RequestHeader(NamedTuple):
    """Asks for a computation with whole tables. See Note [Requests take turns]."""

    priority: int
    digest: int  # of the request. Ranks whose digests are all equal need not send the request itself
    released: Sequence[int]  # the numbers of the stored arrays that this rank no longer refers to
