"""Update rules: each steps only the rows that have a gradient, in the place of the optimizers that it stands for.

To add one, write a `RowRule` and list it in `RULES`. Optimizer types are compared exactly, because a subclass may step
differently.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, optim

from lightning_shard import compat
from lightning_shard.optim.known import Group
from lightning_shard.optim.row_wise_adagrad import RowWiseAdagrad
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.store.table import Table
from lightning_shard.tensors.devices import takes_cpu_path

_FIRST_STEP = torch.ones((), dtype=torch.float32, device="cpu")


class DenseRule(UpdateRule):
    """No rule stands for the optimizer, so it steps every row itself."""

    name, needs_dense_gradient = "dense", True


class RowRule(UpdateRule):
    name = "rows"  # plans know a few rules by name, and all others as this
    counts_steps: ClassVar[bool] = False  # in the state's "step"
    needs_whole_rows: ClassVar[bool] = False  # column shards then exchange their rows' squared gradients

    @classmethod
    def stands_for(cls, optimizer: optim.Optimizer, group: Group, sparse_updates: bool) -> bool:
        raise NotImplementedError

    @classmethod
    def reads_step(cls, group: Group) -> bool:
        """Whether `for_step` needs the true count, which on CUDA can cost a synchronisation."""
        return False

    @classmethod
    def for_step(cls, optimizer: optim.Optimizer, group: Group, step: int = 1) -> Self:
        return cls(**cls._settings(group))

    @staticmethod
    def _settings(group: Group) -> dict[str, Any]:
        return {"lr": float(group["lr"]), "eps": group.get("eps", 0.0), "maximize": group.get("maximize", False)}


class SgdRule(RowRule):
    name, fbgemm_optimizer = "sgd", "EXACT_SGD"

    @classmethod
    def stands_for(cls, optimizer: optim.Optimizer, group: Group, sparse_updates: bool) -> bool:
        return type(optimizer) is optim.SGD and not group["momentum"] and not group["weight_decay"]

    def apply(self, weight: Tensor, gradient: Tensor, *state: Tensor, squares: Tensor | None) -> None:
        weight.add_(gradient, alpha=-self.lr)


class AdagradRule(RowRule):
    name, fbgemm_optimizer, counts_steps = "adagrad", "EXACT_ADAGRAD", True

    @classmethod
    def stands_for(cls, optimizer: optim.Optimizer, group: Group, sparse_updates: bool) -> bool:
        return type(optimizer) is optim.Adagrad and not group["weight_decay"]

    @classmethod
    def reads_step(cls, group: Group) -> bool:
        return bool(group["lr_decay"])

    @classmethod
    def for_step(cls, optimizer: optim.Optimizer, group: Group, step: int = 1) -> Self:
        return cls(**cls._settings(group) | {"lr": float(group["lr"]) / (1 + (step - 1) * group["lr_decay"])})

    @property
    def state_layout(self) -> dict[str, int]:
        return {"sum": 2}

    def apply(self, weight: Tensor, gradient: Tensor, *state: Tensor, squares: Tensor | None) -> None:
        if takes_cpu_path(weight) and weight.itemsize >= 4:  # the fused operator fails on 16-bit rows
            compat.fused_adagrad(weight, gradient, state[0], _FIRST_STEP, self.lr, self.eps)  # `lr` is decayed already
        else:
            state[0].addcmul_(gradient, gradient)
            weight.addcdiv_(gradient, state[0].sqrt().add_(self.eps), value=-self.lr)


class RowWiseAdagradRule(RowRule):
    name, fbgemm_optimizer, needs_whole_rows = "row_wise_adagrad", "EXACT_ROWWISE_ADAGRAD", True

    @classmethod
    def stands_for(cls, optimizer: optim.Optimizer, group: Group, sparse_updates: bool) -> bool:
        return type(optimizer) is RowWiseAdagrad

    @property
    def state_layout(self) -> dict[str, int]:
        return {"sum": 1}

    def apply(self, weight: Tensor, gradient: Tensor, *state: Tensor, squares: Tensor | None) -> None:
        state[0].add_(gradient.square().mean(1) if squares is None else squares)
        weight.addcdiv_(gradient, state[0].sqrt().add_(self.eps)[:, None], value=-self.lr)


@dataclass(frozen=True, kw_only=True)
class AdamRule(RowRule):
    name, counts_steps, moves_rows_without_gradient = "adam", True, True

    betas: tuple[float, ...]
    step: int
    weight_decay: float = 0.0
    decoupled: bool = False
    amsgrad: bool = False

    @classmethod
    def stands_for(cls, optimizer: optim.Optimizer, group: Group, sparse_updates: bool) -> bool:
        return type(optimizer) is optim.SparseAdam or (type(optimizer) in (optim.Adam, optim.AdamW) and sparse_updates)

    @classmethod
    def reads_step(cls, group: Group) -> bool:
        return True

    @classmethod
    def for_step(cls, optimizer: optim.Optimizer, group: Group, step: int = 1) -> Self:
        settings, betas = cls._settings(group), tuple(map(float, group["betas"]))
        if type(optimizer) is optim.SparseAdam:  # it adds `eps` before the bias correction
            settings["eps"] /= math.sqrt(1 - betas[1] ** step)
        decay, decoupled = group.get("weight_decay", 0.0), group.get("decoupled_weight_decay", False)
        amsgrad = group.get("amsgrad", False)
        return cls(**settings, betas=betas, step=step, weight_decay=decay, decoupled=decoupled, amsgrad=amsgrad)

    @property
    def state_layout(self) -> dict[str, int]:
        return dict.fromkeys(["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if self.amsgrad else 2], 2)

    @property
    def loop_settings(self) -> tuple[float, ...]:
        (first, second), decay = self.betas, self.weight_decay
        shrink, decay = (1 - self.lr * decay, 0.0) if self.decoupled else (1.0, decay)
        rate, correction = self.lr / (1 - first**self.step), math.sqrt(1 - second**self.step)
        return rate, self.eps, 1 - first, second, 1 - second, correction, shrink, decay

    def apply(self, weight: Tensor, gradient: Tensor, *state: Tensor, squares: Tensor | None) -> None:
        (first, second), mean, square = self.betas, state[0], state[1]
        if self.weight_decay and self.decoupled:
            weight.mul_(1 - self.lr * self.weight_decay)
        elif self.weight_decay:
            gradient = gradient.add(weight, alpha=self.weight_decay)
        mean.lerp_(gradient, 1 - first)
        square.mul_(second).addcmul_(gradient, gradient, value=1 - second)
        if self.amsgrad:
            square = torch.maximum(state[2], square, out=state[2])
        spread = square.sqrt().div_(math.sqrt(1 - second**self.step)).add_(self.eps)
        weight.addcdiv_(mean, spread, value=-self.lr / (1 - first**self.step))


RULES: list[type[RowRule]] = [AdagradRule, RowWiseAdagradRule, SgdRule, AdamRule]
FBGEMM_RULES: Any = tuple(rule for rule in RULES if rule.fbgemm_optimizer)


def rule_for(optimizer: optim.Optimizer, group: Group, table: Table) -> type[UpdateRule]:
    asked = table.options.sparse_updates
    sparse_updates = table.is_sparse if asked is None else asked
    for rule in RULES:
        if rule.stands_for(optimizer, group, sparse_updates):
            return rule
    if asked:
        raise ValueError(
            f"Table '{table.name}' has sparse_updates=True, but {type(optimizer).__name__} with these settings moves "
            "unused rows too. Use Adam, AdamW, SparseAdam, RowWiseAdagrad, or SGD or Adagrad without momentum and "
            "weight decay."
        )
    return DenseRule


def rules_for(optimizer: optim.Optimizer, groups: Mapping[Table, Group]) -> list[type[UpdateRule]]:
    """`rule_for` each table, worked out once for those that are alike."""
    kinds = [(id(group), table.options.sparse_updates, table.is_sparse) for table, group in groups.items()]
    rules = {kind: rule_for(optimizer, groups[x], x) for kind, x in dict(zip(kinds, groups, strict=True)).items()}
    return [rules[kind] for kind in kinds]
