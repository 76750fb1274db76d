"""Numba's cache of compiled code on disk, made so that trouble with it costs a compilation and never the run."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba


def jit_with_cache(function: Callable[..., Any], **options: Any) -> Any:
    try:
        loop = numba.njit(cache=True, **options)(function)
        loop._cache._cache_file = _CheckedFiles(loop._cache._cache_file)
    except (RuntimeError, AttributeError):  # no folder can be written, or numba's private names have changed
        return numba.njit(**options)(function)
    return loop


@cache
def _version() -> str:
    """Numba watches only a loop's own file, and the loops take in code and constants from others."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("*/*.py")))
    return f"{numba.__version__} {hashlib.sha256(sources).hexdigest()}"


class _CheckedFiles:
    """Numba writes its index before the code, with no lock, and reuses file names.

    After a failed write, or while another rank writes, the index may thus name code for other types or of an earlier
    release. So each file says what it holds.
    """

    def __init__(self, files: Any) -> None:
        self._files, self.flush = files, files.flush

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # missing, unreadable or cut short
            label, code = self._files.load(key)
            return code if label == (_version(), key) else None
        return None

    def save(self, key: Any, code: Any) -> None:
        entry = (_version(), key), code
        with suppress(OSError):  # such as a full disk
            try:
                self._files.save(key, entry)
            except Exception:  # the index may be damaged
                self.flush()
                self._files.save(key, entry)
