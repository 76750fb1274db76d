"""The quantized file: a state dict whose tables are packed, and an index of their widths and of all checksums.

A table's rows are stored as `NAME.weight_int8` or `NAME.weight_int4`. Under the weight's own key, `load_state_dict`
would take 4-bit rows of width 8, which have 8 bytes, for values.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from lightning_shard.checkpoint import files
from lightning_shard.checkpoint.files import blocks
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.reader import StoredTensor
from lightning_shard.serving.packed_rows import factors, pack, packed_width
from lightning_shard.store.source import read_rows

_FORMAT = 1


class Packed(NamedTuple):
    rows: Tensor  # [rows, bytes a row]
    bits: int
    width: int

    @property
    def shape(self) -> torch.Size:
        """The float table's."""
        return torch.Size((len(self.rows), self.width))


def pack_table(
    key: str,
    table: Tensor | StoredTensor,
    bits: int,
    allocate: Callable[[torch.Size, torch.dtype], Tensor],
    bar: files.Bar,
) -> Packed:
    row_count, width = table.shape
    packed = allocate(torch.Size((row_count, packed_width(width, bits))), torch.uint8)
    for span in blocks(table, bar):
        packed[span.start : span.stop] = pack_rows(key, read_rows(table, span), bits, span.start)
    return Packed(packed, bits, width)


def pack_rows(key: str, rows: Tensor, bits: int, first_row: int) -> Tensor:
    """A block of the table `key`."""
    block = pack(rows, bits)
    # The operator passes over a NaN, and lets a scale overflow.
    is_finite = rows.amax(1).float().isfinite() & factors(block, bits).isfinite().all(1)
    if not is_finite.all():
        row = first_row + int((~is_finite).nonzero()[0])
        limit = " for a float16 scale" if bits == 4 else ""
        raise ValueError(
            f"Row {row} of '{key}' cannot be quantized to int{bits}: it has a value that is NaN, infinite or too "
            f"large{limit}."
        )
    return block


def file_contents(state: Mapping[str, object]) -> dict[str, object]:
    """What to write for a state dict in which the tables are `Packed`."""
    tables = {}
    stored: dict[str, object] = {}
    for key, value in state.items():
        if isinstance(value, Packed):
            tables[key] = {"bits": value.bits, "width": value.width}
            stored[f"{key}_int{value.bits}"] = value.rows
        else:
            stored[key] = value
    index = {"format": _FORMAT, "tables": tables, "checksum": checksum(stored, tables)}
    return {"state_dict": stored, files.QUANTIZED: json.dumps(index)}


def read_file(file: files.Location, weights_only: bool, storage_options: files.StorageOptions) -> dict[str, object]:
    """The state dict that `file_contents` was given, checked against its checksum."""
    loaded = {} if files.is_directory(file, storage_options) else files.load_file(file, weights_only, storage_options)
    if files.QUANTIZED not in loaded:
        raise ValueError(f'{file} is not quantized. Make a file that is with `consolidate(..., quantize="int8")`.')
    with files.naming_errors(f"read the index of {file}"):
        index = json.loads(loaded[files.QUANTIZED])
        state = dict(loaded["state_dict"])
        if index["format"] > _FORMAT:
            raise CheckpointError(
                f"{file} has format version {index['format']}, and this lightning-shard reads up to {_FORMAT}. "
                "Upgrade it."
            )
        if checksum(state, index["tables"]) != index["checksum"]:
            raise CheckpointError(f"{file} is damaged: its checksum is wrong.")
    for key, table in index["tables"].items():
        state[key] = Packed(state.pop(f"{key}_int{table['bits']}"), table["bits"], table["width"])
    return state


def checksum(state: Mapping[str, object], index: Mapping[str, object]) -> str:
    digest = xxhash.xxh3_64(json.dumps(index).encode())
    for key in sorted(state):
        value = state[key]
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized:
            continue
        digest.update(f"{key} {value.dtype} {tuple(value.shape)}".encode())
        if value.numel():
            flat = value.detach().resolve_conj().contiguous().view(-1)
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()
