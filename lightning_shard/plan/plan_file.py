"""A plan as JSON. People edit these files, so reading trusts nothing and fills in what can be inferred."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, fields
from typing import Any

from lightning_shard.plan import typed_values
from lightning_shard.plan.demand import ELEMENT_SIZES
from lightning_shard.plan.estimate import EstimatedPlan
from lightning_shard.plan.layout import check_table, even_shards, sharding_of
from lightning_shard.plan.options import KERNELS, choice, half_dtype
from lightning_shard.plan.placement import Shard, TablePlan
from lightning_shard.plan.sizes import parse_size
from lightning_shard.plan.specs import Cluster, TableSpec, Traffic, UpdateSpec
from lightning_shard.plan.typed_values import brief, flag, rank_number, shown, table_options, whole_number

FORMAT = 1
_RULES = ("none", "dense", "sgd", "adagrad", "row_wise_adagrad", "adam", "rows")
_OPTIONS = (
    "sharding",
    "ranks",
    "storage",
    "cache_load_factor",
    "max_l1_cache_size",
    "ids_per_sample",
    "queries_per_sample",
)
_SPEC_KEYS = ("dtype", "stored_dtype", "poolable", "update", "bookkeeping")
_TABLE_KEYS = ("rows", "cols", "shards", *_OPTIONS, "kernel", *_SPEC_KEYS)
_MOST = {"rows": typed_values.MOST_ROWS, "cols": typed_values.MOST_COLS, "batch_size": typed_values.MOST_COUNT}
_MOST |= dict.fromkeys(("world_size", "ranks_per_host"), typed_values.MOST_RANKS)
_MOST_A_ROW = 1024  # optimizer arrays, or bytes of bookkeeping
# What a file may hold besides its shards: enough for the settings of as many tables as are allowed.
_SPARE_CONTAINERS = 10 * typed_values.MOST_TABLES
_SPARE_VALUES = 40 * typed_values.MOST_TABLES


def encode(plan: EstimatedPlan) -> dict[str, Any]:
    tables = {}
    for name, table in plan.tables.items():
        spec = plan.specs[name]
        entry = {field.name: getattr(table, field.name) for field in fields(table)}
        entry["shards"] = [
            {"rank": s.rank, "rows": [s.rows.start, s.rows.stop], "cols": [s.cols.start, s.cols.stop]}
            for s in table.shards
        ]
        entry |= {"dtype": spec.dtype, "poolable": spec.poolable, "update": asdict(spec.update)}
        entry["ids_per_sample"] = plan.ids_per_sample.get(name)
        entry["queries_per_sample"] = spec.queries_per_sample or None
        entry["bookkeeping"] = spec.bookkeeping or None
        entry["stored_dtype"] = spec.stored_dtype
        tables[name] = {key: value for key, value in entry.items() if value is not None}
    traffic = {
        name: {"ids": seen.ids, "bags": seen.bags, "edges": list(seen.edges), "rows": list(seen.rows)}
        | ({"queries": seen.queries} if seen.queries else {})
        for name, seen in plan.traffic.items()
    }
    data = {"format": FORMAT, "cluster": asdict(plan.cluster), "tables": tables}
    return data | {key: value for key, value in (("unsharded", dict(plan.unsharded)), ("traffic", traffic)) if value}


def decode(data: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `ShardingPlan`."""
    with _reading("The plan"):
        version = whole_number("format", _mapping(data).get("format", FORMAT))
        if version > FORMAT:
            raise ValueError(
                f"It has format {version}, and this release reads up to {FORMAT}. Upgrade lightning-shard."
            )
        entries = _mapping(_mapping(data, ("format", "cluster", "tables", "unsharded", "traffic"))["tables"])
        typed_values.check_table_count(len(entries))
        unsharded = dict(_mapping(data.get("unsharded") or {}))
        if not all(isinstance(reason, str) for reason in unsharded.values()):
            raise ValueError("'unsharded' must give each table's reason as text.")
    tables, specs, hints = {}, {}, {}
    for name, entry in entries.items():
        with _reading(f"The plan for table {name!r:.200}"):
            tables[name], specs[name], hints[name] = _table(name, _mapping(entry, _TABLE_KEYS))
    with _reading("The plan's cluster"):
        highest = max((shard.rank for table in tables.values() for shard in table.shards), default=0)
        cluster = _cluster(data.get("cluster") or {}, max(highest, 0) + 1)
    for name, table in tables.items():
        check_table(name, table, cluster.world_size)
    with _reading("The plan's traffic"):
        measured = _mapping(data.get("traffic") or {})
        traffic = {name: _traffic(measured[name], tables[name].rows) for name in measured if name in tables}
    given = {name: hint for name, hint in hints.items() if hint is not None}
    return dict(tables=tables, specs=specs, cluster=cluster, unsharded=unsharded, ids_per_sample=given, traffic=traffic)


