"""One call of a table's module: its checked arguments, and later its result."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard import compat
from lightning_shard.store.table import Table
from lightning_shard.tensors.arrays import cast, lengths_of

_INDEX_DTYPES = (torch.int64, torch.int32)


@dataclass(frozen=True)
class LocalPooling:
    """Pooling that is left to stock torch, where autograd must see through it, as for learned sample weights."""

    mode: str
    offsets: Tensor
    include_last_offset: bool
    padded: Tensor | None  # which ids are `padding_idx`

    def __call__(self, rows: Tensor, per_sample_weights: Tensor | None) -> Tensor:
        """`rows` has one row for each id."""
        positions = torch.arange(len(rows), device=rows.device)
        padding = None
        if self.padded is not None or not len(rows):
            padding = len(rows)
            rows = F.pad(rows, (0, 0, 0, 1))  # one more row, for the padding ids to point at
        if self.padded is not None:
            positions = positions.masked_fill(self.padded, len(positions))
        return F.embedding_bag(
            positions,
            rows,
            self.offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


@dataclass(eq=False, slots=True)
class Lookup:
    """Every lookup is a list of bags of rows. An Embedding's are sums of one row."""

    table: Table
    ids: Tensor  # in any shape. A route flattens those of all its lookups at once
    shape: tuple[int, ...]  # of the result
    bags: int
    device: torch.device  # of the result
    offsets: Tensor | None = None  # [bags + has_end]; None when all bags have the same count of ids
    has_end: bool = False  # the last offset is where the last bag ends, as under `include_last_offset`
    per_sample_weights: Tensor | None = None  # [ids]
    mode: str = "sum"
    skip: int | None = None  # the id that bags leave out
    is_by_key: bool = False  # the ids are a keyed table's keys, and not its slots
    pooling: LocalPooling | None = None  # for learned sample weights; the rows are then fetched one an id
    learned_weights: Tensor | None = None  # `pooling`'s sample weights

    # The rest is filled in as the lookup proceeds.
    differentiable: bool = False  # its table is to get a gradient from it
    watched: tuple[tuple[Tensor, int], ...] = ()  # the caller's tensors, each with its version at the call
    rows: Tensor | None = None  # what `pooling` was applied to
    winners: dict[range, Tensor] = field(default_factory=dict)  # by column band: see `max_of_bags`
    value: Tensor | None = None  # the result

    def hold_inputs(self, differentiable: bool) -> None:
        """Guard against the caller's writing to its tensors before the round reads them.

        Torch forbids that where backward needs them, so there it is enough to notice. Elsewhere they are copied.
        """
        self.differentiable = differentiable
        self.ids = self._hold(self.ids)
        if self.offsets is not None:
            self.offsets = self._hold(self.offsets)
        if self.per_sample_weights is not None:
            self.per_sample_weights = self._hold(self.per_sample_weights)

    def _hold(self, tensor: Tensor) -> Tensor:
        if not self.differentiable or tensor.is_inference():
            return tensor.clone()
        self.watched += ((tensor, compat.version(tensor)),)
        return tensor

    def trim(self, end: int) -> None:
        """Drop the last offset, `end`, and the ids past it. Torch's maxima count those in the last bag."""
        assert self.offsets is not None
        if not 0 <= end <= len(self.ids):
            raise self._bad_offsets()
        self.offsets = self.offsets[:-1]
        self.has_end = False
        if self.mode != "max":
            self.ids = self.ids[:end]
        if self.per_sample_weights is not None:
            self.per_sample_weights = self.per_sample_weights[:end]

    def check_values(self) -> None:
        """Raise on a bad id or offset. It waits for the device."""
        if self.offsets is not None and len(self.offsets):
            starts_late = self.offsets[0].bool()
            falls = (lengths_of(self.offsets, len(self.ids)) < 0).any()
            if starts_late | falls:
                raise self._bad_offsets()
        if not self.is_by_key:
            self.table.check_ids(self.ids)

    def _bad_offsets(self) -> ValueError:
        return ValueError(
            f"Table '{self.table.name}' got bad offsets: they must start at 0, never fall, and not pass the "
            f"count of ids ({len(self.ids)})."
        )

    def check_inputs(self) -> None:
        """Raise if the caller has written to a tensor that `hold_inputs` did not copy."""
        for tensor, version in self.watched:
            if compat.version(tensor) != version:
                raise RuntimeError(
                    f"The ids, offsets or sample weights given to table '{self.table.name}' were changed in place "
                    "while the lookup still needed them. Pass a copy: `table(ids.clone())`."
                )


