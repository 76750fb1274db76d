"""The life of a hand-written loop's runtime: its modules and optimizers, its failures, and its end.

Note [A loop has no end]
Nothing tells a strategy that a loop is over. Its run ends with the function that was given to `fabric.launch`, with the
program, or when another run of the process connects, since all share one set of connections. The tables then stand by
as they do after a Trainer's run, and the loop's next collective call opens the run again.
"""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from lightning.fabric.plugins import Precision
from torch import Tensor, nn
from torch.optim import Adagrad, Optimizer

from lightning_shard.comm.channel import Channel
from lightning_shard.comm.mesh import Mesh
from lightning_shard.deferred import Deferred
from lightning_shard.fabric import patches
from lightning_shard.fabric.ddp import OWN_GRADIENTS, LoopDDP
from lightning_shard.fabric.loaders import Loaders
from lightning_shard.fsdp.internals import blocks_of
from lightning_shard.fsdp.sharding import successor_of
from lightning_shard.kinds import is_table
from lightning_shard.nn.patching import recording_initializers
from lightning_shard.optim.wrappers import leaves_of, parameters_of
from lightning_shard.runtime.dense import DenseBackend
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.store.table import table_of
from lightning_shard.trainer import raw_collectives
from lightning_shard.trainer.drift import DriftCheck
from lightning_shard.trainer.padding import ADVICE
from lightning_shard.trainer.shapes import UnequalTensorsError
from lightning_shard.weight.showing import LazyOptimizerState

ONE_MODEL = (
    "Of the modules with tables or FSDP2 blocks, only the one that was set up last can be trained. To train several, "
    "put them in one `nn.Module`, and set that up. A module that is not trained needs only `fabric.to_device`."
)


