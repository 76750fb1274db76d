"""Loading one checkpoint, a directory or an ordinary file, into a sharded model and its optimizers."""

from __future__ import annotations

import os
import tempfile
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from fsspec.core import split_protocol, url_to_fs
from torch.optim import Optimizer

from lightning_shard.checkpoint import contents, mismatches
from lightning_shard.checkpoint.destinations import destination_for, local_path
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
        """A collective. Rank 0's path counts, since a name with a metric in it can differ by rank."""
        with channel.raising_on_all("the checkpoint to be found"):
            is_directory = channel.rank == 0 and _is_directory(os.fspath(path), storage_options)
        path, is_directory = channel.broadcast_object("the checkpoint's path", (os.fspath(path), is_directory))
        self._reader = Reader(path, channel, storage_options) if is_directory else None
        with channel.raising_on_all("the other ranks to read the checkpoint"):
            if self._reader is None:
                return _load_ordinary(path, weights_only, storage_options)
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
            if table := tables.get(key):  # the module would also take its own shard's shape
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


def _is_web_address(path: str) -> bool:
    return split_protocol(path)[0] in ("http", "https")


def _is_directory(path: str, storage_options: Mapping[str, Any] | None) -> bool:
    try:
        return not _is_web_address(path) and destination_for(path, storage_options).is_directory()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error}") from error


def _load_ordinary(
    path: str, weights_only: bool | None, storage_options: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    if (file := local_path(path)) is not None and file.is_file():
        try:  # mapped rather than read, so that each rank touches only its shards
            return torch.load(file, map_location="cpu", weights_only=weights_only, mmap=zipfile.is_zipfile(file))
        except Exception as error:  # a damaged pickle can raise anything
            raise CheckpointError(f"Cannot load {file}: {type(error).__name__}: {error}") from error
    if _is_web_address(path):  # downloaded, as not every server lets a reader seek
        with tempfile.TemporaryDirectory() as folder:  # not torch's cache, which knows files by their names alone
            return torch.hub.load_state_dict_from_url(path, folder, "cpu", weights_only=weights_only is not False)
    store, inner = url_to_fs(path, **(storage_options or {} if file is None else {}))
    with store.open(inner) as stream:  # `fsspec.open` would take the name for a glob
        return torch.load(stream, map_location="cpu", weights_only=weights_only)
