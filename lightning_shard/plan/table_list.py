"""A YAML list of tables, for planning a model that has not been written yet."""

from __future__ import annotations

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import yaml

from lightning_shard.plan.demand import ELEMENT_SIZES
from lightning_shard.plan.options import TableOptions, choice
from lightning_shard.plan.plan_file import flag, whole_number
from lightning_shard.plan.specs import TableSpec, UpdateSpec

_REQUIRED = ("name", "rows", "cols")
_OPTIONS = tuple(field.name for field in fields(TableOptions))
_KEYS = (*_REQUIRED, "dtype", "pooled", *_OPTIONS)
_EXAMPLE = "- {name: user, rows: 1_000_000, cols: 64}"


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML keeps the last: a forgotten dash would otherwise drop a table."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise ValueError(f"Line {key.start_mark.line + 1} repeats the key {key.value!r}.")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# Numbers stay text until their use is known, because YAML reads 010 as eight and 1e6 as a string.
_Loader.add_constructor("tag:yaml.org,2002:int", lambda loader, node: node.value)


def read_tables(path: str | os.PathLike, update: UpdateSpec) -> tuple[list[TableSpec], dict[str, TableOptions]]:
    """The tables that a file lists, all trained by `update`, and their options by name."""
    where = os.fspath(path)
    specs, options = [], {}
    try:
        entries = yaml.load(Path(path).read_bytes(), _Loader)
        if isinstance(entries, dict) and list(entries) == ["tables"]:
            entries = entries["tables"]
        if not isinstance(entries, list) or not entries:
            raise ValueError(f"Expected a list of tables, such as `{_EXAMPLE}`.")
        for number, entry in enumerate(entries, 1):
            name = entry.get("name") if isinstance(entry, dict) else None
            where = f"{os.fspath(path)}, table {number}" + (f" ({name})" if name else "")
            spec, given = _table(entry, update)
            if spec.name in options:
                raise ValueError("An earlier table has the same name.")
            specs.append(spec)
            options[spec.name] = given
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{where}{line}: This is not valid YAML: {error.problem}.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{where}: {error}") from None
    return specs, options


def _table(entry: Any, update: UpdateSpec) -> tuple[TableSpec, TableOptions]:
    if not isinstance(entry, dict):
        raise ValueError(f"Expected a table such as `{_EXAMPLE}`, not {entry!r}.")
    entry = {choice("key", key, _KEYS): value for key, value in entry.items() if value is not None}
    if missing := [key for key in _REQUIRED if key not in entry]:
        raise ValueError(f"It has no {' or '.join(missing)}. Every table needs name, rows and cols.")
    if isinstance(entry.get("ranks"), list):
        entry["ranks"] = [whole_number("A rank", rank, 0) for rank in entry["ranks"]]
    options = TableOptions(**{key: entry[key] for key in _OPTIONS if key in entry})
    if options.sparse_updates and update.rule == "dense" and update.state_per_element == 2:
        update = replace(update, rule="adam")
    spec = TableSpec(
        name=str(entry["name"]).strip(),
        rows=whole_number("rows", entry["rows"]),
        cols=whole_number("cols", entry["cols"]),
        dtype=choice("dtype", str(entry.get("dtype", "float32")).removeprefix("torch."), list(ELEMENT_SIZES)),
        poolable=flag("pooled", entry.get("pooled", False)),
        update=update,
    )
    return spec, options
