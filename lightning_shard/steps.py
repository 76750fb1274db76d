"""The strategy's step hooks: where lookups wait for each other, and where the tables' gradients travel."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import Precision
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard.checkpointing import CheckpointingStrategy
from lightning_shard.state.sharded_model import ShardedModel
from lightning_shard.tables.guard import GuardedWeight, weights_as
from lightning_shard.tables.pending import Pending


class SteppingStrategy(CheckpointingStrategy):
    _accumulating = False  # between a backward pass and the optimizer step that applies it

    @property
    def sharded(self) -> ShardedModel:
        sharded = ShardedModel.of(self.lightning_module)
        if sharded is None or sharded.plan is None:
            raise RuntimeError(
                "The model is not sharded in this process. Call this on every rank, from `on_fit_start` onwards."
            )
        return sharded

    @contextmanager
    def _step(self) -> Iterator[None]:
        sharded = self.sharded
        guarded = [table for table in sharded.tables.values() if sharded.exchange.lazy or not table.replicated]
        with sharded.exchange.step(), weights_as(GuardedWeight, guarded):
            yield

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self.lightning_module is not None
        self.meet_before_ddp_forward()
        with self._step():
            output = super().training_step(*args, **kwargs)
        if not self.lightning_module.automatic_optimization:
            self.channel.meet("the end of the training step")
        return output

    @override
    @torch.compiler.disable
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        module, plugin, sharded = self.lightning_module, self.precision_plugin, self.sharded
        assert module is not None
        sharded.exchange.flush()
        with weights_as(nn.Parameter, sharded.tables.values()):
            closure_loss = plugin.pre_backward(closure_loss, module)
            self.channel.meet("the backward pass")
            self.pre_backward(closure_loss)
            self._accumulating = module.automatic_optimization
            is_one_pass = (
                type(module).backward is LightningModule.backward and type(plugin).backward is Precision.backward
            )
            # The tables' gradients arrive before `on_after_backward`, which the plugin calls next.
            with sharded.exchange.backward(closure_loss, is_one_pass):
                plugin.backward(closure_loss, module, optimizer, *args, **kwargs)
            closure_loss = plugin.post_backward(closure_loss, module)
        self.post_backward(closure_loss)
        return closure_loss

    @override
    @torch.compiler.disable
    def optimizer_step(self, optimizer: Optimizer, closure: Any, model: Any = None, **kwargs: Any) -> Any:
        sharded = self.sharded
        sharded.exchange.flush()
        with weights_as(nn.Parameter, sharded.tables.values()):
            output = super().optimizer_step(optimizer, closure, model, **kwargs)
        self._accumulating = False
        if driver := self._driver(optimizer):
            for table in driver.groups():  # also when a GradScaler skipped the step
                table.unstepped = False
        return output

    def _evaluate(self, name: str, context: Any, *args: Any, **kwargs: Any) -> Any:
        """Not through DDP, whose forward is a collective."""
        with self._step(), context():
            output = getattr(self.lightning_module, name)(*args, **kwargs)
        return apply_to_collection(output, Pending, Pending.resolve, allow_frozen=True)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("validation_step", self.precision_plugin.val_step_context, *args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("test_step", self.precision_plugin.test_step_context, *args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("predict_step", self.precision_plugin.predict_step_context, *args, **kwargs)
