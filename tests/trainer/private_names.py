"""Every patch that the package makes and every private name that it uses, each with its reason.

`tests/test_compat.py` fails when one of them moves, and when the package's source has one that is not listed here.
"""

import inspect
import operator
import sys
from collections import namedtuple
from collections.abc import Callable
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import NamedTuple

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors.logger_connector import result as results
from lightning_utilities import compare_version
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric
from torchmetrics.classification import BinaryAUROC


@cache
def trainer():
    return L.Trainer(accelerator="cpu", devices=1, barebones=True)


def in_trainer(path):
    return lambda: attrgetter(path)(trainer())


def imported(module, path=None):
    return lambda: attrgetter(path)(import_module(module)) if path else import_module(module)


def lightning(module, path=None):
    return imported(f"lightning.pytorch.{module}", path)


def fabric(module, path=None):
    return imported(f"lightning.fabric.{module}", path)


def logged_result():
    meta = results._Metadata("validation_step", "loss")
    meta.sync = results._Sync(fn=None, _should=True)
    return results._ResultMetric(meta, is_tensor=True)


def tensor():
    return torch.zeros(1)


def fsdp_source(name):
    return imported(f"torch.distributed.fsdp._fully_shard.{name}")


def fsdp_group():
    return fsdp_source("_fsdp_param_group")().FSDPParamGroup


def launcher():
    return L.pytorch.strategies.launchers._MultiProcessingLauncher(DDPStrategy())


EPOCH_LOOP = in_trainer("fit_loop.epoch_loop")
SIGNALS = in_trainer("_signal_connector")
CONNECTOR = lightning("trainer.connectors.checkpoint_connector")


class Patch(NamedTuple):
    owner: Callable[[], object]
    name: str
    arguments: str | None  # the first ones, which the replacement relies on; None if Python cannot see them
    reason: str