def dumps(value: Any, indent: str = "") -> str:
    """JSON with one line for each setting and each shard."""
    inner = indent + "  "
    if isinstance(value, dict) and value and len(indent) < 6:
        lines = [f"{inner}{json.dumps(key, ensure_ascii=False)}: {dumps(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False)


def loads(content: bytes) -> Any:
    too_deep = f"It is nested deeper than the limit of {typed_values.MOST_NESTING} levels."
    try:
        text = content.decode(json.detect_encoding(content), "surrogatepass")  # UTF-8, -16 or a byte-order mark
        _check_counts(text)
        data = json.loads(text, object_pairs_hook=_without_repeats, parse_float=_real)
    except RecursionError:
        raise ValueError(too_deep) from None
    except UnicodeDecodeError as error:
        raise ValueError(f"This is not JSON in UTF-8: {error}.") from None
    except json.JSONDecodeError as error:
        is_split = re.search(r"\d,\d{3}", error.doc[max(0, error.pos - 3) : error.pos + 3])
        advice = " A number may have no comma in it." if is_split else ""
        raise ValueError(f"This is not JSON in UTF-8: {error}.{advice}") from None
    level = [data]
    for _ in range(typed_values.MOST_NESTING + 1):
        containers = [x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)]
        level = [item for container in containers for item in container]
    if containers:
        raise ValueError(too_deep)
    return data


def _check_counts(text: str) -> None:
    """Refuse more values than the file's shards and lists of numbers account for, before parsing builds them all."""
    shards = text.count('"rank"')
    number_lists = text.count('"ranks"') + 2 * text.count('"edges"')  # a table's traffic has two
    containers = text.count("[") + text.count("{")
    most_containers = _SPARE_CONTAINERS + 3 * shards  # a shard is an object with two lists
    most_commas = _SPARE_VALUES + 5 * shards + typed_values.MOST_RANKS * number_lists
    if containers > most_containers or text.count(",") > most_commas:
        raise ValueError(f"It has far more values than a plan of {shards:,} shards. Is it the right file?")


def _real(text: str) -> float | str:
    """40.000 stays text, which is refused where a whole number is needed and is a decimal anywhere else."""
    return text if typed_values.POINT_OR_THOUSANDS.fullmatch(text) else float(text)


def _table(name: str, entry: Mapping[str, Any]) -> tuple[TablePlan, TableSpec, float | None]:
    entry = {key: value for key, value in entry.items() if value is not None}
    options = table_options({key: entry[key] for key in _OPTIONS if key in entry})
    size: dict[str, int] = {
        axis: whole_number(axis, entry[axis], 1, _MOST[axis]) for axis in ("rows", "cols") if axis in entry
    }
    if ("shards" in entry) == bool(options.ranks):
        raise ValueError("Give either 'shards', or 'ranks' for an even split.")
    if options.ranks:
        shards = even_shards(size["rows"], size["cols"], options.sharding, options.ranks)
    elif isinstance(entry["shards"], list) and entry["shards"]:
        listed = [_shard(_mapping(shard, ("rank", "rows", "cols")), size) for shard in entry["shards"]]
        shards = tuple(sorted(listed, key=lambda shard: (shard.rows.start, shard.cols.start, shard.rank)))
    else:
        raise ValueError("'shards' must be a list of at least one shard.")
    rows = size.get("rows") or max(shard.rows.stop for shard in shards)
    cols = size.get("cols") or max(shard.cols.stop for shard in shards)
    typed_values.check_size(rows, cols)

    # The shards are the truth. The name stays if it can describe them: a small table may fill only part of its layout.
    shape = sharding_of(shards)
    named = options.sharding.replace("table_row", "row")
    describes = named in ("grid", "data_parallel", shape) or (shape == "table_wise" and named != "auto")
    table = TablePlan(
        rows=rows,
        cols=cols,
        sharding=options.sharding if describes else shape,
        shards=shards,
        storage=options.storage or "device",
        kernel=choice("kernel", entry.get("kernel", "torch"), KERNELS[1:]),
        cache_load_factor=options.cache_load_factor or TablePlan.cache_load_factor,
        max_l1_cache_size=options.max_l1_cache_size,
    )
    update = dict(_mapping(entry.get("update", {}), [field.name for field in fields(UpdateSpec)]))
    rule = choice("rule", update.pop("rule", "none"), _RULES)
    spec = TableSpec(
        name=name,
        rows=rows,
        cols=cols,
        dtype=choice("dtype", entry.get("dtype", "float32"), list(ELEMENT_SIZES)),
        poolable=flag("poolable", entry.get("poolable", False)),
        update=UpdateSpec(
            rule=rule, **{key: whole_number(key, count, 0, _MOST_A_ROW) for key, count in update.items()}
        ),
        queries_per_sample=options.queries_per_sample or 0.0,
        bookkeeping=whole_number("bookkeeping", entry.get("bookkeeping", 0), 0, _MOST_A_ROW),
        stored_dtype=stored_dtype(entry),
    )
    return table, spec, options.ids_per_sample


