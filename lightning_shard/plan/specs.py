"""What the planner is told: the tables, their traffic and the machines."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class UpdateSpec:
    """How a table is trained.

    `rule` is "none" (frozen, or in no optimizer), "dense" (the optimizer steps a dense gradient of the whole shard) or
    a rule that touches only the used rows: "sgd", "adagrad", "row_wise_adagrad", "adam", or "rows" for any other.
    """

    rule: str = "none"
    state_per_element: int = 0  # optimizer tensors shaped like the shard, in the table's dtype
    state_per_row: int = 0  # optimizer tensors with one value a row, in the table's dtype


@dataclass(frozen=True, kw_only=True)
class TableSpec:
    """One table, as far as planning needs to know it."""

    name: str
    rows: int
    cols: int
    dtype: str = "float32"  # or "float64", "float16", "bfloat16"
    poolable: bool = False  # an EmbeddingBag that sums or averages
    update: UpdateSpec = field(default_factory=UpdateSpec)
    queries_per_sample: float = 0.0  # scored against all rows
    bookkeeping: int = 0  # bytes a row, if the table is keyed
    stored_dtype: str | None = None  # "bfloat16" for a float32 table at half size

    def __post_init__(self) -> None:
        if self.stored_dtype and self.dtype != "float32":
            raise ValueError(f"stored_dtype is for a float32 table, and this one has dtype {self.dtype}. Drop either.")

    @property
    def is_keyed(self) -> bool:
        return self.bookkeeping > 0

    @property
    def steps_every_row(self) -> bool:
        return self.update.rule == "dense"

    @property
    def gains_by_bf16(self) -> bool:
        """An optimizer that steps every row needs a float32 copy, which takes more than the rows save."""
        return self.dtype == "float32" and not self.stored_dtype and not self.steps_every_row


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """What one rank asks of one table in one step, on average, as measured."""

    ids: float
    bags: float  # output rows; equal to `ids` for an Embedding
    edges: tuple[int, ...]  # row boundaries, from 0 to the table's row count
    rows: tuple[float, ...]  # rows requested between each two edges: distinct ones if fetched, all if pooled
    queries: float = 0.0  # scored against all rows


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The ranks to plan for. Sizes are bytes a rank, and `None` is no limit."""

    world_size: int
    ranks_per_host: int
    device: str = "cpu"  # or "cuda"
    memory: int | None = None  # of the compute device: RAM on CPU
    host_memory: int | None = None  # for storage="host" beside a GPU
    disk: int | None = None  # for storage="disk"
    batch_size: int = 1024  # samples a rank a step
    kernel: str = "torch"  # one of `KERNELS`; "torch" wherever the one that is wanted does not import
    dense_weights: int = 0  # parameters and buffers outside the planned tables
    dense_optimizer_state: int = 0
    dense_buffers: int = 0  # their gradients and DDP's buckets
