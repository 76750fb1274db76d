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

from lightning_shard.lookup import regions
from lightning_shard.lookup.arguments import Lookup, bag_lookup, embedding_lookup
from lightning_shard.lookup.autograd import look_up
from lightning_shard.lookup.call_sites import users_frame
from lightning_shard.lookup.pending import plain
from lightning_shard.weight.reads import read, read_rows
from lightning_shard.weight.remote.nodes import Weight
from lightning_shard.weight.remote.service import engine_of
from lightning_shard.weight.views import Call, Handler, Redirect, View, needs_gradient
from lightning_shard.weight.writes import before_local_write, check_writable, write_rows

_SIGNATURES = {function: inspect.signature(function) for function in (F.embedding, F.embedding_bag)}
_INTEGERS = (torch.int64, torch.int32)


def _real(value: Any) -> Any:
    """An argument with ordinary tensors in the place of its views."""
    if isinstance(value, View):
        return read(value)
    if type(value) in (tuple, list):
        return type(value)(map(_real, value))
    return value


def _row_ids(view: View, index: object) -> Tensor | None:
    """The checked ids of the rows that an index chooses, or None if the index is of another kind."""
    # Torch takes a list with other contents for a tuple of indices.
    is_flat_list = isinstance(index, list) and all(isinstance(item, Integral | np.bool_) for item in index)
    if (is_flat_list or isinstance(index, np.ndarray | range)) and np.asarray(index).dtype.kind in "iub":
        index = torch.as_tensor(np.array(index), device=view.device)
    if not isinstance(index, View | Tensor):
        return None
    if index.dtype == torch.bool and tuple(index.shape) == view.shape[:1]:
        return plain(_real(index)).nonzero().squeeze(1).to(view.device)
    if index.dtype not in _INTEGERS:
        return None
    return _checked_ids(view, index, may_be_negative=True)


def _checked_ids(view: View, index: View | Tensor, may_be_negative: bool = False) -> Tensor:
    """As int64, counted from the view's first row."""
    ids = plain(_real(index)).to(view.device, torch.int64)
    rows = view.shape[0]
    lowest = -rows if may_be_negative else 0
    bad = ids[(ids < lowest) | (ids >= rows)]
    if len(bad):
        raise IndexError(
            f"Table '{view.storage.table.name}' was asked for id {int(bad[0])}, but its valid ids are 0 to {rows - 1}. "
            "Map the ids into that range, or give the table more rows."
        )
    return ids % rows


def _is_table(view: View) -> bool:
    """Whether it is a table's weight as it stands, which a lookup can read."""
    return view.storage.is_alias and isinstance(view.storage.node, Weight) and view.is_whole


def _read_distinct(view: View, distinct: Tensor, is_sparse: bool = False) -> Tensor:
    """The view's rows at ascending ids."""
    return view.inside_rows(read_rows(view, distinct + view.span.start, is_sparse))


def _change_rows(
    view: View, ids: Tensor, change: Callable[[Tensor, Tensor], object], adds: bool = False, is_repeatable: bool = False
) -> None:
    """`change` gets a copy of the distinct rows, and each id's place among them. What it changes is sent back."""
    distinct, places = ids.unique(return_inverse=True)
    distinct += view.span.start
    with torch.no_grad():
        before = read_rows(view, distinct)
        after = before.clone(memory_format=torch.contiguous_format)
        change(view.inside_rows(after), places)
    write_rows(view.storage, distinct, before, after, adds, is_repeatable)


def _adds(write: Call) -> bool:
    """Whether the ranks' calls are summed. See Note [One write for all ranks]."""
    if write.name == "index_put_":
        return bool(write.argument(3, "accumulate"))
    if write.name == "__setitem__":
        frame = users_frame()
        return frame.f_lasti in _ends_of_additions(frame.f_code)
    return write.name == "index_add_"


