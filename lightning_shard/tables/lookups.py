"""One call of a table's module: its checked arguments, and later its result."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_shard import internals
from lightning_shard.tables.arrays import cast, lengths_of
from lightning_shard.tables.table import Table


@dataclass(frozen=True)
class LocalPooling:
    """Pooling that is left to stock torch, where autograd must see through it, as for learned sample weights."""

    mode: str
    starts: Tensor
    include_last_offset: bool
    padded: Tensor | None  # which ids are `padding_idx`

    def __call__(self, rows: Tensor, factors: Tensor | None) -> Tensor:
        """`rows` has one row for each id."""
        positions, padding = torch.arange(len(rows), device=rows.device), None
        if self.padded is not None or not len(rows):
            padding, rows = len(rows), F.pad(rows, (0, 0, 0, 1))
        if self.padded is not None:
            positions = positions.masked_fill(self.padded, len(positions))
        return F.embedding_bag(
            positions,
            rows,
            self.starts,
            mode=self.mode,
            per_sample_weights=factors,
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
    starts: Tensor | None = None  # [bags]; None when every bag has `len(ids) / bags` ids
    end: Tensor | None = None  # [1]; the last offset under `include_last_offset`
    factors: Tensor | None = None  # [ids]
    mode: str = "sum"
    skip: int = -1  # the id that bags leave out
    pooling: LocalPooling | None = None  # for learned sample weights; the rows are then fetched one an id
    learned_factors: Tensor | None = None  # `pooling`'s sample weights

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
        for name in ("ids", "starts", "end", "factors"):
            tensor = getattr(self, name)
            if tensor is None:
                continue
            if differentiable and not tensor.is_inference():
                self.watched += ((tensor, internals.version(tensor)),)
            else:
                setattr(self, name, tensor.clone())

    def trim(self, end: int) -> None:
        """Leave out the ids past the last offset. Torch's maxima count them in the last bag."""
        if not 0 <= end <= len(self.ids):
            raise self._bad_offsets()
        self.ids, self.end = self.ids if self.mode == "max" else self.ids[:end], None
        self.factors = None if self.factors is None else self.factors[:end]

    def check_offsets(self) -> None:
        starts = self.starts
        if starts is not None and len(starts) and starts[0].bool() | (lengths_of(starts, len(self.ids)) < 0).any():
            raise self._bad_offsets()

    def _bad_offsets(self) -> ValueError:
        return ValueError(
            f"Table '{self.table.name}' got bad offsets: they must start at 0, never fall, and not pass the "
            f"count of ids ({len(self.ids)})."
        )

    def check_inputs(self) -> None:
        for tensor, version in self.watched:
            if internals.version(tensor) != version:
                raise RuntimeError(
                    f"The ids, offsets or sample weights given to table '{self.table.name}' were changed in place "
                    "while the lookup still needed them. Pass a copy: `table(ids.clone())`."
                )


def embedding_lookup(table: Table, ids: Tensor) -> Lookup:
    _check_integers(table, "ids", ids)
    flat = cast(ids.reshape(-1), table.exchange.channel.device)
    return Lookup(table, flat, (*ids.shape, table.cols), flat.numel(), ids.device)


def bag_lookup(
    table: Table, module: nn.EmbeddingBag, ids: Tensor, offsets: Tensor | None, factors: Tensor | None
) -> Lookup:
    has_end = module.include_last_offset
    if ids.is_nested:
        ids, offsets, has_end = ids.values(), ids.offsets(), True  # type: ignore[attr-defined]
        factors = None if factors is None else factors.values()
    _check_bag_arguments(table, module.mode, ids, offsets, factors, has_end)
    device = table.exchange.channel.device
    has_end &= offsets is not None
    bags = ids.shape[0] if offsets is None else offsets.numel() - has_end
    lookup = Lookup(table, cast(ids.reshape(-1), device), (bags, table.cols), bags, ids.device)
    offsets = None if offsets is None else cast(offsets, device)
    factors = None if factors is None else factors.reshape(-1).to(device, table.dtype)

    if factors is not None and factors.requires_grad and torch.is_grad_enabled():
        starts = (
            torch.arange(bags, device=device) * ids.shape[1] if offsets is None else offsets.to(torch.int64, copy=True)
        )
        padded = None if table.padding_idx is None else lookup.ids == table.padding_idx
        lookup.pooling = LocalPooling(module.mode, starts, has_end, padded)
        lookup.learned_factors, lookup.bags = factors, len(lookup.ids)
        return lookup
    if offsets is not None:
        lookup.starts, lookup.end = (offsets[:-1], offsets[-1:]) if has_end else (offsets, None)
    if not bags:
        lookup.ids, factors = lookup.ids[:0], None
    lookup.factors = None if factors is None else factors.detach()
    lookup.mode = module.mode
    lookup.skip = -1 if table.padding_idx is None else table.padding_idx
    return lookup


def _check_integers(table: Table, what: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int64, torch.int32):
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"Table '{table.name}' needs its {what} as an int64 or int32 tensor, not {found}.")


def _check_bag_arguments(
    table: Table, mode: str, ids: Tensor, offsets: Tensor | None, factors: Tensor | None, has_end: bool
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
    elif factors is not None and mode != "sum":
        problem = f"`per_sample_weights` need mode='sum', not {mode!r}"
    elif factors is not None and factors.shape != ids.shape:
        problem = f"`per_sample_weights` have shape {tuple(factors.shape)} and the ids {tuple(ids.shape)}"
    else:
        return
    raise ValueError(f"Table '{table.name}' cannot do this lookup: {problem}.")
