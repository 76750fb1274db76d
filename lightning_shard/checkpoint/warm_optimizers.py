"""Loading old optimizer state, a parameter at a time, into optimizers that keep their own settings."""

from __future__ import annotations

import copy
import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_shard.checkpoint import contents
from lightning_shard.checkpoint.mismatches import shape_of
from lightning_shard.checkpoint.numbered_states import Shape, State
from lightning_shard.checkpoint.reader import StoredTensor
from lightning_shard.checkpoint.warm_dense import copy_dense
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.dense_shards import cut_state
from lightning_shard.optim.known import Group
from lightning_shard.plan.placement import Shard, overlap
from lightning_shard.store.kernels.rule import initial_state_value
from lightning_shard.store.source import read_shard
from lightning_shard.store.table import Table, table_of


@dataclass(frozen=True)
class Grown:
    """A `Source` with more rows than `saved`. The new ones get `value` or, without one, stay as they are."""

    saved: Tensor | StoredTensor
    shape: torch.Size
    value: float | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.saved.dtype

    def read_into(self, target: Tensor, rows: range, cols: range) -> None:
        old_rows = overlap(rows, range(self.saved.shape[0]))
        if old_rows:
            read_shard(self.saved, target[: len(old_rows)], Shard(0, old_rows, cols))
        if self.value is not None:
            target[len(old_rows) :] = self.value


@dataclass
class OldParameter:
    """What the checkpoint has of a parameter."""

    shape: Shape
    states: list[State] | None  # in each optimizer that had some. None if they cannot be identified


@torch.no_grad()
def load_states(adapters: Sequence[OptimizerAdapter], old: Mapping[Tensor, OldParameter]) -> dict[Tensor, str]:
    """Returns, for the report, what became of the state of each parameter that should have some."""
    notes = {}
    # Two optimizers may share a parameter, and each saved state goes to only one of them.
    unused = {parameter: list(found.states or ()) for parameter, found in old.items()}
    for adapter in adapters:
        table_arrays: dict[Table, Mapping[str, object]] = {}
        for group in adapter.optimizer.param_groups:
            loader = _GroupLoader(adapter, group)
            for parameter in filter(old.__contains__, group["params"]):
                old_shape = old[parameter].shape
                if loader.sample(len(old_shape)) == {}:  # the optimizer keeps no state, as with plain SGD
                    continue
                if loader.load_first_that_fits(parameter, old_shape, unused[parameter]):
                    notes[parameter] = "optimizer state kept"
                else:
                    notes[parameter] = f"optimizer state starts fresh ({_why_not(old[parameter].states)})"
            table_arrays.update(loader.table_arrays)
        adapter.state.load(table_arrays)
    return notes


def _why_not(states: list[State] | None) -> str:
    if states is None:
        return "the checkpoint does not name its parameters, and this one cannot be told from others"
    return "the saved state does not fit this optimizer" if states else "none was saved"


