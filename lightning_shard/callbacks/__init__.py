"""The callbacks, for `lightning.pytorch`."""

from lightning_shard.callbacks.resharding import Rebalance, Reshard

__all__ = ["Rebalance", "Reshard"]
