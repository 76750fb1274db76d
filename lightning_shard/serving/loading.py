"""A plain module from a checkpoint, in one process: with float tables, or with quantized ones."""

from __future__ import annotations

import inspect
import io
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_shard import deferred
from lightning_shard.checkpoint import contents, files
from lightning_shard.checkpoint.files import Location, StorageOptions
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.reader import StoredTensor
from lightning_shard.keyed.base import KeyedModule
from lightning_shard.keyed.resizing import CANDIDATES, REQUIRED, SETTINGS, Restored, history_entries, read_rows
from lightning_shard.keyed.settings import Settings
from lightning_shard.kinds import deferring_tables
from lightning_shard.nn.model import ShardedModel
from lightning_shard.nn.patching import replacing
from lightning_shard.serving import quantized_file as quantizing
from lightning_shard.serving.quantized_file import Packed
from lightning_shard.serving.quantized_weight import QuantizedWeight
from lightning_shard.serving.tables import fill, size_of
from lightning_shard.store.table import TableModule

Module = TypeVar("Module", bound=nn.Module)

# What Lightning needs of a checkpoint to build the module.
_FOR_BUILDING = ("hyper_parameters", "hparams_name", "hparams_type", "pytorch-lightning_version", "global_step")
_INSTANTIATORS = (None, "lightning.pytorch.cli.instantiate_module", "pytorch_lightning.cli.instantiate_module")
_PATCHING = threading.RLock()  # a server may load its models on several threads


def load_from_checkpoint(
    module_class: type[Module],
    path: Location,
    /,
    *,
    map_location: torch.device | str | None = None,
    weights_only: bool = True,
    storage_options: StorageOptions = None,
    **kwargs: Any,
) -> Module:
    """`module_class.load_from_checkpoint`, for a checkpoint directory too. It needs no process group.

    Args:
        module_class: A LightningModule's class, of either Lightning package.
        path: A checkpoint directory or file, at a path or an fsspec URL. A directory's optimizer state is not read.
        map_location: The device for the module. Unset, the CPU.
        weights_only: As in `torch.load`: pass False if the checkpoint holds your own classes and you trust it.
        storage_options: For the URL's file system.
        **kwargs: Lightning's `strict` and `hparams_file`, and hyperparameters that replace the saved ones.
    """
    if not isinstance(module_class, type) or not hasattr(module_class, "on_load_checkpoint"):
        raise TypeError(f"load_from_checkpoint needs a LightningModule's class first, not {module_class!r}.")
    device = None if map_location is None else torch.device(map_location)
    stock = module_class.load_from_checkpoint  # type: ignore[attr-defined]
    if "weights_only" in inspect.signature(stock).parameters:  # since Lightning 2.6
        kwargs["weights_only"] = weights_only
    return load_module(module_class, partial(stock, **kwargs), path, device, weights_only, storage_options)


def load_module(
    module_class: type[Module],
    build: Callable[[IO[bytes]], Module],
    path: Location,
    map_location: Any,
    weights_only: bool | None,
    storage_options: StorageOptions = None,
) -> Module:
    """`build` is Lightning's loader. It gets a file without weights, and a hook adds them once the module exists."""
    filled: list[nn.Module] = []

    def with_weights(hook: Callable[..., None]) -> Callable[..., None]:
        """The hook is the first call that has the module, which by then has run its `configure_model`."""

        def on_load_checkpoint(module: Any, checkpoint: dict[str, Any]) -> None:
            if checkpoint.get("state_dict") == {}:
                checkpoint.update({key: value for key, value in saved.contents.items() if key not in _FOR_BUILDING})
                deferred.materialize(module)
                checkpoint["state_dict"] = _read_weights(saved.state, module if _is_lightnings(hook) else None)
                filled.append(module)
            hook(module, checkpoint)

        return on_load_checkpoint

    with files.opened(path, weights_only, storage_options) as saved:
        _check_instantiator(saved.contents.get("hyper_parameters", {}), path, weights_only)
        known = {key: saved.contents[key] for key in _FOR_BUILDING if key in saved.contents}
        outline = _as_file({"pytorch-lightning_version": "2.5.2", "state_dict": {}} | known)
        with _PATCHING, replacing(module_class, "on_load_checkpoint", with_weights):
            module = build(outline)
    if module not in filled:
        raise TypeError(f"{path} holds a {type(module).__name__}. Pass that class, not {module_class.__name__}.")
    if map_location is None:
        return module
    # Torch also takes a dict or a function, so ask it where a tensor that was saved on CPU would go.
    probe = torch.load(_as_file(torch.zeros(1, device="cpu")), map_location, weights_only=True)
    return module.to(probe.device)


