"""A path holds one whole checkpoint, whoever else writes there and whatever the file system lacks."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from lightning_shard import CheckpointError
from lightning_shard.checkpoint import files, local, staging
from lightning_shard.checkpoint.destinations import destination_for
from lightning_shard.checkpoint.reader import Reader
from tests.checkpoint import saves
from tests.legs import contents, leg
from tests.models import Zoo, everywhere
from tests.ranks import Ranks, rank


def write(path, value):
    saves.write(path, {"values": torch.full((3,), value)})


def read(path):
    return Reader(path).tensor("values").load()[0].item()


def saves_again_and_again(folder, seed, times):
    trainer = leg(Zoo(seed=seed), everywhere("row_wise"), save=folder / f"job{seed}.ckpt")
    deadline = time.monotonic() + 60
    while len(list(folder.glob("job*.ckpt"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    jobs, seen = [contents(folder / f"job{job}.ckpt")["state_dict"] for job in range(2)], set()
    for _ in range(times):
        trainer.save_checkpoint(folder / "last.ckpt")
        if rank() == 0:
            found = contents(folder / "last.ckpt")["state_dict"]
            (job,) = [i for i, own in enumerate(jobs) if all(torch.equal(own[key], found[key]) for key in own)]
            seen.add(job)
    return seen


@pytest.mark.slow
def test_two_jobs_that_save_to_one_path_leave_one_jobs_whole_checkpoint(tmp_path):
    def job(seed):
        with Ranks(2) as pool:
            return pool.run(saves_again_and_again, tmp_path, seed, 40)[0]

    with ThreadPoolExecutor(2) as threads:
        assert set.union(*threads.map(job, range(2))) == {0, 1}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job0.ckpt", "job1.ckpt", "last.ckpt"]
    assert len(list((tmp_path / "last.ckpt").iterdir())) == 3


def test_many_quick_writers_never_spoil_a_read(tmp_path):
    def job(value):
        for _ in range(100):
            write(tmp_path / "last.ckpt", value)
            assert read(tmp_path / "last.ckpt") in range(3)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(job, range(3)))
    assert len(list(tmp_path.rglob("*"))) == 3


@pytest.mark.parametrize("earlier", ["nothing", "directory", "file"])
@pytest.mark.parametrize("removes", [False, True])
def test_another_job_may_save_before_any_one_change_of_ours(tmp_path, earlier, removes):
    for moment in range(100):
        path, calls = tmp_path / str(moment) / "last.ckpt", iter(range(1000))
        write(path if earlier == "directory" else path.with_name("other.ckpt"), 0)
        if earlier == "file":
            path.write_text("ordinary")

        def interleaved(real, path=path, calls=calls, moment=moment):
            def call(*args, **kwargs):
                if next(calls) == moment:
                    if removes:
                        local.remove(path)
                    write(path, 2)
                return real(*args, **kwargs)

            return call

        names = ("rename", "replace", "unlink", "mkdir", "fsync", "listdir", "scandir")
        with mock.patch.multiple(os, **{name: interleaved(getattr(os, name)) for name in names}):
            try:
                write(path, 1)
            except CheckpointError:
                assert removes  # the directory went while our files were moving in
        assert read(path) in (1, 2)
        if next(calls) <= moment:
            break
    assert 5 < moment < 99


def test_an_open_checkpoint_stays_readable_when_it_is_replaced(tmp_path):
    write(tmp_path / "a", 1)
    reader = Reader(tmp_path / "a")
    write(tmp_path / "a", 2)
    assert reader.tensor("values").load().tolist() == [1, 1, 1]
    reader.close()
    with pytest.raises(CheckpointError, match="Another job saved over"):
        reader.tensor("values").load()


def test_what_a_killed_save_left_is_cleared_and_a_running_ones_is_not(tmp_path):
    running = staging.beside(tmp_path / "a")
    dead = running.with_name(running.name.replace(f"-{os.getpid()}-", "-99999999-"))
    elsewhere, idle = (tmp_path / f".lightning-shard-far-99999999-{token}.partial" for token in "ab")
    for directory in (running, dead, elsewhere, idle):
        directory.mkdir()
    os.utime(idle, (0, 0))
    write(tmp_path / "hpc_ckpt_1.ckpt", 1)
    assert set(tmp_path.iterdir()) == {running, elsewhere, tmp_path / "hpc_ckpt_1.ckpt"}
    assert "ckpt" not in staging.beside(tmp_path / "hpc_ckpt_2.ckpt").name  # which a requeued job would look for


@pytest.mark.parametrize("differs", ["_PID_NAMESPACE", "_BOOT_ID"])
@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_a_job_with_our_host_name_and_other_process_ids_keeps_its_staged_files(tmp_path, differs, protocol):
    (tmp_path / "theirs").write_text("another container or machine")
    with mock.patch.object(staging, differs, tmp_path / "theirs"), mock.patch.object(os, "getpid", lambda: 99999999):
        theirs = destination_for(f"{protocol}://{tmp_path}/a")
    name = f"__0_{theirs.token}.distcp"
    theirs.prepare()
    with theirs.create(name) as stream:
        stream.write(b"rows")
    write(f"{protocol}://{tmp_path}/b", 1)
    assert theirs.created_sizes([name]) == {name: 4}


def test_a_file_system_that_renames_and_syncs_no_directory_is_enough(tmp_path):
    rename, fsync = Path.rename, os.fsync

    def rename_files(source, target):
        if source.is_dir():
            raise OSError(errno.ENOTSUP, "Operation not supported")
        return rename(source, target)

    def sync_files(descriptor):
        if os.path.isdir(descriptor):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    with mock.patch.object(Path, "rename", rename_files), mock.patch.object(os, "fsync", sync_files):
        for value in (1, 2):
            write(tmp_path / "a", value)
            assert (read(tmp_path / "a"), len(list(tmp_path.rglob("*")))) == (value, 3)
        local.remove(tmp_path / "a")
    assert not list(tmp_path.iterdir())


def test_a_mounted_bucket_that_renames_not_even_a_file_works(tmp_path):
    refuse, path = mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")), tmp_path / "a"
    with mock.patch.multiple(os, rename=refuse, replace=refuse):
        for value in (1, 2):
            saves.write(path, {"value": torch.tensor(value)})
            assert saves.read(path)["value"] == value and len(list(tmp_path.rglob("*"))) == 3
        destination_for(path).remove()
        with files.publishing(path, None) as staged:
            staged.write_text("exported")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "exported"
