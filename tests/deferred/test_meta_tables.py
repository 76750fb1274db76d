"""A write to a table on the meta device takes effect or is refused. It is never ignored."""

import copy
import inspect
import logging
import pickle
import subprocess
import sys
from functools import partial
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
from lightning.fabric.strategies.launchers.multiprocessing import _disable_module_memory_sharing
from torch import nn
from torch.nn.init import orthogonal_, sparse_, trunc_normal_

from lightning_shard import deferred
from lightning_shard.kinds import deferring_tables
from lightning_shard.nn.patching import recording_initializers
from tests.models import everywhere, make_trainer
from tests.nn.test_first_values import Built
from tests.ranks import rank

WIDTH = 4


class Narrow(nn.Embedding):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.weight, std=0.01)


class ResetsItsTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(500, 8, device="meta")
        self.scale = nn.Parameter(torch.empty(1, device="meta"))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.ones_(self.scale)
        nn.init.normal_(self.table.weight, std=0.01)


def narrowed_on_meta(padding_idx=None):
    table = nn.Embedding(500, 8, padding_idx, device="meta")
    nn.init.normal_(table.weight, std=0.01)
    return table


def spread_and_log(model, **options):
    trainer = make_trainer(everywhere("row_wise", **options), limit_train_batches=0)
    with mock.patch.object(logging.getLogger("lightning.pytorch.lightning_shard"), "info") as info:
        trainer.fit(model, [])
    (weight,) = (value for value in trainer.strategy.full_state_dict().values() if value.dim() == 2)
    return weight.std().item(), " ".join(call.args[0] for call in info.call_args_list)


def initialised_on_meta():
    for padding_idx in (None, 0):
        model = Built(partial(narrowed_on_meta, padding_idx), late=False)
        with pytest.raises(ValueError, match=r"'parts' was initialised on the meta device.*`init=` option"):
            spread_and_log(model)
    plain = partial(nn.Embedding, 500, 8, padding_idx=0, device="meta")
    for (spread, log), expected, said in [
        (spread_and_log(model, init="normal(std=0.01)"), 0.01, "init='normal(std=0.01)'"),
        (spread_and_log(Built(narrowed_on_meta, late=True)), 0.01, ""),
        (spread_and_log(Built(ResetsItsTable, late=False)), 0.01, "`ResetsItsTable.reset_parameters`"),
        (spread_and_log(Built(partial(Narrow, 500, 8, device="meta"), late=False)), 0.01, "`Narrow.reset_parameters`"),
        (spread_and_log(Built(plain, late=False)), 1, "normal(mean=0, std=1): 'parts'"),
    ]:
        assert spread == pytest.approx(expected, rel=0.05)
        assert said in log if rank() == 0 else not log


def test_a_write_to_a_meta_table_is_kept_or_refused_and_the_log_names_the_initialiser(ranks):
    ranks(2).run(initialised_on_meta)


@pytest.mark.parametrize("write", [nn.init.normal_, nn.init.trunc_normal_, lambda weight: weight.data[1:].uniform_()])
def test_any_write_in_configure_model_to_an_older_meta_table_is_noticed(write):
    written_to, only_read = nn.Embedding(6, WIDTH, device="meta"), nn.Embedding(6, WIDTH, device="meta")
    with deferring_tables():
        write(written_to.weight)
        only_read.double().weight.data.sum()
    assert deferred.recipe_of(written_to).misses_a_write
    assert not deferred.recipe_of(only_read).misses_a_write


def on_meta(*shape):
    return torch.zeros(*shape, device="meta")


def misses_a_write(table):
    with recording_initializers():
        return deferred.recipe_of(table).misses_a_write


