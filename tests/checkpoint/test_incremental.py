"""`incremental_checkpoints=True`: whatever changed is saved, little else is, and each directory stands alone."""

import errno
import json
import os
import random
import shutil
from itertools import combinations
from pathlib import Path
from unittest import mock

import fsspec
import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

from lightning_shard import CheckpointError, KeyedEmbedding
from lightning_shard.checkpoint import incremental, stores, writer
from lightning_shard.checkpoint.destinations import LocalDirectory, destination_for
from lightning_shard.checkpoint.incremental import SaveHistory
from lightning_shard.checkpoint.items import row_bytes
from lightning_shard.checkpoint.reader import Reader
from lightning_shard.checkpoint.row_hashes import RowHasher
from tests.checkpoint.saves import assert_at, load, patched_keys, read, write
from tests.keyed.models import hashed
from tests.models import OPTIMIZERS, assert_same, everywhere, fit, loader, make_trainer, train_plainly
from tests.ranks import rank

INCREMENTAL = {"incremental_checkpoints": True}
FIXTURE = Path(__file__).with_name("format_2")


class Shop(L.LightningModule):
    """A batch touches few of its rows."""

    def __init__(self, optimizer="adagrad", rows=4096):
        super().__init__()
        torch.manual_seed(0)
        self.make_optimizer = OPTIMIZERS[optimizer]
        self.user, self.item = KeyedEmbedding(rows, 4), nn.Embedding(rows, 4)
        self.head = nn.Linear(4, 1)

    def loss(self, ids):
        return (self.head(self.user(hashed(ids)) + self.item(ids)) - 1).square().mean()

    def training_step(self, ids):
        return self.loss(ids)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def shop_batch(rank, step):
    return torch.randint(256, (6,), generator=torch.Generator().manual_seed(1000 * step + rank))


def every_step(folder, **options):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=1, **options)


def saves_a_chain(folder, optimizer):
    def meddle(trainer, module, _, step):
        if step == 2:
            trainer.strategy.reshard({"item": {"sharding": "column_wise"}})

    callbacks = [every_step(folder, save_top_k=-1), LambdaCallback(on_train_batch_start=meddle)]
    with mock.patch.object(LocalDirectory, "request_bytes", 1024):  # or so small a model is compacted at once
        fit(Shop(optimizer), everywhere("row_wise"), 4, shop_batch, INCREMENTAL, callbacks=callbacks)


def resumes(path, optimizer, sizes, options=None):
    trainer = make_trainer(None, {"storage_options": options}, max_epochs=9, max_steps=len(sizes))
    first = Reader(path, storage_options=options).manifest["global_step"]
    batches = loader(len(sizes) - first, shop_batch, first).batches
    trainer.fit(Shop(optimizer), (batch for batch in batches), ckpt_path=path)
    assert_same(trainer, train_plainly(Shop(optimizer), len(sizes), shop_batch, sizes=sizes))


@pytest.mark.parametrize("optimizer", ["adagrad", pytest.param("row_wise", marks=pytest.mark.slow)])
def test_every_link_of_a_chain_equals_plain_training_and_needs_no_other(ranks, tmp_path, optimizer):
    ranks(2).run(saves_a_chain, tmp_path, optimizer)
    paths = [tmp_path / f"step={step}.ckpt" for step in range(1, 5)]
    assert [Reader(path).manifest["format"] for path in paths] == [1, 2, 2, 2]
    keyed = {f"state_dict.user.{name}" for name in ("weight", "slot_keys", "last_used", "uses")}
    assert keyed | {"state_dict.item.weight", "optimizer_states.0.state.item.weight.sum"} <= patched_keys(paths[3])
    assert keyed <= patched_keys(paths[2]) and "state_dict.item.weight" not in patched_keys(paths[2])  # which moved
    for step, path in enumerate(paths, 1):
        assert_at(path, train_plainly(Shop(optimizer), step, shop_batch, sizes=[2] * step), step)
        if step < 4:
            shutil.rmtree(path)
    ranks(1).run(resumes, paths[3], optimizer, [2] * 4 + [1] * 2)


