"""A keyed table as one rank knows it: a `Table` of slots, whose bookkeeping is sharded with its rows."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from lightning_shard.comm.channel import Channel
from lightning_shard.comm.mesh import Mesh
from lightning_shard.keyed.base import KeyedModule
from lightning_shard.keyed.optimizers import StateResets
from lightning_shard.keyed.policy import History, Policy
from lightning_shard.keyed.resizing import Restored
from lightning_shard.keyed.store_keys import StoreKeys, keys_in
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.placement import TablePlan
from lightning_shard.store.base import RowStore
from lightning_shard.store.source import SavedArray, as_tensor, read_shard
from lightning_shard.store.table import Table


class _ModuleState(NamedTuple):
    bookkeeping: dict[str, Tensor]
    history: History


class KeyedTable(Table):
    has_fixed_rows = False

    def __init__(self, modules: dict[str, Any]) -> None:
        super().__init__(modules)
        self.module: KeyedModule = next(iter(modules.values()))
        self.policy: Policy = self.module.policy
        bookkeeping = {name: getattr(self.module, name) for name in self.policy.layout}
        self._unplaced: dict[str, SavedArray] = dict(bookkeeping)  # the whole arrays, until the table has a place
        self.history.tally.clear()  # or the ranks would each report the plain module's training
        # What the module gets back if it never has one. Rows that were loaded meanwhile are dropped, so keys are too.
        self._as_found: _ModuleState | None = _ModuleState(bookkeeping, deepcopy(self.history))
        self.restored: Restored | None = None  # the latest load, while optimizer state may still follow it
        self.has_pending_keys = False  # a backward pass has looked it up since its last step, on some rank
        self.resets = StateResets()

    @property
    def history(self) -> History:
        return self.module.history

    @property
    def padding_idx(self) -> None:
        return None

    @property
    def bookkeeping_layout(self) -> Mapping[str, torch.dtype]:
        return self.policy.layout

    @property
    def index_kind(self) -> tuple[Policy, int]:
        return self.policy, xxhash.xxh3_64_intdigest(self.module.drawn_pool.numpy().data)

    def new_index(self, store: RowStore, tables: Sequence[Table], rank: int) -> StoreKeys:
        return StoreKeys(store, {table: table.module for table in keyed(tables)}, rank)

    @property
    def module_settings(self) -> Hashable:
        return self.index_kind, self.module.seed, self.module.padding_key

    def set_options(self, options: TableOptions) -> None:
        if options.init is not None:
            raise ValueError(f"Table '{self.name}' is keyed, so give `init` to its module and not in `tables`.")
        super().set_options(options)

    def mark(self) -> None:
        super().mark()
        self.history.unshare_clock()
        self.module._buffers.update(dict.fromkeys(self.policy.layout))  # so that DDP and `to` leave them alone
        self.resets = StateResets()  # or a new run's optimizers would reset the state of those keys again

    def unmark(self) -> None:
        super().unmark()
        if self._as_found is not None:
            self.module.history = self._as_found.history
            self.module._buffers.update(self._as_found.bookkeeping)

    def bind(self, plan: TablePlan, stores: Sequence[RowStore], mesh: Mesh) -> None:
        super().bind(plan, stores, mesh)
        self._as_found = None
        self.resets = StateResets()  # the old one's rows count from the start of the earlier shard

    def unbind(self, wholes: Mapping[str, Tensor]) -> None:
        super().unbind(wholes)
        self.module._buffers.update({name: wholes[name] for name in self.policy.layout})

    def bookkeeping(self) -> dict[str, Tensor]:
        if self._as_found is not None:  # as `weight` is, until loaded values have a place
            return self._as_found.bookkeeping
        if self.store is None:
            return {name: torch.empty(0, dtype=dtype, device=self.device) for name, dtype in self.policy.layout.items()}
        return {name: array[self.start : self.stop] for name, array in keys_in(self.store).index.arrays.items()}

    def forget_pending_step(self) -> None:
        """Other keys are being loaded, so what is known of the present ones no longer holds."""
        self.has_pending_keys = False
        self.resets = StateResets()

    def load_bookkeeping(self, arrays: Mapping[str, SavedArray]) -> None:
        """Fill this rank's part from whole arrays, now or once the table has a place."""
        self.forget_pending_step()
        if self.plan is None:
            self._unplaced = dict(arrays)
            return
        for name, own in self.bookkeeping().items():
            read_shard(arrays[name], own, self.shard)
        self._unplaced = {}

    def fill_bookkeeping(self) -> None:
        self.load_bookkeeping(self._unplaced)

    def take_initial_bookkeeping(self, channel: Channel) -> Mapping[str, Tensor]:
        history = self.history
        own = history.bucket_counts, history.clock
        history.bucket_counts, history.clock = channel.broadcast_object(f"the keys of table '{self.name}'", own)
        unplaced = self._unplaced
        self._unplaced = {}
        if not history.clock:  # a table that was never stepped has no keys
            return {}
        return {name: as_tensor(array) for name, array in unplaced.items()}

    def check_initial_bookkeeping(self, channel: Channel) -> None:
        """Rank 0's table wins, which would drop the keys that `set_items` gave only to other ranks."""
        point = f"the keys that were set in table '{self.name}'"
        if not any(channel.all_gather_int(point, self.history.edits)[1:]):
            return
        own = self._unplaced_keys()
        rank_zeros = channel.broadcast_object(point, own if channel.mesh.rank == 0 else own[:0])
        lost = 0
        if self.history.edits and not np.array_equal(own, rank_zeros):
            lost = int(np.isin(own, rank_zeros, invert=True).sum())
        for rank, count in enumerate(channel.all_gather_int(point, lost)):
            if count:
                raise RuntimeError(
                    f"Keyed table '{self.name}' is sharded from rank 0's copy, which lacks {count:,} keys of rank "
                    f"{rank}'s. To give each rank's own keys to `set_items`, call it in `on_fit_start`."
                )

    def _unplaced_keys(self) -> np.ndarray:
        if not self.history.clock or getattr(self._unplaced["last_used"], "is_meta", False):
            return np.empty(0, np.int64)
        is_held = as_tensor(self._unplaced["last_used"]) >= self.policy.oldest(self.history.clock)
        return as_tensor(self._unplaced["slot_keys"])[is_held].cpu().numpy()

    def check_shape(self, saved: torch.Size) -> None:
        if tuple(saved[1:]) != (self.cols,):
            super().check_shape(saved)

    def fit_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        fitted = dict(state)
        if self.restored is not None:
            slots = self.restored.saved_capacity
            for name, value in state.items():
                if getattr(value, "shape", None) in [(slots,), (slots, self.cols)]:
                    fitted[name] = self.restored.fit(value)
        return fitted

    def end_restore(self) -> None:
        self.restored = None

    def note_zeroed_gradient(self) -> None:
        self.has_pending_keys = False  # new keys go with their gradient

    def held_keys(self) -> Tensor:
        """A mask over this rank's slots."""
        return self.bookkeeping()["last_used"] >= self.policy.oldest(self.history.clock)

    def take_event_counts(self) -> Counter[str]:
        counts = self.history.tally.copy()
        counts["held"] = int(self.held_keys().count_nonzero())
        self.history.tally.clear()
        return counts

    def summarize_events(self, total: Counter[str], warns: bool) -> dict[str, float]:
        message = self.history.crowding_warning(f"Keyed table '{self.name}'", total)
        if message and warns:
            warnings.warn(message, stacklevel=2)
        values = {event: float(total[event]) for event in ("admissions", "evictions", "rejections")}
        values["occupancy"] = total["held"] / self.rows
        if total["lookups"]:
            values["hit_rate"] = total["hits"] / total["lookups"]
        return values


def keyed(tables: Iterable[Table]) -> list[KeyedTable]:
    return [table for table in tables if isinstance(table, KeyedTable)]