WRITES = {
    "normal_": lambda table: nn.init.normal_(table.weight),
    "trunc_normal_": lambda table: trunc_normal_(table.weight),
    "trunc_normal_ of some data": lambda table: trunc_normal_(table.weight.data[1:]),
    "orthogonal_": lambda table: orthogonal_(table.weight),
    "orthogonal_ of data": lambda table: orthogonal_(table.weight.data),
    "sparse_": lambda table: sparse_(table.weight, 0.5),
    "eye_": lambda table: nn.init.eye_(table.weight),
    "data": lambda table: table.weight.data.normal_(),
    "data of data": lambda table: table.weight.data.data.normal_(),
    "data of a view": lambda table: table.weight[1:].data.normal_(),
    "data of a detached weight": lambda table: table.weight.detach().data.normal_(),
    "a row of data": lambda table: table.weight.data.__setitem__(0, 1),
    "pretrained values": lambda table: table.weight.data.copy_(torch.ones(6, WIDTH)),
    "assigned data": lambda table: setattr(table.weight, "data", table.weight.data * 0.1),
    "data given to a layer": lambda table: setattr(nn.Linear(WIDTH, 6, device="meta").weight, "data", table.weight),
    "a new parameter": lambda table: setattr(table, "weight", nn.Parameter(on_meta(6, WIDTH))),
    "a layer's parameter": lambda table: setattr(table, "weight", nn.Linear(WIDTH, 6, device="meta").weight),
    "a write and a cast": lambda table: (table.weight.data.zero_(), table.double()),
}
HARMLESS = {
    "nothing": lambda table: None,
    "reads": lambda table: (table.weight.data.sum(), table.weight.ndimension(), table.state_dict()),
    "casts": lambda table: table.double().to("meta").bfloat16(),
    "the start of a spawned rank": _disable_module_memory_sharing,
    "freezing": lambda table: table.requires_grad_(False),
    "fewer rows": lambda table: setattr(table.weight, "data", table.weight.data[:4]),
    "a write and a reset": lambda table: (table.weight.data.zero_(), table.reset_parameters()),
    "a write to a copy": lambda table: copy.deepcopy(table).weight.data.zero_(),
}
COPIES = [
    lambda table: table,
    copy.deepcopy,
    lambda table: pickle.loads(pickle.dumps(table)),
    lambda table: pickle.loads(ForkingPickler.dumps(table)),  # as for spawned ranks
]


class ResetsThroughData(nn.Embedding):
    def reset_parameters(self):
        super().reset_parameters()
        trunc_normal_(self.weight.data, std=0.01)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag, Narrow, ResetsThroughData])
@pytest.mark.parametrize("name", WRITES | HARMLESS)
def test_a_write_is_noticed_before_and_after_the_model_is_copied(kind, name):
    for make_copy in COPIES:
        table = make_copy(kind(6, WIDTH, padding_idx=0, device="meta"))
        (WRITES | HARMLESS)[name](table)
        assert misses_a_write(make_copy(table)) == (name in WRITES)


def test_a_cast_under_the_meta_device_is_no_write():
    with torch.device("meta"):
        cast, written = nn.Embedding(6, WIDTH).double(), nn.Embedding(6, WIDTH)
        orthogonal_(written.weight.data)
    assert misses_a_write(written) and not misses_a_write(cast)


def test_a_meta_weight_of_unknown_origin_counts_as_written_to():
    assert misses_a_write(nn.Embedding.from_pretrained(on_meta(6, WIDTH)))


def test_a_table_that_is_moved_to_the_meta_device_is_reset_unless_it_is_written_to_there():
    moved, written = nn.Embedding(6, WIDTH).to("meta"), nn.Embedding(6, WIDTH).to("meta")
    nn.init.zeros_(written.weight)
    assert misses_a_write(written) and not misses_a_write(moved)


def written_to(name, **options):
    table = nn.Embedding(6, WIDTH, device="meta", **options)
    WRITES[name](table)
    return table


def written_to_after_its_parents_reset():
    parent = ResetsItsTable()
    trunc_normal_(parent.table.weight)
    return parent


def tied_to_a_later_table():
    parts = nn.ModuleList([nn.EmbeddingBag(500, 8, device="meta"), Narrow(500, 8, device="meta")])
    parts[0].weight = parts[1].weight
    return parts


