"""Where a checkpoint's files are kept. To add a place, implement `Destination` and choose it in `destination_for`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from fsspec.core import split_protocol

from lightning_shard.checkpoint import local
from lightning_shard.checkpoint.remote import RemoteDirectory


class Destination(Protocol):
    """One checkpoint's place. Rank 0's is pickled to the others, and `str` of it names it in errors."""

    token: str  # new for every instance, and part of the names of the data files that it writes
    options: Mapping[str, Any] | None  # fsspec's `storage_options`
    request_bytes: int  # how many bytes could be read in the time that it takes to begin a read

    def with_options(self, options: Mapping[str, Any] | None) -> Destination:
        """The same place and token."""

    def prepare(self) -> None:
        """On rank 0, before any rank writes."""

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A new file, which is durable when the context ends and invisible to readers until `commit`."""

    def share(self, source: Destination, old: str, new: str, size: int) -> None:
        """`create` a file from another checkpoint's without sending its bytes. Raises OSError if that cannot be done.

        The error is FileNotFoundError if the file has gone, has another size or is in another store.
        """

    def created_sizes(self, names: Iterable[str]) -> dict[str, int]:
        """The stored sizes of the ranks' new files, without those that this rank cannot see."""

    def open_created(self, name: str) -> BinaryIO:
        """A file from `create` or `share`, as the store holds it, before the commit. It can seek."""

    def commit(self) -> None:
        """On rank 0. Replaces what was there by the created files, in one step."""

    def clean_up(self) -> None:
        """On rank 0, whether or not the save succeeded."""

    def remove(self) -> None: ...

    def is_directory(self) -> bool:
        """As opposed to an ordinary checkpoint file, or nothing."""

    def saved_at(self) -> float | None:
        """When it was committed. None if there is nothing but what an unfinished save left; 0 for other files."""

    def resolved(self) -> Destination:
        """The checkpoint that a link such as last.ckpt names now."""

    def open(self, name: str) -> BinaryIO:
        """A committed file, which can seek. Raises FileNotFoundError."""

    def manifest_text(self) -> bytes: ...


class LocalDirectory:
    """On a local or mounted file system. See Note [Atomic saves]."""

    options: Mapping[str, Any] | None = None
    request_bytes = 384 << 10  # 0.15 ms at 2.5 GB/s, as from the page cache

    def __init__(self, path: Path) -> None:
        self._path, self._staging = path, local.staging_for(path)
        self.token = local.token_of(self._staging)

    def __str__(self) -> str:
        return str(self._path)

    def with_options(self, options: Mapping[str, Any] | None) -> Destination:
        return self

    def prepare(self) -> None:
        local.prepare(self._staging, self._path)

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        self._staging.mkdir(parents=True, exist_ok=True)  # on a host that does not share it, which rank 0 finds out
        with (self._staging / name).open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def share(self, source: Destination, old: str, new: str, size: int) -> None:
        if not isinstance(source, LocalDirectory) or (source._path / old).stat().st_size != size:
            raise FileNotFoundError(f"{source}/{old}")
        os.link(source._path / old, self._staging / new)

    def created_sizes(self, names: Iterable[str]) -> dict[str, int]:
        files = [self._staging / name for name in names]
        return {file.name: file.stat().st_size for file in files if file.exists()}

    def open_created(self, name: str) -> BinaryIO:
        stream = (self._staging / name).open("rb")
        with suppress(AttributeError, OSError):  # the page cache would hide damage on the disk. macOS lacks the call
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return stream

    def commit(self) -> None:
        local.commit(self._staging, self._path)

    def clean_up(self) -> None:
        local.clean_up(self._staging, self._path)

    def remove(self) -> None:
        local.remove(self._path)

    def is_directory(self) -> bool:
        return self._path.is_dir()

    def saved_at(self) -> float | None:
        return local.saved_at(self._path)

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
    """`storage_options` go to the fsspec back end of a URL. A local path has no use for them."""
    directory = local_path(path)
    return RemoteDirectory(os.fspath(path), storage_options) if directory is None else LocalDirectory(directory)