def stored_dtype(entry: Mapping[str, Any]) -> str | None:
    """Of a table in a file, where `dtype` is the model's."""
    if "stored_dtype" not in entry:
        return None
    half_dtype("stored_dtype", entry["stored_dtype"])
    return "bfloat16"


def _shard(entry: Mapping[str, Any], size: Mapping[str, int]) -> Shard:
    spans = []
    for axis in ("rows", "cols"):
        span = entry[axis] if axis in entry else [0, size[axis]]
        if not isinstance(span, list | tuple) or len(span) != 2:
            raise ValueError(
                f"A shard's {axis} are [start, stop], with stop excluded and no comma in a number; got {shown(span)}."
            )
        spans.append(range(*(whole_number(f"A boundary of {axis}", edge, None, _MOST[axis]) for edge in span)))
    return Shard(rank_number(entry["rank"], None), *spans)


def _cluster(entry: Mapping[str, Any], ranks_used: int) -> Cluster:
    values: dict[str, Any] = {"world_size": ranks_used}
    for key, value in _mapping(entry, [field.name for field in fields(Cluster)]).items():
        if value is None:
            continue
        if key in ("device", "kernel"):
            values[key] = choice(key, value, KERNELS if key == "kernel" else ("cpu", "cuda"))
        elif key in ("world_size", "ranks_per_host", "batch_size"):
            values[key] = whole_number(key, value, 1, _MOST[key])
        else:
            values[key] = 0 if value in (0, "0") else parse_size(value)
    return Cluster(**{"ranks_per_host": values["world_size"]} | values)


def _traffic(entry: Any, rows: int) -> Traffic:
    entry = _mapping(entry, [field.name for field in fields(Traffic)])
    edges = tuple(whole_number("An edge", edge, 0) for edge in entry["edges"])
    counts = tuple(map(_amount, entry["rows"]))
    if edges[:1] + edges[-1:] != (0, rows) or len(edges) != len(counts) + 1 or list(edges) != sorted(edges):
        raise ValueError("It does not match the table's rows. Delete 'traffic'.")
    ids, bags, queries = map(_amount, (entry["ids"], entry["bags"], entry.get("queries", 0)))
    return Traffic(ids=ids, bags=bags, edges=edges, rows=counts, queries=queries)


def _amount(value: Any) -> float:
    most = typed_values.MOST_COUNT**2
    if not 0 <= (number := math.nan if isinstance(value, bool) else float(value)) <= most:
        raise ValueError(f"A count must be from 0 to {most:.0e}, not {shown(value)}. Delete 'traffic'.")
    return number


def _mapping(value: Any, keys: Collection[str] | None = None) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"Expected an object in braces, not {shown(value)}.")
    if keys is not None and (unknown := [key for key in value if key not in keys]):
        raise ValueError(f"Unknown key {shown(unknown[0])}. Choose from: {', '.join(keys)}.")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if key in merged:
            raise ValueError(f"The key {shown(key)} appears twice in one object.")
        merged[key] = value
    return merged


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{what} lacks the key {error}.") from None
    except (OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{what}: {brief(error)}") from None
