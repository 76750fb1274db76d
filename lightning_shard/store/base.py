"""The interface of a row store, and the store whose rows all stay where the kernels run.

Note [A store owns its memory]
A store allocates its weights and their optimizer state, and it alone knows where their current values are. Others read
and update rows through it. `Table.local` and a `StateBlock`'s arrays are views of that memory, and code that goes to
them as a block asks first: `rows_for_read` before reading, and `rows_for_write` before writing.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lightning_shard.comm.fork_memory import refuse_if_withheld
from lightning_shard.store.codec import EXACT, RowCodec
from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.kernels.noise import StoreNoise
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.store.layout import KeyLayout, StoredTable
from lightning_shard.store.memory import allocate, track
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.grouping import SortedKeys
from lightning_shard.tensors.waits import Reading

StateLayout = Mapping[str, tuple[int, torch.dtype]]  # an array's name -> its dimensions (1 for a value a row), dtype


class StoreKind(NamedTuple):
    """Shards can share a store if they agree in all of this."""

    width: int
    dtype: torch.dtype  # of lookups, gradients and optimizer state
    kernel: str
    storage: str
    replicated: bool
    stepping: Hashable = None  # how an offloaded table's optimizer steps it: see Note [Sharing a cache]
    index_kind: Hashable = None  # see `Table.index_kind`
    codec: RowCodec = EXACT

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.codec.stored_dtype(self.dtype)


@dataclass(eq=False)
class StateBlock:
    """Optimizer state that runs parallel to some of a store's rows."""

    span: slice
    arrays: dict[str, Tensor]
    layout: KeyLayout | None = None  # identifies the store, without keeping its memory alive

    def __post_init__(self) -> None:
        if self.layout is None:  # the optimizer made these arrays, and not a store
            for array in self.arrays.values():
                track(array)


class FoundSlots(NamedTuple):
    """Where some keys were when they were looked up."""

    slots: Tensor  # -1 for a key that had none
    clocks: list[int]  # the store's tables' counts of steps at the time. The slots hold until one of them changes


class SlotIndex(Protocol):
    """For a store whose tables are looked up by keys, which only their owner can turn into slots.

    The requester sends a key to the owner of its *bucket*, a run of slots. `bucket_starts` has the first slot of each
    key's bucket.
    """

    def first_rows(self, keys: Tensor, tables: Sequence[StoredTable], per_key: Callable[[list[int]], Tensor]) -> Tensor:
        """The row at which each key's bucket begins in its table. `per_key` spreads a value a table over the keys."""

    def group(self, bucket_starts: Tensor, keys: Tensor, limit: int) -> tuple[SortedKeys, Tensor]:
        """Equal keys in groups, by ascending bucket, and each group's key. `bucket_starts` are below `limit`."""

    def read(self, store: RowStore, bucket_starts: Tensor, keys: Tensor) -> tuple[Tensor, FoundSlots]:
        """On the owner: a row for each key, whether or not it has a slot."""

    def add_gradients(
        self, bucket_starts: Tensor, keys: Tensor, counts: Tensor, gradients: Tensor, found: FoundSlots | None
    ) -> None:
        """On the owner. `counts` says how often each key was looked up."""


