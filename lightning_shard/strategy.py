"""The strategy: a thin adapter from Lightning's hooks to the layers below."""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard import loaders
from lightning_shard.checkpointing import local_path
from lightning_shard.launcher import WholeTablesLauncher
from lightning_shard.loops import batch_ends, uneven_loops
from lightning_shard.metrics import Meter
from lightning_shard.optim.driver import Driver
from lightning_shard.plan.options import KERNELS, TableOptions, choice, parse_tables
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.sizes import parse_size
from lightning_shard.precision import across_shards
from lightning_shard.signals import DeferredSignals
from lightning_shard.state import planning, resharding
from lightning_shard.state.resharding import ReshardResult
from lightning_shard.state.sharded_model import ShardedModel
from lightning_shard.steps import SteppingStrategy
from lightning_shard.tables import scratch
from lightning_shard.tables.arrays import clear_tensor_caches
from lightning_shard.tables.deferred import deferring_tables
from lightning_shard.tables.devices import takes_cpu_path
from lightning_shard.tables.guard import PromisedWeight, weights_as
from lightning_shard.tables.table import TableModule
from lightning_shard.tables.threads import patient_socket_threads

_WIRE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_WEIGHT_AVERAGING = (callbacks.StochasticWeightAveraging, getattr(callbacks, "WeightAveraging", ()))  # new in 2.6


