"""Which class a table's parameter has in each phase. See Note [The parameter changes class]."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.lookup.engine import LookupEngine
from lightning_shard.nn.view.reads import GraphCell, pin
from lightning_shard.nn.view.tensors import OF_THE_PARAMETER, WholeWeight, name_of
from lightning_shard.nn.view.writes import wrong_shape
from lightning_shard.phase import Phase
from lightning_shard.remote.nodes import Weight
from lightning_shard.remote.service import Service, service_of
from lightning_shard.store.table import Table, table_of
from lightning_shard.tensors.arrays import constant

LARGEST_KEPT = 256 << 20  # bytes of a tensor that is gathered when the run ends

_NOT_A_READ = {
    *OF_THE_PARAMETER,
    *("shape", "size", "numel", "nelement", "__len__", "nbytes", "stride", "is_contiguous", "device", "is_cuda"),
    *("is_cpu", "get_device", "grad", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "data_ptr"),
}


class ShardWeight(nn.Parameter):
    """A table's parameter after the Trainer has returned, when no other rank would answer: this rank's shard."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, access = name_of(func)
        with compat.plain_torch_functions():
            weights = () if name in _NOT_A_READ else compat.tree_leaves((args, kwargs))
            for table in (table_of(weight) for weight in weights if isinstance(weight, cls)):
                assert table is not None
                refuse_tracing(table)
                table.take_block()
                if access == "__set__" and args[1].shape not in (table.local_shape, (table.rows, table.cols)):
                    raise ValueError(wrong_shape(table, tuple(args[1].shape), name))
                if access != "__set__" and not (name.endswith("_") and name[-2] != "_"):
                    _warn_of_shard(table)
            return func(*args, **kwargs or {})


def _warn_of_shard(table: Table) -> None:
    message = (
        f"The Trainer has returned, so the weight of table '{table.name}' is only this rank's shard: "
        f"{table.local_shape} of {(table.rows, table.cols)}. For the whole model, call `strategy.unshard()` or "
        "`strategy.full_state_dict()` on every rank. For the shard, use `with strategy.local_shards():`."
    )
    if table.local_shape != (table.rows, table.cols):
        service_of(table).warn_once("shard", message)


def refuse_tracing(table: Table) -> None:
    if compat.is_tracing() or (Phase.FORWARD not in table.engine.phases.activities and torch.compiler.is_exporting()):
        raise RuntimeError(
            f"Table '{table.name}' is sharded, so a traced or exported model could not look it up. Call "
            "`strategy.unshard()` on every rank first."
        )


class UnplacedWeight(nn.Parameter):
    """A table while optimizers are built: state of its shape takes no memory until the table has a place."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with compat.plain_torch_functions():
            if func in (torch.zeros_like, torch.full_like) and args:
                weight: Tensor = args[0]
                value = args[1] if len(args) > 1 else kwargs.get("fill_value", 0)
                dtype = table.held_dtype if (table := table_of(weight)) and table.is_half else weight.dtype
                return constant(value, weight.shape, kwargs.get("dtype") or dtype)
            return func(*args, **kwargs)


class WeightClasses:
    """Follows the phases of one model's run."""

    def __init__(self, engine: LookupEngine) -> None:
        self._engine, self._shown = engine, object()

    def __call__(self) -> None:
        phases = self._engine.phases
        kind: Any
        if phases.shows_shards:
            kind = UnplacedWeight if phases.innermost is Phase.BUILDING_OPTIMIZERS else None
        else:
            kind = WholeWeight if phases.is_served or Phase.CALLING in phases else ShardWeight
        if kind is not WholeWeight and phases.innermost is not Phase.UPDATING:
            self._engine.deferred.build()
        if kind is self._shown:
            return
        self._shown = kind
        self._engine.service.gathered.clear()
        for table in self._engine.tables:
            is_exempt = kind is None or (table.plan is None and kind is not UnplacedWeight)
            if kind is ShardWeight and table.is_resident and table.local_shape == (table.rows, table.cols):
                is_exempt = True
            table.weight.__class__ = table.plain_class if is_exempt else kind


def keep_values(service: Service) -> None:
    """At the end of a run, gather the tensors that this rank still holds, since nobody will answer for them later."""
    with compat.plain_torch_functions(), service.quietly():
        for cell in list(service.cells):
            if isinstance(cell, GraphCell) or cell.node.nbytes > LARGEST_KEPT:
                continue
            # On an accelerator, Lightning's teardown moves the plain weight away from its views too.
            if cell.is_alias and isinstance(cell.node, Weight) and service.channel.device.type == "cpu":
                service.kept_views[cell] = cell.node
            with suppress(MemoryError):  # it then stays sharded, as a larger one does
                pin(cell)


def resume_views(service: Service) -> None:
    """At the start of a run, the views of weights that `keep_values` gathered follow their tables again."""
    while service.kept_views:
        cell, node = service.kept_views.popitem()
        cell.node, cell.real, cell.is_alias = node, None, True
