"""The import path of 0.1.0."""

from lightning_shard.reshard.moves import ReshardResult

__all__ = ["ReshardResult"]