def edits_by_other_means(folder):
    def edit_and_save(trainer, module):
        strategy = trainer.strategy
        trainer.save_checkpoint(folder / "first")
        module.item.weight.data[4000] = 7.0
        with strategy.local_shards():
            module.item.weight.data[5 + rank()] *= -1
        trainer.optimizers[0].state[module.item.weight]["sum"][9] += 1
        trainer.save_checkpoint(folder / "weights", weights_only=True)
        trainer.save_checkpoint(folder / "second")
        with mock.patch.object(strategy.runtime.saver, "_history", None):
            trainer.save_checkpoint(folder / "full")

    fit(
        Shop(),
        everywhere("row_wise"),
        1,
        shop_batch,
        INCREMENTAL,
        callbacks=[LambdaCallback(on_train_end=edit_and_save)],
    )


def test_edits_that_no_optimizer_made_are_saved(ranks, tmp_path):
    ranks(2).run(edits_by_other_means, tmp_path)
    second, full = load(tmp_path / "second"), load(tmp_path / "full")
    assert patched_keys(tmp_path / "second") == {"state_dict.item.weight", "optimizer_states.0.state.item.weight.sum"}
    assert second["state_dict"]["item.weight"][4000].tolist() == [7] * 4
    torch.testing.assert_close(dict(second["state_dict"]), dict(full["state_dict"]), atol=0, rtol=0)
    torch.testing.assert_close(*(x["optimizer_states"][0]["state"] for x in (second, full)), atol=0, rtol=0)


def does_everything_at_once(s3, folder):
    strategy = INCREMENTAL | {"async_checkpoints": True, "storage_options": s3.options}
    fit(Shop(), everywhere("row_wise"), 2, shop_batch, strategy, callbacks=[every_step(folder, save_last=True)])
    resumes(f"{folder}/last.ckpt", "adagrad", [2] * 3, s3.options)


@pytest.mark.slow
def test_background_and_incremental_saves_to_a_bucket_combine(ranks, s3):
    ranks(2).run(s3.call, does_everything_at_once, folder := s3.new_folder())
    assert {name.partition("/")[0] for name in s3.names(folder)} == {"last.ckpt", "step=2.ckpt"}
    assert "state_dict.user.slot_keys" in patched_keys(f"{folder}/step=2.ckpt", s3.options)
    assert_at(f"{folder}/step=2.ckpt", train_plainly(Shop(), 2, shop_batch, sizes=[2, 2]), 2, s3.options)


def saves_changes_in_the_background(folder):
    strategy = INCREMENTAL | {"async_checkpoints": True}
    fit(Shop(), everywhere("row_wise"), 2, shop_batch, strategy, callbacks=[every_step(folder)])
    assert patched_keys(f"{folder}/step=2.ckpt")
    assert_at(f"{folder}/step=2.ckpt", train_plainly(Shop(), 2, shop_batch), 2)


def test_background_and_incremental_saves_at_a_url_combine_on_one_rank(ranks, tmp_path):
    ranks(1).run(saves_changes_in_the_background, f"memory://{tmp_path.name}")


def test_half_a_percent_of_the_rows_uploads_under_two_percent_of_the_bytes(s3):
    folder, history, sent = s3.new_folder(), SaveHistory(), []
    tensors = {"weight": torch.randn(20_000, 16), "sum": torch.rand(20_000), "keys": torch.arange(20_000)}
    for step in range(3):
        for tensor in tensors.values():
            tensor[step::200] += 1
        write(f"{folder}/last.ckpt", tensors, s3.options, history)
        sent.append(sum(size for _, size, _ in s3.requests()))
    assert max(sent[1:]) < 0.02 * sent[0]
    torch.testing.assert_close(read(f"{folder}/last.ckpt", s3.options), tensors, atol=0, rtol=0)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))])
def test_any_series_of_edits_saves_and_removals_reads_back_bit_for_bit(tmp_path, seed):
    draw, history, saved, formats = random.Random(seed), SaveHistory(), {}, set()
    folder = f"memory://{tmp_path.name}" if seed % 2 else tmp_path
    torch.manual_seed(seed)
    kinds = [(torch.float32, 8), (torch.bfloat16, 3), (torch.uint8, 7), (torch.int64,), (torch.float64, 2, 3)]
    tensors = {str(kind): (100 * torch.rand(draw.randrange(300, 900), *kind[1:])).to(kind[0]) for kind in kinds}
    tensors |= {"scalar": torch.zeros(()), "strided": torch.rand(9, 400).T, "flags": torch.zeros(2000, 1, dtype=bool)}
    with mock.patch.object(writer, "CHUNK_BYTES", draw.choice([4096, 10_000, 1 << 20])):
        for _ in range(16):
            for tensor in draw.sample(list(tensors.values()), 3):
                rows = torch.rand(tensor.shape[:1]) < draw.choice([0, 0.01, 0.05, 0.9])
                tensor[rows] = (100 * torch.rand(tensor[rows].shape)).to(tensor.dtype)
            path, some = f"{folder}/{draw.randrange(4)}", draw.sample(list(tensors), draw.choice([4, 8, 8]))
            saved[path] = {key: tensors[key].clone() for key in some}
            write(path, {key: tensors[key] for key in some}, history=history)
            if draw.random() < 0.2:
                saved.pop(gone := draw.choice(list(saved)))
                destination_for(gone).remove()
            for path, expected in saved.items():
                torch.testing.assert_close(read(path), expected, atol=0, rtol=0, check_stride=False)
                reader, key = Reader(path), draw.choice(list(expected))
                part = range(*sorted(draw.randrange(expected[key].numel() + 1) for _ in range(2)))
                assert torch.equal(reader.tensor(key).load_flat(part), expected[key].flatten()[part.start : part.stop])
                formats.add(reader.manifest["format"])
    assert formats == {1, 2}


