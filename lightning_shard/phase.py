"""What a rank is doing. The runtime owns one `Phases`, and the layers below it read it.

A run is always in one *state*, which it leaves only along `_NEXT`. Within a state it opens *activities*, which nest:
under automatic optimization, for instance, STEPPING holds FORWARD, which holds a ROUND.
"""

from __future__ import annotations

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
    EVALUATING = "an evaluation batch and its hooks are running"
    FORWARD = "a forward pass is running"
    ROUND = "rows are being exchanged"
    BACKWARD = "a backward pass and its hooks are running"
    AUTOGRAD = "gradients are being computed and sent"
    STEPPING = "an optimizer is stepping"
    SHARDS = "`local_shards()` is showing this rank's shards"
    PLACING = "the tables are being placed"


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
_NEVER_INSIDE = {
    Phase.FORWARD: (Phase.ROUND, Phase.PLACING),
    Phase.ROUND: (Phase.ROUND, Phase.PLACING),
    Phase.BACKWARD: (Phase.ROUND, Phase.PLACING, Phase.SHARDS),
    Phase.STEPPING: (Phase.ROUND, Phase.PLACING, Phase.SHARDS),
    Phase.PLACING: (Phase.ROUND, Phase.PLACING, Phase.FORWARD, Phase.EVALUATING, Phase.BACKWARD, Phase.SHARDS),
}


class Phases:
    def __init__(self) -> None:
        self.state = Phase.IDLE
        self.torn_in: Phase | None = None  # RESTORING or UPDATED, if a failure left that unfinished
        self.activities: list[Phase] = []

    def __contains__(self, activity: Phase) -> bool:
        return activity in self.activities

    @property
    def is_running(self) -> bool:
        return self.state not in (Phase.IDLE, Phase.CONNECTED, Phase.ENDING)

    @property
    def is_active(self) -> bool:
        """Whether a Trainer has yet to return."""
        return self.state is not Phase.IDLE

    @property
    def in_forward_or_evaluation(self) -> bool:
        return Phase.FORWARD in self.activities or Phase.EVALUATING in self.activities

    def move_to(self, state: Phase) -> None:
        if state is not self.state and state not in _NEXT[self.state]:
            raise RuntimeError(_refusal(state, self.state))
        if state is Phase.FAILED and self.state in (Phase.RESTORING, Phase.UPDATED):
            self.torn_in = self.state
        self.state = state

    def entering(self, activity: Phase) -> AbstractContextManager[None]:
        return _Entering(self, activity)


class _Entering:
    """A class, since a generator's context costs several times as much, and a step enters many."""

    def __init__(self, phases: Phases, activity: Phase) -> None:
        self._phases = phases
        self._activity = activity

    def __enter__(self) -> None:
        activities = self._phases.activities
        for outer in activities:
            if outer in _NEVER_INSIDE.get(self._activity, ()):
                raise RuntimeError(_refusal(self._activity, outer))
        self._depth = len(activities)
        activities.append(self._activity)

    def __exit__(self, *_: object) -> None:
        del self._phases.activities[self._depth :]  # with any that an exception has left open inside it


def _refusal(wanted: Phase, present: Phase) -> str:
    if present is Phase.SHARDS:
        return f"The strategy cannot enter {wanted.name} while {present.value}. End that `with` block first."
    return (
        f"The strategy cannot enter {wanted.name} while {present.value}. Was the Trainer or the strategy called from "
        "a hook or a signal handler at that point?"
    )