def embedding_lookup(table: Table, ids: Tensor) -> Lookup:
    _check_integers(table, "ids", ids)
    return Lookup(table, cast(ids, table.device), (*ids.shape, table.cols), ids.numel(), ids.device)


def bag_lookup(
    table: Table, ids: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None, mode: str, has_end: bool
) -> Lookup:
    """`has_end` is the module's `include_last_offset`."""
    if ids.is_nested:
        offsets = ids.offsets()  # type: ignore[attr-defined]
        ids = ids.values()
        has_end = True
        if per_sample_weights is not None:
            per_sample_weights = per_sample_weights.values()
    _check_bag_arguments(table, mode, ids, offsets, per_sample_weights, has_end)

    if offsets is None:
        has_end = False
        bags = ids.shape[0]
    else:
        offsets = cast(offsets, table.device)
        bags = offsets.numel() - has_end
    lookup = Lookup(table, cast(ids, table.device), (bags, table.cols), bags, ids.device)

    if per_sample_weights is not None:
        per_sample_weights = per_sample_weights.reshape(-1).to(table.device, table.dtype)
        if per_sample_weights.requires_grad and torch.is_grad_enabled():
            if offsets is None:
                offsets = torch.arange(bags, device=table.device) * ids.shape[1]
            _pool_locally(lookup, offsets, has_end, mode, per_sample_weights)
            return lookup
        if bags:
            lookup.per_sample_weights = per_sample_weights.detach()

    if not bags:
        lookup.ids = lookup.ids[:0]
    lookup.offsets = offsets
    lookup.has_end = has_end
    lookup.mode = mode
    lookup.skip = table.padding_idx
    return lookup


def _pool_locally(lookup: Lookup, offsets: Tensor, has_end: bool, mode: str, learned_weights: Tensor) -> None:
    """The gradient of sample weights needs every id's row. So each id becomes a bag, and this rank pools the rows."""
    padding_idx = lookup.table.padding_idx
    padded = None if padding_idx is None else lookup.ids.flatten() == padding_idx
    lookup.pooling = LocalPooling(mode, offsets.to(torch.int64, copy=True), has_end, padded)
    lookup.learned_weights = learned_weights
    lookup.bags = lookup.ids.numel()


def _check_integers(table: Table, what: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in _INDEX_DTYPES:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"Table '{table.name}' needs its {what} as an int64 or int32 tensor, not {found}.")


def _check_bag_arguments(
    table: Table, mode: str, ids: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None, has_end: bool
) -> None:
    _check_integers(table, "ids", ids)
    if offsets is not None:
        _check_integers(table, "offsets", offsets)
    has_right_dimensions = ids.ndim == 2 if offsets is None else ids.ndim == offsets.ndim == 1
    if mode not in ("sum", "mean", "max"):
        problem = f"its mode is {mode!r}, not 'sum', 'mean' or 'max'"
    elif not has_right_dimensions:
        problem = f"it takes 2-D ids alone, or 1-D ids with 1-D offsets, and got {ids.dim()}-D ids"
    elif offsets is not None and has_end and not offsets.numel():
        problem = "`include_last_offset` needs at least one offset"
    elif per_sample_weights is not None and mode != "sum":
        problem = f"`per_sample_weights` need mode='sum', not {mode!r}"
    elif per_sample_weights is not None and per_sample_weights.shape != ids.shape:
        problem = f"`per_sample_weights` have shape {tuple(per_sample_weights.shape)} and the ids {tuple(ids.shape)}"
    else:
        return
    raise ValueError(f"Table '{table.name}' cannot do this lookup: {problem}.")
