"""The callbacks, for `lightning.pytorch`."""

from lightning_shard.callbacks.resharding import Rebalance, Reshard
from lightning_shard.callbacks.table_stats import TableStats

__all__ = ["Rebalance", "Reshard", "TableStats"]
