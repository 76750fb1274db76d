"""Lightning is installed twice, as `lightning.pytorch` and as `pytorch_lightning`, and the two share no class.

Note [Two Lightning packages]
Whatever extends a Lightning class is a mixin, which `strategy.py`, `callbacks/` and `pytorch_lightning.py` put on
their package's class. A class that is compared, built or patched comes from `package_of`. Importing from `lightning`
is right only for annotations, plain functions and enums, whose members compare by value.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from operator import attrgetter
from typing import Any

from lightning.pytorch import Callback, Trainer


@dataclass(frozen=True)
class Package:
    name: str
    fabric: str  # the name of its copy of Fabric
    ours: str  # the module that has the strategy and the callbacks for it

    def get(self, path: str) -> Any:
        """A name by its path in the package, such as "plugins.Precision"."""
        return attrgetter(path)(import_module(self.name))

    def get_from_fabric(self, path: str) -> Any:
        return attrgetter(path)(import_module(self.fabric))

    def import_line(self, thing: object) -> str:
        """How to import this package's twin of our class that `thing` is an instance of."""
        name = next(kind.__name__ for kind in type(thing).__mro__ if kind.__module__.startswith("lightning_shard."))
        return f"`from {self.ours} import {name}`"


PACKAGES = (
    Package("lightning.pytorch", "lightning.fabric", "lightning_shard"),
    Package("pytorch_lightning", "lightning_fabric", "lightning_shard.pytorch_lightning"),
)


def package_of(thing: object) -> Package:
    """The package of a Trainer, or of a strategy, module, callback or plugin."""
    return _package_of_class(type(thing))


def _package_of_class(own: type) -> Package:
    for kind in own.__mro__:
        for package in PACKAGES:
            if kind.__module__.startswith(f"{package.name}."):
                return package
    raise TypeError(f"{own.__name__} extends no class of lightning.pytorch or pytorch_lightning")


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]  # a connector sets it, and Trainer does not declare it


def is_stock(thing: object, method: str) -> bool:
    """Whether its class has left a method, such as "LightningModule.backward", as Lightning wrote it."""
    kind: type = type(thing)
    name, stock = _stock(kind, method)
    return getattr(kind, name) is stock


@lru_cache(maxsize=64)
def _stock(kind: type, method: str) -> tuple[str, object]:
    """The method's name, and Lightning's own function."""
    return method.rpartition(".")[2], _package_of_class(kind).get(method)