class Run(DenseBackend):
    mesh: Mesh  # both from `launch`
    precision: Precision

    def __init__(self, runtime: Runtime, directory: Path, ddp_options: Mapping[str, Any]) -> None:
        self.runtime = runtime
        self.loaders = Loaders(self, runtime.options.pad_evaluation)
        self.dense: dict[nn.Module, LoopDDP] = {}  # for the runtime's model, and each module without tables
        self.optimizers: list[Optimizer] = []
        self.backward_passes = 0
        self.steps = 0
        self.thread = 0
        self._settings = runtime.settings
        self._directory = directory
        self._ddp_options = ddp_options
        self._drift = DriftCheck(runtime)
        self._at_exit: Finalize | None = None  # while the run is open

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model that has been set up refers to it too."""
        return self

    @property
    def is_in_training_mode(self) -> bool:
        return any(module.training for module in self.dense)

    def before_backward(self, loss: Tensor) -> None:
        """As the runtime's `DenseBackend`, for all the modules."""
        for dense in self.dense.values():
            dense.before_backward(loss)

    # Opening

    def open(self) -> Channel:
        """A collective, unless the run is open."""
        if self._at_exit is None:
            self._connect()
            if self.runtime.model is not None:
                self._take_over()
                self.runtime.adopt_optimizers(self.optimizers)
                self._set_up_dense()
        return self.runtime.channel

    def _connect(self) -> None:
        if not hasattr(self, "mesh"):
            raise RuntimeError("The ranks have not started yet. Call `fabric.launch()` first.")
        self.runtime.connect(self.mesh)
        self.runtime.keep_until_stop(patches.leaving_tables_to_us())
        self.runtime.saver.begin_training()
        self.thread = threading.get_ident()
        Runtime.before_connect.append(self._give_way)
        # Before the thread that answers between runs leaves, in any kind of process. `atexit` would come too late:
        # Python has shut its thread pools down by then, which lookups and background saves use.
        self._at_exit = Finalize(None, self._end_program, exitpriority=101)
        threading._register_atexit(self._at_exit)  # type: ignore[attr-defined]

    def _take_over(self) -> None:
        runtime = self.runtime
        runtime.keep_until_stop(patches.installed(self.precision, runtime.channel))
        if self.mesh.size > 1:
            meet = partial(self.loaders.meet, runtime.channel, raw_collectives.RAW_COLLECTIVE)
            runtime.keep_until_stop(raw_collectives.announced(runtime, meet))
        with recording_initializers():
            runtime.start(trains=False)  # a run that opens again goes on with its counts of updates

    def _set_up_dense(self) -> None:
        for dense in self.dense.values():
            dense.set_up(trains=True)

    # Modules and optimizers

    def add_module(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """A collective. The first module becomes the runtime's model, and so does any later one that is sharded."""
        self.open()
        if module not in self.dense:
            dense = LoopDDP(module, self.runtime, self._ddp_options)
            if self.runtime.model is None or _is_sharded(module):
                self._change_model(module, dense, optimizers)
                return
            with self.reporting():
                self.dense[module.to(self.mesh.device)] = dense
                dense.set_up(trains=True)
        if optimizers:
            self.add_optimizers(optimizers)

    def _change_model(self, module: nn.Module, dense: LoopDDP, optimizers: Sequence[Optimizer]) -> None:
        self.end()
        self.forget_model()
        self._connect()
        self.runtime.model = module
        self.runtime.settings = self._settings
        if not _has_tables(module):  # the options for tables are for a module that is yet to come
            self.runtime.settings = replace(self._settings, tables={}, plan=None)
        try:
            with self.reporting():
                patches.refuse_taken_tables(module)
                self._take_over()
                self.dense[module.to(self.mesh.device)] = dense
                self._set_up_dense()
                self._place(optimizers)
        except BaseException:
            self._stop()
            self.forget_model()
            raise

    def forget_model(self) -> None:
        """For a run that is not open. A model that DDP alone trains goes on beside the next one."""
        model = self.runtime.model
        self.runtime.model = None
        if model is None or not _is_sharded(model):
            return
        self.dense.pop(model, None)
        own = set(model.parameters())
        self.optimizers = [optimizer for optimizer in self.optimizers if own.isdisjoint(parameters_of(optimizer))]

    def add_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        """A collective. The tables move if these optimizers' state calls for another plan."""
        self.open()
        with self.reporting():
            if self.runtime.model is None:
                self.optimizers += optimizers
            else:
                self._place(optimizers)

    def _place(self, new_optimizers: Sequence[Optimizer]) -> None:
        optimizers = list(dict.fromkeys([*self.optimizers, *new_optimizers]))
        for optimizer in optimizers:
            self._refuse_other_tables(optimizer)
            for leaf in leaves_of(optimizer):
                _renew_unbuilt_state(leaf)
        self.runtime.adopt_optimizers(optimizers)
        self.runtime.place(self._directory, None)
        self.optimizers = optimizers

    def put_first(self, optimizers: Sequence[Optimizer]) -> None:
        """A checkpoint numbers its optimizers as the runtime does. Any that has not been set up is taken on."""
        for optimizer in optimizers:
            self._refuse_other_tables(optimizer)
        self.optimizers = list(dict.fromkeys([*optimizers, *self.optimizers]))
        self.runtime.follow_optimizers(self.optimizers)

    def _refuse_other_tables(self, optimizer: Optimizer) -> None:
        sharded = self.runtime.attached
        for table in filter(None, map(table_of, parameters_of(optimizer))):
            if sharded is None or sharded.tables.get(table.name) is not table:
                raise RuntimeError(f"The optimizer has table '{table.name}' of another module. {ONE_MODEL}")

    # A step

    def count_backward(self) -> None:
        """A collective. DDP would wait for ever for a rank that skips its reduction."""
        skipping = [number for number, dense in enumerate(self.dense.values()) if not dense.syncs_gradients]
        if skipping:
            self.runtime.exchange_headers(f"a backward pass inside `no_backward_sync`, for the modules {skipping}")
        self.backward_passes += 1

    def check_step(self, optimizer: Optimizer) -> None:
        """A collective. Refuse a step that would give the ranks different weights."""
        if optimizer not in self.optimizers:
            raise RuntimeError(f"This optimizer's module has been unsharded, or replaced by another. {ONE_MODEL}")
        if self.mesh.size == 1:
            return
        stepped = set(parameters_of(optimizer))
        if not self.backward_passes and any(parameter.grad is not None for parameter in stepped):
            raise RuntimeError(OWN_GRADIENTS)
        for dense in self.dense.values():
            dense.refuse_unreduced(stepped)
        # A rate in a tensor is left out, since reading it would wait for the device.
        rates = [rate for group in optimizer.param_groups if isinstance(rate := group.get("lr"), float)]
        self.runtime.flush()
        if len(set(self.runtime.channel.all_gather_int("an optimizer's step", hash(tuple(rates))))) > 1:
            raise RuntimeError(
                f"The ranks have different learning rates, and this one has {rates}. Compute the schedule from values "
                "that all ranks share, such as `fabric.all_reduce` of a loss or of `len(loader)`."
            )

    def count_step(self) -> None:
        """A collective. A loop does not say where a batch begins, so what is due there is done after each step."""
        self.steps += 1
        self.runtime.begin_batch()
        self.runtime.count_batch()
        for dense in self.dense.values():
            dense.before_batch(self.steps)
        self._drift.begin_batch(self.steps)

    # Failures

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report(error)
            raise

    def report(self, error: BaseException) -> None:
        """Raise it on the other ranks too. The run stays open, since the loop may catch it on all of them."""
        if threading.get_ident() != self.thread or self._at_exit is None:
            return
        if isinstance(error, UnequalTensorsError) and self.loaders.has_uneven_sampler and ADVICE not in str(error):
            error.args = (f"{error} {ADVICE}",)
        sharded = self.runtime.attached
        if sharded is not None:
            sharded.blocks.advise(error)
            if not self.runtime.phases.activities:  # the error has ended any forward or backward pass
                sharded.blocks.reset()
        self.runtime.channel.explain_or_report(error)

    # The end

    def end(self, error: BaseException | None = None) -> None:
        """A collective. Answers the other ranks until they have come here too, or makes them raise `error`."""
        if self._at_exit is None:
            return
        runtime = self.runtime
        if isinstance(error, SystemExit) and not error.code:
            error = None
        try:
            # The program may have destroyed the process group, or have caught the error that closed it.
            if runtime.channel.broken or self.mesh.data_group not in (None, dist.group.WORLD):
                return
            if error is None:
                with self.reporting():
                    runtime.exchange_headers("the end of the loop's program")
                    runtime.saver.end_training(runtime.channel)
            else:
                runtime.fail(error)
                runtime.channel.leave_failed_run()
        finally:
            self._stop()

    def _stop(self) -> None:
        assert self._at_exit is not None
        self._at_exit.cancel()
        self._at_exit = None
        Runtime.before_connect.remove(self._give_way)
        for dense in self.dense.values():
            dense.release()
        self.runtime.stop()

    def _give_way(self, mesh: Mesh) -> None:
        """A run of one process needs no connections, and one rank may start it alone."""
        if mesh.size > 1 or self.mesh.size == 1:
            self.end()

    def _end_program(self) -> None:
        if threading.get_ident() != self.thread:
            return
        try:
            self.end(sys.exception() or getattr(sys, "last_value", None))
        except Exception:  # Python would print it, and then exit with 0
            traceback.print_exc()
            sys.stdout.flush()
            os._exit(1)


def _has_tables(module: nn.Module) -> bool:
    return any(map(is_table, module.modules()))


def _is_sharded(module: nn.Module) -> bool:
    return _has_tables(module) or bool(blocks_of(module))


def _renew_unbuilt_state(optimizer: Optimizer) -> None:
    """Adagrad makes its state in its constructor, when the parameters may have had no values yet."""
    for parameter in parameters_of(optimizer):
        state = optimizer.state.get(parameter, {})
        accumulator = state.get("sum") if isinstance(optimizer, Adagrad) else None
        if accumulator is not None and (accumulator.is_meta or isinstance(accumulator, Deferred)):
            successor = successor_of(parameter)
            built = parameter if successor is None else successor
            with LazyOptimizerState():
                state["sum"] = torch.full_like(built, optimizer.defaults["initial_accumulator_value"])
        if any(isinstance(value, Tensor) and value.is_meta for value in state.values()):
            raise ValueError(
                f"{type(optimizer).__name__} has made its state on the meta device, which keeps no values. Build it "
                "after `fabric.setup_module(model)`, and pass it to `fabric.setup_optimizers`."
            )
