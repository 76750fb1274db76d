"""What a plan file may hold. People edit these files, so reading trusts nothing and infers what is left out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

from pydantic import BeforeValidator, FailFast, Field, PlainValidator

from lightning_shard.plan import limits, plan_file, schema
from lightning_shard.plan.demand import ELEMENT_SIZES
from lightning_shard.plan.estimate import EstimatedPlan
from lightning_shard.plan.layout import check_table, even_shards, sharding_of
from lightning_shard.plan.messages import errors_about, shown
from lightning_shard.plan.options import KERNELS, TableOptions
from lightning_shard.plan.placement import Shard, TablePlan
from lightning_shard.plan.schema import Entry, mapping, one_of, read_by, whole
from lightning_shard.plan.sizes import parse_size
from lightning_shard.plan.specs import Cluster, TableSpec, Traffic, UpdateSpec
from lightning_shard.plan.typed_values import as_float, whole_number

_RULES = ("none", "dense", "sgd", "adagrad", "row_wise_adagrad", "adam", "rows")


def decode(data: object) -> EstimatedPlan:
    with _reading("The plan"):
        plan_file.check_format(mapping(data))
        file = _File.parse(data)
        limits.check_table_count(len(file.tables))

    tables, specs, ids_per_sample = {}, {}, {}
    for name, value in file.tables.items():
        with _reading(f"The plan for table {name!r:.200}"):
            entry = _Table.parse(value)
            tables[name] = entry.placement()
            specs[name] = entry.spec(name, tables[name])
        if entry.ids_per_sample is not None:
            ids_per_sample[name] = entry.ids_per_sample

    with _reading("The plan's cluster"):
        highest_rank = max((shard.rank for table in tables.values() for shard in table.shards), default=0)
        cluster = _Cluster.parse(file.cluster or {}).cluster(ranks_used=max(highest_rank, 0) + 1)
    for name, table in tables.items():
        check_table(name, table, cluster.world_size)

    traffic = {}
    with _reading("The plan's traffic"):
        for name, value in mapping(file.traffic or {}).items():
            if name in tables:
                traffic[name] = _Traffic.parse(value).traffic(tables[name].rows)
    return EstimatedPlan(tables, specs, cluster, file.unsharded, ids_per_sample, traffic)


@contextmanager
def _reading(subject: str) -> Iterator[None]:
    try:
        with errors_about(subject):
            yield
    except KeyError as error:
        raise ValueError(f"{subject} lacks the key {error.args[0]!r}.") from None


def _reasons(value: object) -> dict[str, object]:
    reasons = dict(mapping(value))
    if not all(isinstance(reason, str) for reason in reasons.values()):
        raise ValueError("'unsharded' must give each table's reason as text.")
    return reasons


def _span(axis: str, value: object, most: int) -> range:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(
            f"A shard's {axis} are [start, stop], with stop excluded and no comma in a number; got {shown(value)}."
        )
    what = f"A boundary of {axis}"
    return range(whole_number(what, value[0], None, most), whole_number(what, value[1], None, most))


def _nonempty_list(value: object) -> object:
    if not isinstance(value, list) or not value:
        raise ValueError("'shards' must be a list of at least one shard.")
    return value


def _size(value: object) -> int:
    return 0 if value in (0, "0") else parse_size(value)


def _count(value: object) -> float:
    most = limits.MOST_COUNT**2
    number = as_float(value)
    if not 0 <= number <= most:
        raise ValueError(f"A count must be from 0 to {most:.0e}, not {shown(value)}. Delete 'traffic'.")
    return number


# A negative rank gets through, since `check_table` says which ranks there are.
_Rank = Annotated[int, PlainValidator(lambda value: whole_number("A rank", value, None, limits.MOST_RANKS - 1))]
_Edge = Annotated[int, PlainValidator(lambda value: whole_number("An edge", value, 0))]
_RankCount = Annotated[int, whole(1, limits.MOST_RANKS)]
_PerRow = Annotated[int, whole(0, 1024)]  # optimizer arrays, or bytes of bookkeeping
_Size = Annotated[int, PlainValidator(_size)]
_Count = Annotated[float, PlainValidator(_count)]


class _File(Entry):
    """Its parts are parsed one at a time, so that an error names the part, and the first error ends the reading."""

    format: object = None
    cluster: object = None
    tables: Annotated[dict[str, object], PlainValidator(mapping)]
    unsharded: Annotated[dict[str, str], PlainValidator(_reasons)] = Field(default_factory=dict)
    traffic: object = None


class _Shard(Entry):
    rank: _Rank
    rows: Annotated[range, read_by(_span, limits.MOST_ROWS)] | None = None
    cols: Annotated[range, read_by(_span, limits.MOST_COLS)] | None = None


class _Update(Entry):
    rule: Annotated[str, one_of(_RULES)] = "none"
    state_per_element: _PerRow = 0
    state_per_row: _PerRow = 0


class _Table(Entry):
    rows: schema.Rows | None = None
    cols: schema.Cols | None = None
    shards: Annotated[tuple[_Shard, ...], FailFast(), BeforeValidator(_nonempty_list)] = ()
    sharding: schema.Sharding = "auto"
    ranks: schema.Ranks | None = None
    storage: schema.Storage = "device"
    cache_load_factor: schema.Share = TablePlan.cache_load_factor
    max_l1_cache_size: schema.CacheSize | None = None
    ids_per_sample: schema.PerSample | None = None
    queries_per_sample: schema.PerSample = 0.0
    kernel: Annotated[str, one_of(KERNELS[1:])] = "torch"
    dtype: Annotated[str, one_of(list(ELEMENT_SIZES))] = "float32"
    stored_dtype: schema.StoredDtype | None = None
    poolable: schema.Flag = False
    update: _Update = _Update()
    bookkeeping: _PerRow = 0

    def placement(self) -> TablePlan:
        TableOptions(sharding=self.sharding, ranks=self.ranks, storage=self.storage)  # refuses contradictions
        shards = self._ordered_shards()
        rows = self.rows or max(shard.rows.stop for shard in shards)
        cols = self.cols or max(shard.cols.stop for shard in shards)
        limits.check_size(rows, cols)
        return TablePlan(
            rows=rows,
            cols=cols,
            sharding=self._name_of_layout(shards),
            shards=shards,
            storage=self.storage,
            kernel=self.kernel,
            cache_load_factor=self.cache_load_factor,
            max_l1_cache_size=self.max_l1_cache_size,
        )

    def spec(self, name: str, table: TablePlan) -> TableSpec:
        return TableSpec(
            name=name,
            rows=table.rows,
            cols=table.cols,
            dtype=self.dtype,
            poolable=self.poolable,
            update=UpdateSpec(**dict(self.update)),
            queries_per_sample=self.queries_per_sample,
            bookkeeping=self.bookkeeping,
            stored_dtype=self.stored_dtype,
        )

    def _ordered_shards(self) -> Sequence[Shard]:
        if self.ranks and not self.shards:
            return even_shards(self._length("rows"), self._length("cols"), self.sharding, self.ranks)
        if self.ranks or not self.shards:
            raise ValueError("Give either 'shards', or 'ranks' for an even split.")
        shards = []
        for entry in self.shards:
            rows = range(self._length("rows")) if entry.rows is None else entry.rows
            cols = range(self._length("cols")) if entry.cols is None else entry.cols
            shards.append(Shard(entry.rank, rows, cols))
        return tuple(sorted(shards, key=lambda shard: (shard.rows.start, shard.cols.start, shard.rank)))

    def _length(self, axis: str) -> int:
        """`rows` or `cols`, where the shards cannot be built without it."""
        length = getattr(self, axis)
        if length is None:
            raise KeyError(axis)
        return length

    def _name_of_layout(self, shards: Sequence[Shard]) -> str:
        """The file's `sharding` if it can describe the shards, and otherwise the name that does."""
        actual = sharding_of(shards)
        if self.sharding in ("grid", "data_parallel"):
            return self.sharding
        if self.sharding == "table_row_wise" and actual == "row_wise":
            return self.sharding
        if self.sharding != "auto" and actual == "table_wise":  # a small table may fill only part of its layout
            return self.sharding
        return actual


