"""A plain module from a checkpoint, in one process: with float tables, or with quantized ones."""

from __future__ import annotations

import inspect
import io
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.serialization import MAP_LOCATION

from lightning_shard import deferred
from lightning_shard.checkpoint import contents, files
from lightning_shard.checkpoint.files import Location, Saved, StorageOptions
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.reader import StoredTensor
from lightning_shard.kinds import deferring_tables, is_table
from lightning_shard.nn.model import ShardedModel
from lightning_shard.nn.patching import replacing
from lightning_shard.serving import quantized_file
from lightning_shard.serving.fingerprints import remember_all
from lightning_shard.serving.quantized_module import load_packed

Module = TypeVar("Module", bound=nn.Module)

# What Lightning needs of a checkpoint to build the module.
_FOR_BUILDING = ("hyper_parameters", "hparams_name", "hparams_type", "pytorch-lightning_version", "global_step")
_INSTANTIATORS = (None, "lightning.pytorch.cli.instantiate_module", "pytorch_lightning.cli.instantiate_module")
_OLDEST_LIGHTNING = "2.5.2"  # the version that a file without one is given, so that Lightning converts nothing
_PATCHING = threading.RLock()  # a server may load its models on several threads


def load_from_checkpoint(
    module_class: type[Module],
    path: Location,
    /,
    *,
    map_location: torch.device | str | None = None,
    weights_only: bool = True,
    storage_options: StorageOptions = None,
    **kwargs: object,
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
    if map_location is not None:
        map_location = torch.device(map_location)
    stock = module_class.load_from_checkpoint  # type: ignore[attr-defined]
    if "weights_only" in inspect.signature(stock).parameters:  # since Lightning 2.6
        kwargs["weights_only"] = weights_only
    return load_module(module_class, partial(stock, **kwargs), path, map_location, weights_only, storage_options)


def names_a_directory(path: Location) -> bool:
    """Whether Lightning's own loader, which opens only files, would fail on it for that reason."""
    try:
        return files.is_directory(path, None)
    except CheckpointError:  # the store cannot be asked, which Lightning then reports
        return False


def load_module(
    module_class: type[Module],
    build: Callable[[IO[bytes]], Module],
    path: Location,
    map_location: MAP_LOCATION,
    weights_only: bool | None,
    storage_options: StorageOptions = None,
) -> Module:
    """`build` is Lightning's loader. It gets a file without weights, which are added once the module exists."""
    with files.opened(path, weights_only, storage_options) as saved:
        _check_instantiator(saved.contents.get("hyper_parameters", {}), path, weights_only)
        outline = {"pytorch-lightning_version": _OLDEST_LIGHTNING, "state_dict": {}}
        outline.update({key: saved.contents[key] for key in _FOR_BUILDING if key in saved.contents})
        weights = _LateWeights(saved)
        with _PATCHING, replacing(module_class, "on_load_checkpoint", weights.before_hook):
            module = build(_as_file(outline))
    if module not in weights.receivers:
        raise TypeError(f"{path} holds a {type(module).__name__}. Pass that class, not {module_class.__name__}.")
    remember_all(module)
    if map_location is None:
        return module
    # Torch also takes a dict or a function, so ask it where a tensor that was saved on CPU would go.
    probe = torch.load(_as_file(torch.zeros(1, device="cpu")), map_location, weights_only=True)
    return module.to(probe.device)


class _LateWeights:
    """Completes the checkpoint dict just before `on_load_checkpoint`.

    That hook is the first call that has the module, which by then has run its `configure_model`.
    """

    def __init__(self, saved: Saved) -> None:
        self._saved = saved
        self.receivers: list[nn.Module] = []

    def before_hook(self, hook: Callable[..., None]) -> Callable[..., None]:
        # The user's own hook may rename or replace entries, so it gets tensors that are not yet the module's.
        is_stock_hook = hook.__module__.startswith(("lightning.", "pytorch_lightning."))

        def on_load_checkpoint(module: nn.Module, checkpoint: dict[str, object]) -> None:
            if checkpoint.get("state_dict") == {}:  # otherwise another checkpoint is being loaded
                self._complete(checkpoint, module, in_place=is_stock_hook)
            hook(module, checkpoint)

        return on_load_checkpoint

    def _complete(self, checkpoint: dict[str, object], module: nn.Module, in_place: bool) -> None:
        checkpoint.update({key: value for key, value in self._saved.contents.items() if key not in _FOR_BUILDING})
        deferred.materialize(module)
        targets = _table_weights(module) if in_place else {}
        checkpoint["state_dict"] = _read_weights(self._saved.state, targets)
        self.receivers.append(module)


def _table_weights(module: nn.Module) -> dict[str, Tensor]:
    weights = {}
    for name, submodule in module.named_modules():
        if is_table(submodule) and isinstance(submodule.weight, nn.Parameter):
            weights[f"{name}.weight"] = submodule.weight.detach()
    return weights


def _read_weights(state: Mapping[str, object], targets: Mapping[str, Tensor]) -> object:
    """`state` with its tensors read. Those that have `targets` are read straight into them, and are not held twice."""
    first_keys: dict[StoredTensor, str] = {}  # a tied tensor has several keys, and is read once
    for key, value in state.items():
        if isinstance(value, StoredTensor):
            first_keys.setdefault(value, key)
    loaded: dict[StoredTensor, Tensor] = {}
    with files.progress(sum(stored.nbytes for stored in first_keys), "Reading") as bar:
        for stored, key in first_keys.items():
            target = targets.get(key)
            if target is not None and (target.shape, target.dtype) != (stored.shape, stored.dtype):
                target = None
            loaded[stored] = stored.load(target, bar.update)
    return contents.load_tensors(state, lambda stored: loaded[stored] if stored in loaded else stored.load())


def load_data_module(
    module_class: type,
    build: Callable[[IO[bytes]], Any],
    path: Location,
    map_location: MAP_LOCATION,
    weights_only: bool | None,
) -> Any:
    """As `load_module`, for a LightningDataModule. Its state is stored as it is, so no weight is read."""
    with files.opened(path, weights_only, None) as saved:
        _check_instantiator(saved.contents.get("datamodule_hyper_parameters", {}), path, weights_only)
        rest = contents.load_tensors(saved.contents, lambda _: None)
    return build(_as_file(rest))


def _check_instantiator(hyperparameters: Mapping[str, object], path: Location, weights_only: bool | None) -> None:
    """Lightning imports and calls this name, and its older releases do not check it."""
    if weights_only is False:
        return
    name = hyperparameters.get("_instantiator")
    if name not in _INSTANTIATORS:
        raise CheckpointError(f"{path} asks to run {name!r}. If you trust it, pass weights_only=False.")


def _as_file(value: object) -> IO[bytes]:
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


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
    state = quantized_file.read_file(file, weights_only, storage_options)
    if hasattr(module, "configure_model"):
        with _PATCHING, deferring_tables(draws=False):
            module.configure_model()  # type: ignore[operator]
    load_packed(module, state, file)
    remember_all(module)
    return module.eval()
