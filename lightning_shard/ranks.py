"""DDPStrategy whose collectives cannot hang: each is announced at a meeting first, and with one rank none runs.

See Note [Every wait is a meeting].
"""

from __future__ import annotations

import sys
from datetime import timedelta
from typing import Any

import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerStatus
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_shard import internals
from lightning_shard.loops import END_OF_LOADER, REDUCTION
from lightning_shard.tables.channel import Channel, is_transport_error
from lightning_shard.tables.table import table_of

_REDUCTIONS: dict[str, Any] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "avg": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}


class MeetingStrategy(DDPStrategy):
    _channel: Channel | None = None
    _dense: tuple[Tensor, ...] = ()
    _trainable: tuple[bool, ...] = ()

    @property
    def channel(self) -> Channel:
        if self._channel is None:
            raise RuntimeError("The ranks have not started yet. Call this during or after `fit`, on every rank.")
        return self._channel

    @override
    def setup_distributed(self) -> None:
        self.set_world_ranks()
        if self.world_size > 1:
            super().setup_distributed()
        else:
            reset_seed()
        self._channel = Channel(
            self.global_rank, self.world_size, self.root_device, self._timeout or timedelta(minutes=30)
        )

    @override
    def configure_ddp(self) -> None:
        assert self.lightning_module is not None
        self._dense = tuple(p for p in self.lightning_module.parameters() if table_of(p) is None)
        self._trainable = tuple(parameter.requires_grad for parameter in self._dense)
        if self.world_size > 1 and any(self._trainable):
            self.channel.meet("DDP to be set up")
            super().configure_ddp()
        else:
            self.sync_dense_state()

    def sync_dense_state(self) -> None:
        if self.world_size > 1:
            assert self.lightning_module is not None
            self.channel.meet("rank 0's dense parameters")
            _sync_module_states(self.lightning_module)

    def follow_freezing(self) -> None:
        """DDP reduces the parameters that were trainable when it was built, and silently no others."""
        if self.world_size == 1 or self._trainable == tuple(parameter.requires_grad for parameter in self._dense):
            return
        syncing = True
        if isinstance(self.model, DistributedDataParallel):
            syncing = self.model.require_backward_grad_sync
            internals.release_ddp(self.model)
        self.model = self.lightning_module
        self.configure_ddp()
        if isinstance(self.model, DistributedDataParallel):
            self.model.require_backward_grad_sync = syncing

    def share_buffers(self) -> None:
        """What DDP does before its first evaluation step, which a rank without batches would miss."""
        if isinstance(self.model, DistributedDataParallel) and self.model.will_sync_module_buffers():
            self.channel.meet("rank 0's buffers")
            internals.sync_ddp_buffers(self.model)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._channel is not None:
            self._channel.meet("a barrier")

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self.world_size == 1:
            return obj
        if self._channel is not None:
            self._channel.meet("a broadcast")
        return super().broadcast(obj, src)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self.world_size == 1:
            return tensor.unsqueeze(0) if sync_grads else tensor.detach().unsqueeze(0)
        if self._channel is not None and group in (None, torch.distributed.group.WORLD):
            self._channel.meet("an all-gather")
        return super().all_gather(tensor, group, sync_grads)

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if self.world_size == 1 or self._channel is None or not isinstance(tensor, Tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        if name in ("mean", "avg") and not tensor.is_floating_point():
            tensor = tensor.double()  # Lightning averages the ranks' sample counts, and would round the result down
        if group in (None, torch.distributed.group.WORLD) and not self._channel.meet_or_pass(REDUCTION, END_OF_LOADER):
            values = self._channel.gather(REDUCTION, tensor.detach().cpu())  # of the ranks that still have batches
            return _REDUCTIONS[name](torch.stack([value for value in values if value is not None]), 0).to(tensor)
        return super().reduce(tensor, group, reduce_op)

    @override
    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if self._channel is None or self.world_size == 1 or isinstance(exception, KeyboardInterrupt):
            return
        if is_transport_error(exception):
            exception.args = (f"{self._channel.lose('a collective of DDP or of the module')}\n{exception}",)
        else:
            self._channel.announce(exception)

    def announce_early(self) -> None:
        """Callbacks hear of an exception before the strategy does, and may save a checkpoint, which takes all ranks."""
        trainer, error = self.lightning_module and self.lightning_module._trainer, sys.exception()
        if trainer and error and self._channel is not None and trainer.state.status == TrainerStatus.INTERRUPTED:
            self._channel.announce(error)
