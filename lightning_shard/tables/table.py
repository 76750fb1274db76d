"""One table, as one rank knows it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor, nn

from lightning_shard import internals
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.placement import Shard, TablePlan

if TYPE_CHECKING:
    from lightning_shard.tables.banks import Bank, Lane
    from lightning_shard.tables.rounds import Exchange

TableModule = nn.Embedding | nn.EmbeddingBag
_MARK = "_sharded_table"


class Source(Protocol):
    """Values for a whole table that can be read a rectangle at a time."""

    def read_into(self, target: Tensor, rows: range, cols: range) -> None: ...


def read_shard(source: Tensor | Source, target: Tensor, shard: Shard | None) -> None:
    """Fill `target` with a shard's part of a table, or of state with one value a row."""
    if shard is None:
        return
    if not isinstance(source, Tensor):
        source.read_into(target, shard.rows, shard.cols)
    else:
        target.copy_(cut(source.detach().to_dense(), shard.rows, shard.cols))


def cut(whole: Tensor, rows: range, cols: range) -> Tensor:
    band = whole[rows.start : rows.stop]
    return band if whole.dim() == 1 else band[:, cols.start : cols.stop]


class Table:
    """`weight` is the user's own Parameter object throughout; only its data changes, to this rank's shard."""

    exchange: Exchange

    def __init__(self, modules: dict[str, TableModule]) -> None:
        self.modules = modules  # several if they share the weight; the first gives the table its name
        first = next(iter(modules.values()))
        assert isinstance(first.weight, nn.Parameter)
        self.weight = first.weight
        self.rows, self.cols = first.weight.shape
        self.dtype = first.weight.dtype
        self.padding_idx = first.padding_idx
        self.options = TableOptions()
        self.rule = "none"  # see `UpdateSpec`
        self.unstepped = False  # holds gradients that its optimizer has yet to apply

        self.source: Tensor | Source | None = None  # loaded values that wait for the table to be placed
        self.plan: TablePlan | None = None
        self.lanes: list[Lane] = []  # one for each column band
        self.shard: Shard | None = None
        self.bank: Bank | None = None  # holds `shard`, from row `start` on
        self.start = 0
        self.home = torch.empty(0, device="cpu")  # that part of the bank, as a storage that only `weight` shares

    @property
    def name(self) -> str:
        return next(iter(self.modules))

    @property
    def keys(self) -> list[str]:
        """The weight's names in the model's state dict."""
        return [f"{name}.weight" for name in self.modules]

    @property
    def replicated(self) -> bool:
        return self.plan is not None and self.plan.replicated

    @property
    def local_shape(self) -> tuple[int, int]:
        return (len(self.shard.rows), len(self.shard.cols)) if self.shard else (0, self.cols)

    @property
    def stop(self) -> int:
        return self.start + self.local_shape[0]

    @property
    def is_displaced(self) -> bool:
        """Whether something was assigned to `weight.data`. Lookups and kernels, which use the bank, would miss it."""
        with internals.plain_torch_functions():
            return self.weight.data_ptr() != self.home.data_ptr()

    def load(self, source: Tensor | Source) -> None:
        if self.plan is None:
            self.source = source
        else:
            read_shard(source, self.weight.data, self.shard)

    def mark(self) -> None:
        setattr(self.weight, _MARK, self)

    def unmark(self) -> None:
        delattr(self.weight, _MARK)

    def check_shape(self, saved: torch.Size) -> None:
        if saved != (self.rows, self.cols):
            raise ValueError(
                f"Table '{self.name}' has shape {(self.rows, self.cols)} in the model and {tuple(saved)} in the "
                "checkpoint. Build the model with the sizes that it was saved with."
            )

    def check_ids(self, ids: Tensor) -> None:
        bad = ids[(ids < 0) | (ids >= self.rows)]
        if len(bad):
            raise IndexError(
                f"Table '{self.name}' was asked for id {int(bad[0])}, but its valid ids are 0 to {self.rows - 1}. "
                "Map the ids into that range, or give the table more rows."
            )


def table_of(parameter: Tensor) -> Table | None:
    return vars(parameter).get(_MARK)


def constant(value: float, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """A tensor of any size that occupies one element."""
    return torch.full((), value, dtype=dtype, device=device).expand(shape)
