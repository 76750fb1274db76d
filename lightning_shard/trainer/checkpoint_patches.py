"""Patches that let Lightning find, link and remove checkpoints that are directories, at URLs or still being written."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import Any

from lightning.pytorch import Trainer

from lightning_shard.checkpoint.destinations import destination_for, local_path
from lightning_shard.checkpoint.listing import WholeCheckpoints, WholeEntries, file_system
from lightning_shard.nn.patching import replacing
from lightning_shard.runtime.runtime import Runtime
from lightning_shard.trainer import checkpoints, resuming
from lightning_shard.trainer.checkpoint_loggers import notifying_after_commit
from lightning_shard.trainer.import_patches import patch_imported_packages
from lightning_shard.trainer.packages import Package, package_of

_CONNECTOR = "trainer.connectors.checkpoint_connector"

patch_imported_packages()


@cache
def find_only_whole_checkpoints(package: Package) -> None:
    """Make `ckpt_path="last"` and "hpc" work at a URL, and pass over partial directories.

    Lightning resolves them before it calls any hook of the strategy's, so this patch stays for good. It changes nothing
    for a Trainer with another strategy.
    """
    patch_imported_packages()  # `package` may have been imported after this one
    module, callback_class = package.get(_CONNECTOR), package.get("callbacks.ModelCheckpoint")
    parse = module._CheckpointConnector._parse_ckpt_path

    @wraps(parse)
    def parse_for_directories(connector: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(runtime := getattr(connector.trainer.strategy, "runtime", None), Runtime):
            return parse(connector, *args, **kwargs)
        options = runtime.options.storage_options

        def find_urls(find: Any, callback: Any, trainer: Trainer) -> set[str]:
            """Lightning drops the protocol from what it lists, and then looks for those names on the local disk."""
            folder = callback._ModelCheckpoint__resolve_ckpt_dir(trainer)
            if local_path(folder) is not None:
                return find(callback, trainer)
            # `exists` may take a failed request for an empty folder, and the run would then start from nothing.
            store = SimpleNamespace(exists=lambda _: True, ls=file_system(folder, options)[0].ls)
            with replacing(callback, "_fs", lambda _: store), suppress(FileNotFoundError):
                return {os.path.join(folder, os.path.basename(path)) for path in find(callback, trainer)}
            return set()

        def whole_entries(folder: str) -> tuple[WholeEntries, str]:
            return (entries := WholeEntries(folder, options)), entries.path

        with (
            replacing(callback_class, "_find_last_checkpoints", lambda find: lambda *own: find_urls(find, *own)),
            replacing(module, "get_filesystem", lambda _: lambda path: WholeCheckpoints(options)),
            replacing(module, "url_to_fs", lambda _: whole_entries),
        ):
            return parse(connector, *args, **kwargs)

    module._CheckpointConnector._parse_ckpt_path = parse_for_directories


@contextmanager
def checkpoint_callbacks(strategy: Any) -> Iterator[None]:
    """ModelCheckpoint and SLURM's requeue look at the files themselves, and know of no options or background saves.

    The epoch counts that they save must also be right.
    """
    package, runtime = package_of(strategy), strategy.runtime
    saver, options = runtime.saver, runtime.options.storage_options

    def counting_pending_saves(exists: Any) -> Any:
        def file_exists(callback: Any, filepath: Any, trainer: Trainer) -> bool:
            if trainer.strategy is not strategy:
                return exists(callback, filepath, trainer)
            is_taken = trainer.is_global_zero and saver.will_exist(destination_for(filepath, options))
            return strategy.reduce_boolean_decision(is_taken, all=False)

        return file_exists

    def after_the_commit(link: Any) -> Any:
        """A link to a checkpoint that is still being written would leave no `last.ckpt` after a kill."""

        def link_checkpoint(trainer: Trainer, filepath: str, linkpath: str) -> None:
            if trainer.strategy is not strategy:
                return link(trainer, filepath, linkpath)
            if trainer.is_global_zero:
                checkpoints.link(runtime, filepath, linkpath)
            return strategy.barrier()

        return staticmethod(link_checkpoint)

    def after_relinking(remove: Any) -> Any:
        """So would the removal of the link's target, which Lightning does before it moves the link."""

        def remove_checkpoint(callback: Any, trainer: Trainer, filepath: str) -> None:
            is_linked = callback.save_last == "link" and callback.last_model_path
            if trainer.strategy is strategy and trainer.is_global_zero and is_linked:
                checkpoints.link(runtime, callback._last_checkpoint_saved, callback.last_model_path, filepath)
            remove(callback, trainer, filepath)

        return remove_checkpoint

    def sparing_other_runs(should_remove: Any) -> Any:
        """Lightning spares a local checkpoint of another folder, and the one that the run resumed from, but no URL."""

        def should_remove_checkpoint(callback: Any, trainer: Trainer, previous: str, current: str) -> bool:
            if not should_remove(callback, trainer, previous, current):
                return False
            if trainer.strategy is not strategy:
                return True
            return checkpoints.may_remove(previous, callback.dirpath, keep=[current, trainer.ckpt_path])

        return should_remove_checkpoint

    def run_epoch(advance: Any) -> None:
        resuming.count_epoch_as_started(fit_loop)
        advance()

    module, fit_loop = package.get("callbacks.model_checkpoint"), strategy.lightning_module.trainer.fit_loop
    loggers = strategy.lightning_module.trainer.loggers if runtime.options.async_checkpoints else []
    with (
        notifying_after_commit(loggers, saver),
        replacing(fit_loop, "advance", partial(partial, run_epoch)),
        replacing(module.ModelCheckpoint, "file_exists", counting_pending_saves),
        replacing(module.ModelCheckpoint, "_link_checkpoint", after_the_commit),
        replacing(module.ModelCheckpoint, "_remove_checkpoint", after_relinking),
        replacing(module.ModelCheckpoint, "_should_remove_checkpoint", sparing_other_runs),
        replacing(module, "get_filesystem", lambda _: lambda path: file_system(path, options)[0]),
        replacing(package.get(_CONNECTOR), "url_to_fs", lambda _: lambda path: file_system(path, options)),
    ):
        yield