@pytest.mark.parametrize("share", [0.001, 0.1])
def test_chains_are_compacted(tmp_path, share):
    table, history, formats = torch.randn(1 << 15, 32), SaveHistory(), []
    with mock.patch.object(incremental, "MOST_FILES", 6):
        for step in range(9):
            table[step :: round(1 / share)] += 1
            write(tmp_path / "a", {"table": table}, history=history)
            reader, sizes = Reader(tmp_path / "a"), []
            reader.verify(sizes.append)
            assert sum(sizes) == reader.item_bytes < 1.5 * table.nbytes and len(reader.manifest["files"]) <= 7
            formats.append(reader.manifest["format"])
    assert formats[:3] == [1, 2, 2] and formats.count(1) == 2
    assert torch.equal(read(tmp_path / "a")["table"], table)


@pytest.fixture
def chain(tmp_path):
    table, history = torch.randn(1000, 8), SaveHistory()
    for name in "ab":
        table[3] += 1
        write(tmp_path / name, {"table": table}, history=history)
    return table, history


@pytest.mark.parametrize("trouble", ["no links", "truncated", "failed save"])
def test_trouble_with_earlier_files_or_saves_loses_no_change(tmp_path, chain, trouble):
    table, history = chain
    table[5] += 1
    if trouble == "truncated":
        os.truncate(next((tmp_path / "b").glob("*rows*")), 3)
    elif trouble == "failed save":
        with mock.patch.object(writer, "_write_metadata", side_effect=OSError), pytest.raises(CheckpointError):
            write(tmp_path / "c", {"table": table}, history=history)
    refusal = OSError(errno.ENOTSUP, "Operation not supported") if trouble == "no links" else os.link
    with mock.patch.object(os, "link", side_effect=refusal), mock.patch.object(incremental.log, "warning") as warn:
        write(tmp_path / "c", {"table": table}, history=history)
    assert torch.equal(read(tmp_path / "c")["table"], table)
    assert (warn.called, bool(patched_keys(tmp_path / "c"))) == (trouble == "no links", trouble == "failed save")
    assert len(list((tmp_path / "c").iterdir())) == 1 + len(Reader(tmp_path / "c").manifest["files"])


