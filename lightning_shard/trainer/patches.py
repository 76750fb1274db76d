"""What is patched in Lightning, torch or torchmetrics. Each patch lasts only as long as its context.

Those for checkpoints are in `checkpoint_patches.py`, and those that serving needs too in `nn/patching.py`.
`tests/trainer/test_patches.py` fails when a target moves or changes its arguments.
"""

from __future__ import annotations

import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import Precision
from torch import nn
from torch.nested._internal.nested_tensor import NestedTensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_shard import compat
from lightning_shard.comm.channel import Channel
from lightning_shard.lookup.pending import Pending
from lightning_shard.nn.patching import replacing
from lightning_shard.optim.checksums import checksum
from lightning_shard.scoring.tensor import LAZY_CLASSES, real
from lightning_shard.trainer import loaders, loops, precision
from lightning_shard.trainer.packages import is_stock, package_of

Handler = Callable[[int, Any], None]


# torch


@contextmanager
def hiding_from_compiler() -> Iterator[None]:
    """`torch.compile` must break its graph at a pending result or a whole table, and still call it a tensor."""
    from torch._dynamo import config
    from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable

    classes, handlers = (Pending, *LAZY_CLASSES), TorchInGraphFunctionVariable._get_handlers()
    added, earlier = set(classes) - config.nontraceable_tensor_subclasses, handlers[torch.is_tensor]

    def is_tensor(function: Any, tracer: Any, arg: Any) -> Any:
        is_ours = isinstance(getattr(arg, "value", None), classes)
        return ConstantVariable.create(True) if is_ours else earlier(function, tracer, arg)

    config.nontraceable_tensor_subclasses.update(added)
    handlers[torch.is_tensor] = is_tensor
    try:
        yield
    finally:
        config.nontraceable_tensor_subclasses.difference_update(added)
        handlers[torch.is_tensor] = earlier


def _fingerprint(tensor: torch.Tensor) -> Any:
    """It changes with a write. One through `.data` leaves the version as it is."""
    return 0 if tensor.is_inference() else compat.version(tensor), tensor.is_sparse or checksum(tensor)


@contextmanager
def passing_whole_tables() -> Iterator[None]:
    """These ways into C++ pass `__torch_function__` by, and would get a shard, or a tensor without memory."""

    def with_real_arguments(function: Any) -> Any:
        @wraps(function)
        def call(owner: Any, *args: Any, **kwargs: Any) -> Any:
            views = [leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, LAZY_CLASSES)]
            if not views:
                return function(owner, *args, **kwargs)
            values = {view: real(view) for view in dict.fromkeys(views)}
            before = {view: _fingerprint(value) for view, value in values.items()}
            args, kwargs = compat.tree_map_only(LAZY_CLASSES, values.__getitem__, (args, kwargs))
            result = function(owner, *args, **kwargs)
            for view, value in values.items():
                if _fingerprint(value) != before[view]:
                    view.detach().copy_(value.detach().clone())
            return result

        return call

    def as_classmethod(method: Any) -> Any:
        # Not `method.__func__`, which a method in C++ lacks, as `apply` is in torch 2.16.
        unbound = inspect.getattr_static(method.__self__, method.__name__)

        @wraps(method)
        def call(cls: type, *args: Any, **kwargs: Any) -> Any:
            return unbound.__get__(None, cls)(*args, **kwargs)

        return classmethod(with_real_arguments(call))

    with (
        replacing(torch.autograd.Function, "apply", as_classmethod),
        replacing(NestedTensor, "__torch_function__", as_classmethod),
        replacing(torch.jit.ScriptFunction, "__call__", with_real_arguments),
        replacing(torch.ScriptMethod, "__call__", with_real_arguments),
    ):
        yield


# torchmetrics


