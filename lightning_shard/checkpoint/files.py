"""Opening any kind of checkpoint at any URL, and publishing a finished file."""

from __future__ import annotations

import os
import pickle
import tempfile
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import urlsplit

import safetensors
import torch
from fsspec.callbacks import TqdmCallback
from fsspec.core import split_protocol, url_to_fs
from torch import Tensor
from tqdm import tqdm

from lightning_shard.checkpoint import contents, stores
from lightning_shard.checkpoint.destinations import destination_for, local_path
from lightning_shard.checkpoint.format import METADATA, CheckpointError, token_in
from lightning_shard.checkpoint.local import move_file, remove, staging_for
from lightning_shard.checkpoint.reader import Reader, StoredTensor
from lightning_shard.comm.channel import Channel

Location = str | os.PathLike[str]  # a path or an fsspec URL
Bar: TypeAlias = tqdm
StorageOptions = Mapping[str, Any] | None
NAMES = "lightning_shard.names"  # a consolidated file's key for what the manifest knew: the tables and the parameters
PLAN = "lightning_shard.plan"  # a full checkpoint's key for its plan and that plan's fingerprint
LOADERS_BY_RANK = "lightning_shard.loaders"  # and for the states of the ranks' stateful loaders
QUANTIZED = "lightning_shard.quantized"  # a quantized file's key for its index
_TORCH_STARTS = (b"PK\x03\x04", pickle.PROTO)  # of a zip archive, and of the pickle that torch wrote before 1.6
_BLOCK_BYTES = 128 << 20  # several chunks, since one that straddles two blocks is read twice
_BAR = {"unit": "B", "unit_scale": True, "unit_divisor": 1024, "leave": False, "delay": 2}  # none for short work


@dataclass
class Saved:
    """An open checkpoint. Its tensors are `StoredTensor`s or mapped from a file, so they take no memory yet."""

    contents: dict[str, Any]
    tables: list[str] | None = None  # their keys in the state dict. None if the checkpoint does not say
    parameters: list[list[str]] = field(default_factory=list)  # each optimizer's, where the checkpoint says
    reader: Reader | None = None

    @property
    def state(self) -> dict[str, Any]:
        return self.contents["state_dict"]


def progress(total: int, description: str) -> Bar:
    """A bar that counts bytes."""
    return tqdm(total=total, desc=description, **_BAR)


def identity(value: Any) -> Any:
    """Equal for the entries of a state dict that are one tensor, as tied weights are."""
    if isinstance(value, StoredTensor):
        return value.key
    has_memory = isinstance(value, Tensor) and value.layout == torch.strided and value.numel()
    return (value.data_ptr(), value.shape, value.stride()) if has_memory else id(value)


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


def is_directory(path: Location, storage_options: StorageOptions) -> bool:
    if is_web_address(path):  # where any page with links passes for a directory
        return False
    with naming_errors(f"read {path}"):
        return destination_for(path, storage_options).is_directory()


def find(path: Location, storage_options: StorageOptions, channel: Channel | None) -> tuple[str, Reader | None]:
    """Rank 0's path, since a name with a metric in it can differ by rank, and a reader if it is a directory."""
    with channel.raising_on_all("the checkpoint to be found") if channel else nullcontext():
        found = (os.fspath(path), (not channel or channel.mesh.rank == 0) and is_directory(path, storage_options))
    name, is_sharded = channel.broadcast_object("the checkpoint's path", found) if channel else found
    return name, Reader(name, channel, storage_options) if is_sharded else None


@contextmanager
def opened(
    path: Location, weights_only: bool | None, storage_options: StorageOptions, channel: Channel | None = None
) -> Iterator[Saved]:
    """A directory, a .ckpt or a .safetensors, with float weights. With a `channel` it is a collective."""
    path, reader = find(path, storage_options, channel)
    try:
        with channel.raising_on_all("the other ranks to read the checkpoint") if channel else nullcontext():
            saved = from_reader(reader, weights_only) if reader else from_file(path, weights_only, storage_options)
        yield saved
    finally:
        if reader is not None:
            reader.close()


def from_reader(reader: Reader, weights_only: bool | None) -> Saved:
    loaded, keys = contents.load(reader, weights_only), set(reader.manifest["tables"])
    tables = [name for name, x in loaded.get("state_dict", {}).items() if isinstance(x, StoredTensor) and x.key in keys]
    return Saved(loaded, tables, reader.manifest["parameters"], reader)


def from_file(path: Location, weights_only: bool | None, storage_options: StorageOptions) -> Saved:
    loaded = load_file(path, weights_only, storage_options)
    if QUANTIZED in loaded:
        raise ValueError(f"{path} is quantized, and only `load_quantized` reads it. Use the checkpoint it was made of.")
    return Saved(loaded, **loaded.pop(NAMES, {}))


