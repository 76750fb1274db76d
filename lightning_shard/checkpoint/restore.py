"""Loading one checkpoint, a directory or an ordinary file, into a sharded model and its optimizers."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer

from lightning_shard.checkpoint import contents, files, mismatches
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.generators import GENERATORS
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
        self.generators: dict[str, Any] | None = None  # this rank's, if they were saved on as many ranks
        self._names: Sequence[Sequence[str]] = ()  # of each optimizer's parameters
        self._reader: Reader | None = None

    def open(
        self,
        path: Any,
        channel: Channel,
        weights_only: bool | None,
        trains: bool,
        storage_options: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """A collective. Rank 0's path counts. `storage_options` are the strategy's, which are not for a web server.

        Only a run that `trains` gets this rank's loader states and generators.
        """
        path, self._reader = files.find(path, storage_options, channel)
        with channel.raising_on_all("the other ranks to read the checkpoint"):
            if self._reader is not None:
                return self._open_directory(self._reader, channel, weights_only, trains)
            saved = files.from_file(path, weights_only, None if files.is_web_address(path) else storage_options)
            if "pytorch-lightning_version" not in saved.contents:
                raise CheckpointError(f"{path} holds only weights, so no run resumes from it. Use `WarmStart`.")
            return self._open_file(saved, channel, trains)

    def _open_directory(
        self, reader: Reader, channel: Channel, weights_only: bool | None, trains: bool
    ) -> dict[str, Any]:
        checkpoint, manifest = contents.load(reader, weights_only), reader.manifest
        if trains:
            if not contents.add_loaders(checkpoint, reader, channel.mesh.rank, channel.mesh.size, weights_only):
                _warn_of_fresh_loaders(manifest["world_size"], channel)
            name = f"generators.{channel.mesh.rank}"
            if manifest["world_size"] == channel.mesh.size and name in manifest["objects"]:
                self.generators = reader.load_object(name, weights_only)
        if plan := contents.saved_plan(reader):
            self.plan = plan, manifest["fingerprint"]
        self._names, tables = manifest["parameters"], {*manifest["tables"], *manifest.get("bookkeeping", ())}
        # Hooks get real tensors, except for tables and optimizer state, which may not fit.
        checkpoint["state_dict"] = contents.load_tensors(
            checkpoint["state_dict"], lambda tensor: tensor if tensor.key in tables else tensor.load()
        )
        return checkpoint

    def _open_file(self, saved: files.Saved, channel: Channel, trains: bool) -> dict[str, Any]:
        """A file that the strategy did not write has none of its keys."""
        checkpoint, self._names = saved.contents, saved.parameters
        generators = checkpoint.pop(GENERATORS, ())
        if trains and len(generators) == channel.mesh.size:
            self.generators = generators[channel.mesh.rank]
        loaders = checkpoint.pop(files.LOADERS_BY_RANK, None)
        if trains and loaders is not None:
            loop_state = contents.fit_loop_state(checkpoint)
            loop_state.pop(contents.LOADERS, None)
            if len(loaders) != channel.mesh.size:
                _warn_of_fresh_loaders(len(loaders), channel)
            elif loaders[channel.mesh.rank]:
                loop_state[contents.LOADERS] = loaders[channel.mesh.rank]
        if hint := checkpoint.pop(files.PLAN, None):
            with suppress(ValueError):  # another release's plan; a new one is made
                self.plan = ShardingPlan.from_dict(hint["plan"]), hint["fingerprint"]
        return checkpoint

    @staticmethod
    def load_model(sharded: ShardedModel, state: dict[str, Any], strict: bool) -> None:
        tables = {key: table for table in sharded.tables.values() for key in table.keys}
        lazy = {key for table in tables.values() for name in table.bookkeeping_layout for key in table.keys_of(name)}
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
        self.generators = None


def _warn_of_fresh_loaders(saved_size: int, channel: Channel) -> None:
    if channel.mesh.rank == 0:
        warnings.warn(
            f"The loaders' positions were saved for {saved_size} ranks and cannot be shared among {channel.mesh.size}. "
            "The loaders start afresh, so part of this epoch's data may be seen twice.",
            stacklevel=2,
        )
