"""The strategy's hooks inside a batch: the forward pass, the backward pass and the optimizer's step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities.types import STEP_OUTPUT
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard.checkpoint.optimizers import adapters_of
from lightning_shard.lookup.pending import Pending
from lightning_shard.phase import Phase
from lightning_shard.scoring.tensor import Scores
from lightning_shard.trainer.base import StrategyBase
from lightning_shard.trainer.packages import is_stock


class StepHooks(StrategyBase):
    @override
    def on_train_batch_start(self, batch: object, batch_idx: int) -> None:
        assert self._dense is not None
        trainer = self.lightning_module.trainer
        traffic = self._stage.traffic
        traffic.log(trainer, at_least=max(1, trainer.log_every_n_steps))  # type: ignore[attr-defined]
        self.runtime.follow_optimizers(self.optimizers)
        self.runtime.begin_batch()
        self._dense.before_batch(trainer.global_step)
        traffic.begin_batch()

    @override
    def training_step(self, *args: object, **kwargs: object) -> STEP_OUTPUT:
        assert self._dense is not None
        self._dense.before_forward()
        with self.runtime.forward():
            step = partial(super().training_step, *args, **kwargs)
            output = self.runtime.sharded.blocks.run(step) if self.lightning_module.automatic_optimization else step()
        if not self.lightning_module.automatic_optimization:
            self.runtime.channel.exchange_headers("the end of the training step")
        return output

    @override
    @torch.compiler.disable
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: object, **kwargs: object) -> Tensor:
        module = self.lightning_module
        plugin = self.precision_plugin
        # An overridden `backward` may run autograd several times.
        is_one_pass = is_stock(module, "LightningModule.backward") and is_stock(plugin, "plugins.Precision.backward")
        with self.runtime.flush_and_enter(Phase.BACKWARD):
            closure_loss = plugin.pre_backward(closure_loss, module)
            self.runtime.is_accumulating = module.automatic_optimization
            with self.runtime.backward(closure_loss, is_one_pass, self._dense):
                plugin.backward(closure_loss, module, optimizer, *args, **kwargs)
            closure_loss = plugin.post_backward(closure_loss, module)  # `on_after_backward` finds the gradients there
        self.post_backward(closure_loss)
        return closure_loss

    @override
    @torch.compiler.disable
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], object], model: nn.Module | None = None, **kwargs: object
    ) -> object:
        with self.runtime.flush_and_enter(Phase.STEPPING):
            output = super().optimizer_step(optimizer, closure, model, **kwargs)
        self.runtime.is_accumulating = False
        self.runtime.follow_optimizers(self.optimizers)
        for adapter in adapters_of(optimizer, self.runtime.adapters):
            adapter.mark_stepped()  # also when a GradScaler skipped the step
        return output

    @override
    def validation_step(self, *args: object, **kwargs: object) -> STEP_OUTPUT:
        step = self.lightning_module.validation_step
        return self._evaluate(step, self.precision_plugin.val_step_context(), *args, **kwargs)

    @override
    def test_step(self, *args: object, **kwargs: object) -> STEP_OUTPUT:
        step = self.lightning_module.test_step
        return self._evaluate(step, self.precision_plugin.test_step_context(), *args, **kwargs)

    @override
    def predict_step(self, *args: object, **kwargs: object) -> object:
        step = self.lightning_module.predict_step
        output = self._evaluate(step, self.precision_plugin.predict_step_context(), *args, **kwargs)
        return apply_to_collection(output, Scores, Scores.resolve, allow_frozen=True)  # Lightning keeps predictions

    def _evaluate(
        self, step: Callable[..., object], precision: AbstractContextManager[None], *args: object, **kwargs: object
    ) -> Any:
        """Not through DDP, whose forward is a collective."""
        with self.runtime.forward(), precision:
            blocks = self.runtime.sharded.blocks
            output = blocks.run(partial(step, *args, **kwargs))
            blocks.reshard()
        return apply_to_collection(output, Pending, Pending.resolve, allow_frozen=True)
