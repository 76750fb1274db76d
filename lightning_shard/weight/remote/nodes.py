"""Expressions over whole tables.

Note [A row of an expression reads one row of each leaf]
Row `i` of a node depends only on row `i` of its children, shifted by any `Rows` between. So any rank can evaluate any
rows of an expression from the same rows of its leaves, and nothing needs a whole table.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from lightning_shard.store.source import Source
from lightning_shard.store.table import Table


class Local:
    """A value that stays with the rank that asks. Only its `digest` travels with the request."""

    def __init__(self, value: Any, digest: int = 0) -> None:
        self.value = value  # None on the other ranks
        self.digest = digest
        self.holders: Sequence[int] = ()  # the ranks that have it, set when the request is served

    def __reduce__(self) -> tuple[type[Local], tuple[None, int]]:
        return Local, (None, self.digest)


@dataclass(frozen=True, eq=False)
class Node:
    """An expression whose value is a tensor of this shape and dtype."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def __getstate__(self) -> dict[str, object]:
        """Without cached properties, so that equal expressions have equal pickles."""
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @property
    def children(self) -> Sequence[Node]:
        return ()

    @property
    def width(self) -> int:
        """The elements in a row."""
        return math.prod(self.shape[1:])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def depth(self) -> int:
        return 1 + max((child.depth for child in self.children), default=0)

    @cached_property
    def uses(self) -> dict[Hashable, Use]:
        """Each leaf, once for each row shift at which it is read."""
        merged: dict[Hashable, Use] = {}
        for use in self._uses():
            if use.is_tracked or use.key not in merged:
                merged[use.key] = use
        return merged

    def _uses(self) -> Iterator[Use]:
        for child in self.children:
            yield from child.uses.values()

    @property
    def is_differentiable(self) -> bool:
        return any(use.is_tracked for use in self.uses.values())

    @cached_property
    def is_separable(self) -> bool:
        """Whether each column also depends only on the same column of the leaves."""
        return all(child.is_separable for child in self.children)


class Use(NamedTuple):
    """One place where an expression reads a leaf."""

    leaf: Leaf
    shift: int  # row `i` of the expression reads row `i + shift` of the leaf
    is_tracked: bool  # gradients flow to the leaf

    @property
    def key(self) -> Hashable:
        return self.leaf.key, self.shift


@dataclass(frozen=True, eq=False)
class Leaf(Node):
    @property
    def key(self) -> Hashable:
        """Equal for leaves that stand for the same values."""
        return id(self)

    @property
    def gradient_to(self) -> str | None:
        """The table that its gradient belongs to."""
        return None

    @property
    def uses(self) -> dict[Hashable, Use]:  # a cache would be a cycle, and delay the leaf's release
        return {(self.key, 0): Use(self, 0, self.gradient_to is not None)}

    @property
    def is_separable(self) -> bool:
        return len(self.shape) == 2


@dataclass(frozen=True, eq=False)
class TableLeaf(Leaf):
    """An array that changes over time, and can be written to."""

    table: str

    @property
    def key(self) -> Hashable:
        return type(self).__name__, self.table

    @classmethod
    def key_of(cls, table: Table) -> Hashable:
        """The `key` of the table's weight or gradient."""
        return cls.__name__, table.name


class Weight(TableLeaf):
    @classmethod
    def of(cls, table: Table) -> Weight:
        return cls((table.rows, table.cols), table.dtype, table.name)

    @property
    def gradient_to(self) -> str:
        return self.table


class Gradient(TableLeaf):
    @classmethod
    def of(cls, table: Table) -> Gradient:
        return cls((table.rows, table.cols), table.held_dtype, table.name)


@dataclass(frozen=True, eq=False)
class OptimizerState(TableLeaf):
    """An array that an optimizer keeps for a table."""

    number: int
    lease: Local  # the ranks free their shards once no rank has this

    @property
    def key(self) -> Hashable:
        return "OptimizerState", self.number


@dataclass(frozen=True, eq=False)
class Bookkeeping(TableLeaf):
    """One of a keyed table's arrays with a value for each slot."""

    name: str

    @property
    def key(self) -> Hashable:
        return "Bookkeeping", self.table, self.name


def is_table_leaf(leaf: Leaf) -> bool:
    return isinstance(leaf, TableLeaf)


def is_gradient(leaf: Leaf) -> bool:
    """Whether a backward pass changes it."""
    return isinstance(leaf, Gradient)


def is_stepped(leaf: Leaf) -> bool:
    """Whether an optimizer's step changes it."""
    return isinstance(leaf, Weight | OptimizerState | Bookkeeping)


LeafTest = Callable[[Leaf], bool]


@dataclass(frozen=True, eq=False)
class Stored(Leaf):
    """An expression that has been evaluated, and is held in shards. It never changes."""

    number: int
    lease: Local  # the ranks free their shards once no rank has this
    snapshot_of: str | None = None  # the table whose earlier weight it is, if gradients still flow there

    @property
    def key(self) -> Hashable:
        return self.number, self.snapshot_of

    @property
    def gradient_to(self) -> str | None:
        return self.snapshot_of


@dataclass(frozen=True, eq=False)
class Operand(Leaf):
    """An ordinary tensor with as many rows as the expression."""

    tensor: Local


