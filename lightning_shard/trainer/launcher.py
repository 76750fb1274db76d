"""Spawn and fork, as in a notebook: the parent process gets the trained tables back, whole."""

from __future__ import annotations

import multiprocessing
import signal
import sys
import warnings
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_shard.deferred import materialize
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.runtime import gathering
from lightning_shard.trainer.base import StrategyBase
from lightning_shard.trainer.packages import Package, package_of

if TYPE_CHECKING:
    from lightning.fabric.strategies import DDPStrategy as FabricStrategy
    from lightning.pytorch.strategies import DDPStrategy
    from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher as Base
    from lightning.pytorch.strategies.launchers.multiprocessing import _WorkerOutput
else:
    Base = object  # `launcher_class` adds a Lightning package's launcher


class WholeTablesLauncher(Base):
    """Lightning hands the parent the `state_dict()` of each host's first rank, whose tables must outlive the ranks."""

    _strategy: StrategyBase
    lost_ranks = False  # in a fit. Lightning then calls `on_exception` here, where a save would replace a trained model

    def __reduce__(self) -> tuple[object, ...]:
        """Spawning pickles the launcher, whose class cannot be imported by name."""
        return _blank_launcher, (package_of(self),), self.__getstate__()

    def launch(
        self, function: Callable[..., object], *args: object, trainer: Trainer | None = None, **kwargs: object
    ) -> object:
        # Lightning calls `strategy.connect` only in the child processes, so set the parent's model here.
        self._strategy.runtime.model = self._strategy.lightning_module
        self.lost_ranks = False
        try:
            return super().launch(function, *args, trainer=trainer, **kwargs)
        except BaseException:
            self.lost_ranks = trainer is not None and trainer.state.fn == TrainerFn.FITTING
            raise

    def _wrapping_function(self, *args: Any, **kwargs: Any) -> None:
        if self._start_method == "fork":
            torch.set_num_threads(1)  # OpenMP would wait for ever for the parent's threads, which a fork lacks
        try:
            super()._wrapping_function(*args, **kwargs)
        except KeyboardInterrupt:  # torch would exit with 0, and the parent would wait for results for ever
            sys.exit(128 + signal.SIGINT)

    def _collect_rank_zero_results(self, trainer: Trainer, results: object) -> _WorkerOutput | None:
        if trainer.state.fn == TrainerFn.FITTING:
            first_of_each_host = range(0, self._strategy.world_size, self._strategy.num_processes)
            gathering.unshard(self._strategy.runtime, first_of_each_host)
        return super()._collect_rank_zero_results(trainer, results)

    def get_extra_results(self, trainer: Trainer) -> dict[str, object]:
        return super().get_extra_results(trainer) | {"sharding_plan": self._strategy.runtime.plan.to_dict()}

    def _recover_results_in_main_process(self, worker_output: _WorkerOutput, trainer: Trainer) -> None:
        plan = ShardingPlan.from_dict(worker_output.extra["sharding_plan"])
        self._strategy.runtime.last_plan = plan
        if worker_output.weights_path is not None:
            materialize(trainer.lightning_module)  # loading into a meta table would silently do nothing
            if missing := plan.tables.keys() - dict(trainer.lightning_module.named_modules()).keys():
                warnings.warn(
                    f"The tables {sorted(missing)} were built in the spawned ranks, so this process does not get their "
                    "trained values. Build them in `__init__`, on the meta device if they are large, or load a "
                    "checkpoint.",
                    stacklevel=2,
                )
        super()._recover_results_in_main_process(worker_output, trainer)


def is_notebook(strategy: DDPStrategy) -> bool:
    """Or any other interactive session, as Lightning sees it."""
    return package_of(strategy).get("trainer.connectors.accelerator_connector._IS_INTERACTIVE")


def start_method_in_notebook(strategy: DDPStrategy | FabricStrategy) -> Literal["popen", "fork"]:
    """Fork, or "popen" if there is nothing to launch. Lightning would suggest `ddp_notebook`, which does not shard."""
    asked = strategy._start_method
    environment = strategy.cluster_environment
    assert environment is not None
    if asked == "fork" or (asked == "popen" and strategy.num_processes * strategy.num_nodes == 1):
        return asked
    if "fork" not in multiprocessing.get_all_start_methods():
        problem = "and this platform cannot fork. Use `devices=1`"
    elif asked != "popen":
        problem = f"not {asked!r}. Leave out `start_method`"
    elif environment.creates_processes_externally:
        problem = (
            f"but {type(environment).__name__} expects another program to start them. Pass that to "
            "ShardedEmbeddingStrategy and `plugins=LightningEnvironment()` to the Trainer"
        )
    else:
        return "fork"
    raise ValueError(f'In a notebook, ranks can only be started with start_method="fork", {problem}, or run a script.')


@cache
def launcher_class(package: Package) -> type:
    bases = (WholeTablesLauncher, package.get("strategies.launchers._MultiProcessingLauncher"))
    return type(WholeTablesLauncher.__name__, bases, {})


def _blank_launcher(package: Package) -> object:
    return object.__new__(launcher_class(package))
