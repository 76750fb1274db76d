"""Banks: shards of one width laid end to end, so that one operator serves many tables.

Note [Keys]
Every rank knows the layout of every bank on every rank. A row of a column band (a lane) therefore has one key,
`owner × stride + slot`, where the slot is its row in the owner's bank. Sorting keys removes duplicates and groups
them by owner at once, and the owner needs no search. In a replicated bank, alike on all ranks, keys are slots.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard import internals
from lightning_shard.plan.memory import cache_rows
from lightning_shard.plan.placement import Shard, TablePlan
from lightning_shard.tables.arrays import Groups, own_storage, sum_bags
from lightning_shard.tables.cache import RowCache
from lightning_shard.tables.channel import Channel
from lightning_shard.tables.kernels import KERNELS, Rule
from lightning_shard.tables.storage import allocate
from lightning_shard.tables.table import Table


class BankKind(NamedTuple):
    """Shards can share a bank if they agree in all of this."""

    width: int
    dtype: torch.dtype
    kernel: str
    storage: str
    replicated: bool
    cached_table: str  # an offloaded shard has a cache, and so a bank, of its own


def bank_kind(table: Table, plan: TablePlan, shard: Shard) -> BankKind:
    cached_table = "" if plan.storage == "device" else table.name
    return BankKind(len(shard.cols), table.dtype, plan.kernel, plan.storage, plan.replicated, cached_table)


@dataclass(frozen=True, eq=False)
class Lane:
    """One column band of a table."""

    bank: Bank
    cols: range
    shards: tuple[Shard, ...]  # its row bands, top to bottom
    first_keys: tuple[int, ...]  # of each band's first row
    base: int  # where the lane's rows begin among those of all the bank's lanes


class Bank:
    """This rank's part of a bank, and the layout of the other ranks' parts."""

    def __init__(
        self,
        kind: BankKind,
        shards: dict[Table, list[Shard]],
        plans: dict[Table, TablePlan],
        channel: Channel,
        directory: Path,
    ) -> None:
        self.kind, self.device, self._directory = kind, channel.device, directory
        self.kernel = KERNELS[kind.kernel]()
        self.sizes = [0] * channel.size
        self.starts: dict[tuple[Table, int], int] = {}  # (table, rank) -> the shard's first slot
        for table, own in shards.items():
            for shard in own:
                self.starts[table, shard.rank] = self.sizes[shard.rank]
                self.sizes[shard.rank] += len(shard.rows)
        self.stride = max(self.sizes)
        self.key_limit = self.stride * channel.size
        self.key_dtype = torch.int32 if self.key_limit < 2**31 else torch.int64
        self.rank_edges = torch.arange(channel.size + 1, device=self.device) * self.stride
        self._lay_bands(shards)

        self.weights = self.allocate((self.sizes[channel.rank], kind.width), kind.dtype)
        self.cache: RowCache | None = None
        if kind.cached_table and len(self.weights):
            (table,) = shards
            local = plans[table].shard_on(channel.rank)
            assert local is not None
            self.cache = RowCache(len(local.rows), cache_rows(plans[table], local, kind.dtype.itemsize), self.device)
            self.cache.resident(self.weights)

    def _lay_bands(self, shards: dict[Table, list[Shard]]) -> None:
        self._bands: dict[Table, list[tuple[range, tuple[Shard, ...], tuple[int, ...], int]]] = {}
        band_starts, band_shifts, base = [], [], 0
        for table, own in shards.items():
            for cols in dict.fromkeys(shard.cols for shard in own):
                bands = tuple(shard for shard in own if shard.cols == cols)
                stride = 0 if self.kind.replicated else self.stride
                keys = tuple(band.rank * stride + self.starts[table, band.rank] for band in bands)
                self._bands.setdefault(table, []).append((cols, bands, keys, base))
                band_starts += [base + band.rows.start for band in bands]
                band_shifts += [key - base - band.rows.start for key, band in zip(keys, bands, strict=True)]
                base += table.rows
        self._band_edges = torch.tensor(band_starts[1:], dtype=torch.int64, device=self.device)
        self._band_shifts = torch.tensor(band_shifts, dtype=torch.int64, device=self.device)

    @property
    def tables(self) -> list[Table]:
        """Those that it was built for. Some may have moved out since."""
        return list(self._bands)

    def lanes(self, table: Table) -> list[Lane]:
        """Made on request: if a bank kept its lanes, the cycle would keep its memory after the tables had left."""
        return [Lane(self, *band) for band in self._bands.get(table, ())]

    def is_home_of(self, table: Table) -> bool:
        return any(lane.bank is self for lane in table.lanes)

    def keys(self, positions: Tensor) -> Tensor:
        """The keys of rows given as `lane.base + id`."""
        return positions + self._band_shifts.index_select(0, torch.bucketize(positions, self._band_edges, right=True))

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return allocate(shape, dtype, self.kind.storage, self.device, self._directory)

    def read(self, slots: Tensor, starts: Tensor | None = None, factors: Tensor | None = None) -> Tensor:
        """Rows, or with `starts` their bags' sums."""
        if not len(slots):
            count = 0 if starts is None else len(starts)
            return torch.zeros(count, self.kind.width, dtype=self.kind.dtype, device=self.device)
        if self.cache is None:
            return self.kernel.read(self.weights, slots, starts, factors)
        groups, resident = Groups(slots, self.stride), self.cache.resident(self.weights)
        rows = torch.cat([self.kernel.read(resident, where) for _, where in self.cache.visit(groups.keys, write=False)])
        return rows[groups.inverse] if starts is None else sum_bags(rows, groups.inverse, starts, factors)

    def update(
        self, rule: Rule, span: slice, state: Sequence[Tensor], slots: Tensor, gradients: Tensor, squares: Tensor | None
    ) -> None:
        """Step distinct rows. `state` covers the bank's rows in `span`, and `slots` count from its start."""
        arrays = [self.weights[span], *state]
        if self.cache is None:
            self.kernel.update(rule, arrays, slots, gradients, squares)
            return
        arrays = [self.cache.resident(array) for array in arrays]
        for part, where in self.cache.visit(slots, write=True):
            self.kernel.update(rule, arrays, where, gradients[part], None if squares is None else squares[part])


