"""A keyed table's files record the settings without which its keys would read differently."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from lightning_shard import KeyedEmbedding, WarmStart, cli, consolidate, load_quantized, read_table
from lightning_shard.keyed.settings import Settings
from tests.legs import error_of
from tests.models import loader, make_trainer
from tests.serving.catalog import Catalog, catalog_batch

CHANGES = [
    ({"seed": 5}, "has seed=5 and was saved with seed=0"),
    ({"init": "normal(std=0.01)"}, "was saved with another `init`"),
    ({"init": lambda rows: rows.normal_().clamp_(-3, 3)}, "was saved with another `init`"),
]


def catalog(**options):
    model = Catalog()
    model.user = KeyedEmbedding(128, 7, padding_key=-1, max_idle_steps=2, **options)
    return model


@pytest.mark.parametrize(("options", "words"), CHANGES)
def test_another_seed_or_init_is_refused_before_the_table_changes(saved, trained, tmp_path, options, words):
    consolidate(saved, tmp_path / "int8.safetensors", "int8")
    model, state = catalog(**options), trained.state_dict()
    for load in (partial(model.load_state_dict, state), partial(load_quantized, model, tmp_path / "int8.safetensors")):
        with pytest.raises(ValueError, match=f"Table 'user' {words}"):
            load()
        assert type(model.user.weight) is nn.Parameter and not len(model.user.items()[0])
    del state["user.settings"]
    model.load_state_dict(state, strict=True)
    torch.testing.assert_close(model.user.items(), trained.user.items())


def resumes_with_another_seed(path):
    batches = loader(1, catalog_batch)
    resumed = error_of(make_trainer().fit, catalog(seed=5), batches, ckpt_path=path)
    warm = error_of(make_trainer(callbacks=[WarmStart(path)]).fit, catalog(seed=5), batches)
    assert "was saved with seed=0" in resumed and "was saved with seed=0" in warm


def test_a_resume_or_warm_start_with_another_seed_is_refused(ranks, saved):
    ranks(2).run(resumes_with_another_seed, saved)


def test_the_same_init_is_accepted_however_it_is_spelled_or_rounded():
    table = KeyedEmbedding(32, 5, init="normal(std=0.1)")
    state = copy.deepcopy(table).half().state_dict()
    saved = Settings.from_entry(state["settings"])
    state["settings"] = Settings(saved.seed, None, saved.init * (1 + 1e-6)).to_entry()  # as by another processor
    KeyedEmbedding(64, 5, init=lambda rows: rows.normal_().div_(10)).load_state_dict(state)


def test_files_without_the_settings_still_open(trained, tmp_path):
    state = {key: value for key, value in trained.state_dict().items() if not key.endswith(".settings")}
    torch.save({"state_dict": state}, old := tmp_path / "old.ckpt")
    with pytest.raises(ValueError, match=r"saved without its `max_idle_steps`.* pass 6, which keeps every key"):
        read_table(old, "user")
    torch.testing.assert_close(read_table(old, "words", max_idle_steps=6), trained.words.items())
    torch.testing.assert_close(read_table(old, "user", max_idle_steps=2), trained.user.items())
    cli.main(["export", str(old), "--table=user", "--max-idle-steps=2", str(tmp_path / "user.npy")])
    assert np.load(tmp_path / "user.keys.npy").tolist() == trained.user.items()[0].tolist()
    consolidate(old, tmp_path / "int8.ckpt", "int8", tables=["user", "words"])
    served = load_quantized(Catalog("meta"), tmp_path / "int8.ckpt")
    torch.testing.assert_close(served.user.items(), trained.user.items(), atol=0.05, rtol=0)


def test_a_quantized_file_is_checked_for_its_padding_key_if_it_records_one(trained, tmp_path):
    state = trained.state_dict()
    for name, settings in (("new", state["user.settings"]), ("old", state["user.settings"][:18].clone())):
        torch.save({"state_dict": state | {"user.settings": settings}}, tmp_path / "floats.ckpt")
        consolidate(tmp_path / "floats.ckpt", tmp_path / f"{name}.ckpt", "int8", tables=["user", "words"])
    model = Catalog()
    model.user = KeyedEmbedding(256, 7)
    with pytest.raises(ValueError, match="has padding_key=None and was saved with padding_key=-1"):
        load_quantized(model, tmp_path / "new.ckpt")
    keys, _ = load_quantized(model, tmp_path / "old.ckpt").user.items()
    assert set(keys.tolist()) == set(trained.user.items()[0].tolist())
