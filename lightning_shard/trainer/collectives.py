"""The collectives of both strategies, and those of torchmetrics.

Each is announced by a header first (see Note [Headers come before collectives]), and one rank runs none.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors
from typing_extensions import override

from lightning_shard.comm.link import RankError
from lightning_shard.nn.patching import replacing
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.scoring.tensor import LAZY_CLASSES, real
from lightning_shard.trainer import reductions, shapes
from lightning_shard.trainer.base import StrategyBase
from lightning_shard.trainer.raw_collectives import RAW_COLLECTIVE

ALL_GATHER = "an all-gather"
BROADCAST = "a broadcast"
_METRIC_SYNC = "a torchmetrics metric to be synchronised"
_POINTS_THAT_FOLLOW_THE_DATA = (
    ALL_GATHER,
    _METRIC_SYNC,
    RAW_COLLECTIVE,
    reductions.REDUCTION,
    reductions.END_OF_LOADER,
)

_T = TypeVar("_T")


def may_come_from_uneven_data(error: BaseException) -> bool:
    """Whether ranks with batches of different sizes or numbers would explain it."""
    if isinstance(error, shapes.UnequalTensorsError):
        return True
    if not isinstance(error, RankError):
        return False
    return any(f"are waiting for {point}" in str(error) for point in _POINTS_THAT_FOLLOW_THE_DATA)


# Each of these takes DDPStrategy's method of that name as `stock`.


def broadcast(runtime: Runtime, stock: Callable[[bytes, int], bytes], obj: _T, src: int, rank: int) -> _T:
    # Pickling reads any table in `obj`, which the other ranks answer only until they are in the broadcast.
    body = pickle.dumps(obj) if rank == src else b""
    runtime.exchange_headers(BROADCAST)
    body = stock(body, src)
    return obj if rank == src else pickle.loads(body)


def all_gather(
    runtime: Runtime,
    stock: Callable[..., Tensor],
    tensor: Tensor,
    group: ProcessGroup | None,
    sync_grads: bool,
    world_size: int,
) -> Tensor:
    if world_size == 1:
        if not sync_grads:
            tensor = tensor.detach()
        return tensor.unsqueeze(0)
    if isinstance(tensor, LAZY_CLASSES):  # now, while the others still answer
        tensor = real(tensor)
    if not shapes.is_default(group):
        shapes.compare_in_group(group, ALL_GATHER, tensor)
    elif runtime.is_connected:
        runtime.flush()
        shapes.announce(runtime.channel, ALL_GATHER, shapes.describe(tensor))
    return stock(tensor, group, sync_grads)


def reduce(
    runtime: Runtime,
    stock: Callable[..., Tensor],
    tensor: Tensor,
    group: ProcessGroup | None,
    op: ReduceOp | str | None,
    needs_all_ranks: bool,
) -> Tensor:
    runtime.flush()
    values = tensor
    if isinstance(tensor, LAZY_CLASSES):  # now, while the others still answer
        values = real(tensor).clone()
    reduced = reductions.reduce(runtime.channel, stock, values, group, op, needs_all_ranks)
    if values is not tensor:
        tensor.detach().copy_(values.detach())  # Lightning reduces in place
    return reduced


class CollectiveHooks(StrategyBase):
    def _announce(self, point: str) -> None:
        self._notice_failure()
        self.runtime.exchange_headers(point)

    @override
    @torch.compiler.disable
    def broadcast(self, obj: _T, src: int = 0) -> _T:
        if self.world_size == 1:
            return obj
        self._notice_failure()
        return broadcast(self.runtime, super().broadcast, obj, src, self.global_rank)

    @override
    @torch.compiler.disable
    def all_gather(self, tensor: Tensor, group: ProcessGroup | None = None, sync_grads: bool = False) -> Tensor:
        self._notice_failure()
        return all_gather(self.runtime, super().all_gather, tensor, group, sync_grads, self.world_size)

    @override
    @torch.compiler.disable
    def reduce(
        self, tensor: Tensor, group: ProcessGroup | None = None, reduce_op: ReduceOp | str | None = "mean"
    ) -> Tensor:
        if self.world_size == 1 or not self.runtime.is_connected or not isinstance(tensor, Tensor):
            return tensor
        self._notice_failure()
        trainer = self._attached_trainer()
        is_training = trainer is not None and trainer.training
        return reduce(self.runtime, super().reduce, tensor, group, reduce_op, needs_all_ranks=is_training)

    def _announcing_metric_syncs(self) -> AbstractContextManager[None]:
        """A rank that waits in a metric's gather would answer no lookup and hear of no failure.

        The class is patched, since metrics also live in callbacks and local variables. Only a gather that is sure to
        involve all ranks is announced: a metric may have no state to send, and its own `dist_sync_fn` may be local.
        """

        def announcing(sync: Callable[..., None]) -> Callable[..., None]:
            @wraps(sync)
            def sync_announced(
                metric: Metric, dist_sync_fn: object = gather_all_tensors, *args: object, **kwargs: object
            ) -> None:
                if dist_sync_fn is gather_all_tensors:
                    dist_sync_fn = _MetricGather(self._announce).gather
                sync(metric, dist_sync_fn, *args, **kwargs)

            return sync_announced

        return replacing(Metric, "_sync_dist", announcing)


class _MetricGather:
    """Gathers the states of one metric, with one header before the first."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._is_announced = False

    @torch.compiler.disable
    def gather(self, tensor: Tensor, group: ProcessGroup | None = None) -> list[Tensor]:
        if not self._is_announced and shapes.is_default(group):
            self._is_announced = True
            self._announce(_METRIC_SYNC)
        return gather_all_tensors(tensor, group)
