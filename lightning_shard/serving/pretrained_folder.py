"""Writing a checkpoint's weights as a Hugging Face folder.

Note [A folder always has one whole set of weights]
A reader opens `model.safetensors` if there is one, and otherwise the pieces that the index lists. New pieces get names
that the folder does not have yet. The index, or the single file, then replaces the earlier one in one step, and only
after that are the earlier weights removed. So wherever a write stops, a reader gets one set or the other.
"""

from __future__ import annotations

import json
import os
import posixpath
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from lightning_shard.checkpoint import files, listing, staging
from lightning_shard.checkpoint.files import Location, Saved, StorageOptions
from lightning_shard.checkpoint.format import METADATA, CheckpointError
from lightning_shard.checkpoint.mismatches import listed
from lightning_shard.checkpoint.pretrained import CONFIG, GENERATION_CONFIG, PRETRAINED, Description, prefix_of
from lightning_shard.checkpoint.safetensors_reader import INDEX, WEIGHTS
from lightning_shard.serving.safetensors_writer import Tensors, check_storable, write_safetensors

_PIECE = re.compile(r"model(\.safetensors|-v\d+)?-\d+-of-\d+\.safetensors")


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

    def write_text(self, name: str, text: str) -> None:
        with files.publishing(self.url_of(name), self.options) as staged:
            staged.write_text(text, encoding="utf-8")

    def remove(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            with suppress(FileNotFoundError):
                self._store.rm_file(posixpath.join(self._path, name))


def write_folder(
    saved: Saved, location: Location, piece_bytes: int, module: str | None, options: StorageOptions
) -> None:
    """Replaces the folder's weights and, if the checkpoint has them, its configs. Its other files stay."""
    try:
        folder = _Folder(location, options)
        if module is None:
            module = _choose_module(saved, has_config=CONFIG in folder.names)
        description = saved.contents.get(PRETRAINED, {}).get(module, Description(files={}, tied=[]))
        tensors = _tensors_of(saved.state, module, description["tied"])
        check_storable(tensors)
        pieces = _cut_into_pieces(tensors, piece_bytes)
        names = _piece_names(len(pieces), taken=folder.names)
        _replace_weights(folder, dict(zip(names, pieces, strict=True)))
        for name in description["files"].keys() & {
            CONFIG,
            GENERATION_CONFIG,
        }:  # a checkpoint must not choose where to write
            folder.write_text(name, description["files"][name])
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


def _cut_into_pieces(tensors: Tensors, piece_bytes: int) -> Sequence[Tensors]:
    """The format cannot cut a tensor, so one that is too large gets a piece of its own."""
    pieces: list[dict] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if pieces[-1] and size + tensor.nbytes > piece_bytes:
            pieces.append({})
            size = 0
        pieces[-1][key] = tensor
        size += tensor.nbytes
    return pieces


def _piece_names(count: int, taken: set[str]) -> list[str]:
    if count == 1:
        return [WEIGHTS]
    endings = [f"-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    stem = "model"
    version = 1
    while any(stem + ending in taken for ending in endings):
        version += 1
        stem = f"model-v{version}"
    return [stem + ending for ending in endings]


def _replace_weights(folder: _Folder, pieces: Mapping[str, Tensors]) -> None:
    """See Note [A folder always has one whole set of weights]."""
    folder.remove(name for name in folder.names if staging.is_staging(name) and staging.has_lost_its_process(name))
    total = sum(tensor.nbytes for piece in pieces.values() for tensor in piece.values())
    try:
        with files.progress(total, "Writing") as bar:
            for name, piece in pieces.items():
                with files.publishing(folder.url_of(name), folder.options) as staged:
                    write_safetensors(piece, {"format": "pt"}, staged, bar)
    except BaseException:
        with suppress(OSError):
            folder.remove(pieces.keys() - {WEIGHTS})  # which no index lists, and which may have filled the disk
        raise

    if WEIGHTS in pieces:
        folder.remove(folder.names & {INDEX})
    else:
        weight_map = {key: name for name, piece in pieces.items() for key in piece}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        folder.write_text(INDEX, json.dumps(index, indent=2, sort_keys=True) + "\n")
        folder.remove(folder.names & {WEIGHTS})
    folder.remove(filter(_PIECE.fullmatch, folder.names))
