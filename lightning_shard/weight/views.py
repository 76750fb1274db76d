"""Strided views of lazy storages. A `ShardedTensor` is a thin wrapper around one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.store.table import Table
from lightning_shard.weight.remote.nodes import Gradient, Map, Node, TableLeaf, Weight, bare_leaf, detached, rows_of
from lightning_shard.weight.remote.service import LazyStorage, Service, service_of
from lightning_shard.weight.remote.tiles import TILE_BYTES


@dataclass(frozen=True, eq=False)
class View:
    """Strides and offset count elements of the storage's node, as if that were contiguous."""

    storage: LazyStorage
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0
    is_attached: bool = False  # it shares its storage's place in autograd, which a write may give the storage later

    @staticmethod
    def of(storage: LazyStorage) -> View:
        shape = storage.node.shape
        return View(storage, shape, contiguous_strides(shape), 0, True)

    @staticmethod
    def of_table(table: Table, leaf: TableLeaf) -> View:
        """One of a table's own arrays."""
        storage = LazyStorage(service_of(table), table, leaf, is_alias=True)
        is_attached = isinstance(leaf, Weight) and table.weight.requires_grad
        return View(storage, leaf.shape, contiguous_strides(leaf.shape), 0, is_attached)

    def derive(self, node: Node) -> View:
        """A view of a new storage, which belongs to the same table."""
        return View.of(LazyStorage(self.service, self.storage.table, node))

    def detach(self) -> View:
        return replace(self, is_attached=False)

    @property
    def tracks(self) -> bool:
        """Whether gradients flow through it. Once its values are real, autograd has the last word."""
        return self.is_attached and (self.storage.real is not None or self.storage.node.is_differentiable)

    @property
    def needs_gradient_now(self) -> bool:
        return self.tracks and torch.is_grad_enabled()

    @property
    def service(self) -> Service:
        return self.storage.service

    @property
    def dtype(self) -> torch.dtype:
        return self.storage.node.dtype

    @property
    def device(self) -> torch.device:
        if self.storage.real is not None:
            return self.storage.real.device
        return self.service.channel.mesh.device

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> range:
        """The storage's rows that it reaches."""
        if not self.numel:
            return range(0)
        width = self.storage.node.width
        last = self.offset + _reach(self.shape, self.stride)
        return range(self.offset // width, last // width + 1)

    @property
    def is_row_first(self) -> bool:
        """Whether its own row `i` lies in row `i` of its span."""
        width = self.storage.node.width
        if not (self.numel and self.shape) or (self.stride[0] != width and self.shape[0] > 1):
            return False
        return self.offset % width + _reach(self.shape[1:], self.stride[1:]) < width

    @property
    def is_cover(self) -> bool:
        """Whether it has each element of its span once, as a transposed or flattened table does."""
        is_expanded = any(size > 1 and not step for size, step in zip(self.shape, self.stride, strict=True))
        return 0 < self.numel == len(self.span) * self.storage.node.width and not is_expanded

    @property
    def is_whole(self) -> bool:
        """Whether it is the storage's node as it stands."""
        return self.shape == self.storage.node.shape and self.is_row_first and self.has_plain_rows

    @property
    def is_reshaped(self) -> bool:
        """Whether it is all of the storage's node in the same order, as a flattened table is."""
        has_every_element = self.offset == 0 and self.numel == math.prod(self.storage.node.shape)
        return has_every_element and _is_contiguous(self.shape, self.stride)

    @property
    def has_plain_rows(self) -> bool:
        """Whether each of its rows is laid out as a row of the storage is."""
        return self.shape[1:] == self.storage.node.shape[1:] and _is_contiguous(self.shape[1:], self.stride[1:])

    @property
    def is_few_rows(self) -> bool:
        """Whether it is cheaper to bring its rows here than to send work to them."""
        node = self.storage.node
        rows = len(self.span)
        return 2 * rows < node.shape[0] and rows * node.width * node.dtype.itemsize <= TILE_BYTES

    @property
    def is_here(self) -> bool:
        """Whether this rank can read it with no other's help."""
        if self.storage.real is not None:
            return True
        return self.storage.table.replicated and isinstance(bare_leaf(self.storage.node), Weight | Gradient)

    @property
    def is_sparse(self) -> bool:
        """Whether plain torch would have a sparse gradient here."""
        storage = self.storage
        is_gradient = storage.is_alias and isinstance(storage.node, Gradient) and self.is_whole
        return is_gradient and storage.table.is_sparse and not storage.table.gradient.is_dense_in_torch

    @property
    def base(self) -> Node:
        """The storage's node, through which gradients flow only if they should now."""
        return self.storage.node if self.needs_gradient_now else detached(self.storage.node)

    @property
    def spanned(self) -> Node:
        """The node of the whole rows in its span."""
        return rows_of(self.base, self.span)

    @property
    def inside_rows(self) -> Strides:
        return Strides(self.shape[1:], self.stride[1:], self.offset % self.storage.node.width)

    def as_node(self) -> Node:
        """Its own values, if it `is_row_first`."""
        if self.has_plain_rows:
            return self.spanned
        return Map(self.shape, self.dtype, self.inside_rows.__call__, (self.spanned,))

    def within(self, rows: Tensor) -> Tensor:
        """Its own values, as a view of `rows`, which are those of its span."""
        if self.is_row_first and self.has_plain_rows:
            return rows
        if not self.numel:
            return rows.reshape(self.shape)
        rows = rows.contiguous()
        start = self.offset - self.span.start * self.storage.node.width
        return rows.as_strided(self.shape, self.stride, int(rows.storage_offset()) + start)

    def twin(self) -> Tensor:
        """A meta tensor with its shape and strides."""
        whole = torch.empty(math.prod(self.storage.node.shape), dtype=self.dtype, device="meta")
        return whole.as_strided(self.shape, self.stride, self.offset)

    def in_shape(self, shape: Sequence[int]) -> View:
        """A view of one that `is_reshaped`."""
        return replace(self, shape=tuple(shape), stride=contiguous_strides(tuple(shape)))

    def viewed_as(self, view: Tensor, offset: int = 0) -> View:
        """The same storage, with the shape, strides and offset of a tensor such as a view of `twin()`."""
        return replace(self, shape=tuple(view.shape), stride=view.stride(), offset=int(view.storage_offset()) + offset)


class Strides(NamedTuple):
    """A window on each row. Calling it gives that view of some rows."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def __call__(self, rows: Tensor) -> Tensor:
        rows = rows.contiguous()
        width = math.prod(rows.shape[1:])
        start = int(rows.storage_offset()) + self.offset
        return rows.as_strided((len(rows), *self.shape), (width, *self.stride), start)

    def scatter(self, rows: Tensor, values: Tensor) -> Tensor:
        """A copy of `rows` with `values` in the window."""
        rows = rows.clone(memory_format=torch.contiguous_format)
        self(rows).copy_(values)
        return rows


class Call(NamedTuple):
    """A call of a torch function, with a `View` in the place of each `ShardedTensor`."""

    func: Any
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def first(self) -> object:
        """The first positional argument, or None."""
        return self.args[0] if self.args else None

    def argument(self, position: int, name: str, default: object = None) -> object:
        """One that may be given by position or by name."""
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, default)

    def run_with(self, replacement: Callable[[View], object]) -> Any:
        """Call the function with something else in the place of each view."""
        args, kwargs = compat.tree_map_only(View, replacement, (self.args, self.kwargs))
        return self.func(*args, **kwargs)


# It returns the call's result, with views for sharded values, or `NotImplemented` to leave the call to a gather.
Handler = Callable[[Call], object]


class Redirect(NamedTuple):
    """A handler's answer that another call does its work, after which `result` is returned."""

    call: Call
    result: object

    @staticmethod
    def to_method(name: str, *args: object, result: object, **kwargs: object) -> Redirect:
        return Redirect(Call(getattr(Tensor, name), name, args, kwargs), result)


def views_in(value: object) -> list[View]:
    return [leaf for leaf in compat.tree_leaves(value) if isinstance(leaf, View)]


def needs_gradient(value: object) -> bool:
    if isinstance(value, View):
        return value.tracks
    return isinstance(value, Tensor) and value.requires_grad


def map_results(function: Callable[[object], object], result: object) -> object:
    """For a result that is one value or a sequence of tensors. A `torch.Size` or a list of numbers stays as it is."""
    if not isinstance(result, tuple | list):
        return function(result)
    if not any(isinstance(item, View | Tensor) for item in result[:2]):
        return result
    return type(result)([function(item) for item in result])


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))


def _is_contiguous(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    steps = zip(shape, stride, contiguous_strides(shape), strict=True)
    return all(size == 1 or step == usual for size, step, usual in steps)


def _reach(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    """The distance from the first element to the last."""
    return sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
