"""The private torch and Lightning names that the package leans on are still there, and still do what it expects."""

import ast
import dataclasses
import importlib
import inspect
import re
import sys
from functools import cache
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import lightning_shard
from lightning_shard import compat
from lightning_shard.nn.modules import Sharded
from lightning_shard.trainer import loops, raw_collectives
from lightning_shard.trainer.launcher import WholeTablesLauncher
from tests.ranks import world
from tests.trainer.private_names import PATCHES, PRIVATE, UNSET, all_names, first_arguments, trainer

PACKAGE = Path(lightning_shard.__path__[0])


def first_name(entry):
    return entry[1].split()[0]


@pytest.mark.parametrize("entry", PRIVATE, ids=first_name)
def test_private_attributes_are_where_they_were(entry):
    owner = entry.owner()
    assert [name for name in entry.names.split() if name not in dir(owner) and not hasattr(owner, name)] == []


@pytest.mark.parametrize("entry", UNSET, ids=first_name)
def test_names_that_are_set_later_are_still_in_their_source(entry):
    source = inspect.getsource(entry.source())
    assert [name for name in entry.names.split() if not re.search(rf"\b{name}\b", source)] == []


@pytest.mark.parametrize("patch", PATCHES, ids=first_name)
def test_a_patchs_target_is_where_it_was_and_takes_the_same_first_arguments(patch):
    assert hasattr(patch.owner(), patch.name)
    if patch.arguments is not None:
        assert first_arguments(patch) == patch.arguments.split()


def test_torchs_collectives_call_the_process_group_methods_that_are_patched():
    for name in [
        "all_reduce",
        "broadcast",
        "reduce",
        "all_gather",
        "gather",
        "scatter",
        "reduce_scatter",
        "all_to_all",
        "barrier",
    ]:
        called = re.findall(r"= group\.(\w+)\(", inspect.getsource(getattr(torch.distributed, name)))
        assert set(called) & set(raw_collectives.METHODS), name


@cache
def nodes():
    return [node for file in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names():
    """Those that the package defines or assigns, also as a constant that holds an attribute's name."""
    own = set()
    for node in nodes():
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            own.add(node.attr)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            own.update(ast.unparse(target) for target in getattr(node, "targets", None) or [node.target])
            if is_text(node.value):
                own.add(node.value.value)
    return own


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def calls_of(*functions):
    calls = [node for node in nodes() if isinstance(node, ast.Call)]
    return [call for call in calls if ast.unparse(call.func).rpartition(".")[2] in functions]


def test_every_private_name_in_the_source_is_its_own_or_is_listed():
    used = {node.attr for node in nodes() if isinstance(node, ast.Attribute)}
    for call in calls_of("getattr", "hasattr", "setattr", "attrgetter", "get", "get_from_fabric", "pop"):
        used.update(part for argument in call.args[:2] if is_text(argument) for part in argument.value.split("."))
    for_annotations = [x for x in nodes() if isinstance(x, ast.If) and ast.unparse(x.test) == "TYPE_CHECKING"]
    unexecuted = {statement for branch in for_annotations for statement in branch.body}
    for node in nodes():
        if (
            isinstance(node, ast.ImportFrom)
            and node not in unexecuted
            and not node.module.startswith("lightning_shard")
        ):
            used.update(alias.name for alias in node.names)
    assert {name for name in used if is_private(name)} - own_names() - all_names() == set()


def test_every_patch_in_the_source_is_listed():
    calls = [call for call in calls_of("replacing", "around", "setting", "disabling") if len(call.args) > 1]
    patched = {call.args[1].value for call in calls if is_text(call.args[1])}
    assert patched - {patch.name for patch in PATCHES} <= {"_allocate"}  # a method of the package's own


def test_every_import_from_torch_and_lightning_resolves():
    for node in nodes():
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in ("torch", "lightning", "torchmetrics"):
            module = importlib.import_module(node.module)
            assert all(hasattr(module, a.name) or f"{node.module}.{a.name}" in sys.modules for a in node.names)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (loops._UnevenEvaluation, lambda: type(trainer().validate_loop)),
        (loops._UnevenPrediction, lambda: type(trainer().predict_loop)),
        (WholeTablesLauncher, lambda: L.pytorch.strategies.launchers._MultiProcessingLauncher),
        (Sharded, lambda: torch.nn.Module),
    ],
    ids=["evaluation loop", "prediction loop", "launcher", "module"],
)
def test_overridden_methods_take_the_same_arguments(ours, theirs):
    for name, method in vars(ours).items():
        if inspect.isfunction(method) and hasattr(theirs(), name) and not name.endswith("__"):
            own = [p.name for p in inspect.signature(method).parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
            assert own == list(inspect.signature(getattr(theirs(), name)).parameters)[: len(own)], name


def test_a_stored_chunk_is_described_by_a_file_an_offset_and_a_length():
    names = [field.name for field in dataclasses.fields(compat.StorageInfo)]
    assert names[:3] == ["relative_path", "offset", "length"]


def test_the_autograd_engine_says_what_it_is_doing():
    wanted, unwanted, events = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    product = wanted * unwanted
    leaves = [node for node, _ in product.grad_fn.next_functions]

    def hook(_):
        compat.after_backward(lambda: events.append(wanted.grad is not None))
        events.append((compat.in_backward(), *map(compat.will_accumulate, leaves)))

    product.register_hook(hook)
    product.backward(inputs=[wanted])
    assert events == [(True, True, False), True] and not compat.in_backward()


def test_the_foreach_operators_compute_what_their_public_forms_do():
    weights, gradients = torch.ones(3), torch.tensor([1.0, -2.0, 0.0])
    before = compat.version(weights)
    compat.copy_each([weights], [gradients])
    compat.increment([weights])
    assert weights.tolist() == [2, -1, 1] and compat.version(weights) > before


def test_autocast_is_turned_off_and_on_again():
    with torch.autocast("cpu"):
        with compat.without_autocast():
            assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float32
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.bfloat16


def wraps_in_ddp():
    layer = torch.nn.Linear(1, 1)
    setattr(layer, compat.DDP_IGNORE, ["bias"])
    wrapper, waits = DistributedDataParallel(layer), []

    def weight_gradient():
        layer.zero_grad()
        waits.append(compat.ddp_forward_may_wait(wrapper))
        wrapper(torch.full((1,), float(torch.distributed.get_rank()))).backward()
        return layer.weight.grad.item()

    assert wrapper.parameters_to_ignore == {"bias"}
    assert [weight_gradient() for _ in range(3)] == [(world() - 1) / 2] * 3
    assert waits == [True, True, False]
    compat.release_ddp(wrapper)
    assert weight_gradient() == torch.distributed.get_rank()


def test_ddp_can_ignore_a_parameter_tell_when_it_will_wait_and_let_go(ranks):
    ranks(2).run(wraps_in_ddp)
