"""A quantized module computes what the float one does on the rounded rows, and never holds those."""

import copy
import io
import random
from contextlib import nullcontext
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_shard import CheckpointError, cli, consolidate, load_from_checkpoint, load_quantized, top_k
from lightning_shard.serving import quantized_weight as quantized
from lightning_shard.serving.packed_rows import pack, unpack
from lightning_shard.serving.quantized_weight import QuantizedWeight
from lightning_shard.tensors import devices
from tests.keyed.models import as_dict
from tests.memory import start_peak
from tests.models import Batches, make_trainer
from tests.serving.catalog import TABLES, Catalog, catalog_batch
from tests.serving.damage import RunsCode, flip_at

both_widths = pytest.mark.parametrize("bits", [8, 4])


def rounded(rows, bits):
    return unpack(pack(rows.detach(), bits), bits, rows.shape[1])


def pair(rows, bits):
    """A quantized weight, and the float one that it stands for."""
    weight = QuantizedWeight.of(pack(rows, bits), bits, rows.shape[1], torch.float32, "t")
    return nn.Parameter(weight, requires_grad=False), rounded(rows, bits)


@pytest.fixture
def never_whole():
    """Any operator that unpacks a whole table fails the test."""
    with mock.patch.object(QuantizedWeight, "_whole", side_effect=AssertionError):
        yield


@both_widths
def test_rows_come_back_within_half_a_step_on_either_path(bits):
    torch.manual_seed(0)
    for width in (1, 2, 7, 16, 33):
        rows = torch.randn(40, width) * torch.logspace(-2, 2, 40)[:, None]
        rows[0] = 0
        values, step = rounded(rows, bits), (rows.amax(1) - rows.amin(1)) / (2**bits - 1)
        assert not values[0].any()
        assert ((values - rows).abs().amax(1) <= step / 2 + rows.abs().amax(1) * 2e-3).all()
        with mock.patch.object(devices, "simulated", True):
            torch.testing.assert_close(rounded(rows, bits), values)


@pytest.mark.fbgemm
@both_widths
def test_fbgemm_reads_the_layout(saved, trained, tmp_path, bits):
    import fbgemm_gpu  # noqa: F401

    consolidate(saved, tmp_path / "a.ckpt", f"int{bits}")
    packed, operators = torch.load(tmp_path / "a.ckpt")["state_dict"][f"item.weight_int{bits}"], torch.ops.fbgemm
    if bits == 8:
        rows = operators.Fused8BitRowwiseQuantizedToFloat(packed)
    else:
        rows = operators.FusedNBitRowwiseQuantizedSBHalfToFloat(packed, 4)
    torch.testing.assert_close(rows, rounded(trained.item.weight, bits))


@both_widths
def test_random_bags_equal_those_of_the_rounded_table(bits, never_whole):
    draw = random.Random(bits)
    torch.manual_seed(bits)
    for _ in range(150):
        weight, floats = pair(torch.randn(9, draw.choice([1, 3, 8, 17])), bits)
        lengths, dtype = torch.randint(4, (draw.randint(1, 5),)), draw.choice([torch.int32, torch.int64])
        edges, has_end = F.pad(lengths.cumsum(0), (1, 0)).to(dtype), draw.random() < 0.5
        ids, offsets = torch.randint(9, (int(edges[-1]),), dtype=dtype), edges if has_end else edges[:-1]
        if draw.random() < 0.3:
            ids, offsets, has_end = torch.randint(9, (2, 3), dtype=dtype).T, None, False
        options = {"mode": draw.choice(["sum", "mean", "max"]), "padding_idx": draw.choice([None, None, 2, -1])}
        options |= {"include_last_offset": has_end, "max_norm": draw.choice([None, None, None, 1.0])}
        if options["mode"] == "sum" and draw.random() < 0.5:
            options["per_sample_weights"] = torch.randn(ids.shape)
        with mock.patch.object(devices, "simulated", draw.random() < 0.2):
            actual = F.embedding_bag(ids, weight, offsets, **options)
        torch.testing.assert_close(actual, F.embedding_bag(ids, floats, offsets, **options))


IDS, QUERIES = torch.tensor([[3, 0], [8, 3]]), torch.linspace(-1, 1, 30).view(2, 3, 5)


