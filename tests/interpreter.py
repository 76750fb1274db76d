"""Ranks on which Triton's interpreter runs the Triton kernel, with CPU tensors on the accelerators' code path."""

import os
import sys
from functools import cache

import pytest

from tests.ranks import SIMULATED, Ranks


def start_interpreting():
    """Triton reads the variable when it is imported, which torch has done before this rank was forked."""
    os.environ["TRITON_INTERPRET"] = "1"
    for name in list(sys.modules):
        if name.split(".")[0] == "triton" and not name.startswith("triton._C"):
            del sys.modules[name]


class InterpretedRanks(Ranks):
    def _start(self):
        super()._start()
        self.run(start_interpreting)


@pytest.fixture(scope="session")
def interpreted():
    """Like `ranks`."""
    pytest.importorskip("triton")
    started = []

    @cache
    def of_size(size, hardware=SIMULATED):
        started.append(InterpretedRanks(size, hardware))
        return started[-1]

    yield of_size
    for pool in started:
        pool.close()