@dataclass(frozen=True, eq=False)
class Generated(Leaf):
    """Values that any rank can make."""

    source: Source


@runtime_checkable
class RowSource(Source, Protocol):
    """A source that can also give scattered rows."""

    def select(self, ids: Tensor, leaf: Leaf) -> Tensor: ...


@dataclass(frozen=True)
class Constant:
    value: bool | int | float

    def read_into(self, target: Tensor, rows: range, cols: range) -> None:
        target.fill_(self.value)

    def select(self, ids: Tensor, leaf: Leaf) -> Tensor:
        return torch.full((len(ids), *leaf.shape[1:]), self.value, dtype=leaf.dtype, device=ids.device)


@dataclass(frozen=True)
class RowNumbers:
    """Row `i` holds the number `i`."""

    def read_into(self, target: Tensor, rows: range, cols: range) -> None:
        target.copy_(torch.arange(rows.start, rows.stop, device=target.device)[:, None])

    def select(self, ids: Tensor, leaf: Leaf) -> Tensor:
        return ids


@dataclass(frozen=True, eq=False)
class Map(Node):
    """A function of nodes and of small values, applied to some rows at a time."""

    function: Callable[..., Tensor]
    args: tuple[object, ...]
    kwargs: dict[str, object] = field(default_factory=dict)
    is_pointwise: bool = False

    @property
    def children(self) -> Sequence[Node]:
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, Node)]

    @cached_property
    def is_separable(self) -> bool:
        return self.is_pointwise and all(
            child.is_separable and (child.shape == self.shape or isinstance(child, Operand)) for child in self.children
        )


@dataclass(frozen=True, eq=False)
class Rows(Node):
    """Consecutive rows of another node."""

    node: Node
    start: int

    @property
    def children(self) -> Sequence[Node]:
        return (self.node,)

    def _uses(self) -> Iterator[Use]:
        return (use._replace(shift=use.shift + self.start) for use in self.node.uses.values())


@dataclass(frozen=True, eq=False)
class Detached(Node):
    """Another node's values, without its gradient."""

    node: Node

    @property
    def children(self) -> Sequence[Node]:
        return (self.node,)

    def _uses(self) -> Iterator[Use]:
        return (use._replace(is_tracked=False) for use in self.node.uses.values())


def rows_of(node: Node, rows: range) -> Node:
    if len(rows) == node.shape[0]:
        return node
    return Rows((len(rows), *node.shape[1:]), node.dtype, node, rows.start)


def detached(node: Node) -> Node:
    return Detached(node.shape, node.dtype, node) if node.is_differentiable else node


def tracking_only(node: Node, tables: Collection[str]) -> Node:
    """`node`, with no gradient for any other table."""
    tracked = {use.leaf.key: use.leaf for use in node.uses.values() if use.is_tracked}
    for key, leaf in tracked.items():
        if leaf.gradient_to not in tables:
            node = substitute(node, key, detached(leaf))
    return node


def bare_leaf(node: Node) -> Leaf | None:
    """The node itself if it is a leaf, detached or not. None for any other expression."""
    if isinstance(node, Detached):
        node = node.node
    return node if isinstance(node, Leaf) else None


def evaluate(node: Node, leaves: dict[Hashable, Tensor], cols: range | None = None) -> Tensor:
    """Some rows of `node`, from those rows of its `uses`. With `cols`, only those columns of a separable node."""
    return _evaluate(node, 0, dict(leaves), cols)


def _evaluate(node: Node, shift: int, known: dict[Hashable, Tensor], cols: range | None) -> Tensor:
    """`known` has the leaves' rows, and collects the results of subexpressions so that each is computed once."""
    if isinstance(node, Leaf):
        return known[node.key, shift]
    if isinstance(node, Rows):
        return _evaluate(node.node, shift + node.start, known, cols)
    if isinstance(node, Detached):
        return _evaluate(node.node, shift, known, cols).detach()
    assert isinstance(node, Map)

    def argument(value: object) -> object:
        if isinstance(value, Node):
            return _evaluate(value, shift, known, cols)
        if cols is not None and isinstance(value, Tensor) and value.dim() and value.shape[-1] > 1:
            return value[..., cols.start : cols.stop]  # a small operand with a value for each column
        return value

    if (node, shift) not in known:
        kwargs = {name: argument(value) for name, value in node.kwargs.items()}
        known[node, shift] = node.function(*map(argument, node.args), **kwargs).to(node.dtype)
    return known[node, shift]


def substitute(node: Node, key: Hashable, leaf: Node) -> Node:
    """`node`, with `leaf` in the place of the leaves that have this key."""
    return _substitute(node, key, leaf, {})


def _substitute(node: Node, key: Hashable, leaf: Node, done: dict[Node, Node]) -> Node:
    if isinstance(node, Leaf):
        return leaf if node.key == key else node
    if node in done:
        return done[node]

    def argument(value: object) -> object:
        return _substitute(value, key, leaf, done) if isinstance(value, Node) else value

    if isinstance(node, Map):
        kwargs = {name: argument(value) for name, value in node.kwargs.items()}
        done[node] = replace(node, args=tuple(map(argument, node.args)), kwargs=kwargs)
    else:
        assert isinstance(node, Rows | Detached)
        done[node] = replace(node, node=_substitute(node.node, key, leaf, done))
    return done[node]
