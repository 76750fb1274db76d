"""Which new processes are a DataLoader's workers, and what they get. See Note [Loader workers get no tables]."""

from __future__ import annotations

import inspect
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from multiprocessing.reduction import ForkingPickler
from pickle import DEFAULT_PROTOCOL
from typing import NoReturn

from torch import Tensor, UntypedStorage, nn
from torch.utils.data import DataLoader, Dataset

from lightning_shard.comm.fork_memory import Withheld
from lightning_shard.store import base, memory
from lightning_shard.store.loans import lent_storages
from lightning_shard.store.table import Table, table_of, tables_in
from lightning_shard.weight.remote.service import engine_of
from lightning_shard.weight.tensors import ShardedTensor

SMALLEST = 16 << 20  # bytes. A second copy of less does no harm, so workers may as well have it
_LOADER_MODULES = ("torch.utils.data.", "torchdata.")


@cache
def watch_workers() -> None:
    """For the rest of the process, since tables outlive a run."""
    ForkingPickler.register(ShardedTensor, _reduce_for_new_process)
    if hasattr(os, "register_at_fork"):
        fork = _Fork()
        os.register_at_fork(before=fork.begin, after_in_parent=fork.end_in_parent, after_in_child=fork.end_in_child)


def _starting_loader() -> DataLoader | None:
    """The one whose iterator is starting a worker on this thread."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_LOADER_MODULES):
            loader = frame.f_locals.get("loader")
            if isinstance(loader, DataLoader):
                return loader
        frame = frame.f_back
    return None


def _warn_of_sharing(reason: str) -> None:
    warnings.warn(
        f"{reason}, so the DataLoader's workers get that memory as it is now. That can double it as the tables train. "
        "Keep a copy of the rows that are needed instead, or use `num_workers=0`.",
        stacklevel=1,
    )


# Forked workers


class _Fork:
    """The fork that is under way. Its marks on the pages hold for the whole process, so threads take turns."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._withheld = Withheld([])

    def begin(self) -> None:
        self._lock.acquire()
        loader = _starting_loader()
        if loader is not None:
            self._withheld = Withheld(_storages_to_withhold(loader))

    def end_in_parent(self) -> None:
        self._withheld.end_in_parent()
        self._withheld = Withheld([])
        self._lock.release()

    def end_in_child(self) -> None:
        self._withheld.end_in_child()
        self._withheld = Withheld([])
        self._lock = threading.RLock()
        if _starting_loader() is not None:
            for store in base.live_stores():
                store.is_in_worker = True


def _storages_to_withhold(loader: DataLoader) -> list[UntypedStorage]:
    tables = [table for store in base.live_stores() for table in tables_in(store)]
    by_address = {storage.data_ptr(): storage for storage in (*memory.tracked_storages(), *_gradient_storages(tables))}
    storages = list(by_address.values())
    if sum(storage.nbytes() for storage in storages) < SMALLEST:
        return []
    for table in _readable_tables_of(loader.dataset):
        _warn_of_sharing(f"The dataset holds table '{table.name}'")
        return []

    # The user's own tensors lead straight to the memory, past the checks that would raise an error.
    exposed = _exposed_storages(tables)
    withheld = [storage for storage in storages if not any(_overlap(storage, other) for other in exposed)]
    if len(withheld) < len(storages):
        _warn_of_sharing("A tensor or an array that shares a table's memory, as from `local_shards()`, is in use")
    return withheld


def _gradient_storages(tables: list[Table]) -> Iterator[UntypedStorage]:
    """A worker would keep the last step's dense gradients after this process has freed them."""
    for table in tables:
        if table.shows_shard:
            continue
        for gradient in (table.gradient.value, table.gradient.latest):
            if gradient is not None and gradient.is_cpu and not gradient.is_sparse:
                yield gradient.untyped_storage()


def _exposed_storages(tables: list[Table]) -> list[UntypedStorage]:
    """Those through which the user can reach a store. See Note [Shards are lent under storages of their own]."""
    exposed = {id(storage): storage for storage in lent_storages()}
    for table in tables:
        if not table.view.is_cpu:
            continue
        # The table itself keeps this storage alive, so here the count of its users decides.
        storage = table.view.untyped_storage()
        if table.shows_shard or table.has_alias:
            exposed[id(storage)] = storage
        else:
            exposed.pop(id(storage), None)
    return list(exposed.values())


def _overlap(first: UntypedStorage, second: UntypedStorage) -> bool:
    start = max(first.data_ptr(), second.data_ptr())
    stop = min(first.data_ptr() + first.nbytes(), second.data_ptr() + second.nbytes())
    return start < stop


# Spawned workers


class _AbsentTable:
    """What a spawned worker finds in the place of a table's `weight`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # pickle and torch look for hooks
            raise AttributeError(name)
        self._refuse()

    def __getitem__(self, index: object) -> NoReturn:
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: object, types: object, args: object = (), kwargs: object = None) -> NoReturn:
        raise RuntimeError(_absence("A sharded table"))

    def _refuse(self) -> NoReturn:
        raise RuntimeError(_absence(f"Table '{self._name}'"))


def _absence(subject: str) -> str:
    return (
        f"{subject} cannot be used in this DataLoader's worker, which was started without the tables so that it would "
        "not hold a whole copy of them. Give the dataset a copy of the rows, `weight.detach().numpy().copy()`, or use "
        "`num_workers=0`."
    )


def _reduce_for_new_process(tensor: ShardedTensor) -> tuple[Callable[..., object], tuple[object, ...]]:
    """Spawning pickles a worker's dataset and `collate_fn`. Either may refer to the model, and so gather its tables."""
    table = table_of(tensor)
    loader = _starting_loader()
    if table is not None and loader is not None and _whole_bytes(table) >= SMALLEST:
        if table not in _readable_tables_of(loader.dataset):
            return _AbsentTable, (table.name,)
        _warn_of_sharing(f"The dataset holds table '{table.name}'")
    return tensor.__reduce_ex__(DEFAULT_PROTOCOL)


def _whole_bytes(table: Table) -> int:
    """Of all tables of its model."""
    return sum(other.rows * other.cols * other.dtype.itemsize for other in engine_of(table).tables)


# What a dataset holds


def _readable_tables_of(dataset: object) -> Iterator[Table]:
    """Those that it holds, and that a worker can read because this rank has all their rows."""
    for table in _tables_held_by(dataset):
        if table.plan is not None and (table.replicated or engine_of(table).channel.mesh.size == 1):
            yield table


def _tables_held_by(dataset: object) -> Iterator[Table]:
    """Those among its attributes, or among those of the datasets that it wraps."""
    waiting = [dataset]
    seen = {id(dataset)}
    while waiting:
        for value in _attributes_of(waiting.pop()):
            if isinstance(value, nn.Module):
                yield from filter(None, map(table_of, value.parameters()))
            elif isinstance(value, Tensor):
                yield from filter(None, [table_of(value)])
            elif isinstance(value, Dataset) and id(value) not in seen:
                seen.add(id(value))
                waiting.append(value)


def _attributes_of(dataset: object) -> list[object]:
    attributes = getattr(dataset, "__dict__", {})
    values = list(attributes.values())
    parts = attributes.get("datasets")  # of a `ConcatDataset` or a `ChainDataset`
    if isinstance(parts, list | tuple):
        values += parts
    return values
