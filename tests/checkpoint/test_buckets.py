"""Checkpoints at a URL: on a real S3 server, and on other kinds of fsspec file system."""

import io
import os
import pickle
import shutil
import signal
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_shard import CheckpointError, consolidate, read_table
from lightning_shard.checkpoint import full, remote, writer
from lightning_shard.checkpoint.destinations import destination_for
from lightning_shard.checkpoint.incremental import SaveHistory
from lightning_shard.checkpoint.reader import Reader
from tests.checkpoint.saves import assert_at, read, write
from tests.legs import error_of, leg
from tests.models import Zoo, assert_same, everywhere, loader, make_trainer, train_plainly
from tests.ranks import DEFAULT, Ranks, rank

pytestmark = pytest.mark.skipif(DEFAULT.simulated, reason="no destination depends on the device")
ROWS = everywhere("row_wise")


def values(fill, count=3):
    return {"values": torch.full((count,), fill)}


def found(path, options):
    return read(path, options)["values"][0].item()


def two_days(s3, folder):
    def day(tables, number, load):
        callback = ModelCheckpoint(folder, "{step}", save_last=True)
        return leg(Zoo(seed=number - 1), tables, load, number=number, strategy=strategy, callbacks=[callback])

    strategy = {"storage_options": s3.options}
    day(ROWS, 1, "last")
    if rank() == 0:  # what killed saves leave, newer than the whole one
        for name in ("last-v1.ckpt", "step=6.ckpt"):
            s3.store.pipe_file(f"{folder}/{name}/__0_0123456789ab.distcp", b"part")
    trainer = day(everywhere("column_wise"), 2, "last")
    assert trainer.ckpt_path == f"{folder}/last.ckpt"
    assert_same(trainer, train_plainly(Zoo(), 6))


def resumes_alone(s3, path):
    trainer = leg(Zoo(seed=1), None, path, number=3, strategy={"storage_options": s3.options})
    assert_same(trainer, train_plainly(Zoo(), 9, sizes=[2] * 6 + [1] * 3))
    trainer.strategy.unshard()
    assert "is a directory" in error_of(trainer.save_checkpoint, path, weights_only=True)
    assert "s3://mistyped/a" in error_of(trainer.save_checkpoint, "s3://mistyped/a", weights_only=True)
    trainer.save_checkpoint(f"{path}.plain", weights_only=True)
    assert torch.load(io.BytesIO(s3.store.cat_file(f"{path}.plain")))["global_step"] == 9


def test_a_run_saves_to_a_bucket_removes_old_checkpoints_and_resumes_from_the_last_whole_one(ranks, s3):
    ranks(2).run(s3.call, two_days, folder := s3.new_folder())
    names = [name.partition("/")[0] for name in s3.names(folder)]
    assert names == ["last-v1.ckpt"] + ["last.ckpt"] * 3 + ["step=6.ckpt"] * 3
    assert_at(f"{folder}/step=6.ckpt", train_plainly(Zoo(), 6, sizes=[2] * 6), 6, s3.options)
    ranks(1).run(s3.call, resumes_alone, f"{folder}/last.ckpt")


def finds_rescues(s3, folder):
    strategy, trainer = {"storage_options": s3.options}, leg(Zoo(), ROWS)
    for name in ("on_exception.ckpt", "hpc_ckpt_1.ckpt"):
        trainer.save_checkpoint(f"{folder}/{name}", storage_options=s3.options)
    s3.store.pipe_file(f"{folder}/hpc_ckpt_2.ckpt/__0_0123456789ab.distcp", b"part")
    requeued = leg(Zoo(seed=1), ROWS, "hpc", strategy=strategy, default_root_dir=folder)
    rescued = leg(Zoo(seed=1), ROWS, number=2, strategy=strategy, callbacks=[OnExceptionCheckpoint(folder)])
    for trainer in (requeued, rescued):
        assert_same(trainer, train_plainly(Zoo(), 6))


def test_a_requeued_or_rescued_run_finds_its_checkpoint_in_a_bucket(ranks, s3):
    ranks(1).run(s3.call, finds_rescues, folder := s3.new_folder())
    assert not any(name.startswith("on_exception") for name in s3.names(folder))  # removed after a good run


