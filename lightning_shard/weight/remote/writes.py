"""Requests that change a table's weight, gradient or optimizer state.

Note [One write for all ranks]
Every rank runs the same hook, but there is one table. So the writes that ranks make from one line of code are one
write, and each is worked out from the values before any of them. If all are equal the write happens once, which leaves
what DDP leaves in each replica. Otherwise every change happens, and where several ranks change an element the lowest
wins, as rank 0's replica is the one that DDP saves. The exception is `index_add_` and its like: once the calls differ,
as with each rank's own batch, every rank's addition counts.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from lightning_shard.plan.placement import overlap
from lightning_shard.store.gradients import sparse_rows, touched_rows
from lightning_shard.weight.remote.arrays import Array, Arrays, within
from lightning_shard.weight.remote.nodes import Gradient, Leaf, Map, Node, Stored, TableLeaf, Weight, rows_of
from lightning_shard.weight.remote.requests import Priority, Request, Store, on_touched_rows
from lightning_shard.weight.remote.tiles import WHAT, Tiling, seen_from


@dataclass
class Change(Request):
    """The base class changes nothing itself. It gives a rank its turn to write to its own shards."""

    targets: tuple[TableLeaf, ...]

    priority = Priority.WRITE

    def affects(self, leaf: Leaf) -> bool:
        if type(self) is Change:  # any array of these tables
            return isinstance(leaf, TableLeaf) and any(leaf.table == target.table for target in self.targets)
        return any(leaf.key == target.key for target in self.targets)

    @classmethod
    def run_together(cls, arrays: Arrays, changes: Sequence[Self], counts: Sequence[int]) -> None:
        """A collective. `changes` differ, have the same targets and are in rank order. `counts` ranks made each."""


@dataclass
class Write(Change):
    """Replace consecutive rows with a node's."""

    start: int
    node: Node

    @property
    def rows(self) -> range:
        return range(self.start, self.start + self.node.shape[0])

    @classmethod
    def run_together(cls, arrays: Arrays, changes: Sequence[Write], counts: Sequence[int]) -> None:
        (target,) = changes[0].targets
        merged = _merge(target, changes)
        # What reads rows that are written before it is done must be evaluated first.
        stored: dict[range, Stored] = {}
        for rows, node in merged.items():
            if _reads_other_rows(node, target, rows, merged):
                stored[rows] = Store(node, target.table).run_without_lease(arrays, holders=[0])
        for rows, node in merged.items():
            _write(arrays, target, rows.start, stored.get(rows, node))
        arrays.release(0, [leaf.number for leaf in stored.values()])


def _merge(target: TableLeaf, writes: Sequence[Write]) -> dict[range, Node]:
    """The new values of the written rows, in ranges that do not overlap."""
    edges = sorted({edge for write in writes for edge in (write.rows.start, write.rows.stop)})
    merged: dict[range, Node] = {}
    for start, stop in pairwise(edges):
        rows = range(start, stop)
        covering = [write for write in writes if start in write.rows]
        nodes = [rows_of(write.node, range(start - write.start, stop - write.start)) for write in covering]
        if len(nodes) == 1:
            merged[rows] = nodes[0]
        elif nodes:
            before = rows_of(target, rows)
            merged[rows] = Map(nodes[0].shape, target.dtype, _first_change, (before, *nodes), is_pointwise=True)
    return merged


def _first_change(before: Tensor, *candidates: Tensor) -> Tensor:
    """For each element, the first candidate that differs from `before`."""
    result = before
    for candidate in reversed(candidates):
        result = torch.where(differs(candidate, before), candidate, result)
    return result


def differs(after: Tensor, before: Tensor) -> Tensor:
    return (after != before) & ~(after.isnan() & before.isnan())


def _reads_other_rows(node: Node, target: TableLeaf, rows: range, written: Collection[range]) -> bool:
    """Whether the new values of `rows` depend on written rows of the target, other than each row on itself."""
    for use in node.uses.values():
        if use.leaf.key == target.key and use.shift != rows.start:
            read = range(use.shift, use.shift + len(rows))
            if any(overlap(read, other) for other in written):
                return True
    return False


