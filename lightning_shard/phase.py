"""What a rank is doing. The runtime owns one `Phases`, and the layers below it read it.

A run is always in one *state*, which it leaves only along `_NEXT`. Within a state it opens *activities*, which nest:
under automatic optimization, for instance, STEPPING holds FORWARD, which holds a ROUND.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum


class Phase(Enum):
    __hash__ = object.__hash__  # Enum's own runs in Python

    # States
    IDLE = "no Trainer is running"
    CONNECTED = "the ranks have connected and the run has not taken the tables over"
    RESTORING = "a checkpoint is being restored"
    BETWEEN_STEPS = "the run is between batches"
    IN_BATCH = "a training batch is running"
    UPDATED = "a batch has updated the weights and has not been counted yet"
    ENDING = "the run's last hooks are running"
    FAILED = "the run has failed"
    # Activities
    BUILDING_OPTIMIZERS = "the optimizers are being built"
    EVALUATING = "an evaluation batch and its hooks are running"
    FORWARD = "a step is running"
    ROUND = "rows are being exchanged"
    BACKWARD = "a backward pass and its hooks are running"
    AUTOGRAD = "gradients are being computed and sent"
    STEPPING = "an optimizer is stepping"
    UPDATING = "an optimizer is writing to the shards"
    SHARDS = "code is working on this rank's shards"
    CALLING = "a module that holds a table is being called"
    PLACING = "the tables are being placed"
    READING = "the tables are being saved, gathered or planned"


_NEXT = {
    Phase.IDLE: {Phase.CONNECTED},
    Phase.CONNECTED: {Phase.RESTORING, Phase.BETWEEN_STEPS, Phase.FAILED, Phase.IDLE},
    Phase.RESTORING: {Phase.BETWEEN_STEPS, Phase.IN_BATCH, Phase.FAILED, Phase.IDLE},
    Phase.BETWEEN_STEPS: {Phase.IN_BATCH, Phase.RESTORING, Phase.ENDING, Phase.FAILED, Phase.IDLE},
    Phase.IN_BATCH: {Phase.UPDATED, Phase.BETWEEN_STEPS, Phase.FAILED, Phase.IDLE},
    Phase.UPDATED: {Phase.BETWEEN_STEPS, Phase.FAILED, Phase.IDLE},
    Phase.ENDING: {Phase.FAILED, Phase.IDLE},
    Phase.FAILED: {Phase.IDLE},
}
# In these, a table's parameter shows this rank's shard and not the whole table.
_ON_SHARDS = {Phase.BUILDING_OPTIMIZERS, Phase.UPDATING, Phase.SHARDS, Phase.PLACING, Phase.READING}
_NEVER_INSIDE = {
    Phase.FORWARD: (Phase.ROUND, Phase.PLACING),
    Phase.ROUND: (Phase.ROUND, Phase.PLACING),
    Phase.BACKWARD: (Phase.ROUND, Phase.PLACING),
    Phase.STEPPING: (Phase.ROUND, Phase.PLACING),
    Phase.PLACING: (Phase.ROUND, Phase.PLACING, Phase.FORWARD, Phase.EVALUATING, Phase.BACKWARD),
}


class Phases:
    def __init__(self) -> None:
        self.state = Phase.IDLE
        self.torn_in: Phase | None = None  # RESTORING or UPDATED, if a failure left that unfinished
        self.activities: list[Phase] = []
        self.innermost: Phase | None = None  # of those, apart from rounds
        self.on_change: Callable[[], None] | None = None  # of the state or the activities, apart from rounds

    def __contains__(self, activity: Phase) -> bool:
        return activity in self.activities

    @property
    def is_running(self) -> bool:
        return self.state not in (Phase.IDLE, Phase.CONNECTED, Phase.ENDING)

    @property
    def is_served(self) -> bool:
        """Whether the other ranks answer lookups and requests that they do not make themselves."""
        return self.state not in (Phase.IDLE, Phase.CONNECTED, Phase.FAILED)

    @property
    def in_step(self) -> bool:
        return Phase.FORWARD in self.activities or Phase.EVALUATING in self.activities

    @property
    def shows_shards(self) -> bool:
        return self.innermost in _ON_SHARDS

    def move_to(self, state: Phase) -> None:
        if state is not self.state and state not in _NEXT[self.state]:
            raise RuntimeError(_refusal(state, self.state))
        if state is Phase.FAILED and self.state in (Phase.RESTORING, Phase.UPDATED):
            self.torn_in = self.state
        self.state = state
        self._notify()

    def entering(self, activity: Phase) -> AbstractContextManager[None]:
        return _Entering(self, activity)

    def begin(self, activity: Phase) -> None:
        """`entering`, for an activity that ends in another function."""
        for outer in self.activities:
            if outer in _NEVER_INSIDE.get(activity, ()):
                raise RuntimeError(_refusal(activity, outer))
        self.activities.append(activity)
        if activity is not Phase.ROUND:
            self._notify()

    def end(self, activity: Phase) -> None:
        """Does nothing unless it is the innermost."""
        if self.activities[-1:] == [activity]:
            self.activities.pop()
            self._notify()

    def _notify(self) -> None:
        self.innermost = None
        for activity in self.activities:
            if activity is not Phase.ROUND:
                self.innermost = activity
        if self.on_change is not None:
            self.on_change()


class _Entering:
    """A class, since a generator's context costs several times as much, and a step enters many."""

    def __init__(self, phases: Phases, activity: Phase) -> None:
        self._phases, self._activity = phases, activity

    def __enter__(self) -> None:
        self._depth = len(self._phases.activities)
        try:
            self._phases.begin(self._activity)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        left = self._phases.activities[self._depth :]
        del self._phases.activities[self._depth :]  # with any that an exception has left open inside it
        if left != [Phase.ROUND]:
            self._phases._notify()


def _refusal(wanted: Phase, present: Phase) -> str:
    return (
        f"The strategy cannot enter {wanted.name} while {present.value}. Was the Trainer or the strategy called from "
        "a hook or a signal handler at that point?"
    )
