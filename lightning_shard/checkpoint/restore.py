"""Loading one checkpoint, a directory or an ordinary file, into a sharded model and its optimizers."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from lightning_shard.checkpoint import contents, files, mismatches
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.optimizers import adapters_of, in_saved_order, load_in_backward, load_wrapper
from lightning_shard.checkpoint.reader import Reader
from lightning_shard.comm.channel import Channel
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.plan.plan import ShardingPlan


class Restore:
    """What the steps of a restore need to remember of the checkpoint. A new one stands for no checkpoint."""

    def __init__(self) -> None:
        self.plan: tuple[ShardingPlan, str] | None = None  # with its fingerprint
        self._names: Sequence[Sequence[str]] = ()  # of each optimizer's parameters
        self._reader: Reader | None = None

    def open(
        self,
        path: Any,
        channel: Channel,
        weights_only: bool | None,
        with_loaders: bool,
        storage_options: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """A collective. Rank 0's path counts. `storage_options` are the strategy's, which are not for a web server."""
        path, self._reader = files.find(path, storage_options, channel)
        with channel.raising_on_all("the other ranks to read the checkpoint"):
            if self._reader is None:
                saved = files.from_file(path, weights_only, None if files.is_web_address(path) else storage_options)
                if "pytorch-lightning_version" not in saved.contents:
                    raise CheckpointError(f"{path} holds only weights, so no run resumes from it. Use `WarmStart`.")
                self._names = saved.parameters
                return saved.contents
            checkpoint, manifest = contents.load(self._reader, weights_only), self._reader.manifest
            fits = not with_loaders or contents.add_loaders(
                checkpoint, self._reader, channel.rank, channel.size, weights_only
            )
            if not fits and channel.rank == 0:
                warnings.warn(
                    f"The loaders' positions were saved for {manifest['world_size']} ranks and cannot be shared among "
                    f"{channel.size}. The loaders start afresh, so part of this epoch's data may be seen twice.",
                    stacklevel=2,
                )
            if plan := contents.saved_plan(self._reader):
                self.plan = plan, manifest["fingerprint"]
            self._names, tables = manifest["parameters"], {*manifest["tables"], *manifest.get("bookkeeping", ())}
            # Hooks get real tensors, except for tables and optimizer state, which may not fit.
            checkpoint["state_dict"] = contents.load_tensors(
                checkpoint["state_dict"], lambda tensor: tensor if tensor.key in tables else tensor.load()
            )
            return checkpoint

    @staticmethod
    def load_model(sharded: ShardedModel, state: dict[str, Any], strict: bool) -> None:
        tables = {key: table for table in sharded.tables.values() for key in table.keys}
        lazy = {key for table in sharded.engine.keyed_tables for x in table.policy.layout for key in table.keys_of(x)}
        for key, value in list(state.items()):
            if table := tables.get(key):
                table.check_shape(value.shape)
            elif key not in lazy:
                state[key] = contents.load_tensors(value)
        with mismatches.advising_on_weights():
            sharded.model.load_state_dict(state, strict=strict)
        sharded.forget_updates()

    def load_optimizers(
        self,
        sharded: ShardedModel,
        optimizers: Sequence[Optimizer],
        adapters: Sequence[OptimizerAdapter],
        checkpoint: Mapping[str, Any],
    ) -> None:
        load_in_backward(sharded, adapters, checkpoint)
        for index, (optimizer, saved) in enumerate(zip(optimizers, checkpoint["optimizer_states"], strict=False)):
            adapter, *_ = own = adapters_of(optimizer, adapters)
            if adapter.optimizer is not optimizer:
                names = self._names[index] if index < len(self._names) else ()
                load_wrapper(optimizer, own, in_saved_order(sharded.model, optimizer, own, saved, names))
                continue
            names = contents.parameter_names(sharded.model, adapter)
            saved_names = self._names[index] if index < len(self._names) else ()
            mismatches.check_parameter_list(adapter, saved, saved_names, names, dict(sharded.model.named_parameters()))
            contents.load_optimizer_state(adapter, contents.in_order(saved, saved_names, names), names)

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self.plan, self._names, self._reader = None, (), None
