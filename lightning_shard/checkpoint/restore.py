"""Resuming a run: loading one checkpoint, a directory or an ordinary file, into the same model and its optimizers."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_shard.checkpoint import contents, files, mismatches
from lightning_shard.checkpoint.files import Location, Saved, StorageOptions
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.generators import GENERATORS, States
from lightning_shard.checkpoint.rank_states import RankStates
from lightning_shard.checkpoint.reader import Reader, StoredTensor
from lightning_shard.checkpoint.restore_optimizers import load_in_backward, load_optimizer
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.mesh import Mesh
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.plan.plan import ShardingPlan


class Restore:
    """What the steps of a restore need to remember of the checkpoint. A new one stands for no checkpoint."""

    def __init__(self) -> None:
        self.plan: tuple[ShardingPlan, str] | None = None  # with its fingerprint
        self.generators: States | None = None  # this rank's, if they were saved on as many ranks
        self._parameter_names: dict[int, list[str]] = {}  # by the optimizer's index
        self._reader: Reader | None = None

    def open(
        self,
        path: Location,
        channel: Channel,
        weights_only: bool | None,
        trains: bool,
        storage_options: StorageOptions = None,
        has_blocks: bool = False,
    ) -> dict[str, Any]:
        """A collective. Returns the checkpoint dict for Lightning. Rank 0's path counts.

        Only a run that `trains` gets this rank's loader states and generators. If the model `has_blocks` under FSDP2,
        its dense weights stay on disk too.
        """
        path, self._reader = files.find(path, storage_options, channel)
        with channel.raising_on_all("the other ranks to read the checkpoint"):
            if self._reader is None:
                saved = _open_file(path, weights_only, storage_options, channel.mesh)
            else:
                saved = _open_directory(self._reader, weights_only, has_blocks)
            self.plan = _take_plan(saved)
            self._parameter_names = dict(enumerate(saved.parameters))
            loaders = RankStates(saved, files.LOADERS_BY_RANK, weights_only)
            generators = RankStates(saved, GENERATORS, weights_only)
            if trains:
                _position_loaders(saved, loaders, channel.mesh)
                if generators.world_size == channel.mesh.size:
                    self.generators = generators.of_rank(channel.mesh.rank)
            return saved.contents

    @staticmethod
    def load_model(sharded: ShardedModel, state: dict[str, Any], strict: bool) -> None:
        # These entries stay on disk until each table or block reads its shard.
        parameters = sharded.model.named_parameters(remove_duplicate=False)
        sharded_keys = {key for key, parameter in parameters if isinstance(parameter, DTensor)}
        for table in sharded.tables.values():
            for array in ("weight", *table.bookkeeping_layout):
                sharded_keys.update(table.keys_of(array))
            for key in table.keys:
                if key in state:
                    table.check_shape(state[key].shape)
        for key in list(state):
            if key not in sharded_keys:
                state[key] = contents.load_tensors(state[key])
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
            load_optimizer(sharded.model, optimizer, adapters, saved, self._parameter_names.get(index, []))

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self.plan = None
        self.generators = None
        self._parameter_names = {}
        self._reader = None


def _open_file(path: Location, weights_only: bool | None, storage_options: StorageOptions, mesh: Mesh) -> Saved:
    if files.is_web_address(path):  # the strategy's options are for its bucket
        storage_options = None
    saved = files.from_file(path, weights_only, storage_options, mesh)
    if "pytorch-lightning_version" not in saved.contents:
        raise CheckpointError(f"{path} holds only weights, so no run resumes from it. Use `WarmStart`.")
    return saved


def _open_directory(reader: Reader, weights_only: bool | None, has_blocks: bool) -> Saved:
    """Hooks get real tensors, except for what is sharded and the optimizers' state, which may not fit in memory."""
    sharded_keys = {*reader.manifest["tables"], *reader.manifest.get("bookkeeping", ())}

    def read_unless_sharded(tensor: StoredTensor) -> Tensor | StoredTensor:
        return tensor if has_blocks or tensor.key in sharded_keys else tensor.load()

    saved = files.from_reader(reader, weights_only)
    saved.contents["state_dict"] = contents.load_tensors(saved.state, read_unless_sharded)
    return saved


def _take_plan(saved: Saved) -> tuple[ShardingPlan, str] | None:
    """None if there is none, or if another release wrote one that this one cannot read. The run then makes its own."""
    record = saved.reader.manifest if saved.reader else saved.contents.pop(files.PLAN, None)
    if record:
        with suppress(ValueError):
            return ShardingPlan.from_dict(record["plan"]), record["fingerprint"]
    return None


def _position_loaders(saved: Saved, loaders: RankStates, mesh: Mesh) -> None:
    """Put this rank's loader states where Lightning looks for them."""
    if not loaders.world_size:  # a file from another strategy may have states there already
        return
    loop_state = contents.fit_loop_state(saved.contents)
    loop_state.pop(contents.LOADERS, None)
    if loaders.world_size == mesh.size:
        if states := loaders.of_rank(mesh.rank):
            loop_state[contents.LOADERS] = states
    elif mesh.rank == 0:
        warnings.warn(
            f"The loaders' positions were saved for {loaders.world_size} ranks and cannot be shared among {mesh.size}. "
            "The loaders start afresh, so part of this epoch's data may be seen twice.",
            stacklevel=2,
        )
