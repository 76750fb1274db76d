"""Loading old optimizer state, a parameter at a time, into optimizers that keep their own settings."""

from __future__ import annotations

import copy
import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard.checkpoint import contents
from lightning_shard.checkpoint.reader import StoredTensor
from lightning_shard.checkpoint.saved_states import State
from lightning_shard.keyed.admission import reset_state
from lightning_shard.keyed.table import KeyedTable
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.known import Group
from lightning_shard.plan.placement import Shard, overlap
from lightning_shard.store.table import Table, read_shard, table_of

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Grown:
    """A `Source` with more rows than `saved`. The new ones get `value` or, without one, stay as they are."""

    saved: Any
    shape: torch.Size
    value: float | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.saved.dtype

    def read_into(self, target: Tensor, rows: range, cols: range) -> None:
        if old := overlap(rows, range(self.saved.shape[0])):
            read_shard(self.saved, target[: len(old)], Shard(0, old, cols))
        if self.value is not None:
            target[len(old) :] = self.value


@torch.no_grad()
def load_states(
    adapters: Sequence[OptimizerAdapter],
    states: Mapping[Tensor, list[State] | None],
    old_shapes: Mapping[Tensor, Shape],
) -> dict[Tensor, str]:
    """Returns what became of the state of each parameter that should have some."""
    notes = {}
    unused = {parameter: list(found or ()) for parameter, found in states.items()}  # two optimizers may share one
    for adapter in adapters:
        arrays: dict[Table, dict[str, Any]] = {}
        for group in adapter.optimizer.param_groups:
            sample_for = cache(lambda dimensions, a=adapter, g=group: _sample_state(a, g, dimensions))
            for parameter in filter(states.__contains__, group["params"]):
                table, shape = table_of(parameter), old_shapes[parameter]
                if (sample := sample_for(len(shape))) == {}:  # as with plain SGD
                    continue
                new_shape = (table.rows, table.cols) if table else tuple(parameter.shape)
                fitting = [i for i, x in enumerate(unused[parameter]) if _is_like(x, sample, shape, shape != new_shape)]
                if sample is None or not fitting:
                    notes[parameter] = f"optimizer state starts fresh ({_why_not(states[parameter])})"
                    continue
                notes[parameter], saved = "optimizer state kept", unused[parameter].pop(fitting[0])
                state = {name: saved[name] for name in sample}
                if table is not None:
                    arrays[table] = _table_arrays(table, state, shape, group)
                for name, value in state.items():
                    if table is None or name not in arrays[table]:
                        adapter.optimizer.state[parameter][name] = _own(adapter, group, parameter, name, value, sample)
        adapter.state.load({table: own for table, own in arrays.items() if own})
    return notes


def _why_not(found: list[State] | None) -> str:
    if found is None:
        return "the checkpoint does not name its parameters, and this one cannot be told from others"
    return "the saved state does not fit this optimizer" if found else "none was saved"


def _sample_shape(dimensions: int) -> Shape:
    return tuple(range(2, 2 + dimensions))  # all differ, so that an array's shape shows which of them it follows


def _sample_state(adapter: OptimizerAdapter, group: Group, dimensions: int) -> dict[str, Any] | None:
    """The state that the optimizer makes for a small tensor, or None if it cannot be tried out.

    A checkpoint does not say which optimizer it had, so this is what saved state must look like.
    """
    device = next((p.device for p in group["params"] if table_of(p) is None), group["params"][0].device)
    ones = torch.ones(_sample_shape(dimensions), dtype=torch.float32, device=device)
    if isinstance(adapter.optimizer, torch.optim.SparseAdam):  # which takes no dense gradient
        return {"step": 0, "exp_avg": ones, "exp_avg_sq": ones}
    try:
        with torch.random.fork_rng(devices=[]):
            return _first_state(adapter.optimizer, group, ones)
    except Exception:  # an optimizer of the user's can raise anything
        return None


def _first_state(optimizer: Optimizer, group: Group, values: Tensor) -> dict[str, Any]:
    """What a new optimizer of the same class and settings keeps after one step."""
    parameter = torch.nn.Parameter(values.clone())
    parameter.grad = values.clone()
    twin_group = {key: value for key, value in group.items() if key != "param_names"} | {"params": [parameter]}
    try:
        accepted = inspect.signature(type(optimizer)).parameters
        twin = type(optimizer)([twin_group], **{k: v for k, v in optimizer.defaults.items() if k in accepted})
    except TypeError:  # its constructor needs more than its defaults
        twin = copy.copy(optimizer)
        shared = {key: value for key, value in vars(optimizer).items() if key != "step"}  # a scheduler's is bound
        vars(twin).update(shared, param_groups=[twin_group], state=defaultdict(dict))
    twin.step()
    return dict(twin.state[parameter])


def _is_like(saved: State, sample: State | None, shape: Shape, is_resized: bool) -> bool:
    if sample is None or not sample.keys() <= saved.keys():
        return False
    sizes = dict(zip(_sample_shape(len(shape)), shape, strict=True))
    for name, value in sample.items():
        expected = tuple(sizes.get(size, size) for size in getattr(value, "shape", ()))
        can_grow = expected in ((), shape, shape[:1])
        if tuple(getattr(saved[name], "shape", ())) != expected or (is_resized and not can_grow):
            return False
    return True


def _first_value(name: str, group: Group) -> float:
    """Of an array of state, for a row that was never stepped."""
    array = torch.zeros(1, dtype=torch.float64, device="cpu")
    reset_state({name: array}, group, 1, torch.zeros(1, dtype=torch.int64, device="cpu"))
    return array.item()


def _table_arrays(table: Table, state: State, old_shape: Shape, group: Group) -> dict[str, Any]:
    """The part of a table's state that is sharded with it, as `Source`s in its new shape."""
    arrays = {name: x for name, x in state.items() if getattr(x, "shape", None) in (old_shape, old_shape[:1])}
    if isinstance(table, KeyedTable):
        return table.fit_state(arrays)
    return {x: Grown(v, torch.Size((table.rows, *v.shape[1:])), _first_value(x, group)) for x, v in arrays.items()}


def _own(adapter: OptimizerAdapter, group: Group, parameter: Tensor, name: str, saved: Any, sample: State) -> Any:
    """Any other entry, as this rank's optimizer keeps it."""
    like, partition = sample[name], adapter.partition
    is_split = name in partition.whole_arrays({parameter: {name: saved}}).get(parameter, ())
    if is_split and isinstance(saved, StoredTensor):
        return saved.load_flat(partition.parts[parameter]).to(parameter)
    value = contents.load_tensors(saved)
    if not isinstance(like, Tensor):
        return type(like)(value) if isinstance(like, int | float) else value
    if not like.dim() and (name == "step" or parameter.dim()):  # a count, which stays float32, and mostly on CPU
        return torch.as_tensor(value).to(like, copy=True)
    dtype = parameter.dtype if like.is_floating_point() else like.dtype
    value = value.to_dense().to(parameter.device, dtype, copy=True)
    has_rows = like.dim() and like.shape[:1] == _sample_shape(1) and table_of(parameter) is None
    if has_rows and (added := len(parameter) - len(value)):
        value = torch.cat([value, value.new_full((added, *value.shape[1:]), _first_value(name, group))])
    if is_split or (parameter in partition.parts and parameter.dim() and value.shape == parameter.shape):
        return partition.cut(parameter, value)
    # A fused optimizer needs its state to have the parameter's order in memory.
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value) if value.shape == parameter.shape else value
