"""The private torch and Lightning names that the package leans on are still there, and still do what it expects."""

import ast
import dataclasses
import importlib
import inspect
import sys
from collections import namedtuple
from functools import cache
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from torch.nn.parallel import DistributedDataParallel
from torchmetrics.classification import BinaryAUROC

import lightning_shard
from lightning_shard import compat
from lightning_shard.nn.modules import Sharded
from lightning_shard.trainer import loops
from lightning_shard.trainer.launcher import WholeTablesLauncher
from tests.ranks import world

PACKAGE = Path(lightning_shard.__path__[0])


@cache
def trainer():
    return L.Trainer(accelerator="cpu", devices=1, barebones=True)


def result():
    meta = _Metadata("validation_step", "loss")
    meta.sync = _Sync(fn=None, _should=True)
    return _ResultMetric(meta, is_tensor=True)


OWNERS = {
    "interpreter": (lambda: sys, "_current_frames"),
    "group registry": (lambda: torch.distributed.distributed_c10d._world, "pg_names"),
    "profiler": (lambda: torch.autograd, "_profiler_enabled"),
    "storage": (lambda: torch.empty(1).untyped_storage(), "_cdata"),
    "torch": (
        lambda: torch,
        "_C _dynamo _foreach_add_ _foreach_mul_ _foreach_copy_ _foreach_clamp_min_ _foreach_clamp_max_ _fused_adagrad_",
    ),
    "torch._C": (
        lambda: torch._C,
        "_disabled_torch_function_impl _current_graph_task_id _will_engine_execute_node DisableTorchFunctionSubclass "
        "_storage_Use_Count _are_functorch_transforms_active _DisableAutocast _is_alias_of _FunctionBase _autograd "
        "_is_tracing _swap_tensor_impl _set_throw_on_mutable_data_ptr",
    ),
    "saved tensors": (lambda: torch._C._autograd, "_top_saved_tensors_default_hooks"),
    "compiler": (lambda: torch._dynamo.config, "nontraceable_tensor_subclasses"),
    "traced functions": (lambda: torch._dynamo.variables.TorchInGraphFunctionVariable, "_get_handlers"),
    "operators": (lambda: torch.ops.aten, "_unsafe_view"),
    "tensor": (
        lambda: torch.zeros(1),
        "_make_wrapper_subclass _version _grad _backward_hooks _post_accumulate_grad_hooks",
    ),
    "autograd": (lambda: torch.autograd.Variable, "_execution_engine"),
    "module": (torch.nn.Identity, "_parameters _apply _save_to_state_dict _load_from_state_dict"),
    "optimizer": (
        lambda: torch.optim.SGD([torch.zeros(1)]),
        "_optimizer_state_dict_pre_hooks _optimizer_step_pre_hooks",
    ),
    "ddp": (
        lambda: DistributedDataParallel,
        "_remove_autograd_hooks _sync_buffers will_sync_module_buffers _get_active_ddp_module",
    ),
    "process group": (lambda: torch.distributed.ProcessGroup, "_get_sequence_number_for_group abort"),
    "metric": (BinaryAUROC, "_reductions _computed"),
    "lightning module": (L.LightningModule, "_trainer allow_zero_length_dataloader_with_multiple_devices"),
    "strategy": (L.pytorch.strategies.DDPStrategy, "_timeout _start_method _launcher _layer_sync _configure_launcher"),
    "launcher": (
        lambda: L.pytorch.strategies.launchers._MultiProcessingLauncher(L.pytorch.strategies.DDPStrategy()),
        "_strategy _collect_rank_zero_results _recover_results_in_main_process _wrapping_function",
    ),
    "callback": (L.Callback, "_generate_state_key"),
    "model checkpoint": (
        L.pytorch.callbacks.ModelCheckpoint,
        "_fs _find_last_checkpoints _link_checkpoint _last_checkpoint_saved _ModelCheckpoint__resolve_ckpt_dir "
        "_should_remove_checkpoint _last_global_step_saved _ModelCheckpoint__init_ckpt_dir",
    ),
    "module loading": (lambda: L.pytorch.core.module, "_load_from_checkpoint"),
    "data module loading": (lambda: L.pytorch.core.datamodule, "_load_from_checkpoint"),
    "checkpoint connector": (lambda: trainer()._checkpoint_connector, "_parse_ckpt_path"),
    "connector classes": (lambda: L.pytorch.trainer.connectors.checkpoint_connector, "_CheckpointConnector"),
    "weight averaging": (lambda: L.pytorch.callbacks.StochasticWeightAveraging(0.1), "_average_model"),
    "trainer": (trainer, "_data_connector _signal_connector _logger_connector _teardown"),
    "logger connector": (lambda: trainer()._logger_connector, "on_batch_end"),
    "data connector": (lambda: trainer()._data_connector, "_resolve_sampler"),
    "signal connector": (
        lambda: trainer()._signal_connector,
        "_sigterm_notifier_fn _slurm_sigusr_handler_fn register_signal_handlers received_sigterm",
    ),
    "fit loop": (
        lambda: trainer().fit_loop,
        "_combined_loader _data_fetcher _skip_backward",
    ),
    "data loader": (lambda: torch.utils.data.DataLoader([]), "_iterator"),
    "epoch loop": (
        lambda: trainer().fit_loop.epoch_loop,
        "_broadcast_sigterm_tensor _should_check_val_fx _num_ready_batches_reached update_lr_schedulers val_loop "
        "on_run_start restarted_on_train_batch_end",
    ),
    "evaluation loop": (
        lambda: trainer().validate_loop,
        "_results _is_sequential _evaluation_step _store_dataloader_outputs num_dataloaders skip "
        "increment_progress_to_evaluation_end",
    ),
    "prediction loop": (lambda: trainer().predict_loop, "_predict_step skip"),
    "results": (lambda: trainer().validate_loop._results, "valid_items dataloader_idx"),
    "result classes": (lambda: sys.modules[_Sync.__module__], "_ResultMetric _Sync"),
    "result": (result, "_update_count has_reset is_tensor value cumulated_batch_size meta"),
    "metadata": (lambda: result().meta, "_sync on_epoch is_mean_reduction metric_attribute"),
    "sync": (lambda: result().meta.sync, "should group rank_zero_only"),
    "named tuple": (lambda: namedtuple("Any", "field"), "_fields _replace _asdict"),
}