def jagged():
    return torch.nested.nested_tensor_from_jagged(torch.tensor([1, 2, 2]), torch.tensor([0, 1, 3]))


WITHOUT_UNPACKING = [
    lambda w: F.embedding(IDS, w),
    lambda w: F.embedding(IDS[:0], w),
    lambda w: F.embedding(IDS, w, max_norm=0.5),
    lambda w: F.embedding(jagged(), w).values(),
    lambda w: F.embedding_bag(jagged(), w),
    lambda w: F.embedding_bag(jagged(), w, mode="max", padding_idx=1),
    lambda w: w[IDS],
    lambda w: w[-1],
    lambda w: w.data[[1, 2]],
    lambda w: w[torch.arange(9) % 2 == 0],
    lambda w: w.index_select(0, IDS[0]),
    lambda w: F.linear(QUERIES, w, torch.arange(9.0)),
    lambda w: QUERIES @ w.T,
    lambda w: torch.matmul(QUERIES, w[1:].transpose(0, 1)),
    lambda w: w @ QUERIES[0, 0],
    lambda w: w.detach() @ QUERIES.mT,
    lambda w: w.double()[IDS],
]
OTHERS = [
    lambda w: w.norm(dim=1),
    lambda w: w[:, 1],
    lambda w: w.detach().numpy(),
    lambda w: w.T * 2,
    lambda w: top_k(QUERIES, w, 3),
    lambda w: w[2:4] + 1,
]


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_code_that_computes_with_the_weight_gets_the_rounded_table(mode):
    weight, floats = pair(torch.randn(9, 5, generator=torch.Generator().manual_seed(0)), 4)
    with mode(), mock.patch.object(quantized, "_TILE_VALUES", 20):
        for function in OTHERS:
            torch.testing.assert_close(function(weight), function(floats))
        with mock.patch.object(QuantizedWeight, "_whole", side_effect=AssertionError):
            for function in WITHOUT_UNPACKING:
                torch.testing.assert_close(function(weight), function(floats.clone()))
        with mock.patch.object(quantized, "_MOST_UNANNOUNCED", 0), pytest.warns(match="`sum` unpacks .* table 't'"):
            weight.sum()


def test_bad_ids_and_writes_are_errors():
    weight, _ = pair(torch.ones(9, 4), 8)
    for function in (F.embedding, F.embedding_bag):
        for bad in (-1, 9):
            with pytest.raises((IndexError, RuntimeError), match="index"):
                function(torch.tensor([[0, bad]]), weight)
    for write in (
        weight.zero_,
        weight.data.normal_,
        lambda: setattr(weight, "data", torch.ones(9, 4)),
        lambda: weight.__setitem__(0, 1),
        lambda: weight.copy_(torch.ones(9, 4)),
    ):
        with pytest.raises(RuntimeError, match="Table 't' is quantized and cannot be changed"):
            write()


@both_widths
@pytest.mark.parametrize(
    ("name", "how", "capacity"), [("a.ckpt", "plainly", 128), ("a.safetensors", "meta", 128), ("a.ckpt", "late", 224)]
)
def test_a_served_module_equals_the_float_one_with_rounded_rows(
    saved, trained, tmp_path, bits, name, how, capacity, never_whole
):
    cli.main(["consolidate", str(saved), str(tmp_path / name), f"--quantize=int{bits}"])
    served = load_quantized(Catalog(how, capacity), tmp_path / name)
    (tmp_path / name).write_bytes(b"the next export")
    for table in TABLES:
        weight = getattr(trained, table).weight
        weight.data = rounded(weight, bits)
        assert type(getattr(served, table).weight) is QuantizedWeight
    assert served.out.weight is served.item.weight and not served.peaks.weight[2].any()
    ids = torch.cat([catalog_batch(0, 5), catalog_batch(0, 99)])  # keys that it holds, and unknown ones
    for mode in (nullcontext, torch.inference_mode):
        with mode():
            torch.testing.assert_close(served(ids), trained(ids))
    torch.testing.assert_close(as_dict(served.user), as_dict(trained.user))
    unknown = torch.tensor([123456789, -1])
    assert torch.equal(served.user(unknown), Catalog().user(unknown))