def announcing_metric_syncs(announce: Callable[[str], None]) -> AbstractContextManager[None]:
    """A rank that waits in a metric's gather would answer no lookup and hear of no failure.

    The class is patched, since metrics also live in callbacks and local variables. Only a gather that is sure to
    involve all ranks is announced: a metric may have no state to send, and a `dist_sync_fn` of its own may be local.
    """

    def patch(sync: Any) -> Any:
        @wraps(sync)
        def sync_announced(metric: Metric, dist_sync_fn: Any = gather_all_tensors, *args: Any, **kwargs: Any) -> None:
            is_announced = False

            @torch.compiler.disable
            def gather(tensor: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
                nonlocal is_announced
                if not is_announced and group in (None, torch.distributed.group.WORLD):
                    is_announced = True
                    announce("a torchmetrics metric to be synchronised")
                return gather_all_tensors(tensor, group)

            sync(metric, gather if dist_sync_fn is gather_all_tensors else dist_sync_fn, *args, **kwargs)

        return sync_announced

    return replacing(Metric, "_sync_dist", patch)


# Lightning


@contextmanager
def precision_across_shards(plugin: Precision, channel: Channel) -> Iterator[None]:
    """Clipping and unscaling must see all shards. A subclass would change the plugin's key in checkpoints."""
    with ExitStack() as stack:
        for name, clip in precision.CLIPS.items():
            if is_stock(plugin, f"plugins.Precision.{name}"):
                stack.enter_context(replacing(plugin, name, lambda _, clip=clip: partial(clip, plugin)))  # type: ignore[misc]
        if (scaler := getattr(plugin, "scaler", None)) is not None:
            agree = partial(partial, precision.unscale_and_agree, channel)
            stack.enter_context(replacing(scaler, "_unscale_grads_", agree))
        yield


@contextmanager
def reporting_batch_ends(
    trainer: Trainer, on_counted: Callable[[], None], on_end: Callable[[], None]
) -> Iterator[None]:
    """A strategy has no hook after a batch.

    `on_counted` is called when a training batch has been counted and its schedulers stepped, just before the
    `on_train_batch_end` hooks. `on_end` is called just after those, and after each batch of validation or testing.
    """
    epoch_loop = trainer.fit_loop.epoch_loop

    def update_schedulers(update: Any, interval: str, update_plateau_schedulers: bool) -> None:
        update(interval, update_plateau_schedulers)
        if interval == "epoch" or not epoch_loop._num_ready_batches_reached():  # the last batch has a second call
            on_counted()

    def end_batch(end: Any) -> None:
        end()
        on_end()

    with (
        replacing(epoch_loop, "update_lr_schedulers", partial(partial, update_schedulers)),
        replacing(trainer._logger_connector, "on_batch_end", partial(partial, end_batch)),
    ):
        yield


@contextmanager
def uneven_loops(trainer: Trainer, channel: Channel, duties: loops.Duties, pads: bool) -> Iterator[None]:
    """For more than one rank. Lightning assumes that all have the same batches, clocks and signals."""
    epoch_loop = trainer.fit_loop.epoch_loop

    def validate_together(is_due: Any, *args: Any) -> bool:
        return any(channel.all_gather_int("the decision to validate", is_due(*args)))

    with ExitStack() as stack:
        evaluating: list[Any] = [epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]
        for loop in evaluating:
            stack.callback(setattr, loop, "__class__", type(loop))
            loop.__class__ = loops.uneven(loop.__class__, is_prediction=loop is trainer.predict_loop)
            stack.enter_context(replacing(loop, "duties", lambda _: duties))
        patch = partial(partial, loaders.resolve_sampler, trainer, pads)
        stack.enter_context(replacing(trainer._data_connector, "_resolve_sampler", patch))
        allowance = "allow_zero_length_dataloader_with_multiple_devices"
        stack.enter_context(replacing(trainer.lightning_module, allowance, lambda _: True))
        # A broadcast before every batch. Without it, a SIGTERM reaches the other ranks as any exception does.
        stack.enter_context(replacing(epoch_loop, "_broadcast_sigterm_tensor", lambda _: lambda: None))
        if getattr(trainer, "_val_check_time_interval", None) is not None:  # each rank reads its own clock
            stack.enter_context(replacing(epoch_loop, "_should_check_val_fx", partial(partial, validate_together)))
        yield


@contextmanager
def signal_handlers(trainer: Trainer, interrupt: Handler, terminate: Handler, requeue: Handler) -> Iterator[None]:
    """Lightning's handlers save or broadcast wherever the rank happens to be.

    It registers them after the strategy's set-up, and at teardown it restores the earlier ones, for Ctrl-C too.
    """

    def register_with_ctrl_c(register: Any) -> None:
        register()
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, interrupt)

    with (
        replacing(trainer._signal_connector, "register_signal_handlers", partial(partial, register_with_ctrl_c)),
        replacing(trainer._signal_connector, "_sigterm_notifier_fn", lambda _: terminate),
        replacing(trainer._signal_connector, "_slurm_sigusr_handler_fn", lambda _: requeue),
    ):
        yield


