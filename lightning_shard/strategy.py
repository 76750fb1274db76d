"""The Trainer's strategy. Its arguments are in `runtime/interface.py`, and its hooks start in `trainer/hooks.py`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, Self

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_shard.checkpoint.restore import Restore
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.reshard.moves import ReshardResult
from lightning_shard.runtime import gathering
from lightning_shard.runtime.interface import StrategyInterface, refuse_unknown_options
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.trainer.checkpoint_patches import find_only_whole_checkpoints
from lightning_shard.trainer.hooks import StrategyHooks
from lightning_shard.trainer.packages import PACKAGES, package_of
from lightning_shard.trainer.padding import Padding


class ShardedEmbeddingMixin(StrategyInterface, StrategyHooks):
    __doc__ = StrategyInterface.__doc__

    @override
    def _finish_init(self, ddp_options: Mapping[str, Any]) -> None:
        _check_ddp_options(ddp_options, package_of(self).get("strategies.DDPStrategy"))
        self._restore = Restore()
        self._logged_messages = set()
        self._padding = Padding(self.runtime.options.pad_evaluation)
        find_only_whole_checkpoints(package_of(self))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        find_only_whole_checkpoints(package_of(self))  # in a spawned rank

    def __copy__(self) -> Self:
        """Copies, as for several Trainers, must not share a runtime."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), runtime=Runtime(self.runtime.settings, self.runtime.options), _restore=Restore())
        return twin

    def __repr__(self) -> str:
        """A Trainer of the other Lightning package refuses the strategy as invalid, and shows only this text."""
        own = package_of(self)
        (other,) = set(PACKAGES) - {own}
        return f"<{type(self).__name__} for {own.name}; a {other.name}.Trainer needs {other.import_line(self)}>"

    def unshard(self) -> None:
        """A collective, for after training. Turns the model back into the plain one, with whole tables on CPU."""
        if self.runtime.phases.is_running:
            raise RuntimeError("`unshard()` is for after the Trainer has returned. Until then use `full_state_dict()`.")
        gathering.unshard(self.runtime, range(self.world_size))

    @torch.compiler.disable
    def reshard(self, tables: Mapping[str, TableOptions | Mapping[str, Any]] | ShardingPlan) -> ReshardResult:
        """A collective. Moves the named tables, or all to a whole new plan, with their optimizer state.

        Inside a step or an accumulation window, the move is checked now and made before the first batch after it.
        """
        self.runtime.follow_optimizers(self.optimizers)
        return self.runtime.reshard(tables)


class ShardedEmbeddingStrategy(ShardedEmbeddingMixin, DDPStrategy):  # see Note [Two Lightning packages]
    __doc__ = ShardedEmbeddingMixin.__doc__


def _check_ddp_options(options: Mapping[str, object], ddp_strategy: type) -> None:
    """DDPStrategy keeps unknown arguments for DDP, which sees them only once the ranks are running, if at all."""
    kinds = (ShardedEmbeddingMixin, ddp_strategy, DistributedDataParallel)
    valid = [name for kind in kinds for name in inspect.signature(kind).parameters]
    valid = [name for name in valid if name not in ("ddp_options", "kwargs", "module", "device_ids")]
    if options.get("model_averaging_period") is not None:  # LightningCLI passes every default, this one too
        raise ValueError("model_averaging_period is not supported: it would average different ranks' shards.")
    refuse_unknown_options(options, valid)
