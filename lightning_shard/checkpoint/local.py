"""Publishing and removing local checkpoint directories, while other jobs may be doing the same.

Note [Atomic saves]
Every save writes into a hidden staging directory of its own, under file names that no other save uses. A new checkpoint
appears by renaming that directory. An existing one gains the new files and then has its `.metadata` replaced in one
step. A data file is deleted only once its save's staging directory has gone and the `.metadata`, read after that, does
not name it: nothing can commit it any more. So a path always opens as one whole checkpoint, and no lock is needed.
"""

from __future__ import annotations

import ctypes
import errno
import json
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import xxhash

from lightning_shard.checkpoint.format import METADATA, CheckpointError, not_a_checkpoint, unseal

# The checkpoint's name is left out: Lightning would take `.hpc_ckpt_3.ckpt.partial` for checkpoint 3.
_STAGING = re.compile(r"\.lightning-shard-(?P<host>\w+)-(?P<process>\d+)-(?P<token>\w+)\.partial")
_DATA = ".distcp"
_LONGEST_IDLE = 3600  # seconds without a write, after which a staging directory counts as abandoned
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_PID_NAMESPACE = Path("/proc/self/ns/pid")


def staging_for(path: Path) -> Path:
    """A name beside `path` that was never used, so that no host has cached a lookup of it."""
    return path.with_name(f".lightning-shard-{_host()}-{os.getpid()}-{uuid.uuid4().hex[:12]}.partial")


def token_of(staging: Path) -> str:
    return staging.stem.rpartition("-")[2]


def is_staging(name: str) -> bool:
    return _STAGING.fullmatch(name) is not None


def has_lost_its_process(staging_name: str) -> bool:
    """Known only on the host, and in the container, that ran it."""
    name = _STAGING.fullmatch(staging_name)
    assert name is not None
    return name["host"] == _host() and not psutil.pid_exists(int(name["process"]))


def saved_at(path: Path) -> float | None:
    try:
        if not path.is_dir():
            return path.stat().st_mtime
        if (path / METADATA).exists():
            return (path / METADATA).stat().st_mtime
        return None if all(file.suffix == _DATA for file in path.iterdir()) else 0.0
    except (FileNotFoundError, NotADirectoryError):
        return None


def manifest_text(path: Path) -> bytes:
    file = path / METADATA
    try:
        return unseal(file.read_bytes(), str(file))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise not_a_checkpoint(path) from None


def prepare(staging: Path, path: Path) -> None:
    if path.is_dir() and any(file.suffix != _DATA for file in path.iterdir()) and not (path / METADATA).exists():
        raise CheckpointError(f"{path} is a directory with other files in it. Give the checkpoint a path of its own.")
    staging.mkdir(parents=True)
    for other in _stagings(path.parent):  # now, since the new checkpoint may need their space
        with suppress(OSError):
            if _is_abandoned(other):
                remove(other)


def commit(staging: Path, path: Path) -> None:
    with _opened(staging) as directory:
        _sync(directory)
    if path.is_symlink() or path.is_file():  # a directory cannot be renamed over either
        _replace_file(staging, path)
    else:
        try:
            staging.rename(path)
        except OSError:  # there is a checkpoint already, or this is a mounted bucket, which renames no directory
            _move_into(staging, path)
    with _opened(path.parent) as directory:
        _sync(directory)


def clean_up(staging: Path, path: Path) -> None:
    """After a save, whether or not it succeeded. What cannot be deleted now is tried again by the next."""
    _delete(staging)
    with suppress(OSError, CheckpointError):
        files = [] if path.is_symlink() else [file for file in path.iterdir() if file.suffix == _DATA]
        under_way = set(map(token_of, _stagings(path.parent)))
        current = json.loads(manifest_text(path))["files"]
        for file in files:
            if file.name not in current and file.stem.rpartition("_")[2] not in under_way:
                file.unlink(missing_ok=True)


def remove(path: Path) -> None:
    """Remove a checkpoint so that no half of it is ever left under its name."""
    if path.is_symlink() or path.is_file():
        path.unlink(missing_ok=True)
        return
    try:
        _delete(path.rename(staging_for(path)))
    except FileNotFoundError:
        pass
    except OSError:  # a mounted bucket; without its `.metadata` the rest is no checkpoint
        (path / METADATA).unlink(missing_ok=True)
        shutil.rmtree(path)


def link(target: Path, path: Path) -> None:
    """Make `path` name the checkpoint `target`. Where there are no symbolic links, it becomes a copy."""
    if os.path.abspath(target) == os.path.abspath(path):
        return
    staging = staging_for(path)
    try:
        try:
            os.symlink(os.path.relpath(target, path.parent), staging)
        except OSError:
            staging.mkdir()
            for file in target.iterdir():
                shutil.copyfile(file, staging / file.name)
            commit(staging, path)
        else:
            if path.is_dir() and not path.is_symlink():
                remove(path)
            staging.replace(path)
    finally:
        clean_up(staging, path)


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _host() -> str:
    """The same only for processes that share their process ids. Hosts and containers may share a name and no ids."""
    marks = [socket.gethostname()]
    with suppress(OSError):  # only Linux has these
        marks.append(_BOOT_ID.read_text())
    with suppress(OSError):
        marks.append(str(_PID_NAMESPACE.stat().st_ino))
    return xxhash.xxh3_64_hexdigest(" ".join(marks).encode())


def _stagings(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if is_staging(path.name)]


def _is_abandoned(staging: Path) -> bool:
    """A wrong yes would fail that save with an error, and harm no checkpoint."""
    if has_lost_its_process(staging.name):
        return True
    written = max(path.lstat().st_mtime for path in (staging, *staging.glob("*")))
    return time.time() - written > _LONGEST_IDLE


def _move_into(staging: Path, path: Path) -> None:
    files = [file for file in staging.iterdir() if file.name != METADATA]
    path.mkdir(exist_ok=True)
    with _opened(path) as directory:  # by descriptor: another job may remove the path and save there anew meanwhile
        for file in files:
            move_file(file, file.name, directory)
        _sync(directory)
        move_file(staging / METADATA, METADATA, directory)
        _sync(directory)


def move_file(file: Path, target: str | Path, directory: int | None = None) -> None:
    """Replace `target` in one step. Some mounted buckets rename nothing, but show a file only once it is closed."""
    try:
        os.replace(file, target, dst_dir_fd=directory)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOTSUP):
            raise
        opener = partial(os.open, mode=0o666, dir_fd=directory)
        with file.open("rb") as source, open(target, "wb", opener=opener) as copy:
            shutil.copyfileobj(source, copy)
        file.unlink()


def _replace_file(directory: Path, file: Path) -> None:
    """Put a directory in a file's place, in one step where the file system can. The file takes the directory's name."""
    here, exchange = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is not None and rename(here, bytes(directory), here, bytes(file), exchange) == 0:
        return
    aside = file.replace(file.with_name(f".{file.name}.replaced"))
    try:
        commit(directory, file)
    except OSError:
        aside.rename(file)
        raise
    _delete(aside)


@contextmanager
def _opened(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(directory: int) -> None:
    try:
        os.fsync(directory)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # a mounted bucket has nothing to sync
            raise