class RowStore:
    """This rank's rows of one kind. Slots are int64 and in range; those of an update are distinct."""

    def __init__(self, kind: StoreKind, layout: KeyLayout, rank: int, device: torch.device, directory: Path) -> None:
        self.kind = kind
        self.layout = layout
        self.device = device  # where the kernel runs
        self._directory = directory  # for the files of `storage="disk"`
        kernel_name = kind.kernel
        if kernel_name == "numba" and not takes_cpu_path(device):  # see Note [Simulating an accelerator]
            kernel_name = "torch"
        self.kernel = kind.codec.new_kernel(kernel_name)
        self._weights = self.allocate((layout.sizes[rank], kind.width), kind.stored_dtype)
        self.memory_device = self._weights.device  # where the shards and their gradients are
        self.index: SlotIndex | None = None
        self.is_in_worker = False  # this process is a DataLoader's forked worker
        _stores[id(self)] = self

    def check_usable(self) -> None:
        """Raise in a DataLoader's worker that cannot read the rows. See Note [Loader workers get no tables]."""
        if not self.is_in_worker:
            return
        if self.kind.storage == "disk":  # the worker's stale cache would be written back into the rank's own file
            raise RuntimeError(
                "A table with storage='disk' cannot be used in a DataLoader's worker, which shares its file but not "
                "its cache. Give the dataset a copy of the rows that it needs, or use `num_workers=0`."
            )
        refuse_if_withheld()

    def read_rows(
        self, slots: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Rows on the compute device or, with `offsets`, the sums of their bags."""
        self.check_usable()
        if slots.numel():
            return self._read(slots, offsets, per_sample_weights)
        bags = 0 if offsets is None else len(offsets)
        return torch.zeros(bags, self.kind.width, dtype=self.kind.dtype, device=self.device)

    def update_rows(
        self,
        rule: UpdateRule,
        state: StateBlock,
        slots: Tensor,
        gradients: Tensor,
        squares: Tensor | None,
        noise: StoreNoise | None = None,
    ) -> None:
        """Step rows, whose `slots` count from the start of `state`. For `squares`, see `UpdateRule.apply`.

        A codec that rounds needs `noise` for each slot.
        """
        arrays = [self._weights[state.span], *(state.arrays[name] for name in rule.state_layout)]
        self.kind.codec.update(self.kernel, rule, arrays, slots, gradients, squares, noise)

    def stage(self, slots: Sequence[Tensor]) -> Reading[None]:
        """On an accelerator, prefetch all the rows that a round will read. See Note [Waiting for the device]."""
        yield from ()

    def takes_unsummed(self, slots: Sequence[Tensor]) -> bool:
        """Whether `sum_and_update` can now take a gradient for these slots."""
        # Replicas must stay equal to the bit, also if one rank alone has had its gradient summed by torch.
        return self.kernel.sums_like_torch or not self.kind.replicated

    def sum_and_update(
        self, rule: UpdateRule, state: StateBlock, gradients: RowGradients, scale: float, spared: Tensor | None
    ) -> None:
        """Like `update_rows`, from a gradient that has not been summed.

        The `spared` slots, such as padding rows, are left as they are. All slots count from the start of the store.
        """
        if not gradients.slots.numel():
            return
        origin = state.span.start
        arrays = [self._weights[state.span], *(state.arrays[name] for name in rule.state_layout)]
        spared_rows = None if spared is None else spared - origin
        self._sum_and_update(rule, arrays, origin, gradients, scale, spared_rows)

    def _sum_and_update(
        self,
        rule: UpdateRule,
        arrays: list[Tensor],
        origin: int,
        gradients: RowGradients,
        scale: float,
        spared_rows: Tensor | None,
    ) -> None:
        """Row 0 of `arrays` is slot `origin`, and `spared_rows` count from there."""
        if spared_rows is None:
            self.kernel.sum_and_update(rule, arrays, origin, gradients, scale)
            return
        # Putting these rows back is cheaper than finding them in the gradient.
        kept = [array.index_select(0, spared_rows) for array in arrays]
        self.kernel.sum_and_update(rule, arrays, origin, gradients, scale)
        for array, values in zip(arrays, kept, strict=True):
            array.index_copy_(0, spared_rows, values)

    def no_gradients(self) -> RowGradients:
        """An empty gradient of this store's width, dtype and device."""
        slots = torch.empty(0, dtype=torch.int64, device=self.device)
        return RowGradients(slots, self.read_rows(slots))

    def slots_for_write(self, slots: Tensor) -> Tensor:
        """All the weights, of which these rows and their optimizer state may be written until the store's next call."""
        self.check_usable()
        return self._weights

    def rows_for_read(self, span: slice) -> Tensor:
        """These rows' weights, for reading. Their optimizer state is then current too."""
        raise NotImplementedError

    def rows_for_write(self, span: slice) -> Tensor:
        """The same, for writing: the store will take what is written to the block or its state before its next call."""
        raise NotImplementedError

    def allocate_state(self, span: slice, layout: StateLayout) -> StateBlock:
        """Unfilled arrays, in the same kind of memory as the weights."""
        shape = (span.stop - span.start, self.kind.width)
        arrays = {name: self.allocate(shape[:dims], dtype) for name, (dims, dtype) in layout.items()}
        return StateBlock(span, arrays, self.layout)

    def zeros(self, rows: int) -> Tensor:
        """Memory for a dense gradient."""
        return self._weights.new_zeros(rows, self.kind.width, dtype=self.kind.dtype)

    def take_cache_counts(self) -> dict[StoredTable, tuple[int, int]]:
        """Each table's hits and reads in a cache since the last call."""
        return {}

    def _read(self, slots: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None) -> Tensor:
        raise NotImplementedError

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An unfilled tensor in the same kind of memory as the weights."""
        array = allocate(shape, dtype, self.kind.storage, self.device, self._directory)
        if self.kind.storage == "disk":  # a mapped file is shared with forked workers, and never copied
            return array
        return track(array)

    def allocate_resident(self, length: int, dtype: torch.dtype) -> Tensor:
        """An unfilled array on the compute device."""
        return track(allocate((length,), dtype, "device", self.device, self._directory))


_stores: WeakValueDictionary[int, RowStore] = WeakValueDictionary()


def live_stores() -> list[RowStore]:
    """The stores of all models in this process."""
    stores = (reference() for reference in _stores.valuerefs())
    return [store for store in stores if store is not None]


class ResidentStore(RowStore):
    """Keeps all its rows on the compute device."""

    def rows_for_read(self, span: slice) -> Tensor:
        self.check_usable()
        return self._weights[span]

    rows_for_write = rows_for_read

    def _read(self, slots: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None) -> Tensor:
        return self.kernel.read(self._weights, slots, offsets, per_sample_weights)
