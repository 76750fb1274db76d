"""Writing a checkpoint's weights as a Hugging Face folder.

Note [A folder never mixes two models]
A reader opens `model.safetensors` if there is one, and otherwise the pieces that the index lists. All new files are
first written under hidden names. Then the pieces take their names, the index comes last, and the earlier weights are
removed. If the new pieces have the names of earlier ones, the earlier index is removed before the first is replaced. So
wherever a write stops, the folder has the earlier weights, the new ones, or none that load.
"""

from __future__ import annotations

import json
import os
import posixpath
import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress

import xxhash

from lightning_shard.checkpoint import files, listing, staging
from lightning_shard.checkpoint.files import Location, Saved, StorageOptions
from lightning_shard.checkpoint.format import METADATA, CheckpointError
from lightning_shard.checkpoint.mismatches import listed
from lightning_shard.checkpoint.pretrained import PRETRAINED, Description, prefix_of
from lightning_shard.checkpoint.safetensors_reader import INDEX, WEIGHTS
from lightning_shard.serving.safetensors_writer import Tensors, check_storable, write_safetensors

_PIECE = re.compile(r"model(\.safetensors)?-\d+-of-\d+\.safetensors")
_CONFIG = "config.json"


class _Folder:
    """The target, and the names that it had at first."""

    def __init__(self, location: Location, options: StorageOptions) -> None:
        self.location = location
        self.options = options
        self._store, self._path = files.file_system(location, options)
        if self._store.isfile(self._path):
            raise NotADirectoryError(f"{location} is a file, and `max_shard_size` writes a folder. Name another.")
        self.names = set(listing.names_in(location, options))
        if METADATA in self.names:
            raise ValueError(f"{location} is a checkpoint directory. Name another folder to write.")

    def url_of(self, name: str) -> str:
        first, separator, rest = os.fspath(self.location).partition("::")  # a chained URL names the file first
        return posixpath.join(first, name) + separator + rest

    def read(self, name: str) -> bytes:
        return self._store.cat_file(posixpath.join(self._path, name))

    def remove(self, names: Collection[str]) -> None:
        for name in sorted(self.names.intersection(names)):
            with suppress(FileNotFoundError):
                self._store.rm_file(posixpath.join(self._path, name))


def write_folder(
    saved: Saved, location: Location, piece_bytes: int, module: str | None, options: StorageOptions
) -> None:
    """See Note [A folder never mixes two models]."""
    try:
        folder = _Folder(location, options)
        if module is None:
            module = _choose_module(saved, has_config=_CONFIG in folder.names)
        description = saved.contents.get(PRETRAINED, {}).get(module, Description(files={}, tied=[]))
        tensors = _tensors_of(saved.state, module, description["tied"])
        check_storable(tensors)
        _publish(folder, _cut_into_pieces(tensors, piece_bytes), _configs_to_write(folder, description["files"]))
    except OSError as error:
        raise CheckpointError(f"Cannot write {location}: {error}") from error


def _choose_module(saved: Saved, has_config: bool) -> str:
    """The transformers model in the checkpoint or, if it has none, the whole module."""
    models = list(saved.contents.get(PRETRAINED, ()))
    if not models and has_config and not saved.is_pretrained:
        # Another strategy's checkpoint does not say, but the folder is evidently meant for transformers.
        models = sorted({key.partition(".")[0] for key in saved.state if "." in key})
    if len(models) > 1:
        raise ValueError(f"The checkpoint has the modules {listed(models)}. To choose the folder's, pass module=NAME.")
    module = models[0] if models else ""
    if others := [key for key in saved.state if not key.startswith(prefix_of(module))]:
        warnings.warn(f"The folder gets the module '{module}', and not {listed(others)} beside it.", stacklevel=4)
    return module


def _tensors_of(state: Tensors, module: str, tied: Collection[str]) -> Tensors:
    prefix = prefix_of(module)
    tensors = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    if not tensors:
        modules = sorted({key.partition(".")[0] for key in state})
        raise ValueError(f"The checkpoint has no module {module!r}. Its names begin with {listed(modules)}.")
    # `torch.compile` adds a level to the names of the module that it wraps.
    return {key.replace("_orig_mod.", ""): value for key, value in tensors.items() if key not in tied}


def _cut_into_pieces(tensors: Tensors, piece_bytes: int) -> dict[str, Tensors]:
    """By their files' names. The format cannot cut a tensor, so one that is too large gets a piece of its own."""
    pieces: list[dict] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if pieces[-1] and size + tensor.nbytes > piece_bytes:
            pieces.append({})
            size = 0
        pieces[-1][key] = tensor
        size += tensor.nbytes
    if len(pieces) == 1:
        return {WEIGHTS: pieces[0]}
    return {f"model-{number:05}-of-{len(pieces):05}.safetensors": piece for number, piece in enumerate(pieces, 1)}


def _configs_to_write(folder: _Folder, configs: Mapping[str, str]) -> dict[str, str]:
    """The user's own configs stay. The earlier weights have the checksums of those that were written with them."""
    checksums = {}
    if not folder.names.isdisjoint(configs):
        with suppress(CheckpointError, ValueError), files.opened(folder.location, True, folder.options) as earlier:
            checksums = earlier.metadata
    to_write = dict(configs)
    for name in folder.names.intersection(configs):
        present = folder.read(name)
        if present == configs[name].encode() or xxhash.xxh3_64_hexdigest(present) == checksums.get(name):
            continue
        del to_write[name]
        if differing := _differing_settings(present, configs[name]):
            warnings.warn(
                f"{folder.url_of(name)} is kept, but differs from the trained model's in {listed(differing)}. To get "
                "the model's, remove it and consolidate again.",
                stacklevel=4,
            )
    return to_write


def _differing_settings(present: bytes, trained: str) -> list[str]:
    settings = json.loads(trained)
    settings.pop("transformers_version", None)
    try:
        kept = dict(json.loads(present))
    except (ValueError, TypeError):
        return list(settings)
    return [key for key, value in settings.items() if kept.get(key, value) != value]


def _publish(folder: _Folder, pieces: Mapping[str, Tensors], configs: Mapping[str, str]) -> None:
    folder.remove([name for name in folder.names if staging.is_staging(name) and staging.has_lost_its_process(name)])
    metadata = {"format": "pt"} | {name: xxhash.xxh3_64_hexdigest(text.encode()) for name, text in configs.items()}
    total = sum(tensor.nbytes for piece in pieces.values() for tensor in piece.values())
    texts = dict(configs)
    if WEIGHTS not in pieces:
        weight_map = {key: name for name, piece in pieces.items() for key in piece}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        texts[INDEX] = json.dumps(index, indent=2, sort_keys=True) + "\n"

    with ExitStack() as stack, files.progress(total, "Writing") as bar:  # the stack publishes in reverse order
        for name, text in texts.items():
            staged = stack.enter_context(files.publishing(folder.url_of(name), folder.options))
            staged.write_text(text, encoding="utf-8")
        for name, piece in pieces.items():
            staged = stack.enter_context(files.publishing(folder.url_of(name), folder.options))
            write_safetensors(piece, metadata, staged, bar)
        if INDEX in texts and not folder.names.isdisjoint(pieces):
            folder.remove([INDEX])
    folder.remove({WEIGHTS, INDEX} - {*pieces, *texts})
    folder.remove([name for name in folder.names if _PIECE.fullmatch(name) and name not in pieces])
