"""A module that has been patched by a file of changes equals one that was loaded in full."""

import copy
import json
import multiprocessing
import random
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

from lightning_shard import (
    CheckpointError,
    KeyedEmbedding,
    apply_changes,
    cli,
    consolidate,
    export_changes,
    load_from_checkpoint,
    load_quantized,
    read_table,
)
from lightning_shard.serving import changes_file, fingerprints
from lightning_shard.serving.fingerprints import values_of
from lightning_shard.serving.safetensors_writer import flat_bytes
from tests.keyed.models import as_dict, crowded
from tests.legs import leg
from tests.models import everywhere
from tests.serving.catalog import Catalog, catalog_batch
from tests.serving.damage import flip_at

FIXTURE = Path(__file__).with_name("changes_format_1.safetensors")


def three_days(folder):
    plans = [everywhere("row_wise"), None, everywhere("table_wise")]
    with crowded():
        for day, tables in enumerate(plans, 1):
            earlier = folder / f"{day - 1}.ckpt" if day > 1 else None
            leg(Catalog(), tables, earlier, folder / f"{day}.ckpt", number=day, make_batch=catalog_batch)


@pytest.fixture(scope="module")
def days(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    ranks(2).run(three_days, folder)
    return [folder / f"{day}.ckpt" for day in (1, 2, 3)]


def loaded(checkpoint, quantize=None):
    if quantize is None:
        return load_from_checkpoint(Catalog, checkpoint).eval()
    file = checkpoint.with_suffix(f".{quantize}.safetensors")
    consolidate(checkpoint, file, quantize)
    return load_quantized(Catalog("meta"), file)


def bits_of(module):
    tensors = {key: value for key, value in module.state_dict().items() if isinstance(value, torch.Tensor)}
    return {key: flat_bytes(values_of(value)).tolist() for key, value in tensors.items()}


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_a_chain_of_files_gives_the_state_of_a_full_load_in_place(days, tmp_path, quantize):
    server = loaded(days[0], quantize)
    addresses = [values_of(parameter).data_ptr() for parameter in server.parameters()]
    first_keys = as_dict(server.user).keys()
    for before, after in pairwise(days):
        export_changes(before, after, tmp_path / "changes.safetensors", quantize)
        apply_changes(server, tmp_path / "changes.safetensors")
        fresh = loaded(after, quantize)
        assert bits_of(server) == bits_of(fresh)
        assert torch.equal(server(catalog_batch(0, 99)), fresh(catalog_batch(0, 99)))
    keys = as_dict(server.user).keys()
    assert keys == as_dict(fresh.user).keys() and keys - first_keys and first_keys - keys
    assert addresses == [values_of(parameter).data_ptr() for parameter in server.parameters()]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_module_may_have_been_cast(days, tmp_path, dtype):
    export_changes(*days[:2], tmp_path / "c.safetensors")
    server = loaded(days[0]).to(dtype)
    apply_changes(server, tmp_path / "c.safetensors")
    assert bits_of(server) == bits_of(loaded(days[1]).to(dtype))


def test_the_command_takes_urls_and_ordinary_files(days, tmp_path, capsys):
    consolidate(days[0], "memory://changes/first.ckpt")
    cli.main(
        ["changes", "memory://changes/first.ckpt", str(days[1]), "memory://changes/c.safetensors", "--quantize=int8"]
    )
    assert capsys.readouterr().out == "Wrote memory://changes/c.safetensors\n"
    with torch.inference_mode():
        server = loaded(days[0], "int8")
    apply_changes(server, "memory://changes/c.safetensors")
    assert bits_of(server) == bits_of(loaded(days[1], "int8"))


def refused(server, file, error, message):
    before = bits_of(server)
    with pytest.raises(error, match=message):
        apply_changes(server, file)
    assert bits_of(server) == before


def test_a_file_that_does_not_fit_is_refused_before_anything_changes(days, tmp_path):
    first, second, packed = (tmp_path / f"{name}.safetensors" for name in ("first", "second", "packed"))
    export_changes(*days[:2], first)
    export_changes(*days[1:], second)
    export_changes(*days[:2], packed, "int8")
    server = loaded(days[0])
    refused(server, second, ValueError, "out of order")
    refused(server, packed, ValueError, "has floats in the module and int8 rows in the file")
    refused(loaded(days[0], "int4"), packed, ValueError, "int4 rows in the module")
    refused(Catalog(), first, ValueError, "out of order, or for another run")
    refused(Catalog(films=51), first, ValueError, r"'item.weight' has shape \(51, 8\)")
    refused(nn.Linear(2, 2), first, ValueError, "does not fit this Linear")
    refused(server, days[1], ValueError, "holds no changes")
    refused(server, tmp_path / "absent.safetensors", CheckpointError, "absent.safetensors")
    reseeded = loaded(days[0])
    reseeded.user.seed = 5
    refused(reseeded, first, ValueError, "has seed=5")
    with pytest.raises(ValueError, match="on the meta device"):
        apply_changes(Catalog("meta"), first)
    with pytest.raises(ValueError, match="only `apply_changes` reads it"):
        read_table(first, "item")

    apply_changes(server, first)
    refused(server, first, ValueError, "applied already")
    apply_changes(server, second)
    assert bits_of(server) == bits_of(loaded(days[2]))


def test_a_damaged_file_is_refused_wherever_the_damage_is(days, tmp_path):
    file, server = tmp_path / "c.safetensors", loaded(days[0])
    export_changes(*days[:2], file)
    whole = file.read_bytes()
    for position in [0, 9, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 40)]:
        file.write_bytes(whole)
        flip_at(file, position)
        refused(server, file, (CheckpointError, ValueError), "c.safetensors")
    file.write_bytes(whole[:-10])
    refused(server, file, CheckpointError, "c.safetensors")