def refused_uploads(s3, path):
    strategy = {"storage_options": s3.options}
    leg(Zoo(), ROWS, save=path, strategy=strategy)
    trainer, before = leg(Zoo(), ROWS, path, strategy=strategy), s3.names(path)
    for pattern in ("PUT .*partial", "PUT .*/__0_", "PUT .*/__1_", r"PUT .*/\.metadata"):
        s3.refuse(pattern)
        error = error_of(trainer.save_checkpoint, path)
        assert f"Cannot write {path}" in error and "Refused by the test" in error
        if rank() == 0:
            assert_at(path, train_plainly(Zoo(), 3), 3, s3.options)
            assert s3.names(path) == before or "metadata" in pattern
        trainer.strategy.barrier()
    s3.refuse("GET .*/__1_")
    assert f"Cannot read the checkpoint file {path}/__1_" in error_of(leg, Zoo(), ROWS, path, strategy=strategy)
    trainer.strategy.barrier()
    s3.refuse(None)
    trainer.save_checkpoint(path)
    assert_at(path, train_plainly(Zoo(), 6), 6, s3.options)


def test_a_refused_request_fails_on_every_rank_and_leaves_the_old_checkpoint_whole(ranks, s3):
    ranks(2).run(s3.call, refused_uploads, f"{s3.new_folder()}/last.ckpt")


class Untouched(Zoo):
    def training_step(self, batch, batch_idx):
        raise AssertionError("Training began.")


def unusable_folders(s3, folder):
    def error(folder):
        return error_of(leg, Untouched(), strategy={"storage_options": s3.options}, callbacks=[ModelCheckpoint(folder)])

    assert "Cannot write s3://mistyped/run" in error("s3://mistyped/run")
    s3.refuse("PUT")
    assert f"Cannot write {folder}" in error(folder)


def test_a_bucket_that_is_missing_or_read_only_is_refused_before_the_first_step(ranks, s3):
    ranks(2).run(s3.call, unusable_folders, s3.new_folder())
    assert not s3.store.exists("mistyped")


def killed_before_the_commit(s3, path):
    with mock.patch.object(remote.RemoteDirectory, "commit", lambda _: os.kill(os.getpid(), signal.SIGKILL)):
        write(path, values(2), s3.options)


def test_what_a_killed_save_left_is_no_checkpoint_and_the_next_save_clears_it(s3):
    folder = s3.new_folder()
    with Ranks(1) as doomed:
        assert doomed.outcomes(s3.call, killed_before_the_commit, f"{folder}/killed") == [(False, "died")]
    assert len(s3.names(folder)) == 2 and destination_for(f"{folder}/killed", s3.options).saved_at() is None
    with pytest.raises(CheckpointError, match="is not a checkpoint directory"):
        Reader(f"{folder}/killed", storage_options=s3.options)
    write(f"{folder}/next", values(1), s3.options)
    assert [name.partition("/")[0] for name in s3.names(folder)] == ["next"] * 2


def killed_while_uploading(s3, path, is_file):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    async def die_between_parts(*_, **__):
        die()

    if is_file:
        with (
            mock.patch("s3fs.core.calculate_chunksize", return_value=1024),
            mock.patch.object(type(s3.store), "_upload_file_part_concurrent", die_between_parts),
        ):
            full.publish(destination_for(path, s3.options), values(2, 1024))
    else:
        with mock.patch("s3fs.core.S3File.commit", die):
            write(path, values(2, 3 << 18), s3.options)


@pytest.mark.parametrize("is_file", [False, True])
def test_the_next_save_aborts_the_upload_of_a_killed_save_and_no_other(s3, is_file):
    if is_file and not hasattr(pytest.importorskip("s3fs.core"), "calculate_chunksize"):
        pytest.skip("this s3fs has no function through which to make a small file's upload take several parts")
    folder = s3.new_folder()
    bucket = folder.split("/")[2]
    running = destination_for(f"{folder}/killed-not", s3.options)
    running.prepare()
    others = {"run/killed.txt", f"run/killed-not/__0_{running.token}.distcp"}
    for key in others:
        s3.store.call_s3("create_multipart_upload", Bucket=bucket, Key=key)
    with Ranks(1) as doomed:
        assert doomed.outcomes(s3.call, killed_while_uploading, f"{folder}/killed", is_file) == [(False, "died")]
    assert len(s3.store.list_multipart_uploads(bucket)) == 3
    for name in ("next", "killed-not"):
        write(f"{folder}/{name}", values(1), s3.options)
    assert {upload["Key"] for upload in s3.store.list_multipart_uploads(bucket)} == others


