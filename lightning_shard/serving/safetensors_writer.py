"""Writing a safetensors file a block at a time. The library's own writer needs all the tensors in memory."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from lightning_shard.checkpoint import files
from lightning_shard.checkpoint.reader import StoredTensor
from lightning_shard.checkpoint.safetensors_reader import DTYPES

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
BLOCK_BYTES = 32 << 20

Tensors = Mapping[str, Tensor | StoredTensor]


def check_storable(state: Mapping[str, object]) -> None:
    for key, value in state.items():
        if not isinstance(value, Tensor | StoredTensor):
            raise ValueError(f"Safetensors holds only tensors, and {key} is none. Write a .ckpt instead.")
        if value.dtype not in _DTYPE_NAMES or (isinstance(value, Tensor) and value.layout != torch.strided):
            raise ValueError(f"Safetensors cannot hold {key}, for its dtype or its layout. Write a .ckpt instead.")


def write_safetensors(tensors: Tensors, metadata: Mapping[str, str], file: Path, bar: files.Bar | None = None) -> None:
    """The format has no ties, so each name gets a copy."""
    keys = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)  # which aligns every tensor
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    start = 0
    for key in keys:
        tensor = tensors[key]
        offsets = [start, start + tensor.nbytes]
        header[key] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        start += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            _write_values(tensors[key], stream, bar)


def _write_values(tensor: Tensor | StoredTensor, stream: BinaryIO, bar: files.Bar | None) -> None:
    if not tensor.nbytes:
        return
    if not tensor.shape:
        tensor = (tensor.load() if isinstance(tensor, StoredTensor) else tensor).reshape(1)
    for rows in files.blocks(tensor, bar, BLOCK_BYTES):
        stream.write(bytes_of(read_block(tensor, rows)))


def read_block(tensor: Tensor | StoredTensor, rows: range) -> Tensor:
    """Some of a tensor's first dimension, on CPU. It may share the tensor's memory."""
    if isinstance(tensor, Tensor):
        return tensor.detach()[rows.start : rows.stop].cpu().contiguous()
    width = tensor.shape[1:].numel()
    return tensor.load_flat(range(rows.start * width, rows.stop * width)).view(len(rows), *tensor.shape[1:])


def flat_bytes(block: Tensor) -> Tensor:
    """A contiguous tensor may have any stride in a dimension of size 1, which `view` would refuse."""
    flat = block.resolve_conj().contiguous().as_strided((block.numel(),), (1,))
    return flat.view(torch.uint8)


def bytes_of(block: Tensor) -> memoryview:
    return flat_bytes(block).numpy().data
