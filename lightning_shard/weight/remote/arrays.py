"""The leaves of expressions as this rank holds them. Here every array is a matrix, of `width` elements a row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_shard.comm.channel import Channel
from lightning_shard.plan.placement import Shard, grid, split_evenly
from lightning_shard.store.codec import EXACT, RowCodec
from lightning_shard.store.gradients import sparse_rows, touched_rows
from lightning_shard.store.kernels.noise import Noise
from lightning_shard.store.table import Table
from lightning_shard.weight.remote.nodes import (
    Bookkeeping,
    Generated,
    Gradient,
    Leaf,
    Node,
    Operand,
    OptimizerState,
    Stored,
    TableLeaf,
)


@dataclass
class Array:
    """Which rank holds which rectangle, and this rank's. Rows and columns count from the whole array's corner."""

    shards: Sequence[Shard]
    own: Shard | None
    block: Tensor  # a gradient's may be sparse, in rows
    read_as: torch.dtype | None = None  # if that is not the block's dtype, as with half-size rows
    codec: RowCodec = EXACT  # for what is written
    noise_seed: int = 0

    def window(self, rows: range, cols: range) -> Tensor:
        """A rectangle of this rank's part, for reading."""
        return self.view(rows, cols).to(self.read_as or self.block.dtype)

    def view(self, rows: range, cols: range) -> Tensor:
        """The same as it is stored, which can be written to unless the block is sparse."""
        assert self.own is not None
        top = rows.start - self.own.rows.start
        left = cols.start - self.own.cols.start
        if not self.block.is_sparse:
            return self.block[top : top + len(rows), left : left + len(cols)]
        indices, values = touched_rows(self.block)
        first, stop = torch.searchsorted(indices, indices.new_tensor([top, top + len(rows)])).tolist()
        dense = values.new_zeros(len(rows), len(cols))
        return dense.index_copy_(0, indices[first:stop] - top, values[first:stop, left : left + len(cols)])

    def write(self, rows: range, cols: range, values: Tensor) -> None:
        """Set a rectangle of this rank's part."""
        if self.codec.rounds:
            values = self.rounded(values, torch.arange(rows.start, rows.stop, device=values.device), cols)
        self.view(rows, cols).copy_(values)

    def add(self, rows: range, cols: range, values: Tensor) -> None:
        """Add to a rectangle of this rank's part."""
        self.view(rows, cols).add_(values.to(self.block.device))

    def rounded(self, values: Tensor, ids: Tensor, cols: range) -> Tensor:
        """`values`, which are for these rows and columns, in the block's dtype. See Note [Half-size rows]."""
        if not self.codec.rounds:
            return values.to(self.block.dtype)
        result = torch.empty(values.shape, dtype=self.block.dtype, device=values.device)
        decoded = values.to(self.codec.decoded_dtype(self.block.dtype), copy=True)
        self.codec.encode_into(result, decoded, Noise.of(self.noise_seed, ids, cols))
        return result

    def select(self, ids: Tensor) -> Tensor:
        """This rank's columns of some of its rows."""
        assert self.own is not None
        ids = ids.to(self.block.device) - self.own.rows.start
        if not self.block.is_sparse:
            return self.block.index_select(0, ids).to(self.read_as or self.block.dtype)
        indices, values = touched_rows(self.block)
        if not len(indices):
            return values.new_zeros(len(ids), values.shape[1])
        places = torch.searchsorted(indices, ids).clamp_(max=len(indices) - 1)
        return values[places].masked_fill_((indices[places] != ids)[:, None], 0)


def within(ids: Tensor, rows: range) -> slice:
    """The part of ascending `ids` that lies in `rows`."""
    return slice(*torch.searchsorted(ids, ids.new_tensor([rows.start, rows.stop])).tolist())


def shape_of(shard: Shard | None, width: int = 0) -> tuple[int, int]:
    """A rank without a shard has no rows, of this width."""
    if shard is None:
        return 0, width
    return len(shard.rows), len(shard.cols)


def shard_on(rank: int, shards: Iterable[Shard]) -> Shard | None:
    return next((shard for shard in shards if shard.rank == rank), None)


def whole(node: Node, rank: int) -> Shard:
    return Shard(rank, range(node.shape[0]), range(node.width))


