"""Telling, from another thread, whether this rank waits in a collective."""

from __future__ import annotations

import threading
import time
from enum import IntEnum

from torch.distributed import distributed_c10d

from lightning_shard import compat
from lightning_shard.comm import headers, sockets

_LONG = 2.0  # seconds
_COLLECTIVES = {distributed_c10d.__file__, headers.__file__, sockets.__file__}


class Stall(IntEnum):
    NONE = 0
    ELSEWHERE = 1  # which may be a wait for a collective that was started earlier
    IN_COLLECTIVE = 2


class StallDetector:
    def __init__(self) -> None:
        self._place: tuple[int, int] | None = None  # the main thread's frame and instruction
        self._since = 0.0  # when it was first seen there
        self._looked_at = 0.0

    def look(self) -> Stall:
        """Whether every recent call has found the main thread at the same instruction."""
        frame = compat.current_frames().get(threading.main_thread().ident or 0)
        now = time.monotonic()
        if frame is None:
            return Stall.NONE
        place = id(frame), frame.f_lasti
        if place != self._place or now - self._looked_at > _LONG:
            self._place = place
            self._since = now
        self._looked_at = now
        if now - self._since < _LONG:
            return Stall.NONE
        return Stall.IN_COLLECTIVE if frame.f_code.co_filename in _COLLECTIVES else Stall.ELSEWHERE
