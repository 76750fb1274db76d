"""The hooks of DDPStrategy that the strategy overrides, apart from checkpoints'. Each delegates to the runtime.

Every collective is announced by a header first (see Note [Headers come before collectives]), and one rank runs none.
"""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard.checkpoint.destinations import local_path
from lightning_shard.checkpoint.optimizers import adapters_of
from lightning_shard.comm.mesh import Mesh
from lightning_shard.kinds import deferring_tables
from lightning_shard.lookup.pending import Pending
from lightning_shard.nn.patching import recording_initializers
from lightning_shard.phase import Phase
from lightning_shard.plan import progress
from lightning_shard.scoring.tensor import LAZY_CLASSES, Scores, real
from lightning_shard.trainer import averaging, checkpoints, loaders, loops, patches, resuming, shapes
from lightning_shard.trainer.checkpoint_hooks import CheckpointHooks
from lightning_shard.trainer.checkpoint_patches import checkpoint_callbacks
from lightning_shard.trainer.ddp import DenseReplicas
from lightning_shard.trainer.launcher import is_notebook, launcher_class, start_method_in_notebook
from lightning_shard.trainer.packages import is_stock, package_of
from lightning_shard.trainer.stage import Stage
from lightning_shard.weight.showing import LazyOptimizerState

END_OF_RESTORE = "_CheckpointConnector.resume_end"  # the name of a barrier of Lightning's