class _Cluster(Entry):
    world_size: _RankCount | None = None
    ranks_per_host: _RankCount | None = None
    device: Annotated[str, one_of(("cpu", "cuda"))] = Cluster.device
    memory: _Size | None = None
    host_memory: _Size | None = None
    disk: _Size | None = None
    batch_size: Annotated[int, whole(1, limits.MOST_COUNT)] = Cluster.batch_size
    kernel: Annotated[str, one_of(KERNELS)] = Cluster.kernel
    dense_weights: _Size = 0
    dense_optimizer_state: _Size = 0
    dense_buffers: _Size = 0

    def cluster(self, ranks_used: int) -> Cluster:
        values = dict(self)
        values["world_size"] = self.world_size or ranks_used
        values["ranks_per_host"] = self.ranks_per_host or values["world_size"]
        return Cluster(**values)


class _Traffic(Entry):
    ids: _Count
    bags: _Count
    edges: Annotated[list[_Edge], FailFast()]
    rows: Annotated[list[_Count], FailFast()]
    queries: _Count = 0.0

    def traffic(self, table_rows: int) -> Traffic:
        edges = self.edges
        if len(edges) != len(self.rows) + 1 or edges != sorted(edges) or (edges[0], edges[-1]) != (0, table_rows):
            raise ValueError("It does not match the table's rows. Delete 'traffic'.")
        return Traffic(ids=self.ids, bags=self.bags, edges=tuple(edges), rows=tuple(self.rows), queries=self.queries)