def test_a_served_module_is_copied_pickled_cast_compiled_and_reloaded(saved, tmp_path, never_whole):
    for kind in ("int8", "int4"):
        consolidate(saved, tmp_path / f"{kind}.ckpt", kind)
    served, ids = load_quantized(Catalog("meta"), tmp_path / "int8.ckpt"), catalog_batch(0, 5)
    with torch.no_grad():
        expected = served(ids)
        torch.save(served, stream := io.BytesIO())
        for other in (copy.deepcopy(served), torch.load(io.BytesIO(stream.getvalue()), weights_only=False)):
            assert torch.equal(other(ids), expected)
        assert torch.equal(torch.compile(served.item, backend="eager")(ids % 50), served.item(ids % 50))
        torch.testing.assert_close(served.to("cpu").double()(ids), expected.double(), atol=1e-4, rtol=0)
        assert load_quantized(served, tmp_path / "int4.ckpt").item.weight.packed.shape == (50, 4 + 4)
        assert served.to("meta").item.weight.packed.is_meta


def test_tables_are_chosen_by_name_which_an_ordinary_checkpoint_needs(saved, trained, tmp_path):
    torch.save({"state_dict": trained.state_dict()}, ordinary := tmp_path / "ordinary.ckpt")
    with pytest.raises(SystemExit, match="pass --table for each"):
        cli.main(["consolidate", str(ordinary), str(tmp_path / "a.ckpt"), "--quantize=int8"])
    consolidate(saved, whole := tmp_path / "whole.ckpt")
    for source, names in ((ordinary, ["item"]), (saved, ["item"]), (whole, None)):
        consolidate(source, tmp_path / "a.ckpt", "int8", tables=names)
        served = load_quantized(Catalog("late"), tmp_path / "a.ckpt")
        assert [name for name in TABLES if type(getattr(served, name).weight) is QuantizedWeight] == (names or TABLES)
        assert torch.equal(served.out.weight[torch.arange(50)], rounded(trained.item.weight, 8))
        assert torch.equal(served.head[0].weight, trained.head[0].weight)


@pytest.mark.parametrize(("value", "kind"), [(torch.nan, "int8"), (-torch.inf, "int8"), (1e7, "int4")])
def test_a_row_that_cannot_be_quantized_is_named(trained, tmp_path, value, kind):
    trained.tags.weight.data[7, 2] = value
    torch.save({"state_dict": trained.state_dict()}, tmp_path / "a.ckpt")
    with pytest.raises(ValueError, match=r"Row 7 of 'tags\.weight'"):
        consolidate(tmp_path / "a.ckpt", tmp_path / "b.ckpt", kind, tables=["tags"])
    assert [file.name for file in tmp_path.iterdir()] == ["a.ckpt"]


@pytest.mark.parametrize("name", ["a.ckpt", "a.safetensors"])
def test_a_wrong_or_damaged_file_is_refused_before_the_module_changes(saved, trained, tmp_path, name):
    consolidate(saved, file := tmp_path / name, "int4")
    with pytest.raises(ValueError, match=r"'item\.weight' has shape \(51, 8\) in the module and \(50, 8\) in the file"):
        load_quantized(larger := Catalog(films=51), file)
    assert type(larger.tags.weight) is nn.Parameter
    with pytest.raises(ValueError, match="only `load_quantized` reads it"):
        load_from_checkpoint(Catalog, file)
    with pytest.raises(ValueError, match="is not quantized"):
        load_quantized(trained, saved)
    with pytest.raises(ValueError, match="is the checkpoint itself"):
        consolidate(file, file)
    flip_at(file, file.read_bytes().index(pack(trained.tags.weight.detach(), 4).numpy().tobytes()))
    with pytest.raises(CheckpointError, match="is damaged"):
        load_quantized(trained, file)


def test_code_in_a_quantized_file_does_not_run(saved, tmp_path):
    consolidate(saved, file := tmp_path / "a.ckpt", "int8")
    torch.save(torch.load(file) | {"extra": RunsCode(tmp_path / "ran")}, tmp_path / "b.ckpt")
    with pytest.raises(CheckpointError, match="could run code"):
        load_quantized(Catalog(), tmp_path / "b.ckpt")
    assert not (tmp_path / "ran").exists()


class Wide(nn.Module):
    def configure_model(self):
        self.item = nn.Embedding(100_000, 256)
        nn.init.trunc_normal_(self.item.weight)