def load_file(path: Location, weights_only: bool | None, storage_options: StorageOptions) -> dict[str, Any]:
    """A checkpoint dict whose tensors are mapped. A remote file is downloaded first, for that."""
    with naming_errors(f"load {path}"), _downloaded(path, storage_options) as file:
        if file.suffix == ".safetensors":
            with safetensors.safe_open(file, "pt") as stream:
                state = {key: stream.get_tensor(key) for key in stream.keys()}  # noqa: SIM118
                index = {key: text for key, text in (stream.metadata() or {}).items() if key == QUANTIZED}
            return {"state_dict": state} | index
        loaded = _unpickle(file, path, weights_only)
    if not isinstance(loaded, dict) or not isinstance(loaded.get("state_dict"), dict):
        raise CheckpointError(f"{path} is not a Lightning checkpoint: it has no 'state_dict'.")
    return loaded


def _unpickle(file: Path, path: Location, weights_only: bool | None) -> Any:
    """`path` is where `file` came from."""
    with file.open("rb") as stream:
        start = stream.read(40)
    if not start.startswith(_TORCH_STARTS):  # the unpickler would take text for opcodes, and fail in any way
        found = f"it starts with {start!r}" if start else "it is empty"
        raise CheckpointError(
            f"{path} is no checkpoint: {found}. Name a checkpoint directory, a file from `torch.save`, or one that "
            "ends in .safetensors."
        )
    try:
        return torch.load(file, map_location="cpu", weights_only=weights_only, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is no checkpoint, or holds objects whose loading could run code. If you trust it, pass "
            f"weights_only=False. Before Lightning 2.6, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 to resume. {error}"
        ) from error


@contextmanager
def _downloaded(path: Location, storage_options: StorageOptions) -> Iterator[Path]:
    if (local := local_path(path)) is not None:
        yield local
        return
    url, options = os.fspath(path), dict(storage_options or {})
    if is_web := is_web_address(url):  # through the environment's proxy, and with a signed query left as it is
        options = {"client_kwargs": {"trust_env": True}, "encoded": "%" in url} | options
    store, name = url_to_fs(url, **options)
    with tempfile.TemporaryDirectory() as folder, TqdmCallback(_BAR | {"desc": "Downloading"}) as bar:
        file = Path(folder, "checkpoint").with_suffix(Path(urlsplit(url).path if is_web else name).suffix)
        store.invalidate_cache()  # another process may have replaced it
        store.get_file(name, str(file), callback=bar)
        yield file  # a mapping outlives the file's name


def check_target(file: Location, storage_options: StorageOptions, example: str) -> None:
    if is_directory(file, storage_options):
        raise IsADirectoryError(f"{file} is a directory. Name a file to write, such as {example}.")
    if (name := Path(file).name) == METADATA or token_in(name):
        raise ValueError(
            f"{file} is named as a part of a checkpoint, which it would damage. Use a name like {example}."
        )


@contextmanager
def publishing(file: Location, storage_options: StorageOptions) -> Iterator[Path]:
    """Gives a local name to write to. If all goes well, that file then replaces `file`."""
    if (local := local_path(file)) is None:
        with tempfile.TemporaryDirectory() as folder:
            yield (staged := Path(folder, "export"))
            with naming_errors(f"write {file}"):
                _upload(staged, file, storage_options)
        return
    local.parent.mkdir(parents=True, exist_ok=True)
    staged = staging_for(local)
    try:
        yield staged
        with staged.open("rb") as stream:
            os.fsync(stream.fileno())
        if not local.is_symlink() and (local / METADATA).is_file():
            _replace_checkpoint_directory(staged, local)
        else:
            move_file(staged, local)
    finally:
        staged.unlink(missing_ok=True)


def _replace_checkpoint_directory(file: Path, directory: Path) -> None:
    """A file cannot be renamed over a directory, so the old checkpoint moves aside until the new one is in place."""
    aside = directory.rename(directory.with_name(f".{directory.name}.replaced"))
    try:
        move_file(file, directory)
    except OSError:
        aside.rename(directory)
        raise
    remove(aside)


def _upload(staged: Path, file: Location, storage_options: StorageOptions) -> None:
    store, name = url_to_fs(os.fspath(file), **(storage_options or {}))
    with TqdmCallback(_BAR | {"desc": "Uploading"}) as bar:
        partial = f"{name}.{uuid.uuid4().hex[:12]}.partial"
        stores.replace_file(store, name, partial, lambda own, path: own.put_file(str(staged), path, callback=bar))


def blocks(matrix: Any, bar: Bar | None = None) -> Iterator[range]:
    """Stretches of rows that are small enough to hold. Each moves the bar on once it has been dealt with."""
    count, row_bytes = matrix.shape[0], matrix.shape[1:].numel() * matrix.dtype.itemsize
    height = max(1, _BLOCK_BYTES // max(1, row_bytes))
    for start in range(0, count, height):
        yield (rows := range(start, min(start + height, count)))
        if bar is not None:
            bar.update(len(rows) * row_bytes)
