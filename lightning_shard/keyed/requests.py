"""Requests for what a keyed table holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.keyed.table import KeyedTable
from lightning_shard.tensors.arrays import where_true
from lightning_shard.weight.remote.arrays import Arrays
from lightning_shard.weight.remote.requests import Request
from lightning_shard.weight.remote.tiles import WHAT

_TURN_BYTES = 16 << 20  # that a rank sends, or receives, at a time


@dataclass
class ReadKeyed(Request):
    """Arrays of a keyed table, whole and on CPU: for all slots, or only for those that hold a key."""

    table: str
    names: tuple[str, ...]
    only_held: bool

    def run(self, arrays: Arrays, askers: Sequence[int]) -> list[Tensor]:
        channel, table = arrays.channel, arrays.tables[self.table]
        assert isinstance(table, KeyedTable) and table.plan is not None
        own = [table.arrays()[name] for name in self.names]
        slots = where_true(table.held_keys() | (not self.only_held))
        counts, starts, total = channel.all_gather_int(WHAT, len(slots)), {}, 0
        for shard in table.plan.shards:
            starts[shard.rank], total = total, total + counts[shard.rank]
        is_asker = channel.mesh.rank in askers
        wholes = [x.new_empty(total * is_asker, *x.shape[1:], device="cpu") for x in own]
        height = max(1, _TURN_BYTES // channel.mesh.size // sum(x.shape[1:].numel() * x.itemsize for x in own))
        for first in range(0, max(counts), height):
            sent = [array[slots[first : first + height].to(array.device)] for array in own]
            sizes = [len(range(count)[first : first + height]) * is_asker for count in counts]
            expected = [[wire.TensorSpec((size, *x.shape[1:]), x.dtype) for x in own] * is_asker for size in sizes]
            outgoing = [sent if rank in askers else [] for rank in channel.mesh.ranks]
            for rank, pieces in enumerate(wire.all_to_all(channel, WHAT, outgoing, expected)):
                for whole, piece in zip(wholes, pieces, strict=False):
                    whole[starts.get(rank, 0) + first :][: len(piece)] = piece
        return wholes