def build_banks(plans: dict[Table, TablePlan], channel: Channel, directory: Path) -> list[Bank]:
    """New, unfilled banks for these placements. The tables do not point at them until `occupy`."""
    shards: dict[BankKind, dict[Table, list[Shard]]] = {}
    for table, plan in plans.items():
        for shard in plan.shards:
            shards.setdefault(bank_kind(table, plan, shard), {}).setdefault(table, []).append(shard)
    return [Bank(kind, members, plans, channel, directory) for kind, members in shards.items()]


def occupy(table: Table, plan: TablePlan, banks: Sequence[Bank], channel: Channel) -> None:
    """Point a table and its parameter at their place in `banks`."""
    table.plan, table.shard = plan, plan.shard_on(channel.rank)
    table.lanes = sorted((lane for bank in banks for lane in bank.lanes(table)), key=lambda x: x.cols.start)
    table.bank = next((lane.bank for lane in table.lanes if (table, channel.rank) in lane.bank.starts), None)
    table.start = 0 if table.bank is None else table.bank.starts[table, channel.rank]
    table.weight.grad = None
    if table.bank is None:
        table.home = torch.empty(0, table.cols, dtype=table.dtype, device=channel.device)
    else:
        table.home = own_storage(table.bank.weights[table.start : table.stop])
    table.weight.data = table.home


def reclaim(tables: Iterable[Table]) -> None:
    """Move values that were assigned to a `weight.data` into the table's bank."""
    for table in (table for table in tables if table.is_displaced):
        with internals.plain_torch_functions():
            assigned = table.weight.data
            _check_assigned(table, assigned)
            for cache in caches_of([table]):
                cache.clear()
            table.weight.data = table.home
            if assigned.shape == table.local_shape:
                table.home.copy_(assigned)
            else:
                table.load(assigned)


def _check_assigned(table: Table, assigned: Tensor) -> None:
    if assigned.shape not in (table.local_shape, (table.rows, table.cols)):
        raise ValueError(
            f"Table '{table.name}' had a {tuple(assigned.shape)} tensor assigned to its `weight.data`. "
            f"Assign the whole table, {(table.rows, table.cols)}, or this rank's shard, {table.local_shape}."
        )
    if internals.is_shared(table.home):
        raise RuntimeError(
            f"Table '{table.name}' had a tensor assigned to its `weight.data` while its earlier data is still held, "
            "and would be overwritten. To swap weights, keep a copy: `kept = weight.data.clone()`."
        )


def banks_of(tables: Iterable[Table]) -> list[Bank]:
    """In an order that is the same on every rank."""
    return list(dict.fromkeys(lane.bank for table in tables for lane in table.lanes))


def by_bank(tables: Iterable[Table]) -> dict[Bank, list[Table]]:
    """The tables that have a shard on this rank, in slot order within each bank."""
    groups: dict[Bank, list[Table]] = {}
    for table in tables:
        if table.bank is not None:
            groups.setdefault(table.bank, []).append(table)
    return {bank: sorted(members, key=lambda table: table.start) for bank, members in groups.items()}


def caches_of(tables: Iterable[Table]) -> list[RowCache]:
    return [table.bank.cache for table in tables if table.bank is not None and table.bank.cache is not None]