def peak_of_serving(folder):
    torch.save({"state_dict": {"item.weight": torch.arange(256.0).expand(100_000, 256)}}, folder / "a.ckpt")
    consolidate(folder / "a.ckpt", folder / "b.ckpt", "int4", tables=["item"])
    peak = start_peak()
    served = load_quantized(Wide(), folder / "b.ckpt")
    served.item(torch.arange(100))
    top_k(torch.ones(2, 256), served.item, 3)
    return peak()


def test_serving_never_takes_the_memory_of_the_float_table(ranks, tmp_path):
    assert ranks(1).run(peak_of_serving, tmp_path)[0] < 100_000 * 256 * 4 * 0.6


def meets_the_strategy(file):
    served, ids = load_quantized(Catalog(), file), catalog_batch(0, 5)
    expected = served(ids)
    with pytest.raises(ValueError, match="Table 'item' is quantized"):
        make_trainer().predict(served, Batches([ids]))
    assert torch.equal(served(ids), expected)


def test_the_sharded_strategy_refuses_a_quantized_module_and_leaves_it_whole(ranks, saved, tmp_path):
    consolidate(saved, tmp_path / "a.ckpt", "int8")
    ranks(1).run(meets_the_strategy, tmp_path / "a.ckpt")


class Tied(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.item, self.tags = nn.Embedding(20, 8), nn.EmbeddingBag(20, 8, padding_idx=3)
        self.words, self.out = nn.EmbeddingBag(20, 8), nn.Linear(8, 20)
        self.out.weight = self.item.weight

    def forward(self, ids):
        return self.out(self.item(ids[:, 0]) + self.tags(ids) + self.words(ids))


@pytest.fixture
def tied(tmp_path):
    torch.save({"state_dict": Tied().state_dict()}, tmp_path / "a.ckpt")
    consolidate(tmp_path / "a.ckpt", tmp_path / "int8.ckpt", "int8", tables=["item", "tags", "words"])
    return load_quantized(Tied(), tmp_path / "int8.ckpt")


def test_a_state_dict_opens_with_weights_only(tied, tmp_path):
    torch.save(tied.state_dict(), tmp_path / "state.pt")
    state, ids = torch.load(tmp_path / "state.pt", weights_only=True), torch.arange(12).view(4, 3)
    for assign in (False, True):
        other = Tied()
        other.load_state_dict(state, assign=assign)
        torch.testing.assert_close(other(ids), tied(ids))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.filterwarnings("ignore:`torch.jit.(trace|save)")
@pytest.mark.parametrize("how", ["export", "trace"] if hasattr(torch.jit, "trace") else ["export"])
def test_a_module_that_was_traced_or_exported_still_predicts_and_is_cast(tied, how, tmp_path):
    example, ids = torch.arange(12).view(4, 3), torch.arange(12).view(4, 3) % 5
    expected, trainer = tied(ids), L.Trainer(accelerator="cpu", devices=1, barebones=True)
    if how == "trace":
        tied.trainer = trainer  # tracing reads every property
        graph = torch.jit.trace(tied, example)
        for target in (io.BytesIO(), str(tmp_path / "graph.pt")):
            with pytest.raises(RuntimeError, match=r"Table 'item' is quantized, and `torch\.jit\.save` cannot"):
                torch.jit.save(graph, target)
    else:
        graph = torch.export.export(tied, (example,)).module()
    torch.testing.assert_close(trainer.predict(tied, Batches([ids])), [expected])
    torch.testing.assert_close(graph.cpu()(ids), expected)
    torch.testing.assert_close(tied.double()(ids), expected.double(), atol=1e-4, rtol=0)
    assert type(tied.item.weight) is QuantizedWeight and tied.out.weight is tied.item.weight


def test_a_quantized_bag_with_max_norm_and_padding_exports_for_any_batch(tmp_path):
    model = nn.Sequential(nn.EmbeddingBag(20, 8, max_norm=1.0, padding_idx=3))
    torch.save({"state_dict": model.state_dict()}, tmp_path / "a.ckpt")
    consolidate(tmp_path / "a.ckpt", tmp_path / "a.safetensors", "int8", tables=["0"])
    load_quantized(model, tmp_path / "a.safetensors")
    ids = torch.arange(90).view(30, 3) % 20
    program = torch.export.export(model, (ids[:4],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.testing.assert_close(program.module()(ids), model(ids))
