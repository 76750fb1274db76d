"""DDPStrategy whose collectives cannot hang: each is announced at a meeting first, and with one rank none runs.

See Note [Every wait is a meeting].
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerStatus
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_shard import internals
from lightning_shard.loops import END_OF_LOADER, REDUCTION
from lightning_shard.state.sharded_model import ShardedModel
from lightning_shard.tables.channel import Channel, RankError, is_transport_error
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
    _explained: BaseException | None = None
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

    def meet_before_ddp_forward(self) -> None:
        if isinstance(self.model, DistributedDataParallel) and internals.ddp_forward_may_wait(self.model):
            self._meet("the training step")

    @contextmanager
    def meeting_before_batch_norms(self) -> Iterator[None]:
        """A rank that waits in a SyncBatchNorm would not answer the lookups that another needs to get there."""

        @torch.compiler.disable
        def meet(module: nn.Module, _: Any) -> None:
            if module.training and not internals.in_backward():
                self._meet("a SyncBatchNorm")

        assert self.lightning_module is not None
        with ExitStack() as stack:
            for module in self.lightning_module.modules():
                if self.world_size > 1 and isinstance(module, nn.SyncBatchNorm) and module.process_group is None:
                    stack.enter_context(module.register_forward_pre_hook(meet))
            yield

    def _settle(self) -> None:
        """Do now what would otherwise need the other ranks once they have entered a collective."""
        self.announce_early()
        if sharded := ShardedModel.of(self.lightning_module):
            sharded.exchange.flush()

    def _meet(self, point: str) -> None:
        if self._channel is not None and self.world_size > 1:
            self._settle()
            self._channel.meet(point)

    # Exchange a last header, so that an error in one rank's closing hooks is raised on all.

    @override
    def on_train_end(self) -> None:
        self._meet("the end of training")

    @override
    def on_validation_end(self) -> None:
        self._meet("the end of validation")

    @override
    def on_test_end(self) -> None:
        self._meet("the end of testing")

    @override
    def on_predict_end(self) -> None:
        self._meet("the end of prediction")

    @override
    def teardown(self) -> None:
        if isinstance(self.model, DistributedDataParallel):
            internals.release_ddp(self.model)  # a traceback can keep it alive, expecting gradients, into the next fit
        super().teardown()

    @override
    @torch.compiler.disable
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._meet("a barrier")

    @override
    @torch.compiler.disable
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self.world_size == 1:
            return obj
        self._meet("a broadcast")
        return super().broadcast(obj, src)

    @override
    @torch.compiler.disable
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self.world_size == 1:
            return tensor.unsqueeze(0) if sync_grads else tensor.detach().unsqueeze(0)
        if group in (None, torch.distributed.group.WORLD):
            self._meet("an all-gather")
        return super().all_gather(tensor, group, sync_grads)

    @override
    @torch.compiler.disable
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if self.world_size == 1 or self._channel is None or not isinstance(tensor, Tensor):
            return tensor
        self._settle()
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
        self._announce(exception)
        if self._channel is not None:
            # A callback may save on some ranks only, as when the others have saved this step already. Those get an
            # error here rather than a wait. And no rank's exit makes a launcher kill another that is still saving.
            with suppress(RankError):
                self._channel.meet("the end of the failed run")

    def announce_early(self) -> None:
        """Callbacks hear of an exception before the strategy does, and may save a checkpoint, which takes all ranks."""
        if self._interrupted and (error := sys.exception()):
            self._announce(error)

    @property
    def _interrupted(self) -> bool:
        trainer = None if self.lightning_module is None else self.lightning_module._trainer
        return trainer is not None and trainer.state.status == TrainerStatus.INTERRUPTED

    def _announce(self, error: BaseException) -> None:
        if self._channel is None or self.world_size == 1 or error is self._explained:
            return
        if is_transport_error(error):
            self._explained = error
            error.args = (f"{self._channel.lose('a collective of DDP or of the module')}\n{error}",)
        elif self._channel.broken and self._channel.device.type != "cpu" and not isinstance(error, RankError):
            self._explained = error  # an aborted NCCL collective returns arbitrary values, which can raise anything
            error.add_note(f"The connections between the ranks were closed. {self._channel.lose('a collective')}")
        else:
            self._channel.announce(error)
