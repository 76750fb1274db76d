"""Requests that read and set what a keyed table holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_shard.comm.rectangles import Delivery, deliver
from lightning_shard.keyed.hashing import first_slots
from lightning_shard.keyed.placing import find_room, occupy
from lightning_shard.keyed.store_keys import keys_in
from lightning_shard.keyed.table import KeyedTable
from lightning_shard.plan.placement import Shard
from lightning_shard.tensors.arrays import where_true
from lightning_shard.weight.remote.arrays import Arrays
from lightning_shard.weight.remote.nodes import Leaf, TableLeaf
from lightning_shard.weight.remote.requests import Request
from lightning_shard.weight.remote.tiles import WHAT
from lightning_shard.weight.remote.writes import Change

_TURN_BYTES = 16 << 20  # that a rank sends, or receives, at a time


@dataclass
class ReadKeyed(Request):
    """Arrays of a keyed table, whole and on CPU: for all slots, or only for those that hold a key."""

    table: str
    names: tuple[str, ...]
    only_held: bool

    def run(self, arrays: Arrays, askers: Sequence[int]) -> list[Tensor]:
        channel = arrays.channel
        table = arrays.tables[self.table]
        assert isinstance(table, KeyedTable) and table.plan is not None
        slots = where_true(table.held_keys() | (not self.only_held))
        counts = channel.all_gather_int(WHAT, len(slots))

        # In the result, each shard's chosen slots follow those of the shard before it.
        starts: dict[int, int] = {}
        total = 0
        for shard in table.plan.shards:
            starts[shard.rank] = total
            total += counts[shard.rank]
        cols = range(table.cols)
        senders = [Shard(rank, range(start, start + counts[rank]), cols) for rank, start in starts.items()]
        receivers = [Shard(rank, range(total), cols) for rank in askers]

        result_rows = total if channel.mesh.rank in askers else 0
        own_start = starts.get(channel.mesh.rank, 0)
        reads = [_SlotRead(table.arrays()[name], slots, own_start, result_rows) for name in self.names]
        row_bytes = sum(read.row_bytes for read in reads)
        height = max(1, _TURN_BYTES // channel.mesh.size // row_bytes)
        for first in range(0, max(counts), height):
            turn = [Shard(sender.rank, sender.rows[first : first + height], cols) for sender in senders]
            deliver(channel, WHAT, [read.delivery(turn, receivers) for read in reads])
        return [read.result for read in reads]


class _SlotRead:
    """One array of a `ReadKeyed`. This rank's `slots` of it become the result's rows from `start` on."""

    def __init__(self, array: Tensor, slots: Tensor, start: int, result_rows: int) -> None:
        self._array = array
        self._slots = slots
        self._start = start
        self.row_bytes = array.shape[1:].numel() * array.itemsize
        self.result = array.new_empty(result_rows, *array.shape[1:], device="cpu")

    def delivery(self, senders: Sequence[Shard], receivers: Sequence[Shard]) -> Delivery:
        return Delivery(senders, self._read, receivers, self._write, self._array.dtype, self._array.dim())

    def _read(self, rows: range, cols: range) -> Tensor:
        slots = self._slots[rows.start - self._start : rows.stop - self._start]
        return self._array[slots.to(self._array.device)]

    def _write(self, rows: range, cols: range, values: Tensor) -> None:
        self.result[rows.start : rows.stop] = values


@dataclass
class SetItems(Change):
    """If the ranks give different keys, they go in by rank. Of two rows for one key, the higher rank's stays."""

    keys: Tensor
    rows: Tensor
    rejected: int = 0  # on all ranks, once it has run

    def affects(self, leaf: Leaf) -> bool:
        return isinstance(leaf, TableLeaf) and leaf.table == self.targets[0].table

    @classmethod
    def run_together(cls, arrays: Arrays, changes: Sequence[SetItems], counts: Sequence[int]) -> None:
        table = arrays.tables[changes[0].targets[0].table]
        assert isinstance(table, KeyedTable)
        for change in changes:
            table.history.note_edit()
            change.rejected = sum(arrays.channel.all_gather_int(WHAT, change._put_own(table)))

    def _put_own(self, table: KeyedTable) -> int:
        """Those that belong in this rank's shard. Returns how many found no room."""
        store = table.store
        if store is None or table.shard is None:
            return 0
        index = keys_in(store).index
        own_rows = table.shard.rows
        keys = self.keys.to(index.device)
        first_rows = first_slots(keys, table.history.bucket_counts)
        own = where_true((first_rows >= own_rows.start) & (first_rows < own_rows.stop))
        placement = find_room(index, table.history, first_rows[own] - own_rows.start + table.start, keys[own])

        weights = store.slots_for_write(placement.slots)
        rows = self.rows[own[placement.sources].to(self.rows.device)]
        weights[placement.slots.to(weights.device)] = rows.to(weights)
        occupy(index, table.history, placement)
        table.resets.placed(table.local, placement.slots[placement.is_new] - table.start)
        return placement.rejected
