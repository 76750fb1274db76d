"""One table, as one rank knows it: its modules, its parameter, and its place in a store."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.mesh import Mesh
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.placement import Shard, TablePlan
from lightning_shard.store.base import RowStore, SlotIndex
from lightning_shard.store.codec import EXACT, RowCodec
from lightning_shard.store.kernels.half import NoiseSeeds
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.store.source import Source, read_shard
from lightning_shard.store.table_gradient import TableGradient
from lightning_shard.tensors.arrays import own_storage

TableModule = nn.Embedding | nn.EmbeddingBag
_MARK = "_sharded_table"


@dataclass(frozen=True, eq=False)
class ColumnBand:
    """A `BandLayout`, with the store that it is in."""

    store: RowStore
    cols: range
    shards: Sequence[Shard]
    first_keys: Sequence[int]
    base: int


class Table:
    """`weight` is the user's own Parameter object throughout, and `local` holds this rank's shard and its gradient.

    They are one object until the table has a place, and inside `local_shards()`. See Note [A shard never shows].
    """

    def __init__(self, modules: dict[str, TableModule]) -> None:
        self.modules = modules
        self.tied: list[str] = []  # the weight's names in other modules, such as an output layer
        first = next(iter(modules.values()))
        assert isinstance(first.weight, nn.Parameter)
        self.weight = self.local = first.weight
        self.plain_class = type(first.weight)  # the parameter's, while it is an ordinary tensor
        self.rows, self.cols = first.weight.shape
        self.dtype = first.weight.dtype
        self.options = TableOptions()
        self.codec = EXACT  # of its present shards
        self.wanted_codec = EXACT  # from its options, which take effect at the next set-up
        self.restart_noise(lambda: 0)
        self.rule = UpdateRule  # the rule's class; the base class means that no optimizer trains this table
        self.gradient = TableGradient(self)
        self.source: Tensor | Source | None = None  # loaded values that wait for the table to be placed

        self.plan: TablePlan | None = None
        self.replicated = False
        self.device = torch.device("cpu")  # where lookups are computed
        self.bands: list[ColumnBand] = []
        self.shard: Shard | None = None
        self.store: RowStore | None = None  # holds `shard`, from row `start` on
        self.start = 0
        self._view = torch.empty(0, device="cpu")  # those rows, as a storage that only `local` shares
        self.address = 0  # of `_view`

    @property
    def modules(self) -> dict[str, TableModule]:
        """Several if they share the weight. The first gives the table its name."""
        return self._modules

    @modules.setter
    def modules(self, modules: dict[str, TableModule]) -> None:
        self._modules = modules
        self.first, *self.others = modules.values()

    @property
    def name(self) -> str:
        return next(iter(self.modules))

    @property
    def keys(self) -> list[str]:
        """The weight's names in the model's state dict."""
        return [*(f"{name}.weight" for name in self.modules), *self.tied]

    @property
    def padding_idx(self) -> int | None:
        """The first module's, which a hook may change. Lookups give that row no gradient."""
        padding_idx = self.first.padding_idx
        return None if padding_idx is None else padding_idx % self.rows

    @property
    def is_sparse(self) -> bool:
        return self.first.sparse and (not self.others or all(module.sparse for module in self.others))

    def arrays(self) -> dict[str, Tensor]:
        """All of the module's state that is sharded, for reading."""
        return {"weight": self.shard_for_read(), **self.bookkeeping()}

    def keys_of(self, array: str) -> list[str]:
        """An array's names in the model's state dict."""
        return self.keys if array == "weight" else [f"{name}.{array}" for name in self.modules]

    @property
    def is_resident(self) -> bool:
        return self.plan is not None and self.plan.storage == "device"

    @property
    def local_shape(self) -> tuple[int, int]:
        if self.shard is None:
            return 0, self.cols
        return len(self.shard.rows), len(self.shard.cols)

    @property
    def stop(self) -> int:
        return self.start + self.local_shape[0]

    def bind(self, plan: TablePlan, stores: Sequence[RowStore], mesh: Mesh) -> None:
        """Point the table and its parameter at their place in `stores`."""
        self.plan = plan
        self.shard = plan.shard_on(mesh.rank)
        self.device = mesh.device
        self.replicated = plan.replicated
        bands = (ColumnBand(store, *band) for store in stores for band in store.layout.bands.get(self, ()))
        self.bands = sorted(bands, key=lambda band: band.cols.start)
        self.store = next((band.store for band in self.bands if (self, mesh.rank) in band.store.layout.starts), None)
        kind = self.bands[0].store.kind
        if self.store is None:
            self.start = 0
            self._view = torch.empty(0, self.cols, dtype=kind.stored_dtype, device=mesh.device)
        else:
            self.start = self.store.layout.starts[self, mesh.rank]
            self._view = own_storage(self.store.rows_for_read(slice(self.start, self.stop)))
        self.gradient.forget()
        self.local.data = self._view
        self.address = self._view.data_ptr()
        if kind.codec.rounds:
            self.local.grad_dtype = kind.dtype
        elif self.codec.rounds:
            self.local.grad_dtype = None  # a gradient may then have any dtype
        self.codec = kind.codec

    def unbind(self, wholes: Mapping[str, Tensor]) -> None:
        """Give the parameter its whole values, and let go of the stores."""
        self.bands = []
        self.store = None
        self._view = wholes["weight"]
        self.gradient.latest = None
        with compat.plain_torch_functions():
            self.replace_contents(nn.Parameter(wholes["weight"], self.weight.requires_grad))
        self.weight.__class__ = self.plain_class
        self.local = self.weight
        self.codec = EXACT

    def replace_contents(self, other: Tensor) -> None:
        """The parameter takes the class and the data of `other`, and stays the same object."""
        with compat.rehooking_in_backward(self.weight):
            compat.swap_contents(self.weight, other)

    def hold(self, copy: Tensor | None) -> None:
        """Let `local` hold a copy of the shard or, with None, the shard again."""
        data = self._view if copy is None else copy
        self.local.data = data
        self.address = data.data_ptr()

    @property
    def shows_shard(self) -> bool:
        """Whether this is inside `local_shards()`."""
        return self.plan is not None and self.local is self.weight

    @property
    def view(self) -> Tensor:
        """The shard's memory, whatever has been assigned to `weight.data`. Its values may not be current."""
        return self._view

    def is_in(self, store: RowStore) -> bool:
        return any(band.store is store for band in self.bands)

    def shard_for_read(self) -> Tensor:
        """This rank's shard, for reading. See Note [A store owns its memory]."""
        if self.store is not None:
            self.store.rows_for_read(slice(self.start, self.stop))
        return self.local.data

    def shard_for_write(self) -> Tensor:
        """This rank's shard, for writing."""
        if self.store is not None:
            self.store.rows_for_write(slice(self.start, self.stop))
        return self.local.data

    @property
    def held_dtype(self) -> torch.dtype:
        """The shard's dtype once it is decoded. After a cast of the module, `dtype` differs until the next set-up."""
        return self.codec.decoded_dtype(self._view.dtype)

    @property
    def next_codec(self) -> RowCodec:
        """The codec of the next stores that are built for it."""
        if self.dtype != torch.float32:  # only a float32 table's rows can be stored in a smaller type
            return EXACT
        return self.wanted_codec

    @property
    def stored_dtype(self) -> torch.dtype:
        """The dtype of the rows in the next stores that are built for it."""
        return self.next_codec.stored_dtype(self.dtype)

    def restart_noise(self, read_step: Callable[[], int]) -> None:
        """Begin new sequences of seeds, for a codec that rounds. See Note [Half-size rows]."""
        self.seeds = NoiseSeeds(self.name, read_step)  # for the optimizer's updates
        self.write_seeds = NoiseSeeds(f"writes to {self.name}", read_step)

    def load(self, source: Tensor | Source) -> None:
        """Fill the shard from whole values, now or once the table has a place."""
        if self.plan is None:
            self.source = source
        else:
            read_shard(source, self.shard_for_write(), self.shard)

    @property
    def has_alias(self) -> bool:
        """Whether a tensor other than `local` shares the shard's memory."""
        return compat.is_shared(self._view, known=2)

    def absorb_assigned_data(self) -> None:
        """Copy a tensor that was assigned to `weight.data` inside `local_shards()` into the store."""
        if self.local.data_ptr() == self.address:
            return
        assigned = self.local.data
        is_held = compat.is_shared(self._view)
        self.local.data = self._view
        if assigned.shape not in (self.local_shape, (self.rows, self.cols)):
            raise ValueError(
                f"Table '{self.name}' had a {tuple(assigned.shape)} tensor assigned to its `weight.data`. "
                f"Assign the whole table, {(self.rows, self.cols)}, or this rank's shard, {self.local_shape}."
            )
        if is_held:
            raise RuntimeError(
                f"Table '{self.name}' had a tensor assigned to its `weight.data` while its earlier data is still held, "
                "and would be overwritten. To swap weights, keep a copy: `kept = weight.data.clone()`."
            )
        if assigned.shape == self.local_shape:
            self.shard_for_write().copy_(assigned)
        else:
            self.load(assigned)

    def mark(self) -> None:
        """Let `table_of` find the table from its parameter."""
        setattr(self.weight, _MARK, self)

    def unmark(self) -> None:
        delattr(self.weight, _MARK)

    def check_shape(self, saved: torch.Size) -> None:
        if saved != (self.rows, self.cols):
            raise ValueError(
                f"Table '{self.name}' has shape {(self.rows, self.cols)} in the model and {tuple(saved)} in the "
                "checkpoint. Build the model with the sizes that it was saved with or, to begin a new run with more "
                "rows, use the callback `WarmStart(path)` instead of `ckpt_path`."
            )

    def check_ids(self, ids: Tensor) -> None:
        bad = ids[(ids < 0) | (ids >= self.rows)]
        if len(bad):
            raise IndexError(
                f"Table '{self.name}' was asked for id {int(bad[0])}, but its valid ids are 0 to {self.rows - 1}. "
                "Map the ids into that range, or give the table more rows."
            )

    # What another kind of table may override. See `TableKind`.

    has_fixed_rows = True  # a row stands for the same id for as long as the table exists

    @property
    def bookkeeping_layout(self) -> Mapping[str, torch.dtype]:
        """Further arrays with one value a row, by their names in the module. They are sharded with the rows."""
        return {}

    def bookkeeping(self) -> dict[str, Tensor]:
        """This rank's part of those arrays."""
        return {}

    def fill_bookkeeping(self) -> None:
        """Fill those arrays from the values that were loaded before the table had a place."""

    def check_initial_bookkeeping(self, channel: Channel) -> None:
        """A collective, if nothing was loaded. It may raise on all ranks, while the module is still as it was."""

    def take_initial_bookkeeping(self, channel: Channel) -> Mapping[str, Tensor]:
        """A collective, if nothing was loaded. The whole arrays, of which rank 0's are to be spread over the shards."""
        return {}

    @property
    def index_kind(self) -> Hashable:
        """What tables must agree in to share a `SlotIndex`. None if the table's ids are its rows."""
        return None

    def new_index(self, store: RowStore, tables: Sequence[Table], rank: int) -> SlotIndex | None:
        """The index for a new store of `tables`, of which this is the first."""
        return None

    @property
    def module_settings(self) -> Hashable:
        """Further arguments of its module, which must be the same on all ranks."""
        return None

    def set_options(self, options: TableOptions) -> None:
        self.options = options

    def fit_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """An optimizer's saved state, for the rows as they were just loaded."""
        return dict(state)

    def end_restore(self) -> None:
        """No more saved state will follow."""

    def note_zeroed_gradient(self) -> None:
        """Its gradient has been zeroed in place."""

    def take_event_counts(self) -> Counter[str] | None:
        """What has happened in this rank's shard since the last call. None if the table logs nothing."""
        return None

    def summarize_events(self, total: Counter[str], warns: bool) -> dict[str, float]:
        """The values to log, from the sum of all ranks' `take_event_counts`."""
        return {}


def table_of(parameter: Tensor) -> Table | None:
    return parameter.__dict__.get(_MARK)


def local_of(parameter: Tensor) -> Tensor:
    """The tensor that holds this rank's values and gradient for a parameter, be it a table's or not."""
    table = table_of(parameter)
    return parameter if table is None else table.local


def tables_in(store: RowStore) -> list[Table]:
    """The tables whose shard on this rank is in the store now."""
    return [table for table in store.layout.bands if isinstance(table, Table) and table.store is store]


def stores_of(tables: Iterable[Table]) -> list[RowStore]:
    """The tables' stores, in an order that is the same on every rank."""
    return list(dict.fromkeys(band.store for table in tables for band in table.bands))


def by_store(tables: Iterable[Table]) -> dict[RowStore, list[Table]]:
    """The tables that have a shard on this rank, in slot order within each store."""
    groups: dict[RowStore, list[Table]] = {}
    for store, neighbours in groupby(tables, attrgetter("store")):
        if store is not None:
            groups.setdefault(store, []).extend(neighbours)
    return {store: sorted(members, key=attrgetter("start")) for store, members in groups.items()}
