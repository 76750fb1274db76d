"""Checkpoints at an fsspec URL. Retries and credentials are the back end's.

Note [The manifest is the commit]
An object store cannot rename, so ranks upload straight into the checkpoint's directory, under names that no other save
uses, and rank 0 then replaces `.metadata` in one put. A directory without it is no checkpoint.

While a save or a removal is under way, a marker object beside the directory names it. The marker plays the part of the
staging directory in Note [Atomic saves]: a data file is deleted only once its save's marker has gone and the
`.metadata`, read after that, does not name it.
"""

from __future__ import annotations

import copy
import io
import json
import os
import posixpath
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC
from pathlib import Path
from typing import Any, BinaryIO, Self, cast

from fsspec.core import url_to_fs

from lightning_shard.checkpoint import local, stores
from lightning_shard.checkpoint.format import METADATA, CheckpointError, data_file, not_a_checkpoint, token_in, unseal

# Seconds after which another host's marker counts as abandoned. An upload shows no progress until it is complete.
_LONGEST_SAVE = 24 * 3600
_LONGEST_COPY_WAIT = 60.0  # seconds that one rank's save waits for pending copies, in all
_COPY_POLL = 0.25  # seconds


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Back ends also raise their clients' own classes, as for a refused connection."""
    try:
        yield
    except (OSError, CheckpointError):
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


