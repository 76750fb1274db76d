import pytest
import torch

from tests.serving.catalog import Catalog, save_catalog


@pytest.fixture(scope="package")
def run(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("serving") / "run.ckpt"
    return path, ranks(2).run(save_catalog, path)[0]


@pytest.fixture
def saved(run):
    return run[0]


@pytest.fixture
def trained(run):
    """The plain module, with the weights that the ranks ended on."""
    model = Catalog()
    model.load_state_dict({key: torch.from_numpy(value) for key, value in run[1].items()})
    return model.eval()
