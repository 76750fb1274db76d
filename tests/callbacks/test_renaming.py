"""Which old key each new key is loaded from."""

import pytest

from lightning_shard.checkpoint.warm_renaming import old_keys_for

OLD, NEW = ["film.weight", "head.weight", "head.bias"], {"item.weight", "out.weight"}


@pytest.mark.parametrize("rename", [{"film.weight": "item"}, {"film": "item.weight"}, {"": "item"}])
def test_a_rename_that_would_load_nothing_is_an_error(rename):
    with pytest.raises(ValueError, match="which the model lacks"):
        old_keys_for(OLD, NEW, rename)


def test_a_renamed_module_may_have_lost_a_tensor():
    sources = old_keys_for(OLD, NEW, {"film.weight": "item.weight", "head": "out"})
    assert sources == {"item.weight": "film.weight", "out.weight": "head.weight"}
