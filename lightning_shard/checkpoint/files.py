"""Opening any kind of checkpoint at any URL, and publishing a finished file."""

from __future__ import annotations

import os
import pickle
import tempfile
import zipfile
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import urlsplit

import safetensors
import torch
from fsspec import AbstractFileSystem
from fsspec.callbacks import TqdmCallback
from fsspec.core import split_protocol, url_to_fs
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor
from tqdm import tqdm

from lightning_shard.checkpoint import contents, local, renames, safetensors_reader, staging, stores
from lightning_shard.checkpoint.destinations import destination_for, local_path
from lightning_shard.checkpoint.format import METADATA, CheckpointError, StorageOptions, token_in
from lightning_shard.checkpoint.reader import Reader, StoredTensor
from lightning_shard.checkpoint.safetensors_reader import INDEX, WEIGHTS, path_in
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.mesh import Mesh

Location = str | os.PathLike[str]  # a path or an fsspec URL
Bar: TypeAlias = tqdm

# Keys that this package adds to the dict in an ordinary file. Lightning ignores them.
NAMES = "lightning_shard.names"  # the names of the tables and of each optimizer's parameters
PLAN = "lightning_shard.plan"  # the plan and its fingerprint
LOADERS_BY_RANK = "lightning_shard.loaders"  # the states of the ranks' stateful loaders
QUANTIZED = "lightning_shard.quantized"  # the index of a quantized file
CHANGES = "lightning_shard.changes"  # the index of a file of changes

_ZIP_START = b"PK\x03\x04"  # before 1.6, torch wrote a plain pickle instead
_BLOCK_BYTES = 128 << 20  # several chunks, since one that straddles two blocks is read twice
_BAR = {"unit": "B", "unit_scale": True, "unit_divisor": 1024, "leave": False, "delay": 2}  # none for short work


@dataclass
class Saved:
    """An open checkpoint. Its tensors are `StoredTensor`s or mapped from a file, so they take no memory yet."""

    contents: dict[str, Any]
    tables: list[str] | None = None  # their keys in the state dict. None if the checkpoint does not say
    parameters: list[list[str]] = field(default_factory=list)  # each optimizer's, where the checkpoint says
    reader: Reader | None = None
    is_pretrained: bool = False  # from Hugging Face, so its names are those of some module inside the model

    @property
    def state(self) -> dict[str, Any]:
        return self.contents["state_dict"]


def progress(total: int, description: str) -> Bar:
    """A bar that counts bytes."""
    return tqdm(total=total, desc=description, **_BAR)


def identity(value: object) -> object:
    """A key that is equal for the entries of a state dict that are one tensor, as tied weights are."""
    if isinstance(value, StoredTensor):
        return value.key
    if isinstance(value, Tensor) and value.layout == torch.strided and value.numel():
        return value.data_ptr(), value.shape, value.stride()
    return id(value)


@contextmanager
def naming_errors(action: str) -> Iterator[None]:
    """A store's client has error classes of its own, and its messages seldom say which file was meant."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"Cannot {action}: {type(error).__name__}: {error}") from error


def is_web_address(path: Location) -> bool:
    return split_protocol(os.fspath(path))[0] in ("http", "https")


def _plain_name(path: Location) -> str:
    """Without a web address's query, and without the stores that a chained URL names after the file."""
    if is_web_address(path):
        return urlsplit(os.fspath(path)).path
    return str(local_path(path) or os.fspath(path).partition("::")[0])


def file_system(path: Location, storage_options: StorageOptions) -> tuple[AbstractFileSystem, str]:
    """fsspec's `url_to_fs`, with the options for a URL, and without the listings that it has cached."""
    if (file := local_path(path)) is not None:
        return LocalFileSystem(), str(file)
    url = os.fspath(path)
    options = dict(storage_options or {})
    if is_web_address(url):  # use the environment's proxy, and leave a signed query as it is
        options = {"client_kwargs": {"trust_env": True}, "encoded": "%" in url} | options
    store, inner_path = url_to_fs(url, **options)
    store.invalidate_cache()
    return store, inner_path


def is_directory(path: Location, storage_options: StorageOptions) -> bool:
    if is_web_address(path):  # where any page with links passes for a directory
        return False
    with naming_errors(f"read {path}"):
        return destination_for(path, storage_options).is_directory()


def find(path: Location, storage_options: StorageOptions, channel: Channel) -> tuple[str, Reader | None]:
    """Rank 0's path, since a name with a metric in it can differ by rank, and a reader if it is a directory."""
    with channel.raising_on_all("the checkpoint to be found"):
        is_sharded = channel.mesh.rank == 0 and is_directory(path, storage_options)
    name, is_sharded = channel.broadcast_object("the checkpoint's path", (os.fspath(path), is_sharded))
    reader = Reader(name, channel, storage_options) if is_sharded else None
    return name, reader


