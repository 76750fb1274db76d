"""The callbacks, for `lightning.pytorch`."""

from lightning_shard.callbacks.resharding import Rebalance, Reshard
from lightning_shard.callbacks.table_stats import TableStats
from lightning_shard.callbacks.warm_start import WarmStart

__all__ = ["Rebalance", "Reshard", "TableStats", "WarmStart"]
