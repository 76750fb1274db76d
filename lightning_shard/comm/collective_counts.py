"""Whether the ranks have started the same collectives, the user's included.

Note [Answers avoid pending collectives]
A rank that reads a table alone needs the others to answer, and they may have gone on to a collective that it has yet to
start. If that blocks them, they send no header: see Note [Freeing blocked ranks]. If it does not, they arrive with the
collective pending, and the answer's data would be paired with it. So each header carries a count of collectives. Where
the counts differ, gloo sends the data on the control group. On NCCL the device already waits, so all ranks raise.
"""

from __future__ import annotations

import dis
import os
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from lightning_shard import compat
from lightning_shard.tensors import devices

_TORCH = os.path.dirname(torch.__file__) + os.sep


class Counts(NamedTuple):
    """The collectives that one rank has started, by the names of the groups that it is in."""

    meetings: int  # how often all ranks have been at one point
    total: dict[str, int]
    recent: dict[str, int]  # since the last such time

    def ahead_of(self, other: Counts) -> list[str]:
        """The groups on which this rank has started a collective that the other has not.

        Neither count would do alone. Sends and receives add to the totals of some ranks only, and ranks may start one
        asynchronous collective on either side of a meeting.
        """
        if self.meetings != other.meetings:
            return []
        shared = [name for name in self.total if name in other.total]
        return [
            name for name in shared if self.total[name] > other.total[name] and self.recent[name] > other.recent[name]
        ]


class CollectiveCounter:
    """Counts this rank's collectives on every process group that it is in."""

    def __init__(self, data: ProcessGroup, control: ProcessGroup) -> None:
        self._data = data
        self._control = control
        self._stalls: dict[str, bool] = {}  # by the group's name: see `stalls_device`
        self._last_meeting: tuple[int, dict[str, int]] = (0, {})  # one value, since another thread reads it
        self.at_header = self.now()

    def groups(self) -> dict[str, ProcessGroup]:
        """Without the control group, whose collectives are the headers themselves."""
        if self._data is self._control:  # between runs, when no user's collective shares the data's group
            return {}
        return {name: group for group, name in compat.process_groups() if group is not self._control}

    def now(self) -> Counts:
        meetings, earlier = self._last_meeting
        total = {name: compat.collectives_started(group) for name, group in self.groups().items()}
        recent = {name: count - earlier.get(name, 0) for name, count in total.items()}
        return Counts(meetings, total, recent)

    def count_for_header(self) -> int:
        """A count that is equal on all ranks, unless one has a pending collective that would hold up the data."""
        self.at_header = self.now()
        total = 0
        for name, count in self.at_header.recent.items():
            if count and (name == self._data.group_name or self.stalls_device(name)):
                total += count
        return total

    def note_meeting(self) -> None:
        """The last header found all ranks at one point."""
        self._last_meeting = self.at_header.meetings + 1, self.at_header.total

    def stalls_device(self, name: str) -> bool:
        """Whether a pending collective on this group holds up all later work on the device, as NCCL's do."""
        if name not in self._stalls:
            group = self.groups().get(name)
            self._stalls[name] = group is not None and dist.get_backend(group) != "gloo"
        return self._stalls[name] or (devices.simulated and name == self._data.group_name)


def uneven_groups(counts: Sequence[Counts]) -> set[str]:
    """Those on which any of these ranks is ahead of another."""
    distinct = {repr(own): own for own in counts}.values()
    return {name for own in distinct for other in distinct for name in own.ahead_of(other)}


def place_of_wait(thread: int) -> tuple[FrameType, int] | None:
    """The thread's frame and instruction, if it may be waiting for a collective: inside torch, or at `work.wait()`."""
    frame = compat.current_frames().get(thread)
    if frame is None:
        return None
    instruction = frame.f_lasti
    if frame.f_code.co_filename.startswith(_TORCH):
        return frame, instruction
    earlier = [step for step in dis.get_instructions(frame.f_code) if step.offset <= instruction]
    on_its_line = [step for step in earlier if step.positions and step.positions.lineno == frame.f_lineno]
    return (frame, instruction) if any(step.argval == "wait" for step in on_its_line) else None
