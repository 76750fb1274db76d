"""These tests need the libraries that `make test-libraries` installs, so they are collected only when named."""

from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent


def pytest_ignore_collect(collection_path, config):
    named = [(config.invocation_params.dir / arg.partition("::")[0]).resolve() for arg in config.args]
    if collection_path.resolve().is_relative_to(HERE) and not any(path.is_relative_to(HERE) for path in named):
        return True
    return None


@pytest.fixture(scope="session", autouse=True)
def offline(tmp_path_factory):
    """The ranks inherit this: they download nothing, and PyKEEN makes no folders in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("PYSTOW_HOME", str(tmp_path_factory.mktemp("pystow")))
        yield