@lru_cache(maxsize=64)
def _ends_of_additions(code: CodeType) -> set[int]:
    """The offsets at which the code assigns the result of an `x[ids] += y` or `-=`.

    Torch is told only of a read and of an assignment, so the bytecode is the one place where the addition shows.
    """
    steps = [step for step in dis.get_instructions(code) if step.opname != "SWAP"]
    return {
        store.offset
        for operation, store in pairwise(steps)
        if operation.opname == "BINARY_OP" and operation.argrepr in ("+=", "-=") and store.opname == "STORE_SUBSCR"
    }


def add_sparse(call: Call) -> object:
    """`add_` or `sub_` of an ordinary sparse tensor, as an `index_add_` of its rows."""
    view, sparse = call.args
    if not (isinstance(view, View) and view.is_whole and view.shape == sparse.shape) or sparse.requires_grad:
        return NotImplemented
    ids = sparse.coalesce().indices()[0].unique()
    rows = sparse.index_select(0, ids).to_dense().to(view.dtype)
    alpha = call.kwargs.get("alpha", 1)
    if "sub" in call.name:
        alpha = -alpha
    return Redirect.to_method("index_add_", view, 0, ids, rows, alpha=alpha, result=view)


def _may_index(call: Call, is_write: bool) -> bool:
    """Whether single rows should travel. If not, the call is left to `fallback`."""
    view = call.first
    if not isinstance(view, View) or not view.is_row_first or view.is_few_rows or call.kwargs.get("out") is not None:
        return False
    if not is_write:
        return not view.is_here
    check_writable(view)
    before_local_write(view, [*call.args[1:], *call.kwargs.values()])
    return view.storage.real is None


def _take(view: View, ids: Tensor) -> Tensor:
    """`view[ids]`."""
    table = view.storage.table
    has_gradient_of_lookup = _is_table(view) and table.padding_idx is None and not table.is_sparse
    if has_gradient_of_lookup and (view.needs_gradient_now or regions.is_reentrant()):
        with torch.set_grad_enabled(view.needs_gradient_now):
            return look_up(engine_of(table), embedding_lookup(table, ids))
    distinct, places = ids.unique(return_inverse=True)
    return _read_distinct(view, distinct)[places]


def by_index(call: Call) -> object:
    """`__getitem__`, `__setitem__` or `index_put_`, with ids or a mask of rows first."""
    is_write = call.name != "__getitem__"
    if len(call.args) < 2 or not _may_index(call, is_write):
        return NotImplemented
    view, index, *rest = call.args
    if not isinstance(index, tuple) and call.name != "index_put_":
        index = (index,)
    row_index, *other_indices = index
    if call.name == "__setitem__" and not other_indices and _is_masked_fill(view, row_index, rest[0]):
        return Redirect.to_method("masked_fill_", view, row_index, rest[0], result=None)
    ids = _row_ids(view, row_index)
    if ids is None:
        return NotImplemented
    if not is_write and not other_indices:
        return _take(view, ids)

    # These are read before the rows, so that ranks with equal code ask in the same order.
    other_indices = _real(other_indices)
    rest = _real(rest)
    kwargs = {name: _real(value) for name, value in call.kwargs.items()}

    def run(rows: Tensor, places: Tensor) -> object:
        return call.func(rows, (places, *other_indices), *rest, **kwargs)

    if not is_write:
        distinct, places = ids.unique(return_inverse=True)
        return run(_read_distinct(view, distinct), places)
    _change_rows(view, ids, run, _adds(call))
    return None if call.name == "__setitem__" else view


def _is_masked_fill(view: View, index: object, value: object) -> bool:
    """`view[mask] = scalar`, with a mask of single elements."""
    is_mask = isinstance(index, View | Tensor) and index.dtype == torch.bool and tuple(index.shape) == view.shape
    return is_mask and not getattr(value, "shape", ())


def _along_rows(call: Call) -> object:
    """`index_select`, `index_copy_`, `index_fill_` or `index_add_` on dimension 0."""
    is_write = call.name.endswith("_")
    if not _may_index(call, is_write):
        return NotImplemented
    view = call.args[0]
    index = call.argument(2, "index")
    if call.argument(1, "dim") not in (0, -len(view.shape)):
        return NotImplemented
    if not isinstance(index, View | Tensor) or index.dtype not in _INTEGERS or len(index.shape) != 1:
        return NotImplemented
    ids = _checked_ids(view, index, may_be_negative=call.name == "index_fill_")
    if not is_write:
        return _take(view, ids)
    rest = _real(call.args[3:])
    kwargs = {name: _real(value) for name, value in call.kwargs.items() if name not in ("dim", "index")}
    _change_rows(view, ids, lambda rows, places: call.func(rows, 0, places, *rest, **kwargs), _adds(call))
    return view