# fmt: off
PATCHES = [
    # torch, for good
    Patch(lambda: torch.Tensor, "data", None, "`other.data = weight` would leave a tensor without memory"),
    Patch(lambda: torch.Tensor, "set_", None, "so would `other.set_(weight)`"),
    # torch, for good from the first meta table on. See Note [Writes to meta tables are counted].
    Patch(lambda: torch.nn.Embedding, "reset_parameters", "self", "a table's own: later writes must be told from it"),
    Patch(lambda: torch.Tensor, "data", None, "writes through it leave no other trace"),
    Patch(lambda: torch.nn.init, "_no_grad_trunc_normal_", "tensor mean std a b", "it skips a meta tensor"),
    Patch(lambda: torch.nn.init, "orthogonal_", "tensor gain", "it skips one too"),
    Patch(lambda: torch.nn.init, "sparse_", "tensor sparsity", "and so does this"),
    # torch, for good from the first sharded or quantized table on
    Patch(lambda: torch.ScriptModule, "setattr", None, "`torch.jit.save` would copy a sharded table's absent memory"),
    Patch(lambda: torch.jit.RecursiveScriptModule, "save", "self f", "it would copy a quantized table's absent memory"),
    Patch(lambda: torch.jit.RecursiveScriptModule, "save_to_buffer", "self", "it would too"),
    Patch(lambda: torch.jit.ScriptModule, "save", "self f", "it has its own copy of that method"),
    Patch(lambda: torch.jit.ScriptModule, "save_to_buffer", "self", "and of this one"),
    # torch, while a model is built
    Patch(lambda: torch.nn.Embedding, "__init__", "self num_embeddings embedding_dim", "it allocates the whole table"),
    Patch(lambda: torch.nn.EmbeddingBag, "__init__", "self num_embeddings embedding_dim", "it does too"),
    Patch(lambda: torch.nn.init, "_no_grad_trunc_normal_", "tensor mean std a b", "it reads its samples back"),
    Patch(imported("torch.distributed.fsdp._fully_shard._fsdp_init"), "_get_managed_states", "modules ignored_params",
          "`fully_shard` would build each table whole, and take it"),
    # torch, for good from the first block under FSDP2 on
    Patch(imported("torch.distributed.tensor", "DTensor._op_dispatcher"), "_custom_op_handlers", None,
          "`weight.norm().item()` would give one rank's part of the sum"),
    Patch(imported("torch.distributed.tensor", "DTensor._op_dispatcher"), "redistribute_local_args",
          "op_info suggested_input_schema", "`weight[0].zero_()` would write to a copy, and one rank alone would hang"),
    Patch(imported("torch.distributed.tensor._redistribute"), "redistribute_local_tensor",
          "local_tensor current_spec target_spec", "`full_tensor()` on one rank would hang"),
    Patch(imported("torch.distributed.tensor", "DTensor"), "__reduce_ex__", None, "it would save one rank's rows"),
    Patch(fsdp_group, "post_backward", "", "ranks must agree on the gradients that they reduce, or mix them up"),
    # torch, during a run
    Patch(lambda: torch.autograd.Function, "apply", None, "it bypasses `__torch_function__`"),
    Patch(lambda: torch.jit.ScriptFunction, "__call__", None, "it bypasses `__torch_function__`"),
    Patch(lambda: torch.ScriptMethod, "__call__", None, "it bypasses `__torch_function__`"),
    Patch(imported("torch.nested._internal.nested_tensor", "NestedTensor"), "__torch_function__", "func types",
          "it turns the other classes' `__torch_function__` off"),
    Patch(imported("torch._dynamo.variables", "TorchInGraphFunctionVariable"), "_get_handlers", "",
          "its entry for `torch.is_tensor` denies that an untraceable subclass is a tensor"),
    Patch(imported("torch._dynamo.variables.builder", "VariableBuilder"), "_type_dispatch", "",
          "it gains an entry by which a graph gets the values of a pending result"),
    Patch(lambda: torch.amp.GradScaler("cpu"), "_unscale_grads_", "optimizer inv_scale found_inf",
          "an overflow in a shard shows only on its owner"),
    Patch(lambda: torch.distributed.ProcessGroup, "allreduce", None,
          "with the rest of `raw_collectives.METHODS`: uneven evaluation batches would hang or abort them"),
    # Lightning, for FSDP2
    Patch(lambda: L.LightningModule, "device_mesh", None, "on one rank, a mesh starts a group that few models need"),
    Patch(in_trainer("validate_loop"), "inference_mode", None, "FSDP2 keeps the buffers of a block's first call"),
    # Fabric, during a run
    Patch(fabric("wrappers", "_FabricModule"), "_register_backward_hook", "self tensor",
          "its hook on each output would build lazy scores"),
    # torchmetrics
    Patch(lambda: Metric, "_sync_dist", "self dist_sync_fn", "a rank that waits in its gather answers no lookup"),
    # Lightning, for good
    Patch(lightning("core.module"), "_load_from_checkpoint", "cls checkpoint_path map_location",
          "it opens only files, and needs no strategy. An import hook reaches a late `pytorch_lightning`"),
    Patch(lightning("core.datamodule"), "_load_from_checkpoint", "cls checkpoint_path map_location", "it does too"),
    Patch(ModelCheckpoint, "_ModelCheckpoint__init_ckpt_dir", "dirpath filename",
          "it connects to a bucket before any strategy has given it `storage_options`"),
    Patch(in_trainer("_checkpoint_connector"), "_parse_ckpt_path", "state_fn ckpt_path",
          "it resolves 'last' and 'hpc' before any hook of the strategy's"),
    # Lightning's loops, during a run. `trainer/patches.py` says why no callback stands in for these.
    Patch(EPOCH_LOOP, "advance", "data_fetcher", "no hook comes before a batch is fetched"),
    Patch(EPOCH_LOOP, "on_run_start", "data_fetcher", "it would drop the batch read ahead from a resumed generator"),
    Patch(EPOCH_LOOP, "update_lr_schedulers", "interval update_plateau_schedulers",
          "a step is whole only after it, and before any callback saves"),
    Patch(in_trainer("_logger_connector"), "on_batch_end", "", "no hook follows the module's `on_train_batch_end`"),
    Patch(EPOCH_LOOP, "_broadcast_sigterm_tensor", "", "a collective before every batch, without a header"),
    Patch(EPOCH_LOOP, "_should_check_val_fx", "data_fetcher", "each rank reads its own clock"),
    Patch(in_trainer("fit_loop"), "on_advance_end", "", "a resumed epoch without batches has no outputs for its hooks"),
    Patch(in_trainer("fit_loop"), "on_run_end", "", "background saves must end before the `on_train_end` hooks"),
    Patch(in_trainer("_data_connector"), "_resolve_sampler", "dataloader", "a batch sampler may hide its result"),
    Patch(L.LightningModule, "allow_zero_length_dataloader_with_multiple_devices", None, "a rank may have no batch"),
    Patch(lightning("trainer.call"), "_interrupt", "trainer exception", "a failing hook would skip the strategy's"),
    Patch(lightning("trainer.call"), "_call_teardown_hook", "trainer", "no hook of the strategy's follows it"),
    Patch(L.LightningModule, "cpu", "", "it fails on meta tables, and would hide why their set-up failed"),
    Patch(Precision, "clip_grad_by_norm", "optimizer clip_val", "a subclass would change its key in checkpoints"),
    Patch(Precision, "clip_grad_by_value", "optimizer clip_val", "a subclass would change its key in checkpoints"),
    # Lightning's signals, during a run
    Patch(SIGNALS, "register_signal_handlers", "", "Ctrl-C's handler must be set after it, to be restored with them"),
    Patch(SIGNALS, "_sigterm_notifier_fn", "signum", "it broadcasts wherever the rank is"),
    Patch(SIGNALS, "_slurm_sigusr_handler_fn", "signum", "it saves wherever the rank is"),
    Patch(trainer, "save_checkpoint", "filepath", "SLURM's handler cannot requeue an evaluation without it"),
    # Lightning's checkpoints, during a run or a load
    Patch(ModelCheckpoint, "_find_last_checkpoints", "trainer", "it drops a URL's protocol"),
    Patch(ModelCheckpoint, "file_exists", "filepath trainer", "it knows of no save in the background"),
    Patch(lambda: ModelCheckpoint, "_link_checkpoint", "trainer filepath linkpath", "it would link before the commit"),
    Patch(ModelCheckpoint, "_should_remove_checkpoint", "trainer previous current", "it spares no URL of another run"),
    Patch(lightning("callbacks.model_checkpoint"), "get_filesystem", "path", "it takes no `storage_options`"),
    Patch(CONNECTOR, "get_filesystem", "path", "it takes a partial directory for a checkpoint"),
    Patch(CONNECTOR, "url_to_fs", "url", "it takes no `storage_options`"),
    Patch(lambda: Logger, "after_save_checkpoint", "self checkpoint_callback", "it would run before the commit"),
    Patch(L.LightningModule, "on_load_checkpoint", "checkpoint", "no other hook gets the module that is being loaded"),
]
# fmt: on


