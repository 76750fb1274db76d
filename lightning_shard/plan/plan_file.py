"""A plan as JSON text: writing it, and parsing it within the limits. `plan_schema.py` checks what was parsed."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np

from lightning_shard.plan import limits
from lightning_shard.plan.estimate import EstimatedPlan
from lightning_shard.plan.messages import shown
from lightning_shard.plan.placement import Shard
from lightning_shard.plan.specs import Traffic
from lightning_shard.plan.typed_values import POINT_OR_THOUSANDS, whole_number

FORMAT = 1
# What a file may hold besides its shards: enough for the settings of as many tables as are allowed.
_SPARE_CONTAINERS = 10 * limits.MOST_TABLES
_SPARE_VALUES = 40 * limits.MOST_TABLES
_PLACEMENT = re.compile(r'"(?:shards|ranks)"\s*:\s*\[')  # Every table has exactly one.
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))


def check_format(data: Mapping[str, object]) -> None:
    version = whole_number("format", data.get("format", FORMAT))
    if version > FORMAT:
        raise ValueError(f"It has format {version}, and this release reads up to {FORMAT}. Upgrade lightning-shard.")


def encode(plan: EstimatedPlan) -> dict[str, Any]:
    tables = {name: _encode_table(plan, name) for name in plan.tables}
    data = {"format": FORMAT, "cluster": asdict(plan.cluster), "tables": tables}
    if plan.unsharded:
        data["unsharded"] = dict(plan.unsharded)
    if plan.traffic:
        data["traffic"] = {name: _encode_traffic(traffic) for name, traffic in plan.traffic.items()}
    return data


def _encode_table(plan: EstimatedPlan, name: str) -> dict[str, object]:
    table, spec = plan.tables[name], plan.specs[name]
    entry = vars(table) | {
        "shards": [_encode_shard(shard) for shard in table.shards],
        "dtype": spec.dtype,
        "poolable": spec.poolable,
        "update": asdict(spec.update),
        "ids_per_sample": plan.ids_per_sample.get(name),
        "queries_per_sample": spec.queries_per_sample or None,
        "bookkeeping": spec.bookkeeping or None,
        "stored_dtype": spec.stored_dtype,
    }
    return {key: value for key, value in entry.items() if value is not None}


def _encode_shard(shard: Shard) -> dict[str, object]:
    rows, cols = shard.rows, shard.cols
    return {"rank": shard.rank, "rows": [rows.start, rows.stop], "cols": [cols.start, cols.stop]}


def _encode_traffic(traffic: Traffic) -> dict[str, object]:
    entry = {"ids": traffic.ids, "bags": traffic.bags, "edges": list(traffic.edges), "rows": list(traffic.rows)}
    if traffic.queries:
        entry["queries"] = traffic.queries
    return entry


def dumps(value: object, indent: str = "") -> str:
    """JSON with one line for each setting and each shard."""
    inner = indent + "  "
    if isinstance(value, dict) and value and len(indent) < 6:
        lines = [f"{inner}{json.dumps(key, ensure_ascii=False)}: {dumps(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False)


def loads(content: bytes) -> object:
    try:
        text = content.decode(json.detect_encoding(content), "surrogatepass")  # as `json.loads` would
        _check_limits(text)
        return json.loads(text, object_pairs_hook=_without_repeats, parse_float=_parse_float)
    except UnicodeDecodeError as error:
        raise ValueError(f"This is not JSON in UTF-8: {error}.") from None
    except json.JSONDecodeError as error:
        message = f"This is not JSON in UTF-8: {error}."
        surroundings = error.doc[max(0, error.pos - 3) : error.pos + 3]
        if re.search(r"\d,\d{3}", surroundings):
            message += " A number may have no comma in it."
        raise ValueError(message) from None


def _check_limits(text: str) -> None:
    """Count in the text, since parsing it takes many times its size in memory."""
    limits.check_table_count(sum(1 for _ in _PLACEMENT.finditer(text)))

    table_starts = [match.start() for match in _PLACEMENT.finditer(text)]
    shard_counts = [text.count('"rank"', start, stop) for start, stop in pairwise([*table_starts, len(text)])]
    # The text up to the next table also holds that table's name, which may be "rank".
    if max(shard_counts, default=0) > limits.MOST_RANKS + 1:
        raise ValueError(f"A table has {max(shard_counts):,} shards, and the limit is {limits.MOST_RANKS:,}.")

    shards = sum(shard_counts)
    number_lists = text.count('"ranks"') + 2 * text.count('"edges"')  # a table's traffic has two
    most_containers = _SPARE_CONTAINERS + 3 * shards  # a shard is an object with two lists
    most_commas = _SPARE_VALUES + 5 * shards + limits.MOST_RANKS * number_lists
    punctuation = _punctuation(text)
    containers = punctuation.count(b"[") + punctuation.count(b"{")
    has_long_list = b"," * max(limits.MOST_TABLES, limits.MOST_RANKS + 1) in punctuation
    if containers > most_containers or punctuation.count(b",") > most_commas or has_long_list:
        raise ValueError(f"It has far more values than a plan of {shards:,} shards. Is it the right file?")

    # An opening bracket becomes 1, and a closing one -1. A valid file has no more of those than of the former.
    steps = punctuation.translate(bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff"), b'",')[: 2 * containers]
    depths = np.frombuffer(steps, dtype=np.int8).cumsum(dtype=np.int32)
    if depths.max(initial=0) > limits.MOST_NESTING:
        raise ValueError(f"It is nested deeper than the limit of {limits.MOST_NESTING} levels.")


def _punctuation(text: str) -> bytes:
    """The brackets, braces and commas that are outside strings."""
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    marks = unescaped.encode("ascii", "ignore").translate(None, _NOT_PUNCTUATION)
    marks = marks.replace(b'""', b"")  # nearly every string, and far faster than the pattern
    return re.sub(rb'"[^"]*"', b"", marks)


def _parse_float(text: str) -> float | str:
    """40.000 stays text, which is refused where a whole number is needed and is a decimal anywhere else."""
    return text if POINT_OR_THOUSANDS.fullmatch(text) else float(text)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    merged: dict[str, object] = {}
    for key, value in pairs:
        if key in merged:
            raise ValueError(f"The key {shown(key)} appears twice in one object.")
        merged[key] = value
    return merged
