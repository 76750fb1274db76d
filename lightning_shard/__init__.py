"""A PyTorch Lightning strategy for embedding tables that outgrow one device."""

from lightning.pytorch.strategies import StrategyRegistry

from lightning_shard import deferred, kinds
from lightning_shard.callbacks import Rebalance, Reshard, TableStats, WarmStart
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.moved_modules import register_old_paths
from lightning_shard.comm.link import RankError
from lightning_shard.keyed.modules import KeyedEmbedding, KeyedEmbeddingBag
from lightning_shard.optim.clipping import clip_grad_norm_
from lightning_shard.optim.combined import CombinedOptimizer, dense_parameters, table_parameters
from lightning_shard.optim.row_wise_adagrad import RowWiseAdagrad
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.reshard.moves import ReshardResult
from lightning_shard.scoring.functions import cross_entropy, top_k
from lightning_shard.serving.applying import apply_changes
from lightning_shard.serving.changes_file import export_changes
from lightning_shard.serving.export import consolidate
from lightning_shard.serving.loading import load_from_checkpoint, load_quantized
from lightning_shard.serving.tables import read_table
from lightning_shard.strategy import ShardedEmbeddingStrategy
from lightning_shard.trainer import import_patches

__all__ = [
    "CheckpointError",
    "CombinedOptimizer",
    "KeyedEmbedding",
    "KeyedEmbeddingBag",
    "RankError",
    "Rebalance",
    "Reshard",
    "ReshardResult",
    "RowWiseAdagrad",
    "ShardedEmbeddingStrategy",
    "ShardingPlan",
    "TableOptions",
    "TableStats",
    "WarmStart",
    "apply_changes",
    "clip_grad_norm_",
    "consolidate",
    "cross_entropy",
    "dense_parameters",
    "export_changes",
    "load_from_checkpoint",
    "load_quantized",
    "read_table",
    "table_parameters",
    "top_k",
]

ShardedEmbeddingStrategy.register_strategies(StrategyRegistry)
import_patches.install()  # so that `Model.load_from_checkpoint` opens a directory
register_old_paths()
deferred.watch_meta_tables(kinds.is_table)  # a model is often built before its strategy
