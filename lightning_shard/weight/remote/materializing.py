"""Evaluating the live expressions that read a table, before that table changes.

Note [Derived tensors are computed before their table is written]
An expression is evaluated when it is needed, but must give the values of when it was made. So every live one is in a
`LazyStorage`, and before a weight or gradient changes, the storages that read it are materialized: evaluated,
and stored in shards.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from lightning_shard.store.table import Table
from lightning_shard.weight.remote.arrays import Arrays
from lightning_shard.weight.remote.encoding import digest, encode
from lightning_shard.weight.remote.nodes import LeafTest, Node, Stored, TableLeaf, substitute
from lightning_shard.weight.remote.ordering import group_equal_requests
from lightning_shard.weight.remote.requests import Store
from lightning_shard.weight.remote.tiles import WHAT


class Reader(Protocol):
    """The holder of an expression that was derived from a table."""

    table: Table
    node: Node


class _Header(NamedTuple):
    digest: int  # of what this rank has to store
    released: Sequence[int]  # see `RequestHeader`


class _Replacement(NamedTuple):
    """What a stored array will take the place of: one leaf of a reader's expression or, with None, all of it."""

    reader: Reader
    leaf: TableLeaf | None

    def request(self) -> Store:
        if self.leaf is None:
            return Store.of(self.reader.node, self.reader.table.name)
        return Store.of(self.leaf, self.leaf.table)

    def apply(self, stored: Stored) -> None:
        if self.leaf is None:
            self.reader.node = stored
        else:
            snapshot = replace(stored, snapshot_of=self.leaf.gradient_to)
            self.reader.node = substitute(self.reader.node, self.leaf.key, snapshot)


def materialize(arrays: Arrays, readers: Iterable[Reader], is_changing: LeafTest) -> None:
    """A collective. Afterwards no rank's readers depend on the changing leaves. Ranks may have different readers."""
    requests: dict[bytes, Store] = {}
    waiting: dict[bytes, list[_Replacement]] = {}
    for reader in readers:
        for replacement in _replacements(reader, is_changing):
            request = replacement.request()
            body = encode(request)
            requests.setdefault(body, request)
            waiting.setdefault(body, []).append(replacement)

    bodies_by_rank = _exchange_requests(arrays, sorted(requests))
    shared = group_equal_requests(bodies_by_rank, requests, arrays.channel.mesh.device)
    for body, (request, askers) in shared.items():
        request.set_askers(askers)
        stored = request.run(arrays, askers)
        for replacement in waiting.get(body, ()):
            replacement.apply(stored)


def _replacements(reader: Reader, is_changing: LeafTest) -> list[_Replacement]:
    if not reader.node.is_differentiable:
        return [_Replacement(reader, None)]
    # Gradients may still flow through the expression, so it keeps its form and reads a copy of each changing leaf.
    leaves = {use.leaf.key: use.leaf for use in reader.node.uses.values()}
    return [_Replacement(reader, leaf) for leaf in leaves.values() if isinstance(leaf, TableLeaf) and is_changing(leaf)]


def _exchange_requests(arrays: Arrays, bodies: list[bytes]) -> dict[int, list[bytes]]:
    """A collective. Every rank's requests. It also frees the arrays that the ranks have released."""
    channel = arrays.channel
    released = list(arrays.released)
    headers = channel.all_gather_headers(WHAT, _Header(digest(*bodies), released))
    del arrays.released[: len(released)]
    for rank, header in enumerate(headers):
        arrays.release(rank, header.released)
    if len({header.digest for header in headers}) == 1:
        return dict.fromkeys(channel.mesh.ranks, bodies)
    return dict(enumerate(channel.all_gather_unannounced(WHAT, bodies)))
