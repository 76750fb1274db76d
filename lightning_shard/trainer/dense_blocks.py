"""What a Trainer needs for a model whose dense part is under FSDP2."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer

from lightning_shard.trainer import averaging, patches
from lightning_shard.trainer.packages import package_of


def giving_device_mesh(strategy: Any) -> AbstractContextManager[None]:
    """`self.device_mesh` asks the strategy, since on one rank a mesh starts a process group that few models need."""
    module_class = package_of(strategy).get("LightningModule")
    return patches.setting(module_class, "device_mesh", property(lambda _: strategy.device_mesh))


@contextmanager
def adapting(trainer: Trainer) -> Iterator[None]:
    """Around a run."""
    if next(averaging.averages(trainer), None) is not None:
        raise ValueError(
            "Lightning's weight averaging keeps a whole copy of the model, which cannot follow parameters under FSDP2. "
            "Remove the callback, or use `partition_optimizer=True` in place of `shard_dense`."
        )
    with ExitStack() as stack:
        # FSDP2 keeps the buffers of a block's first call, and those of inference mode could not be trained later.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            stack.enter_context(patches.setting(loop, "inference_mode", False))
        yield
