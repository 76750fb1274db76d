"""What a module that holds a table's weight does while the table is sharded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Self, SupportsIndex

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from lightning_shard import compat
from lightning_shard.lookup.arguments import bag_lookup, embedding_lookup
from lightning_shard.lookup.autograd import look_up
from lightning_shard.nn.compiling import new_anchor, only_inlined, trace_lookup
from lightning_shard.store.source import Source
from lightning_shard.store.table import Table, table_of
from lightning_shard.weight.assignment import before_assigned_load, watch_assigned
from lightning_shard.weight.remote.service import engine_of, service_of
from lightning_shard.weight.showing import show_whole
from lightning_shard.weight.tensors import ShardedTensor
from lightning_shard.weight.tracing import check_before_use, tracing_error


class Sharded(nn.Module):
    """Mixed into the class of a table's module, or of a module that is tied to it, such as an output layer.

    The module keeps its identity, attributes, hooks and parameter.
    """

    plain_class: type[nn.Module]
    weight: Tensor
    compile_anchor = property(new_anchor)  # see Note [Compiled lookups]

    @property
    def sharded_table(self) -> Table:
        weight = self._parameters.get("weight")  # past `__getattr__`, which is slow
        table = None if weight is None else table_of(weight)
        if table is None:
            raise RuntimeError(
                "The `weight` of a sharded table was replaced, by an assignment, a parametrization, pruning, "
                "`functional_call` or `torch.export`. Copy new values into it, or call `strategy.unshard()` first."
            )
        return table

    def _own_tables(self) -> dict[str, Table]:
        """By the name of the parameter."""
        found = {name: table_of(parameter) for name, parameter in self._parameters.items() if parameter is not None}
        return {name: table for name, table in found.items() if table is not None}

    @contextmanager
    def _hiding_parameters(self, names: Iterable[str]) -> Iterator[None]:
        """Inside it, torch's methods skip these parameters."""
        aside = {name: self._parameters[name] for name in names}
        self._parameters.update(dict.fromkeys(aside))
        try:
            yield
        finally:
            self._parameters.update(aside)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A table follows a cast, but stays on the device where the plan put it."""
        tables = self._own_tables()
        for table in tables.values():
            converted = fn(torch.empty(0, dtype=table.dtype, device="cpu"))
            _cast(table, converted.dtype)
        with self._hiding_parameters(tables):
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, object], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:
            return
        for name in self._own_tables():
            entry = destination.get(prefix + name)
            if isinstance(entry, ShardedTensor):
                entry.lazy_view.storage.is_in_state_dict = True  # what is gathered for it goes when the dict does

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, object], *args: object
    ) -> None:
        """Torch is left to report the entries that do not fit."""
        tables = {
            name: table for name, table in self._own_tables().items() if _fits(table, state_dict.get(prefix + name))
        }
        for name, table in tables.items():
            value = state_dict.pop(prefix + name)
            is_assigned = local_metadata.get("assign_to_params_buffers") and not table.shows_shard
            replaces_shards = is_assigned and table.plan is not None
            if replaces_shards:
                before_assigned_load(table, value)
            if is_assigned:
                _cast(table, value.dtype)
            load_weight(table, value)
            if replaces_shards:
                watch_assigned(table, value)
        with self._hiding_parameters(tables):
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError("A module with a sharded table cannot be scripted. Call `strategy.unshard()` first.")

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """A copy has the plain class."""
        for table in self._own_tables().values():
            if not isinstance(table.weight, ShardedTensor):
                where = "inside `local_shards()`" if table.shows_shard else "while the strategy is setting it up"
                raise TypeError(f"The module of table '{table.name}' cannot be copied or pickled {where}.")
        return object.__new__, (self.plain_class,), self.__getstate__()


def _cast(table: Table, dtype: torch.dtype) -> None:
    """The shard stays as it is stored, and is read in the new dtype until the next set-up converts it."""
    table.dtype = dtype
    if isinstance(table.weight, ShardedTensor):
        show_whole(table)


def _fits(table: Table, value: object) -> bool:
    shape = getattr(value, "shape", None)
    return shape == (table.rows, table.cols) or (table.shows_shard and shape == table.local_shape)


@torch.no_grad()
def load_weight(table: Table, value: Tensor | Source) -> None:
    """Load from a whole tensor or a `Source` or, inside `local_shards()`, from this rank's shard."""
    if table.shows_shard and isinstance(value, Tensor) and value.shape == table.local_shape:
        table.shard_for_write().copy_(value)
    elif table.plan is None or table.shows_shard:
        table.load(value)
    elif isinstance(value, Tensor):
        # Loading rounds to nearest by any route, where a write would round stochastically.
        table.weight.detach().copy_(table.codec.round_to_nearest(value))
    else:
        with service_of(table).loading(table):
            table.load(value)


class ComputingWithWeight(Sharded):
    """For a module whose `forward` is not that of a stock table."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if not is_dynamo_compiling():
            for table in self._own_tables().values():
                check_before_use(table)
        return super().__call__(*args, **kwargs)


def _is_plain_lookup(module: Any, table: Table) -> bool:
    """Whether the lookup engine gives what the module's own `forward` would. If not, that computes with `weight`."""
    check_before_use(table)
    if module.max_norm is not None or module.scale_grad_by_freq or compat.in_function_transform():
        return False
    return not table.others or module.padding_idx == table.padding_idx


class _ShardedEmbedding(Sharded):
    @only_inlined
    def forward(self, input: Tensor) -> Tensor:
        if is_dynamo_compiling() and (result := trace_lookup(self, input)) is not None:
            return result
        return self.eager_forward(input)

    @torch.compiler.disable
    def eager_forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):
            raise tracing_error(self.sharded_table)
        if getattr(input, "is_nested", False) and input.layout == torch.jagged:
            rows = self.eager_forward(input.values()).clone()
            return torch.nested.nested_tensor_from_jagged(rows, input.offsets(), input.lengths())  # type: ignore[attr-defined]
        table = self.sharded_table
        if not _is_plain_lookup(self, table):
            return super().forward(input)
        return look_up(engine_of(table), embedding_lookup(table, input))


class _ShardedBag(Sharded):
    @only_inlined
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if is_dynamo_compiling() and (result := trace_lookup(self, input, offsets, per_sample_weights)) is not None:
            return result
        return self.eager_forward(input, offsets, per_sample_weights)

    @torch.compiler.disable
    def eager_forward(self, input: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None) -> Tensor:
        if isinstance(input, Proxy):
            raise tracing_error(self.sharded_table)
        assert isinstance(self, nn.EmbeddingBag)
        table = self.sharded_table
        if not _is_plain_lookup(self, table):
            return super().forward(input, offsets, per_sample_weights)
        lookup = bag_lookup(table, input, offsets, per_sample_weights, self.mode, self.include_last_offset)
        return look_up(engine_of(table), lookup)


# By the stock `forward` that each replaces.
MIXINS = {nn.Embedding.forward: _ShardedEmbedding, nn.EmbeddingBag.forward: _ShardedBag}
