"""The mixin that a keyed module gets while its table is sharded."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_shard.keyed.admission import StateResets
from lightning_shard.keyed.base import KeyedModule
from lightning_shard.keyed.requests import ReadKeyed
from lightning_shard.keyed.table import KeyedTable
from lightning_shard.lookup.arguments import Lookup, bag_lookup, embedding_lookup
from lightning_shard.lookup.autograd import look_up
from lightning_shard.nn.modules import ComputingWithWeight, load_weight
from lightning_shard.phase import Phase
from lightning_shard.weight.remote.nodes import Bookkeeping
from lightning_shard.weight.remote.service import engine_of, service_of
from lightning_shard.weight.tensors import ShardedTensor, on_cpu
from lightning_shard.weight.tracing import refuse_tracing
from lightning_shard.weight.views import View


class ShardedKeyed(ComputingWithWeight):
    sharded_table: KeyedTable
    mode: str
    padding_key: int | None
    _restored: Any

    def _embed(self, keys: Tensor) -> Tensor:
        return self._look_up(embedding_lookup(self.sharded_table, keys))

    def _pool(self, keys: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None, has_end: bool) -> Tensor:
        return self._look_up(bag_lookup(self.sharded_table, keys, offsets, per_sample_weights, self.mode, has_end))

    def _look_up(self, lookup: Lookup) -> Tensor:
        refuse_tracing(lookup.table)
        lookup.is_by_key, lookup.skip = True, self.padding_key
        return look_up(engine_of(lookup.table), lookup)

    @torch.compiler.disable
    def _read(self, names: tuple[str, ...], only_held: bool) -> list[Tensor]:
        table = self.sharded_table
        if table.plan is None:
            raise RuntimeError(f"Table '{table.name}' cannot be read while the strategy is still setting it up.")
        return service_of(table).ask(ReadKeyed(table.name, names, only_held))

    def items(self) -> tuple[Tensor, Tensor]:
        keys, rows = self._read(("slot_keys", "weight"), only_held=True)
        return keys, rows.to(self.sharded_table.dtype)

    def _bookkeeping(self) -> dict[str, Tensor]:
        """The whole table's or this rank's, as `weight` is."""
        table = self.sharded_table
        if not isinstance(table.weight, ShardedTensor):
            return table.bookkeeping()
        leaves = {name: Bookkeeping((table.rows,), x, table.name, name) for name, x in table.policy.layout.items()}
        return {name: ShardedTensor.of(View.to(table, leaf)) for name, leaf in leaves.items()}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        buffers = self._buffers
        self._buffers = buffers | self._bookkeeping()
        try:
            super()._save_to_state_dict(destination, prefix, keep_vars)
        finally:
            self._buffers = buffers

    def __getstate__(self) -> dict[str, Any]:
        names = tuple(self.sharded_table.policy.layout)
        arrays = dict(zip(names, self._read(names, only_held=False), strict=True))
        return super().__getstate__() | {"_buffers": self._buffers | arrays}

    def reset_parameters(self) -> None:
        raise RuntimeError(f"Table '{self.sharded_table.name}' is sharded. Call `strategy.unshard()` to reset it.")

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        KeyedModule._load_from_state_dict(self, *args, **kwargs)  # type: ignore[arg-type]

    @torch.no_grad()
    def _restore(self, label: str, entries: dict[str, Any], assign: bool) -> None:
        table, service = self.sharded_table, service_of(self.sharded_table)
        service.engine.flush()  # queued lookups must find the earlier keys, in the earlier buckets
        is_same = tuple(entries["bucket_counts"].tolist()) == table.history.bucket_counts
        if table.shows_shard and is_same and entries["weight"].shape == table.local_shape != (table.rows, table.cols):
            load_weight(table, entries["weight"])
            for name, own in table.bookkeeping().items():
                own.copy_(entries.get(name, 0))  # one that was saved with `min_count=1` has no candidates
            table.history.clock, table.has_pending_keys, table.resets = int(entries["clock"]), False, StateResets()
            return
        # Values that are read from shards, maybe this table's own, are read before any is written.
        with service.quietly():
            entries = {name: on_cpu(x).clone() if isinstance(x, ShardedTensor) else x for name, x in entries.items()}
        with service.loading(table) if isinstance(table.weight, ShardedTensor) else nullcontext():
            restored = self._restored(label, entries)
            table.restored = restored if service.engine.phases.state is Phase.RESTORING else None
            table.load(restored.arrays["weight"])
            table.load_bookkeeping({name: restored.arrays[name] for name in table.policy.layout})
