"""Evaluating an expression on all ranks at once, a few megabytes at a time.

Each rank takes the rows, and if it can the columns, that it holds. Every rank knows every rank's tiles, so where a tile
needs a part that is elsewhere, both ends know what to send without asking.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_shard.comm.rectangles import Delivery, copy_local_pieces, deliver
from lightning_shard.plan.placement import Shard, overlap, split_evenly
from lightning_shard.weight.remote.arrays import Array, Arrays, shape_of, shard_on
from lightning_shard.weight.remote.nodes import Generated, Node, Operand, Use, evaluate

TILE_BYTES = 4 << 20
WHAT = "a computation with a table's whole weight"  # what a rank says it was waiting for, if a collective fails


def shifted(shards: Sequence[Shard], shift: int) -> list[Shard]:
    return [replace(shard, rows=range(shard.rows.start + shift, shard.rows.stop + shift)) for shard in shards]


def seen_from(node: Node, shards: Sequence[Shard], shift: int) -> list[Shard]:
    """The shards of an array whose row `i + shift` is the node's row `i`, in the node's own rows."""
    cropped = (replace(shard, rows=overlap(shard.rows, range(node.shape[0]))) for shard in shifted(shards, -shift))
    return [shard for shard in cropped if shard.rows]


class Tiling:
    """One pass over a node. `layout` says which rank evaluates what; unset, it is that of the first sharded leaf."""

    def __init__(
        self, arrays: Arrays, node: Node, layout: Sequence[Shard] | None = None, whole_rows: bool = False
    ) -> None:
        self._arrays = arrays
        self._channel = arrays.channel
        self.node = node
        self._held = {key: arrays.of(use.leaf) for key, use in node.uses.items() if not isinstance(use.leaf, Generated)}
        if layout is None:
            layout = self._layout_of_first_leaf()
        if whole_rows or not node.is_separable:
            layout = _full_width(layout, node.width)
        self.parts = layout  # each rank's work
        widest = max(node.width, *(use.leaf.width for use in node.uses.values()))
        self._height = max(1, TILE_BYTES // (4 * widest))  # the rows in a tile
        self._is_local = {key: self._is_where_needed(node.uses[key], array) for key, array in self._held.items()}

    def _layout_of_first_leaf(self) -> Sequence[Shard]:
        for key, use in self.node.uses.items():
            if key in self._held and not isinstance(use.leaf, Operand):
                shards = seen_from(self.node, self._held[key].shards, use.shift)
                is_replicated = len({(shard.rows, shard.cols) for shard in shards}) < len(shards)
                if not is_replicated:
                    return shards
        return self._arrays.row_bands(self.node)

    def of_leaf(self, use: Use, tiles: Sequence[Shard]) -> list[Shard]:
        """What these tiles read of a leaf."""
        if self.node.is_separable and use.leaf.width == self.node.width:
            return shifted(tiles, use.shift)
        return [replace(tile, cols=range(use.leaf.width)) for tile in shifted(tiles, use.shift)]

    def own_part_of_leaf(self, use: Use, own: Shard | None) -> Shard | None:
        """What this rank's tile reads of a leaf."""
        return None if own is None else self.of_leaf(use, [own])[0]

    def _is_where_needed(self, use: Use, array: Array) -> bool:
        """Whether every rank holds all that its work reads of this leaf."""
        held = {shard.rank: shard for shard in array.shards}
        for part in self.of_leaf(use, self.parts):
            shard = held.get(part.rank)
            if shard is None:
                return False
            if overlap(part.rows, shard.rows) != part.rows or overlap(part.cols, shard.cols) != part.cols:
                return False
        return True

    def turns(self) -> Iterator[tuple[list[Shard], Shard | None]]:
        """All ranks' tiles for one turn, and this rank's."""
        most_rows = max((len(part.rows) for part in self.parts), default=0)
        for start in range(0, most_rows, self._height):
            tiles = [replace(part, rows=part.rows[start : start + self._height]) for part in self.parts]
            tiles = [tile for tile in tiles if tile.rows]
            yield tiles, shard_on(self._channel.mesh.rank, tiles)

    def leaves(self, tiles: Sequence[Shard], own: Shard | None) -> dict[Hashable, Tensor]:
        """A collective. What `own` needs of each leaf, on the compute device."""
        device = self._channel.mesh.device
        found = {}
        deliveries = []
        for key, use in self.node.uses.items():
            needed = self.own_part_of_leaf(use, own)
            if isinstance(use.leaf, Generated):
                if needed:
                    found[key] = self._arrays.generate(use.leaf, needed.rows, needed.cols)
            elif self._is_local[key]:
                if needed:
                    found[key] = self._held[key].window(needed.rows, needed.cols).to(device)
            else:
                found[key] = torch.empty(shape_of(needed), dtype=use.leaf.dtype, device=device)
                source = self._held[key]
                target = Array(self.of_leaf(use, tiles), needed, found[key])
                deliveries.append(Delivery(source.shards, source.window, target.shards, target.write, use.leaf.dtype))
        deliver(self._channel, WHAT, deliveries)
        return found

    def evaluate(self, own: Shard | None, leaves: dict[Hashable, Tensor]) -> Tensor:
        """This rank's tile, as a matrix. It is empty if the rank has none in this turn."""
        if own is None:
            return torch.empty(0, device="cpu")
        if self.node.is_separable:
            return evaluate(self.node, leaves, own.cols)
        shaped = {key: tile.reshape(-1, *self.node.uses[key].leaf.shape[1:]) for key, tile in leaves.items()}
        return evaluate(self.node, shaped).reshape(len(own.rows), -1)

    def values(self) -> Iterator[tuple[list[Shard], Array]]:
        """A collective. For each turn, all ranks' tiles and the values of this rank's."""
        for tiles, own in self.turns():
            leaves = self.leaves(tiles, own)
            yield tiles, Array(tiles, own, self.evaluate(own, leaves))

    def write_to(self, target: Array, shift: int = 0) -> None:
        """A collective. Row `i` goes to row `i + shift` of every rank that holds it."""
        mesh = self._channel.mesh
        nothing_travels = set(self.parts) == set(seen_from(self.node, target.shards, shift))
        for tiles, values in self.values():
            senders = shifted(tiles, shift)
            source = Array(senders, shard_on(mesh.rank, senders), values.block)
            delivery = Delivery(senders, source.window, target.shards, target.write, self.node.dtype)
            if nothing_travels:
                copy_local_pieces(mesh, [delivery])
            else:
                deliver(self._channel, WHAT, [delivery])


def _full_width(shards: Sequence[Shard], width: int) -> list[Shard]:
    """A layout of whole rows: the ranks that hold the columns of a row band divide its rows among themselves."""
    bands: dict[range, list[Shard]] = {}
    for shard in shards:
        bands.setdefault(shard.rows, []).append(shard)
    parts = []
    for rows, band in bands.items():
        are_copies = len({shard.cols for shard in band}) == 1
        if are_copies:
            parts += [Shard(shard.rank, rows, range(width)) for shard in band]
            continue
        for shard, piece in zip(band, split_evenly(len(rows), len(band)), strict=False):
            parts.append(Shard(shard.rank, rows[piece.start : piece.stop], range(width)))
    return parts
