"""The import path of 0.1.0."""

from lightning_shard.checkpoint.export import consolidate

__all__ = ["consolidate"]
