"""Evaluating an expression on all ranks at once, a few megabytes at a time.

Each rank takes the rows, and if it can the columns, that it holds. Every rank knows every rank's tiles, so where a tile
needs a part that is elsewhere, both ends know what to send without asking.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.plan.placement import Shard, intersections, overlap, split_evenly
from lightning_shard.weight.remote.arrays import Array, Arrays
from lightning_shard.weight.remote.nodes import Generated, Node, Operand, Use, evaluate

TILE_BYTES = 4 << 20
WHAT = "a computation with a table's whole weight"


class Delivery(NamedTuple):
    """Rectangles on their way from the ranks that have them to those that want them."""

    senders: Sequence[Shard]
    read: Callable[[range, range], Tensor]
    receivers: Sequence[Shard]
    put: Callable[[range, range, Tensor], Any]
    dtype: torch.dtype


def deliver(channel: Channel, deliveries: Sequence[Delivery], is_local: bool = False) -> None:
    """A collective, unless all ranks know that nothing has to travel."""
    outgoing: list[list[Tensor]] = [[] for _ in channel.mesh.ranks]
    expected: list[list[wire.TensorSpec]] = [[] for _ in channel.mesh.ranks]
    puts: list[list[Callable[[Tensor], Any]]] = [[] for _ in channel.mesh.ranks]
    for item in deliveries:
        for sender, receiver, rows, cols in intersections(item.senders, item.receivers, channel.mesh.rank):
            if sender.rank == receiver.rank:
                item.put(rows, cols, item.read(rows, cols))
            elif sender.rank == channel.mesh.rank:
                outgoing[receiver.rank].append(item.read(rows, cols).to(item.dtype))
            else:
                expected[sender.rank].append(wire.TensorSpec((len(rows), len(cols)), item.dtype))
                puts[sender.rank].append(partial(item.put, rows, cols))
    if deliveries and not is_local:
        for own, arrived in zip(puts, wire.all_to_all(channel, WHAT, outgoing, expected), strict=True):
            for put, tensor in zip(own, arrived, strict=True):
                put(tensor)


def add_into(array: Array, rows: range, cols: range, values: Tensor) -> None:
    array.view(rows, cols).add_(values.to(array.block.device))


def shifted(shards: Sequence[Shard], shift: int) -> list[Shard]:
    return [replace(shard, rows=range(shard.rows.start + shift, shard.rows.stop + shift)) for shard in shards]


def seen_from(node: Node, shards: Sequence[Shard], shift: int) -> list[Shard]:
    """The shards of an array whose row `i + shift` is the node's row `i`, in the node's own rows."""
    cropped = (replace(shard, rows=overlap(shard.rows, range(node.shape[0]))) for shard in shifted(shards, -shift))
    return [shard for shard in cropped if shard.rows]


class Tiling:
    """One pass over a node. `home` is the layout to follow; unset, that of the node's first sharded leaf."""

    def __init__(
        self, arrays: Arrays, node: Node, home: Sequence[Shard] | None = None, whole_rows: bool = False
    ) -> None:
        self._arrays, self._channel, self.node = arrays, arrays.channel, node
        self._held = {key: arrays.of(use.leaf) for key, use in node.uses.items() if not isinstance(use.leaf, Generated)}
        home = self._first_home() if home is None else home
        self.parts = home if node.is_separable and not whole_rows else _full_width(home, node.width)  # each rank's work
        widest = max(node.width, *(use.leaf.width for use in node.uses.values()))
        self._height = max(1, TILE_BYTES // (4 * widest))
        self._is_local = {key: self._is_held(node.uses[key], array) for key, array in self._held.items()}

    def _first_home(self) -> Sequence[Shard]:
        for key, use in self.node.uses.items():
            if key in self._held and not isinstance(use.leaf, Operand):
                shards = seen_from(self.node, self._held[key].shards, use.shift)
                if len({(shard.rows, shard.cols) for shard in shards}) == len(shards):  # not replicated
                    return shards
        return self._arrays.row_bands(self.node)

    def of_leaf(self, use: Use, tiles: Sequence[Shard]) -> list[Shard]:
        """What these tiles read of a leaf."""
        if self.node.is_separable and use.leaf.width == self.node.width:
            return shifted(tiles, use.shift)
        return [replace(tile, cols=range(use.leaf.width)) for tile in shifted(tiles, use.shift)]

    def _is_held(self, use: Use, array: Array) -> bool:
        held = {shard.rank: shard for shard in array.shards}
        return all(
            (shard := held.get(part.rank)) is not None
            and (overlap(part.rows, shard.rows), overlap(part.cols, shard.cols)) == (part.rows, part.cols)
            for part in self.of_leaf(use, self.parts)
        )

    def turns(self) -> Iterator[tuple[list[Shard], Shard | None]]:
        """All ranks' tiles for one turn, and this rank's."""
        for start in range(0, max((len(part.rows) for part in self.parts), default=0), self._height):
            tiles = [replace(part, rows=part.rows[start : start + self._height]) for part in self.parts]
            tiles = [tile for tile in tiles if tile.rows]
            yield tiles, next((tile for tile in tiles if tile.rank == self._channel.mesh.rank), None)

    def leaves(self, tiles: Sequence[Shard], own: Shard | None) -> dict[Any, Tensor]:
        """A collective. What `own` needs of each leaf, on the compute device."""
        found, deliveries, device = {}, [], self._channel.mesh.device
        for key, use in self.node.uses.items():
            need = self.of_leaf(use, [own])[0] if own else None
            if isinstance(use.leaf, Generated):
                if need:
                    found[key] = self._arrays.generate(use.leaf, need.rows, need.cols)
            elif self._is_local[key]:
                if need:
                    found[key] = self._held[key].window(need.rows, need.cols).to(device)
            else:
                shape = (len(need.rows), len(need.cols)) if need else (0, 0)
                found[key] = torch.empty(shape, dtype=use.leaf.dtype, device=device)
                array, put = self._held[key], Array((), need, found[key]).write
                deliveries.append(Delivery(array.shards, array.window, self.of_leaf(use, tiles), put, use.leaf.dtype))
        deliver(self._channel, deliveries)
        return found

    def evaluate(self, own: Shard, leaves: dict[Any, Tensor]) -> Tensor:
        """This rank's tile, as a matrix."""
        if self.node.is_separable:
            return evaluate(self.node, leaves, own.cols)
        shaped = {key: tile.reshape(-1, *self.node.uses[key].leaf.shape[1:]) for key, tile in leaves.items()}
        return evaluate(self.node, shaped).reshape(len(own.rows), -1)

    def values(self) -> Iterator[tuple[list[Shard], Array]]:
        """A collective. For each turn, all ranks' tiles and the values of this rank's."""
        for tiles, own in self.turns():
            leaves = self.leaves(tiles, own)
            yield tiles, Array(tiles, own, self.evaluate(own, leaves) if own else torch.empty(0, device="cpu"))

    def write_to(self, target: Array, shift: int = 0) -> None:
        """A collective. Row `i` goes to row `i + shift` of every rank that holds it."""
        is_local = set(self.parts) == set(seen_from(self.node, target.shards, shift))
        for tiles, values in self.values():
            values = replace(values, own=shifted([values.own], shift)[0] if values.own else None)
            delivery = Delivery(shifted(tiles, shift), values.window, target.shards, target.write, self.node.dtype)
            deliver(self._channel, [delivery], is_local)


def _full_width(shards: Sequence[Shard], width: int) -> list[Shard]:
    """The ranks that hold the columns of a row band share its rows out."""
    bands: dict[range, list[Shard]] = {}
    for shard in shards:
        bands.setdefault(shard.rows, []).append(shard)
    parts = []
    for rows, band in bands.items():
        are_copies = len({shard.cols for shard in band}) == 1
        pieces = [range(len(rows))] * len(band) if are_copies else split_evenly(len(rows), len(band))
        parts += [Shard(s.rank, rows[p.start : p.stop], range(width)) for s, p in zip(band, pieces, strict=False)]
    return parts
