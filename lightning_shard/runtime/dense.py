"""What the strategy asks of the code that trains all parameters other than the tables. DDP's is `trainer/ddp.py`."""

from __future__ import annotations

from torch import Tensor


class DenseBackend:
    """For one run. Every rank makes the same calls, which come in this order. By default each does nothing.

    A back end must leave the tables' parameters alone, and must announce each of its collectives with
    `Runtime.exchange_headers`, because a rank that waits in one answers no lookup. The reduction of gradients in the
    backward pass is announced for it. See Note [Headers come before collectives].
    """

    def set_up(self, trains: bool) -> None:
        """The tables have been taken over and the model is on its device. The optimizers are built next."""

    def before_batch(self, global_step: int) -> None:
        """Before each training batch. Hooks may have frozen or unfrozen parameters since the last."""

    def before_forward(self) -> None:
        """Before `training_step`. The evaluation steps call the plain module, since ranks run unequal numbers."""

    def before_backward(self, loss: Tensor) -> None:
        """All ranks have arrived, and autograd runs next."""

    def before_validation(self) -> None:
        """Also on a rank that has no validation batch."""

    def after_training(self, global_step: int) -> None:
        """After the last batch of a fit that has not failed."""

    def release(self) -> None:
        """Also runs after an exception, so it must not be a collective."""
