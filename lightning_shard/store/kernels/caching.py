"""Numba's cache of compiled code on disk, made so that trouble with it costs a compilation and never the run.

With `cache=True` alone, a full disk or a damaged file raises, and ranks that compile at once can leave the wrong code
under a name. Numba's one public hook, `NUMBA_CACHE_LOCATOR_CLASSES`, only says where the files are and when they are
stale, and does so for the whole process. So this wraps the private object that reads and writes them.
"""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import ParamSpec, Protocol, TypeVar

import numba

_P = ParamSpec("_P")
_R = TypeVar("_R")


def jit_with_cache(function: Callable[_P, _R], **options: object) -> Callable[_P, _R]:
    try:
        loop = numba.njit(cache=True, **options)(function)
        folder = Path(inspect.getfile(function)).parent
        loop._cache._cache_file = _CheckedFiles(loop._cache._cache_file, folder)
    except (RuntimeError, AttributeError):  # no folder can be written, or numba's private names have changed
        return numba.njit(**options)(function)
    return loop


@cache
def _version(folder: Path) -> str:
    """Numba watches only a loop's own file, but a loop takes in code and constants from its `folder` and this one."""
    paths = sorted({*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    sources = b"".join(path.read_bytes() for path in paths)
    return f"{numba.__version__} {hashlib.sha256(sources).hexdigest()}"


class _CacheFiles(Protocol):
    """Numba's `IndexDataCacheFile`, which keeps one function's code for each signature."""

    def load(self, key: Hashable) -> object: ...

    def save(self, key: Hashable, data: object) -> None: ...

    def flush(self) -> None: ...


class _CheckedFiles:
    """Numba writes its index before the code, with no lock, and reuses file names.

    After a failed write, or while another rank writes, the index may thus name code for other types or of an earlier
    release. So each file says what it holds.
    """

    def __init__(self, files: _CacheFiles, folder: Path) -> None:
        self._files = files
        self._folder = folder

    def load(self, key: Hashable) -> object:
        with suppress(Exception):  # unreadable or cut short
            match self._files.load(key):
                case (label, code) if label == (_version(self._folder), key):
                    return code
        return None

    def save(self, key: Hashable, code: object) -> None:
        with suppress(OSError):  # such as a full disk
            label = (_version(self._folder), key)
            try:
                self._files.save(key, (label, code))
            except Exception:  # the index may be damaged
                self.flush()
                self._files.save(key, (label, code))

    def flush(self) -> None:
        self._files.flush()
