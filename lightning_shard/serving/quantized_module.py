"""Putting the weights of a quantized file into a plain module."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard import deferred
from lightning_shard.checkpoint.files import Location
from lightning_shard.kinds import table_modules
from lightning_shard.nn.kind import TableKind
from lightning_shard.serving.quantized_file import Packed
from lightning_shard.serving.quantized_weight import QuantizedWeight

_MOST_PROBLEMS = 5  # that an error lists


def load_packed(module: nn.Module, saved: Mapping[str, object], file: Location) -> None:
    """`saved` is the state dict from `file`, in which the tables are `Packed`."""
    state: OrderedDict[str, Any] = OrderedDict(saved)
    module_state = module.state_dict(keep_vars=True)

    # All is checked before the module changes, so that a server keeps its model if the new file is wrong.
    tables = list(table_modules(module))
    for name, table, kind in tables:
        _fit_to_capacity(kind, table, name, state)
    _check_fit(module, module_state, state, file)
    for name, table, kind in tables:
        kind.check_saved_entries(table, name, state)

    _replace_tensors(module, module_state, state)
    state._metadata = getattr(module_state, "_metadata", None)  # type: ignore[attr-defined]
    module.load_state_dict(state)


def _fit_to_capacity(kind: TableKind, table: nn.Module, name: str, state: dict[str, Any]) -> None:
    """Let a table that can change its size rearrange its entries in `state`, while the rows are still packed."""
    key = f"{name}.weight"
    weight = state.get(key)
    if isinstance(weight, Packed):
        state[key] = weight.rows
    kind.fit_saved_entries(table, name, state)
    if isinstance(weight, Packed):
        state[key] = weight._replace(rows=state[key])


def _check_fit(
    module: nn.Module, module_state: Mapping[str, object], state: Mapping[str, object], file: Location
) -> None:
    problems = [f"'{key}' is only in the module" for key in module_state if key not in state]
    problems += [f"'{key}' is only in the file" for key in state if key not in module_state]
    for key, saved in state.items():
        present = module_state.get(key)
        if key.endswith("bucket_counts"):  # whose length grows with a keyed table
            continue
        if isinstance(present, Tensor) and isinstance(saved, Packed | Tensor) and saved.shape != present.shape:
            shapes = f"{tuple(present.shape)} in the module and {tuple(saved.shape)} in the file"
            problems.append(f"'{key}' has shape {shapes}")
    for key, buffer in module.named_buffers():
        if buffer.is_meta and key not in module_state:
            problems.append(f"'{key}' is on the meta device and is never saved")
    if len(problems) > _MOST_PROBLEMS:
        problems[_MOST_PROBLEMS:] = [f"and {len(problems) - _MOST_PROBLEMS} more"]
    if problems:
        raise ValueError(f"{file} does not fit this {type(module).__name__}: {'; '.join(problems)}.")


def _replace_tensors(module: nn.Module, module_state: Mapping[str, object], state: dict[str, object]) -> None:
    """Give the module its quantized weights, and memory for its other tensors that have none.

    The quantized weights also take the places of the packed rows in `state`, which can then be loaded as usual.
    """
    replacements: dict[int, Tensor] = {}  # by the id of the module's present tensor, so that ties are kept
    for key, present in module_state.items():
        if not isinstance(present, Tensor):
            continue
        saved = state[key]
        if isinstance(saved, Packed):
            if id(present) not in replacements:
                replacements[id(present)] = _quantized_like(present, saved, key.removesuffix(".weight"))
            state[key] = replacements[id(present)]
        elif _has_no_floats(present) and id(present) not in replacements:
            replacements[id(present)] = _empty_like(present)
    for owner in module.modules():
        parameters = owner.named_parameters(recurse=False, remove_duplicate=False)
        buffers = owner.named_buffers(recurse=False, remove_duplicate=False)
        for name, tensor in [*parameters, *buffers]:
            if id(tensor) in replacements:
                setattr(owner, name, replacements[id(tensor)])


def _quantized_like(present: Tensor, packed: Packed, name: str) -> nn.Parameter:
    # A copy, since a server must not depend on a mapped file that the next export may overwrite.
    rows = packed.rows.to(_device_for(present), copy=True)
    return nn.Parameter(QuantizedWeight.of(rows, packed.bits, packed.width, present.dtype, name), requires_grad=False)


def _empty_like(present: Tensor) -> Tensor:
    empty = torch.empty(present.shape, dtype=present.dtype, device=_device_for(present))
    return nn.Parameter(empty, present.requires_grad) if isinstance(present, nn.Parameter) else empty


def _device_for(present: Tensor) -> torch.device:
    return torch.device("cpu") if present.is_meta else present.device


def _has_no_floats(tensor: Tensor) -> bool:
    return isinstance(tensor, deferred.Deferred | QuantizedWeight) or tensor.is_meta