class Odd(nn.Module):
    """Tensors of every shape and kind."""

    def __init__(self, rows=40):
        super().__init__()
        self.table = nn.Embedding(rows, 8)
        self.scalar = nn.Parameter(torch.zeros(()))
        self.image = nn.Parameter(torch.zeros(5, 2, 3, 3).to(memory_format=torch.channels_last))
        self.register_buffer("flags", torch.zeros(9, dtype=torch.bool))
        self.register_buffer("nothing", torch.zeros(0, 3))
        self.register_buffer("no_columns", torch.zeros(3, 0))
        self.note = torch.zeros(2)

    def get_extra_state(self):
        return self.note.clone()

    def set_extra_state(self, state):
        self.note = state


def saved_as(module, file):
    torch.save({"state_dict": module.state_dict()}, file)
    return file


def changed(module, draw):
    later = copy.deepcopy(module)
    for tensor in [*later.parameters(), *later.buffers(), later.note]:
        values = torch.atleast_1d(tensor.data)
        for row in range(len(values)):
            if draw.random() < 0.3:
                values[row] = draw.choice([torch.nan, -0.0, 0.0, torch.inf, draw.random()])
    return later


@pytest.mark.parametrize("seed", range(5))
def test_random_changes_of_any_tensor_arrive_to_the_bit(tmp_path, seed):
    draw, server = random.Random(seed), Odd()
    states = [copy.deepcopy(server)]
    with mock.patch.object(changes_file, "BLOCK_BYTES", 100):
        for step in range(3):
            states.append(changed(states[-1], draw) if step != 1 else states[-1])
            files = [saved_as(state, tmp_path / f"{name}.ckpt") for name, state in zip("ab", states[-2:], strict=True)]
            export_changes(*files, tmp_path / "c.safetensors")
            apply_changes(server, tmp_path / "c.safetensors")
            assert bits_of(server) == bits_of(states[-1])


