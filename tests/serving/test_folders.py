"""Hugging Face folders, as the safetensors library writes and reads them. tests/libraries has transformers' own."""

import json
import os
import random
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from unittest import mock

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from safetensors.torch import load_file, save_file
from torch import nn

from lightning_shard import CheckpointError, WarmStart, cli, consolidate, read_table
from lightning_shard.checkpoint import files, renames, safetensors_reader
from lightning_shard.checkpoint.warm_pretrained import in_model_form
from lightning_shard.serving import safetensors_writer
from tests.callbacks.days import MONDAY, TUESDAY, Shop, assert_trains_like, by_hand, save_monday, warm_fit
from tests.legs import error_of
from tests.models import everywhere
from tests.ranks import rank

INDEX = "model.safetensors.index.json"
BLOCKS = {"shard_dense": True}
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


def write_pieces(state, folder):
    folder.mkdir(exist_ok=True)
    weight_map = {key: (FIRST, SECOND)[number % 2] for number, key in enumerate(state)}
    for piece in (FIRST, SECOND):
        save_file({key: value.clone() for key, value in state.items() if weight_map[key] == piece}, folder / piece)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def read_folder(folder):
    """As `from_pretrained` chooses its files."""
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    return {key: load_file(folder / piece)[key] for key, piece in weight_map.items()}


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), atol=0, rtol=0)


def pretrained():
    return Shop(MONDAY).bfloat16()


@pytest.fixture
def folder(tmp_path):
    state = pretrained().state_dict()
    del state["tables.item.weight"]  # a tied weight is stored once
    return write_pieces(state, tmp_path / "folder")


def starts_from(paths, sharding, options=None, shard_dense=False):
    for path in paths:
        callback = WarmStart(path, storage_options=options)
        strategy = {"shard_dense": shard_dense}
        trainer, _ = warm_fit(Shop(TUESDAY, seed=1), [callback], everywhere(sharding), strategy=strategy)
        assert_trains_like(trainer, by_hand(Shop(TUESDAY, seed=1), pretrained(), with_state=False))


@pytest.mark.parametrize("sharding", ["row_wise", "column_wise"])
def test_a_run_starts_from_a_folder_its_index_or_the_links_of_a_cache(ranks, folder, tmp_path, sharding):
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        (tmp_path / f"blob{number}").write_bytes(file.read_bytes())
        (snapshot / file.name).symlink_to(f"../blob{number}")
    ranks(3).run(starts_from, [folder, snapshot / INDEX], sharding, None, sharding == "row_wise")


@pytest.mark.gpu
def test_a_folder_is_read_onto_the_device(gpus, folder):
    gpus.run(starts_from, [folder], "row_wise")


def bytes_read(folder):
    read = safetensors_reader.File.read
    with mock.patch.object(safetensors_reader.File, "read", autospec=True, side_effect=read) as spy:
        warm_fit(Shop({"user": 3000}, width=90), [WarmStart(folder)], everywhere("row_wise"), strategy=BLOCKS)
    return sum(call.args[2] for call in spy.call_args_list)


def test_each_rank_reads_only_its_rows_of_tables_and_blocks(ranks, tmp_path):
    write_pieces(Shop({"user": 3000}, width=90).state_dict(), tmp_path)
    share = (1000 + 30) * 90 * 4
    assert all(share < size < share + 2000 for size in ranks(3).run(bytes_read, tmp_path))


def starts_inside(folder):
    model = Shop({"user": 20}, seed=1)
    model.tower = nn.Sequential(nn.Embedding(6, 2), nn.Linear(2, 2)).requires_grad_(False)
    trainer, lines = warm_fit(model, [WarmStart(folder)], everywhere("row_wise"))
    state = trainer.strategy.full_state_dict()
    assert torch.equal(state["tower.0.weight"], torch.arange(12.0).view(6, 2))
    assert rank() or any(line.startswith("tower.0 loaded from model.0") for line in lines)

    assert "is quantized" in error_of(warm_fit, Shop({"user": 20}), [WarmStart(folder / "codes")])


def test_the_folders_module_is_found_and_its_tables_parts_are_joined(ranks, tmp_path):
    parts = torch.arange(12.0).view(6, 2).chunk(3)
    write_pieces({f"model.0.shard_{number}.weight": part for number, part in enumerate(parts)}, tmp_path)
    write_pieces({"mix.weight": torch.ones(9, 9).to(torch.float8_e4m3fn), "scale": torch.ones(())}, tmp_path / "codes")
    ranks(2).run(starts_inside, tmp_path)


