"""Each patch finds its target, with the arguments that it expects, and leaves nothing behind."""

import inspect
import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, model_checkpoint
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.trainer.connectors import checkpoint_connector
from torch._dynamo import config
from torch._dynamo.variables import TorchInGraphFunctionVariable
from torchmetrics import Metric

import lightning_shard
from lightning_shard.nn.patching import replacing
from lightning_shard.trainer.patches import passing_whole_tables
from tests.models import Zoo, loader, make_trainer

TARGETS = {
    "_no_grad_trunc_normal_": (lambda _: torch.nn.init, "tensor mean std a b"),
    "__init__": (lambda _: torch.nn.Embedding, "self num_embeddings embedding_dim"),
    "_sync_dist": (lambda _: Metric, "self dist_sync_fn"),
    "clip_grad_by_norm": (lambda _: Precision(), "optimizer clip_val"),
    "clip_grad_by_value": (lambda _: Precision(), "optimizer clip_val"),
    "_unscale_grads_": (lambda _: torch.amp.GradScaler("cpu"), "optimizer inv_scale found_inf"),
    "update_lr_schedulers": (lambda t: t.fit_loop.epoch_loop, "interval update_plateau_schedulers"),
    "_broadcast_sigterm_tensor": (lambda t: t.fit_loop.epoch_loop, ""),
    "_should_check_val_fx": (lambda t: t.fit_loop.epoch_loop, "data_fetcher"),
    "on_batch_end": (lambda t: t._logger_connector, ""),
    "_resolve_sampler": (lambda t: t._data_connector, "dataloader"),
    "register_signal_handlers": (lambda t: t._signal_connector, ""),
    "_sigterm_notifier_fn": (lambda t: t._signal_connector, "signum"),
    "_slurm_sigusr_handler_fn": (lambda t: t._signal_connector, "signum"),
    "_interrupt": (lambda _: L.pytorch.trainer.call, "trainer exception"),
    "_call_teardown_hook": (lambda _: L.pytorch.trainer.call, "trainer"),
    "save_checkpoint": (lambda t: t, "filepath"),
    "advance": (lambda t: t.fit_loop, ""),
    "on_run_end": (lambda t: t.fit_loop, ""),
    "_parse_ckpt_path": (lambda t: t._checkpoint_connector, "state_fn ckpt_path"),
    "_find_last_checkpoints": (lambda _: ModelCheckpoint(), "trainer"),
    "file_exists": (lambda _: ModelCheckpoint(), "filepath trainer"),
    "_link_checkpoint": (lambda _: ModelCheckpoint, "trainer filepath linkpath"),
    "_remove_checkpoint": (lambda _: ModelCheckpoint(), "trainer filepath"),
    "_should_remove_checkpoint": (lambda _: ModelCheckpoint(), "trainer previous current"),
    "get_filesystem": (lambda _: model_checkpoint, "path"),
    "url_to_fs": (lambda _: checkpoint_connector, "url"),
    "cpu": (lambda _: L.LightningModule(), ""),
}


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_is_where_it_was_and_takes_the_same_first_arguments(name):
    owner, arguments = TARGETS[name]
    trainer = L.Trainer(accelerator="cpu", devices=1, barebones=True)
    parameters = list(inspect.signature(getattr(owner(trainer), name)).parameters)
    assert parameters[: len(arguments.split())] == arguments.split()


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
        [(type(owner), sorted(set(vars(owner)) & {*TARGETS, "duties"})) for owner in owners],
        model.allow_zero_length_dataloader_with_multiple_devices,
        L.pytorch.trainer.call._interrupt,
        L.pytorch.trainer.call._call_teardown_hook,
        vars(torch.autograd.Function)["apply"],
        (vars(torch.jit.ScriptFunction)["__call__"], vars(torch.ScriptMethod)["__call__"]),
        Metric._sync_dist,
        set(config.nontraceable_tensor_subclasses),
        TorchInGraphFunctionVariable._get_handlers()[torch.is_tensor],
        (torch.nn.Embedding.__init__, torch.nn.EmbeddingBag.__init__, torch.nn.init._no_grad_trunc_normal_),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        [
            vars(ModelCheckpoint)[name]
            for name in ("file_exists", "_link_checkpoint", "_remove_checkpoint", "_should_remove_checkpoint")
        ],
        (model_checkpoint.get_filesystem, checkpoint_connector.url_to_fs),
    )


def patches_and_restores(fails):
    def look(*_):
        during.append(patched_things(trainer, model))
        if fails:
            raise ValueError("no luck")

    plugin, model, during = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")), Zoo(), []
    trainer = make_trainer(plugins=[plugin], callbacks=[LambdaCallback(on_train_batch_end=look)])
    before = patched_things(trainer, model)
    try:
        trainer.fit(model, loader(1))
    except ValueError:
        assert fails
    expected = [False] * 3 + [True] + [False] * 5 + [True] + [False] * 3  # two are patched only at the end or the start
    assert [now == then for now, then in zip(during[0], before, strict=True)] == expected
    assert patched_things(trainer, model) == before


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_undoes_its_patches(ranks, fails):
    ranks(2).run(patches_and_restores, fails)


def test_a_patch_of_a_name_that_has_gone_is_an_error():
    with pytest.raises(AttributeError), replacing(torch.nn.init, "_moved_", lambda x: x):
        pass


def test_importing_the_package_changes_nothing_in_torch_or_its_compiler_and_loads_one_lightning():
    code = """
import lightning, torch, torch._dynamo as dynamo
def look():
    owners = [torch, torch.Tensor, torch.nn.init, torch.nn.Embedding, torch.nn.EmbeddingBag, torch.nn.Parameter]
    functions = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    handlers = dict(dynamo.variables.TorchInGraphFunctionVariable._get_handlers())
    return functions, handlers, set(dynamo.config.nontraceable_tensor_subclasses)
before = look()
import lightning_shard, sys
assert look() == before
assert "pytorch_lightning" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_package_does_not_use_mock():
    files = Path(lightning_shard.__path__[0]).rglob("*.py")
    assert [file.name for file in files if "unittest" in file.read_text()] == []
