"""What every callback starts from. See Note [Two Lightning packages] for why each is a mixin."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning.pytorch import Callback, Trainer

from lightning_shard.strategy import ShardedEmbeddingMixin
from lightning_shard.trainer.packages import package_of

__all__ = ["Base", "strategy_of"]

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Base
else:
    Base = object  # the public classes add their Lightning package's Callback


def strategy_of(trainer: Trainer, callback: Callback) -> ShardedEmbeddingMixin:
    """The Trainer's strategy, after checking that `callback` can work with it."""
    package = package_of(trainer)
    if not isinstance(callback, package.get("Callback")):
        raise ValueError(
            f"This {type(callback).__name__} is for {package_of(callback).name}, and a {package.name}.Trainer needs "
            f"{package.import_line(callback)}."
        )
    if not isinstance(trainer.strategy, ShardedEmbeddingMixin):
        raise ValueError(
            f"{type(callback).__name__} needs Trainer(strategy=ShardedEmbeddingStrategy()), "
            f"not {type(trainer.strategy).__name__}."
        )
    return trainer.strategy
