"""One optimizer step, as a kernel needs to know it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Rule:
    """An update that touches only the rows that have a gradient.

    | name               | state                                   |
    | "sgd"              |                                         |
    | "adagrad"          | sum                                     |
    | "row_wise_adagrad" | sum, one value a row                    |
    | "adam"             | exp_avg, exp_avg_sq[, max_exp_avg_sq]   |
    """

    name: str
    lr: float
    eps: float = 0.0
    maximize: bool = False
    # Adam alone:
    betas: tuple[float, float] = (0.0, 0.0)
    weight_decay: float = 0.0
    decoupled: bool = False
    step: int = 0