class Arrays:
    """The tables' weights, gradients and optimizer state, and the expressions that have been stored beside them."""

    def __init__(self, tables: Mapping[str, Table], channel: Channel) -> None:
        self.tables = tables
        self.channel = channel
        self.dense_parameters: Callable[[], dict[str, Tensor]] = dict  # the model's, by name
        # Stored expressions and optimizer state are known by numbers, which are the same on all ranks.
        self.stored: dict[int, Array] = {}
        self.states: dict[int, Array] = {}
        self.count = 0  # of the numbers given out
        self._leases: dict[int, set[int]] = {}  # for each number, the ranks that still refer to it
        self.released: list[int] = []  # the numbers that this rank has dropped, and has yet to tell the others of

    def of(self, leaf: Leaf) -> Array:
        """For reading."""
        if isinstance(leaf, Stored):
            return self.stored[leaf.number]
        if isinstance(leaf, Operand):
            return self._of_operand(leaf)
        assert isinstance(leaf, TableLeaf)
        table = self.tables[leaf.table]
        if isinstance(leaf, Gradient):
            return beside(table, _gradient(table))
        if isinstance(leaf, Bookkeeping):
            return beside(table, table.bookkeeping()[leaf.name])
        block = table.shard_for_read()  # which brings the optimizer state up to date too
        if isinstance(leaf, OptimizerState):
            return self.states[leaf.number]
        return beside(table, block, leaf.dtype)

    def _of_operand(self, leaf: Operand) -> Array:
        """Each rank that made the request holds all of it."""
        shards = [whole(leaf, rank) for rank in leaf.tensor.holders]
        if leaf.tensor.value is None:
            return Array(shards, None, torch.empty(0, device="cpu"))
        block = leaf.tensor.value.reshape(leaf.shape[0], leaf.width)
        return Array(shards, whole(leaf, self.channel.mesh.rank), block)

    def for_writing(self, leaf: TableLeaf) -> Array:
        """A gradient stays sparse if it is."""
        table = self.tables[leaf.table]
        if isinstance(leaf, Gradient):
            table.gradient.assign(_gradient(table))
        else:
            table.shard_for_write()
        return self.of(leaf)

    def dense_gradient(self, name: str) -> Array:
        """For writing. The table gets a gradient if it has none."""
        table = self.tables[name]
        gradient = table.gradient.value
        if gradient is None or gradient.is_sparse:
            dense = table.local.new_zeros(table.local_shape, dtype=table.held_dtype)
            if gradient is not None:
                dense.index_copy_(0, *touched_rows(gradient))
            gradient = dense
        table.gradient.assign(gradient)
        return self.of(Gradient.of(table))

    def generate(self, leaf: Generated, rows: range, cols: range) -> Tensor:
        tile = torch.empty(len(rows), len(cols), dtype=leaf.dtype, device=self.channel.mesh.device)
        leaf.source.read_into(tile, rows, cols)
        return tile

    def row_bands(self, node: Node) -> Sequence[Shard]:
        """An even split of a node's rows."""
        return grid(split_evenly(node.shape[0], self.channel.mesh.size), [range(node.width)], self.channel.mesh.ranks)

    def allocate(self, node: Node, name: str, holders: Sequence[int]) -> int:
        """An unfilled array for `node`, in the memory and, if it has its shape, the layout of a table."""
        table = self.tables[name]
        assert table.plan is not None
        shards: Sequence[Shard] = table.plan.shards
        if node.shape != (table.rows, table.cols):
            shards = self.row_bands(node)
        own = shard_on(self.channel.mesh.rank, shards)
        number = self.new_number(holders)
        block = table.bands[0].store.allocate(shape_of(own, node.width), node.dtype)
        self.stored[number] = Array(shards, own, block)
        return number

    def new_number(self, holders: Iterable[int]) -> int:
        """Every rank calls it."""
        self.count += 1
        self._leases[self.count] = set(holders)
        return self.count

    def release(self, rank: int, numbers: Iterable[int]) -> None:
        """Every rank calls it, once it has heard that `rank` no longer refers to these arrays."""
        for number in numbers:
            holders = self._leases.get(number)
            if holders is None:
                continue
            holders.discard(rank)
            if not holders:
                del self._leases[number]
                self.stored.pop(number, None)
                self.states.pop(number, None)


def beside(table: Table, block: Tensor, read_as: torch.dtype | None = None) -> Array:
    """The array in the table's layout of which this rank holds `block`."""
    assert table.plan is not None
    if block.dim() == 2:
        return Array(table.plan.shards, table.shard, block, read_as)
    # With one value a row, the column shards of a row band hold copies.
    shards = [replace(shard, cols=range(1)) for shard in table.plan.shards]
    return Array(shards, table.shard and replace(table.shard, cols=range(1)), block.unsqueeze(1))


def _gradient(table: Table) -> Tensor:
    """This rank's part. After `zero_grad` it is the latest gradient, for a rank that asks and has not got that far."""
    gradient = table.gradient
    if gradient.value is not None:
        if gradient.value.is_sparse and not gradient.value.is_coalesced():
            gradient.value = gradient.value.coalesce()
        return gradient.value
    if gradient.latest is not None:
        return gradient.latest.coalesce() if gradient.latest.is_sparse else gradient.latest
    nothing = table.local.new_empty(0, table.local_shape[1], dtype=table.held_dtype)
    return sparse_rows(nothing.new_empty(0, dtype=torch.int64), nothing, table.local_shape)
