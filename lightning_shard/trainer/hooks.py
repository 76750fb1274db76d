"""The strategy's hooks around a run: set-up, the start and end of each loop, failures and teardown.

The others are in `steps.py`, `collectives.py` and `checkpoint_hooks.py`. Each delegates to the runtime.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lightning_shard.checkpoint.destinations import local_path
from lightning_shard.comm.mesh import Mesh
from lightning_shard.fsdp.sharding import leaving_out_tables
from lightning_shard.kinds import deferring_tables, is_table
from lightning_shard.nn.patching import recording_initializers
from lightning_shard.phase import Phase
from lightning_shard.plan import progress
from lightning_shard.trainer import averaging, checkpoints, dense_blocks, loaders, patches, precision
from lightning_shard.trainer.checkpoint_hooks import CheckpointHooks
from lightning_shard.trainer.checkpoint_patches import checkpoint_callbacks
from lightning_shard.trainer.collectives import CollectiveHooks, may_come_from_uneven_data
from lightning_shard.trainer.ddp import DDPBackend
from lightning_shard.trainer.launcher import is_notebook, launcher_class, start_method_in_notebook
from lightning_shard.trainer.packages import package_of
from lightning_shard.trainer.padding import Padding
from lightning_shard.trainer.stage import Stage
from lightning_shard.trainer.steps import StepHooks
from lightning_shard.trainer.workers import watch_workers
from lightning_shard.weight.showing import LazyOptimizerState

END_OF_RESTORE = "_CheckpointConnector.resume_end"  # the name of a barrier of Lightning's
_DEFAULT_TIMEOUT = timedelta(minutes=30)


class StrategyHooks(StepHooks, CollectiveHooks, CheckpointHooks):
    _storage_dir: str | os.PathLike | None
    _log_traffic: bool
    _logged_messages: set[str]  # those that are given only once
    _padding: Padding  # of the latest run

    # Set-up, in the order of Lightning's calls

    @override
    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        method: Literal["popen", "spawn", "fork", "forkserver"]
        if is_notebook(self):
            method = start_method_in_notebook(self)
            is_external = False
        else:
            method = self._start_method
            is_external = self.cluster_environment.creates_processes_externally
        if method != "popen":
            self._launcher = launcher_class(package_of(self))(self, start_method=method)
        elif self.num_processes * self.num_nodes > 1 or is_external:
            super()._configure_launcher()  # with nothing to launch, it would still start a thread and set LOCAL_RANK

    @override
    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        if model is not self.runtime.model:
            self.runtime.model = model
            self.runtime.phases.torn_in = None

    @override
    def setup_distributed(self) -> None:
        self._close_stage()  # of a run that never reached its teardown
        watch_workers()
        self._padding = Padding(self.runtime.options.pad_evaluation)
        self.set_world_ranks()
        timeout = self._timeout or _DEFAULT_TIMEOUT
        if self.world_size > 1:
            super().setup_distributed()
            mesh = Mesh.join(self.root_device, self.num_processes, timeout)
        else:
            reset_seed()
            mesh = Mesh(device=self.root_device, timeout=timeout)
        self.runtime.connect(mesh)
        self.runtime.keep_until_stop(checkpoint_callbacks(self))  # before the callbacks' `setup`
        self.runtime.keep_until_stop(dense_blocks.giving_device_mesh(self))

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with super().tensor_init_context(empty_init), deferring_tables():
            yield

    @override
    def model_sharded_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return leaving_out_tables(self.lightning_module, is_table)

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        trains = trainer.state.fn == TrainerFn.FITTING
        with progress.hidden(trainer.progress_bar_callback is None):
            if trains:
                checkpoints.check_setup(trainer, self.runtime)
            self.accelerator.setup(trainer)
            self._open_stage(trainer)
            self._set_up_model(trains)
            # The optimizers come before the tables' memory, so that the plan counts their real state.
            self._set_up_optimization(trainer, trains)
            directory = local_path(self._storage_dir or trainer.default_root_dir) or Path(tempfile.gettempdir())
            self.runtime.place(directory, self._restore.plan)
        averaging.shard_averages(trainer, self.runtime.sharded)

    def _open_stage(self, trainer: Trainer) -> None:
        self._stage = Stage(trainer, self.runtime, self._log_traffic)
        self._stage.open(self._padding)
        if self.world_size > 1:
            self._stage.enter_context(self._announcing_metric_syncs())

    def _set_up_model(self, trains: bool) -> None:
        with recording_initializers():
            self.runtime.start(trains)
        if self.runtime.shards_dense:
            self._stage.enter_context(dense_blocks.adapting(self.lightning_module.trainer))
        if trains and self._layer_sync:
            self.model = self._layer_sync.apply(self.lightning_module)
        self.precision_plugin.convert_module(self.lightning_module)
        self.model_to_device()
        self._dense = DDPBackend(self, self.runtime)
        self._dense.set_up(trains)

    def _set_up_optimization(self, trainer: Trainer, trains: bool) -> None:
        if trains:
            with LazyOptimizerState():
                self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        self._stage.enter_context(precision.across_shards(self.precision_plugin, self.runtime.channel))
        if trains:
            self.runtime.adopt_optimizers(self.optimizers)

    @override
    def configure_ddp(self) -> None:
        assert isinstance(self._dense, DDPBackend)
        self._dense.configure(wrap=super().configure_ddp)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        self._stage.load_resume_point(checkpoint)  # this is the only hook that gets it once the loops are restored

    @override
    @torch.compiler.disable
    def barrier(self, *args: object, **kwargs: object) -> None:
        self._announce("a barrier")
        if args == (END_OF_RESTORE,):  # the only sign that the schedulers have been restored too
            self._end_restore()

    def _end_restore(self) -> None:
        if self._restore.generators is not None:
            self._stage.randomness.resume(self._restore.generators)
        self._restore.close()
        self.runtime.end_restore()

    @override
    def process_dataloader(self, dataloader: Any) -> object:
        trainer = self.lightning_module.trainer
        if trainer.training:
            return loaders.for_training(dataloader, trainer, self.runtime.channel, self._logged_messages)
        if self.world_size > 1:
            self._padding.apply(dataloader, trainer)
        return dataloader

    # The loops. Each exchanges a last header, so that an error in one rank's closing hooks is raised on all.

    @override
    def on_train_start(self) -> None:
        self._stage.on_train_start()

    @override
    def on_train_end(self) -> None:
        assert self._dense is not None
        trainer = self.lightning_module.trainer
        self._stage.signals.on_train_end()
        self._stage.traffic.log(trainer, at_least=1)
        self.runtime.finish_deferred_reshard()
        self._dense.after_training(trainer.global_step)
        self._announce("the end of training")
        self._stage.signals.requeue_if_asked()

    @override
    def on_validation_start(self) -> None:
        self._stage.traffic.pause()
        if self._dense is not None:
            self._dense.before_validation()

    @override
    def on_validation_end(self) -> None:
        self._announce("the end of validation")

    @override
    def on_test_end(self) -> None:
        self._announce("the end of testing")

    @override
    def on_predict_end(self) -> None:
        self._announce("the end of prediction")

    # The end of a run

    @override
    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if may_come_from_uneven_data(exception):
            self._padding.advise(exception, self.lightning_module.trainer)
        if self.runtime.attached is not None:
            self.runtime.attached.blocks.advise(exception)
        self.runtime.fail(exception)
        if self.runtime.is_connected:
            self.runtime.channel.leave_failed_run()

    @override
    def teardown(self) -> None:
        """Also runs after an exception, so nothing here may be a collective."""
        has_succeeded = self.runtime.phases.state is Phase.BETWEEN_STEPS and sys.exception() is None
        if has_succeeded and hasattr(self, "_stage"):
            self._stage.end_after_last_hooks(self._stop)
        else:
            self._stop()
        with ExitStack() as stack:
            for adapter in self.runtime.adapters:  # Lightning moves optimizer state to CPU; the tables' must stay
                stack.enter_context(adapter.without_table_state())
            sharded = self.runtime.attached
            if self.lightning_module is not None and (sharded is None or sharded.blocks):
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
            self._dense = None
        self._restore.close()
