"""Finding the line of the user's that has led to the present call, for messages and to tell writes apart."""

from __future__ import annotations

import contextlib
import inspect
import os
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

import torch

from lightning_shard import compat

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(compat.__file__).parent}{os.sep}", contextlib.__file__)


@dataclass(frozen=True)
class CallSite:
    """A line of code. The file is left out of comparisons, since ranks may spell one script's path differently."""

    file: str = field(compare=False, repr=False)
    line: int
    function: str
    checksum: int  # of the function's bytecode

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def users_frame() -> FrameType:
    """The innermost frame that is neither torch's nor this package's."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def call_site() -> CallSite:
    frame = users_frame()
    code = frame.f_code
    return CallSite(code.co_filename, frame.f_lineno, code.co_qualname, zlib.crc32(code.co_code))
