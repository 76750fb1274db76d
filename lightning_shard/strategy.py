"""The strategy: a thin adapter from Lightning's hooks to the layers below."""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard import loaders
from lightning_shard.checkpointing import CheckpointingStrategy, local_path
from lightning_shard.launcher import WholeTablesLauncher
from lightning_shard.loops import uneven_loops
from lightning_shard.metrics import Meter
from lightning_shard.optim.driver import Driver
from lightning_shard.plan.options import KERNELS, TableOptions, choice, parse_tables
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.sizes import parse_size
from lightning_shard.precision import across_shards
from lightning_shard.state import planning, resharding
from lightning_shard.state.resharding import ReshardResult
from lightning_shard.state.sharded_model import ShardedModel
from lightning_shard.tables.deferred import deferring_tables
from lightning_shard.tables.guard import GuardedWeight, PromisedWeight, weights_as
from lightning_shard.tables.pending import Pending
from lightning_shard.tables.table import TableModule

_WIRE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class ShardedEmbeddingStrategy(CheckpointingStrategy):
    """Shards every `nn.Embedding` and `nn.EmbeddingBag` over the ranks, and leaves the rest of the model to DDP.

    Args:
        tables: Options for tables, by their names in `named_modules()` or by globs. An exact name beats a glob.
        plan: A ShardingPlan or the path of its JSON, used as it is.
        memory_per_rank: What the planner may use of each device, in bytes or as text such as "8GiB". Unset, all of it.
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
        tables: Mapping[str, TableOptions | Mapping[str, Any]] | None = None,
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
        self._accumulating = False
        self._said: set[str] = set()
        self._stage = ExitStack()  # undoes, at teardown, what `setup` installed

    @property
    def sharded(self) -> ShardedModel:
        sharded = ShardedModel.of(self.lightning_module)
        if sharded is None or sharded.plan is None:
            raise RuntimeError(
                "The model is not sharded in this process. Call this on every rank, from `on_fit_start` onwards."
            )
        return sharded

    @property
    def plan(self) -> ShardingPlan:
        """Which rank holds which part of each table."""
        sharded = ShardedModel.of(self.lightning_module)
        plan = (sharded and sharded.plan) or self.last_plan
        if plan is None:
            raise AttributeError("There is no plan yet. It is made when the Trainer starts, before `on_fit_start`.")
        return plan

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

    def reshard(self, tables: Mapping[str, TableOptions | Mapping[str, Any]] | ShardingPlan) -> ReshardResult:
        """A collective. Moves the named tables, or all to a whole new plan, with their optimizer state.

        Inside a step or an accumulation window, the move is checked now and made before the first batch after it.
        """
        with weights_as(nn.Parameter, self.sharded.tables.values()):
            target = resharding.checked_target(self.sharded, self._deferred_plan or self.plan, tables, self.drivers)
        if not self.at_step_boundary:
            self._deferred_plan = target
            return ReshardResult(0, 0.0, resharding.changed_tables(self.plan, target), deferred=True)
        self._deferred_plan = None
        return resharding.reshard(self.sharded, target, self.drivers, self._directory)

    @property
    def at_step_boundary(self) -> bool:
        return not self._accumulating and resharding.at_step_boundary(self.sharded, self.drivers)

    # Set-up and teardown

    _running = False

    @override
    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if self._start_method != "popen":
            self._launcher = WholeTablesLauncher(self, start_method=self._start_method)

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
        self._running, self._accumulating = True, False
        if self.world_size > 1:
            self._stage.enter_context(uneven_loops(trainer))
        sharded = ShardedModel.attach(model, self.channel)
        planning.assign_options(sharded, self._settings)
        sharded.exchange.wire_dtype, sharded.exchange.lazy = self._wire_dtype, self._lazy

        if fitting and self._layer_sync:
            self.model = self._layer_sync.apply(model)
        self.precision_plugin.convert_module(model)
        self.model_to_device()
        if fitting:
            self.configure_ddp()
            # The optimizers come before the tables' memory, so that the plan counts their real state.
            with weights_as(PromisedWeight, sharded.tables.values()):
                self.setup_optimizers(trainer)
        else:
            self.sync_dense_state()
        self.setup_precision_plugin()
        self._stage.enter_context(across_shards(self.precision_plugin, self.channel))
        if fitting:
            self._drive_optimizers(model)
        self._place_tables(trainer, sharded)
        self._meter = Meter(sharded, self._log_traffic)

    def _drive_optimizers(self, model: nn.Module) -> None:
        sparse = {module.weight for module in model.modules() if isinstance(module, TableModule) and module.sparse}
        partition = self._settings.partition_optimizer
        self.drivers = tuple(Driver(optimizer, self.channel, partition, sparse) for optimizer in self.optimizers)
        for driver in self.drivers:
            self._stage.enter_context(driver.hooked())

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
        with torch.no_grad():
            sharded.place(plan, self.drivers, self._directory)
            for driver in self.drivers:
                state = driver.state
                state.pack([t for t in driver.groups() if state.arrays(t) and t not in state.homes])
        sharded.fingerprint, self.last_plan = fingerprint, plan

    @override
    def process_dataloader(self, dataloader: Any) -> Any:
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
        self._running, self._accumulating, self._saved_plan, self._deferred_plan = False, False, None, None
        if sharded := ShardedModel.of(self.lightning_module):
            sharded.release()
        with ExitStack() as stack:  # Lightning moves optimizer state to CPU, but the tables' stays with its shards
            for driver in self.drivers:
                for table in driver.groups():
                    table.unstepped = False
                    if table.weight in driver.optimizer.state:
                        state = driver.optimizer.state.pop(table.weight)
                        stack.callback(driver.optimizer.state.__setitem__, table.weight, state)
            super().teardown()

    # Steps

    @contextmanager
    def _step(self) -> Iterator[None]:
        sharded = self.sharded
        shards = [table for table in sharded.tables.values() if not table.replicated]
        with sharded.exchange.step(), weights_as(GuardedWeight, shards):
            yield

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        self._meter.log(trainer, at_least=max(1, trainer.log_every_n_steps))  # type: ignore[attr-defined]
        self._finish_deferred_reshard()
        self.follow_freezing()
        self._meter.begin_batch()

    def _finish_deferred_reshard(self) -> None:
        if self._deferred_plan is not None and self.at_step_boundary:
            target, self._deferred_plan = self._deferred_plan, None
            resharding.reshard(self.sharded, target, self.drivers, self._directory)

    @override
    def on_train_end(self) -> None:
        assert self.lightning_module is not None
        self._meter.log(self.lightning_module.trainer, at_least=1)
        self._finish_deferred_reshard()

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self.lightning_module is not None
        with self._step():
            output = super().training_step(*args, **kwargs)
        if not self.lightning_module.automatic_optimization:
            self.channel.meet("the end of the training step")
        return output

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        module, plugin, sharded = self.lightning_module, self.precision_plugin, self.sharded
        assert module is not None
        sharded.exchange.flush()
        with weights_as(nn.Parameter, sharded.tables.values()):
            closure_loss = plugin.pre_backward(closure_loss, module)
            self.channel.meet("the backward pass")
            self.pre_backward(closure_loss)
            self._accumulating = module.automatic_optimization
            # The tables' gradients arrive before `on_after_backward`, which the plugin calls next.
            with sharded.exchange.backward(closure_loss):
                plugin.backward(closure_loss, module, optimizer, *args, **kwargs)
            closure_loss = plugin.post_backward(closure_loss, module)
        self.post_backward(closure_loss)
        return closure_loss

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Any, model: Any = None, **kwargs: Any) -> Any:
        sharded = self.sharded
        sharded.exchange.flush()
        with weights_as(nn.Parameter, sharded.tables.values()):
            output = super().optimizer_step(optimizer, closure, model, **kwargs)
        self._accumulating = False
        if driver := self._driver(optimizer):
            for table in driver.groups():  # also when a GradScaler skipped the step
                table.unstepped = False
        return output

    @override
    def on_validation_start(self) -> None:
        self._meter.pause()
        self.share_buffers()

    def _evaluate(self, name: str, context: Any, *args: Any, **kwargs: Any) -> Any:
        """Not through DDP, whose forward is a collective."""
        with self._step(), context():
            output = getattr(self.lightning_module, name)(*args, **kwargs)
        return apply_to_collection(output, Pending, Pending.resolve, allow_frozen=True)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("validation_step", self.precision_plugin.val_step_context, *args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("test_step", self.precision_plugin.test_step_context, *args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("predict_step", self.precision_plugin.predict_step_context, *args, **kwargs)

    @override
    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description="Sharded embedding tables", override=True)


def _check_ddp_options(options: Mapping[str, Any]) -> None:
    """DDPStrategy keeps unknown arguments for DDP, which sees them only once the ranks are running, if at all."""
    kinds = (ShardedEmbeddingStrategy, DDPStrategy, DistributedDataParallel)
    valid = [name for kind in kinds for name in inspect.signature(kind).parameters]
    valid = [
        name
        for name in valid
        if name not in ("ddp_options", "kwargs", "module", "device_ids", "model_averaging_period")
    ]
    for name in options:
        if name not in valid:
            raise TypeError(f"ShardedEmbeddingStrategy has no option {name!r}. Choose from: {', '.join(valid)}.")


def _refuse_weight_averaging(trainer: Trainer) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, StochasticWeightAveraging | WeightAveraging):
            raise ValueError(
                f"{type(callback).__name__} is not supported: it keeps a whole copy of the model, sharded tables "
                "included, on every rank. Remove the callback, and average consolidated checkpoints instead."
            )
