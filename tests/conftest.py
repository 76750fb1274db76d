from functools import cache

import pytest
import torch

from tests.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n).run(function, ...)` calls a module-level function on n ranks."""
    started = []

    @cache
    def of_size(size, backend="gloo"):
        started.append(Ranks(size, backend))
        return started[-1]

    yield of_size
    for pool in started:
        pool.close()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
