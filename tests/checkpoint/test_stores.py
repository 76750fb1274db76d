"""What the back ends do differently: pending copies, globs, copies in parts and accounts."""

import threading
from unittest import mock

import fsspec
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_shard import CheckpointError
from lightning_shard.checkpoint import files, incremental, remote, stores
from lightning_shard.checkpoint.destinations import destination_for
from lightning_shard.checkpoint.incremental import SaveHistory
from tests.checkpoint import clouds
from tests.checkpoint.saves import patched_keys, read, write
from tests.legs import error_of, leg
from tests.models import Zoo, assert_same, loader, train_plainly


@pytest.mark.parametrize(("delay", "is_shared"), [(3, True), (10**9, False)])
def test_a_pending_copy_is_waited_for_and_one_that_never_ends_is_written_instead(tmp_path, delay, is_shared):
    path, options = f"mock-az://{tmp_path.name}/last.ckpt", {"account_name": "ours", "delay": delay}
    table, history = torch.randn(1000, 8), SaveHistory()
    with (
        mock.patch.multiple(remote, _COPY_POLL=0.001, _LONGEST_COPY_WAIT=0.01),
        mock.patch.object(incremental.log, "warning") as warn,
    ):
        for _ in range(2):
            table[3] += 1
            write(path, {"table": table}, options, history)
    assert torch.equal(read(path, options)["table"], table)
    assert bool(patched_keys(path, options)) == is_shared != warn.called
    assert all(entry["size"] for entry in clouds.Azure(**options).ls(path))


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_a_file_that_was_stored_incomplete_replaces_nothing(tmp_path, protocol):
    path, store = f"{protocol}://{tmp_path}/last.ckpt", fsspec.filesystem(protocol)
    write(path, {"value": torch.tensor(1)})
    earlier = store.find(str(tmp_path))
    kind = type(destination_for(path))
    real = kind.created_sizes

    def after_a_loss(place, names):
        for file in store.find(str(tmp_path)):
            if file.endswith(tuple(names)):
                store.pipe_file(file, b"")
        return real(place, names)

    with mock.patch.object(kind, "created_sizes", after_a_loss), pytest.raises(CheckpointError, match="with 0 bytes"):
        write(path, {"value": torch.tensor(2)})
    assert read(path)["value"] == 1 and store.find(str(tmp_path)) == earlier


@pytest.mark.parametrize("protocol", ["mock-gs", "memory", "dir"])
def test_a_path_with_glob_characters_means_itself(tmp_path, protocol):
    options = {"path": f"/{tmp_path.name}", "target_protocol": "mock-gs"} if protocol == "dir" else {}
    folder, history = f"{protocol}://{tmp_path.name}", SaveHistory()
    write(f"{folder}/runa/last.ckpt", {"table": torch.zeros(1)}, options)
    table = torch.randn(1000, 8)
    for _ in range(2):
        table[3] += 1
        write(f"{folder}/run[a]/last.ckpt", {"table": table}, options, history)
    assert torch.equal(read(f"{folder}/run[a]/last.ckpt", options)["table"], table)
    with files.publishing(f"{folder}/run[a]/*.npy", options) as staged:
        staged.write_text("exported")
    store, inner = fsspec.url_to_fs(folder, **options)
    assert store.cat_file(f"{inner}/run[a]/*.npy") == b"exported"
    destination_for(f"{folder}/run[a]/last.ckpt", options).remove()
    assert read(f"{folder}/runa/last.ckpt", options)["table"] == 0


def test_s3_copies_the_parts_of_a_large_file_at_once_and_aborts_a_failed_copy(s3):
    path, table, history = f"{s3.new_folder()}/run[a]", torch.randn(3 << 10, 512), SaveHistory()
    store, both_parts = s3.store, threading.Barrier(2, timeout=30)
    real = store.call_s3

    def call_s3(method, *defaults, **arguments):
        if method == "upload_part_copy":
            both_parts.wait()
        return real(method, *defaults, **arguments)

    write(path, {"table": table}, s3.options, history)
    s3.requests()
    table[3] += 1
    with mock.patch.object(stores, "_PART_BYTES", 5 << 20), mock.patch.object(store, "call_s3", call_s3):
        write(path, {"table": table}, s3.options, history)
        assert patched_keys(path, s3.options) and torch.equal(read(path, s3.options)["table"], table)
        assert sum("partNumber" in line for line, _, _ in s3.refuse("PUT .*partNumber=2")) == 2
        bucket, key, _ = store.split_path(path)
        largest = max(store.ls(path, detail=True, refresh=True), key=lambda entry: entry["size"])
        with pytest.raises(PermissionError):
            stores.start_copy(store, largest["name"], f"{bucket}/{key}.copy", largest["size"])
    assert store.list_multipart_uploads(bucket) == []


def trains_with_an_account(folder):
    for number in (1, 2):
        callbacks = [ModelCheckpoint(folder, "{step}", save_last=True)]  # before the strategy exists
        strategy = {"storage_options": {"account_name": "ours"}}
        trainer = leg(Zoo(seed=number - 1), load="last", number=number, strategy=strategy, callbacks=callbacks)
    assert_same(trainer, train_plainly(Zoo(), 6))
    plain = L.Trainer(accelerator="cpu", devices=1, logger=False, callbacks=[ModelCheckpoint(folder)])
    assert "account_name" in error_of(plain.fit, Zoo(), loader(1))
    assert "Protocol not known" in error_of(ModelCheckpoint, "mistyped://bucket")


def test_an_account_that_only_the_storage_options_name_is_enough(ranks, tmp_path):
    ranks(1).run(trains_with_an_account, f"mock-az://{tmp_path.name}")