class Private(NamedTuple):
    owner: Callable[[], object]
    names: str  # also public names of private classes
    reason: str


# fmt: off
if compare_version("lightning", operator.ge, "2.6.0"):
    PATCHES.append(Patch(lightning("cli", "LightningCLI"), "_parse_ckpt_path", "self",
                         "for good: it takes the model's hyperparameters only from a file"))

PRIVATE = [
    # Python
    Private(lambda: sys, "_current_frames", "to see from another thread whether a rank waits in a collective"),
    Private(lambda: namedtuple("Any", "field"), "_fields _replace", "documented, despite the underscore"),
    Private(imported("argparse"), "_SubParsersAction", "the type of what `add_subparsers` returns"),
    # Tensor subclasses
    Private(lambda: torch, "_C _dynamo", "the homes of the names below"),
    Private(tensor, "_make_wrapper_subclass", "the only way to a tensor with a shape and no memory"),
    Private(lambda: torch._C, "_disabled_torch_function_impl DisableTorchFunctionSubclass", "to get below a subclass"),
    Private(lambda: torch._C, "_swap_tensor_impl", "`swap_tensors` refuses a tensor with a view or a weak reference"),
    Private(lambda: torch._C, "_set_throw_on_mutable_data_ptr", "C++ would get a null pointer"),
    Private(imported("torch.utils._mode_utils"), "no_dispatch", "to get below `__torch_dispatch__`"),
    Private(imported("torch.utils._pytree"), "tree_leaves tree_map_only", "to walk arguments as torch does"),
    Private(tensor, "_base _cdata _is_view _use_count _typed_storage _values",
            "torch asks a subclass for these, which must answer for the whole table"),
    Private(lambda: torch, "_has_compatible_shallow_copy_type", "torch asks a subclass for it"),
    Private(lambda: torch.ops.aten, "_unsafe_view _to_copy _embedding_bag", "operators that reach a subclass"),
    Private(imported("torch._dynamo.comptime", "ComptimeContext"),
            "_i_will_not_complain_if_bc_breaks_InstructionTranslator", "to give a graph a table's anchor"),
    Private(imported("torch._dynamo.source"), "AttrSource NumpyTensorSource UnspecializedBuiltinNNModuleSource",
            "inputs of a graph that are made anew for each run"),
    Private(imported("torch._dynamo.eval_frame"), "skip_code", "a table's `forward` is never a graph of its own"),
    Private(imported("torch._dynamo.variables"), "ConstantVariable", "the result of the patched `torch.is_tensor`"),
    Private(lambda: torch._C, "_are_functorch_transforms_active", "collectives cannot run under `vmap`"),
    Private(imported("torch._functorch.pyfunctorch"), "temporarily_clear_interpreter_stack", "to leave `vmap`"),
    # Memory
    Private(tensor, "_version", "to notice a write"),
    Private(lambda: torch._C, "_storage_Use_Count _is_alias_of", "to notice that the user holds a view"),
    Private(lambda: tensor().untyped_storage(), "_cdata", "the argument of `_storage_Use_Count`"),
    # Autograd
    Private(lambda: torch._C, "_current_graph_task_id _will_engine_execute_node", "what the running pass will do"),
    Private(lambda: torch.autograd.Variable, "_execution_engine", "to run something when that pass ends, as DDP does"),
    Private(lambda: torch._C, "_FunctionBase _autograd", "`Function.apply` without its slow Python wrapper"),
    Private(lambda: torch._C._autograd, "_top_saved_tensors_default_hooks", "to notice activation checkpointing"),
    Private(lambda: torch._C._autograd, "_pop_saved_tensors_default_hooks _push_saved_tensors_default_hooks",
            "to find the outer regions, whose hooks hold `frame` or `target_frame_ref`"),
    Private(lambda: torch._C, "_is_fwd_grad_enabled _current_autograd_node", "to notice a reentrant region"),
    Private(lambda: torch._C, "_len_torch_dispatch_stack", "to notice selective checkpointing"),
    Private(imported("torch.utils._python_dispatch"), "_disable_current_modes", "and to hide from it"),
    Private(tensor, "_backward_hooks _post_accumulate_grad_hooks", "a table's hooks run on its complete gradient"),
    Private(lambda: torch.autograd, "_profiler_enabled", "`record_function` is slow even when no profiler runs"),
    # Modules, optimizers and loaders
    Private(torch.nn.Identity, "_parameters _buffers _apply _save_to_state_dict _load_from_state_dict",
            "what a module overrides to keep its own kind of state"),
    Private(lambda: torch.nn.Linear(1, 1).state_dict(), "_metadata", "the modules' versions in a state dict"),
    Private(lambda: torch.nn.MultiheadAttention, "_reset_parameters", "some of torch's modules spell it so"),
    Private(lambda: torch.optim.SGD([tensor()]), "_optimizer_state_dict_pre_hooks",
            "to tell a wrapper that skips `Optimizer.__init__`"),
    Private(lambda: torch.optim.Adam([tensor()], fused=True), "_step_supports_amp_scaling", "it unscales by itself"),
    Private(lambda: torch, "_foreach_add_ _foreach_copy_",
            "one call for all tables, where the public operators take one for each"),
    Private(lambda: torch.utils.data.DataLoader([]), "_iterator", "whether persistent workers are running"),
    # torch.distributed
    Private(imported("torch.distributed.distributed_c10d"), "_world", "the only list of this rank's groups"),
    Private(imported("torch.distributed.distributed_c10d", "_world"), "pg_names", "the names that all ranks share"),
    Private(lambda: torch.distributed.ProcessGroup, "_get_sequence_number_for_group abort",
            "to find and free a rank that waits in a collective which another will never start"),
    Private(lambda: DistributedDataParallel, "_remove_autograd_hooks _sync_buffers will_sync_module_buffers",
            "to rebuild DDP, and to announce its collectives"),
    Private(lambda: DistributedDataParallel, "_get_active_ddp_module", "a plain keyed table must refuse DDP"),
    Private(imported("torch.distributed.checkpoint.filesystem"), "_StorageInfo", "what torch's reader unpickles"),
    # torchmetrics
    Private(BinaryAUROC, "_reductions _computed", "a rank without batches must join a metric's gather"),
    # Lightning: set-up
    Private(trainer, "_data_connector _signal_connector _logger_connector", "the owners of patches"),
    Private(lightning("strategies.launchers.multiprocessing"), "_disable_module_memory_sharing",
            "its clone of a meta table's data is no write"),
    Private(trainer, "_teardown", "Lightning skips it if an `on_exception` hook raises"),
    Private(L.LightningModule, "_trainer", "`trainer` raises if there is none"),
    Private(DDPStrategy, "_timeout _start_method _launcher _layer_sync _configure_launcher", "what a subclass uses"),
    Private(lightning("overrides.distributed"), "_sync_module_states", "DDP's first broadcast, for a run without DDP"),
    Private(lightning("trainer.connectors.accelerator_connector"), "_IS_INTERACTIVE", "Lightning's view of a notebook"),
    Private(lightning("strategies.launchers"), "_MultiProcessingLauncher", "the parent must get whole tables"),
    Private(launcher, "_strategy _collect_rank_zero_results _recover_results_in_main_process _wrapping_function",
            "what that launcher's subclass overrides"),
    Private(lightning("core.optimizer"), "_init_optimizers_and_lr_schedulers", "to plan without a Trainer"),
    Private(SIGNALS, "received_sigterm", "the replaced handler sets it"),
    # Fabric
    Private(fabric("wrappers"), "_FabricModule _FabricOptimizer", "the second gains a `zero_grad` during a run"),
    Private(fabric("strategies.launchers"), "_SubprocessScriptLauncher", "a run ends with the launched function"),
    Private(fabric("strategies.launchers.launcher"), "_Launcher", "the base of launchers"),
    Private(fabric("strategies.strategy"), "_BackwardSyncControl _validate_keys_for_strict_loading",
            "what a strategy uses"),
    Private(fabric("strategies", "DDPStrategy"), "_convert_stateful_objects_in_state _set_world_ranks",
            "what a subclass uses"),
    Private(lambda: L.Fabric, "_move_model_to_device", "its move would take whole tables to the device"),
    Private(imported("threading"), "_register_atexit", "`atexit` comes after thread pools have shut down"),
    Private(imported("os"), "_exit", "an error at exit would leave the status 0"),
    Private(lambda: torch.autograd, "_unsafe_preserve_version_counter", "rank 0's buffers come after a forward pass"),
    Private(lambda: DistributedDataParallel, "_check_reducer_finalized", "to report an unused parameter at once"),
    # Lightning: callbacks and checkpoints
    Private(L.Callback, "_generate_state_key", "the form of Lightning's own keys"),
    Private(ModelCheckpoint, "_last_checkpoint_saved _last_global_step_saved _ModelCheckpoint__resolve_ckpt_dir",
            "read by the patches of its methods"),
    Private(CONNECTOR, "_CheckpointConnector", "the owner of a patch"),
    Private(lambda: StochasticWeightAveraging(0.1), "_average_model", "its copy of the model gets sharded tables"),
    # Lightning: loops
    Private(in_trainer("fit_loop"), "_combined_loader", "to resume the loaders"),
    Private(EPOCH_LOOP, "_num_ready_batches_reached val_loop batch_progress restarting", "where a fit stands"),
    Private(in_trainer("validate_loop"), "_has_run", "an earlier fit's value would end a resumed epoch too soon"),
    Private(imported("lightning.fabric.utilities.data"), "_set_sampler_epoch", "Lightning sets the epoch too late"),
    Private(in_trainer("validate_loop"),
            "_results _is_sequential _evaluation_step _store_dataloader_outputs num_dataloaders skip",
            "overridden, so that ranks may have different numbers of batches"),
    Private(in_trainer("predict_loop"), "_predict_step skip", "overridden for the same reason"),
    Private(in_trainer("validate_loop._results"), "valid_items dataloader_idx", "a rank without batches logs nothing"),
    Private(lambda: results, "_ResultMetric _Sync", "that rank is given stand-ins, so that reductions pair up"),
    Private(logged_result, "_update_count has_reset is_tensor value cumulated_batch_size meta", "of a stand-in"),
    Private(lambda: logged_result().meta, "_sync on_epoch is_mean_reduction metric_attribute", "of a stand-in"),
    Private(lambda: logged_result().meta.sync, "should group rank_zero_only", "of a stand-in"),
]
# fmt: on


