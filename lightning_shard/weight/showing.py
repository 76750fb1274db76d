"""Making a table's parameter the whole table, and showing its shard on request. See Note [A shard never shows]."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_shard import compat
from lightning_shard.phase import Phase
from lightning_shard.store.table import Table, table_of
from lightning_shard.weight import maps, writes
from lightning_shard.weight.remote.nodes import Weight
from lightning_shard.weight.remote.service import LazyStorage, Service, service_of
from lightning_shard.weight.remote.writes import Change
from lightning_shard.weight.tensors import ShardedTensor
from lightning_shard.weight.torchscript import guard_script_modules
from lightning_shard.weight.views import View

_IS_PARAMETER = "_is_param"  # by which `isinstance` takes a tensor of another class for an `nn.Parameter`


def show_whole(table: Table) -> None:
    """When the table gets its first place, and whenever its dtype or its device may have changed."""
    guard_script_modules()
    weight = table.weight
    shape = (table.rows, table.cols)
    whole = compat.strided_wrapper_tensor(ShardedTensor, shape, (table.cols, 1), 0, table.dtype, table.device)
    with compat.plain_torch_functions():
        if isinstance(weight, ShardedTensor):
            _follow_conversion(table, whole)
            return
        table.replace_contents(whole.requires_grad_(weight.requires_grad))
    setattr(weight, _IS_PARAMETER, True)
    table.local = nn.Parameter(torch.empty(0, device="cpu"), requires_grad=False)


def _follow_conversion(table: Table, whole: ShardedTensor) -> None:
    """A cast only changes the dtype in which the rows are read, so that one rank may cast and save the model alone.

    A second cast would then bring back the digits that the first has dropped. That one rounds the stored rows.
    """
    weight = table.weight
    earlier = weight.dtype
    if earlier == whole.dtype and weight.device == whole.device:
        return
    weight.data = whole
    if earlier == whole.dtype or table.plan is None:
        return
    service_of(table).watched.forget(Weight.key_of(table))  # in plain torch, a cast gives the weight new memory
    has_dropped_digits = torch.promote_types(earlier, table.view.dtype) != earlier
    if has_dropped_digits:
        writes.round_rows(table, earlier)


def show_plain(table: Table) -> None:
    """Undo what `show_whole` has left on a parameter that has its own values again."""
    vars(table.weight).pop(_IS_PARAMETER, None)


@contextmanager
def changing_shards(service: Service) -> Iterator[None]:
    """Around `local_shards()`. The other ranks are answered before it, and forget what they have gathered after it."""
    engine = service.engine
    change = Change(tuple(map(Weight.of, engine.tables)))
    service.ask(change)
    engine.unsummed.build()
    with engine.phases.entering(Phase.SHARDS):
        yield
    service.ask(change)


@contextmanager
def showing_shard(table: Table) -> Iterator[None]:
    """The parameter and `Table.local` swap their contents for a while."""
    weight = table.weight
    local = table.local

    def swap(holder: nn.Parameter) -> None:
        """`holder` has the shard afterwards."""
        with service_of(table).channel.pausing_answers(), compat.plain_torch_functions():
            is_trained = weight.requires_grad
            compat.swap_contents(weight, local)
            table.local = holder
            weight.requires_grad = is_trained
            table.shard_for_write()  # the cache must hold no row that may be, or has been, written

    swap(weight)
    try:
        yield
    finally:
        try:
            with torch.no_grad():
                table.absorb_assigned_data()
        finally:
            swap(local)
            local.requires_grad = False


class LazyOptimizerState(TorchFunctionMode):
    """While optimizers are built, state in the shape of a table that has no place yet takes no memory."""

    def __torch_function__(self, func: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        table = None
        if func in (torch.zeros_like, torch.ones_like, torch.full_like) and args and isinstance(args[0], Tensor):
            table = table_of(args[0])
        if table is None or table.plan is not None:
            return func(*args, **kwargs)
        scalar = torch.zeros((), dtype=table.dtype, device="cpu")
        sample = func(scalar, *args[1:], **kwargs | {"device": "cpu"})
        values = maps.constant((table.rows, table.cols), sample.dtype, sample.item())
        return ShardedTensor.of(View.of(LazyStorage(service_of(table), table, values)))
