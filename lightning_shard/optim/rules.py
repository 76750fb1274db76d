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
from torch.optim.adagrad import adagrad

from lightning_shard.optim.known import Group
from lightning_shard.optim.row_wise_adagrad import RowWiseAdagrad
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.store.table import Table
from lightning_shard.tensors.devices import takes_cpu_path


class DenseRule(UpdateRule):
    """No rule stands for the optimizer, so it steps every row itself."""

    name = "dense"
    needs_dense_gradient = True


class RowRule(UpdateRule):
    name = "rows"  # plans know a few rules by name, and all others as this
    counts_steps: ClassVar[bool] = False  # in the state's "step"
    needs_whole_rows: ClassVar[bool] = False  # column shards then exchange their rows' squared gradients

    @classmethod
    def stands_for(cls, optimizer: optim.Optimizer, group: Group, sparse_updates: bool) -> bool:
        """Whether it can take the place of this optimizer with this group's settings."""
        raise NotImplementedError

    @classmethod
    def reads_step(cls, group: Group) -> bool:
        """Whether `for_step` needs the true count, which on CUDA can cost a synchronisation."""
        return False

    @classmethod
    def for_step(cls, optimizer: optim.Optimizer, group: Group, step: int = 1) -> Self:
        """The rule with the group's present settings. Steps count from 1."""
        return cls(**cls._settings(group))

    @staticmethod
    def _settings(group: Group) -> dict[str, Any]:
        return {"lr": float(group["lr"]), "eps": group.get("eps", 0.0), "maximize": group.get("maximize", False)}


class SgdRule(RowRule):
    name = "sgd"
    fbgemm_optimizer = "EXACT_SGD"

    @classmethod
    def stands_for(cls, optimizer: optim.Optimizer, group: Group, sparse_updates: bool) -> bool:
        return type(optimizer) is optim.SGD and not group["momentum"] and not group["weight_decay"]

    def apply(self, weight: Tensor, gradient: Tensor, *state: Tensor, squares: Tensor | None) -> None:
        weight.add_(gradient, alpha=-self.lr)


class AdagradRule(RowRule):
    name = "adagrad"
    fbgemm_optimizer = "EXACT_ADAGRAD"
    counts_steps = True

    @classmethod
    def stands_for(cls, optimizer: optim.Optimizer, group: Group, sparse_updates: bool) -> bool:
        return type(optimizer) is optim.Adagrad and not group["weight_decay"]

    @classmethod
    def reads_step(cls, group: Group) -> bool:
        return bool(group["lr_decay"])

    @classmethod
    def for_step(cls, optimizer: optim.Optimizer, group: Group, step: int = 1) -> Self:
        settings = cls._settings(group)
        settings["lr"] /= 1 + (step - 1) * group["lr_decay"]
        return cls(**settings)

    @property
    def state_layout(self) -> dict[str, int]:
        return {"sum": 2}

    def apply(self, weight: Tensor, gradient: Tensor, *state: Tensor, squares: Tensor | None) -> None:
        (sums,) = state
        if takes_cpu_path(weight) and weight.itemsize >= 4:
            # The fused form makes one pass over the memory, and fails on 16-bit rows. `lr` has been decayed already.
            adagrad(
                [weight],
                [gradient],
                [sums],
                [torch.zeros((), dtype=torch.float32, device="cpu")],
                fused=True,
                lr=self.lr,
                lr_decay=0.0,
                weight_decay=0.0,
                eps=self.eps,
                maximize=False,
            )
        else:
            sums.addcmul_(gradient, gradient)
            weight.addcdiv_(gradient, sums.sqrt().add_(self.eps), value=-self.lr)


