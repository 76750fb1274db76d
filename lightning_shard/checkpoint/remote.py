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
import posixpath
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC
from typing import BinaryIO, Self, cast

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

from lightning_shard.checkpoint import staging, stores
from lightning_shard.checkpoint.format import (
    METADATA,
    CheckpointError,
    StorageOptions,
    data_file,
    not_a_checkpoint,
    other_files_in,
    token_in,
    unseal,
)
from lightning_shard.checkpoint.stores import RangeReader, as_os_errors

# Seconds after which another host's marker counts as abandoned. An upload shows no progress until it is complete.
_LONGEST_SAVE = 24 * 3600
_LONGEST_COPY_WAIT = 60.0  # seconds that one rank's save waits for pending copies, in all
_COPY_POLL = 0.25  # seconds


class RemoteDirectory:
    """A `Destination`, where its methods are described. It holds no connection, so it can be pickled."""

    request_bytes = 1 << 20  # 10 ms at 100 MB/s

    def __init__(self, url: str, options: StorageOptions) -> None:
        self.options = options
        self._url = url.rstrip("/")
        self._path: str = url_to_fs(self._url, **(options or {}))[1]
        self._folder = posixpath.dirname(self._path)
        marker_name = staging.new_name()
        self.token = staging.token_of(marker_name)
        self._marker = posixpath.join(self._folder, marker_name)
        self._has_marker = False
        self._metadata = b""  # kept from `create` until `commit`
        self._is_commit_in_doubt = False  # the put of `.metadata` raised, and may have arrived all the same
        self._copy_wait = 0.0  # seconds so far
        self._listed_sizes: dict[str, int] | None = None  # of the committed files

    def __str__(self) -> str:
        return self._url

    def with_options(self, options: StorageOptions) -> Self:
        twin = copy.copy(self)
        twin.options = options
        return twin

    @property
    def _store(self) -> AbstractFileSystem:
        """fsspec caches the instance. Its cached listings would hide what other ranks and jobs have done."""
        store = url_to_fs(self._url, **(self.options or {}))[0]
        store.invalidate_cache()
        return store

    def _file(self, name: str) -> str:
        return f"{self._path}/{name}"

    def _list(self, directory: str) -> dict[str, int]:
        """The size of each entry, by its name."""
        try:
            entries = self._store.ls(directory, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        sizes = {entry["name"].rstrip("/"): entry.get("size", 0) for entry in entries}
        return {posixpath.basename(path): size for path, size in sizes.items() if path != directory}

    def _markers(self) -> list[str]:
        return [posixpath.join(self._folder, name) for name in self._list(self._folder) if staging.is_staging(name)]

    def _kind(self, path: str) -> str | None:
        """Unlike `exists` and `isfile`, it does not take a refused request for a missing file."""
        try:
            return self._store.info(path)["type"]
        except (FileNotFoundError, NotADirectoryError):
            return None

    # Writing

    @as_os_errors()
    def probe(self) -> None:
        """Raise now if a save here would be refused."""
        self._put_marker(creating=self._folder)
        self._store.rm_file(self._marker)

    def _put_marker(self, creating: str) -> None:
        """`creating` is a directory to make first, for a store that has real ones."""
        if not self._folder:
            raise CheckpointError(f"{self} is a whole bucket. Give the checkpoint a name in it.")
        store = self._store
        bucket = self._path.lstrip("/").partition("/")[0]
        if store.exists(store.root_marker + bucket):  # or `makedirs` would create a mistyped bucket
            store.makedirs(creating, exist_ok=True)
        store.pipe_file(self._marker, posixpath.basename(self._path).encode())
        self._has_marker = True

    @as_os_errors()
    def prepare(self) -> None:
        names = self._list(self._path)
        if METADATA not in names and not all(map(token_in, names)):
            raise other_files_in(self)
        self._clear_abandoned_saves()
        self._put_marker(creating=self._path)

    @as_os_errors()
    def prepare_file(self) -> None:
        self._clear_abandoned_saves()
        if self.is_directory():
            raise CheckpointError(
                f'{self} is a directory, which at a URL the file of state_dict_type="full" cannot replace in one step. '
                "Remove it, or choose another path."
            )
        self._put_marker(creating=self._folder)

    def _clear_abandoned_saves(self) -> None:
        for marker in self._markers():
            with suppress(Exception):  # another job may be clearing the same one
                if self._is_abandoned(marker):
                    self._clear_save(marker)

    def _is_abandoned(self, marker: str) -> bool:
        is_dead = staging.has_lost_its_process(posixpath.basename(marker))
        return is_dead or time.time() - self._time(marker) > _LONGEST_SAVE

    def _path_named_by(self, marker: str) -> str:
        return posixpath.join(self._folder, posixpath.basename(self._store.cat_file(marker).decode()))

    def _clear_save(self, marker: str) -> None:
        store = self._store
        path = self._path_named_by(marker)
        # The upload of one ordinary file has no token in its name. It is listed before the markers, so if it is a live
        # save's, that save's marker is seen. This marker then stays, for a later save to clear.
        uploads = [upload for upload in stores.unfinished_uploads(store, path) if upload.path == path]
        if uploads and any(self._path_named_by(x) == path and not self._is_abandoned(x) for x in self._markers()):
            return
        store.rm_file(marker)  # first, so that a save which is alive after all does not commit
        self._delete_unused_files(path)
        for upload in uploads:
            stores.abort_upload(store, upload)
        with suppress(FileNotFoundError):
            store.rm_file(stores.staged_path(path, staging.token_of(posixpath.basename(marker))))

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        if name == METADATA:
            buffer = io.BytesIO()
            yield buffer
            self._metadata = buffer.getvalue()
            return
        with as_os_errors():
            stream = self._store.open(self._file(name), "wb")
        try:
            yield cast(BinaryIO, _UploadStream(stream))
            with as_os_errors():
                stream.close()
        except BaseException:
            with suppress(Exception):
                stream.discard()  # the parts of an unfinished upload are billed, although no listing shows them
            with suppress(AttributeError):
                stream.closed = True  # or its finaliser would complete the upload
            raise

    @as_os_errors()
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

    @as_os_errors()
    def created_sizes(self, names: Iterable[str]) -> dict[str, int]:
        sizes = self._list(self._path)
        return {name: sizes[name] for name in names if name in sizes}

    @as_os_errors()
    def open_created(self, name: str) -> BinaryIO:
        store = self._store
        path = self._file(name)
        return cast(BinaryIO, RangeReader(store, path, store.size(path)))

    @as_os_errors()
    def commit(self) -> None:
        store = self._store
        if self._kind(self._marker) is None:
            raise OSError("another job took this save for an abandoned one, and has cleared its files")
        staged = self._file(data_file("index", self.token))
        self._is_commit_in_doubt = True
        stores.replace_file(store, self._file(METADATA), staged, lambda own, path: own.pipe_file(path, self._metadata))
        self._is_commit_in_doubt = False
        self._metadata = b""
        with suppress(Exception):  # an ordinary checkpoint of the same name, which readers now pass over
            if self._kind(self._path) == "file":
                store.rm_file(self._path)

    def clean_up(self) -> None:
        """A put whose answer was lost may still land, so its files stay until their marker counts as abandoned."""
        if self._has_marker and not self._is_commit_in_doubt:
            with suppress(Exception):
                self._finish()

    def _finish(self) -> None:
        self._delete_unused_files(self._path)
        self._store.rm_file(self._marker)  # last, so that a later save clears whatever a kill leaves here

    def _delete_unused_files(self, directory: str) -> None:
        """Delete the data files that no checkpoint has or can get, and abort unfinished uploads of such files.

        The files are listed first, then the markers, and then `.metadata` is read. See Note [Atomic saves].
        """
        store = self._store
        names = self._list(directory)
        uploads = stores.unfinished_uploads(store, directory)
        tokens_under_way = {staging.token_of(posixpath.basename(marker)) for marker in self._markers()} - {self.token}
        try:
            committed = json.loads(unseal(store.cat_file(f"{directory}/{METADATA}"), directory))["files"]
        except (FileNotFoundError, NotADirectoryError):
            committed = {}

        def is_unused(name: str) -> bool:
            token = token_in(name)
            return token is not None and token not in tokens_under_way and name not in committed

        for name in filter(is_unused, names):
            with suppress(FileNotFoundError):
                store.rm_file(f"{directory}/{name}")
        for upload in uploads:
            parent, name = posixpath.split(upload.path)
            if parent == directory and is_unused(name):
                stores.abort_upload(store, upload)
        if not committed and not tokens_under_way:
            with suppress(Exception):  # an object store has no directory to remove
                if self._kind(directory) == "directory":
                    store.rmdir(directory)

    def remove(self) -> None:
        try:
            with as_os_errors():
                if self._kind(self._path) == "file":
                    self._store.rm_file(self._path)
                if names := self._list(self._path):
                    self._put_marker(creating=self._folder)
                    if METADATA in names:
                        self._store.rm_file(self._file(METADATA))
                    self._finish()
        except OSError as error:
            raise CheckpointError(f"Cannot remove {self}: {error}") from error

    # Reading

    @as_os_errors()
    def is_directory(self) -> bool:
        return self._kind(self._file(METADATA)) == "file" or self._kind(self._path) == "directory"

    @as_os_errors()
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

    @as_os_errors()
    def open(self, name: str) -> BinaryIO:
        if self._listed_sizes is None:
            self._listed_sizes = {}
            with suppress(Exception):  # the listing only saves requests, and a reader may lack the right to list
                self._listed_sizes = self._list(self._path)
        store = self._store
        path = self._file(name)
        size = self._listed_sizes.get(name) or store.size(path)
        return cast(BinaryIO, RangeReader(store, path, size))

    def manifest_text(self) -> bytes:
        file = f"{self}/{METADATA}"
        try:
            with as_os_errors():
                return unseal(self._store.cat_file(self._file(METADATA)), file)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise not_a_checkpoint(self) from None
        except OSError as error:
            raise CheckpointError(f"Cannot read {file}: {error}") from error


class _UploadStream:
    """Raises only OSError, which is what a writer reports with the checkpoint's name."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    @as_os_errors()
    def write(self, data: bytes) -> int:
        return self._stream.write(data)
