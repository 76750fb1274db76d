from functools import cache
from importlib.util import find_spec

import pytest
import torch

from tests.checkpoint.s3 import running
from tests.ranks import DEFAULT, GLOO_ON_CUDA, NCCL, SIMULATED, Ranks

GPU_SETUPS = {"nccl-1": (1, NCCL), "gloo-2": (2, GLOO_ON_CUDA), "nccl-2": (2, NCCL)}


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=["cuda", "cpu"], default="cuda", help="for the gpu tests; cpu simulates an accelerator"
    )


def pytest_runtest_setup(item):
    for marker, package in (("fbgemm", "fbgemm_gpu"), ("numba", "numba")):
        if item.get_closest_marker(marker) and not find_spec(package):
            pytest.skip(f"needs {marker}")
    if item.get_closest_marker("gpu") and item.config.getoption("device") == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n).run(function, ...)` calls a module-level function on n ranks."""
    started = []

    @cache
    def of_size(size, hardware=DEFAULT):
        started.append(Ranks(size, hardware))
        return started[-1]

    yield of_size
    for pool in started:
        pool.close()


@pytest.fixture(params=GPU_SETUPS)
def gpus(request, ranks):
    """One rank on NCCL, two over gloo, and two on NCCL. Two ranks share a GPU if there is no second."""
    size, hardware = GPU_SETUPS[request.param]
    if request.config.getoption("device") == "cuda":
        return ranks(size, hardware)
    if request.param == "nccl-2":
        pytest.skip("on CPU it would repeat gloo-2")
    return ranks(size, SIMULATED)


@pytest.fixture(scope="session")
def s3_server():
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    with running() as server:
        yield server


@pytest.fixture
def s3(s3_server):
    s3_server.refuse(None)
    return s3_server