class RowWiseAdagradRule(RowRule):
    name = "row_wise_adagrad"
    fbgemm_optimizer = "EXACT_ROWWISE_ADAGRAD"
    needs_whole_rows = True

    @classmethod
    def stands_for(cls, optimizer: optim.Optimizer, group: Group, sparse_updates: bool) -> bool:
        return type(optimizer) is RowWiseAdagrad

    @property
    def state_layout(self) -> dict[str, int]:
        return {"sum": 1}

    def apply(self, weight: Tensor, gradient: Tensor, *state: Tensor, squares: Tensor | None) -> None:
        (sums,) = state  # [rows]
        if squares is None:
            squares = gradient.square().mean(1)
        sums.add_(squares)
        weight.addcdiv_(gradient, sums.sqrt().add_(self.eps)[:, None], value=-self.lr)


@dataclass(frozen=True, kw_only=True)
class AdamRule(RowRule):
    name = "adam"
    counts_steps = True
    moves_rows_without_gradient = True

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
        settings = cls._settings(group)
        betas = tuple(map(float, group["betas"]))
        if type(optimizer) is optim.SparseAdam:  # it adds `eps` before the bias correction
            settings["eps"] /= math.sqrt(1 - betas[1] ** step)
        return cls(
            **settings,
            betas=betas,
            step=step,
            weight_decay=group.get("weight_decay", 0.0),
            decoupled=group.get("decoupled_weight_decay", False),
            amsgrad=group.get("amsgrad", False),
        )

    @property
    def state_layout(self) -> dict[str, int]:
        layout = {"exp_avg": 2, "exp_avg_sq": 2}
        if self.amsgrad:
            layout["max_exp_avg_sq"] = 2
        return layout

    @property
    def loop_settings(self) -> tuple[float, ...]:
        beta1, beta2 = self.betas
        step_size = self.lr / (1 - beta1**self.step)
        correction = math.sqrt(1 - beta2**self.step)
        if self.decoupled:
            weight_factor, l2_penalty = 1 - self.lr * self.weight_decay, 0.0
        else:
            weight_factor, l2_penalty = 1.0, self.weight_decay
        return step_size, self.eps, 1 - beta1, beta2, 1 - beta2, correction, weight_factor, l2_penalty

    def apply(self, weight: Tensor, gradient: Tensor, *state: Tensor, squares: Tensor | None) -> None:
        beta1, beta2 = self.betas
        exp_avg, exp_avg_sq = state[:2]
        if self.weight_decay and self.decoupled:
            weight.mul_(1 - self.lr * self.weight_decay)
        elif self.weight_decay:
            gradient = gradient.add(weight, alpha=self.weight_decay)
        exp_avg.lerp_(gradient, 1 - beta1)
        exp_avg_sq.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        if self.amsgrad:
            exp_avg_sq = torch.maximum(state[2], exp_avg_sq, out=state[2])
        denominator = exp_avg_sq.sqrt().div_(math.sqrt(1 - beta2**self.step)).add_(self.eps)
        weight.addcdiv_(exp_avg, denominator, value=-self.lr / (1 - beta1**self.step))


RULES: list[type[RowRule]] = [AdagradRule, RowWiseAdagradRule, SgdRule, AdamRule]
FBGEMM_RULES: tuple[Any, ...] = tuple(rule for rule in RULES if rule.fbgemm_optimizer)
# On which the Triton kernel is checked at start-up. The first has no rounding error there, and also checks bf16 rows.
SAMPLE_RULES: tuple[UpdateRule, ...] = (
    SgdRule(lr=0.5),
    AdagradRule(lr=0.5, eps=0.1),
    RowWiseAdagradRule(lr=0.5, eps=0.1),
    AdamRule(lr=0.5, eps=0.1, betas=(0.8, 0.9), step=2),
)


def rule_for(optimizer: optim.Optimizer, group: Group, table: Table) -> type[UpdateRule]:
    """The first rule that stands for the optimizer, or else `DenseRule`."""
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
    cases = [(id(group), table.options.sparse_updates, table.is_sparse) for table, group in groups.items()]
    example_of_case = dict(zip(cases, groups, strict=True))
    rules = {case: rule_for(optimizer, groups[table], table) for case, table in example_of_case.items()}
    return [rules[case] for case in cases]