def refused_by_the_trainer():
    builds = [partial(written_to, "trunc_normal_"), partial(written_to, "data"), written_to_after_its_parents_reset]
    for build in builds:
        with pytest.raises(ValueError, match=r"'parts.*' was initialised on the meta device.*`init=` option"):
            spread_and_log(Built(build, late=False))
    with pytest.raises(ValueError, match=r"'parts' was initialised on the meta device.*build it on a real device"):
        spread_and_log(Built(partial(written_to, "data", scale_grad_by_freq=True), late=False))
    trainer = make_trainer(limit_train_batches=0)
    trainer.fit(Built(tied_to_a_later_table, late=False), [])
    assert trainer.strategy.full_state_dict()["parts.0.weight"].std() == pytest.approx(0.01, rel=0.05)


def test_set_up_refuses_a_write_that_it_would_lose(ranks):
    ranks(2).run(refused_by_the_trainer)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_meta_table_that_is_given_values_without_the_strategy_is_an_ordinary_module():
    table, ids = nn.Embedding(6, WIDTH, device="meta"), torch.tensor([1])
    assert type(table.weight) is nn.Parameter
    table.to_empty(device="cpu").reset_parameters()
    assert b"lightning_shard" not in pickle.dumps(table)
    if hasattr(torch.jit, "script"):
        assert torch.equal(torch.jit.script(table)(ids), table(ids))


def test_a_meta_model_that_writes_through_data_in_its_forward_has_a_backward_pass():
    class Codebook(nn.Embedding):
        def forward(self, queries):
            scores = queries @ self.weight.T
            self.weight.data.mul_(0.9)
            self.weight.data = self.weight.data + 1
            return scores

    Codebook(6, WIDTH, device="meta")(on_meta(2, WIDTH).requires_grad_()).sum().backward()


def test_the_counted_initializers_are_otherwise_torchs_own():
    nn.Embedding(6, WIDTH, device="meta")
    assert pickle.loads(pickle.dumps(orthogonal_)) is nn.init.orthogonal_
    assert list(inspect.signature(sparse_).parameters)[:2] == ["tensor", "sparsity"]
    matrix = orthogonal_(tensor=torch.empty(3, 3), gain=2)
    torch.testing.assert_close(matrix @ matrix.T, 4 * torch.eye(3), atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="2 or more dimensions"):
        orthogonal_(on_meta(3))


@pytest.mark.slow
def test_code_that_uses_the_patched_names_still_compiles_to_one_graph():
    nn.Embedding(6, WIDTH, device="meta")
    layer, values = nn.Linear(2, 2), torch.ones(2)

    def function(values):
        return layer.weight.data @ values * (values + 1).ndimension()

    assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(values), function(values))
    with torch.device("cpu"):  # under a mode, the compiler looks the names up on `Tensor`
        assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(values), function(values))


@pytest.mark.slow
def test_a_function_that_the_compiler_skips_can_use_data():
    nn.Embedding(6, WIDTH, device="meta")

    @partial(torch.compiler.disable, recursive=False)
    def double(values):
        values.data = values.data * 2
        return values

    compiled = torch.compile(lambda values: double(values + 1) + 1, backend="eager")
    assert compiled(torch.ones(1)).item() == 5


@pytest.mark.slow
def test_the_first_meta_table_of_a_process_is_watched_and_those_from_before_the_import_are_told_apart():
    code = """
from torch import nn
from torch.nn.init import orthogonal_
earlier, padded = nn.Embedding(6, 4, device="meta"), nn.Embedding(6, 4, 0, device="meta")
nn.init.zeros_(earlier.weight)
from lightning_shard import deferred
first, untouched = nn.Embedding(6, 4, device="meta"), nn.Embedding(6, 4, device="meta")
orthogonal_(first.weight.data)
missed = [deferred.recipe_of(table).misses_a_write for table in (earlier, padded, first, untouched)]
assert missed == [True, False, True, False]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
