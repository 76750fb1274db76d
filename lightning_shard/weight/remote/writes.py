"""Requests that change a table's weight, gradient or optimizer state.

Note [One write for all ranks]
Every rank runs the same hook, but there is one table. So the writes that ranks make from one line of code are one
write: each is worked out from the values before any of them, and where several change an element the lowest rank
wins. Equal writes therefore happen once, and writes to different rows all happen. The exception is `index_add_` and its
like: calls that differ between the ranks, as with each rank's own batch, add up.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lightning_shard.plan.placement import overlap
from lightning_shard.store.gradients import sparse_rows, touched_rows
from lightning_shard.weight.remote.arrays import Array, Arrays, within
from lightning_shard.weight.remote.nodes import Gradient, Leaf, Local, Map, Node, TableLeaf, Weight, rows_of
from lightning_shard.weight.remote.requests import Priority, Request, Store, on_touched_rows
from lightning_shard.weight.remote.tiles import WHAT, Tiling, seen_from


@dataclass
class Change(Request):
    """As it stands it changes nothing: it gives a rank its turn to write to its own shards."""

    targets: tuple[TableLeaf, ...]

    priority = Priority.WRITE

    def affects(self, leaf: Leaf) -> bool:
        if type(self) is Change:  # any array of these tables
            return isinstance(leaf, TableLeaf) and any(leaf.table == target.table for target in self.targets)
        return any(leaf.key == target.key for target in self.targets)

    @classmethod
    def run_together(cls, arrays: Arrays, changes: Sequence[Self]) -> None:
        """A collective. `changes` differ from each other, have the same targets, and are in rank order."""


@dataclass
class Write(Change):
    """Replace consecutive rows with a node's."""

    start: int
    node: Node

    @classmethod
    def run_together(cls, arrays: Arrays, changes: Sequence[Write]) -> None:
        (target,) = changes[0].targets
        by_rows: dict[range, list[Node]] = {}
        for change in changes:
            by_rows.setdefault(range(change.start, change.start + change.node.shape[0]), []).append(change.node)
        merged = {rows: _merged(target, rows, nodes) for rows, nodes in by_rows.items()}
        # An earlier write must not change what a later one reads.
        early = {rows: node for rows, node in merged.items() if _reads(node, target, set(merged) - {rows})}
        stored = {rows: Store(node, target.table, Local(None)).run(arrays, [0]) for rows, node in early.items()}
        for rows, node in reversed(merged.items()):
            _write(arrays, target, rows.start, stored.get(rows, node))
        for leaf in stored.values():
            arrays.release(leaf.number, 0)


def _merged(target: TableLeaf, rows: range, nodes: Sequence[Node]) -> Node:
    if len(nodes) == 1:
        return nodes[0]
    return Map(nodes[0].shape, target.dtype, _first_change, (rows_of(target, rows), *nodes), {}, True)


def _reads(node: Node, target: TableLeaf, spans: Collection[range]) -> bool:
    shifts = [use.shift for use in node.uses.values() if use.leaf.key == target.key]
    return any(overlap(range(shift, shift + node.shape[0]), rows) for shift in shifts for rows in spans)


def _first_change(before: Tensor, *candidates: Tensor) -> Tensor:
    result = before
    for candidate in reversed(candidates):
        result = torch.where(differs(candidate, before), candidate, result)
    return result


def differs(after: Tensor, before: Tensor) -> Tensor:
    return (after != before) & ~(after.isnan() & before.isnan())


def _write(arrays: Arrays, target: TableLeaf, start: int, node: Node) -> None:
    if any(use.leaf.key == target.key and use.shift != start for use in node.uses.values()):
        # Early tiles would overwrite rows that later ones read.
        stored = Store(node, target.table, Local(None)).run(arrays, [0])
        _write(arrays, target, start, stored)
        arrays.release(stored.number, 0)
        return
    is_own_function = all(use.leaf.key == target.key for use in node.uses.values())
    sparse = on_touched_rows(arrays, node) if is_own_function else None
    with _writing(arrays, target, is_done=sparse is not None) as array:
        if sparse is not None:
            touched_rows(array.block)[1].copy_(sparse[1])
        else:
            Tiling(arrays, node, seen_from(node, array.shards, start)).write_to(array, start)


@contextmanager
def _writing(arrays: Arrays, target: TableLeaf, is_done: bool = False) -> Iterator[Array]:
    """A sparse gradient is made dense for the write. Which rows it has matters to Adam, so it is made sparse again."""
    array, table = arrays.for_writing(target), arrays.tables[target.table]
    if isinstance(target, Weight) and table.codec.rounds:
        array.codec = table.codec
        # Rank 0's seed, since a rank that only serves may already have counted the next step.
        array.noise_seed = arrays.channel.all_gather_int(WHAT, table.write_seeds.next())[0]
    if not isinstance(target, Gradient):
        yield array
        return
    before = array.block
    is_converted = before.is_sparse and not is_done
    yield arrays.dense_gradient(target.table) if is_converted else array
    after, has_new_rows = table.gradient.value, False
    assert after is not None
    if is_converted:
        rows = touched_rows(before)[0]
        has_new_rows = bool(after.any(1).index_fill_(0, rows, False).any())
    if any(arrays.channel.all_gather_int(WHAT, has_new_rows)):
        arrays.dense_gradient(target.table)
    elif is_converted:
        table.gradient.assign(sparse_rows(rows, after[rows], table.local_shape))


@dataclass
class RowWrite(Change):
    """Set some elements of some rows or, with `adds`, add to them."""

    ids: Tensor  # ascending
    values: Tensor  # [ids, cols]
    changed: Tensor  # [ids, cols]
    adds: bool = False

    @classmethod
    def run_together(cls, arrays: Arrays, changes: Sequence[RowWrite]) -> None:
        with _writing(arrays, changes[0].targets[0]) as array:
            for change in reversed(changes) if array.own else ():
                change._apply(array)

    def _apply(self, array: Array) -> None:
        assert array.own is not None
        part, cols, device = within(self.ids, array.own.rows), array.own.cols, array.block.device
        values, changed = (x[part, cols.start : cols.stop].to(device) for x in (self.values, self.changed))
        before = array.select(self.ids[part])
        after = torch.where(changed, before + values if self.adds else values, before)
        ids = self.ids[part].to(device)
        array.block.index_copy_(0, ids - array.own.rows.start, array.rounded(after, ids, cols))


@dataclass
class SetSparseGradient(Change):
    ids: Tensor  # ascending
    values: Tensor

    @classmethod
    def run_together(cls, arrays: Arrays, changes: Sequence[SetSparseGradient]) -> None:
        first, table = changes[0], arrays.tables[changes[0].targets[0].table]
        rows, cols = (table.shard.rows, table.shard.cols) if table.shard else (range(0), range(table.cols))
        part, device = within(first.ids, rows), table.local.device
        values = first.values[part, cols.start : cols.stop].to(device, copy=True).contiguous()
        gradient = sparse_rows(first.ids[part].to(device) - rows.start, values, table.local_shape)
        table.gradient.assign(gradient)
        table.gradient.is_dense_in_torch = False
