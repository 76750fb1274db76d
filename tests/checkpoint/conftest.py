import pytest

from tests.checkpoint.s3 import running


@pytest.fixture(scope="package")
def s3_server():
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    with running() as server:
        yield server


@pytest.fixture
def s3(s3_server):
    s3_server.refuse(None)
    return s3_server