def surviving_exception_hooks(trainer: Trainer) -> AbstractContextManager[None]:
    """If an `on_exception` hook raises, Lightning skips the strategy's and the teardown, and other ranks would wait."""

    def interrupt(real: Any, failed: Trainer, error: BaseException) -> None:
        try:
            real(failed, error)
        except BaseException as second:
            if failed is not trainer:
                raise
            trainer.strategy.on_exception(second)
            for logger in trainer.loggers:
                logger.finalize("failed")
            if second is not error:  # a refused save raises the first error again, and Lightning ends that run
                trainer._teardown()
                raise

    return replacing(package_of(trainer).get("trainer.call"), "_interrupt", partial(partial, interrupt))


def after_last_hooks(trainer: Trainer, then: Callable[[], None]) -> AbstractContextManager[None]:
    """A strategy has no hook after those of `teardown`."""

    def tear_down(hooks: Any, ending: Trainer) -> None:
        hooks(ending)
        if ending is trainer:
            then()

    return replacing(package_of(trainer).get("trainer.call"), "_call_teardown_hook", partial(partial, tear_down))


def around_skipped_validation(
    trainer: Trainer, context: Callable[[], AbstractContextManager[None]]
) -> AbstractContextManager[None]:
    """A resumed fit may count a validation as done without running it, for which it starts the first loader."""

    def skip_validation(skip: Any) -> None:
        with context():
            skip()

    val_loop = trainer.fit_loop.epoch_loop.val_loop
    return replacing(val_loop, "increment_progress_to_evaluation_end", partial(partial, skip_validation))


def before_train_end(trainer: Trainer, first: Callable[[], None]) -> AbstractContextManager[None]:
    """The strategy's `on_train_end` comes after the user's, which may read a checkpoint."""

    def end_run(hooks: Any) -> None:
        first()
        hooks()

    return replacing(trainer.fit_loop, "on_run_end", partial(partial, end_run))


def before_epoch_batches(trainer: Trainer, first: Callable[[Any], None]) -> AbstractContextManager[None]:
    """A strategy has no hook at the start of an epoch. `first` gets the data fetcher."""

    def start_epoch(start: Any, data_fetcher: Any) -> None:
        first(data_fetcher)
        start(data_fetcher)

    return replacing(trainer.fit_loop.epoch_loop, "on_run_start", partial(partial, start_epoch))


def skipping_saves(trainer: Trainer) -> AbstractContextManager[None]:
    """Lightning cannot requeue a SLURM job without saving, which in evaluation the ranks cannot do together."""
    return replacing(trainer, "save_checkpoint", lambda _: lambda *args, **kwargs: None)


def leaving_on_its_device(model: nn.Module) -> AbstractContextManager[None]:
    """Teardown moves the model to CPU, which fails on meta tables and would hide why their set-up failed."""
    return replacing(model, "cpu", lambda _: lambda: model)
