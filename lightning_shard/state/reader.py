"""The import path of 0.1.0."""

from lightning_shard.checkpoint.format import CheckpointError

__all__ = ["CheckpointError"]
