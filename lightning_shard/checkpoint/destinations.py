"""Where a checkpoint's files are kept. To add a place, implement `Destination` and choose it in `destination_for`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, Protocol

from fsspec.core import split_protocol

from lightning_shard.checkpoint.format import StorageOptions
from lightning_shard.checkpoint.local import LocalDirectory
from lightning_shard.checkpoint.remote import RemoteDirectory


class Destination(Protocol):
    """The path or URL of one checkpoint. Rank 0's is pickled to the other ranks, and `str` names it in errors.

    A save calls `prepare`, then `create` or `share` for each file, then `commit`, and in any case `clean_up`.
    """

    token: str  # new for every instance, and part of the names of the data files that it writes
    options: StorageOptions
    request_bytes: int  # how many bytes could be read in the time that it takes to begin a read

    def with_options(self, options: StorageOptions) -> Destination:
        """The same path and token, with other credentials."""

    def prepare(self) -> None:
        """On rank 0, before any rank writes. Refuses a directory of other files, and clears what killed saves left."""

    def prepare_file(self) -> None:
        """Instead of `prepare`, for a checkpoint that is one ordinary file."""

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
        """On rank 0, whether or not the save succeeded. Deletes the files that no checkpoint uses."""

    def remove(self) -> None:
        """Delete the checkpoint, so that no half of it ever passes for a whole one."""

    def is_directory(self) -> bool:
        """False for an ordinary checkpoint file, and for a path that does not exist."""

    def saved_at(self) -> float | None:
        """The time of the commit. None if it is missing or unfinished, and 0 for a directory of other files."""

    def resolved(self) -> Destination:
        """The checkpoint that a link such as last.ckpt names now."""

    def open(self, name: str) -> BinaryIO:
        """A committed file, which can seek. Raises FileNotFoundError."""

    def manifest_text(self) -> bytes:
        """The JSON in `.metadata`. Raises CheckpointError if that is missing or damaged."""


def local_path(path: str | os.PathLike[str]) -> Path | None:
    """The absolute path, or None for a remote URL."""
    protocol, rest = split_protocol(os.fspath(path))
    if protocol not in (None, "file", "local"):
        return None
    return Path(os.path.abspath(os.path.expanduser(rest)))


def destination_for(path: str | os.PathLike[str], storage_options: StorageOptions = None) -> Destination:
    """`storage_options` go to the fsspec back end of a URL. A local path has no use for them."""
    directory = local_path(path)
    if directory is None:
        return RemoteDirectory(os.fspath(path), storage_options)
    return LocalDirectory(directory)