class RemoteDirectory:
    """A `Destination`. It holds no connection, so it can be pickled."""

    request_bytes = 1 << 20  # 10 ms at 100 MB/s

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._url, self.options = url.rstrip("/"), options
        self._path: str = url_to_fs(self._url, **(options or {}))[1]
        self._folder = posixpath.dirname(self._path)
        marker = local.staging_for(Path("any"))
        self._marker, self.token = posixpath.join(self._folder, marker.name), local.token_of(marker)
        self._sizes: dict[str, int] | None = None  # of the files, from one listing
        self._manifest = b""
        self._is_marked = self._is_in_doubt = False
        self._copy_wait = 0.0  # seconds so far

    def __str__(self) -> str:
        return self._url

    def with_options(self, options: Mapping[str, Any] | None) -> Self:
        twin = copy.copy(self)
        twin.options = options
        return twin

    @property
    def _store(self) -> Any:
        """fsspec keeps the instance. Its cached listings would hide what other ranks and jobs have done."""
        store = url_to_fs(self._url, **(self.options or {}))[0]
        store.invalidate_cache()
        return store

    def _file(self, name: str) -> str:
        return f"{self._path}/{name}"

    def _list(self, directory: str) -> dict[str, dict[str, Any]]:
        try:
            entries = self._store.ls(directory, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        paths = {entry["name"].rstrip("/"): entry for entry in entries}
        return {posixpath.basename(path): entry for path, entry in paths.items() if path != directory}

    def _kind(self, path: str) -> str | None:
        """Unlike `exists` and `isfile`, it does not take a refused request for a missing file."""
        try:
            return self._store.info(path)["type"]
        except (FileNotFoundError, NotADirectoryError):
            return None

    # Writing

    @_as_os_errors()
    def probe(self) -> None:
        """Raise now if a save here would be refused."""
        self._mark(self._folder)
        self._store.rm_file(self._marker)

    def _mark(self, directory: str) -> None:
        if not self._folder:
            raise CheckpointError(f"{self} is a whole bucket. Give the checkpoint a name in it.")
        store, top = self._store, self._path.lstrip("/").partition("/")[0]
        if store.exists(store.root_marker + top):  # or `makedirs` would create a mistyped bucket
            store.makedirs(directory, exist_ok=True)
        store.pipe_file(self._marker, posixpath.basename(self._path).encode())
        self._is_marked = True

    @_as_os_errors()
    def prepare(self) -> None:
        names = self._list(self._path)
        if METADATA not in names and not all(map(token_in, names)):
            raise CheckpointError(
                f"{self} is a directory with other files in it. Give the checkpoint a path of its own."
            )
        for name in filter(local.is_staging, self._list(self._folder)):
            with suppress(Exception):  # another job may be clearing the same one
                self._clear_if_abandoned(posixpath.join(self._folder, name))
        self._mark(self._path)

    def _clear_if_abandoned(self, marker: str) -> None:
        store = self._store
        if local.has_lost_its_process(posixpath.basename(marker)) or time.time() - self._time(marker) > _LONGEST_SAVE:
            directory = posixpath.join(self._folder, posixpath.basename(store.cat_file(marker).decode()))
            store.rm_file(marker)  # first, so that a save which is alive after all does not commit
            self._sweep(directory)

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        if name == METADATA:
            yield (buffer := io.BytesIO())
            self._manifest = buffer.getvalue()
            return
        with _as_os_errors():
            stream = self._store.open(self._file(name), "wb")
        try:
            yield cast(BinaryIO, _Upload(stream))
            with _as_os_errors():
                stream.close()
        except BaseException:
            with suppress(Exception):
                stream.discard()  # the parts of an unfinished upload are billed, although no listing shows them
            with suppress(AttributeError):
                stream.closed = True  # or its finaliser would complete the upload
            raise

    @_as_os_errors()
    def share(self, source: object, old: str, new: str, size: int) -> None:
        store = self._store
        if not isinstance(source, RemoteDirectory) or source._store != store or store.size(source._file(old)) != size:
            raise FileNotFoundError(f"{source}/{old}")
        stores.start_copy(store, source._file(old), self._file(new), size)
        while self._store.size(self._file(new)) != size:
            if self._copy_wait >= _LONGEST_COPY_WAIT:
                raise TimeoutError(f"the store's copy of {old} is still pending after {_LONGEST_COPY_WAIT:.0f} s")
            time.sleep(_COPY_POLL)
            self._copy_wait += _COPY_POLL

    @_as_os_errors()
    def created_sizes(self, names: Iterable[str]) -> dict[str, int]:
        entries = self._list(self._path)
        return {name: entries[name]["size"] for name in names if name in entries}

    @_as_os_errors()
    def open_created(self, name: str) -> BinaryIO:
        store, path = self._store, self._file(name)
        return cast(BinaryIO, _Ranges(store, path, store.size(path)))

    @_as_os_errors()
    def commit(self) -> None:
        store = self._store
        if self._kind(self._marker) is None:
            raise OSError("another job took this save for an abandoned one, and has cleared its files")
        self._is_in_doubt = True
        staged = self._file(data_file("index", self.token))
        stores.replace_file(store, self._file(METADATA), staged, lambda own, name: own.pipe_file(name, self._manifest))
        self._is_in_doubt, self._manifest = False, b""
        with suppress(Exception):  # an ordinary checkpoint of the same name, which readers now pass over
            if self._kind(self._path) == "file":
                store.rm_file(self._path)

    def clean_up(self) -> None:
        """A put whose answer was lost may still land, so its files stay until their marker counts as abandoned."""
        if self._is_marked and not self._is_in_doubt:
            with suppress(Exception):
                self._finish()

    def _finish(self) -> None:
        self._sweep(self._path)
        self._store.rm_file(self._marker)  # last, so that a later save clears whatever a kill leaves here

    def _sweep(self, directory: str) -> None:
        """Delete the data files that no checkpoint has or can get. The order of the three reads matters."""
        store, names = self._store, list(self._list(directory))
        markers = filter(local.is_staging, self._list(self._folder))
        under_way = {local.token_of(Path(marker)) for marker in markers} - {self.token}
        try:
            current = json.loads(unseal(store.cat_file(f"{directory}/{METADATA}"), directory))["files"]
        except FileNotFoundError:
            current = {}
        for name in names:
            if name not in current and token_in(name) not in (None, *under_way):
                with suppress(FileNotFoundError):
                    store.rm_file(f"{directory}/{name}")
        if not current and not under_way:
            with suppress(Exception):  # an object store has no directory to remove
                store.rmdir(directory)

    def remove(self) -> None:
        try:
            with _as_os_errors():
                if self._kind(self._path) == "file":
                    self._store.rm_file(self._path)
                if names := self._list(self._path):
                    self._mark(self._folder)
                    if METADATA in names:
                        self._store.rm_file(self._file(METADATA))
                    self._finish()
        except OSError as error:
            raise CheckpointError(f"Cannot remove {self}: {error}") from error

    # Reading

    @_as_os_errors()
    def is_directory(self) -> bool:
        return self._kind(self._file(METADATA)) == "file" or self._kind(self._path) == "directory"

    @_as_os_errors()
    def saved_at(self) -> float | None:
        if self._kind(self._file(METADATA)) == "file":
            return self._time(self._file(METADATA))
        if self._kind(self._path) == "file":
            return self._time(self._path)
        return None if all(map(token_in, self._list(self._path))) else 0.0

    def _time(self, path: str) -> float:
        try:
            moment = self._store.modified(path)
        except NotImplementedError:  # such as SFTP's, whose `info` has it
            moment = self._store.info(path).get("mtime", time.time())
        if isinstance(moment, int | float):
            return moment
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def resolved(self) -> Self:
        return self

    @_as_os_errors()
    def open(self, name: str) -> BinaryIO:
        if self._sizes is None:
            self._sizes = {}
            with suppress(Exception):  # it only saves requests, and a reader may lack the right to list
                self._sizes = {own: entry["size"] for own, entry in self._list(self._path).items()}
        store, path = self._store, self._file(name)
        return cast(BinaryIO, _Ranges(store, path, self._sizes.get(name) or store.size(path)))

    def manifest_text(self) -> bytes:
        file = f"{self}/{METADATA}"
        try:
            with _as_os_errors():
                return unseal(self._store.cat_file(self._file(METADATA)), file)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise not_a_checkpoint(self) from None
        except OSError as error:
            raise CheckpointError(f"Cannot read {file}: {error}") from error


class _Upload:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    @_as_os_errors()
    def write(self, data: Any) -> int:
        return self._stream.write(data)


class _Ranges(io.RawIOBase):
    """Each read is one request for exactly those bytes. fsspec's own files would read ahead."""

    def __init__(self, store: Any, path: str, size: int) -> None:
        self._store, self._path, self._size, self._position = store, path, size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    @_as_os_errors()
    def readinto(self, buffer: Any) -> int:
        data = self._store.cat_file(self._path, start=self._position, end=self._position + len(buffer))[: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
