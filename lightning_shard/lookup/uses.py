"""Which tables have gradients in a backward pass: as bits in a header, and sorted as the stores need them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lightning_shard.lookup.arguments import Lookup
from lightning_shard.store.base import RowStore
from lightning_shard.store.table import Table, by_store

_BITS_IN_A_WORD = 63
_WORD_MASK = (1 << _BITS_IN_A_WORD) - 1


class UsedTables(NamedTuple):
    """Those that any rank has a gradient for. Callers must not change these lists, which serve many steps."""

    tables: list[Table]
    by_key: list[Table]
    by_row: dict[RowStore, list[Table]]  # of those that have rows on this rank, in slot order
    elsewhere: list[Table]  # this rank has none of their rows


class TableUses:
    """For tables that stay where they are. Each has a bit for lookups by row, and a keyed one another for its keys."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._row_bits = {table: 1 << place for place, table in enumerate(tables)}
        keyed = [table for table in tables if not table.has_fixed_rows]
        self._key_bits = {table: 1 << place for place, table in enumerate(keyed, len(tables))}
        self._word_starts = range(0, len(tables) + len(keyed), _BITS_IN_A_WORD)
        self._last_words: Sequence[int] = []
        self._last_used = UsedTables([], [], {}, [])

    def encode(self, lookups: Iterable[Lookup]) -> list[int]:
        bits = 0
        for lookup in lookups:
            bits |= self._key_bits[lookup.table] if lookup.is_by_key else self._row_bits[lookup.table]
        return [(bits >> start) & _WORD_MASK for start in self._word_starts]

    def decode(self, words: Sequence[int]) -> UsedTables:
        """Most steps use the same tables as the last, and get the same answer."""
        if words != self._last_words:
            bits = sum(word << start for word, start in zip(words, self._word_starts, strict=True))
            by_row = [table for table, bit in self._row_bits.items() if bits & bit]
            by_key = [table for table, bit in self._key_bits.items() if bits & bit]
            elsewhere = [table for table in by_row + by_key if table.store is None]
            self._last_used = UsedTables(by_row + by_key, by_key, by_store(by_row), elsewhere)
            self._last_words = words
        return self._last_used
