"""The strategy for a hand-written loop under Lightning Fabric."""

from lightning.fabric.strategies import STRATEGY_REGISTRY

from lightning_shard.fabric.strategy import ShardedEmbeddingStrategy

__all__ = ["ShardedEmbeddingStrategy"]

ShardedEmbeddingStrategy.register_strategies(STRATEGY_REGISTRY)
