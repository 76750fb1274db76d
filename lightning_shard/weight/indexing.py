"""Reads and writes of rows by their ids. The rows are brought here, and torch's own function runs on them."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from numbers import Integral
from types import CodeType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard.lookup.arguments import bag_lookup, embedding_lookup
from lightning_shard.lookup.autograd import look_up
from lightning_shard.lookup.engine import users_frame
from lightning_shard.lookup.pending import plain
from lightning_shard.weight.reads import read, read_rows
from lightning_shard.weight.remote.nodes import Weight
from lightning_shard.weight.remote.service import engine_of
from lightning_shard.weight.views import Call, Instead, View
from lightning_shard.weight.writes import before_local_write, check_writable, write_rows

_SIGNATURES = {function: inspect.signature(function) for function in (F.embedding, F.embedding_bag)}
_INTEGERS = (torch.int64, torch.int32)


def _real(value: Any) -> Any:
    if isinstance(value, View):
        return read(value)
    return type(value)(map(_real, value)) if type(value) in (tuple, list) else value


def _row_ids(view: View, index: Any, may_be_negative: bool) -> Tensor | None:
    """Checked ids in the view's own rows, or None if the index is of another kind."""
    is_flat = isinstance(index, list) and all(isinstance(x, Integral | np.bool_) for x in index)  # or it may be a tuple
    if (is_flat or isinstance(index, np.ndarray | range)) and np.asarray(index).dtype.kind in "iub":
        index = torch.as_tensor(np.array(index), device=view.device)
    if not isinstance(index, View | Tensor):
        return None
    if index.dtype == torch.bool and tuple(index.shape) == view.shape[:1]:
        return plain(_real(index)).nonzero().squeeze(1).to(view.device)
    if index.dtype not in _INTEGERS:
        return None
    ids, rows = plain(_real(index)).to(view.device, torch.int64), view.shape[0]
    if len(bad := ids[(ids < (-rows if may_be_negative else 0)) | (ids >= rows)]):
        raise IndexError(
            f"Table '{view.storage.table.name}' was asked for id {int(bad[0])}, but its valid ids are 0 to {rows - 1}. "
            "Map the ids into that range, or give the table more rows."
        )
    return ids % rows


def _is_table(view: View) -> bool:
    """Whether a lookup reads it."""
    return view.storage.is_alias and isinstance(view.storage.node, Weight) and view.is_whole


def _on_rows(view: View, ids: Tensor, run: Callable[[Tensor, Tensor], Any], writes: Call | None = None) -> Any:
    """`run` gets the distinct rows and each id's place among them."""
    distinct, places = ids.unique(return_inverse=True)
    distinct += view.span.start
    if writes is None:
        return run(view.inside_rows(read_rows(view, distinct)), places)
    with torch.no_grad():
        before = read_rows(view, distinct)
        after = before.clone(memory_format=torch.contiguous_format)
        run(view.inside_rows(after), places)
    write_rows(view.storage, distinct, before, after, _adds(writes))
    return view


def _adds(write: Call) -> bool:
    """Whether the ranks' calls are summed. See Note [One write for all ranks]."""
    if write.name == "index_put_":
        return any((*write.args[3:], write.kwargs.get("accumulate")))
    if write.name == "__setitem__":
        frame = users_frame()
        return frame.f_lasti in _ends_of_additions(frame.f_code)
    return write.name == "index_add_"