@pytest.mark.parametrize("owner", OWNERS)
def test_private_attributes_are_where_they_were(owner):
    make, names = OWNERS[owner]
    thing = make()
    assert [name for name in names.split() if name not in dir(thing) and not hasattr(thing, name)] == []


@cache
def nodes():
    return [node for file in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_every_private_attribute_in_the_source_is_its_own_or_is_checked_here():
    own, used = set(), set()
    for node in nodes():
        if isinstance(node, ast.Attribute):
            (own if isinstance(node.ctx, ast.Store) else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            own.update(ast.unparse(target) for target in getattr(node, "targets", None) or [node.target])
    checked = {name for _, names in OWNERS.values() for name in names.split()} | {"_has_rebuilt_buckets", "_comm_hooks"}
    assert {name for name in used if is_private(name)} - own - checked == set()


def test_every_import_from_torch_and_lightning_resolves():
    for node in nodes():
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in ("torch", "lightning", "torchmetrics"):
            module = importlib.import_module(node.module)
            assert all(hasattr(module, a.name) or f"{node.module}.{a.name}" in sys.modules for a in node.names)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (loops._UnevenEvaluation, lambda: type(trainer().validate_loop)),
        (WholeTablesLauncher, lambda: L.pytorch.strategies.launchers._MultiProcessingLauncher),
        (Sharded, lambda: torch.nn.Module),
    ],
    ids=["evaluation loop", "launcher", "module"],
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


def test_the_fused_and_foreach_operators_compute_what_their_public_forms_do():
    weights, gradients, sums = torch.ones(3), torch.tensor([1.0, -2.0, 0.0]), torch.ones(3)
    before = compat.version(weights)
    compat.fused_adagrad(weights, gradients, sums, torch.ones(()), lr=0.5, eps=0.1)
    torch.testing.assert_close(weights, 1 - 0.5 * gradients / ((1 + gradients**2).sqrt() + 0.1))
    compat.copy_each([weights], [gradients])
    compat.increment([weights])
    compat.scale_each([weights], torch.tensor(2.0))
    assert weights.tolist() == [4, -2, 2] and compat.version(weights) > before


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
