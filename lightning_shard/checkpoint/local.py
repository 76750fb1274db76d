"""Checkpoints on a local or mounted file system, where other jobs may be saving at the same time.

Note [Atomic saves]
Every save writes into a hidden staging directory of its own, under file names that no other save uses. A new checkpoint
appears by renaming that directory. An existing one gains the new files and then has its `.metadata` replaced in one
step. A data file is deleted only once its save's staging directory has gone and the `.metadata`, read after that, does
not name it: nothing can commit it any more. So a path always opens as one whole checkpoint, and no lock is needed.
"""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Self

from lightning_shard.checkpoint import renames, staging
from lightning_shard.checkpoint.format import (
    METADATA,
    CheckpointError,
    StorageOptions,
    not_a_checkpoint,
    other_files_in,
    unseal,
)

_DATA_SUFFIX = ".distcp"
_LONGEST_IDLE = 3600  # seconds without a write, after which a staging directory counts as abandoned


class LocalDirectory:
    """A `Destination`, where its methods are described."""

    options: StorageOptions = None
    request_bytes = 384 << 10  # 0.15 ms at 2.5 GB/s, as from the page cache

    def __init__(self, path: Path) -> None:
        self._path = path
        self._staging = staging.beside(path)
        self.token = staging.token_of(self._staging.name)

    def __str__(self) -> str:
        return str(self._path)

    def with_options(self, options: StorageOptions) -> Self:
        return self

    # Writing

    def prepare(self) -> None:
        if _is_foreign_directory(self._path):
            raise other_files_in(self)
        self._staging.mkdir(parents=True)
        for other in _stagings_in(self._path.parent):  # first, since the new checkpoint may need their space
            with suppress(OSError):
                if _is_abandoned(other):
                    remove(other)

    def prepare_file(self) -> None:
        self.prepare()

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        # It is missing on a host that does not share the file system. Rank 0 reports that before it commits.
        self._staging.mkdir(parents=True, exist_ok=True)
        with (self._staging / name).open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def share(self, source: object, old: str, new: str, size: int) -> None:
        if not isinstance(source, LocalDirectory) or (source._path / old).stat().st_size != size:
            raise FileNotFoundError(f"{source}/{old}")
        os.link(source._path / old, self._staging / new)

    def created_sizes(self, names: Iterable[str]) -> dict[str, int]:
        files = [self._staging / name for name in names]
        return {file.name: file.stat().st_size for file in files if file.exists()}

    def open_created(self, name: str) -> BinaryIO:
        stream = (self._staging / name).open("rb")
        # Drop the file from the page cache, which would hide damage on the disk. macOS lacks this call.
        with suppress(AttributeError, OSError):
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return stream

    def commit(self) -> None:
        with renames.opened_directory(self._staging) as directory:
            renames.sync_directory(directory)
        if not _is_file_or_link(self._path):
            self._move_directory()
        elif not renames.exchange(self._staging, self._path):
            with renames.setting_aside(self._path):
                self._move_directory()
        with renames.opened_directory(self._path.parent) as directory:
            renames.sync_directory(directory)

    def _move_directory(self) -> None:
        try:
            self._staging.rename(self._path)
        except OSError:  # there is a checkpoint already, or this is a mounted bucket, which renames no directory
            self._move_into()

    def _move_into(self) -> None:
        """Move the staged files into the checkpoint's directory, and `.metadata` last."""
        data_files = [file for file in self._staging.iterdir() if file.name != METADATA]
        self._path.mkdir(exist_ok=True)
        # Another job may remove the path and save there anew. A descriptor keeps our files out of its directory.
        with renames.opened_directory(self._path) as directory:
            for file in data_files:
                renames.move_file(file, file.name, directory)
            renames.sync_directory(directory)
            renames.move_file(self._staging / METADATA, METADATA, directory)
            renames.sync_directory(directory)

    def clean_up(self) -> None:
        """What cannot be deleted now is tried again by the next save."""
        renames.delete(self._staging)
        with suppress(OSError, CheckpointError):
            if self.saved_at() is not None:
                renames.delete(renames.aside_of(self._path))
            if not self._path.is_symlink():
                self._delete_unused_files()

    def _delete_unused_files(self) -> None:
        """The order of the three reads matters. See Note [Atomic saves]."""
        data_files = [file for file in self._path.iterdir() if file.suffix == _DATA_SUFFIX]
        tokens_under_way = {staging.token_of(other.name) for other in _stagings_in(self._path.parent)}
        committed = json.loads(self.manifest_text())["files"]
        for file in data_files:
            token = file.stem.rpartition("_")[2]
            if file.name not in committed and token not in tokens_under_way:
                file.unlink(missing_ok=True)

    def remove(self) -> None:
        remove(self._path)

    def link_to(self, target: Path) -> None:
        """Make this path a symbolic link to the checkpoint `target`, or a copy of it where there are no links."""
        if os.path.abspath(target) == str(self._path):
            return
        try:
            try:
                os.symlink(os.path.relpath(target, self._path.parent), self._staging)
            except OSError:
                self._copy(target)
            else:
                self._commit_link()
        finally:
            self.clean_up()

    def _commit_link(self) -> None:
        is_real_directory = self._path.is_dir() and not self._path.is_symlink()
        if not is_real_directory:
            self._staging.replace(self._path)
            return
        try:
            renames.move_file_over_directory(self._staging, self._path)
        except OSError:  # a mounted bucket renames no directory
            self.remove()
            self._staging.replace(self._path)

    def _copy(self, source: Path) -> None:
        if source.is_dir():
            self._staging.mkdir()
            for file in source.iterdir():
                shutil.copyfile(file, self._staging / file.name)
            self.commit()
        else:
            shutil.copyfile(source, self._staging)
            commit_file(self._staging, self._path)

    # Reading

    def is_directory(self) -> bool:
        return self._path.is_dir()

    def saved_at(self) -> float | None:
        try:
            if not self._path.is_dir():
                return self._path.stat().st_mtime
            if (self._path / METADATA).exists():
                return (self._path / METADATA).stat().st_mtime
            return 0.0 if _is_foreign_directory(self._path) else None
        except (FileNotFoundError, NotADirectoryError):
            return None

    def resolved(self) -> LocalDirectory:
        return LocalDirectory(self._path.resolve())

    def open(self, name: str) -> BinaryIO:
        return (self._path / name).open("rb")

    def manifest_text(self) -> bytes:
        file = self._path / METADATA
        try:
            return unseal(file.read_bytes(), str(file))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise not_a_checkpoint(self) from None


