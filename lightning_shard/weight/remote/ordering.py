"""Which request runs next, when the ranks ask for different ones.

Note [Requests take turns]
A rank asks with a header, and the others join from whichever header they reach next, so a rank may ask alone. Of the
requests and lookups that meet in one exchange, the earliest by the ranks' clocks goes first; then reads, lookups and
writes, in that order, because a write that one rank has reached may be one that the others have still to reach. When
all ranks ask the same, as they mostly do, only its digest travels and it runs once.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from lightning_shard.comm.channel import Channel
from lightning_shard.lookup.call_sites import CallSite
from lightning_shard.phase import Phase, Phases
from lightning_shard.weight.remote.encoding import decode
from lightning_shard.weight.remote.requests import Request
from lightning_shard.weight.remote.tiles import WHAT

RequestT = TypeVar("RequestT", bound=Request)


class WriteSite(NamedTuple):
    """Where a write comes from. See Note [One write for all ranks]."""

    call: CallSite
    what: str
    is_repeatable: bool  # it does no harm if one rank makes it after another has


class SharedRequest(NamedTuple, Generic[RequestT]):
    request: RequestT
    askers: list[int]


def group_equal_requests(
    bodies_by_rank: Mapping[int, Sequence[bytes]], own: Mapping[bytes, RequestT], device: torch.device
) -> dict[bytes, SharedRequest[RequestT]]:
    """Each request once, by its encoded body. This rank's `own` are used as they are, for their `Local` values."""
    shared: dict[bytes, SharedRequest[RequestT]] = {}
    for rank, bodies in bodies_by_rank.items():
        for body in dict.fromkeys(bodies):
            if body not in shared:
                shared[body] = SharedRequest(own.get(body) or decode(body, device), [])
            shared[body].askers.append(rank)
    return shared


class WriteOrder:
    """Chooses among the writes at which ranks are waiting, and refuses one that would be made twice."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._turn = channel.turn
        self._absent: dict[WriteSite, set[int]] = {}  # for each write of this turn, the ranks that did not make it

    def choose(self, ranks_at: Mapping[WriteSite, Collection[int]]) -> WriteSite:
        """Ranks that make an extra write are behind the others. They are taken to be the fewer, or the earlier line."""
        site = min(ranks_at, key=lambda site: (len(ranks_at[site]), site.call.line, min(ranks_at[site])))
        if self._turn != self._channel.turn:
            self._turn = self._channel.turn
            self._absent.clear()
        late = sorted(self._absent.get(site, set()).intersection(ranks_at[site]))
        if late:
            raise RuntimeError(
                f"Ranks {late} reached the write to a table at {site.call} after other ranks had made it, "
                "so it would be made twice. Before it, the ranks made different writes. Make each write on every rank, "
                "or call `trainer.strategy.barrier()` after those that only some make."
            )
        if not site.is_repeatable:
            self._absent[site] = set(self._channel.mesh.ranks).difference(ranks_at[site])
        return site


def refuse_stale_replicas(channel: Channel, phases: Phases, table: str, call: CallSite) -> None:
    """A collective, before a write that only some ranks make to a data-parallel table.

    Lookups in such a table wait for no other rank, so a rank that has begun a later forward pass has used old rows.
    """
    _, writers_clock = channel.turn
    lead = channel.clock - writers_clock
    # The clock ticks when a batch begins, and when a forward pass begins and ends. A lead of one tick outside a
    # forward pass is therefore the start of a batch, or the end of the forward pass in which the write was made.
    is_stale = lead > 1 or (lead == 1 and Phase.FORWARD in phases)
    stale = [rank for rank, flag in enumerate(channel.all_gather_int(WHAT, is_stale)) if flag]
    if stale:
        raise RuntimeError(
            f"Only some ranks write to the data_parallel table '{table}' at {call}, and ranks {stale} have begun their "
            "next step with its old values. Make the write on every rank, or call `trainer.strategy.barrier()` after "
            "it."
        )
