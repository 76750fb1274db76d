"""One optimizer for the tables and another for the rest, as a single one. See Note [Only leaves are adapted]."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_shard.kinds import is_table
from lightning_shard.optim.known import Group
from lightning_shard.optim.wrappers import parameters_of

_SEPARATE = "optimizers"  # the only key of a state dict whose two halves cannot be merged


def table_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The weight of each Embedding, EmbeddingBag and keyed table in `module`, even one that another layer shares."""
    tables = _table_ids(module)
    return [parameter for parameter in module.parameters() if id(parameter) in tables]


def dense_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Every parameter of `module` that is not in `table_parameters(module)`."""
    tables = _table_ids(module)
    return [parameter for parameter in module.parameters() if id(parameter) not in tables]


def _table_ids(module: nn.Module) -> set[int]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a module, such as `self` in `configure_optimizers`, not {type(module).__name__}.")
    ids = set()
    for table in filter(is_table, module.modules()):
        for name, parameter in table.named_parameters(recurse=False):
            if name == "weight":
                ids.add(id(parameter))
    return ids


class CombinedOptimizer(Optimizer):
    """Two optimizers that step as one, so that Lightning's automatic optimization can drive both.

    A step runs the closure once, then steps the tables and the rest. `param_groups` has the groups of the first
    optimizer, then those of the second, so one scheduler, one clipping norm and one gradient scaler cover them all.
    It works with or without the strategy.

    Args:
        table_optimizer: Usually built on `table_parameters(module)`.
        dense_optimizer: Usually built on `dense_parameters(module)`. It also takes the groups that are added later.
    """

    # This class does not claim to unscale for itself, as fused optimizers do. So a GradScaler unscales every group and
    # skips the whole step on an overflow, and a fused optimizer inside it gets ordinary gradients.

    def __init__(self, table_optimizer: Optimizer, dense_optimizer: Optimizer) -> None:
        _check("table_optimizer", table_optimizer)
        _check("dense_optimizer", dense_optimizer)
        _refuse_shared(parameters_of(table_optimizer), parameters_of(dense_optimizer))
        # Schedulers read `defaults` to learn which settings every group has.
        defaults = {key: value for key, value in dense_optimizer.defaults.items() if key in table_optimizer.defaults}
        # Unlike `Optimizer.__init__`, this sets up the step's hooks without making groups and state of its own.
        self.__setstate__({"optimizers": (table_optimizer, dense_optimizer), "defaults": defaults})

    optimizers: tuple[Optimizer, Optimizer]

    @property
    def table_optimizer(self) -> Optimizer:
        return self.optimizers[0]

    @property
    def dense_optimizer(self) -> Optimizer:
        return self.optimizers[1]

    @property
    def state(self) -> MutableMapping[Tensor, Any]:  # type: ignore[override]
        return _JointState(self)

    @property
    def param_groups(self) -> list[Group]:
        """Read anew each time, since `load_state_dict` replaces an optimizer's groups."""
        return [group for inner in self.optimizers for group in inner.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:  # as Lightning's fine-tuning callbacks do when they resume
        tables = set(parameters_of(self.table_optimizer))
        self.table_optimizer.param_groups = [group for group in groups if not tables.isdisjoint(group["params"])]
        self.dense_optimizer.param_groups = [group for group in groups if tables.isdisjoint(group["params"])]

    def add_param_group(self, param_group: Group) -> None:
        given = param_group["params"]
        parameters: Collection[Any] = [given] if isinstance(given, Tensor) else list(given)
        without_names = [item[1] if isinstance(item, tuple) else item for item in parameters]
        _refuse_shared(parameters_of(self.table_optimizer), without_names)
        if isinstance(given, set):  # torch refuses a set, whose order varies
            parameters = given
        self.dense_optimizer.add_param_group(param_group | {"params": parameters})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for inner in self.optimizers:
            inner.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for inner in self.optimizers:
            inner.zero_grad(set_to_none=set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """In torch's form, as if one optimizer had all the groups, unless either has a form of its own."""
        first, second = halves = [inner.state_dict() for inner in self.optimizers]
        if not all(map(has_stock_form, halves)):
            return {_SEPARATE: halves}
        second = _renumbered(second["state"], second["param_groups"], len(parameters_of(self.table_optimizer)))
        return {
            "state": first["state"] | second["state"],
            "param_groups": first["param_groups"] + second["param_groups"],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        halves = state_dict[_SEPARATE] if _SEPARATE in state_dict else self._halves(state_dict)
        for inner, half in zip(self.optimizers, halves, strict=True):
            inner.load_state_dict(half)

    def _halves(self, saved: Mapping[str, Any]) -> list[dict[str, Any]]:
        groups = saved.get("param_groups", [])
        theirs = [len(group["params"]) for group in groups]
        ours = [len(group["params"]) for group in self.param_groups]
        if theirs != ours:
            raise ValueError(
                f"The saved optimizer has groups of {theirs} parameters, and this CombinedOptimizer of {ours}. Build "
                "the optimizers as they were when it was saved, or load the weights alone."
            )
        count = len(self.table_optimizer.param_groups)
        return [_renumbered(saved["state"], own, 0) for own in (groups[:count], groups[count:])]

    def _refuse_hook(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("Register state dict hooks on a CombinedOptimizer's `table_optimizer` or `dense_optimizer`.")

    register_state_dict_pre_hook = register_state_dict_post_hook = _refuse_hook
    register_load_state_dict_pre_hook = register_load_state_dict_post_hook = _refuse_hook

    def __getstate__(self) -> dict[str, object]:
        return {"optimizers": self.optimizers, "defaults": self.defaults}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.table_optimizer!r}, {self.dense_optimizer!r})"


class _JointState(MutableMapping[Tensor, Any]):
    """A view of both optimizers' `state`. As in theirs, indexing makes an entry that is missing."""

    def __init__(self, combined: CombinedOptimizer) -> None:
        self._tables, self._dense = combined.optimizers

    def _holder(self, key: Tensor) -> MutableMapping[Tensor, Any]:
        if key in self._tables.state:
            return self._tables.state
        if key not in self._dense.state and key in set(parameters_of(self._tables)):
            return self._tables.state
        return self._dense.state

    def __getitem__(self, key: Tensor) -> Any:
        return self._holder(key)[key]

    def __setitem__(self, key: Tensor, value: object) -> None:
        self._holder(key)[key] = value

    def __delitem__(self, key: Tensor) -> None:
        del self._holder(key)[key]

    def __contains__(self, key: object) -> bool:
        return key in self._tables.state or key in self._dense.state

    def get(self, key: Tensor, default: Any = None) -> Any:
        return self._tables.state.get(key, self._dense.state.get(key, default))

    def __iter__(self) -> Iterator[Tensor]:
        return iter([*self._tables.state, *self._dense.state])

    def __len__(self) -> int:
        return len(self._tables.state) + len(self._dense.state)


def has_stock_form(saved: Mapping[str, Any]) -> bool:
    """Whether an optimizer's state dict has only groups of numbered parameters, and state for those numbers."""
    if saved.keys() != {"state", "param_groups"}:
        return False
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    return numbers == list(range(len(numbers))) and saved["state"].keys() <= set(numbers)


def _renumbered(state: Mapping[int, object], groups: list[Group], first: int) -> dict[str, Any]:
    """The state dict of `groups`, with their parameters counted from `first`."""
    old_numbers = [number for group in groups for number in group["params"]]
    numbers = {old: new for new, old in enumerate(old_numbers, first)}
    return {
        "state": {new: state[old] for old, new in numbers.items() if old in state},
        "param_groups": [group | {"params": [numbers[old] for old in group["params"]]} for group in groups],
    }


def _check(name: str, optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"{name} must be an optimizer, not {type(optimizer).__name__}. For example: "
            "CombinedOptimizer(RowWiseAdagrad(table_parameters(self)), torch.optim.AdamW(dense_parameters(self)))."
        )
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ValueError(
            f"{type(optimizer).__name__} evaluates the loss again as it steps, and a CombinedOptimizer evaluates it "
            "once for both optimizers. Use manual optimization for it."
        )


def _refuse_shared(tables: list[Tensor], dense: list[Tensor]) -> None:
    ids = set(map(id, tables))
    shared = [parameter for parameter in dense if id(parameter) in ids]
    if shared:
        raise ValueError(
            f"A parameter of shape {tuple(shared[0].shape)} is in both optimizers, and would be stepped twice. Give "
            "one `table_parameters(module)` and the other `dense_parameters(module)`."
        )