def _write(arrays: Arrays, target: TableLeaf, start: int, node: Node) -> None:
    touched = None
    if all(use.leaf.key == target.key for use in node.uses.values()):
        touched = on_touched_rows(arrays, node)
    with _writing(arrays, target, keeps_sparse_rows=touched is not None) as array:
        if touched is None:
            Tiling(arrays, node, seen_from(node, array.shards, start)).write_to(array, start)
        else:
            _, values = touched_rows(array.block)
            values.copy_(touched.values)


@contextmanager
def _writing(arrays: Arrays, target: TableLeaf, keeps_sparse_rows: bool = False) -> Iterator[Array]:
    """A collective. Yields the array to write to, which is dense unless the write `keeps_sparse_rows`."""
    table = arrays.tables[target.table]
    array = arrays.for_writing(target)
    if isinstance(target, Weight) and table.codec.rounds:
        array.codec = table.codec
        # Rank 0's seed, since a rank that only serves may already have counted the next step.
        array.noise_seed = arrays.channel.all_gather_int(WHAT, table.write_seeds.next())[0]
    if not isinstance(target, Gradient):
        yield array
        return

    # Which rows a sparse gradient has matters to Adam. So it becomes sparse again, unless any rank has written others.
    old_rows = None
    if array.block.is_sparse and not keeps_sparse_rows:
        old_rows, _ = touched_rows(array.block)
        array = arrays.dense_gradient(target.table)
    yield array
    has_new_rows = old_rows is not None and bool(array.block.any(1).index_fill_(0, old_rows, False).any())
    if any(arrays.channel.all_gather_int(WHAT, has_new_rows)):
        arrays.dense_gradient(target.table)
    elif old_rows is not None:
        table.gradient.assign(sparse_rows(old_rows, array.block[old_rows], table.local_shape))


@dataclass
class RowWrite(Change):
    """Set some elements of some rows or, with `adds`, add to them."""

    ids: Tensor  # ascending
    values: Tensor  # [ids, cols]
    changed: Tensor  # [ids, cols]
    adds: bool = False

    @classmethod
    def run_together(cls, arrays: Arrays, changes: Sequence[RowWrite], counts: Sequence[int]) -> None:
        if len(changes) == 1:  # see Note [One write for all ranks]
            counts = [1]
        with _writing(arrays, changes[0].targets[0]) as array:
            for change, count in zip(reversed(changes), reversed(counts), strict=True):  # the lowest rank is last
                change._apply(array, count)

    def _apply(self, array: Array, count: int) -> None:
        if array.own is None:
            return
        device = array.block.device
        part = within(self.ids, array.own.rows)
        cols = array.own.cols
        ids = self.ids[part].to(device)
        values = self.values[part, cols.start : cols.stop].to(device)
        changed = self.changed[part, cols.start : cols.stop].to(device)

        before = array.select(ids)
        if self.adds:
            values = before.add(values, alpha=count)
        after = torch.where(changed, values, before)
        array.block.index_copy_(0, ids - array.own.rows.start, array.rounded(after, ids, cols))


@dataclass
class SetSparseGradient(Change):
    """`weight.grad = sparse`. The lowest rank's tensor is taken."""

    ids: Tensor  # ascending
    values: Tensor  # [ids, cols]

    @classmethod
    def run_together(cls, arrays: Arrays, changes: Sequence[SetSparseGradient], counts: Sequence[int]) -> None:
        first = changes[0]
        table = arrays.tables[first.targets[0].table]
        rows, cols = range(0), range(table.cols)
        if table.shard is not None:
            rows, cols = table.shard.rows, table.shard.cols
        device = table.local.device
        part = within(first.ids, rows)
        values = first.values[part, cols.start : cols.stop].to(device, copy=True).contiguous()
        table.gradient.assign(sparse_rows(first.ids[part].to(device) - rows.start, values, table.local_shape))
        table.gradient.is_dense_in_torch = False
