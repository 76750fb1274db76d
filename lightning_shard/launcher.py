"""Spawn and fork, as in a notebook: the parent process gets the trained tables back, whole."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.states import TrainerFn

from lightning_shard.tables.deferred import materialize


class WholeTablesLauncher(_MultiProcessingLauncher):
    """Lightning hands the parent the `state_dict()` of each host's first rank, which would be only its shards."""

    _strategy: Any

    def _collect_rank_zero_results(self, trainer: Trainer, results: Any) -> Any:
        if trainer.state.fn == TrainerFn.FITTING:
            self._strategy.sharded.unshard(range(0, self._strategy.world_size, self._strategy.num_processes))
        return super()._collect_rank_zero_results(trainer, results)

    def get_extra_results(self, trainer: Trainer) -> dict[str, Any]:
        return super().get_extra_results(trainer) | {"sharding_plan": self._strategy.plan}

    def _recover_results_in_main_process(self, worker_output: Any, trainer: Trainer) -> None:
        if worker_output.weights_path is not None:
            materialize(trainer.lightning_module)  # loading into a meta table would silently do nothing
        self._strategy.last_plan = worker_output.extra["sharding_plan"]
        super()._recover_results_in_main_process(worker_output, trainer)
