"""Patches that let Lightning find, link and remove checkpoints that are directories, at URLs or still being written.

Lightning does each of these on the file system itself, with no hook of the strategy's in between.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, wraps
from pathlib import PurePosixPath
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.core import split_protocol
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_shard.checkpoint import listing
from lightning_shard.checkpoint.destinations import destination_for
from lightning_shard.checkpoint.files import Location
from lightning_shard.checkpoint.format import StorageOptions
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.trainer.base import StrategyBase
from lightning_shard.trainer.checkpoint_loggers import notifying_after_commit
from lightning_shard.trainer.packages import Package, package_of
from lightning_shard.trainer.patches import setting

_CONNECTOR = "trainer.connectors.checkpoint_connector"


# Choosing the checkpoint to resume from


@cache
def find_only_whole_checkpoints(package: Package) -> None:
    """Make `ckpt_path="last"` and "hpc" work at a URL, and pass over partial directories.

    Lightning resolves them before it calls any hook of the strategy's, so this patch is never undone. It changes
    nothing for a Trainer with another strategy.
    """
    module = package.get(_CONNECTOR)
    stock_parse = module._CheckpointConnector._parse_ckpt_path

    @wraps(stock_parse)
    def parse_ckpt_path(connector: Any, *args: object, **kwargs: object) -> Location | None:
        runtime = getattr(connector.trainer.strategy, "runtime", None)
        if not isinstance(runtime, Runtime):
            return stock_parse(connector, *args, **kwargs)
        options = runtime.options.storage_options

        def find_last_checkpoints(callback: Any, trainer: Trainer) -> set[str]:
            """Lightning's own search drops a URL's protocol, and knows nothing of the save before a requeue."""
            folder = callback._ModelCheckpoint__resolve_ckpt_dir(trainer)
            stem, suffix = callback.CHECKPOINT_NAME_LAST, callback.FILE_EXTENSION
            newest = listing.newest_last_checkpoint(folder, stem, suffix, options)
            return set() if newest is None else {newest}

        with (
            setting(package.get("callbacks.ModelCheckpoint"), "_find_last_checkpoints", find_last_checkpoints),
            setting(module, "get_filesystem", lambda path: _CommitTimes(options)),
            setting(module, "url_to_fs", lambda folder: (_WholeCheckpoints(options), folder)),
        ):
            return stock_parse(connector, *args, **kwargs)

    module._CheckpointConnector._parse_ckpt_path = parse_ckpt_path


class _CommitTimes:
    """The file system on which Lightning compares the candidates for "last". A directory in a bucket has no time."""

    def __init__(self, options: StorageOptions) -> None:
        self._options = options

    def exists(self, path: Location) -> bool:
        return listing.commit_time(path, self._options) is not None

    def modified(self, path: Location) -> float:
        return listing.commit_time(path, self._options) or 0.0


class _WholeCheckpoints:
    """The file system on which Lightning lists `default_root_dir` for "hpc". It shows only whole checkpoints."""

    sep = "/"

    def __init__(self, options: StorageOptions) -> None:
        self._options = options

    def exists(self, folder: str) -> bool:
        """Leave it to `listdir`. A back end may take a refused request for a missing folder, and so lose the run."""
        return True

    isdir = exists

    def listdir(self, folder: str) -> list[dict[str, str]]:
        entries = []
        for name in listing.names_in(folder, self._options):
            path = os.path.join(folder, name)
            if name.endswith(".ckpt") and listing.commit_time(path, self._options) is not None:
                entries.append({"name": path})
        return entries


# During a run


@contextmanager
def checkpoint_callbacks(strategy: StrategyBase) -> Iterator[None]:
    """ModelCheckpoint and SLURM's requeue look at the files themselves, and know of no options or background saves."""
    package = package_of(strategy)
    module = package.get("callbacks.model_checkpoint")
    trainer = strategy.lightning_module.trainer
    runtime = strategy.runtime
    loggers = trainer.loggers if runtime.options.async_checkpoints else []

    def url_to_fs(path: Location) -> tuple[AbstractFileSystem, str]:
        return listing.file_system(path, runtime.options.storage_options)

    with (
        notifying_after_commit(loggers, runtime.saver),
        _counting_pending_saves(module.ModelCheckpoint, strategy),
        _linking_after_commit(module.ModelCheckpoint, strategy),
        _sparing_other_runs(module.ModelCheckpoint, strategy),
        setting(module, "get_filesystem", lambda path: url_to_fs(path)[0]),
        setting(package.get(_CONNECTOR), "url_to_fs", url_to_fs),
    ):
        yield


def _counting_pending_saves(
    callback_class: type[ModelCheckpoint], strategy: StrategyBase
) -> AbstractContextManager[None]:
    """A name is taken by a save that is still in the background, and is not taken by what a killed save left."""
    stock = callback_class.file_exists
    runtime = strategy.runtime

    def file_exists(callback: ModelCheckpoint, filepath: str, trainer: Trainer) -> bool:
        if trainer.strategy is not strategy:
            return stock(callback, filepath, trainer)
        is_taken = False
        if trainer.is_global_zero:
            is_taken = runtime.saver.will_exist(destination_for(filepath, runtime.options.storage_options))
        return strategy.reduce_boolean_decision(is_taken, all=False)

    return setting(callback_class, "file_exists", file_exists)


def _linking_after_commit(
    callback_class: type[ModelCheckpoint], strategy: StrategyBase
) -> AbstractContextManager[None]:
    """A link to a checkpoint that is still being written would leave no `last.ckpt` after a kill."""
    stock = callback_class._link_checkpoint

    def link_checkpoint(trainer: Trainer, filepath: str, linkpath: str) -> None:
        if trainer.strategy is not strategy:
            stock(trainer, filepath, linkpath)
            return
        if trainer.is_global_zero:
            strategy.runtime.saver.link(linkpath, target=filepath)
        strategy.barrier()

    return setting(callback_class, "_link_checkpoint", staticmethod(link_checkpoint))


def _sparing_other_runs(callback_class: type[ModelCheckpoint], strategy: StrategyBase) -> AbstractContextManager[None]:
    """Top-k spares a checkpoint of another folder, and the one that the run resumed from, only if it is local."""
    stock = callback_class._should_remove_checkpoint

    def should_remove_checkpoint(callback: ModelCheckpoint, trainer: Trainer, previous: str, current: str) -> bool:
        if not stock(callback, trainer, previous, current):
            return False
        protocol = split_protocol(previous)[0]
        if trainer.strategy is not strategy or protocol is None:
            return True
        folder = os.fspath(callback.dirpath or "")
        if protocol != split_protocol(folder)[0]:
            return False
        path = _without_protocol(previous)  # s3:// and s3a:// are one store
        in_use = [_without_protocol(other) for other in (current, trainer.ckpt_path) if other is not None]
        return _without_protocol(folder) in path.parents and path not in in_use

    return setting(callback_class, "_should_remove_checkpoint", should_remove_checkpoint)


def _without_protocol(url: Location) -> PurePosixPath:
    return PurePosixPath(split_protocol(os.fspath(url))[1])
