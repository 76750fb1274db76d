"""fbgemm's fused row-wise layout: a row's codes, then its scale, then its offset. A value is `code * scale + offset`.

With 8 bits, the scale and the offset are float32. With 4 they are float16, and a byte's low half is the earlier column.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.tensors.devices import takes_cpu_path

BITS = {"int8": 8, "int4": 4}
_OPERATORS = {8: "embedding_bag_byte", 4: "embedding_bag_4bit"}  # torch's own, which need no fbgemm package
_FACTORS = {8: torch.float32, 4: torch.float16}


def packed_width(width: int, bits: int) -> int:
    """The bytes of a row."""
    return math.ceil(width * bits / 8) + 2 * _FACTORS[bits].itemsize


def pack(rows: Tensor, bits: int) -> Tensor:
    """[count, width] on CPU -> [count, packed_width] bytes."""
    rows = rows.float()
    if bits == 4 and rows.shape[1] % 2:  # a repeated column fills the last byte, and leaves the row's range as it is
        rows = torch.cat([rows, rows[:, -1:]], dim=1)
    return getattr(torch.ops.quantized, f"{_OPERATORS[bits]}_prepack")(rows.contiguous())


def factors(packed: Tensor, bits: int) -> Tensor:
    """[count, 2]: each row's scale and offset."""
    tail = packed[:, -2 * _FACTORS[bits].itemsize :].clone(memory_format=torch.contiguous_format)
    return tail.view(_FACTORS[bits]).float()


def unpack(packed: Tensor, bits: int, width: int) -> Tensor:
    """[count, packed_width] bytes -> [count, width] in float32."""
    # Torch's operators exist only for CPU, and cannot be exported with dynamic sizes.
    if takes_cpu_path(packed) and not compat.is_exporting():
        rows = getattr(torch.ops.quantized, f"{_OPERATORS[bits]}_unpack")(packed.contiguous())
        return rows[:, :width].contiguous()
    codes = packed[:, : -2 * _FACTORS[bits].itemsize]
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    scale, offset = factors(packed, bits).split(1, dim=1)
    return torch.addcmul(offset, codes[:, :width].float(), scale)


def sum_bags(packed: Tensor, bits: int, width: int, ids: Tensor, edges: Tensor, weights: Tensor | None) -> Tensor:
    """On CPU, without unpacking the rows. `edges` has each bag's start, and the last one's end."""
    operator = getattr(torch.ops.quantized, f"{_OPERATORS[bits]}_rowwise_offsets")
    if weights is not None:
        weights = weights.float().contiguous()
    sums = operator(packed, ids.contiguous(), edges.contiguous(), per_sample_weights=weights, include_last_offset=True)
    return sums[:, :width].contiguous()