@pytest.mark.parametrize("protocol", ["file", "memory"])
@pytest.mark.parametrize("damaged", ["0", "1", "2", "3", "patch"])
def test_the_next_save_finds_inherited_damage_and_writes_in_full(tmp_path, protocol, damaged):
    tensors, history = {key: torch.randn(1000, 8) for key in "0123"}, SaveHistory()
    folder, store = f"{protocol}://{tmp_path}", fsspec.filesystem(protocol)

    def save(name):
        tensors["3"][3] += 1
        write(f"{folder}/{name}", tensors, history=history)

    save("full")
    save("patched")
    entries = Reader(f"{folder}/patched").manifest["tensors"]
    item = entries["3"]["chunks"][0]["patches"][0] if damaged == "patch" else entries[damaged]["chunks"][0]
    file = f"{tmp_path}/patched/{item['file']}"
    data = bytearray(store.cat_file(file))
    data[item["start"] + item["length"] // 2] ^= 1
    store.pipe_file(file, bytes(data))
    with (
        mock.patch.object(incremental, "_PATCH_SHARE", 100),  # no compaction comes to the rescue
        mock.patch.object(incremental.log, "warning") as warn,
    ):
        save("next")
        destination_for(f"{folder}/patched").remove()  # as top-1 does
        torch.testing.assert_close(read(f"{folder}/next"), tensors, atol=0, rtol=0)
        assert len(store.ls(f"{tmp_path}/next")) == 1 + len(Reader(f"{folder}/next").manifest["files"])
        save("later")
    assert warn.call_count == 1 and "is damaged" in warn.call_args.args[0]
    torch.testing.assert_close(read(f"{folder}/later"), tensors, atol=0, rtol=0)
    assert patched_keys(f"{folder}/later") == {"3"}


def test_a_copy_that_the_store_damages_never_replaces_the_good_checkpoint(tmp_path):
    path, history = f"memory://{tmp_path}/last.ckpt", SaveHistory()
    tensors = {key: torch.randn(1000, 8) for key in "0123"}

    def copy_badly(store, source, target, size):
        data = bytearray(store.cat_file(source))
        data[-4000] ^= 1
        store.pipe_file(target, bytes(data))

    write(path, tensors, history=history)
    with mock.patch.object(stores, "start_copy", copy_badly), mock.patch.object(incremental.log, "warning"):
        write(path, tensors, history=history)
    torch.testing.assert_close(read(path), tensors, atol=0, rtol=0)


def test_a_save_reads_what_it_inherits_exactly_once(tmp_path):
    path, history = f"memory://{tmp_path}/a", SaveHistory()
    tensors = {str(key): torch.randn(1000, 8) for key in range(8)}
    write(path, tensors, history=history)
    real = stores.RangeReader.readinto
    with mock.patch.object(stores.RangeReader, "readinto", autospec=True, side_effect=real) as reads:
        write(path, tensors, history=history)
    assert sum(len(call.args[1]) for call in reads.call_args_list) == Reader(path).item_bytes


def test_a_damaged_patch_is_named(tmp_path, chain):
    (file,) = (tmp_path / "b").glob("*rows*")
    file.write_bytes(b"\4" + file.read_bytes()[1:])
    for action in (read, lambda path: Reader(path).verify()):
        with pytest.raises(CheckpointError, match=f"{file} is damaged"):
            action(tmp_path / "b")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_stock_torch_refuses_a_patched_tensor_rather_than_load_its_old_rows(tmp_path, chain):
    dcp.load({"table": torch.empty(1000, 8)}, checkpoint_id=tmp_path / "a")
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"table": torch.empty(1000, 8)}, checkpoint_id=tmp_path / "b")


@pytest.mark.parametrize("width", [1, 3, 6, 8, 12, 16])
def test_rows_that_differ_in_one_or_two_bits_have_different_hashes(width):
    flips = [(), *combinations(range(8 * width), 1), *combinations(range(8 * width), 2)]
    bits = np.tile(np.random.default_rng(width).integers(2, size=8 * width, dtype=np.uint8), (len(flips), 1))
    for row, flip in zip(bits, flips, strict=True):
        row[list(flip)] ^= 1
    assert len(np.unique(RowHasher()(np.packbits(bits, axis=1)))) == len(flips)


def test_hashes_depend_on_the_order_of_values_and_leave_the_global_generators_alone():
    rows, before = torch.tensor([[1.0, 2, 3], [2, 1, 3], [1, 2, 3]]), (torch.get_rng_state(), np.random.get_state()[2])
    first, swapped, again = RowHasher()(row_bytes(rows))
    assert first == again != swapped
    assert torch.equal(torch.get_rng_state(), before[0]) and np.random.get_state()[2] == before[1]


def test_format_2_gives_the_recorded_values_and_resumes(ranks):
    saved, recorded = load(FIXTURE), json.loads(FIXTURE.with_suffix(".json").read_text())
    assert {key: value.tolist() for key, value in saved["state_dict"].items()} == recorded
    assert {"state_dict.user.weight", "state_dict.user.slot_keys", "state_dict.item.weight"} <= patched_keys(FIXTURE)
    assert (Reader(FIXTURE).manifest["format"], saved["global_step"]) == (2, 3)
    ranks(1).run(resumes_the_fixture, recorded)


def resumes_the_fixture(recorded):
    trainer = make_trainer(max_epochs=9, limit_train_batches=0)
    trainer.fit(Shop(rows=256), loader(1, shop_batch), ckpt_path=FIXTURE)
    state = trainer.strategy.full_state_dict()
    assert torch.equal(state.pop("user.settings"), Shop(rows=256).state_dict()["user.settings"])  # the fixture has none
    assert {key: value.tolist() for key, value in state.items()} == recorded
