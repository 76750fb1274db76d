"""One call of a table's module: its checked arguments, and later its result."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard import compat
from lightning_shard.store.table import Table
from lightning_shard.tensors.arrays import cast, lengths_of


@dataclass(frozen=True)
class LocalPooling:
    """Pooling that is left to stock torch, where autograd must see through it, as for learned sample weights."""

    mode: str
    offsets: Tensor
    include_last_offset: bool
    padded: Tensor | None  # which ids are `padding_idx`

    def __call__(self, rows: Tensor, per_sample_weights: Tensor | None) -> Tensor:
        """`rows` has one row for each id."""
        positions, padding = torch.arange(len(rows), device=rows.device), None
        if self.padded is not None or not len(rows):
            padding, rows = len(rows), F.pad(rows, (0, 0, 0, 1))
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
    ids: Tensor  # [ids]
    shape: tuple[int, ...]  # of the result
    bags: int
    device: torch.device  # of the result
    offsets: Tensor | None = None  # [bags]; None when every bag has `len(ids) / bags` ids
    end: Tensor | None = None  # [1]; the last offset under `include_last_offset`
    per_sample_weights: Tensor | None = None  # [ids]
    mode: str = "sum"
    skip: int | None = None  # the id that bags leave out
    is_by_key: bool = False  # the ids are a keyed table's keys, and not its slots
    pooling: LocalPooling | None = None  # for learned sample weights; the rows are then fetched one an id
    learned_weights: Tensor | None = None  # `pooling`'s sample weights

    differentiable: bool = False
    watched: tuple[tuple[Tensor, int], ...] = ()
    rows: Tensor | None = None  # what `pooling` was applied to
    winners: dict[range, Tensor] = field(default_factory=dict)  # by column band: see `max_of_bags`
    value: Tensor | None = None

    def hold_inputs(self, differentiable: bool) -> None:
        """The caller may write to its tensors before the round reads them.

        Torch forbids that where backward needs them, so there it is enough to notice. Elsewhere they are copied.
        """
        self.differentiable = differentiable
        is_only_ids = self.offsets is None and self.per_sample_weights is None
        for name in ("ids",) if is_only_ids else ("ids", "offsets", "end", "per_sample_weights"):
            tensor = getattr(self, name)
            if tensor is None:
                continue
            if differentiable and not tensor.is_inference():
                self.watched += ((tensor, compat.version(tensor)),)
            else:
                setattr(self, name, tensor.clone())

    def trim(self, end: int) -> None:
        """Leave out the ids past the last offset. Torch's maxima count them in the last bag."""
        if not 0 <= end <= len(self.ids):
            raise self._bad_offsets()
        self.ids, self.end = self.ids if self.mode == "max" else self.ids[:end], None
        self.per_sample_weights = None if self.per_sample_weights is None else self.per_sample_weights[:end]

    def check_offsets(self) -> None:
        offsets = self.offsets
        if offsets is not None and len(offsets) and offsets[0].bool() | (lengths_of(offsets, len(self.ids)) < 0).any():
            raise self._bad_offsets()

    def _bad_offsets(self) -> ValueError:
        return ValueError(
            f"Table '{self.table.name}' got bad offsets: they must start at 0, never fall, and not pass the "
            f"count of ids ({len(self.ids)})."
        )

    def check_inputs(self) -> None:
        for tensor, version in self.watched:
            if compat.version(tensor) != version:
                raise RuntimeError(
                    f"The ids, offsets or sample weights given to table '{self.table.name}' were changed in place "
                    "while the lookup still needed them. Pass a copy: `table(ids.clone())`."
                )


def embedding_lookup(table: Table, ids: Tensor) -> Lookup:
    _check_integers(table, "ids", ids)
    flat = cast(ids.reshape(-1), table.device)
    return Lookup(table, flat, (*ids.shape, table.cols), flat.numel(), ids.device)


def bag_lookup(
    table: Table, ids: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None, mode: str, has_end: bool
) -> Lookup:
    """`has_end` is the module's `include_last_offset`."""
    if _is_plain_matrix(table, ids, offsets, per_sample_weights, mode):  # the usual call, which needs no other step
        bags, device = ids.shape[0], table.device
        return Lookup(table, ids.reshape(-1), (bags, table.cols), bags, device, mode=mode, skip=table.padding_idx)
    if ids.is_nested:
        ids, offsets, has_end = ids.values(), ids.offsets(), True  # type: ignore[attr-defined]
        per_sample_weights = None if per_sample_weights is None else per_sample_weights.values()
    _check_bag_arguments(table, mode, ids, offsets, per_sample_weights, has_end)
    device = table.device
    has_end &= offsets is not None
    bags = ids.shape[0] if offsets is None else offsets.numel() - has_end
    lookup = Lookup(table, cast(ids.reshape(-1), device), (bags, table.cols), bags, ids.device)
    offsets = None if offsets is None else cast(offsets, device)
    per_sample_weights = None if per_sample_weights is None else per_sample_weights.reshape(-1).to(device, table.dtype)

    if per_sample_weights is not None and per_sample_weights.requires_grad and torch.is_grad_enabled():
        offsets = (
            torch.arange(bags, device=device) * ids.shape[1] if offsets is None else offsets.to(torch.int64, copy=True)
        )
        padded = None if table.padding_idx is None else lookup.ids == table.padding_idx
        lookup.pooling = LocalPooling(mode, offsets, has_end, padded)
        lookup.learned_weights, lookup.bags = per_sample_weights, len(lookup.ids)
        return lookup
    if offsets is not None:
        lookup.offsets, lookup.end = (offsets[:-1], offsets[-1:]) if has_end else (offsets, None)
    if not bags:
        lookup.ids, per_sample_weights = lookup.ids[:0], None
    lookup.per_sample_weights = None if per_sample_weights is None else per_sample_weights.detach()
    lookup.mode = mode
    lookup.skip = table.padding_idx
    return lookup


def _is_plain_matrix(table: Table, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str) -> bool:
    is_plain = offsets is None and weights is None and mode in ("sum", "mean") and type(ids) is Tensor
    return is_plain and ids.dtype is torch.int64 and ids.ndim == 2 and ids.device == table.device and not ids.is_nested


def _check_integers(table: Table, what: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int64, torch.int32):
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"Table '{table.name}' needs its {what} as an int64 or int32 tensor, not {found}.")


def _check_bag_arguments(
    table: Table, mode: str, ids: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None, has_end: bool
) -> None:
    _check_integers(table, "ids", ids)
    if offsets is not None:
        _check_integers(table, "offsets", offsets)
    if mode not in ("sum", "mean", "max"):
        problem = f"its mode is {mode!r}, not 'sum', 'mean' or 'max'"
    elif ids.dim() != (2 if offsets is None else 1) or (offsets is not None and offsets.dim() != 1):
        problem = f"it takes 2-D ids alone, or 1-D ids with 1-D offsets, and got {ids.dim()}-D ids"
    elif offsets is not None and has_end and not len(offsets):
        problem = "`include_last_offset` needs at least one offset"
    elif per_sample_weights is not None and mode != "sum":
        problem = f"`per_sample_weights` need mode='sum', not {mode!r}"
    elif per_sample_weights is not None and per_sample_weights.shape != ids.shape:
        problem = f"`per_sample_weights` have shape {tuple(per_sample_weights.shape)} and the ids {tuple(ids.shape)}"
    else:
        return
    raise ValueError(f"Table '{table.name}' cannot do this lookup: {problem}.")
