"""Patches of Lightning that stay for good, because what they mend can run before any strategy is built, or with none.

Each changes only a call that would otherwise raise.
"""

from __future__ import annotations

import inspect
import operator
import os
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import IO, Any

import fsspec
from fsspec.core import split_protocol
from lightning_utilities import compare_version

from lightning_shard.checkpoint.destinations import local_path
from lightning_shard.checkpoint.listing import has_data_files
from lightning_shard.serving import loading as serving
from lightning_shard.trainer.packages import PACKAGES, Package


def patch_imported_packages() -> None:
    for package in PACKAGES:
        # `lightning` accepts any version of the standalone package beside it.
        if package.name in sys.modules and compare_version(package.name, operator.ge, "2.5.2"):
            _patch(package)


@cache
def _patch(package: Package) -> None:
    loaders = {"core.module": serving.load_module, "core.datamodule": serving.load_data_module}
    for name, load_directory in loaders.items():
        module = package.get(name)
        module._load_from_checkpoint = _opening_directories(module._load_from_checkpoint, load_directory)
    callback = package.get("callbacks.ModelCheckpoint")
    callback._ModelCheckpoint__init_ckpt_dir = _connecting_later(callback._ModelCheckpoint__init_ckpt_dir)


def _opening_directories(stock: Callable[..., Any], load_directory: Callable[..., Any]) -> Callable[..., Any]:
    """`Model.load_from_checkpoint` opens only files."""

    @wraps(stock)
    def load(cls: type, checkpoint_path: Any, /, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(checkpoint_path, str | os.PathLike) or not has_data_files(checkpoint_path):
            return stock(cls, checkpoint_path, map_location, *args, **kwargs)

        def build(file: IO[bytes]) -> Any:
            return stock(cls, file, None, *args, **kwargs)

        arguments = inspect.signature(stock).bind(cls, checkpoint_path, map_location, *args, **kwargs).arguments
        weights_only = arguments.get("weights_only")  # since Lightning 2.6
        return load_directory(cls, build, checkpoint_path, map_location, weights_only)

    return load


def _connecting_later(stock: Callable[..., None]) -> Callable[..., None]:
    """ModelCheckpoint's constructor connects to its folder without `storage_options`, which may hold the account.

    Its `setup` connects again: with the options under this strategy, and to raise the same error under another.
    """

    @wraps(stock)
    def init_ckpt_dir(callback: Any, dirpath: Any, filename: str | None) -> None:
        try:
            stock(callback, dirpath, filename)
        except (TypeError, ValueError):
            if not isinstance(dirpath, str) or local_path(dirpath) is not None:
                raise
            fsspec.get_filesystem_class(split_protocol(dirpath)[0])  # no option helps a mistyped protocol
            stock(callback, None, filename)
            callback.dirpath = dirpath

    return init_ckpt_dir
