"""Telling, from another thread, whether this rank waits in a collective."""

from __future__ import annotations

import sys
import threading
import time
from enum import IntEnum

from torch.distributed import distributed_c10d

from lightning_shard.comm import headers, sockets

_LONG = 2.0  # seconds
_COLLECTIVES = {distributed_c10d.__file__, headers.__file__, sockets.__file__}


class Stall(IntEnum):
    NONE = 0
    ELSEWHERE = 1  # which may be a wait for a collective that was started earlier
    IN_COLLECTIVE = 2


class StallWatch:
    def __init__(self) -> None:
        self._place: tuple[int, int] | None = None
        self._since = self._looked_at = 0.0

    def look(self) -> Stall:
        """Whether the main thread has long been at one instruction, whenever this was called."""
        frame, now = sys._current_frames().get(threading.main_thread().ident or 0), time.monotonic()
        if frame is None:
            return Stall.NONE
        place = id(frame), frame.f_lasti
        if place != self._place or now - self._looked_at > _LONG:
            self._place, self._since = place, now
        self._looked_at = now
        if now - self._since < _LONG:
            return Stall.NONE
        return Stall.IN_COLLECTIVE if frame.f_code.co_filename in _COLLECTIVES else Stall.ELSEWHERE
