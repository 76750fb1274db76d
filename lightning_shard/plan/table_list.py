"""Tables in YAML: a list, for planning a model that has not been written yet, and options for one that has."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

from lightning_shard.plan import limits, schema, typed_yaml
from lightning_shard.plan.demand import ELEMENT_SIZES
from lightning_shard.plan.messages import errors_about, shown
from lightning_shard.plan.options import TableOptions, choice, half_dtype
from lightning_shard.plan.placement import BUCKET
from lightning_shard.plan.schema import Entry, read_by, whole
from lightning_shard.plan.specs import TableSpec, UpdateSpec
from lightning_shard.plan.typed_values import whole_number

_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_EXAMPLE = "- {name: user, rows: 1_000_000, cols: 64}"
# The bookkeeping in a keyed table's slot. These repeat `Policy.layout`, which needs torch.
_KEY_BYTES = 13
_CANDIDATE_BYTES = 9  # only with a `min_count` above 1


def read_tables(path: str | os.PathLike, update: UpdateSpec) -> tuple[list[TableSpec], dict[str, TableOptions]]:
    """The tables that a file lists, all trained by `update`, and their options by name."""
    with errors_about(os.fspath(path)):
        entries = typed_yaml.load(limits.read_limited(path, limits.MOST_YAML_BYTES, "a list of tables"))
        if isinstance(entries, dict) and "tables" in entries:
            entries = _File.parse(entries).tables
        if not isinstance(entries, list) or not entries:
            raise ValueError(f"Expected a list of tables, such as `{_EXAMPLE}`.")
        limits.check_table_count(len(entries))

    specs, options = [], {}
    for number, entry in enumerate(entries, 1):
        with errors_about(f"{os.fspath(path)}, table {number}{_name_in_brackets(entry)}"):
            table = _parse_table(entry)
            if table.name in options:
                raise ValueError("An earlier table has the same name.")
            options[table.name] = TableOptions(**{key: getattr(table, key) for key in _Options.model_fields})
            specs.append(table.spec(update))
    return specs, options


def parse_options(text: str) -> dict[str, TableOptions]:
    """The strategy's `tables`, from YAML."""
    entries = typed_yaml.load(text)
    if typed_yaml.is_empty(entries):
        return {}
    if not isinstance(entries, dict):
        raise ValueError(f"Expected names with options, such as '{{user: {{sharding: row_wise}}}}', not {shown(text)}.")
    options = {}
    for name, entry in entries.items():
        with errors_about(f"Table {shown(name)}"):
            if not isinstance(entry, dict):
                raise ValueError(f"Expected options such as {{sharding: row_wise}}, not {shown(entry)}.")
            options[str(name)] = TableOptions(**dict(_ModelOptions.parse(entry)))
    return options


def _name_in_brackets(entry: object) -> str:
    if isinstance(entry, dict) and entry.get("name") and isinstance(entry["name"], str):
        return f" ({entry['name']:.80})"
    return ""


def _parse_table(entry: object) -> _Table:
    if not isinstance(entry, dict):
        raise ValueError(f"Expected a table such as `{_EXAMPLE}`, not {shown(entry)}.")
    try:
        return _Table.parse(entry)
    except KeyError as missing:
        raise ValueError(f"It has no {' or '.join(missing.args)}. Every table needs name, rows and cols.") from None


def _name(key: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{key} must be text, not {shown(value)}.")
    return value.strip()


def _model_dtype(key: str, value: object) -> str:
    name = str(value).removeprefix("torch.")
    return choice(key, _SHORT_DTYPES.get(name.lower(), name), list(ELEMENT_SIZES))


def _initializer(key: str, value: object) -> object:
    """`TableOptions` checks the rest, with Python's parser, which must not get text of any length."""
    if isinstance(value, str) and len(value) > limits.MOST_CHARACTERS:
        raise ValueError(f"{key} has {len(value):,} characters, and the limit is {limits.MOST_CHARACTERS}.")
    return value


class _YamlEntry(Entry):
    @classmethod
    def given_values(cls, data: Mapping[str, object]) -> dict[str, object]:
        """In YAML, keys may be spelled as loosely as values, and `null` is still text."""
        known = list(cls.model_fields)
        seen, given = set(), {}
        for typed_key, value in data.items():
            if isinstance(typed_key, str) and ":" in typed_key:
                raise ValueError(f"Unknown key {shown(typed_key)}. Put a space after the colon.")
            key = choice("key", typed_key, known)
            if key in seen:
                raise ValueError(f"It has the key {key!r} twice.")
            seen.add(key)
            if not typed_yaml.is_empty(value) or (key == "name" and value):  # a table may be named `null`
                given[key] = str(value) if isinstance(value, str) else value
        return given


class _File(_YamlEntry):
    tables: object = None


class _Options(_YamlEntry):
    """The fields of `TableOptions`, except `dtype`, which means the model's dtype in a table list."""

    sharding: schema.Sharding = "auto"
    ranks: schema.Ranks | None = None
    storage: schema.Storage | None = None
    cache_load_factor: schema.Share | None = None
    max_l1_cache_size: schema.CacheSize | None = None
    ids_per_sample: schema.PerSample | None = None
    sparse_updates: schema.Flag | None = None
    init: Annotated[str, read_by(_initializer)] | None = None
    queries_per_sample: schema.PerSample | None = None


class _ModelOptions(_Options):
    dtype: Annotated[str, read_by(half_dtype)] | None = None


class _Module(_YamlEntry):
    """What a table list says in place of a module. As a class of its own, it comes first in a list of the keys."""

    name: Annotated[str, read_by(_name)]
    rows: schema.Rows
    cols: schema.Cols
    dtype: Annotated[str, read_by(_model_dtype)] = "float32"
    stored_dtype: schema.StoredDtype | None = None
    pooled: schema.Flag = False
    keyed: schema.Flag = False
    min_count: Annotated[int, whole(1, 255)] | None = None


class _Table(_Options, _Module):
    def spec(self, update: UpdateSpec) -> TableSpec:
        is_adam = update.rule == "dense" and update.state_per_element == 2
        if self.sparse_updates and is_adam:
            update = replace(update, rule="adam")
        spec = TableSpec(
            name=self.name,
            rows=self.rows,
            cols=self.cols,
            dtype=self.dtype,
            poolable=self.pooled,
            update=update,
            stored_dtype=self.stored_dtype,
        )
        if self.keyed:
            spec = _as_keyed(spec, self.min_count or 1)
        elif self.min_count is not None:
            raise ValueError("min_count is for a keyed table. Add `keyed: true`, or remove it.")
        limits.check_size(spec.rows, spec.cols)
        return spec


def _as_keyed(spec: TableSpec, min_count: int) -> TableSpec:
    """A keyed module rounds its capacity up to whole buckets, and its owners never pool bags."""
    capacity = whole_number("A keyed table's rows", spec.rows, 1, 1 << 32)
    buckets = -(-capacity // BUCKET)
    bookkeeping = _KEY_BYTES
    if min_count > 1:
        bookkeeping += _CANDIDATE_BYTES
    return replace(spec, rows=buckets * BUCKET, poolable=False, bookkeeping=bookkeeping)
