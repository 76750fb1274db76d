"""The mixin that a keyed module gets while its table is sharded."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lightning_shard.keyed.base import KeyedModule
from lightning_shard.keyed.entries import Entries, last_used_to_load, read_history
from lightning_shard.keyed.placing import BEFORE_THE_STEP
from lightning_shard.keyed.requests import ReadKeyed, SetItems
from lightning_shard.keyed.resizing import Restored
from lightning_shard.keyed.table import KeyedTable
from lightning_shard.lookup.arguments import Lookup, bag_lookup, embedding_lookup
from lightning_shard.lookup.autograd import look_up
from lightning_shard.nn.modules import ComputingWithWeight, load_weight
from lightning_shard.phase import Phase
from lightning_shard.store.source import as_tensor
from lightning_shard.weight import replay
from lightning_shard.weight.lazy import on_cpu, real
from lightning_shard.weight.remote.nodes import Bookkeeping, Weight
from lightning_shard.weight.remote.service import engine_of, service_of
from lightning_shard.weight.tensors import ShardedTensor
from lightning_shard.weight.tracing import check_before_use
from lightning_shard.weight.views import View


class ShardedKeyed(ComputingWithWeight):
    sharded_table: KeyedTable
    mode: str
    padding_key: int | None
    _restored: Callable[[str, Entries], Restored]

    def embed(self, keys: Tensor) -> Tensor:
        return self._look_up(embedding_lookup(self.sharded_table, keys))

    def _pool(self, keys: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None, has_end: bool) -> Tensor:
        return self._look_up(bag_lookup(self.sharded_table, keys, offsets, per_sample_weights, self.mode, has_end))

    def _look_up(self, lookup: Lookup) -> Tensor:
        check_before_use(lookup.table)
        lookup.is_by_key = True
        lookup.skip = self.padding_key
        return look_up(engine_of(lookup.table), lookup)

    def placed_table(self) -> KeyedTable:
        table = self.sharded_table
        if table.plan is None:
            raise RuntimeError(
                f"Table '{table.name}' cannot be used while the strategy is still setting it up. Do that in "
                "`on_fit_start`."
            )
        return table

    @torch.compiler.disable
    def _read(self, names: tuple[str, ...], only_held: bool) -> list[Tensor]:
        table = self.placed_table()
        return replay.ask(service_of(table), table, ReadKeyed(table.name, names, only_held))

    @torch.compiler.disable
    def _set_items(self, keys: Tensor, rows: Tensor) -> int:
        table = self.placed_table()
        if table.has_pending_keys and table.gradient.awaits_step:
            raise RuntimeError(BEFORE_THE_STEP)
        request = SetItems((Weight.of(table),), keys, real(rows))
        service_of(table).ask(request)
        return request.rejected

    def items(self) -> tuple[Tensor, Tensor]:
        keys, rows = self._read(("slot_keys", "weight"), only_held=True)
        return keys, rows.to(self.sharded_table.dtype)

    def _bookkeeping(self) -> dict[str, Tensor]:
        """The whole table's or this rank's, as `weight` is."""
        table = self.sharded_table
        if not isinstance(table.weight, ShardedTensor):
            return table.bookkeeping()
        arrays: dict[str, Tensor] = {}
        for name, dtype in table.policy.layout.items():
            leaf = Bookkeeping((table.rows,), dtype, table.name, name)
            arrays[name] = ShardedTensor.of(View.of_table(table, leaf))
        return arrays

    def _save_to_state_dict(self, destination: dict[str, object], prefix: str, keep_vars: bool) -> None:
        buffers = self._buffers
        self._buffers = buffers | self._bookkeeping()
        try:
            super()._save_to_state_dict(destination, prefix, keep_vars)
        finally:
            self._buffers = buffers

    def __getstate__(self) -> dict[str, object]:
        names = tuple(self.sharded_table.policy.layout)
        arrays = dict(zip(names, self._read(names, only_held=False), strict=True))
        return super().__getstate__() | {"_buffers": self._buffers | arrays}

    def reset_parameters(self) -> None:
        raise RuntimeError(f"Table '{self.sharded_table.name}' is sharded. Call `strategy.unshard()` to reset it.")

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        assert isinstance(self, KeyedModule)
        KeyedModule._load_from_state_dict(self, *args, **kwargs)  # and not `Sharded`'s, which knows only `weight`

    @torch.no_grad()
    def _restore(self, label: str, entries: Entries, assign: bool) -> None:
        table = self.sharded_table
        service = service_of(table)
        service.engine.flush()  # queued lookups must find the earlier keys, in the earlier buckets
        if _is_own_shard(table, entries):
            _load_shard(table, entries)
            return
        # Values that are read from shards, maybe this table's own, are read before any is written.
        entries = dict(entries)
        with service.quietly():
            for name, entry in entries.items():
                if isinstance(entry, ShardedTensor):
                    entries[name] = on_cpu(entry).clone()
        with ExitStack() as stack:
            if isinstance(table.weight, ShardedTensor):
                stack.enter_context(service.loading(table))
            restored = self._restored(label, entries)
            is_resuming = service.engine.phases.state is Phase.RESTORING  # optimizer state may then follow
            table.restored = restored if is_resuming else None
            table.load(restored.arrays["weight"])
            table.load_bookkeeping({name: restored.arrays[name] for name in table.policy.layout})


def _is_own_shard(table: KeyedTable, entries: Entries) -> bool:
    """Whether `entries` are this rank's part of the table, as inside `local_shards()`, and not all of it."""
    if not table.shows_shard or table.local_shape == (table.rows, table.cols):
        return False
    has_same_buckets = read_history(entries).bucket_counts == table.history.bucket_counts
    return has_same_buckets and entries["weight"].shape == table.local_shape


def _load_shard(table: KeyedTable, entries: Entries) -> None:
    load_weight(table, entries["weight"])
    entries = {**entries, "last_used": last_used_to_load(entries, table.policy.max_idle_steps)}
    for name, own in table.bookkeeping().items():
        if name in entries:
            own.copy_(as_tensor(entries[name]))
        else:  # a table that was saved with `min_count=1` has no candidates
            own.zero_()
    table.history.clock = read_history(entries).clock
    table.forget_pending_step()
