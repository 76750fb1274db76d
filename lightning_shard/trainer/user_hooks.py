"""Where code of the user's runs inside a training step. Ranks need no header in a stretch that has none."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

from lightning_shard.trainer.packages import is_stock

# The hooks of both callbacks and modules, and those of modules alone: after the training step, and after backward.
_BEFORE_BACKWARD = ("on_before_zero_grad", "on_before_backward"), ("optimizer_zero_grad",)
_BEFORE_STEP = (
    ("on_after_backward", "on_before_optimizer_step"),
    ("configure_gradient_clipping", "clip_gradients", "optimizer_step"),
)
_callback_hooks = attrgetter(*_BEFORE_BACKWARD[0], *_BEFORE_STEP[0])
_module_hooks = attrgetter(*chain(*_BEFORE_BACKWARD, *_BEFORE_STEP))


class UserHooks:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._seen = trainer, object()
        self.refresh()

    @property
    def is_backward_next(self) -> bool:
        """After a training step. `StochasticWeightAveraging` skips backward while it updates the batch norms."""
        return not (self.before_backward or self._trainer.fit_loop._skip_backward)

    def refresh(self) -> None:
        """A hook may add a callback, or assign another hook, during a fit. This is cheap while none has."""
        trainer = self._trainer
        present = _module_hooks(trainer.lightning_module), [*map(_callback_hooks, trainer.callbacks)]
        if present != self._seen:
            self._seen = present
            self.before_backward = _has_hooks(trainer, *_BEFORE_BACKWARD)
            self.before_step = _has_hooks(trainer, *_BEFORE_STEP)


def _has_hooks(trainer: Any, shared: Sequence[str], modules_own: Sequence[str]) -> bool:
    module = trainer.lightning_module
    hooks = [(module, "LightningModule", name) for name in (*shared, *modules_own)]
    hooks += [(callback, "Callback", name) for callback in trainer.callbacks for name in shared]
    is_plain = all(
        hasattr(getattr(owner, name), "reads_only_shards")  # a mark for hooks that ask nothing of other ranks
        or (is_stock(owner, f"{base}.{name}") and name not in vars(owner))
        for owner, base, name in hooks
    )
    is_ours = type(trainer.strategy).__module__.startswith("lightning_shard.")
    is_stock_plugin = type(trainer.precision_plugin).__module__.startswith(("lightning.", "pytorch_lightning."))
    return not (module.automatic_optimization and is_plain and is_ours and is_stock_plugin)
