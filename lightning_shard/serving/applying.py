"""Applying a file of changes to a serving module, in place."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard.checkpoint import files
from lightning_shard.checkpoint.files import Location, StorageOptions
from lightning_shard.checkpoint.mismatches import listed
from lightning_shard.keyed.base import KeyedModule
from lightning_shard.keyed.entries import SETTINGS
from lightning_shard.keyed.settings import Settings
from lightning_shard.nn.model import ShardedModel
from lightning_shard.serving.changes_file import IDS, ROWS, read_changes, settings_keys
from lightning_shard.serving.fingerprints import fingerprint, form_of, remember, values_of
from lightning_shard.serving.quantized_weight import QuantizedWeight
from lightning_shard.store.kernels.stock import write_rows

_Entries = Mapping[str, Mapping[str, Any]]  # the index's, by key


def apply_changes(module: nn.Module, file: Location, *, storage_options: StorageOptions = None) -> None:
    """Bring a module from the `before` of `export_changes` to its `after`, in place. It needs no process group.

    A file that is damaged, out of order or for another model raises before anything changes.

    Args:
        module: A plain module, or one from `load_quantized`.
        file: A path or an fsspec URL.
        storage_options: For the URL's file system.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"apply_changes needs a module that has been built, not {module!r}.")
    if any(ShardedModel.of(part) is not None for part in module.modules()):
        raise ValueError("This module's tables are sharded. Apply changes to a module that was loaded for serving.")
    index, stored = read_changes(file, storage_options)
    entries = {_uncompiled(key): entry for key, entry in index["tensors"].items()}
    settings = {_uncompiled(key): entry for key, entry in index["settings"].items()}
    state = module.state_dict(keep_vars=True)
    left_out = set(settings_keys(state))
    tensors = {
        _uncompiled(key): value for key, value in state.items() if isinstance(value, Tensor) and key not in left_out
    }

    for name, table in module.named_modules(remove_duplicate=False):
        if isinstance(table, KeyedModule):
            prefix = _uncompiled(f"{name}.") if name else ""
            _check_slots(table, prefix, entries, file)
            _check_settings(table, prefix, settings, file)
    _check_fit(tensors, entries, f"{file} does not fit this {type(module).__name__}")
    _check_order(module, tensors, entries, file)

    with torch.inference_mode():  # in which any tensor can be written, also one that was made in that mode
        for key, tensor in tensors.items():
            if entries[key]["stored_as"] is not None:
                _write(values_of(tensor), stored, entries[key]["stored_as"])
    _load_own_state(module, state)
    for key, tensor in tensors.items():
        values = values_of(tensor)
        remember(values, entries[key]["after"][form_of(values)])


def _uncompiled(key: str) -> str:
    """Without the level that `torch.compile` adds."""
    return key.replace("_orig_mod.", "")


def _check_fit(tensors: Mapping[str, Tensor], entries: _Entries, heading: str) -> None:
    if lone := sorted(tensors.keys() ^ entries.keys()):
        raise ValueError(f"{heading}: only one of them has {listed(lone)}.")
    for key, tensor in tensors.items():
        entry = entries[key]
        bits = tensor.bits if isinstance(tensor, QuantizedWeight) else None
        if list(tensor.shape) != entry["shape"]:
            problem = f"has shape {tuple(tensor.shape)} in the module and {tuple(entry['shape'])} in the file"
        elif bits != entry["bits"]:
            problem = f"has {_kind(bits)} in the module and {_kind(entry['bits'])} in the file. Export the changes "
            problem += "with the `quantize` and `tables` of the file that the module was loaded from"
        elif tensor.is_meta:
            problem = "is on the meta device. Load the module in full first"
        elif form_of(values_of(tensor)) not in entry["before"]:
            problem = f"is {tensor.dtype} in the module, and of another kind in the file"
        elif entry["stored_as"] is not None and _is_expanded(values_of(tensor)):
            problem = "is expanded, so its elements share memory and cannot be written. Give the module a `clone()`"
        else:
            continue
        raise ValueError(f"{heading}: '{key}' {problem}.")


def _kind(bits: int | None) -> str:
    return "floats" if bits is None else f"int{bits} rows"


