"""Tables in YAML: a list, for planning a model that has not been written yet, and options for one that has."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from lightning_shard.plan import typed_values, typed_yaml
from lightning_shard.plan.demand import ELEMENT_SIZES
from lightning_shard.plan.options import TableOptions, choice
from lightning_shard.plan.placement import BUCKET
from lightning_shard.plan.plan_file import stored_dtype
from lightning_shard.plan.specs import TableSpec, UpdateSpec
from lightning_shard.plan.typed_values import brief, flag, shown, table_options, whole_number

_REQUIRED = ("name", "rows", "cols")
_OWN = (*_REQUIRED, "dtype", "stored_dtype", "pooled", "keyed", "min_count")
_OPTIONS = tuple(field.name for field in fields(TableOptions))
_KEYS = tuple(dict.fromkeys((*_OWN, *_OPTIONS)))
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_EXAMPLE = "- {name: user, rows: 1_000_000, cols: 64}"
_KEY_BYTES, _CANDIDATE_BYTES = 13, 9  # a slot of a keyed table: `Policy.layout`, which needs torch


def read_tables(path: str | os.PathLike, update: UpdateSpec) -> tuple[list[TableSpec], dict[str, TableOptions]]:
    """The tables that a file lists, all trained by `update`, and their options by name."""
    where = os.fspath(path)
    specs, options = [], {}
    try:
        entries = typed_yaml.load(typed_values.read_limited(path, typed_values.MOST_YAML_BYTES, "a list of tables"))
        if isinstance(entries, dict) and "tables" in entries:
            entries = _known(entries, ["tables"]).get("tables")
        if not isinstance(entries, list) or not entries:
            raise ValueError(f"Expected a list of tables, such as `{_EXAMPLE}`.")
        typed_values.check_table_count(len(entries))
        for number, entry in enumerate(entries, 1):
            name = entry.get("name") if isinstance(entry, dict) else None
            where = f"{os.fspath(path)}, table {number}" + (f" ({name:.80})" if name and isinstance(name, str) else "")
            spec, given = _table(entry, update)
            if spec.name in options:
                raise ValueError("An earlier table has the same name.")
            specs.append(spec)
            options[spec.name] = given
    except ValueError as error:
        raise ValueError(f"{typed_values.printable(where)}: {brief(error)}") from None
    return specs, options


def parse_options(text: str) -> dict[str, TableOptions]:
    """The strategy's `tables`, from YAML."""
    entries, options = typed_yaml.load(text), {}
    if not typed_yaml.is_empty(entries) and not isinstance(entries, dict):
        raise ValueError(f"Expected names with options, such as '{{user: {{sharding: row_wise}}}}', not {shown(text)}.")
    for name, entry in entries.items() if isinstance(entries, dict) else ():
        try:
            if not isinstance(entry, dict):
                raise ValueError(f"Expected options such as {{sharding: row_wise}}, not {shown(entry)}.")
            options[str(name)] = table_options(_known(entry, _OPTIONS))
        except ValueError as error:
            raise ValueError(f"Table {shown(name)}: {error}") from None
    return options


def _known(entry: dict[Any, Any], keys: Sequence[str]) -> dict[str, Any]:
    """The entries that have a value, by their keys' proper spelling. A key must be known even if it has none."""
    spelled = {}
    for key, value in entry.items():
        if isinstance(key, str) and ":" in key:
            raise ValueError(f"Unknown key {shown(key)}. Put a space after the colon.")
        if (name := choice("key", key, keys)) in spelled:
            raise ValueError(f"It has the key {name!r} twice.")
        spelled[name] = value
    present = {key: x for key, x in spelled.items() if not typed_yaml.is_empty(x) or (key == "name" and x)}
    return {key: str(value) if isinstance(value, str) else value for key, value in present.items()}


def _table(entry: Any, update: UpdateSpec) -> tuple[TableSpec, TableOptions]:
    if not isinstance(entry, dict):
        raise ValueError(f"Expected a table such as `{_EXAMPLE}`, not {shown(entry)}.")
    entry = _known(entry, _KEYS)
    if missing := [key for key in _REQUIRED if key not in entry]:
        raise ValueError(f"It has no {' or '.join(missing)}. Every table needs name, rows and cols.")
    if not isinstance(entry["name"], str) or not entry["name"].strip():
        raise ValueError(f"name must be text, not {shown(entry['name'])}.")
    options = table_options({key: value for key, value in entry.items() if key not in _OWN})
    if options.sparse_updates and update.rule == "dense" and update.state_per_element == 2:
        update = replace(update, rule="adam")
    dtype = str(entry.get("dtype", "float32")).removeprefix("torch.")
    spec = TableSpec(
        name=entry["name"].strip(),
        rows=whole_number("rows", entry["rows"], 1, typed_values.MOST_ROWS),
        cols=whole_number("cols", entry["cols"], 1, typed_values.MOST_COLS),
        dtype=choice("dtype", _DTYPES.get(dtype.lower(), dtype), list(ELEMENT_SIZES)),
        poolable=flag("pooled", entry.get("pooled", False)),
        update=update,
        stored_dtype=stored_dtype(entry),
    )
    if flag("keyed", entry.get("keyed", False)):
        spec = _keyed(spec, whole_number("min_count", entry.get("min_count", 1), 1, 255))
    elif "min_count" in entry:
        raise ValueError("min_count is for a keyed table. Add `keyed: true`, or remove it.")
    typed_values.check_size(spec.rows, spec.cols)
    return spec, options


def _keyed(spec: TableSpec, min_count: int) -> TableSpec:
    """As its module would be: whole buckets, and bags that the rank that asks sums, not the owner."""
    rows = -(-whole_number("A keyed table's rows", spec.rows, 1, 1 << 32) // BUCKET) * BUCKET
    return replace(spec, rows=rows, poolable=False, bookkeeping=_KEY_BYTES + _CANDIDATE_BYTES * (min_count > 1))
