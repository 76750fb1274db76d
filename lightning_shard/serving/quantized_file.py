"""The quantized file: a state dict whose tables are packed, and an index of their widths and of all checksums.

A table's rows are stored as `NAME.weight_int8` or `NAME.weight_int4`. Under the weight's own key, `load_state_dict`
would take 4-bit rows of width 8, which have 8 bytes, for values.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from lightning_shard.checkpoint import files
from lightning_shard.checkpoint.files import blocks
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.keyed.resizing import read_rows
from lightning_shard.serving.packed_rows import factors, pack, packed_width

_FORMAT = 1


class Packed(NamedTuple):
    rows: Tensor
    bits: int
    width: int


def pack_table(
    key: str, table: Any, bits: int, allocate: Callable[[torch.Size, torch.dtype], Tensor], bar: files.Bar
) -> Packed:
    packed = allocate(torch.Size((table.shape[0], packed_width(table.shape[1], bits))), torch.uint8)
    for span in blocks(table, bar):
        rows = read_rows(table, span)
        packed[span.start : span.stop] = block = pack(rows, bits)
        # The operator passes over a NaN, and lets a scale overflow.
        is_finite = torch.cat([rows.amax(1, keepdim=True).float(), factors(block, bits)], dim=1).isfinite().all(1)
        if not is_finite.all():
            raise ValueError(
                f"Row {span.start + int((~is_finite).nonzero()[0])} of '{key}' cannot be quantized to int{bits}: it "
                f"has a value that is NaN, infinite or too large{' for a float16 scale' if bits == 4 else ''}."
            )
    return Packed(packed, bits, table.shape[1])


def file_contents(state: Mapping[str, Any]) -> dict[str, Any]:
    """What to write for a state dict in which the tables are `Packed`."""
    tables = {key: {"bits": x.bits, "width": x.width} for key, x in state.items() if isinstance(x, Packed)}
    stored = dict((f"{key}_int{x.bits}", x.rows) if key in tables else (key, x) for key, x in state.items())
    index = {"format": _FORMAT, "tables": tables, "checksum": _checksum(stored, tables)}
    return {"state_dict": stored, files.QUANTIZED: json.dumps(index)}


def read_file(file: files.Location, weights_only: bool, storage_options: files.StorageOptions) -> dict[str, Any]:
    """The state dict that `file_contents` was given, checked against its checksum."""
    loaded = {} if files.is_directory(file, storage_options) else files.load_file(file, weights_only, storage_options)
    if files.QUANTIZED not in loaded:
        raise ValueError(f'{file} is not quantized. Make a file that is with `consolidate(..., quantize="int8")`.')
    with files.naming_errors(f"read the index of {file}"):
        index, state = json.loads(loaded[files.QUANTIZED]), dict(loaded["state_dict"])
        if index["format"] > _FORMAT:
            raise CheckpointError(
                f"{file} has format version {index['format']}, and this lightning-shard reads up to {_FORMAT}. "
                "Upgrade it."
            )
        if _checksum(state, index["tables"]) != index["checksum"]:
            raise CheckpointError(f"{file} is damaged: its checksum is wrong.")
    for key, table in index["tables"].items():
        state[key] = Packed(state.pop(f"{key}_int{table['bits']}"), table["bits"], table["width"])
    return state


def _checksum(state: Mapping[str, Any], tables: Mapping[str, Any]) -> str:
    digest = xxhash.xxh3_64(json.dumps(tables).encode())
    for key in sorted(state):
        if isinstance(value := state[key], Tensor) and value.layout == torch.strided and not value.is_quantized:
            digest.update(f"{key} {value.dtype} {tuple(value.shape)}".encode())
            if value.numel():
                digest.update(value.detach().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