class ShardedEmbeddingStrategy(SteppingStrategy):
    """Shards every `nn.Embedding` and `nn.EmbeddingBag` over the ranks, and leaves the rest of the model to DDP.

    Args:
        tables: Options for tables, by their names in `named_modules()` or by globs. An exact name beats a glob.
            Each value is a TableOptions, or a dict of its fields: sharding (auto, table_wise, row_wise, column_wise,
            table_row_wise, grid or data_parallel), ranks (those that hold it, in shard order), storage (device, host
            or disk), cache_load_factor (the share of an offloaded shard that is cached), max_l1_cache_size (a cap on
            that cache, in MiB), ids_per_sample (a hint to the planner), sparse_updates (whether Adam touches only
            used rows) and init (the first values of a table that has none, such as "normal(std=0.01)").
        plan: A ShardingPlan or the path of its JSON, used as it is.
        memory_per_rank: What the planner may use of each device: bytes, or text such as "8GiB". Unset, nine tenths.
        kernel: One of auto, fbgemm and torch.
        partition_optimizer: Split the dense parameters' optimizer state over the ranks.
        wire_dtype: bf16 or fp16, to send rows and gradients at half size. This rounds them.
        storage_dir: Where tables with storage "disk" keep their files. Unset, the Trainer's `default_root_dir`.
        batch_size: Samples a rank a step, as a hint to the planner.
        lazy_lookups: Let lookups wait for each other and share a round. Turn it off if their results go straight
            into a kernel that reads raw pointers.
        log_traffic: Log lookups, unique ids, bytes and rounds a step.
        **ddp_options: DDPStrategy's own, such as `timeout` and `start_method`.
    """

    strategy_name = "sharded_embedding"

    def __init__(
        self,
        tables: Mapping[str, Mapping[str, Any] | TableOptions] | None = None,
        plan: str | os.PathLike | ShardingPlan | None = None,
        memory_per_rank: int | str | None = None,
        kernel: str = "auto",
        partition_optimizer: bool = False,
        wire_dtype: str | None = None,
        storage_dir: str | os.PathLike | None = None,
        batch_size: int = 1024,
        lazy_lookups: bool = True,
        log_traffic: bool = False,
        **ddp_options: Any,
    ) -> None:
        _check_ddp_options(ddp_options)
        super().__init__(**ddp_options)
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size must be a whole number above 0, not {batch_size!r}.")
        self._settings = planning.Settings(
            tables=parse_tables(tables),
            plan=plan if plan is None or isinstance(plan, ShardingPlan) else ShardingPlan.read(plan),
            memory_per_rank=None if memory_per_rank is None else parse_size(memory_per_rank),
            kernel=choice("kernel", kernel, KERNELS),
            partition_optimizer=partition_optimizer,
            batch_size=batch_size,
        )
        self._wire_dtype = (wire_dtype and _WIRE_DTYPES[choice("wire_dtype", wire_dtype, list(_WIRE_DTYPES))]) or None
        self._storage_dir, self._lazy, self._log_traffic = storage_dir, lazy_lookups, log_traffic
        self.last_plan: ShardingPlan | None = None
        self._deferred_plan: ShardingPlan | None = None
        self._said: set[str] = set()
        self._stage = ExitStack()  # undoes, at teardown, what `setup` installed
        self._optimizer_hooks = ExitStack()
        self._running = self._driving = False

    @property
    def plan(self) -> ShardingPlan:
        """Which rank holds which part of each table."""
        sharded = ShardedModel.of(self.lightning_module)
        plan = (sharded and sharded.plan) or self.last_plan
        if plan is None:
            raise AttributeError("There is no plan yet. It is made when the Trainer starts, before `on_fit_start`.")
        return plan

    @torch.compiler.disable
    def full_state_dict(self) -> dict[str, Any]:
        """A collective. The state dict of the plain module, with whole tables, on CPU, on every rank."""
        if self.lightning_module is None:
            raise RuntimeError("There is no model yet. Call this during or after `fit`.")
        sharded = ShardedModel.of(self.lightning_module)
        if sharded is None:  # after `unshard`, or in the parent of spawned ranks
            state, wholes = self.lightning_module.state_dict(), {}
        else:
            with weights_as(nn.Parameter, sharded.tables.values()):
                wholes = self.sharded.gather(range(self.world_size))
                state = sharded.state_dict(wholes)
        gathered = {id(whole) for whole in wholes.values()}
        for key, value in state.items():
            if isinstance(value, Tensor) and id(value) not in gathered:
                state[key] = value.to("cpu", copy=True)
        return state

    def unshard(self) -> None:
        """A collective, for after training. Turns the model back into the plain one, with whole tables on CPU."""
        if self._running:
            raise RuntimeError("`unshard()` is for after the Trainer has returned. Until then use `full_state_dict()`.")
        if ShardedModel.of(self.lightning_module) is not None:
            self.last_plan = self.plan
            self.sharded.unshard(range(self.world_size))
            self.drivers = ()

    @torch.compiler.disable
    def reshard(self, tables: Mapping[str, TableOptions | Mapping[str, Any]] | ShardingPlan) -> ReshardResult:
        """A collective. Moves the named tables, or all to a whole new plan, with their optimizer state.

        Inside a step or an accumulation window, the move is checked now and made before the first batch after it.
        """
        self._follow_optimizers()
        with weights_as(nn.Parameter, self.sharded.tables.values()):
            target = resharding.checked_target(self.sharded, self._deferred_plan or self.plan, tables, self.drivers)
        if not self.at_step_boundary:
            self._deferred_plan = target
            return ReshardResult(0, 0.0, resharding.changed_tables(self.plan, target), deferred=True)
        self._deferred_plan = None
        result = resharding.reshard(self.sharded, target, self.drivers, self._directory)
        self.last_plan = self.plan
        return result

    @property
    def at_step_boundary(self) -> bool:
        return not self._accumulating and resharding.at_step_boundary(self.sharded, self.drivers)

    # Set-up and teardown

    @override
    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        if self._start_method != "popen":
            self._launcher = WholeTablesLauncher(self, start_method=self._start_method)
        elif self.num_processes * self.num_nodes > 1 or self.cluster_environment.creates_processes_externally:
            super()._configure_launcher()  # with nothing to launch, it would still start a thread and set LOCAL_RANK

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with super().tensor_init_context(empty_init), deferring_tables():
            yield

    @override
    def setup(self, trainer: Trainer) -> None:
        model, fitting = self.lightning_module, trainer.state.fn == TrainerFn.FITTING
        assert model is not None and self.accelerator is not None
        if fitting:
            _refuse_weight_averaging(trainer)
            self.check_checkpointing(trainer)
        self.accelerator.setup(trainer)
        self._stage.close()  # Lightning skips teardown when an `on_exception` hook raises
        self._running = False
        self._follow_optimizers()
        self._running, self._driving, self._accumulating = True, fitting, False
        self._signals = DeferredSignals(trainer, self.channel)
        self._stage.enter_context(self._signals.installed())
        self._stage.enter_context(batch_ends(trainer, self._on_batch_counted, self._on_batch_end))
        self._stage.enter_context(self.channel.watching())
        if fitting:
            self._steps_before_batch = None
        if self.world_size > 1:
            self._stage.enter_context(uneven_loops(trainer))
            self._stage.enter_context(patient_socket_threads())
        sharded = ShardedModel.attach(model, self.channel)
        planning.assign_options(sharded, self._settings)
        sharded.exchange.wire_dtype, sharded.exchange.lazy = self._wire_dtype, self._lazy

        if fitting and self._layer_sync:
            self.model = self._layer_sync.apply(model)
        self.precision_plugin.convert_module(model)
        self.model_to_device()
        if fitting:
            self.configure_ddp()
            self._stage.enter_context(self.meeting_before_batch_norms())
            # The optimizers come before the tables' memory, so that the plan counts their real state.
            with weights_as(PromisedWeight, sharded.tables.values()):
                self.setup_optimizers(trainer)
        else:
            self.sync_dense_state()
        self.setup_precision_plugin()
        self._stage.enter_context(across_shards(self.precision_plugin, self.channel))
        if fitting:
            self._drive_optimizers()
            self._stage.callback(self._optimizer_hooks.close)
        self._place_tables(trainer, sharded)
        self._meter = Meter(sharded, self._log_traffic)
        if takes_cpu_path(self.root_device):
            scratch.keep_freed_memory()

    def _drive_optimizers(self) -> None:
        modules = self.lightning_module.modules()  # type: ignore[union-attr]
        sparse = {module.weight for module in modules if isinstance(module, TableModule) and module.sparse}
        partition, known = self._settings.partition_optimizer, {driver.optimizer: driver for driver in self.drivers}
        self._optimizer_hooks.close()
        self.drivers = tuple(known.get(o) or Driver(o, self.channel, partition, sparse) for o in self.optimizers)
        for driver in self.drivers:
            self._optimizer_hooks.enter_context(driver.hooked())

    def _follow_optimizers(self) -> None:
        """Callbacks may replace the optimizers during a fit; another Trainer may move the tables after it."""
        if not self._running:
            sharded = ShardedModel.of(self.lightning_module)
            tables = set(sharded.tables.values()) if sharded else set()
            unmoved = self.last_plan and sharded and sharded.plan and sharded.plan.tables == self.last_plan.tables
            self.drivers = tuple(driver for driver in self.drivers if unmoved and driver.groups().keys() <= tables)
        elif self._driving and [driver.optimizer for driver in self.drivers] != self.optimizers:
            self._drive_optimizers()
            planning.table_specs(self.sharded, self.drivers)  # which gives each table its new update rule
            planning.check_optimizers(self.plan, self.drivers)

    @override
    def _driver(self, optimizer: Optimizer) -> Driver | None:
        self._follow_optimizers()
        return super()._driver(optimizer)

    def _place_tables(self, trainer: Trainer, sharded: ShardedModel) -> None:
        root = self._storage_dir or trainer.default_root_dir
        self._directory = local_path(root) or Path(tempfile.gettempdir())
        cluster = planning.survey(sharded, self._settings, self.num_processes, self._directory)
        cluster = planning.with_dense_model(cluster, sharded.model, self.drivers)
        before, saved, self._saved_plan = sharded.plan, self._saved_plan, None
        kept = None if before is None else (before, sharded.fingerprint)
        earlier = (saved or kept) if trainer.state.fn == TrainerFn.FITTING else (kept or saved)
        plan, fingerprint = planning.choose_plan(sharded, self._settings, cluster, self.drivers, earlier)
        if self.is_global_zero and (before is None or before.tables != plan.tables):
            print(plan, flush=True)
            planning.advise_on_dense_updates(plan)
        recast = {table for table in sharded.tables.values() if table.dtype != table.weight.dtype}  # by the precision
        with torch.no_grad():
            sharded.place(plan, self.drivers, self._directory)
            for driver in self.drivers:
                state = driver.state
                state.pack([t for t in driver.groups() if state.arrays(t) and t not in state.homes], recast)
        sharded.fingerprint, self.last_plan = fingerprint, plan

    @override
    def process_dataloader(self, dataloader: Any) -> Any:
        dataloader = super().process_dataloader(dataloader)
        assert self.lightning_module is not None
        if self.world_size > 1 and self.lightning_module.trainer.training:
            return loaders.stop_together(dataloader, self.channel, self._said)
        if self.world_size > 1:
            loaders.count_each_sample_once(dataloader)
        return dataloader

    @override
    def teardown(self) -> None:
        """Also runs after an exception, so nothing here may be a collective."""
        self._stage.close()
        scratch.release()
        clear_tensor_caches()
        self._running, self._accumulating, self._saved_plan, self._deferred_plan = False, False, None, None
        if sharded := ShardedModel.of(self.lightning_module):
            self.last_plan = sharded.plan or self.last_plan
            sharded.release()
        with ExitStack() as stack:  # Lightning moves optimizer state to CPU, but the tables' stays with its shards
            for driver in self.drivers:
                for table in driver.groups():
                    table.unstepped = False
                    if table.weight in driver.optimizer.state:
                        state = driver.optimizer.state.pop(table.weight)
                        stack.callback(driver.optimizer.state.__setitem__, table.weight, state)
            if (model := self.lightning_module) is not None and ShardedModel.of(model) is None:
                # The tables may still be on the meta device, where moving them would fail and hide the first error.
                stack.enter_context(mock.patch.object(model, "cpu", lambda: model))
            super().teardown()

    # Between steps

    @override
    def on_train_start(self) -> None:
        super().on_train_start()
        self._signals.on_train_start()

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        self._meter.log(trainer, at_least=max(1, trainer.log_every_n_steps))  # type: ignore[attr-defined]
        self._follow_optimizers()
        self._finish_deferred_reshard()
        self.follow_freezing()
        self._meter.begin_batch()
        self._steps_before_batch = self._steps_applied

    def _on_batch_counted(self) -> None:
        self._steps_before_batch = None

    def _on_batch_end(self) -> None:
        if self._trainer.training:
            self._signals.on_train_batch_end(self._accumulating)
        else:
            self._signals.on_evaluation_batch_end()

    def _finish_deferred_reshard(self) -> None:
        if self._deferred_plan is not None and self.at_step_boundary:
            target, self._deferred_plan = self._deferred_plan, None
            resharding.reshard(self.sharded, target, self.drivers, self._directory)

    @override
    def on_train_end(self) -> None:
        assert self.lightning_module is not None
        self._signals.on_train_end()
        self._meter.log(self.lightning_module.trainer, at_least=1)
        self._finish_deferred_reshard()
        super().on_train_end()

    @override
    def on_validation_start(self) -> None:
        self._meter.pause()
        self.share_buffers()

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        try:
            super().save_checkpoint(checkpoint, filepath, storage_options)
        except BaseException:
            if self._running and self._interrupted:  # an error in `on_exception` makes Lightning skip its teardown
                self._trainer._teardown()
            raise

    @override
    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description="Sharded embedding tables", override=True)


def _check_ddp_options(options: Mapping[str, Any]) -> None:
    """DDPStrategy keeps unknown arguments for DDP, which sees them only once the ranks are running, if at all."""
    kinds = (ShardedEmbeddingStrategy, DDPStrategy, DistributedDataParallel)
    valid = [name for kind in kinds for name in inspect.signature(kind).parameters]
    valid = [name for name in valid if name not in ("ddp_options", "kwargs", "module", "device_ids")]
    if options.get("model_averaging_period") is not None:  # LightningCLI passes every default, this one too
        raise ValueError("model_averaging_period is not supported: it would average different ranks' shards.")
    for name in options:
        if name not in valid:
            raise TypeError(f"ShardedEmbeddingStrategy has no option {name!r}. Choose from: {', '.join(valid)}.")


def _refuse_weight_averaging(trainer: Trainer) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, _WEIGHT_AVERAGING):
            raise ValueError(
                f"{type(callback).__name__} is not supported: it keeps a whole copy of the model, sharded tables "
                "included, on every rank. Remove the callback, and average consolidated checkpoints instead."
            )
