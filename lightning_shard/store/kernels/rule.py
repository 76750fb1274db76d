"""What stores and kernels know of an update rule. The rules themselves are in `optim/rules.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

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
        """For the numba kernel's loop of this rule's name, if it has one."""
        return self.lr, self.eps

    def apply(self, weight: Tensor, gradient: Tensor, *state: Tensor, squares: Tensor | None) -> None:
        """Step copies of some rows in place. The gradient has been negated already for `maximize`.

        `squares` is each row's mean squared gradient, for a rule that needs it when this shard has part of the row.
        """
        raise NotImplementedError