class StrategyHooks(CheckpointHooks):
    _storage_dir: str | os.PathLike | None
    _log_traffic: bool
    _said: set[str]  # log messages that are given once
    _dense: DenseReplicas | None = None

    # Set-up and teardown

    @override
    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        if model is not self.runtime.model:
            self.runtime.model, self.runtime.phases.torn_in = model, None

    @override
    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        method = start_method_in_notebook(self) if is_notebook(self) else self._start_method
        is_external = self.cluster_environment.creates_processes_externally and not is_notebook(self)
        if method != "popen":
            self._launcher = launcher_class(package_of(self))(self, start_method=method)
        elif self.num_processes * self.num_nodes > 1 or is_external:
            super()._configure_launcher()  # with nothing to launch, it would still start a thread and set LOCAL_RANK

    @override
    def setup_distributed(self) -> None:
        self._close_stage()  # of a run that never reached its teardown
        self.set_world_ranks()
        timeout = self._timeout or timedelta(minutes=30)
        if self.world_size > 1:
            super().setup_distributed()
            mesh = Mesh.join(self.root_device, self.num_processes, timeout)
        else:
            reset_seed()
            mesh = Mesh(device=self.root_device, timeout=timeout)
        self.runtime.connect(mesh)
        self.runtime.keep_until_stop(checkpoint_callbacks(self))  # before the callbacks' `setup`

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with super().tensor_init_context(empty_init), deferring_tables():
            yield

    @override
    def setup(self, trainer: Trainer) -> None:
        with progress.hidden(trainer.progress_bar_callback is None):
            self._setup(trainer)
        averaging.shard_averages(trainer, self.runtime.sharded)

    def _setup(self, trainer: Trainer) -> None:
        model, runtime, fitting = self.lightning_module, self.runtime, trainer.state.fn == TrainerFn.FITTING
        assert self.accelerator is not None
        if fitting:
            checkpoints.check_setup(trainer, runtime)
        self.accelerator.setup(trainer)
        stage = self._stage = Stage(trainer, runtime, self._log_traffic)
        stage.open()
        if self.world_size > 1:
            stage.enter_context(patches.announcing_metric_syncs(self._announce))
        with recording_initializers():
            runtime.start(trains=fitting)
        if fitting and self._layer_sync:
            self.model = self._layer_sync.apply(model)
        self.precision_plugin.convert_module(model)
        self.model_to_device()
        dense = self._dense = DenseReplicas(self, runtime)
        if not fitting:
            dense.copy_rank_zeros()
        else:
            self.configure_ddp()
            stage.enter_context(dense.announcing_batch_norms())
            # The optimizers come before the tables' memory, so that the plan counts their real state.
            with LazyOptimizerState():
                self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        stage.enter_context(patches.precision_across_shards(self.precision_plugin, runtime.channel))
        if fitting:
            runtime.adopt_optimizers(self.optimizers)
        directory = local_path(self._storage_dir or trainer.default_root_dir) or Path(tempfile.gettempdir())
        runtime.place(directory, self._restore.plan)

    @override
    def configure_ddp(self) -> None:
        assert self._dense is not None
        self._dense.configure(wrap=super().configure_ddp)

    @override
    def process_dataloader(self, dataloader: Any) -> Any:
        pads = self.runtime.options.pad_evaluation
        return loaders.prepare(dataloader, self.lightning_module.trainer, self.runtime.channel, self._said, pads)

    @override
    def teardown(self) -> None:
        """Also runs after an exception, so nothing here may be a collective."""
        if self.runtime.phases.state is Phase.BETWEEN_STEPS and hasattr(self, "_stage") and sys.exception() is None:
            self._stage.end_after_last_hooks(self._stop)
        else:
            self._stop()
        with ExitStack() as stack:
            for adapter in self.runtime.adapters:  # Lightning moves optimizer state to CPU; the tables' must stay
                stack.enter_context(adapter.without_table_state())
            if self.lightning_module is not None and not self.runtime.attached:
                stack.enter_context(patches.leaving_on_its_device(self.lightning_module))
            super().teardown()

    def _stop(self) -> None:
        self._close_stage()
        self.runtime.stop()

    def _close_stage(self) -> None:
        if hasattr(self, "_stage"):
            self._stage.close()
        if self._dense is not None:
            self._dense.release()
        self._restore.close()
        self._dense = None

    # Steps

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._dense is not None:
            self._dense.announce_forward()
        with self.runtime.forward():
            output = super().training_step(*args, **kwargs)
        if not self.lightning_module.automatic_optimization:
            self.runtime.channel.exchange_headers("the end of the training step")
        return output

    @override
    @torch.compiler.disable
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        module, plugin, runtime = self.lightning_module, self.precision_plugin, self.runtime
        is_one_pass = is_stock(module, "LightningModule.backward") and is_stock(plugin, "plugins.Precision.backward")
        with runtime.flush_and_enter(Phase.BACKWARD):
            closure_loss = plugin.pre_backward(closure_loss, module)
            runtime.is_accumulating = module.automatic_optimization
            with runtime.backward(closure_loss, is_one_pass, before=partial(self.pre_backward, closure_loss)):
                plugin.backward(closure_loss, module, optimizer, *args, **kwargs)
            closure_loss = plugin.post_backward(closure_loss, module)  # `on_after_backward` finds the gradients there
        self.post_backward(closure_loss)
        return closure_loss

    @override
    @torch.compiler.disable
    def optimizer_step(self, optimizer: Optimizer, closure: Any, model: Any = None, **kwargs: Any) -> Any:
        with self.runtime.flush_and_enter(Phase.STEPPING):
            output = super().optimizer_step(optimizer, closure, model, **kwargs)
        self.runtime.is_accumulating = False
        self.runtime.follow_optimizers(self.optimizers)
        for adapter in adapters_of(optimizer, self.runtime.adapters):
            adapter.mark_stepped()  # also when a GradScaler skipped the step
        return output

    def _evaluate(self, name: str, context: Any, *args: Any, **kwargs: Any) -> Any:
        """Not through DDP, whose forward is a collective."""
        with self.runtime.forward(), context():
            output = getattr(self.lightning_module, name)(*args, **kwargs)
        output = apply_to_collection(output, Pending, Pending.resolve, allow_frozen=True)
        if name == "predict_step":  # Lightning keeps these
            output = apply_to_collection(output, Scores, Scores.resolve, allow_frozen=True)
        return output

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("validation_step", self.precision_plugin.val_step_context, *args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("test_step", self.precision_plugin.test_step_context, *args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("predict_step", self.precision_plugin.predict_step_context, *args, **kwargs)

    # Between steps. Each loop exchanges a last header, so that an error in one rank's closing hooks is raised on all.

    @override
    def on_train_start(self) -> None:
        self._stage.randomness.on_train_start()
        if resuming.skip_finished_epoch(self.lightning_module.trainer):
            self._stage.randomness.note_restarted_loaders()
        self._stage.signals.on_train_start()
        self.runtime.saver.begin_training()
        self._stage.positions.note()

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        trainer, traffic = self.lightning_module.trainer, self._stage.traffic
        traffic.log(trainer, at_least=max(1, trainer.log_every_n_steps))
        self._stage.randomness.begin_batch()
        self._stage.drift.begin_batch(trainer.global_step)
        self.runtime.follow_optimizers(self.optimizers)
        self.runtime.begin_batch()
        if self._dense is not None:
            self._dense.follow_freezing()
        traffic.begin_batch()

    @override
    def on_train_end(self) -> None:
        self._stage.signals.on_train_end()
        self._stage.traffic.log(self.lightning_module.trainer, at_least=1)
        self.runtime.finish_deferred_reshard()
        self._stage.drift.compare("the end of training", self.lightning_module.global_step)
        self._announce("the end of training")
        self._stage.signals.requeue_if_asked()

    @override
    def on_validation_start(self) -> None:
        self._stage.traffic.pause()
        if self._dense is not None:
            self._dense.share_buffers()

    @override
    def on_validation_end(self) -> None:
        self._announce("the end of validation")

    @override
    def on_test_end(self) -> None:
        self._announce("the end of testing")

    @override
    def on_predict_end(self) -> None:
        self._announce("the end of prediction")

    # Collectives

    def _announce(self, point: str) -> None:
        self._notice_failure()
        with loops.advising_on_padding():
            self.runtime.exchange_headers(point)

    @override
    @torch.compiler.disable
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._announce("a barrier")
        if args == (END_OF_RESTORE,):  # the only sign that the loops and schedulers have been restored too
            if self._restore.generators is not None:
                self._stage.randomness.resume(self._restore.generators)
            self._restore.close()
            self.runtime.end_restore()

    @override
    @torch.compiler.disable
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self.world_size == 1:
            return obj
        self._notice_failure()
        # Pickling reads any table in `obj`, which the other ranks answer only until they are in the broadcast.
        body = pickle.dumps(obj) if self.global_rank == src else b""
        self._announce("a broadcast")
        body = super().broadcast(body, src)
        return obj if self.global_rank == src else pickle.loads(body)

    @override
    @torch.compiler.disable
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self.world_size == 1:
            return tensor.unsqueeze(0) if sync_grads else tensor.detach().unsqueeze(0)
        if isinstance(tensor, LAZY_CLASSES):  # now, while the others still answer
            tensor = real(tensor)
        if group not in (None, torch.distributed.group.WORLD):
            shapes.compare_in_group(group, "an all-gather", tensor)
        elif self.runtime.is_connected:
            self._notice_failure()
            self.runtime.flush()
            with loops.advising_on_padding():
                shapes.announce(self.runtime.channel, "an all-gather", tensor)
        return super().all_gather(tensor, group, sync_grads)

    @override
    @torch.compiler.disable
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if self.world_size == 1 or not self.runtime.is_connected or not isinstance(tensor, Tensor):
            return tensor
        self._notice_failure()
        self.runtime.flush()
        values = real(tensor).clone() if isinstance(tensor, LAZY_CLASSES) else tensor  # while the others still answer
        trainer = getattr(self.lightning_module, "_trainer", None)
        is_training = trainer is not None and trainer.training
        reduced = loops.reduce(self.runtime.channel, super().reduce, values, group, reduce_op, is_training)
        if values is not tensor:
            tensor.detach().copy_(values.detach())  # Lightning reduces in place
        return reduced

    # Failures

    @override
    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self.runtime.fail(exception)
        if self.runtime.is_connected:
            self.runtime.channel.leave_failed_run()
