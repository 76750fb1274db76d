"""The gradient of a table with `sparse=True`, which has to act as torch's sparse tensor does."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from lightning_shard.store.gradients import sparse_rows
from lightning_shard.weight import maps, names, reductions, structural, writes
from lightning_shard.weight.fallback import written_by
from lightning_shard.weight.reads import read, read_sparse
from lightning_shard.weight.remote.service import LazyStorage
from lightning_shard.weight.views import Call, View

_AS_IF_DENSE = {"detach", "data", *reductions.HANDLERS, *names.ABOUT_SHAPE}
_NEED_NO_ROWS = {*names.ABOUT_TYPE, "is_coalesced", "sparse_dim", "dense_dim"}


def on_sparse_gradient(call: Call) -> object:
    """A sparse gradient is small, so it is brought here. Changes and reductions are left to the usual handlers."""
    name = call.name
    view = call.args[0]
    if name in ("coalesce", "to_sparse"):
        return view
    if name in _AS_IF_DENSE or written_by(call):
        return NotImplemented
    if name == "to_dense" and not view.is_here:
        return view.derive(view.base)
    if name in ("values", "_values"):
        return _writable_values(view)
    if name in names.CONVERSIONS and structural.convert(call) is view:
        return view
    return call.run_with(partial(_as_tensor, needs_rows=name not in _NEED_NO_ROWS))


def _as_tensor(view: View, needs_rows: bool) -> Tensor:
    if not view.is_sparse:
        return read(view)
    rows, cols = view.shape
    if needs_rows:
        ids, values = read_sparse(view)
    else:
        ids = torch.empty(0, dtype=torch.int64, device=view.device)
        values = torch.empty(0, cols, dtype=view.dtype, device=view.device)
    return sparse_rows(ids, values, (rows, cols))


def _writable_values(gradient: View) -> View:
    """`values()`, as a copy whose changes are sent to the shards."""
    ids, values = read_sparse(gradient)
    sent = values.clone()  # what the shards hold

    def send_changes() -> None:
        writes.write_rows(gradient.storage, ids, sent, values)
        sent.copy_(values)

    node = maps.constant(tuple(values.shape), values.dtype)
    return View.of(LazyStorage(gradient.service, gradient.storage.table, node, real=values, on_write=send_changes))
