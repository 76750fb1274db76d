"""Views of an fsspec file system in which a checkpoint directory counts as one file, and a partial one as nothing."""

from __future__ import annotations

import os
import posixpath
import warnings
from collections.abc import Mapping
from typing import Any

from fsspec.core import url_to_fs

from lightning_shard.checkpoint.destinations import destination_for, local_path
from lightning_shard.checkpoint.files import is_web_address
from lightning_shard.checkpoint.format import token_in


def file_system(path: Any, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """fsspec's `url_to_fs`, with the options for a URL, and without the listings that it has cached."""
    store, inner = url_to_fs(os.fspath(path), **(options if options and local_path(path) is None else {}))
    store.invalidate_cache()
    return store, inner


def has_data_files(path: str | os.PathLike[str]) -> bool:
    """Whether it is a directory that this package wrote, whole or not. False if it cannot be listed."""
    if is_web_address(path):
        return False
    try:
        store, inner = file_system(path, None)
        names = store.ls(inner, detail=False)
    except Exception:  # a back end's own classes. Whoever opens the path next reports the error
        return False
    return any(token_in(posixpath.basename(name)) for name in names)


class WholeCheckpoints:
    """For choosing the latest checkpoint. A directory in a bucket exists from its first file on, and has no time."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        self._options = options

    def exists(self, path: Any) -> bool:
        place = destination_for(path, self._options)
        is_whole = place.saved_at() is not None
        if not is_whole and place.is_directory():
            warnings.warn(f"Passing over {place}: it has no .metadata, so its save did not finish.", stacklevel=2)
        return is_whole

    def modified(self, path: Any) -> float:
        return destination_for(path, self._options).saved_at() or 0.0


class WholeEntries:
    """The file system of `folder`, whose listing of it leaves out partial checkpoints."""

    def __init__(self, folder: Any, options: Mapping[str, Any] | None) -> None:
        self._folder, self._checkpoints = folder, WholeCheckpoints(options)
        self._store, self.path = file_system(folder, options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def exists(self, path: str) -> bool:
        """A back end may take a failed request for a missing folder, and the run would then start from nothing."""
        return True

    isdir = exists

    def listdir(self, path: str) -> list[dict[str, Any]]:
        def is_whole(name: str) -> bool:
            return not name.endswith(".ckpt") or self._checkpoints.exists(os.path.join(self._folder, name))

        try:
            entries = self._store.listdir(path)
        except FileNotFoundError:
            return []
        return [entry for entry in entries if is_whole(posixpath.basename(entry["name"].rstrip("/")))]