def _embedding(call: Call) -> object:
    """`F.embedding` or `F.embedding_bag`: a lookup if the table's own settings describe it."""
    if call.func not in _SIGNATURES:
        return NotImplemented
    bound = _SIGNATURES[call.func].bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    view = bound.arguments.pop("weight")
    if not isinstance(view, View) or len(view.shape) != 2 or not view.is_row_first or view.storage.real is not None:
        return NotImplemented
    options = {name: _real(value) for name, value in bound.arguments.items()}
    ids = options.pop("input")
    if ids.dtype not in _INTEGERS:
        return NotImplemented
    if options["padding_idx"] is not None:
        if not -view.shape[0] <= options["padding_idx"] < view.shape[0]:
            return NotImplemented
        options["padding_idx"] %= view.shape[0]

    if options["max_norm"] is not None and not regions.is_recomputing():  # the forward pass has done it
        with regions.unrecorded():
            _renormalize(view, ids, options["max_norm"], options["norm_type"])
    if not _is_lookup(view, options):
        return _embed_fetched_rows(call.func, view, ids, options)
    table = view.storage.table
    with torch.set_grad_enabled(view.needs_gradient_now):
        lookup: Lookup
        if call.func is F.embedding:
            lookup = embedding_lookup(table, ids)
        else:
            bags = [options[name] for name in ("offsets", "per_sample_weights", "mode", "include_last_offset")]
            lookup = bag_lookup(table, ids, *bags)
        return look_up(engine_of(table), lookup)


def _is_lookup(view: View, options: dict[str, Any]) -> bool:
    """Whether a lookup gives the same result and the same gradients."""
    table = view.storage.table
    if not _is_table(view) or options["padding_idx"] != table.padding_idx:
        return False
    has_gradient_of_lookup = options["sparse"] == table.is_sparse and not options["scale_grad_by_freq"]
    sample_weights = options.get("per_sample_weights")
    if regions.is_reentrant():
        return has_gradient_of_lookup and sample_weights is None
    if view.needs_gradient_now:
        return has_gradient_of_lookup
    return not (torch.is_grad_enabled() and needs_gradient(sample_weights))


def _embed_fetched_rows(function: Callable[..., Tensor], view: View, ids: Tensor, options: dict[str, Any]) -> Tensor:
    """Torch's own function, on a small table of just the distinct rows."""
    distinct, places = _checked_ids(view, ids).unique(return_inverse=True)
    padding_idx = options["padding_idx"]
    padding_place = None
    if padding_idx is not None and (distinct == padding_idx).any():
        padding_place = int((distinct < padding_idx).sum())
    rows = _read_distinct(view, distinct, options["sparse"])
    if not len(rows):  # torch refuses a table without rows
        rows = F.pad(rows, (0, 0, 0, 1))
    options = options | {"max_norm": None, "sparse": False, "padding_idx": padding_place}
    return function(places.to(ids.dtype), rows, **options)


def _renormalize(view: View, ids: Tensor, max_norm: float, norm_type: float) -> None:
    """Each rank does it for the rows that it looks up, and doing it twice changes nothing."""

    def renormalize(rows: Tensor, places: Tensor) -> None:
        torch.embedding_renorm_(rows, torch.arange(len(rows), device=rows.device), max_norm, norm_type)

    _change_rows(view, _checked_ids(view, ids), renormalize, is_repeatable=True)


HANDLERS: dict[str, Handler] = {
    "index_put_": by_index,
    **dict.fromkeys(("index_select", "index_copy_", "index_fill_", "index_add_"), _along_rows),
    **dict.fromkeys(("embedding", "embedding_bag"), _embedding),
}
