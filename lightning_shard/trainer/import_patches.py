"""Patches of Lightning that stay for good, because what they mend can run before any strategy is built, or with none.

Each changes only a call that would otherwise raise, or pass over a checkpoint because it is a directory.
"""

from __future__ import annotations

import inspect
import operator
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from tempfile import NamedTemporaryFile
from types import ModuleType
from typing import IO, TYPE_CHECKING

import fsspec
import torch
from fsspec.core import split_protocol
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_utilities import compare_version

from lightning_shard.checkpoint import files
from lightning_shard.checkpoint.destinations import local_path
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.serving import loading as serving
from lightning_shard.trainer.packages import PACKAGES, Package

if TYPE_CHECKING:
    from lightning.pytorch.cli import LightningCLI


def install() -> None:
    """Patch the Lightning packages that have been imported, and any other as soon as it is."""
    _patch_imported_packages()
    names = {name for package in PACKAGES for name in (package.name, f"{package.name}.cli")}
    waiting = names - sys.modules.keys()
    if waiting:
        sys.meta_path.insert(0, _ImportWatcher(waiting))


def _patch_imported_packages() -> None:
    for package in PACKAGES:
        # `lightning` accepts any version of the standalone package beside it.
        if package.name in sys.modules and compare_version(package.name, operator.ge, "2.5.2"):
            _patch(package)
            if cli := getattr(sys.modules.get(f"{package.name}.cli"), "LightningCLI", None):
                _patch_cli(cli)


class _ImportWatcher(MetaPathFinder):
    """Python has no hook after an import. Importing those modules here would slow down every program's start."""

    def __init__(self, names: set[str]) -> None:
        self._names = names

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        self._names.remove(name)  # the search comes back here, also through any other hook of this kind
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._names.add(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader)
        return spec


class _PatchingLoader(Loader):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        """For tools that only look at the package, and ask its loader for files."""
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _patch_imported_packages()


@cache
def _patch(package: Package) -> None:
    loaders = {"core.module": serving.load_module, "core.datamodule": serving.load_data_module}
    for name, load_directory in loaders.items():
        module = package.get(name)
        module._load_from_checkpoint = _opening_directories(module._load_from_checkpoint, load_directory)
    callback = package.get("callbacks.ModelCheckpoint")
    callback._ModelCheckpoint__init_ckpt_dir = _connecting_later(callback._ModelCheckpoint__init_ckpt_dir)


@cache
def _patch_cli(cli: type[LightningCLI]) -> None:
    """LightningCLI takes the model's hyperparameters from `--ckpt_path`, but only if that is a file."""
    stock = getattr(cli, "_parse_ckpt_path", None)
    if stock is None:  # older releases take them from no checkpoint
        return

    @wraps(stock)
    def parse_ckpt_path(self: LightningCLI) -> None:
        subcommand = self.config.get("subcommand")
        path = subcommand and self.config[subcommand].get("ckpt_path")
        if not path or not os.path.isdir(path):
            stock(self)
            return
        try:
            with files.opened(path, self.config[subcommand].get("weights_only"), None) as saved:
                outline = {"hyper_parameters": saved.contents.get("hyper_parameters", {})}
        except CheckpointError:  # the Trainer reports it, when it loads the checkpoint
            return
        with NamedTemporaryFile() as file:
            torch.save(outline, file.name)
            self.config[subcommand]["ckpt_path"] = file.name
            stock(self)
        self.config[subcommand]["ckpt_path"] = path

    cli._parse_ckpt_path = parse_ckpt_path  # type: ignore[method-assign]


def _opening_directories(stock: Callable[..., object], load_directory: Callable[..., object]) -> Callable[..., object]:
    """`Model.load_from_checkpoint` opens only files."""

    @wraps(stock)
    def load(
        cls: type, checkpoint_path: object, /, map_location: object = None, *args: object, **kwargs: object
    ) -> object:
        if not isinstance(checkpoint_path, str | os.PathLike) or not serving.names_a_directory(checkpoint_path):
            return stock(cls, checkpoint_path, map_location, *args, **kwargs)

        def build(file: IO[bytes]) -> object:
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
    def init_ckpt_dir(callback: ModelCheckpoint, dirpath: str | os.PathLike | None, filename: str | None) -> None:
        try:
            stock(callback, dirpath, filename)
        except (TypeError, ValueError):
            if not isinstance(dirpath, str) or local_path(dirpath) is not None:
                raise
            fsspec.get_filesystem_class(split_protocol(dirpath)[0])  # no option helps a mistyped protocol
            stock(callback, None, filename)
            callback.dirpath = dirpath

    return init_ckpt_dir
