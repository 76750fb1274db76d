"""The import path of 0.1.0, which a pickled strategy holds."""

from lightning_shard.reshard.planning import Settings

__all__ = ["Settings"]