class Unset(NamedTuple):
    """Names that no object has until something sets them. The source that does so is searched instead."""

    source: Callable[[], object]
    names: str
    reason: str


# fmt: off
UNSET = [
    Unset(lambda: torch.nn.parameter, "_is_param", "by it `isinstance` takes a subclass for a Parameter"),
    Unset(lambda: torch.nn.Embedding, "_weight", "the argument by which a table is built without memory"),
    Unset(lambda: torch.nn.modules.module, "_extra_state", "the end of a state dict's key that is no tensor"),
    Unset(lambda: DistributedDataParallel, "_ddp_params_and_buffers_to_ignore _has_rebuilt_buckets",
          "to keep DDP off the tables, and to announce its collectives"),
    Unset(imported("torch.distributed.optim.apply_optimizer_in_backward"), "_in_backward_optimizers _optimizer_kwargs",
          "to find the optimizers that step in backward"),
    Unset(fsdp_source("_fully_shard"), "_get_fsdp_state _is_fsdp_managed_module _fsdp_use_orig_params",
          "to reach a block's state, and to undo `fully_shard`"),
    Unset(fsdp_source("_fsdp_state"),
          "_fsdp_param_group _modules _mp_policy _is_root _lazy_init _training_state _state_ctx "
          "_pre_forward_hook_handle _post_forward_hook_handle", "to choose the root, and to reset or undo a block"),
    Unset(fsdp_source("_fsdp_state"), "_pre_backward _comm_ctx _device_handle",
          "to gather a block for a loss that is not its output, and after a write to it"),
    Unset(imported("torch.autograd"), "_get_sequence_nr", "to know which nodes a block's call has made"),
    Unset(imported("torch.autograd.graph"), "_sequence_nr", "and to find them in a graph"),
    Unset(imported("torch.distributed.tensor._api"), "_redistribute", "the module of a patch"),
    Unset(fsdp_source("_fsdp_param_group"),
          "_all_gather_result _module_to_pre_save_state_dict_hook_handle _module_to_pre_load_state_dict_hook_handle",
          "to reset a block and remove its hooks"),
    Unset(fsdp_source("_fsdp_param"), "_sharded_param_data _unsharded_param _module_info",
          "to join another rank's all-gather, to see which gradients exist, and to find a parameter's modules"),
    Unset(imported("torch.distributed._composable_state"), "_module_state_mapping", "to undo `fully_shard`"),
    Unset(fsdp_source("_fully_shard"), "_fsdp_init", "the module of a patch"),
    Unset(fsdp_source("_fsdp_state"), "_composable_state", "the module of that mapping"),
    Unset(imported("torch.distributed.tensor._ops._tensor_ops"), "_local_scalar_dense", "the operator of `item()`"),
    Unset(imported("torch.distributed.tensor._api"), "_op_dispatcher", "see the patch of `_custom_op_handlers`"),
    Unset(lightning("core.saving"), "_instantiator", "a checkpoint's entry that would import code"),
    Unset(lightning("loggers.wandb"), "_log_model", "to warn that a directory will not be uploaded"),
    Unset(lightning("loggers.mlflow"), "_log_model", "to warn that a directory will not be uploaded"),
]
# fmt: on

# The package does without these where they are missing, so no test can demand them.
OPTIONAL = {
    "_init_weights": "how a model of the transformers library initialises its modules",
    "_val_check_time_interval": "new in Lightning 2.6; with it, each rank reads its own clock",
    "_log_model_checkpoints": "the Neptune logger's `_log_model`",
    "_allgather_base": "`all_gather_single` before torch 2.13",
    "_reduce_scatter_base": "`reduce_scatter_single` before torch 2.13",
    "_cache": "numba's cache on disk, which is patched so that ranks can share it, and otherwise turned off",
    "_cache_file": "the part of that cache which is replaced",
}


def all_names():
    names = {patch.name for patch in PATCHES} | set(OPTIONAL)
    return names | {name for entry in (*PRIVATE, *UNSET) for name in entry.names.split()}


def first_arguments(patch):
    parameters = inspect.signature(getattr(patch.owner(), patch.name)).parameters
    return list(parameters)[: len(patch.arguments.split())]