def _is_expanded(values: Tensor) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(values.shape, values.stride(), strict=True))


def _check_slots(table: KeyedModule, prefix: str, entries: _Entries, file: Location) -> None:
    """A full load adapts to another `capacity` or `min_count`. Changes are by slot, and cannot."""
    if prefix + "slot_keys" not in entries:  # `_check_fit` reports that
        return
    (capacity,) = entries[prefix + "slot_keys"]["shape"]
    has_candidates = prefix + "candidate_keys" in entries
    if capacity != table.capacity:
        problem = f"capacity={table.capacity} and {file} has {capacity}"
    elif has_candidates != (table.min_count > 1):
        problem = f"min_count={table.min_count} and {file} has {'more' if has_candidates else 1}"
    else:
        return
    raise ValueError(f"Table '{prefix[:-1]}' has {problem}. To apply changes, build the module as it was trained.")


def _check_settings(table: KeyedModule, prefix: str, settings: Mapping[str, list[int]], file: Location) -> None:
    key = prefix + SETTINGS
    if key not in settings:  # release 0.2.0 saved none
        return
    label = f"Table '{prefix[:-1]}'"
    saved = Settings.from_entry(torch.tensor(settings[key], device="cpu"))
    table.saved_settings().check_initial_rows(saved, label, key)
    if saved.max_idle_steps != table.max_idle_steps:
        raise ValueError(
            f"{label} has max_idle_steps={table.max_idle_steps} and {file} has {saved.max_idle_steps}, so they would "
            "hold other keys. Build the module with that value."
        )


def _check_order(module: nn.Module, tensors: Mapping[str, Tensor], entries: _Entries, file: Location) -> None:
    present = {key: (form_of(values_of(tensor)), fingerprint(values_of(tensor))) for key, tensor in tensors.items()}

    def differing_from(end: str) -> list[str]:
        return [key for key, (form, own) in present.items() if entries[key][end][form] != own]

    differing = differing_from("before")
    if not differing:
        return
    if not differing_from("after"):
        raise ValueError(f"{file} has been applied already: the module has the weights that it leads to.")
    renormalised = _renormalised_weights(module)
    if all(id(tensors[key]) in renormalised for key in differing):
        raise ValueError(
            f"{file} starts from other values of {listed(differing)} than the module has. It is out of order, or "
            "lookups have rewritten rows, as they do under `max_norm`. Serve such a table quantized, or load in full."
        )
    raise ValueError(
        f"{file} is out of order, or for another run: it starts from other values of {listed(differing)} than the "
        "module has. Apply the earlier files first, or load the module in full."
    )


def _renormalised_weights(module: nn.Module) -> set[int]:
    """The ids of those that a lookup writes to."""
    tables = [table for table in module.modules() if isinstance(table, nn.Embedding | nn.EmbeddingBag)]
    weights = [table.weight for table in tables if table.max_norm is not None]
    return {id(weight) for weight in weights if not isinstance(weight, QuantizedWeight)}


def _write(values: Tensor, stored: Mapping[str, Tensor], name: str) -> None:
    target = torch.atleast_1d(values)
    rows = stored[name + ROWS]
    if name + IDS not in stored:
        target.copy_(rows)
        return
    ids = stored[name + IDS]
    for span in files.blocks(rows):
        part = slice(span.start, span.stop)
        places = ids[part].to(target.device, torch.int64)
        if target.dim() == 2 and target.is_contiguous():  # a table's rows are copied whole
            write_rows(target.detach(), places, rows[part].to(target).contiguous())
        else:
            target.index_copy_(0, places, rows[part].to(target))
    torch.autograd.graph.increment_version(values)


def _load_own_state(module: nn.Module, state: Mapping[str, object]) -> None:
    """Run the load hooks, and hand over the entries that are copies, such as a keyed table's clock and extra state.

    The others cost nothing, since torch skips a copy of a tensor to itself.
    """
    has_inference_tensors = any(values_of(own).is_inference() for own in (*module.parameters(), *module.buffers()))
    with torch.inference_mode() if has_inference_tensors else nullcontext():
        module.load_state_dict(state, strict=False)