def test_one_row_of_a_large_table_shows_a_skipped_file_or_a_local_write(tmp_path):
    model, files = nn.Embedding(1 << 16, 8), []
    server = copy.deepcopy(model)
    for step in range(4):
        files.append(saved_as(model, tmp_path / f"{step}.ckpt"))
        model.weight.data[step] += 1
    changes = [tmp_path / f"{step}.safetensors" for step in range(3)]
    for step, file in enumerate(changes):
        export_changes(files[step], files[step + 1], file)
    with pytest.raises(ValueError, match="out of order"):
        apply_changes(server, changes[1])
    with mock.patch.object(fingerprints, "read_block", side_effect=AssertionError("The table was hashed again.")):
        apply_changes(server, changes[0])
        with pytest.raises(ValueError, match="out of order"):
            apply_changes(server, changes[2])
        apply_changes(server, changes[1])
    with torch.no_grad():
        server.weight[-1] = 0
    with pytest.raises(ValueError, match="out of order"):
        apply_changes(server, changes[2])


@pytest.mark.parametrize(("quantize", "width"), [(None, 16), ("int8", 16), ("int4", 8)])
def test_half_a_percent_of_the_rows_take_under_one_percent_of_the_bytes(tmp_path, quantize, width):
    model = nn.ModuleDict({"table": nn.Embedding(200_000, width)})
    before = saved_as(model, tmp_path / "a.ckpt")
    model.table.weight.data[::200] += 1
    after, options = saved_as(model, tmp_path / "b.ckpt"), {"tables": quantize and ["table"]}
    export_changes(before, after, tmp_path / "c.safetensors", quantize, **options)
    consolidate(after, tmp_path / "full.safetensors", quantize, **options)
    assert (tmp_path / "c.safetensors").stat().st_size < (tmp_path / "full.safetensors").stat().st_size / 100


def test_checkpoints_that_changes_cannot_bridge_are_refused_and_the_earlier_file_stays(tmp_path):
    first, file = saved_as(Odd(), tmp_path / "a.ckpt"), tmp_path / "c.safetensors"
    file.write_text("earlier")
    for other, message in [
        (Odd(rows=41), r"'table.weight' in the shapes \(40, 8\) and \(41, 8\)"),
        (nn.PReLU(), "only one"),
    ]:
        with pytest.raises(ValueError, match=f"{message}.*`consolidate`"):
            export_changes(first, saved_as(other, tmp_path / "b.ckpt"), file)
    with pytest.raises(ValueError, match=r"must end in \.safetensors"):
        export_changes(first, first, tmp_path / "c.ckpt")
    assert file.read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.ckpt", "b.ckpt", "c.safetensors"]


def changes_between(before, after, folder, **options):
    files = saved_as(before, folder / "a.ckpt"), saved_as(after, folder / "b.ckpt")
    export_changes(*files, folder / "c.safetensors", **options)
    return folder / "c.safetensors"


def forgetful(steps, capacity=64, **options):
    """Its later steps forget keys, which stay in their slots."""
    model = nn.Sequential(KeyedEmbedding(capacity, 2, max_idle_steps=2, **options))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for key in range(steps):
        optimizer.zero_grad()
        model(torch.tensor([key if key < 4 else 9])).sum().backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize(("quantize", "strict"), [(None, False), (None, True), ("int8", False)])
def test_an_exported_graph_follows_the_changes_and_that_of_a_copy_does_not(tmp_path, quantize, strict):
    server, later, keys = forgetful(4), forgetful(6), torch.arange(10)
    options = {"quantize": quantize, "tables": quantize and ["0"]}
    file = changes_between(server, later, tmp_path, **options)
    if quantize:
        for name, module in (("a", server), ("b", later)):
            consolidate(tmp_path / f"{name}.ckpt", tmp_path / f"{name}.safetensors", **options)
            load_quantized(module, tmp_path / f"{name}.safetensors")
    earlier = server(keys)
    graph, snapshot = (torch.export.export(own, (keys,), strict=strict) for own in (server, copy.deepcopy(server)))
    apply_changes(server, file)
    assert torch.equal(graph.module()(keys), later(keys))
    assert torch.equal(snapshot.module()(keys), earlier)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_that_shares_the_memory_sees_the_changes(tmp_path):
    server, later = forgetful(4).share_memory(), forgetful(6)
    file = changes_between(server, later, tmp_path)
    worker = multiprocessing.get_context("fork").Process(target=apply_changes, args=(server, file), daemon=True)
    worker.start()
    worker.join(60)
    assert bits_of(server) == bits_of(later)


