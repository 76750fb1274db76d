"""What differs between kinds of table, and the ordinary kind.

A new kind has a folder of its own, with a module class, a `Table` subclass for what concerns one table, and a
`TableKind` subclass for the rest. It is then listed in `lightning_shard/kinds.py`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from lightning_shard import deferred
from lightning_shard.nn.modules import MIXINS, ComputingWithWeight, Sharded
from lightning_shard.nn.patching import replacing
from lightning_shard.store.source import SavedArray
from lightning_shard.store.table import Table
from lightning_shard.store.unsummed import UnsummedGradients

ParameterGroup = Mapping[str, Any]  # one of an optimizer's `param_groups`, whose settings have any type


class StateHolder(Protocol):
    """An optimizer or, for sharded tables, what holds this rank's part of its state."""

    @property
    def state(self) -> Mapping[Tensor, Mapping[str, object]]: ...


class BackwardHooks(Protocol):
    """A kind's part in one backward pass, in the order of the calls. See `runtime/backward.py`."""

    def before_autograd(self) -> None: ...

    def after_lookups(self, used_by_key: Sequence[Table], ranks: int) -> None:
        """The lookups' gradients have arrived. `used_by_key` are the tables that some rank has looked up by key."""

    def before_direct_gradients(self) -> None:
        """Called only if some rank has computed with a table's `weight`."""

    def finish(self, earlier: dict[Table, Tensor | None]) -> None:
        """`earlier` has the gradients of the passes before, for the tables whose hooks must see this pass's alone."""


class TableKind:
    """`nn.Embedding` and `nn.EmbeddingBag`."""

    module_classes: tuple[type[nn.Module], ...] = (nn.Embedding, nn.EmbeddingBag)
    table_class = Table

    def mixin_for(self, plain_class: type[nn.Module], has_own_forward: bool) -> type[Sharded]:
        """What a module's class is combined with while its table is sharded."""
        if has_own_forward:
            return ComputingWithWeight
        return MIXINS.get(plain_class.forward, ComputingWithWeight)

    def check_shardable(self, modules: Mapping[str, nn.Module], obstacle: str | None) -> None:
        """Raise if the modules that share one weight cannot be trained. With an `obstacle` they are left to DDP."""

    @contextmanager
    def deferring_memory(self, draws: bool) -> Iterator[None]:
        """Inside it, the modules' constructors make deferred weights. For `draws`, see Note [Exact draws]."""
        constructor = partial(deferred.deferring_constructor, draws=draws)
        with replacing(nn.Embedding, "__init__", constructor), replacing(nn.EmbeddingBag, "__init__", constructor):
            yield

    def backward_hooks(self, tables: Sequence[Table], unsummed: UnsummedGradients) -> BackwardHooks | None:
        return None

    def before_step(self, groups: Mapping[Table, ParameterGroup], state: StateHolder) -> None:
        """For tables without fixed rows, just before an optimizer steps them. `groups` has their parameter groups."""

    def fit_saved_entries(self, module: nn.Module, name: str, state: dict[str, SavedArray]) -> None:
        """Give the entries of a plain module in `state` the module's own count of rows, if its kind can change that.

        The saved rows are only moved, so they may be of any width and dtype, such as quantized ones.
        """

    def check_saved_entries(self, module: nn.Module, name: str, state: Mapping[str, SavedArray]) -> None:
        """Raise, without changing the module, what loading these entries of the right shapes would raise."""


def kind_of(module_class: type[nn.Module], kinds: Sequence[TableKind]) -> TableKind | None:
    """None if such a module is no table."""
    return next((kind for kind in kinds if issubclass(module_class, kind.module_classes)), None)
