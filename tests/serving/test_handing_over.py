"""What a server, or the next command, needs of an export."""

import lightning as L
import pytest
import torch

from lightning_shard import consolidate, load_quantized, read_table
from lightning_shard.serving.summary import describe
from tests.models import Batches
from tests.serving.catalog import TABLES, Catalog, catalog_batch


@pytest.mark.parametrize("name", ["model.ckpt", "model.safetensors"])
def test_a_written_file_is_as_readable_as_any_other(saved, tmp_path, name):
    (tmp_path / "other").touch()
    consolidate(saved, tmp_path / name)
    assert (tmp_path / name).stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_name_that_is_no_checkpoint_files_is_refused(saved, tmp_path):
    with pytest.raises(IsADirectoryError, match="Name a file"):
        consolidate(saved, f"{tmp_path}/new/")
    with pytest.raises(ValueError, match="lightning-shard export"):
        consolidate(saved, tmp_path / "item.npy")
    assert not any(tmp_path.iterdir())


def test_a_checkpoints_own_files_are_not_overwritten(saved):
    before = {part: part.read_bytes() for part in saved.iterdir()}
    assert len(before) > 1
    for part in before:
        with pytest.raises(ValueError, match="part of a checkpoint"):
            consolidate(saved, part)
    assert {part: part.read_bytes() for part in saved.iterdir()} == before


def test_inspect_lists_the_names_that_read_a_table(saved):
    names = [line.split()[0] for line in describe(saved).splitlines() if "×" in line]
    assert sorted(names) == sorted(TABLES)
    for name in names:
        read_table(saved, name)


def test_a_served_module_moves_to_shared_memory_and_predicts(saved, tmp_path):
    consolidate(saved, tmp_path / "int8.ckpt", "int8")
    served, ids = load_quantized(Catalog(), tmp_path / "int8.ckpt"), catalog_batch(0, 0)
    with torch.no_grad():
        expected = served(ids)
    assert not served.item.weight.is_shared()
    served.share_memory()
    assert served.item.weight.packed.is_shared() and served.out.weight is served.item.weight
    trainer = L.Trainer(accelerator="cpu", devices=1, barebones=True)
    torch.testing.assert_close(trainer.predict(served, Batches([ids]))[0], expected)
