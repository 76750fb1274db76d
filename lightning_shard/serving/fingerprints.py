"""Hashes that show which state a serving module is in.

Hashing a table reads all of it. So a large tensor's hash is remembered for as long as torch counts no write to it,
and no optimizer steps it.
"""

from __future__ import annotations

from functools import cache

import torch
import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from lightning_shard import compat
from lightning_shard.checkpoint import files
from lightning_shard.serving.quantized_weight import QuantizedWeight
from lightning_shard.serving.safetensors_writer import BLOCK_BYTES, bytes_of, read_block

STORED = "stored"  # the form of all values that are not floats, packed rows included
# A module may hold floats in another dtype than its checkpoint, so a checkpoint's are hashed in each of these.
_FLOAT_FORMS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_FEWEST_REMEMBERED = 1 << 20  # bytes

_remembered = WeakIdKeyDictionary()  # for a tensor: its `_identity` when it was hashed, and that hash


class Fingerprints:
    """Of one tensor in every form, from its blocks in order."""

    def __init__(self, dtype: torch.dtype) -> None:
        forms = list(_FLOAT_FORMS) if dtype.is_floating_point else [STORED]
        self._digests = {form: xxhash.xxh3_64() for form in forms}

    def update(self, block: Tensor) -> None:
        for form, digest in self._digests.items():
            digest.update(_in_form(block, form))

    def by_form(self) -> dict[str, str]:
        return {form: digest.hexdigest() for form, digest in self._digests.items()}


def values_of(tensor: Tensor) -> Tensor:
    """The tensor that has its memory."""
    return tensor.packed if isinstance(tensor, QuantizedWeight) else tensor


def form_of(values: Tensor) -> str:
    if not values.is_floating_point():
        return STORED
    name = str(values.dtype).removeprefix("torch.")
    return name if name in _FLOAT_FORMS else "float32"


def fingerprint(values: Tensor) -> str:
    """In its own form."""
    identity, known = _remembered.get(values, (None, None))
    if known is not None and identity == _identity(values):
        return known
    digest = xxhash.xxh3_64()
    matrix = torch.atleast_1d(values.detach())
    for rows in files.blocks(matrix, size=BLOCK_BYTES):
        digest.update(_in_form(read_block(matrix, rows), form_of(values)))
    remember(values, digest.hexdigest())
    return digest.hexdigest()


def remember(values: Tensor, known: str) -> None:
    if _is_worth_remembering(values):
        _watch_optimizers()
        _remembered[values] = _identity(values), known


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_forget_stepped)


@torch.compiler.disable
def _forget_stepped(optimizer: Optimizer, *_: object) -> None:
    """Torch does not count the writes of a fused optimizer."""
    if not _remembered:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            _remembered.pop(parameter, None)


def remember_all(module: nn.Module) -> None:
    """After a full load, so that the first file of changes is applied as quickly as the later ones."""
    for tensor in (*module.parameters(), *module.buffers()):
        values = values_of(tensor)
        if type(values) in (Tensor, nn.Parameter) and _is_worth_remembering(values):
            fingerprint(values)


def _is_worth_remembering(values: Tensor) -> bool:
    """An inference tensor counts no writes."""
    if values.layout != torch.strided or values.is_meta or values.is_quantized or values.is_inference():
        return False
    return values.nbytes >= _FEWEST_REMEMBERED


def _identity(values: Tensor) -> tuple[object, ...]:
    return values.data_ptr(), values.dtype, values.shape, compat.version(values)


def _in_form(block: Tensor, form: str) -> memoryview:
    return bytes_of(block.to(_FLOAT_FORMS.get(form, block.dtype)))
