"""Which forks are a DataLoader's workers, and what they are denied. See Note [Loader workers get no tables]."""

from __future__ import annotations

import inspect
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor, UntypedStorage, nn
from torch.utils.data import DataLoader, Dataset

from lightning_shard.comm.forks import Withheld
from lightning_shard.store import base, memory
from lightning_shard.store.table import Table, table_of
from lightning_shard.weight.remote.service import engine_of

SMALLEST = 16 << 20  # bytes. A second copy of less does no harm, so workers may as well have it
_LOADER_MODULES = ("torch.utils.data.", "torchdata.")


class _Fork:
    """The fork that is under way. Its marks on the pages hold for the whole process, so threads take turns."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._withheld = Withheld([])

    def begin(self) -> None:
        self._lock.acquire()
        if (loader := _forking_loader()) is not None:
            self._withheld = Withheld(_storages_to_withhold(loader))

    def end_in_parent(self) -> None:
        self._withheld.end_in_parent()
        self._withheld = Withheld([])
        self._lock.release()

    def end_in_child(self) -> None:
        self._withheld.end_in_child()
        self._withheld, self._lock = Withheld([]), threading.RLock()
        if _forking_loader() is not None:
            for store in base.live_stores():
                store.is_in_worker = True


def watch_forks() -> None:
    """For the rest of the process, since tables outlive a run."""
    if hasattr(os, "register_at_fork"):
        fork = _Fork()
        os.register_at_fork(before=fork.begin, after_in_parent=fork.end_in_parent, after_in_child=fork.end_in_child)


def _forking_loader() -> DataLoader[Any] | None:
    """The one whose iterator is starting a worker on this thread."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_LOADER_MODULES):
            loader = frame.f_locals.get("loader")
            if isinstance(loader, DataLoader):
                return loader
        frame = frame.f_back
    return None


def _storages_to_withhold(loader: DataLoader[Any]) -> list[UntypedStorage]:
    tables = [table for store in base.live_stores() for table in store.tables()]
    storages = {storage.data_ptr(): storage for storage in (*memory.tracked_storages(), *_gradient_storages(tables))}
    if sum(storage.nbytes() for storage in storages.values()) < SMALLEST:
        return []
    if (reason := _reason_to_share(loader.dataset, tables)) is not None:
        warnings.warn(
            f"{reason}, so the DataLoader's workers get the tables as they are now. That can double the tables' memory "
            "as they train. Keep a copy of the rows that are needed instead, or use `num_workers=0`.",
            stacklevel=1,
        )
        return []
    return list(storages.values())


def _gradient_storages(tables: list[Table]) -> Iterator[UntypedStorage]:
    """A worker would keep the last step's dense gradients after this process has freed them."""
    for table in tables:
        if table.shows_shard:
            continue
        for gradient in (table.gradient.value, table.gradient.latest):
            if gradient is not None and gradient.is_cpu and not gradient.is_sparse:
                yield gradient.untyped_storage()


def _reason_to_share(dataset: Any, tables: list[Table]) -> str | None:
    for table in tables:
        # Such a tensor leads straight to the memory, past the checks that would raise an error.
        if table.view.is_cpu and (table.shows_shard or table.has_alias):
            return f"The shard of table '{table.name}' from `local_shards()` is in use"
    for table in _tables_held_by(dataset):
        if table.plan is not None and (
            table.replicated or engine_of(table).channel.mesh.size == 1
        ):  # a worker can read it
            return f"The dataset holds table '{table.name}'"
    return None


def _tables_held_by(dataset: Any) -> Iterator[Table]:
    """Those among its attributes, or among those of the datasets that it wraps."""
    waiting, seen = [dataset], {id(dataset)}
    while waiting:
        holder = waiting.pop()
        for value in [*getattr(holder, "__dict__", {}).values(), *_parts_of(holder)]:
            if isinstance(value, nn.Module):
                yield from filter(None, map(table_of, value.parameters()))
            elif isinstance(value, Tensor):
                yield from filter(None, [table_of(value)])
            elif isinstance(value, Dataset) and id(value) not in seen:
                seen.add(id(value))
                waiting.append(value)


def _parts_of(dataset: Any) -> list[Any]:
    """Of a `ConcatDataset` or a `ChainDataset`."""
    parts = getattr(dataset, "__dict__", {}).get("datasets")
    return list(parts) if isinstance(parts, list | tuple) else []
