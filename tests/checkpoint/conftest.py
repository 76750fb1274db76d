import shutil
from pathlib import Path

import pytest

from tests.checkpoint.originals import save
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


@pytest.fixture(scope="module")
def original(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "last.ckpt"
    ranks(2).run(save, path)
    return path


@pytest.fixture
def saved(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "last.ckpt"))