def starts_tied(folder):
    model = Shop(MONDAY, seed=1)
    model.register_buffer("same_shift", model.shift)
    warm_fit(model, [WarmStart(folder)])
    assert torch.equal(model.same_shift, Shop(MONDAY).shift)


def test_a_folder_may_have_a_tied_tensor_under_each_name(ranks, tmp_path):
    write_pieces(Shop(MONDAY).state_dict() | {"same_shift": Shop(MONDAY).shift}, tmp_path)
    ranks(2).run(starts_tied, tmp_path)


def test_any_box_of_joined_parts_is_read(tmp_path):
    draw = random.Random(0)
    table, experts = torch.randn(37, 5), torch.randn(11, 6, 4)
    state = {f"a.shard_{number}.weight": part for number, part in enumerate(table.split(3))}
    for number, expert in enumerate(experts):
        state[f"experts.{number}.gate_proj.weight"], state[f"experts.{number}.up_proj.weight"] = expert.chunk(2)
    with (
        files.opened(write_pieces(state, tmp_path), True, None) as saved,
        mock.patch.object(safetensors_reader, "_BLOCK_BYTES", 40),
    ):
        assert in_model_form(saved.state, state, {}) == saved.state
        joined = in_model_form(saved.state, {}, {})
        for _ in range(50):
            rows, cols, flat = (range(*sorted(draw.sample(range(size + 1), 2))) for size in (37, 5, experts.numel()))
            joined["a.weight"].read_into(box := torch.empty(len(rows), len(cols)), rows, cols)
            assert torch.equal(box, table[rows.start : rows.stop, cols.start : cols.stop])
            assert torch.equal(joined["experts.gate_up_proj"].load_flat(flat), experts.view(-1)[flat.start : flat.stop])
        for lost in ("a.shard_4.weight", "experts.10.up_proj.weight"):
            with pytest.raises(ValueError, match="some are missing"):
                in_model_form({key: value for key, value in saved.state.items() if key != lost}, {}, {})


def point_to(piece):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": {"shift": piece}}))


def keep_only_a_pickle(folder):
    for file in list(folder.iterdir()):
        file.rename(folder / "pytorch_model.bin")


DAMAGE = {
    f"{SECOND} is missing": lambda folder: (folder / SECOND).unlink(),
    f"{SECOND} has .* bytes instead of": lambda folder: os.truncate(
        folder / SECOND, (folder / SECOND).stat().st_size - 1
    ),
    f"{FIRST} is cut short": lambda folder: os.truncate(folder / FIRST, 20),
    "git lfs pull": lambda folder: (folder / FIRST).write_text("version https://git-lfs.github.com/spec/v1"),
    "header of .* is damaged": lambda folder: (folder / FIRST).write_bytes(b"\2\0\0\0\0\0\0\0[]"),
    "disagree on whether": lambda folder: (folder / FIRST).write_bytes((folder / SECOND).read_bytes()),
    f"but no {INDEX}": lambda folder: (folder / INDEX).unlink(),
    "without safetensors": keep_only_a_pickle,
    "not valid JSON": lambda folder: os.truncate(folder / INDEX, 30),
    "has no 'weight_map'": point_to(None),
    "'../other.safetensors', which is outside": point_to("../other.safetensors"),
    "'/other.safetensors', which is outside": point_to("/other.safetensors"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(CheckpointError, match=message):
        read_table(folder, "tables.user")


def test_a_missing_piece_raises_on_every_rank(ranks, folder):
    (folder / SECOND).unlink()
    assert all(f"{SECOND} is missing" in error for error in ranks(2).run(error_of, starts_from, [folder], "row_wise"))


def test_a_piece_that_is_replaced_while_it_is_read_is_noticed(folder):
    with files.opened(folder, True, None) as saved:
        for piece in (FIRST, SECOND):
            os.utime(folder / piece, (0, 0))
        with pytest.raises(CheckpointError, match="Another job wrote"):
            saved.state["shift"].load()


def test_a_folder_is_read_from_a_web_server_that_ignores_ranges(folder):
    pytest.importorskip("aiohttp")
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder.parent)) as server,
        mock.patch.dict(os.environ, no_proxy="127.0.0.1"),
    ):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in ("folder", "folder/", f"folder/{INDEX}?token=a%2Fb"):
            rows = read_table(f"http://127.0.0.1:{server.server_port}/{name}", "tables.user")
            assert torch.equal(rows, pretrained().tables["user"].weight)
        server.shutdown()


def starts_in_a_bucket(s3, url):
    starts_from([url, f"{url}/{INDEX}"], "row_wise", s3.options)