def load_data_module(
    module_class: type, build: Callable[[IO[bytes]], Any], path: Location, map_location: Any, weights_only: bool | None
) -> Any:
    """As `load_module`, for a LightningDataModule. Its state is stored as it is, so no weight is read."""
    with files.opened(path, weights_only, None) as saved:
        _check_instantiator(saved.contents.get("datamodule_hyper_parameters", {}), path, weights_only)
        rest = contents.load_tensors(saved.contents, lambda _: None)
    return build(_as_file(rest))


def _check_instantiator(hyperparameters: Mapping[str, Any], path: Location, weights_only: bool | None) -> None:
    """Lightning imports and calls this name, and its older releases do not check it."""
    if weights_only is False:
        return
    if (name := hyperparameters.get("_instantiator")) not in _INSTANTIATORS:
        raise CheckpointError(f"{path} asks to run {name!r}. If you trust it, pass weights_only=False.")


def _as_file(value: Any) -> IO[bytes]:
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def _is_lightnings(method: Callable[..., Any]) -> bool:
    return method.__module__.startswith(("lightning.", "pytorch_lightning."))


def _read_weights(state: dict[str, Any], module: nn.Module | None) -> dict[str, Any]:
    """With a `module`, whose keys no hook will change, tables are read straight into it and are not held twice."""
    owners = () if module is None else module.named_modules()
    homes = {f"{name}.weight": x.weight for name, x in owners if isinstance(x, TableModule | KeyedModule)}
    stored = {value: key for key, value in reversed(state.items()) if isinstance(value, StoredTensor)}
    done: dict[StoredTensor, Tensor] = {}
    with files.progress(sum(map(size_of, stored)), "Reading") as bar:
        for value, key in stored.items():
            home = homes.get(key)
            if isinstance(home, nn.Parameter) and (home.shape, home.dtype) == (value.shape, value.dtype):
                done[value] = fill(home.detach(), value, bar)
            else:
                done[value] = value.load()
                bar.update(size_of(value))
    return contents.load_tensors(state, lambda value: done[value] if value in done else value.load())


