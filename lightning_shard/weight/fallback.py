"""Any torch function at all: the rows that its arguments span are brought here, and what it changes is sent back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.weight.maps import IN_PLACE_OPERATORS
from lightning_shard.weight.reads import pin, read_span
from lightning_shard.weight.views import Call, View, map_results
from lightning_shard.weight.writes import before_local_write, check_writable, write_span

# These give addresses, which must stay valid and be equal for tensors that share a storage.
_ADDRESSES = {"data_ptr", "untyped_storage", "storage", "_typed_storage", "is_set_to", "__dlpack__"}
_WRITE_TO_FIRST = {*IN_PLACE_OPERATORS, "__setitem__", "all_reduce", "broadcast", "reduce", "recv"}


def views_in(value: Any) -> list[View]:
    found: list[View] = []
    compat.tree_map_only(View, found.append, value)
    return found


def written_by(call: Call) -> list[View]:
    is_in_place = call.name in _WRITE_TO_FIRST or call.kwargs.get("inplace")
    if is_in_place or (call.name.endswith("_") and not call.name.endswith("__")):
        return views_in(call.args[0] if call.args else next(iter(call.kwargs.values())))
    return views_in(call.kwargs.get("out"))


def fallback(call: Call, written: Sequence[View] | None = None) -> Any:
    views, written = views_in((call.args, call.kwargs)), written_by(call) if written is None else written
    is_init = getattr(call.func, "__module__", "") == "torch.nn.init"  # which turns gradients off by itself
    for view in written:
        if not is_init:
            check_writable(view)
        before_local_write(view, [x for x in compat.tree_leaves((call.args, call.kwargs)) if torch.is_grad_enabled()])
        if not view.storage.is_alias and not view.is_few_rows:
            pin(view.storage)
    spans, befores = {}, {}
    for view in dict.fromkeys(views):
        is_copied = view in written and view.storage.real is None
        spans[view] = read_span(view.detach() if is_copied else view, is_all_needed=call.name in _ADDRESSES)
        if is_copied:
            befores[view], spans[view] = spans[view], spans[view].clone()
    versions = {view: _version(span) for view, span in spans.items()}
    values = {view: view.within(span) for view, span in spans.items()}
    args, kwargs = compat.tree_map_only(View, values.__getitem__, (call.args, call.kwargs))
    result = call.func(*args, **kwargs)

    for view, span in spans.items():
        has_changed = view in written or _version(span) != versions[view]
        if has_changed and view.storage.on_write is not None:
            view.storage.on_write()
        elif has_changed and view.storage.real is None:
            if values[view].shape != view.shape or values[view].dtype != view.dtype:
                raise RuntimeError(
                    f"`{call.name}` would change the shape of the weight of table '{view.storage.table.name}'. Call "
                    "`strategy.unshard()` first."
                )
            if view not in befores:  # a function that writes without saying so
                view.service.gathered.clear()
                befores[view] = read_span(view.detach()) if view.is_few_rows else span
            write_span(view, befores[view], span)
    shared = {
        view: span for view, span in spans.items() if view.storage.real is None or view.storage.on_write is not None
    }
    return map_results(lambda x: _tied_back(x, values, shared), result)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else compat.version(tensor)


def _tied_back(result: Any, values: dict[View, Tensor], spans: dict[View, Tensor]) -> Any:
    """A result that is a view of an argument must be a view of the table too, or a write to it would be lost."""
    for lazy_view, span in spans.items():
        if result is values[lazy_view]:
            return lazy_view
        if isinstance(result, np.ndarray):
            table = lazy_view.storage.table
            is_stored_so = table.is_resident and table.local.dtype == lazy_view.dtype
            is_own_memory = lazy_view.service.channel.mesh.size == 1 and lazy_view.storage.is_alias and is_stored_so
            if span.is_cpu and 0 <= result.ctypes.data - span.data_ptr() < span.nbytes and not is_own_memory:
                result.flags.writeable = False
        elif type(result) is Tensor and result.layout == torch.strided and compat.is_alias(result, span):
            if result.dtype != lazy_view.dtype or result.is_conj():
                return lazy_view.service.watch(result.clone(), lazy_view.storage.table)
            view = lazy_view.viewed_as(
                result, lazy_view.span.start * lazy_view.storage.node.width - int(span.storage_offset())
            )
            return view if result.requires_grad else view.detach()
    return result
