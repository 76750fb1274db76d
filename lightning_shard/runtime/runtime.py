"""One model on one set of ranks, and its phase. It knows nothing of Lightning. The hooks in `trainer/` drive it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_shard import tuning
from lightning_shard.checkpoint.saver import Saver
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.mesh import Mesh
from lightning_shard.fsdp.internals import blocks_of
from lightning_shard.kinds import KINDS
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim import in_backward
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.phase import Phase, Phases
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.reshard import moves, placement, planning
from lightning_shard.reshard.moves import ReshardResult
from lightning_shard.runtime.backward import backward_pass
from lightning_shard.runtime.dense import DenseBackend
from lightning_shard.runtime.optimizers import AdaptedOptimizers
from lightning_shard.scoring.handlers import PRODUCT_HANDLERS
from lightning_shard.tensors import scratch
from lightning_shard.tensors.arrays import clear_tensor_caches
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.weight import reads, writes
from lightning_shard.weight.remote.nodes import Gradient, is_gradient


@dataclass(frozen=True)
class Options:
    """The strategy's arguments that do not bear on the plan."""

    wire_dtype: torch.dtype | None = None
    lazy_lookups: bool = True
    tune_process: bool = True
    async_checkpoints: bool = False
    incremental_checkpoints: bool = False
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)  # which may hold credentials
    state_dict_type: str = "sharded"
    pad_evaluation: bool = False