def commit_file(staged: Path, path: Path) -> None:
    """Let a finished file replace `path`, which may be a checkpoint directory. The caller then deletes `staged`."""
    with staged.open("rb") as stream:
        os.fsync(stream.fileno())
    if path.is_dir() and not path.is_symlink() and not _is_foreign_directory(path):
        renames.move_file_over_directory(staged, path)
    else:
        renames.move_file(staged, path)


def remove(path: Path) -> None:
    """Remove a checkpoint so that no half of it is ever left under its name."""
    if _is_file_or_link(path):
        path.unlink(missing_ok=True)
        return
    try:
        hidden = path.rename(staging.beside(path))
    except FileNotFoundError:
        return
    except OSError:  # a mounted bucket renames no directory. Without its `.metadata`, the rest is no checkpoint
        (path / METADATA).unlink(missing_ok=True)
        shutil.rmtree(path)
    else:
        renames.delete(hidden)


def _is_file_or_link(path: Path) -> bool:
    return path.is_symlink() or path.is_file()


def _is_foreign_directory(path: Path) -> bool:
    """Whether it is a directory that holds neither a checkpoint nor only the data files of an unfinished one."""
    if not path.is_dir():
        return False
    has_other_files = any(file.suffix != _DATA_SUFFIX for file in path.iterdir())
    return has_other_files and not (path / METADATA).exists()


def _stagings_in(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if staging.is_staging(path.name)]


def _is_abandoned(staged: Path) -> bool:
    """If it wrongly says yes, that save fails with an error, and no checkpoint is harmed."""
    if staging.has_lost_its_process(staged.name):
        return True
    last_write = max(path.lstat().st_mtime for path in (staged, *staged.glob("*")))
    return time.time() - last_write > _LONGEST_IDLE
