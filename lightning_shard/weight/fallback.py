"""Any torch function at all: the rows that its arguments span are brought here, and what it changes is sent back."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.weight import names
from lightning_shard.weight.reads import pin, read_span
from lightning_shard.weight.remote.watching import version_of
from lightning_shard.weight.views import Call, View, map_results, views_in
from lightning_shard.weight.writes import before_local_write, check_writable, write_span

# These give addresses, which must stay valid and be equal for tensors that share a storage.
_ADDRESSES = {"data_ptr", "untyped_storage", "storage", "_typed_storage", "is_set_to", "__dlpack__"}
_COLLECTIVES_IN_PLACE = {"all_reduce", "broadcast", "reduce", "recv"}


def written_by(call: Call) -> list[View]:
    """The views that the call says it changes."""
    if not (names.is_in_place(call.name) or call.name in _COLLECTIVES_IN_PLACE or call.kwargs.get("inplace")):
        return views_in(call.kwargs.get("out"))
    first, *_ = *call.args, *call.kwargs.values()
    return views_in(first)


def fallback(call: Call) -> object:
    written = written_by(call)
    for view in written:
        _prepare_write(call, view)
    views = dict.fromkeys(views_in((call.args, call.kwargs)))
    arguments = {view: _Argument(view, view in written, needs_address=call.name in _ADDRESSES) for view in views}

    result = call.run_with(lambda view: arguments[view].values)

    for argument in arguments.values():
        argument.send_changes(call.name)
    copies = [argument for argument in arguments.values() if argument.is_copy]
    return map_results(partial(_as_view_of_table, copies), result)


def _prepare_write(call: Call, view: View) -> None:
    is_init = getattr(call.func, "__module__", "") == "torch.nn.init"  # which turns gradients off by itself
    if not is_init:
        check_writable(view)
    operands = compat.tree_leaves((call.args, call.kwargs)) if torch.is_grad_enabled() else []
    before_local_write(view, operands)
    if not view.storage.is_alias and not view.is_few_rows:
        pin(view.storage)


class _Argument:
    """The ordinary tensor that a function is given in the place of a view."""

    def __init__(self, view: View, is_written: bool, needs_address: bool) -> None:
        self.view = view
        self._is_written = is_written
        self._before: Tensor | None = None
        if is_written and view.storage.real is None:
            self._before = read_span(view.detach(), is_all_needed=needs_address)
            self.rows = self._before.clone()  # those of the view's span
        else:
            self.rows = read_span(view, is_all_needed=needs_address)
        self.values = view.within(self.rows)
        self._version = version_of(self.rows)

    @property
    def is_copy(self) -> bool:
        """Whether a write to it has to be passed on."""
        return self.view.storage.real is None or self.view.storage.on_write is not None

    def send_changes(self, function_name: str) -> None:
        view = self.view
        if not self.is_copy or (not self._is_written and version_of(self.rows) == self._version):
            return
        if view.storage.on_write is not None:
            view.storage.on_write()
            return
        if self.values.shape != view.shape or self.values.dtype != view.dtype:
            raise RuntimeError(
                f"`{function_name}` would change the shape of the weight of table '{view.storage.table.name}'. Call "
                "`strategy.unshard()` first."
            )
        before = self._before
        if before is None:  # the function wrote without saying so, and may have spoilt a gathered table
            view.service.gathered.clear()
            before = read_span(view.detach()) if view.is_few_rows else self.rows
        write_span(view, before, self.rows)

    def protect(self, array: np.ndarray) -> None:
        """Make an array read-only if it is a view of these rows, and a write to it would not reach the table."""
        storage = self.view.storage
        table = storage.table
        is_stored_as_shown = table.is_resident and table.local.dtype == self.view.dtype
        if storage.service.channel.mesh.size == 1 and storage.is_alias and is_stored_as_shown:
            return
        if self.rows.is_cpu and 0 <= array.ctypes.data - self.rows.data_ptr() < self.rows.nbytes:
            array.flags.writeable = False

    def view_for(self, alias: Tensor) -> View | Tensor:
        """The view of the storage that corresponds to a view of these rows."""
        view = self.view
        if alias.dtype != view.dtype or alias.is_conj():
            return _watched_copy(alias, view)
        first_element = view.span.start * view.storage.node.width
        result = view.viewed_as(alias, first_element - int(self.rows.storage_offset()))
        return result if alias.requires_grad else result.detach()


def _as_view_of_table(copies: list[_Argument], result: object) -> object:
    """A result that is a view of an argument must be a view of the table too, or a write to it would be lost."""
    for argument in copies:
        if result is argument.values:
            return argument.view
        if isinstance(result, np.ndarray):
            argument.protect(result)
        elif type(result) is Tensor and result.layout == torch.strided and compat.is_alias(result, argument.rows):
            return argument.view_for(result)
    return result


def _watched_copy(alias: Tensor, view: View) -> Tensor:
    with torch.inference_mode(False), torch.set_grad_enabled(alias.requires_grad):  # so that it has a version
        copy = alias.clone()
    view.service.watched.add(
        copy,
        f"Table '{view.storage.table.name}' was written to through a view with another dtype, which is only a copy "
        "while the table is sharded. Compute the new values, and `weight.copy_` them.",
    )
    return copy