def test_a_killed_saves_upload_is_aborted_only_once_no_live_save_uploads_the_same_file(s3):
    folder = s3.new_folder()
    bucket = folder.split("/")[2]
    running = destination_for(f"{folder}/last.ckpt", s3.options)
    running.prepare_file()
    with mock.patch.object(os, "getpid", lambda: 99999999):
        killed = destination_for(f"{folder}/last.ckpt", s3.options)
    killed.prepare_file()
    live, _ = (s3.store.call_s3("create_multipart_upload", Bucket=bucket, Key="run/last.ckpt") for _ in range(2))
    write(f"{folder}/next", values(1), s3.options)
    assert len(s3.store.list_multipart_uploads(bucket)) == 2
    s3.store.call_s3("abort_multipart_upload", Bucket=bucket, Key="run/last.ckpt", UploadId=live["UploadId"])
    running.clean_up()
    write(f"{folder}/next", values(2), s3.options)
    assert s3.store.list_multipart_uploads(bucket) == []
    assert all(name.startswith("next/") for name in s3.names(folder))


def test_a_large_file_streams_in_parts_and_a_failed_upload_is_aborted(s3):
    path, large = f"{s3.new_folder()}/a", values(2, 3 << 19)
    write(path, values(1), s3.options)
    with mock.patch.object(writer, "CHUNK_BYTES", 1 << 20):
        s3.refuse("PUT .*partNumber=2")
        with pytest.raises(CheckpointError, match="Refused by the test"):
            write(path, large, s3.options)
        s3.refuse(None)
        assert (found(path, s3.options), len(s3.names(path))) == (1, 2)
        assert s3.store.list_multipart_uploads(path.split("/")[2]) == []
        write(path, large, s3.options)
    assert max(size for _, size, _ in s3.requests()) < 7 << 20
    stored = Reader(path, storage_options=s3.options).tensor("values")
    s3.requests()
    assert stored.load_flat(range(200_000, 200_010)).tolist() == [2] * 10
    ((_, _, asked),) = s3.requests()
    first, last = map(int, asked.removeprefix("bytes=").split("-"))
    assert first > 1 << 20 and last - first < 1.01 * (1 << 20)


def test_damage_in_a_bucket_is_named(s3):
    write(path := f"{s3.new_folder()}/a", values(1), s3.options)
    file = f"{path}/{s3.names(path)[1]}"
    data = s3.store.cat_file(file)
    for damaged, words in [(data[:-1] + b"?", "is damaged"), (data[:-1], "bytes instead of"), (None, "is missing")]:
        s3.store.pipe_file(file, damaged) if damaged else s3.store.rm_file(file)
        with pytest.raises(CheckpointError, match=f"{file} .*{words}"):
            read(path, s3.options)


def test_other_objects_are_never_overwritten_or_removed(s3):
    folder = s3.new_folder()
    s3.store.pipe_file(f"{folder}/notes.txt", b"mine")
    with pytest.raises(CheckpointError, match="a directory with other files"):
        write(folder, values(1), s3.options)
    s3.store.pipe_file(f"{folder}/a[1]", b"an ordinary checkpoint")
    for name in ("a[1]", "a1", "a[1]x"):  # neither a glob nor a prefix
        write(f"{folder}/{name}", values(1), s3.options)
    assert "a[1]" not in s3.names(folder) and found(f"{folder}/a[1]", s3.options) == 1
    for name in ("a[1]", "absent"):
        destination_for(f"{folder}/{name}", s3.options).remove()
    assert [name.partition("/")[0] for name in s3.names(folder)] == ["a1", "a1", "a[1]x", "a[1]x", "notes.txt"]


def test_credentials_do_not_travel_between_ranks(s3):
    place = destination_for("s3://bucket/a", s3.options)
    assert s3.options["key"].encode() not in pickle.dumps(place.with_options(None))


@pytest.mark.parametrize("removes", [False, True])
def test_another_job_may_save_before_any_one_request_of_ours(tmp_path, removes):
    store, table = remote.RemoteDirectory._store, {"values": torch.zeros(1000)}
    for moment in range(100):
        path, calls, history = f"memory://{tmp_path.name}/{moment}/last.ckpt", iter(range(1000)), SaveHistory()
        write(path, table, history=history)

        def interleaved(place, path=path, calls=calls, moment=moment):
            if next(calls) == moment:
                if removes:
                    destination_for(path).remove()
                write(path, values(2))
            return store.fget(place)

        with mock.patch.object(remote.RemoteDirectory, "_store", property(interleaved)):
            write(path, table, history=history)  # which copies the file that it replaces
        assert found(path, None) in (0, 2)
        if next(calls) <= moment:
            break
    assert 10 < moment < 99


def test_a_file_system_with_real_directories_works_too(tmp_path):
    path, options = "dir://runs/a", {"path": str(tmp_path), "target_protocol": "file"}
    (tmp_path / "runs").mkdir()
    for fill in (1, 2):
        write(path, values(fill), options)
        assert (found(path, options), len(list(tmp_path.rglob("*")))) == (fill, 4)
    destination_for(path, options).remove()
    assert list(tmp_path.rglob("*")) == [tmp_path / "runs"]