def test_a_folder_is_written_to_a_bucket_and_read_from_it(ranks, s3, folder):
    url = f"{s3.new_folder()}/model"
    for size in ("5GB", 500):
        consolidate(folder, url, max_shard_size=size, target_options=s3.options)
    assert not s3.store.exists(f"{url}/model.safetensors")
    ranks(2).run(s3.call, starts_in_a_bucket, url)


def saves(path):
    save_monday(Shop(MONDAY), path, everywhere("column_wise"))


def test_a_checkpoint_is_cut_into_pieces_and_other_files_stay(ranks, tmp_path):
    ranks(2).run(saves, run := tmp_path / "run.ckpt")
    consolidate(run, tmp_path / "whole.ckpt")
    expected = torch.load(tmp_path / "whole.ckpt")["state_dict"]
    (out := tmp_path / "out").mkdir()
    own = {"tokenizer.json", "adapter_model.safetensors"}
    for name in own:
        (out / name).write_text("mine")

    for size in (10**6, 600, 1500, 10**6):
        with mock.patch.object(safetensors_writer, "BLOCK_BYTES", 100):
            cli.main(["consolidate", str(run), str(out), f"--max-shard-size={size}"])
        assert_equal(read_folder(out), expected)
        pieces = [load_file(file) for file in out.glob("model*.safetensors")]
        assert sum(map(len, pieces)) == len(expected)
        assert all(len(piece) == 1 or sum(value.nbytes for value in piece.values()) <= size for piece in pieces)
    assert {file.name for file in out.iterdir()} == {*own, "model.safetensors"}
    assert all((out / name).read_text() == "mine" for name in own)

    consolidate(run, out, max_shard_size="5GB", module="mix")
    assert_equal(read_folder(out), {name: expected[f"mix.{name}"] for name in ("weight", "bias")})
    for target, options, message in [
        (run, {}, "named as a file"),
        (out / "tokenizer.json", {}, "named as a file"),
        (out, {"quantize": "int8"}, "one file"),
        (out, {"module": "mixx"}, "no module 'mixx'"),
    ]:
        with pytest.raises(ValueError, match=message):
            consolidate(run, target, max_shard_size="5GB", **options)


def test_every_dtype_is_written_as_the_library_reads_it(tmp_path):
    dtypes = (torch.bool, torch.bfloat16, torch.float64, torch.int8, torch.int64, torch.float16)
    shapes = ((), (0, 2), (3,), (3, 1, 5))
    state = {f"{dtype} {shape}": (9 * torch.rand(shape)).to(dtype) for dtype in dtypes for shape in shapes}
    consolidate(write_pieces(state, tmp_path / "a"), tmp_path / "b", max_shard_size=100)
    assert_equal(read_folder(tmp_path / "b"), state)


def test_a_write_that_fails_leaves_the_folder_as_it_was(folder, tmp_path):
    consolidate(folder, out := tmp_path / "out", max_shard_size=500)
    before = {file: file.read_bytes() for file in out.iterdir()}
    full_disk = [None, None, None, OSError("No space left on device")]
    with (
        mock.patch.object(safetensors_writer, "_write_values", side_effect=full_disk),
        pytest.raises(CheckpointError, match=r"Cannot write .* No space left"),
    ):
        consolidate(folder, out, max_shard_size=500)
    assert {file: file.read_bytes() for file in out.iterdir()} == before


class Killed(BaseException):
    pass


@pytest.mark.parametrize(("old_size", "new_size"), [(8, 8), (8, 16), (8, 99), (99, 8)])
def test_a_write_that_stops_leaves_the_earlier_weights_or_the_new_ones(tmp_path, old_size, new_size):
    states = [{key: torch.full((2,), fill) for key in "abc"} for fill in (1.0, 2.0)]
    old, new = (write_pieces(state, tmp_path / name) for state, name in zip(states, ("old", "new"), strict=True))

    def stopping(function):
        def call(*args):
            if next(steps) >= last:
                raise Killed
            return function(*args)

        return call

    for last in count():
        consolidate(old, out := tmp_path / f"out{last}", max_shard_size=old_size)
        steps = count()
        try:
            with (
                mock.patch.object(renames, "move_file", stopping(renames.move_file)),
                mock.patch.object(LocalFileSystem, "rm_file", stopping(LocalFileSystem.rm_file)),
            ):
                consolidate(new, out, max_shard_size=new_size)
        except Killed:
            found = read_folder(out)
            assert_equal(found, states[int(found["a"][0]) - 1])
            consolidate(new, out, max_shard_size=99)
            assert os.listdir(out) == ["model.safetensors"]
        else:
            break
    assert last > 1
    assert_equal(read_folder(out), states[1])
