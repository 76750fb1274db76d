import shutil
from pathlib import Path

import pytest

from tests.checkpoint.originals import save


@pytest.fixture(scope="module")
def original(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "last.ckpt"
    ranks(2).run(save, path)
    return path


@pytest.fixture
def saved(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "last.ckpt"))