@lru_cache(maxsize=64)
def _ends_of_additions(code: CodeType) -> set[int]:
    """Where it runs the assignment of an `x[ids] += y` or `-=`. Torch is told only of a read and of an assignment."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "SWAP"]
    return {
        store.offset
        for operation, store in pairwise(steps)
        if operation.opname == "BINARY_OP" and operation.argrepr in ("+=", "-=") and store.opname == "STORE_SUBSCR"
    }


def add_sparse(call: Call) -> Any:
    """`add_` or `sub_` of an ordinary sparse tensor, as an `index_add_` of its rows."""
    view, sparse = call.args
    if not (isinstance(view, View) and view.is_whole and view.shape == sparse.shape) or sparse.requires_grad:
        return NotImplemented
    ids = sparse.coalesce().indices()[0].unique()
    alpha = call.kwargs.get("alpha", 1) * (-1 if "sub" in call.name else 1)
    rows = sparse.index_select(0, ids).to_dense().to(view.dtype)
    return Instead(Call(Tensor.index_add_, "index_add_", (view, 0, ids, rows), {"alpha": alpha}), view)


def _may_index(call: Call, writes: bool) -> bool:
    view = call.args[0] if call.args else None
    if not isinstance(view, View) or not view.is_row_first or view.is_few_rows or call.kwargs.get("out") is not None:
        return False
    if writes:
        check_writable(view)
        before_local_write(view, [*call.args[1:], *call.kwargs.values()])
    return view.storage.real is None and (writes or not view.is_here)


def _take(view: View, ids: Tensor) -> Tensor:
    table, is_tracked = view.storage.table, view.tracks and torch.is_grad_enabled()
    if _is_table(view) and is_tracked and table.padding_idx is None and not table.is_sparse:
        return look_up(engine_of(table), embedding_lookup(table, ids))
    return _on_rows(view, ids, lambda rows, places: rows[places])


def by_index(call: Call) -> Any:
    """`__getitem__`, `__setitem__` or `index_put_`, with ids or a mask of rows first."""
    writes = call.name != "__getitem__"
    if len(call.args) < 2 or not _may_index(call, writes):
        return NotImplemented
    view, index, *rest = call.args
    first, *others = index if isinstance(index, tuple) or call.name == "index_put_" else (index,)
    is_mask = isinstance(first, View | Tensor) and first.dtype == torch.bool and tuple(first.shape) == view.shape
    if is_mask and call.name == "__setitem__" and not others and not getattr(rest[0], "shape", ()):
        return Instead(Call(Tensor.masked_fill_, "masked_fill_", (view, first, rest[0]), {}), None)
    if (ids := _row_ids(view, first, may_be_negative=True)) is None:
        return NotImplemented
    if not writes and not others:
        return _take(view, ids)
    others, rest = _real(others), _real(rest)  # before the rows, so that ranks with equal code ask in the same order
    kwargs = {name: _real(value) for name, value in call.kwargs.items()}
    result = _on_rows(view, ids, lambda x, at: call.func(x, (at, *others), *rest, **kwargs), call if writes else None)
    return None if call.name == "__setitem__" else result


def along_rows(call: Call) -> Any:
    """`index_select`, `index_copy_`, `index_fill_` or `index_add_` on dimension 0."""
    writes = call.name.endswith("_")
    if not _may_index(call, writes):
        return NotImplemented
    view, *rest = call.args
    kwargs = dict(call.kwargs)
    dim, index = (rest.pop(0) if rest else kwargs.pop(name, None) for name in ("dim", "index"))
    if dim not in (0, -len(view.shape)) or getattr(index, "dtype", None) not in _INTEGERS or len(index.shape) != 1:
        return NotImplemented
    ids = _row_ids(view, index, may_be_negative=call.name == "index_fill_")
    assert ids is not None
    if not writes:
        return _take(view, ids)
    rest, kwargs = _real(rest), {name: _real(value) for name, value in kwargs.items()}
    return _on_rows(view, ids, lambda rows, places: call.func(rows, 0, places, *rest, **kwargs), call)


def embedding(call: Call) -> Any:
    """`F.embedding` or `F.embedding_bag`: a lookup if the table's own settings describe it."""
    if call.func not in _SIGNATURES:
        return NotImplemented
    bound = _SIGNATURES[call.func].bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    view = bound.arguments.pop("weight")
    if not isinstance(view, View) or len(view.shape) != 2 or not view.is_row_first or view.storage.real is not None:
        return NotImplemented
    options = {name: _real(value) for name, value in bound.arguments.items()}
    given, padding, rows = options.pop("input"), options["padding_idx"], view.shape[0]
    if given.dtype not in _INTEGERS or (padding is not None and not -rows <= padding < rows):
        return NotImplemented
    padding = None if padding is None else padding % rows
    if options["max_norm"] is not None:
        _renormalize(view, given, options["max_norm"], options["norm_type"])
    table, sample_weights = view.storage.table, options.get("per_sample_weights")
    is_tracked = view.tracks and torch.is_grad_enabled()
    is_same_gradient = options["sparse"] == table.is_sparse and not options["scale_grad_by_freq"]
    has_other_gradient = sample_weights is not None and sample_weights.requires_grad and torch.is_grad_enabled()
    if (
        _is_table(view)
        and padding == table.padding_idx
        and (is_same_gradient if is_tracked else not has_other_gradient)
    ):
        with torch.set_grad_enabled(is_tracked):
            if call.func is F.embedding:
                return look_up(engine_of(table), embedding_lookup(table, given))
            bags = (options["offsets"], sample_weights, options["mode"], options["include_last_offset"])
            return look_up(engine_of(table), bag_lookup(table, given, *bags))
    ids = _row_ids(view, given, may_be_negative=False)
    assert ids is not None
    distinct, places = ids.unique(return_inverse=True)
    is_padded = padding is not None and bool((distinct == padding).any())
    is_sparse = options["sparse"]
    options |= {
        "max_norm": None,
        "sparse": False,
        "padding_idx": int((distinct < padding).sum()) if is_padded else None,
    }
    values = view.inside_rows(read_rows(view, distinct + view.span.start, is_sparse))
    return call.func(places.to(given.dtype), values if len(values) else F.pad(values, (0, 0, 0, 1)), **options)


def _renormalize(view: View, given: Tensor, max_norm: float, norm_type: float) -> None:
    """Each rank does it for the rows that it looks up, and doing it twice changes nothing."""
    ids = _row_ids(view, given, may_be_negative=False)
    assert ids is not None
    distinct = ids.unique() + view.span.start
    with torch.no_grad():
        before = read_rows(view, distinct)
        after = before.clone(memory_format=torch.contiguous_format)
        every = torch.arange(len(distinct), device=view.device)
        torch.embedding_renorm_(view.inside_rows(after), every, max_norm, norm_type)
    write_rows(view.storage, distinct, before, after, is_repeatable=True)


HANDLERS: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(("__getitem__", "__setitem__", "index_put_"), by_index),
    **dict.fromkeys(("index_select", "index_copy_", "index_fill_", "index_add_"), along_rows),
    **dict.fromkeys(("embedding", "embedding_bag"), embedding),
}
