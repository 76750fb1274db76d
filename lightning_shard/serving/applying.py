"""Applying a file of changes to a serving module, in place."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard.checkpoint import files
from lightning_shard.checkpoint.files import Location, StorageOptions
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.mismatches import listed
from lightning_shard.keyed.base import KeyedModule
from lightning_shard.keyed.entries import HISTORY, SETTINGS, read_history
from lightning_shard.keyed.settings import Settings
from lightning_shard.nn.model import ShardedModel
from lightning_shard.serving.changes_file import FORMAT, IDS, ROWS, settings_keys
from lightning_shard.serving.fingerprints import fingerprint, form_of, remember, values_of
from lightning_shard.serving.quantized_file import checksum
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
    if ShardedModel.of(module) is not None:
        raise ValueError("This module's tables are sharded. Apply changes to a module that was loaded for serving.")
    index, stored = _read(file, storage_options)
    entries = index["tensors"]
    state = module.state_dict(keep_vars=True)
    left_out = set(settings_keys(state))
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor) and key not in left_out}
    keyed = {
        name: table for name, table in module.named_modules(remove_duplicate=False) if isinstance(table, KeyedModule)
    }

    _check_fit(tensors, entries, f"{file} does not fit this {type(module).__name__}")
    _check_settings(keyed, index["settings"], file)
    _check_order(tensors, entries, file)

    changed = {key: tensors[key] for key, entry in entries.items() if entry["stored_as"] is not None}
    with torch.inference_mode():  # in which any tensor can be written, also one that was made in that mode
        for key, tensor in changed.items():
            _write(values_of(tensor), stored, entries[key]["stored_as"])
    for key, tensor in changed.items():
        values = values_of(tensor)
        remember(values, entries[key]["after"][form_of(values)])
    _hand_over_copies(module, keyed, changed, tensors)


def _read(file: Location, storage_options: StorageOptions) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The index and the tensors, checked against their checksum."""
    loaded = {} if files.is_directory(file, storage_options) else files.load_file(file, True, storage_options)
    if files.CHANGES not in loaded:
        raise ValueError(f"{file} holds no changes. Make a file that does with `export_changes`.")
    with files.naming_errors(f"read the index of {file}"):
        index = json.loads(loaded[files.CHANGES])
        if index["format"] > FORMAT:
            raise CheckpointError(
                f"{file} has format version {index['format']}, and this lightning-shard reads up to {FORMAT}. "
                "Upgrade it."
            )
        if index.pop("checksum") != checksum(loaded["state_dict"], index):
            raise CheckpointError(f"{file} is damaged: its checksum is wrong.")
    return index, loaded["state_dict"]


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
        else:
            continue
        raise ValueError(f"{heading}: '{key}' {problem}.")


def _kind(bits: int | None) -> str:
    return "floats" if bits is None else f"int{bits} rows"


def _check_settings(keyed: Mapping[str, KeyedModule], settings: Mapping[str, list[int]], file: Location) -> None:
    for name, table in keyed.items():
        key = f"{name}.{SETTINGS}" if name else SETTINGS
        if key not in settings:  # release 0.2.0 saved none
            continue
        saved = Settings.from_entry(torch.tensor(settings[key], device="cpu"))
        table.saved_settings().check_initial_rows(saved, f"Table '{name}'", key)
        if saved.max_idle_steps != table.max_idle_steps:
            raise ValueError(
                f"Table '{name}' has max_idle_steps={table.max_idle_steps} and {file} has {saved.max_idle_steps}, so "
                "they would hold other keys. Build the module with that value."
            )


def _check_order(tensors: Mapping[str, Tensor], entries: _Entries, file: Location) -> None:
    present = {key: (form_of(values_of(tensor)), fingerprint(values_of(tensor))) for key, tensor in tensors.items()}

    def differing_from(end: str) -> list[str]:
        return [key for key, (form, own) in present.items() if entries[key][end][form] != own]

    differing = differing_from("before")
    if not differing:
        return
    if not differing_from("after"):
        raise ValueError(f"{file} has been applied already: the module has the weights that it leads to.")
    raise ValueError(
        f"{file} is out of order, or for another run: it starts from other values of {listed(differing)} than the "
        "module has. Apply the earlier files first, or load the module in full."
    )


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


def _hand_over_copies(
    module: nn.Module, keyed: Mapping[str, KeyedModule], changed: Mapping[str, Tensor], tensors: Mapping[str, Tensor]
) -> None:
    """Some entries of a state dict are not the module's own memory, such as a keyed table's clock and extra state."""
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    copies = {key: tensor for key, tensor in changed.items() if id(tensor) not in own}
    for name, table in keyed.items():
        keys = {entry: f"{name}.{entry}" if name else entry for entry in HISTORY}
        history = read_history({entry: tensors[key] for entry, key in keys.items()})
        table.history.clock = history.clock
        table.history.bucket_counts = history.bucket_counts
        for key in keys.values():
            copies.pop(key, None)
    if copies:
        module.load_state_dict(copies, strict=False)