@contextmanager
def opened(
    path: Location, weights_only: bool | None, storage_options: StorageOptions, channel: Channel | None = None
) -> Iterator[Saved]:
    """Any checkpoint with float weights, or a Hugging Face folder. With a `channel` it is a collective."""
    channel = channel or Channel(Mesh())
    with channel.raising_on_all("the checkpoint to be found"):
        entry = safetensors_entry(path, storage_options) if channel.mesh.rank == 0 else None
    path, entry = channel.broadcast_object("the checkpoint's path", (os.fspath(path), entry))
    reader = None
    if entry is None:
        path, reader = find(path, storage_options, channel)
    try:
        with channel.raising_on_all("the other ranks to read the checkpoint"):
            if entry is not None:
                saved = _from_safetensors(path, entry, storage_options)
            elif reader is not None:
                saved = from_reader(reader, weights_only)
            else:
                saved = from_file(path, weights_only, storage_options, channel.mesh)
        yield saved
    finally:
        if reader is not None:
            reader.close()


def safetensors_entry(path: Location, storage_options: StorageOptions) -> str | None:
    """The safetensors file or index to open in the folder `path`. It is "" if `path` is one itself, or else None."""
    name = _plain_name(path)
    if is_web_address(path):
        may_be_folder = not name.endswith((".ckpt", ".safetensors", ".json"))
    else:
        may_be_folder = is_directory(path, storage_options)
    if not may_be_folder:
        return "" if name.endswith((".safetensors", ".json")) else None
    with naming_errors(f"read {path}"):
        store, folder = file_system(path, storage_options)
        for entry in (METADATA, WEIGHTS, INDEX):  # `from_pretrained`, too, prefers the single file
            with suppress(FileNotFoundError):
                store.info(path_in(folder, entry))
                return None if entry == METADATA else entry
    return None


def _from_safetensors(path: Location, entry: str, storage_options: StorageOptions) -> Saved:
    is_index = (entry or _plain_name(path)).endswith(".json")
    with naming_errors(f"load {path}"):
        store, file = file_system(path, storage_options)
        if entry:
            file = path_in(file, entry)
        open_tensors = safetensors_reader.open_index if is_index else safetensors_reader.open_file
        state, metadata = open_tensors(store, file)
    _refuse_serving_files(path, metadata)
    is_pretrained = bool(entry) or is_index or metadata.get("format") == "pt"  # as transformers marks its files
    return Saved({"state_dict": state}, is_pretrained=is_pretrained)


def _refuse_serving_files(path: Location, keys: Container[str]) -> None:
    if QUANTIZED in keys:
        raise ValueError(f"{path} is quantized, and only `load_quantized` reads it. Use the checkpoint it was made of.")
    if CHANGES in keys:
        raise ValueError(f"{path} holds only changes, and only `apply_changes` reads it. Use a whole checkpoint.")


def from_reader(reader: Reader, weights_only: bool | None) -> Saved:
    loaded = contents.load(reader, weights_only)
    table_keys = set(reader.manifest["tables"])
    tables = [
        name
        for name, value in loaded.get("state_dict", {}).items()
        if isinstance(value, StoredTensor) and value.key in table_keys
    ]
    return Saved(loaded, tables, reader.manifest["parameters"], reader)


def from_file(
    path: Location, weights_only: bool | None, storage_options: StorageOptions, mesh: Mesh | None = None
) -> Saved:
    loaded = load_file(path, weights_only, storage_options, mesh)
    _refuse_serving_files(path, loaded)
    return Saved(loaded, **loaded.pop(NAMES, {}))


def load_file(
    path: Location, weights_only: bool | None, storage_options: StorageOptions, mesh: Mesh | None = None
) -> dict[str, Any]:
    """A checkpoint dict whose tensors are mapped. A remote file is downloaded first, so that it can be mapped.

    The ranks of a `mesh` share the work of finding damage, so the caller must raise one rank's error on all.
    """
    with naming_errors(f"load {path}"), _downloaded(path, storage_options) as file:
        if file.suffix == ".safetensors":
            with safetensors.safe_open(file, "pt") as stream:
                state = {key: stream.get_tensor(key) for key in stream.keys()}  # noqa: SIM118
                index = {key: text for key, text in (stream.metadata() or {}).items() if key in (QUANTIZED, CHANGES)}
            return {"state_dict": state} | index
        loaded = _unpickle(file, path, weights_only, mesh or Mesh())
    if not isinstance(loaded, dict) or not isinstance(loaded.get("state_dict"), dict):
        raise CheckpointError(f"{path} is not a Lightning checkpoint: it has no 'state_dict'.")
    return loaded


