"""One table's gradient on one rank, and the states that it goes through.

    ABSENT --backward--> UNSUMMED --someone asks for `.grad`--> SUMMED
       ^                    |                                     |
       +---- zero_grad -----+-------------------------------------+

A backward pass goes straight to SUMMED if the table's update rule needs a dense gradient, or if there already is one.
See Note [Gradients wait in `.grad`] and Note [Gradients are built on demand].
"""

from __future__ import annotations

from enum import Enum, auto
from typing import Protocol

from torch import Tensor, nn


class GradientState(Enum):
    ABSENT = auto()
    UNSUMMED = auto()  # the store holds it as it arrived: see `UnsummedGradients`
    SUMMED = auto()  # it is the `.grad` of this rank's shard


class _ShardOwner(Protocol):
    local: nn.Parameter


class TableGradient:
    def __init__(self, table: _ShardOwner) -> None:
        self._table = table
        self.is_unsummed = False
        self._is_unapplied = False  # it has changed since the optimizer's last step
        # Whether plain torch would have made it dense, even for a module with `sparse=True`.
        self.is_dense_in_torch = False
        # The latest gradient outlives `zero_grad`, since a rank that has not got that far may still ask for it.
        self.latest: Tensor | None = None

    @property
    def state(self) -> GradientState:
        if self.is_unsummed:
            return GradientState.UNSUMMED
        if self._table.local.grad is None:
            return GradientState.ABSENT
        return GradientState.SUMMED

    @property
    def exists(self) -> bool:
        return self.is_unsummed or self._table.local.grad is not None

    @property
    def awaits_step(self) -> bool:
        """Whether there is a gradient that the optimizer has yet to apply."""
        return self._is_unapplied and self.state is not GradientState.ABSENT

    @property
    def value(self) -> Tensor | None:
        """The gradient of this rank's shard, dense or sparse in rows. None unless the state is SUMMED."""
        return self._table.local.grad

    @value.setter
    def value(self, value: Tensor | None) -> None:
        self._table.local.grad = value

    def begin_backward(self) -> None:
        """All ranks are in the next backward pass, so none can ask for an earlier gradient."""
        self.latest = None
        if self.is_dense_in_torch and self.value is None:
            self.is_dense_in_torch = False

    def mark_received(self) -> None:
        """A backward pass has added to it, on some rank."""
        self._is_unapplied = True

    def mark_stepped(self) -> None:
        """The optimizer has applied it, or has skipped its step."""
        self._is_unapplied = False

    def assign(self, value: Tensor | None) -> None:
        """For a write to `weight.grad`, and for the gradient of a direct use of `weight`."""
        self.value = self.latest = value
        self._is_unapplied = True

    def drop(self) -> None:
        """What `zero_grad` does."""
        self.is_unsummed = False
        value = self.value
        if value is not None:
            self.latest = value
            self.value = None

    def forget(self) -> None:
        """The shard is about to be replaced."""
        self.value = self.latest = None