def resumes_last(folder):
    trainer = make_trainer(ROWS, callbacks=[ModelCheckpoint(folder, save_top_k=0)], max_epochs=2)
    with pytest.warns(UserWarning, match="Passing over .*last-v1.ckpt"):
        trainer.fit(Zoo(seed=1), loader(3, first=3), ckpt_path="last")
    assert_same(trainer, train_plainly(Zoo(), 6))


def saves(path):
    leg(Zoo(), ROWS, save=path)


def test_last_passes_over_a_directory_that_a_mounted_bucket_was_left_with(ranks, tmp_path):
    ranks(1).run(saves, tmp_path / "last.ckpt")
    shutil.copytree(tmp_path / "last.ckpt", tmp_path / "last-v1.ckpt", ignore=shutil.ignore_patterns(".metadata"))
    os.utime(tmp_path / "last-v1.ckpt")
    ranks(1).run(resumes_last, tmp_path)


def reads_a_signed_address(folder):
    class Signed(SimpleHTTPRequestHandler):
        def do_GET(self):
            super().do_GET() if self.path.endswith(query) else self.send_error(403)

    query = "?credential=a%2Fb&signature=" + "0" * 300
    saves(folder / "a")
    for name in ("a.ckpt", "a.safetensors"):
        consolidate(folder / "a", folder / name)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(Signed, directory=folder)) as server,
        mock.patch.dict(os.environ, no_proxy="127.0.0.1"),
    ):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/a"
        read_table(f"{address}.safetensors{query}", "user")
        trainer = leg(Zoo(seed=1), ROWS, f"{address}.ckpt{query}", strategy={"storage_options": {"key": "for S3"}})
        server.shutdown()
    assert_same(trainer, train_plainly(Zoo(), 6))


def test_a_file_is_read_from_a_signed_web_address(ranks, tmp_path):
    ranks(1).run(reads_a_signed_address, tmp_path)


def cannot_list(s3, folder):
    def last():
        callbacks = [ModelCheckpoint(folder, save_top_k=0)]
        return leg(Zoo(), ROWS, "last", strategy={"storage_options": s3.options}, callbacks=callbacks)

    def requeued():
        trainer = make_trainer(strategy={"storage_options": s3.options}, default_root_dir=folder)
        return trainer.fit(Zoo(), loader(1), ckpt_path="hpc")

    assert last().ckpt_path is None
    assert "no HPC checkpoint was found" in error_of(requeued)
    s3.refuse("GET|HEAD")
    assert "Refused by the test" in error_of(requeued)
    assert "Refused by the test" in error_of(last)


def test_a_refused_listing_is_not_taken_for_a_folder_without_a_last_checkpoint(ranks, s3):
    ranks(1).run(s3.call, cannot_list, s3.new_folder().removesuffix("/run"))


def resumes_in(first, second):
    leg(Zoo(), ROWS, callbacks=[ModelCheckpoint(first, "{step}")])
    callback = ModelCheckpoint(second, "{step}", every_n_train_steps=1)
    leg(Zoo(), ROWS, f"{first}/step=3.ckpt", callbacks=[callback])
    assert_at(f"{first}/step=3.ckpt", train_plainly(Zoo(), 3), 3)
    paths = [os.path.join(second, f"step={step}.ckpt") for step in (4, 5, 6)]
    assert [path for path in paths if destination_for(path).saved_at()] == paths[-1:]


@pytest.mark.parametrize("second", ["memory://{}/tuesday", "memory://{}/monday/", "{}"])
def test_top_k_spares_the_checkpoint_in_a_bucket_that_the_run_resumed_from(ranks, tmp_path, second):
    ranks(1).run(resumes_in, f"memory://{tmp_path}/monday", second.format(tmp_path))


def resumes_from_last_elsewhere(folder):
    leg(Zoo(), ROWS, callbacks=[ModelCheckpoint(f"{folder}/monday", "{step}", save_last=True)])
    leg(Zoo(), ROWS, f"{folder}/monday/last.ckpt", callbacks=[ModelCheckpoint(f"{folder}/mon", "{step}")])
    assert_at(f"{folder}/monday/step=3.ckpt", train_plainly(Zoo(), 3), 3)


def test_top_k_spares_the_best_checkpoint_of_another_folder_in_a_bucket(ranks, tmp_path):
    ranks(1).run(resumes_from_last_elsewhere, f"memory://{tmp_path.name}")