def load_quantized(
    module: Module, file: Location, *, weights_only: bool = True, storage_options: StorageOptions = None
) -> Module:
    """Load a file from `consolidate(..., quantize=...)` into a plain module, and return it in evaluation mode.

    Its tables then hold only the packed rows. Build them on the meta device or in `configure_model`, and they never
    exist as floats. It needs no process group.

    Args:
        module: Built with the sizes that it was saved with. A keyed table may have another capacity.
        file: A path or an fsspec URL.
        weights_only: As in `torch.load`: pass False if a module's extra state has your own classes and you trust it.
        storage_options: For the URL's file system.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"load_quantized needs a module that has been built, not {module!r}.")
    if ShardedModel.of(module) is not None:
        raise ValueError("This module's tables are sharded. Build a new module to load the quantized tables into.")
    state = OrderedDict(quantizing.read_file(file, weights_only, storage_options))
    if hasattr(module, "configure_model"):
        with _PATCHING, deferring_tables(draws=False):
            module.configure_model()  # type: ignore[operator]
    own = module.state_dict(keep_vars=True)
    keyed = {name: x for name, x in module.named_modules(remove_duplicate=False) if isinstance(x, KeyedModule)}
    for name, table in keyed.items():
        _fit_keyed(table, name, state)
    _check_fit(module, own, state, file)
    for name, table in keyed.items():
        key = f"{name}.{SETTINGS}"
        table.saved_settings().check_initial_rows(Settings.from_entry(state[key]), f"Table '{name}'", key)

    replacements: dict[int, Tensor] = {}  # by the id of the module's present tensor, so that ties are kept
    for key, present in own.items():
        if isinstance(value := state[key], Packed):
            if id(present) not in replacements:
                # A copy, since a server must not depend on a mapped file that the next export may overwrite.
                rows = value.rows.to("cpu" if present.is_meta else present.device, copy=True)
                weight = QuantizedWeight.of(rows, value.bits, value.width, present.dtype, key.removesuffix(".weight"))
                replacements[id(present)] = nn.Parameter(weight, requires_grad=False)
            state[key] = replacements[id(present)]
        elif _has_no_floats(present) and id(present) not in replacements:
            device = "cpu" if present.is_meta else present.device
            empty = torch.empty(present.shape, dtype=present.dtype, device=device)
            is_parameter = isinstance(present, nn.Parameter)
            replacements[id(present)] = nn.Parameter(empty, present.requires_grad) if is_parameter else empty
    for owner in module.modules():
        for name, tensor in [*owner.named_parameters("", False, False), *owner.named_buffers("", False, False)]:
            if id(tensor) in replacements:
                setattr(owner, name, replacements[id(tensor)])
    state._metadata = getattr(own, "_metadata", None)  # type: ignore[attr-defined]
    module.load_state_dict(state)
    return module.eval()


def _has_no_floats(value: Any) -> bool:
    return isinstance(value, deferred.Deferred | QuantizedWeight) or (isinstance(value, Tensor) and value.is_meta)


def _fit_keyed(table: KeyedModule, name: str, state: dict[str, Any]) -> None:
    """Rearrange a keyed table's entries for its capacity, while the rows are still packed."""
    prefix = f"{name}."
    if any(prefix + key not in state for key in REQUIRED):
        return  # which `_check_fit` reports
    state.setdefault(prefix + SETTINGS, table.saved_settings().to_entry())  # an older file has none
    entries = {key: state.pop(prefix + key) for key in (*REQUIRED, *CANDIDATES) if prefix + key in state}
    if isinstance(weight := entries["weight"], Packed):
        entries["weight"] = weight.rows
    restored = Restored(f"Table '{name}'", entries, table.policy, table.capacity)
    arrays = {
        k: x if isinstance(x, Tensor) else read_rows(x, range(table.capacity)) for k, x in restored.arrays.items()
    }
    state.update({prefix + key: value for key, value in (arrays | history_entries(restored.history)).items()})
    if isinstance(weight, Packed):
        state[f"{prefix}weight"] = weight._replace(rows=arrays["weight"])


def _check_fit(module: nn.Module, own: Mapping[str, Any], state: Mapping[str, Any], file: Location) -> None:
    """Before anything changes, so that a server keeps its model if the new file is wrong."""
    problems = [f"'{key}' is only in the module" for key in own if key not in state]
    problems += [f"'{key}' is only in the file" for key in state if key not in own]
    for key, value in state.items():
        if isinstance(own.get(key), Tensor) and isinstance(value, Packed | Tensor):
            shape = (len(value.rows), value.width) if isinstance(value, Packed) else tuple(value.shape)
            if shape != own[key].shape and not key.endswith("bucket_counts"):  # whose length grows with a keyed table
                problems.append(f"'{key}' has shape {tuple(own[key].shape)} in the module and {shape} in the file")
    unsaved = [key for key, buffer in module.named_buffers() if buffer.is_meta and key not in own]
    problems += [f"'{key}' is on the meta device and is never saved" for key in unsaved]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(f"{file} does not fit this {type(module).__name__}: {'; '.join(problems[:5])}{more}.")
