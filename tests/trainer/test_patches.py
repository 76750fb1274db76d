"""The patches leave nothing behind. `tests/test_compat.py` checks that each finds its target."""

import inspect
import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, model_checkpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.trainer.connectors import checkpoint_connector
from torch._dynamo.variables import TorchInGraphFunctionVariable
from torch._dynamo.variables.builder import VariableBuilder
from torchmetrics import Metric

import lightning_shard
from lightning_shard.nn.patching import replacing
from lightning_shard.trainer.torch_patches import passing_whole_tables
from tests.models import Zoo, fit, loader, make_trainer
from tests.trainer.private_names import PATCHES

TARGETS = {patch.name for patch in PATCHES}


@pytest.mark.parametrize("kind", [torch.nn.Embedding, torch.nn.EmbeddingBag])
def test_a_table_can_be_given_its_weight(kind):
    assert "_weight" in inspect.signature(kind).parameters


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, values: 2 * values)


@pytest.mark.parametrize("owner", [torch.autograd.Function, torch._C._FunctionBase], ids=["torch's own", "in C++"])
def test_a_custom_function_runs_under_the_patch_however_apply_is_written(monkeypatch, owner):
    monkeypatch.setattr(torch.autograd.Function, "apply", vars(owner)["apply"])
    values = torch.ones(1, requires_grad=True)
    with passing_whole_tables(), passing_whole_tables():  # as when a hook runs a second Trainer
        (result := Doubled.apply(values)).backward()
    assert (result.item(), values.grad.item()) == (2, 2)


def patched_things(trainer, model):
    loop, plugin = trainer.fit_loop.epoch_loop, trainer.precision_plugin
    owners = [trainer, model, loop, plugin, plugin.scaler, loop.val_loop, trainer.predict_loop, trainer.fit_loop]
    owners += [trainer._logger_connector, trainer._data_connector, trainer._signal_connector]
    return (
        [(type(owner), sorted(set(vars(owner)) & {*TARGETS, "peers"})) for owner in owners],
        model.allow_zero_length_dataloader_with_multiple_devices,
        L.pytorch.trainer.call._interrupt,
        L.pytorch.trainer.call._call_teardown_hook,
        vars(torch.autograd.Function)["apply"],
        (vars(torch.jit.ScriptFunction)["__call__"], vars(torch.ScriptMethod)["__call__"]),
        Metric._sync_dist,
        set(VariableBuilder._type_dispatch()),
        TorchInGraphFunctionVariable._get_handlers()[torch.is_tensor],
        (torch.nn.Embedding.__init__, torch.nn.EmbeddingBag.__init__, torch.nn.init._no_grad_trunc_normal_),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        [
            vars(ModelCheckpoint)[name]
            for name in ("file_exists", "_link_checkpoint", "_remove_checkpoint", "_should_remove_checkpoint")
        ],
        (model_checkpoint.get_filesystem, checkpoint_connector.url_to_fs),
        vars(torch.distributed.ProcessGroup)["allreduce"],
    )


def patches_and_restores(fails):
    def look(*_):
        during.append(patched_things(trainer, model))
        if fails:
            raise ValueError("no luck")

    plugin, model, during = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")), Zoo(), []
    trainer = make_trainer(plugins=[plugin], callbacks=[LambdaCallback(on_train_batch_end=look)])
    model.validation_step = lambda batch, batch_idx: None
    before = patched_things(trainer, model)
    try:
        trainer.fit(model, loader(1), loader(1))
    except ValueError:
        assert fails
    expected = [False] * 3 + [True] + [False] * 5 + [True] + [False] * 3 + [True]  # three are patched at other times
    assert [now == then for now, then in zip(during[0], before, strict=True)] == expected
    assert patched_things(trainer, model) == before


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_undoes_its_patches(ranks, fails):
    ranks(2).run(patches_and_restores, fails)


def test_a_patch_of_a_name_that_has_gone_is_an_error():
    with pytest.raises(AttributeError), replacing(torch.nn.init, "_moved_", lambda x: x):
        pass


IMPORTS = """
import lightning, os, sys, torch, torch._dynamo as dynamo
def look():
    owners = [torch, torch.Tensor, torch.nn.init, torch.nn.Embedding, torch.nn.EmbeddingBag, torch.nn.Parameter]
    functions = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    handlers = dict(dynamo.variables.TorchInGraphFunctionVariable._get_handlers())
    return functions, handlers, set(dynamo.config.nontraceable_tensor_subclasses)
def threads():
    return len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 0
before, threads_before = look(), threads()
import lightning_shard
print("torch is unchanged:", look() == before)
print("new threads:", threads() - threads_before)
print("one Lightning:", "pytorch_lightning" not in sys.modules)

import importlib.util
assert importlib.util.find_spec("pytorch_lightning")  # as libraries do that only ask whether it is installed
import pytorch_lightning as pl
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.user = torch.nn.Embedding(37, 10)
print("loaded:", Model.load_from_checkpoint(sys.argv[1], strict=False).user.weight.sum().item())
"""


def saves(path):
    trainer = fit(Zoo(), steps=1)
    trainer.save_checkpoint(path)
    return trainer.strategy.full_state_dict()["user.weight"].sum().item()


@pytest.fixture(scope="module")
def new_process(ranks, tmp_path_factory):
    """The lines that a process prints as it imports the package, and the sum of the table that it then loads."""
    path = tmp_path_factory.mktemp("imports") / "a.ckpt"
    (total,) = ranks(1).run(saves, path)
    result = subprocess.run([sys.executable, "-c", IMPORTS, path], capture_output=True, text=True)
    return result.stdout.splitlines() + result.stderr.splitlines(), total


def test_importing_the_package_changes_nothing_in_torch_or_its_compiler_and_loads_one_lightning(new_process):
    assert {"torch is unchanged: True", "one Lightning: True"} <= set(new_process[0])


def test_importing_the_package_starts_no_thread_that_a_fork_would_lose(new_process):
    assert "new threads: 0" in new_process[0]


def test_a_directory_opens_if_the_standalone_lightning_is_imported_after_the_package(new_process):
    lines, total = new_process
    assert f"loaded: {total}" in lines


def test_the_package_does_not_use_mock():
    files = Path(lightning_shard.__path__[0]).rglob("*.py")
    assert [file.name for file in files if "unittest" in file.read_text()] == []
