"""The import path of 0.1.0."""

from lightning_shard.comm.channel import RankError

__all__ = ["RankError"]
