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
from lightning_shard.weight.refs import Call, Ref, map_results
from lightning_shard.weight.writes import before_local_write, check_writable, write_span

# These give addresses, which must stay valid and be equal for tensors that share a cell.
_ADDRESSES = {"data_ptr", "untyped_storage", "storage", "_typed_storage", "is_set_to", "__dlpack__"}
_WRITE_TO_FIRST = {*IN_PLACE_OPERATORS, "__setitem__", "all_reduce", "broadcast", "reduce", "recv"}


def refs_in(value: Any) -> list[Ref]:
    found: list[Ref] = []
    compat.tree_map_only(Ref, found.append, value)
    return found


def written_by(call: Call) -> list[Ref]:
    is_in_place = call.name in _WRITE_TO_FIRST or call.kwargs.get("inplace")
    if is_in_place or (call.name.endswith("_") and not call.name.endswith("__")):
        return refs_in(call.args[0] if call.args else next(iter(call.kwargs.values())))
    return refs_in(call.kwargs.get("out"))


def fallback(call: Call, written: Sequence[Ref] | None = None) -> Any:
    refs, written = refs_in((call.args, call.kwargs)), written_by(call) if written is None else written
    is_init = getattr(call.func, "__module__", "") == "torch.nn.init"  # which turns gradients off by itself
    for ref in written:
        if not is_init:
            check_writable(ref)
        before_local_write(ref, [x for x in compat.tree_leaves((call.args, call.kwargs)) if torch.is_grad_enabled()])
        if not ref.cell.is_alias and not ref.is_few_rows:
            pin(ref.cell)
    spans, befores = {}, {}
    for ref in dict.fromkeys(refs):
        is_copied = ref in written and ref.cell.real is None
        spans[ref] = read_span(ref.detach() if is_copied else ref, is_all_needed=call.name in _ADDRESSES)
        if is_copied:
            befores[ref], spans[ref] = spans[ref], spans[ref].clone()
    versions = {ref: _version(span) for ref, span in spans.items()}
    values = {ref: ref.within(span) for ref, span in spans.items()}
    args, kwargs = compat.tree_map_only(Ref, values.__getitem__, (call.args, call.kwargs))
    result = call.func(*args, **kwargs)

    for ref, span in spans.items():
        has_changed = ref in written or _version(span) != versions[ref]
        if has_changed and ref.cell.on_write is not None:
            ref.cell.on_write()
        elif has_changed and ref.cell.real is None:
            if values[ref].shape != ref.shape or values[ref].dtype != ref.dtype:
                raise RuntimeError(
                    f"`{call.name}` would change the shape of the weight of table '{ref.cell.table.name}'. Call "
                    "`strategy.unshard()` first."
                )
            if ref not in befores:  # a function that writes without saying so
                ref.service.gathered.clear()
                befores[ref] = read_span(ref.detach()) if ref.is_few_rows else span
            write_span(ref, befores[ref], span)
    shared = {ref: span for ref, span in spans.items() if ref.cell.real is None or ref.cell.on_write is not None}
    return map_results(lambda x: _tied_back(x, values, shared), result)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else compat.version(tensor)


def _tied_back(result: Any, values: dict[Ref, Tensor], spans: dict[Ref, Tensor]) -> Any:
    """A result that is a view of an argument must be a view of the table too, or a write to it would be lost."""
    for ref, span in spans.items():
        if result is values[ref]:
            return ref
        if isinstance(result, np.ndarray):
            table = ref.cell.table
            is_stored_so = table.is_resident and table.local.dtype == ref.dtype
            is_own_memory = ref.service.channel.size == 1 and ref.cell.is_alias and is_stored_so
            if span.is_cpu and 0 <= result.ctypes.data - span.data_ptr() < span.nbytes and not is_own_memory:
                result.flags.writeable = False
        elif type(result) is Tensor and result.layout == torch.strided and compat.is_alias(result, span):
            if result.dtype != ref.dtype or result.is_conj():
                return ref.service.watch(result.clone(), ref.cell.table)
            view = ref.viewed_as(result, ref.span.start * ref.cell.node.width - int(span.storage_offset()))
            return view if result.requires_grad else view.detach()
    return result
