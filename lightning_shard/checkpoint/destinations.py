"""Where a checkpoint's files are kept. To add a place, implement `Destination` and choose it in `destination_for`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from fsspec.core import split_protocol

from lightning_shard.checkpoint import local


class Destination(Protocol):
    """One checkpoint's place. Rank 0's is pickled to the others, and `str` of it names it in errors."""

    token: str  # new for every instance, and part of the names of the data files that it writes

    def prepare(self) -> None:
        """On rank 0, before any rank writes."""

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A new file, which is durable when the context ends and invisible to readers until `commit`."""

    def was_created(self, name: str) -> bool: ...

    def commit(self) -> None:
        """On rank 0. Replaces what was there by the created files, in one step."""

    def clean_up(self) -> None:
        """On rank 0, whether or not the save succeeded."""

    def remove(self) -> None: ...

    def resolved(self) -> Destination:
        """The checkpoint that a link such as last.ckpt names now."""

    def open(self, name: str) -> BinaryIO:
        """A committed file, which can seek. Raises FileNotFoundError."""

    def manifest_text(self) -> bytes: ...


class LocalDirectory:
    """On a local or mounted file system. See Note [Atomic saves]."""

    def __init__(self, path: Path) -> None:
        self._path, self._staging = path, local.staging_for(path)
        self.token = local.token_of(self._staging)

    def __str__(self) -> str:
        return str(self._path)

    def prepare(self) -> None:
        local.prepare(self._staging, self._path)

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        self._staging.mkdir(parents=True, exist_ok=True)  # on a host that does not share it, which `was_created` finds
        with (self._staging / name).open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def was_created(self, name: str) -> bool:
        return (self._staging / name).exists()

    def commit(self) -> None:
        local.commit(self._staging, self._path)

    def clean_up(self) -> None:
        local.clean_up(self._staging, self._path)

    def remove(self) -> None:
        local.remove(self._path)

    def resolved(self) -> Destination:
        return LocalDirectory(self._path.resolve())

    def open(self, name: str) -> BinaryIO:
        return (self._path / name).open("rb")

    def manifest_text(self) -> bytes:
        return local.manifest_text(self._path)


def local_path(path: str | os.PathLike[str]) -> Path | None:
    """None for a remote URL."""
    protocol, rest = split_protocol(os.fspath(path))
    return Path(os.path.abspath(os.path.expanduser(rest))) if protocol in (None, "file", "local") else None


def destination_for(path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> Destination:
    if (directory := local_path(path)) is None:
        raise ValueError(
            f"Cannot save a sharded checkpoint to {os.fspath(path)}: an atomic save needs a local or mounted file "
            "system. Save to one that all hosts share, and upload the directory afterwards."
        )
    return LocalDirectory(directory)
