"""Fabric's `state`, in the checkpoint format of the Trainer.

The model, the optimizers and the schedulers are stored under the Trainer's keys, so every reader of checkpoints finds
them. One more entry says where each of the user's keys went. A checkpoint without it is matched by the objects' types.
"""

from __future__ import annotations

import os
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import lightning
from lightning.fabric.strategies.strategy import _validate_keys_for_strict_loading
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_shard.checkpoint import contents, files
from lightning_shard.checkpoint.destinations import Destination
from lightning_shard.checkpoint.files import Location, Saved
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.optimizers import state_of
from lightning_shard.checkpoint.payload import noting_entries
from lightning_shard.checkpoint.reader import StoredTensor
from lightning_shard.checkpoint.restore import Restore
from lightning_shard.checkpoint.restore_optimizers import load_in_backward, load_optimizer
from lightning_shard.fabric.module import unwrapped
from lightning_shard.fabric.run import Run
from lightning_shard.runtime import saving
from lightning_shard.store.saved_noise import NOISE, noise_entry, resume_noise
from lightning_shard.trainer.resuming import is_stateful

_OWN = "lightning_shard."  # the start of each key that this package adds
_PLACES = f"{_OWN}fabric_keys"
_MODEL = "state_dict"
_OPTIMIZERS = "optimizer_states"
_SCHEDULERS = "lr_schedulers"
_VERSION = "pytorch-lightning_version"
_RESERVED = (_MODEL, _OPTIMIZERS, _SCHEDULERS, _VERSION, "loops", "callbacks")  # the Trainer would act on these
_COUNTS = ("epoch", "global_step")  # which go into the manifest
_MOST_READ_AT_ONCE = 256 << 20  # bytes of the entries that were not asked for

State = MutableMapping[str, Any]


class _Place(NamedTuple):
    key: str
    position: int | None = None  # if the entry is a list

    def is_in(self, checkpoint: Mapping[str, Any]) -> bool:
        return self.key in checkpoint and (self.position is None or self.position < len(checkpoint[self.key]))

    def value_in(self, checkpoint: Mapping[str, Any]) -> Any:
        entry = checkpoint[self.key]
        return entry if self.position is None else entry[self.position]


def _places_by_type(objects: State, model: object) -> dict[str, _Place]:
    """For the objects that a Trainer saves too."""
    places = {name: _Place(_MODEL) for name, value in objects.items() if value is model and model is not None}
    for key, kind in ((_OPTIMIZERS, Optimizer), (_SCHEDULERS, LRScheduler)):
        names = [name for name, value in objects.items() if isinstance(value, kind)]
        places |= {name: _Place(key, position) for position, name in enumerate(names)}
    return places


def _objects_of(state: State) -> dict[str, Any]:
    def refuse_nested(path: contents.KeyPath, value: object) -> object:
        if len(path) > 1 and isinstance(value, nn.Module | Optimizer):
            raise TypeError(
                f"The state has a {type(value).__name__} inside {path[0]!r}, which Fabric would pickle and never "
                "restore. Give each module and optimizer a key of its own."
            )
        return value

    objects = {name: unwrapped(value) for name, value in state.items()}
    return contents.rebuild(objects, refuse_nested)


# Saving


def save(run: Run, destination: Destination, state: State, convert: Callable[[dict[str, Any]], State]) -> None:
    """A collective. `convert` is Fabric's: it takes the state dicts of the other objects, and applies `filter`."""
    runtime = run.runtime
    objects = _objects_of(state)
    run.put_first([value for value in objects.values() if isinstance(value, Optimizer)])
    places = _places_by_type(objects, runtime.model)
    saving.begin_checkpoint(runtime)
    for name, value in objects.items():
        if isinstance(value, Optimizer):
            objects[name] = noting_entries(state_of(value, runtime.adapters))
        elif isinstance(value, nn.Module) and value is runtime.model:
            objects[name] = noting_entries(value.state_dict())

    checkpoint = _laid_out(convert(objects), places)
    checkpoint.setdefault("global_step", run.steps)
    checkpoint |= noise_entry(runtime.sharded.tables)
    saving.save(runtime, checkpoint, destination, run.steps, may_follow_update=True)


def _laid_out(values: State, by_type: Mapping[str, _Place]) -> dict[str, Any]:
    checkpoint: dict[str, Any] = {_VERSION: lightning.__version__, _MODEL: {}, _SCHEDULERS: []}
    places = dict(by_type)
    has_model = _Place(_MODEL) in by_type.values()
    for name, value in values.items():
        is_state_dict = name == _MODEL and isinstance(value, dict) and not has_model
        is_taken = name in _RESERVED or (name in _COUNTS and not isinstance(value, int))
        places.setdefault(name, _Place(f"{_OWN}fabric.{name}" if is_taken and not is_state_dict else name))
    for name, place in places.items():
        value = values.get(name, {})  # a filter may have left nothing of it
        if place.position is None:
            checkpoint[place.key] = value
        else:
            checkpoint.setdefault(place.key, []).append(value)
    checkpoint[_PLACES] = {name: tuple(place) for name, place in places.items()}
    return checkpoint


# Loading


