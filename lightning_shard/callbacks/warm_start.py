"""Starting a new run from an old checkpoint."""

from __future__ import annotations

import os
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_shard.callbacks.base import Base, strategy_of
from lightning_shard.checkpoint import files
from lightning_shard.checkpoint.warm_start import warm_start
from lightning_shard.phase import Phase
from lightning_shard.trainer import averaging


class WarmStartMixin(Base):
    """Starts a fit at step 0 with an old checkpoint's weights and optimizer state, matched by name.

    Tables may have grown, and tables and layers may have come and gone. It prints what it did with each. It does
    nothing in a fit that is resumed through `ckpt_path`.

    Args:
        path: A checkpoint directory or file, or a Hugging Face folder or its index, at a path or an fsspec URL.
        rename: Old names of modules or tensors, with their new names. None as a new name skips the old one.
        optimizer_state: Whether to keep the optimizers' state. Their settings are always the new run's.
        weights_only: As in `torch.load`. Pass False if the checkpoint holds your own classes and you trust it.
        storage_options: For the URL's file system. Unset, the strategy's.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        *,
        rename: Mapping[str, str | None] | None = None,
        optimizer_state: bool = True,
        weights_only: bool = True,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ValueError(f"WarmStart needs a checkpoint's path or URL, not {path!r}.")
        if rename is not None and not _is_renaming(rename):
            raise ValueError(f"WarmStart needs `rename={{old name: new name or None}}`, not {rename!r}.")
        self.path = os.fspath(path)
        self.rename = dict(rename or {})
        self.optimizer_state = optimizer_state
        self.weights_only = weights_only
        self.storage_options = storage_options

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy_of(trainer, self)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """See Note [A warm start overwrites initial values]."""
        runtime = strategy_of(trainer, self).runtime
        if runtime.phases.state is Phase.RESTORING or trainer.global_step:  # resumed, or fitted once more
            if trainer.is_global_zero:
                print(f"No warm start from {self.path}: this run has already begun.", flush=True)
            return
        runtime.sharded.service.prepare_change("the warm start")  # an earlier hook may hold values of the tables
        runtime.follow_optimizers(trainer.optimizers)
        runtime.begin_restore()  # if this fails partway, nothing saves the half-loaded model
        adapters = runtime.adapters if self.optimizer_state else ()
        options: files.StorageOptions = self.storage_options
        if options is None and not files.is_web_address(self.path):  # the strategy's are for its bucket
            options = runtime.options.storage_options
        with (
            files.opened(self.path, self.weights_only, options, runtime.channel) as saved,
            runtime.channel.raising_on_all("the other ranks to finish the warm start"),
        ):
            lines = warm_start(saved, runtime.sharded, self.rename, trainer.optimizers, adapters)
        runtime.end_restore()
        _update_averages(trainer, pl_module)
        if trainer.is_global_zero:
            heading = f"Warm start from {self.path}"
            if "global_step" in saved.contents:
                heading += f" (step {saved.contents['global_step']:,})"
            print(heading, *lines, sep="\n  ", flush=True)


class WarmStart(WarmStartMixin, Callback):  # see Note [Two Lightning packages]
    __doc__ = WarmStartMixin.__doc__


def _is_renaming(rename: object) -> bool:
    if not isinstance(rename, Mapping):
        return False
    return all(isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items())


@torch.no_grad()
def _update_averages(trainer: Trainer, module: LightningModule) -> None:
    """Weight averaging has copied the initial weights, and validates with that copy until its first update."""
    for average in averaging.averages(trainer):
        copies = chain(average.parameters(), average.buffers())
        tensors = chain(module.parameters(), module.buffers())
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor)
