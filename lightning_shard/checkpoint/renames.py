"""Replacing a local path in one step, with fallbacks for file systems that lack some kinds of rename."""

from __future__ import annotations

import ctypes
import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

_AT_FDCWD = -100  # from Linux's headers
_RENAME_EXCHANGE = 2


def move_file(file: Path, target: str | Path, directory: int | None = None) -> None:
    """Replace the file `target`, which is relative to the open `directory` if one is given."""
    try:
        os.replace(file, target, dst_dir_fd=directory)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOTSUP):
            raise
        # Some mounted buckets rename nothing. They show a file only once it is closed, so a copy is atomic there.
        opener = partial(os.open, mode=0o666, dir_fd=directory)
        with file.open("rb") as source, open(target, "wb", opener=opener) as copy:
            shutil.copyfileobj(source, copy)
        file.unlink()


def move_file_over_directory(file: Path, directory: Path) -> None:
    """`file` may be a link. The old directory may be left under the name `file`, for the caller to delete."""
    if not exchange(file, directory):
        with setting_aside(directory):
            move_file(file, directory)


def exchange(first: Path, second: Path) -> bool:
    """Swap two names, which is the only atomic way to replace a file by a directory or the reverse.

    Returns False where that is not supported, as on NFS and macOS.
    """
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


@contextmanager
def setting_aside(path: Path) -> Iterator[None]:
    """Free the name `path` for its replacement. What it held comes back after an error, and is otherwise deleted."""
    aside = aside_of(path)
    delete(aside)  # a killed save may have left one, which is older than `path`
    path.rename(aside)
    try:
        yield
    except OSError:
        aside.rename(path)
        raise
    delete(aside)


def aside_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.replaced")


def name_before_aside(name: str) -> str:
    """The inverse of `aside_of`. Any other name is returned as it is."""
    if name.startswith(".") and name.endswith(".replaced"):
        return name.removeprefix(".").removesuffix(".replaced")
    return name


def delete(path: Path) -> None:
    """Delete a file, a link or a directory, as far as that is possible. It raises nothing."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def opened_directory(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_directory(descriptor: int) -> None:
    """Make its entries durable."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # a mounted bucket has nothing to sync
            raise