class Runtime:
    # Runs share the process's connections. Each of these ends one that has no end of its own, as Fabric's has not.
    before_connect: ClassVar[list[Callable[[Mesh], None]]] = []

    def __init__(self, settings: planning.Settings, options: Options) -> None:
        self.settings = settings
        self.options = options
        self.model: nn.Module | None = None
        self.phases = Phases()
        self.saver = Saver(options.async_checkpoints, options.incremental_checkpoints)
        self.last_plan: ShardingPlan | None = None  # outlives the shards, for `strategy.plan`
        self.is_accumulating = False  # gradients wait for a later batch's optimizer step
        self._adapted = AdaptedOptimizers(settings.partition_optimizer)
        self._channel: Channel | None = None
        self._directory = Path()  # for tables on disk
        self._deferred_plan: ShardingPlan | None = None  # of a reshard that waits for the step to end
        self._outer_run: tuple[Channel, Phases] | None = None  # the one whose hook has started this one
        self._cleanup = ExitStack()  # undoes `connect` and `start`

    @property
    def is_connected(self) -> bool:
        return self._channel is not None

    @property
    def channel(self) -> Channel:
        if self._channel is None:
            raise RuntimeError("The ranks have not started yet. Call this during or after `fit`, on every rank.")
        return self._channel

    @property
    def mesh(self) -> Mesh:
        return self.channel.mesh

    @property
    def attached(self) -> ShardedModel | None:
        """None before set-up, after `unshard`, and in the parent of spawned ranks."""
        return ShardedModel.of(self.model)

    @property
    def sharded(self) -> ShardedModel:
        sharded = self.attached
        if sharded is None or sharded.plan is None:
            raise RuntimeError(
                "The model is not sharded in this process. Call this on every rank, from `on_fit_start` onwards."
                " With Fabric, call it after `fabric.setup`."
            )
        return sharded

    @property
    def plan(self) -> ShardingPlan:
        sharded = self.attached
        if sharded is not None and sharded.plan is not None:
            return sharded.plan
        if self.last_plan is None:
            raise AttributeError("There is no plan yet. It is made before `on_fit_start`, or in `fabric.setup`.")
        return self.last_plan

    @property
    def shards_dense(self) -> bool:
        """Whether the model has blocks under FSDP2, or is about to get some."""
        assert self.model is not None
        return bool(blocks_of(self.model) or (self.settings.shard_dense and self.mesh.size > 1))

    # A run, in the order of its calls

    def connect(self, mesh: Mesh) -> None:
        """A collective, once the default process group exists."""
        for give_way in self.before_connect[::-1]:
            give_way(mesh)
        self._channel = Channel(mesh, polls=self.options.tune_process)
        self._cleanup.close()  # of a run that was never stopped
        self._cleanup.callback(self.saver.close)
        self.phases.move_to(Phase.IDLE)
        self.phases.move_to(Phase.CONNECTED)
        if self.phases.torn_in is Phase.RESTORING:  # it may only have been a mistyped path
            self.phases.torn_in = None

    def keep_until_stop(self, context: AbstractContextManager[Any]) -> None:
        self._cleanup.enter_context(context)

    def attach(self) -> ShardedModel:
        """A collective. Finds the model's tables and connects them to this run. Calling it again changes nothing."""
        assert self.model is not None
        if earlier := self.attached:
            engine = earlier.engine
            if engine.phases is not self.phases and engine.phases.is_running:
                self._outer_run = engine.channel, engine.phases
        sharded = ShardedModel.attach(self.model, KINDS, self.channel, self.phases, self.settings.shard_dense)
        sharded.service.extra_handlers = PRODUCT_HANDLERS
        if sharded.plan is not None:  # this run may load or move the tables
            sharded.service.prepare_change("the tables to be taken over")
        return sharded

    def start(self, trains: bool) -> None:
        """A collective. Takes over the tables, which have no memory of their own until `place`."""
        self.drop_stale_adapters()
        if self.phases.state is not Phase.RESTORING:
            self.phases.move_to(Phase.BETWEEN_STEPS)
        self.is_accumulating = False
        self._cleanup.enter_context(self.channel.watching())
        if self.options.tune_process and self.mesh.size > 1:
            self._cleanup.enter_context(tuning.batch_policy_for_socket_threads())
        sharded = self.attach()
        planning.assign_options(sharded, self.settings)
        sharded.engine.wire_dtype = self.options.wire_dtype
        sharded.engine.lazy = self.options.lazy_lookups
        if trains:
            sharded.warn_if_torn()
            sharded.forget_updates()
            self.phases.torn_in = None

    def adopt_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        assert self.attached is not None
        self._cleanup.callback(self._adapted.unhook)
        self._adapted.adopt(optimizers, self.attached, self.channel, on_update=self._count_update)

    def place(self, directory: Path, saved: tuple[ShardingPlan, str] | None) -> None:
        """A collective. Plans for the present optimizers. `saved` is a checkpoint's plan and fingerprint."""
        sharded = self.attached
        assert sharded is not None
        self._directory = directory
        sharded.blocks.start()
        cluster = planning.measure_cluster(sharded, self.settings, directory)
        cluster = planning.with_dense_model(cluster, sharded.model, self.adapters, sharded.blocks.parameters_by_block)
        earlier = self._earlier_plan(sharded, saved)
        plan, fingerprint = planning.choose_plan(sharded, self.settings, cluster, self.adapters, earlier)
        is_new = sharded.plan is None or sharded.plan.tables != plan.tables
        if is_new and self.mesh.rank == 0:
            print(plan, *self.saver.memory_notes(plan), sep="\n", flush=True)
            planning.advise_on_dense_updates(plan)

        if sharded.plan is not None:
            sharded.service.prepare_change("the tables to be placed")  # which frees the state of earlier optimizers
        with self.phases.entering(Phase.PLACING), torch.no_grad():
            placement.place(sharded, plan, in_backward.with_resting(sharded, self.adapters), directory)
        for adapter in self.adapters:  # the state that its constructor has made
            adapter.state.pack_loose(adapter.groups())

        self.last_plan = plan
        sharded.fingerprint = fingerprint
        sharded.service.budget = cluster.memory
        if self.options.tune_process and takes_cpu_path(self.mesh.device):
            tuning.keep_freed_memory()

    def _earlier_plan(
        self, sharded: ShardedModel, saved: tuple[ShardingPlan, str] | None
    ) -> tuple[ShardingPlan, str] | None:
        """The plan to keep if it still suits. A fit prefers its checkpoint's, and an evaluation moves no table."""
        if sharded.plan is None or (saved is not None and self.follows_optimizers):
            return saved
        return sharded.plan, sharded.fingerprint

    def begin_restore(self) -> None:
        if self.phases.state in (Phase.CONNECTED, Phase.BETWEEN_STEPS):
            self.phases.move_to(Phase.RESTORING)

    def end_restore(self) -> None:
        if self.phases.state is Phase.RESTORING:
            self.phases.move_to(Phase.BETWEEN_STEPS)
            self.phases.torn_in = None
            if sharded := self.attached:
                for table in sharded.tables.values():
                    table.end_restore()

    def fail(self, error: BaseException) -> None:
        """Raise it on the other ranks too, and note what it left unfinished. Calling it again changes nothing."""
        if self._channel is not None:
            self._channel.explain_or_report(error)
        if self.phases.state in (Phase.IDLE, Phase.FAILED):
            return
        self.saver.note_failure()
        self.phases.move_to(Phase.FAILED)
        for adapter in self.adapters:
            adapter.restore_parameters()
        sharded = self.attached
        if sharded is not None and any(adapter.is_partway for adapter in self.adapters):
            sharded.is_partly_updated = True

    def stop(self) -> None:
        """Also runs after an exception, so nothing here may be a collective."""
        self._cleanup.close()
        scratch.release()
        clear_tensor_caches()
        self.phases.move_to(Phase.IDLE)
        self.is_accumulating = False
        self._deferred_plan = None
        if sharded := self.attached:
            self.last_plan = sharded.plan or self.last_plan
            sharded.release()
        self._hand_back_tables()
        for adapter in self.adapters:
            adapter.mark_stepped()

    def _hand_back_tables(self) -> None:
        """To the run whose hook has started this one, or else to the thread that answers between runs."""
        outer_run = self._outer_run
        self._outer_run = None
        sharded = self.attached
        if sharded is None or sharded.engine.phases is not self.phases:
            return
        if outer_run is None:
            sharded.stand_by(Phases())
        else:
            sharded.connect(*outer_run)

    # Optimizers

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        """The Trainer's."""
        return self._adapted.optimizers

    @property
    def adapters(self) -> tuple[OptimizerAdapter, ...]:
        return self._adapted.adapters

    @property
    def follows_optimizers(self) -> bool:
        """From the set-up of a fit's optimizers until that fit stops."""
        return self._adapted.is_hooked

    def follow_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        """Callbacks may replace the optimizers during a fit, and another Trainer may move the tables after it."""
        if not self.phases.is_running:
            self.drop_stale_adapters()
            return
        sharded = self.attached
        if sharded is not None and self._adapted.is_hooked and not self._adapted.are_adopted(optimizers, sharded):
            self.adopt_optimizers(optimizers)
            planning.table_specs(self.sharded, self.adapters)  # which gives each table its new update rule

    def drop_stale_adapters(self) -> None:
        self._adapted.drop_stale_adapters(self.attached, self.last_plan)

    def _count_update(self) -> None:
        if sharded := self.attached:
            sharded.updates += 1
        if self.phases.state is Phase.IN_BATCH:
            self.phases.move_to(Phase.UPDATED)

    # A batch

    def begin_batch(self) -> None:
        self.saver.raise_if_failed()
        self.finish_deferred_reshard()
        self.phases.move_to(Phase.IN_BATCH)
        for adapter in self.adapters:  # for a step that Lightning does not make
            adapter.order_hooks()
        sharded = self.attached
        if sharded is not None and sharded.service.storages and not self.is_accumulating:
            reads.age_graphs(sharded.service)
        self.channel.clock += 1

    def count_batch(self) -> None:
        """The loop has counted the batch and stepped its schedulers."""
        self.phases.move_to(Phase.BETWEEN_STEPS)

    def evaluating(self) -> AbstractContextManager[None]:
        """Around a batch of a loop that ends in a header exchange, so that the ranks' lookups need not match."""
        self.channel.clock += 1
        return self.phases.entering(Phase.EVALUATING)

    @contextmanager
    def forward(self) -> Iterator[None]:
        engine = self.sharded.engine
        self.channel.clock += 1
        with self.phases.entering(Phase.FORWARD):
            try:
                yield
                engine.flush()
            finally:
                engine.end_forward()
                self.channel.clock += 1

    def backward(self, loss: Tensor, is_one_pass: bool, dense: DenseBackend | None) -> AbstractContextManager[None]:
        """A collective, around autograd's pass."""
        sharded = self.sharded
        backward = backward_pass(sharded, loss, is_one_pass, dense)
        pairs = in_backward.tables_and_optimizers(sharded)
        return in_backward.stepping(sharded, pairs, backward) if pairs else backward

    def flush_and_enter(self, activity: Phase) -> AbstractContextManager[None]:
        """Flush first: the other ranks serve no lookup during a backward pass or an optimizer step."""
        self.sharded.engine.flush()
        if activity is Phase.STEPPING:
            for adapter in self.adapters:
                adapter.order_hooks()
        return self.phases.entering(activity)

    def exchange_headers(self, point: str) -> None:
        """Announce a collective, after answering the queued lookups whose results may go into it."""
        if self._channel is not None and self._channel.mesh.size > 1:
            self.flush()
            self._channel.exchange_headers(point)

    def flush(self) -> None:
        if sharded := self.attached:
            sharded.engine.flush()

    # Resharding

    @property
    def at_step_boundary(self) -> bool:
        """Whether a move would leave no lookup and no gradient behind."""
        if self.is_accumulating or self.phases.in_forward_or_evaluation or Phase.BACKWARD in self.phases:
            return False
        tables = [table for adapter in self.adapters for table in adapter.groups()]
        return not any(table.gradient.awaits_step for table in tables)

    def reshard(self, tables: Mapping[str, Any] | ShardingPlan) -> ReshardResult:
        """A collective. Inside a step the move is only checked, and `finish_deferred_reshard` makes it."""
        with self.sharded.together("a reshard, which all ranks must ask for"):
            target = moves.checked_target(self.sharded, self._deferred_plan or self.plan, tables, self.adapters)
            if self.at_step_boundary:
                return self._move(target)
        self._deferred_plan = target
        return ReshardResult(0, 0.0, moves.changed_tables(self.plan, target), deferred=True)

    def finish_deferred_reshard(self) -> None:
        if self._deferred_plan is not None and self.at_step_boundary:
            self._move(self._deferred_plan)

    def _move(self, target: ShardingPlan) -> ReshardResult:
        self._deferred_plan = None
        self.flush()
        service = self.sharded.service
        for table in self.sharded.tables.values():  # a move drops the gradients
            writes.let_go(table, Gradient, service)
        service.prepare_change("the tables to move", is_gradient)  # which also answers any rank that is still asking
        with service.engine.phases.entering(Phase.PLACING):
            adapters = in_backward.with_resting(self.sharded, self.adapters)
            result = moves.reshard(self.sharded, target, adapters, self._directory)
        self.last_plan = self.plan
        return result
