"""One backward pass's gradients on their way to the stores. See Note [Gradients wait in `.grad`].

Those of sharded tables go to the rows' owners, along the forward pass's routing. Those of replicated tables take the
other path, in `replica_gradients.py`. One header serves both.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lightning_shard import compat
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.encoding import decode, encode
from lightning_shard.comm.headers import Contents
from lightning_shard.comm.request_headers import RouteSizes, decode_routes, encode_routes
from lightning_shard.compat import plain_torch_functions, profiler_label
from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.messages import Message, gradient_dtype, label_routes, route_sizes, served_routes
from lightning_shard.lookup.replica_gradients import ReplicaGradients
from lightning_shard.lookup.round import SavedRouting
from lightning_shard.lookup.routed_ids import RoutedIds
from lightning_shard.lookup.routing import route_ids
from lightning_shard.lookup.uses import TableUses, UsedTables
from lightning_shard.store.base import RowStore
from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.table import Table
from lightning_shard.store.unsummed import UnsummedGradients

_WHAT = "the tables' gradients"


class GradientHeader(NamedTuple):
    """The ranks' headers are combined by a bitwise or."""

    has_new_routes: bool  # the lookups with gradients are not just the last round's, so all keys travel again
    has_direct_gradients: bool  # this rank has also computed with a table's `weight`
    uses: Sequence[int]  # see `TableUses.encode`


class _Announced(NamedTuple):
    """What the ranks have said of their gradients."""

    union: GradientHeader
    replica_sizes: ArrayLike  # [ranks, tables]: see `ReplicaGradients.sizes`
    routes: Sequence[RouteSizes]  # that are to arrive here. They are given only if there are new ones


class ForwardRecord(NamedTuple):
    """What a backward pass needs of the engine."""

    channel: Channel
    stores: Sequence[RowStore]
    wire_dtype: torch.dtype | None
    uses: TableUses
    unsummed: UnsummedGradients
    last_round: SavedRouting


class Delivered(NamedTuple):
    """What all ranks know once the gradients have arrived."""

    used_by_key: list[Table]
    has_direct_gradients: bool  # on any rank


class BackwardPass:
    """It has three stages: `record` for each lookup, `_pack` when autograd ends, and `send`."""

    def __init__(
        self,
        forward: ForwardRecord,
        replicas: ReplicaGradients,
        is_one_pass: bool,
        collect_direct_gradients: Callable[[], bool],
    ) -> None:
        """`is_one_pass` says that autograd runs just once. `collect_direct_gradients` is called when it has ended."""
        self._forward = forward
        self._channel = forward.channel
        self._replicas = replicas
        self.is_one_pass = is_one_pass
        self._collect_direct_gradients = collect_direct_gradients
        self._recorded: dict[Lookup, Tensor] = {}  # [bags, cols] for each lookup in a sharded table
        self._routes: dict[int, RoutedIds] = {}  # by label
        self._rows: list[Tensor] | None = None  # each route's gradients, ready to travel

    def record(self, lookup: Lookup, gradient: Tensor) -> None:
        recorded = self._replicas.recorded if lookup.table.replicated else self._recorded
        if lookup in recorded:
            gradient = gradient + recorded[lookup]
        recorded[lookup] = gradient
        self._rows = None

    def pack_after_autograd(self, _: object) -> None:
        """A hook on the loss's node.

        The sums must be made before DDP's last callback, which writes to dense gradients that may alias recorded ones.
        """
        compat.after_backward(self._pack_plainly)

    def _pack_plainly(self) -> None:
        with plain_torch_functions(), torch.no_grad():
            self._pack()

    def _pack(self) -> None:
        """Sum the recorded gradients into one row for each row that was fetched."""
        forward = self._forward
        with profiler_label("sum_gradients"):
            if self._recorded.keys() == set(forward.last_round.lookups):
                self._routes = forward.last_round.routes
            else:
                self._routes = label_routes(route_ids(list(self._recorded)), forward.stores)
            if self._replicas.recorded:
                self._replicas.sum_recorded()
            self._rows = [
                route.reduce(self._recorded).to(gradient_dtype(route.store, forward.wire_dtype))
                for route in self._routes.values()
            ]

    def _announce(self) -> _Announced:
        """A collective: the exchange of headers."""
        has_new_routes = self._routes is not self._forward.last_round.routes
        own = GradientHeader(
            has_new_routes, self._collect_direct_gradients(), self._forward.uses.encode(self._recorded)
        )
        replica_sizes = self._replicas.sizes()
        routes = route_sizes(self._routes)
        if self._channel.mesh.size == 1:
            return _Announced(own, [replica_sizes], routes)

        header = encode(own)
        shared = header + replica_sizes
        words = self._channel.all_to_all_words(_WHAT, Contents(shared, encode_routes(routes)))
        union = decode(GradientHeader, np.bitwise_or.reduce(words[:, : len(header)]).tolist())
        arriving = decode_routes(words[:, len(shared) :]) if union.has_new_routes else []
        return _Announced(union, words[:, len(header) : len(shared)], arriving)

    def send(self) -> Delivered:
        """A collective. Send the gradients to the rows' owners, and keep those that arrive for the optimizer."""
        with plain_torch_functions(), torch.no_grad():
            if self._rows is None:
                self._pack()
            announced = self._announce()
            used = self._forward.uses.decode(announced.union.uses)
            arrived = self._exchange(announced) if used.tables else {}
            with profiler_label("accumulate"):
                self._accumulate(used, arrived)
            tables = used.tables
            if self._replicas.tables:
                tables = tables + self._replicas.reduce(self._channel, np.asarray(announced.replica_sizes))
        for table in tables:
            table.gradient.mark_received()
        return Delivered(used.by_key, announced.union.has_direct_gradients)

    def _exchange(self, announced: _Announced) -> dict[RowStore, list[RowGradients]]:
        """The all-to-all. Returns the gradients for this rank's slots. Those for keys go to their store's index."""
        forward = self._forward
        # If every rank follows the last round, the owners still have the keys. Otherwise those travel again.
        with_keys = announced.union.has_new_routes
        if with_keys:
            requests = served_routes(announced.routes, forward.stores)
        else:
            requests = forward.last_round.requests

        message = Message(self._channel, _WHAT)
        assert self._rows is not None
        for route, rows in zip(self._routes.values(), self._rows, strict=True):
            if with_keys:
                message.put_keys(route)
            message.put(rows, route.row_counts)
        for request in requests.values():
            if with_keys:
                message.expect_keys(request)
            dtype = gradient_dtype(request.store, forward.wire_dtype)
            message.expect(request.row_counts, dtype, request.store.kind.width)
        with profiler_label("send_gradients"):
            message.send()
        self._recorded = {}
        self._rows = None

        arrived: dict[RowStore, list[RowGradients]] = {}
        for request in requests.values():
            if with_keys:
                message.take_keys(request)
            rows = message.take().to(request.store.kind.dtype)
            if request.kind.by_key:
                request.pass_to_index(rows)
            else:
                arrived.setdefault(request.store, []).append(request.row_gradients(rows))
        return arrived

    def _accumulate(self, used: UsedTables, arrived: dict[RowStore, list[RowGradients]]) -> None:
        unsummed = self._forward.unsummed
        unsummed.add_nothing(used.elsewhere)
        scale = 1 / self._channel.mesh.size  # the loss is the mean of the ranks' losses
        for store, tables in used.by_row.items():
            unsummed.add(store, tables, arrived.get(store, []), scale, has_padding=True)
