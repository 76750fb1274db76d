"""The status that ranks exchange between runs, and the decisions made from it. See Note [Answering between runs]."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from lightning_shard.comm.channel import JointWrite
from lightning_shard.comm.stall_detector import Stall

WRITE_PATIENCE = 20.0  # seconds for which a write waits while the other ranks neither read nor arrive
WAY_OUT = "To use the model without the other ranks, call `strategy.unshard()` on every rank once the Trainer returns."


class ProgramState(IntEnum):
    RUNNING = 0
    FINISHED = 1  # at the end of the program, and still answering
    FAILED = 2  # it answers no more


class Status(NamedTuple):
    """A rank's header in the exchange before a session."""

    state: ProgramState
    stall: Stall
    collectives: int  # that it has started on the groups of its runs
    model: int  # the number of the model that it asks to use, or 0
    write: int  # the digest of the write that it asks to make, or 0
    dropped: Sequence[int]  # the numbers of the models that it no longer refers to

    @property
    def access(self) -> tuple[int, int]:
        return self.model, self.write

    def waits_for(self, other: Status) -> bool:
        """Whether it is in a collective that `other` has not joined. gloo counts sends too, so counts are no proof."""
        if self.stall == Stall.IN_COLLECTIVE:
            return True
        return self.stall == Stall.ELSEWHERE and self.collectives > other.collectives


@dataclass
class AccessRequest:
    """A thread of the user's waits to read or write the tables of a model."""

    model: int
    write: JointWrite | None  # None for a read
    waiting_since: float = field(default_factory=time.monotonic)  # or since another rank last read
    refusal: str | None = None
    has_begun: bool = False
    answered: threading.Event = field(default_factory=threading.Event)
    done: threading.Event = field(default_factory=threading.Event)


def reason_to_end(statuses: Sequence[Status]) -> str | None:
    """Why the ranks stop answering each other for good, or None if they go on."""
    failed = [rank for rank, status in enumerate(statuses) if status.state == ProgramState.FAILED]
    if failed:
        return f"Ranks {failed} have ended with an error."
    finished = {rank: status for rank, status in enumerate(statuses) if status.state == ProgramState.FINISHED}
    running = [status for status in statuses if status.state == ProgramState.RUNNING]
    if finished:
        furthest = max(finished.values(), key=lambda status: status.collectives)
        if not running or any(status.waits_for(furthest) for status in running):
            return f"Ranks {list(finished)} have ended."
    return None


def refusal_of(request: AccessRequest, own: Status, statuses: Sequence[Status]) -> str | None:
    """Why a write will not be joined by the other ranks, or None if it still may be."""
    assert request.write is not None
    absent = {rank: status for rank, status in enumerate(statuses) if status.access != own.access}
    if any(status.state == ProgramState.FINISHED for status in absent.values()):
        cause = "have reached the end of the program"
    elif all(status.write for status in statuses):
        cause = "are at another write"
    elif any(status.waits_for(own) for status in absent.values()):
        cause = "are waiting in a collective"
    elif time.monotonic() - request.waiting_since > WRITE_PATIENCE:
        cause = f"did not get there within {WRITE_PATIENCE:.0f} s (if they only take longer, put a barrier before it)"
    else:
        return None
    return (
        f"{request.write.description} is a write to a sharded table, which every rank must make once the Trainer has "
        f"returned. Ranks {list(absent)} {cause}, so the table is unchanged. {WAY_OUT}"
    )