def load(run: Run, path: Location, state: State, strict: bool, weights_only: bool | None) -> State:
    """A collective. Restores `state`, and returns the checkpoint's other entries."""
    saved = _open(run, path, weights_only)
    objects = _objects_of(state)
    places = _places_in(saved.contents, objects, run.runtime.model)
    _validate_keys_for_strict_loading(objects, places, strict)
    asked = {name: places.pop(name) for name in objects if name in places}
    _restore(run, saved, [(objects[name], place) for name, place in asked.items()], strict)
    for name, place in asked.items():
        if not is_stateful(objects[name]):
            state[name] = contents.load_tensors(place.value_in(saved.contents))

    remainder = _Remainder({name: place.value_in(saved.contents) for name, place in places.items()})
    return remainder if remainder.unread_bytes() > _MOST_READ_AT_ONCE else dict(remainder)


def load_raw(run: Run, path: Location, target: nn.Module | Optimizer, strict: bool, weights_only: bool | None) -> None:
    """A collective. From a bare state dict, or from a checkpoint's model or first optimizer."""
    saved = _open(run, path, weights_only)
    place = _Place(_MODEL) if isinstance(target, nn.Module) else _Place(_OPTIMIZERS, 0)
    if not place.is_in(saved.contents):
        saved = Saved({"raw": saved.contents})
        place = _Place("raw")
    _restore(run, saved, [(unwrapped(target), place)], strict)


def _open(run: Run, path: Location, weights_only: bool | None) -> Saved:
    """Its reader is closed by the garbage collector, since the remainder may need it."""
    channel = run.runtime.channel
    options = run.runtime.options.storage_options
    run.runtime.saver.wait(channel)
    path, reader = files.find(path, options, channel)
    with channel.raising_on_all("the other ranks to read the checkpoint"):
        if reader is not None:
            return files.from_reader(reader, weights_only)
        if os.fspath(path).endswith(".safetensors"):
            with files.opened(path, weights_only, options) as saved:
                return saved
        loaded = files.load_torch_file(path, weights_only, options, channel.mesh)
        if not isinstance(loaded, dict) or files.QUANTIZED in loaded:
            raise CheckpointError(f"{path} holds no dict of unquantized weights and other state.")
        return Saved(loaded, **loaded.pop(files.NAMES, {}))


def _places_in(checkpoint: Mapping[str, Any], objects: State, model: nn.Module | None) -> dict[str, _Place]:
    """Where each of the checkpoint's entries is, by the name that the loop would have for it."""
    if _PLACES in checkpoint:
        return {name: _Place(*place) for name, place in checkpoint[_PLACES].items()}
    modules = [value for value in objects.values() if isinstance(value, nn.Module)]
    if modules and model not in modules:
        model = modules[0]
    by_type = _places_by_type(objects, model)
    places = {name: place for name, place in by_type.items() if name not in checkpoint and place.is_in(checkpoint)}
    used = {place.key for place in places.values()}
    return places | {key: _Place(key) for key in checkpoint if key not in used and not str(key).startswith(_OWN)}


def _restore(run: Run, saved: Saved, targets: list[tuple[Any, _Place]], strict: bool) -> None:
    """A collective. The model comes first, since a keyed table's optimizer state follows its keys."""
    runtime = run.runtime
    sharded = runtime.attached
    optimizers = [target for target, _ in targets if isinstance(target, Optimizer)]
    if sharded is not None:
        run.put_first(optimizers)
        runtime.begin_restore()
    try:
        with runtime.channel.raising_on_all("the other ranks to load their shards"):
            for target, place in sorted(targets, key=lambda pair: not isinstance(pair[0], nn.Module)):
                _restore_one(run, saved, target, place, strict)
            if sharded is not None and optimizers:
                load_in_backward(sharded, runtime.adapters, saved.contents)
                resume_noise(sharded.tables, saved.contents.get(NOISE, {}))
                if _VERSION in saved.contents:
                    run.steps = saved.contents.get("global_step", run.steps)
    finally:
        runtime.end_restore()


def _restore_one(run: Run, saved: Saved, target: object, place: _Place, strict: bool) -> None:
    sharded = run.runtime.attached
    value = place.value_in(saved.contents)
    if sharded is not None and target is sharded.model:
        Restore.load_model(sharded, value, strict)
    elif sharded is not None and isinstance(target, Optimizer):
        names = dict(enumerate(saved.parameters)).get(place.position, []) if place.position is not None else []
        load_optimizer(sharded.model, target, run.runtime.adapters, value, names)
    elif isinstance(target, nn.Module):
        target.load_state_dict(contents.load_tensors(value), strict=strict)
    elif is_stateful(target):
        target.load_state_dict(contents.load_tensors(value))


class _Remainder(UserDict[str, Any]):
    """Reads an entry when it is first used. The optimizer state of whole tables may not fit in a rank's memory."""

    def __getitem__(self, name: str) -> Any:
        self.data[name] = contents.load_tensors(self.data[name])
        return self.data[name]

    def unread_bytes(self) -> int:
        stored: list[StoredTensor] = []
        contents.load_tensors(self.data, stored.append)
        return sum(tensor.nbytes for tensor in stored)
