"""What stores and kernels know of an update rule. The rules themselves are in `optim/rules.py`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class UpdateRule:
    """The class says how a table is trained; an instance has one step's settings."""

    name: ClassVar[str] = "none"  # in plans: see `UpdateSpec`
    needs_dense_gradient: ClassVar[bool] = False
    moves_rows_without_gradient: ClassVar[bool] = False  # so it must be given only the rows that were used
    fbgemm_optimizer: ClassVar[str | None] = None  # a member of fbgemm's `EmbOptimType` that computes the same

    lr: float
    eps: float = 0.0
    maximize: bool = False

    @property
    def state_layout(self) -> dict[str, int]:
        """Its arrays in `optimizer.state`, in `apply`'s order: 2 if shaped like the table, 1 if one value a row."""
        return {}

    @property
    def loop_settings(self) -> tuple[float, ...]:
        """The settings for the numba and Triton kernels' code of this rule's name, if they have any."""
        return self.lr, self.eps

    def apply(self, weight: Tensor, gradient: Tensor, *state: Tensor, squares: Tensor | None) -> None:
        """Step copies of some rows in place. The gradient has been negated already for `maximize`.

        `squares` is each row's mean squared gradient, for a rule that needs it when this shard has part of the row.
        """
        raise NotImplementedError


def initial_state_value(name: str, group: Mapping[str, Any]) -> float:
    """What an optimizer's array of this name holds for a row that was never stepped. `group` is the row's."""
    if name == "sum":  # Adagrad
        return group.get("initial_accumulator_value", 0)
    if name == "step_size":  # Rprop
        return group.get("lr") or 0
    return 0