def load_torch_file(path: Location, weights_only: bool | None, storage_options: StorageOptions, mesh: Mesh) -> object:
    """Like `load_file`, for whatever `torch.save` has written."""
    with naming_errors(f"load {path}"), _downloaded(path, storage_options) as file:
        return _unpickle(file, path, weights_only, mesh)


def _unpickle(file: Path, path: Location, weights_only: bool | None, mesh: Mesh) -> object:
    """`path` is where `file` came from."""
    with file.open("rb") as stream:
        start = stream.read(40)
    if not start.startswith((_ZIP_START, pickle.PROTO)):  # the unpickler would take text for opcodes
        found = f"it starts with {start!r}" if start else "it is empty"
        raise CheckpointError(
            f"{path} is no checkpoint: {found}. Name a checkpoint directory, a file from `torch.save`, or one that "
            "ends in .safetensors."
        )
    can_map = False
    if start.startswith(_ZIP_START):
        members = check_zip_checksums(file, os.fspath(path), mesh)
        can_map = all(member.compress_type == zipfile.ZIP_STORED for member in members)  # torch maps without unpacking
    try:
        return torch.load(file, map_location="cpu", weights_only=weights_only, mmap=can_map)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is no checkpoint, or holds objects whose loading could run code. If you trust it, pass "
            f"weights_only=False. Before Lightning 2.6, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 to resume. {error}"
        ) from error


def check_zip_checksums(file: Path, name: str, mesh: Mesh) -> list[zipfile.ZipInfo]:
    """Check this rank's share of the CRC-32s that `torch.load` ignores. Returns all the archive's members."""
    try:
        with zipfile.ZipFile(file) as archive:
            # After `torch.serialization.set_crc32_options(False)`, torch writes 0 in place of each checksum.
            members = [member for member in archive.infolist() if member.CRC]
            members.sort(key=lambda member: member.file_size)  # so that the ranks get about as many bytes each
            for member in members[mesh.rank :: mesh.size]:
                with archive.open(member) as stream:
                    while stream.read(1 << 20):  # zipfile compares the checksum at the member's end
                        pass
            return archive.infolist()
    except zipfile.BadZipFile as error:
        raise CheckpointError(
            f"The checkpoint file {name} is damaged: {error}. If you edited it in place, write it anew with "
            "`torch.save`."
        ) from error


@contextmanager
def _downloaded(path: Location, storage_options: StorageOptions) -> Iterator[Path]:
    if (file := local_path(path)) is not None:
        yield file
        return
    store, name = file_system(path, storage_options)
    suffix = Path(_plain_name(path)).suffix
    with tempfile.TemporaryDirectory() as folder, TqdmCallback(_BAR | {"desc": "Downloading"}) as bar:
        file = Path(folder, "checkpoint").with_suffix(suffix)
        store.get_file(name, str(file), callback=bar)
        yield file  # a mapping outlives the file's name


def check_target(file: Location, storage_options: StorageOptions, example: str) -> None:
    if is_directory(file, storage_options):
        raise IsADirectoryError(f"{file} is a directory. Name a file to write, such as {example}.")
    name = Path(file).name
    if name == METADATA or token_in(name):
        raise ValueError(
            f"{file} is named as a part of a checkpoint, which it would damage. Use a name like {example}."
        )


@contextmanager
def publishing(file: Location, storage_options: StorageOptions, token: str | None = None) -> Iterator[Path]:
    """Gives a local name to write to. If all goes well, that file then replaces `file` in one step.

    With the `token` of a prepared `Destination`, a later save can clear what a killed upload leaves.
    """
    target = local_path(file)
    if target is None:
        with tempfile.TemporaryDirectory() as folder:
            staged = Path(folder, "export")
            yield staged
            with naming_errors(f"write {file}"):
                _upload(staged, file, storage_options, token or staging.token_of(staging.new_name()))
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    staged = staging.beside(target)
    try:
        yield staged
        local.commit_file(staged, target)
    finally:
        renames.delete(staged)


def _upload(source: Path, url: Location, storage_options: StorageOptions, token: str) -> None:
    store, path = url_to_fs(os.fspath(url), **(storage_options or {}))
    staged = stores.staged_path(path, token)
    with TqdmCallback(_BAR | {"desc": "Uploading"}) as bar:
        stores.replace_file(store, path, staged, lambda own, name: own.put_file(str(source), name, callback=bar))


def blocks(matrix: Tensor | StoredTensor, bar: Bar | None = None, size: int | None = None) -> Iterator[range]:
    """Ranges of rows that are small enough to hold in memory. The bar advances once the caller is done with each."""
    row_count = matrix.shape[0]
    row_bytes = matrix.shape[1:].numel() * matrix.dtype.itemsize
    height = max(1, (size or _BLOCK_BYTES) // max(1, row_bytes))
    for start in range(0, row_count, height):
        rows = range(start, min(start + height, row_count))
        yield rows
        if bar is not None:
            bar.update(len(rows) * row_bytes)