def test_a_compiled_module_takes_changes(tmp_path):
    server, later = forgetful(4), forgetful(6)
    apply_changes(torch.compile(server, backend="eager"), changes_between(server, later, tmp_path))
    assert bits_of(server) == bits_of(later)


def test_the_setting_that_keeps_changes_out_is_named(tmp_path):
    file = changes_between(forgetful(4), forgetful(6), tmp_path)
    refused(forgetful(0, capacity=128), file, ValueError, "capacity=128 and .* has 64")
    refused(forgetful(0, min_count=2), file, ValueError, "min_count=2 and .* has 1")
    server = nn.Embedding(10, 4, max_norm=0.01)
    file = changes_between(server, nn.Embedding(10, 4), tmp_path)
    server(torch.arange(4))
    refused(server, file, ValueError, "`max_norm`")


def test_a_step_of_a_fused_optimizer_is_noticed(tmp_path):
    server = nn.Embedding(1 << 15, 8)
    file = changes_between(server, nn.Embedding(1 << 15, 8), tmp_path)
    fingerprints.remember_all(server)
    server(torch.tensor([77])).sum().backward()
    torch.optim.SGD(server.parameters(), lr=0.1, fused=True).step()
    with pytest.raises(ValueError, match="out of order"):
        apply_changes(server, file)


def test_load_hooks_derive_their_values_again(tmp_path):
    server, later = nn.Linear(2, 2), nn.Linear(2, 2)
    server.register_load_state_dict_post_hook(lambda module, _: setattr(module, "doubled", module.weight.detach() * 2))
    apply_changes(server, changes_between(server, later, tmp_path))
    assert torch.equal(server.doubled, later.weight * 2) and not server.doubled.is_inference()


def test_a_transposed_column_is_patched_and_an_expanded_buffer_is_refused(tmp_path):
    server, later = nn.Linear(2, 2), nn.Linear(2, 2)
    for module in (server, later):
        module.register_buffer("column", torch.randn(1, 6).T)
        module.register_buffer("constant", torch.ones(1, 3).expand(4, 3))
    apply_changes(server, changes_between(server, later, tmp_path))
    assert torch.equal(server.column, later.column)

    later.reset_parameters()
    later.constant = torch.zeros(4, 3)
    refused(server, changes_between(server, later, tmp_path), ValueError, "'constant' is expanded")


def test_inspect_counts_the_changed_rows(capsys):
    cli.main(["inspect", str(FIXTURE)])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"item.weight 1 of 6 rows torch.float32", "user.weight 2 of 64 rows torch.float32"} <= set(lines)


def fixture_model(day):
    """Values that are exact on any machine."""
    model = nn.ModuleDict({"item": nn.Embedding(6, 2), "user": KeyedEmbedding(64, 2, init="zeros")})
    model.item.weight.data = torch.arange(12.0).view(6, 2)
    model.user.set_items(torch.tensor([7, -1]), torch.ones(2, 2))
    if day == 2:
        model.item.weight.data[4] = 0.5
        model.user.set_items(torch.tensor([2**40, 7]), torch.full((2, 2), 3.0))
    return model


def test_a_file_of_format_1_still_applies(tmp_path):
    server = fixture_model(1)
    apply_changes(server, FIXTURE)
    assert bits_of(server) == bits_of(fixture_model(2))

    with safetensors.safe_open(FIXTURE, "pt") as stream:
        index = json.loads(stream.metadata()["lightning_shard.changes"]) | {"format": 2}
    metadata = {"lightning_shard.changes": json.dumps(index)}
    safetensors.torch.save_file(safetensors.torch.load_file(FIXTURE), tmp_path / "new.safetensors", metadata)
    refused(server, tmp_path / "new.safetensors", CheckpointError, "Upgrade it")