class _GroupLoader:
    """Loads the state of one parameter group.

    A checkpoint does not say which optimizer it had. So a copy of the new optimizer steps a small tensor, and the state
    that it makes is the *sample*: saved state must have its entries and shapes, and is given its types and devices.
    """

    def __init__(self, adapter: OptimizerAdapter, group: Group) -> None:
        self._adapter = adapter
        self._group = group
        self._samples: dict[int, State | None] = {}
        self.table_arrays: dict[Table, Mapping[str, object]] = {}  # `Source`s, which the caller reads into the shards

    def sample(self, dimensions: int) -> State | None:
        """For a parameter with that many dimensions. None if the optimizer cannot be tried out."""
        if dimensions not in self._samples:
            self._samples[dimensions] = _sample_state(self._adapter.optimizer, self._group, dimensions)
        return self._samples[dimensions]

    def load_first_that_fits(self, parameter: Tensor, old_shape: Shape, states: list[State]) -> bool:
        """That state is removed from `states`. Returns False if none fits."""
        sample = self.sample(len(old_shape))
        if sample is None:
            return False
        is_resized = old_shape != tuple(parameter.shape)
        for index, state in enumerate(states):
            if _is_like(state, sample, old_shape, is_resized):
                self._load(parameter, old_shape, states.pop(index), sample)
                return True
        return False

    def _load(self, parameter: Tensor, old_shape: Shape, saved: State, sample: State) -> None:
        arrays = {}
        table = table_of(parameter)
        if table is not None:
            arrays = {name: saved[name] for name in sample if shape_of(saved[name]) in (old_shape, old_shape[:1])}
            if arrays:
                self.table_arrays[table] = self._with_rows_of(table, arrays)
        for name, like in sample.items():
            if name not in arrays:
                self._adapter.optimizer.state[parameter][name] = self._entry(parameter, name, saved[name], like)
        if isinstance(parameter, DTensor):
            cut_state(self._adapter.optimizer, parameter, self._adapter.optimizer.state[parameter])

    def _with_rows_of(self, table: Table, arrays: Mapping[str, Tensor | StoredTensor]) -> Mapping[str, object]:
        if not table.has_fixed_rows:  # the table knows where its rows have gone
            return table.fit_state(arrays)
        grown = {}
        for name, array in arrays.items():
            grown[name] = Grown(array, torch.Size((table.rows, *array.shape[1:])), self._initial_value(name))
        return grown

    def _entry(self, parameter: Tensor, name: str, saved: object, like: object) -> object:
        """An entry that is not sharded with a table, as this rank's optimizer keeps it. `like` is the sample's."""
        partition = self._adapter.partition
        is_split = name in partition.whole_arrays({parameter: {name: saved}}).get(parameter, ())
        if is_split and isinstance(saved, StoredTensor):
            return saved.load_flat(partition.parts[parameter]).to(parameter)
        if isinstance(like, int | float):
            return type(like)(contents.load_tensors(saved))
        if not isinstance(like, Tensor):
            return contents.load_tensors(saved)
        if not like.dim() and (name == "step" or parameter.dim()):  # a count, which stays float32, and mostly on CPU
            return torch.as_tensor(contents.load_tensors(saved)).to(like, copy=True)

        assert isinstance(saved, Tensor | StoredTensor)
        dtype = parameter.dtype if like.is_floating_point() else like.dtype
        shape = saved.shape
        has_rows = like.shape[:1] == _sample_shape(1)
        if has_rows and table_of(parameter) is None:
            shape = torch.Size((len(parameter), *shape[1:]))
        if shape != parameter.shape:  # small, such as one number for each row
            array = torch.full(shape, self._initial_value(name), dtype=dtype, device=parameter.device)
            copy_dense(array, saved)
            return array
        # It is cut as a parameter under FSDP2 is, and has its order in memory, which a fused optimizer needs.
        array = torch.full_like(parameter, self._initial_value(name), dtype=dtype)
        copy_dense(array, saved)
        if is_split or (parameter in partition.parts and parameter.dim()):
            return partition.cut(parameter, array)
        return array

    def _initial_value(self, name: str) -> float:
        """What an array of state holds for a row that was never stepped."""
        return float(initial_state_value(name, self._group))


def _sample_shape(dimensions: int) -> Shape:
    """Its sizes all differ, so that the shape of an array of state shows which dimensions the array follows."""
    return tuple(range(2, 2 + dimensions))


def _sample_state(optimizer: Optimizer, group: Group, dimensions: int) -> State | None:
    dense = [parameter for parameter in group["params"] if table_of(parameter) is None]
    device = (dense or group["params"])[0].device
    ones = torch.ones(_sample_shape(dimensions), dtype=torch.float32, device=device)
    if isinstance(optimizer, torch.optim.SparseAdam):  # which takes no dense gradient
        return {"step": 0, "exp_avg": ones, "exp_avg_sq": ones}
    parameter = torch.nn.Parameter(ones)
    parameter.grad = ones.clone()
    try:
        with torch.random.fork_rng(devices=[]):
            twin = _twin_of(optimizer, group, parameter)
            twin.step()
            return dict(twin.state[parameter])
    except Exception:  # an optimizer of the user's can raise anything
        return None


def _twin_of(optimizer: Optimizer, group: Group, parameter: Tensor) -> Optimizer:
    """An optimizer of the same class, with the group's settings, for this parameter alone."""
    twin_group = group | {"params": [parameter]}
    twin_group.pop("param_names", None)
    try:
        accepted = inspect.signature(type(optimizer)).parameters
        arguments = {name: value for name, value in optimizer.defaults.items() if name in accepted}
        return type(optimizer)([twin_group], **arguments)
    except TypeError:  # its constructor needs more than its defaults
        twin = copy.copy(optimizer)
        vars(twin).update(vars(optimizer), param_groups=[twin_group], state=defaultdict(dict))
        vars(twin).pop("step", None)  # a scheduler's wrapper, which would step the original
        return twin


def _is_like(saved: State, sample: State, old_shape: Shape, is_resized: bool) -> bool:
    """Whether the saved state has all the entries of the sample, in the shapes that they have for such a parameter."""
    old_sizes = dict(zip(_sample_shape(len(old_shape)), old_shape, strict=True))
    for name, value in sample.items():
        expected = tuple(old_sizes.get(size, size) for size in shape_of(value))
        if name not in saved or shape_of(saved[name]) != expected:
            return False
        if is_resized and expected not in ((), old_shape, old_shape[:1]):  # factored state cannot be given more rows
            return False
    return True
