"""The strategy and the callbacks for a `pytorch_lightning.Trainer`. All other names come from `lightning_shard`."""

import operator

import pytorch_lightning as pl
from lightning_utilities import compare_version

from lightning_shard import strategy
from lightning_shard.callbacks.resharding import RebalanceMixin, ReshardMixin
from lightning_shard.callbacks.table_stats import TableStatsMixin
from lightning_shard.callbacks.warm_start import WarmStartMixin

if compare_version("pytorch_lightning", operator.lt, "2.5.2"):  # `lightning` installs it, but accepts any version
    raise ImportError(f"lightning_shard needs pytorch-lightning 2.5.2 or later, not {pl.__version__}. Upgrade it.")


class ShardedEmbeddingStrategy(strategy.ShardedEmbeddingMixin, pl.strategies.DDPStrategy):  # type: ignore[misc]
    __doc__ = strategy.ShardedEmbeddingMixin.__doc__


class Reshard(ReshardMixin, pl.Callback):  # type: ignore[misc]
    __doc__ = ReshardMixin.__doc__


class Rebalance(RebalanceMixin, pl.Callback):  # type: ignore[misc]
    __doc__ = RebalanceMixin.__doc__


class TableStats(TableStatsMixin, pl.Callback):  # type: ignore[misc]
    __doc__ = TableStatsMixin.__doc__


class WarmStart(WarmStartMixin, pl.Callback):  # type: ignore[misc]
    __doc__ = WarmStartMixin.__doc__


ShardedEmbeddingStrategy.register_strategies(pl.strategies.StrategyRegistry)
