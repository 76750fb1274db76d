"""A round: queued lookups go out together, and every rank answers for the rows that it holds.

Its stages are `route`, `send_ids`, `serve` and `receive`. Between the first two the engine exchanges `headers`,
from which each owner learns the sizes of what it will be asked. A rank that asks nothing skips `route`. Lookups in
replicated stores have no other rank to ask, so their round is `route` and `read_replicas` alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_shard.comm.channel import Channel
from lightning_shard.comm.request_headers import RouteSizes
from lightning_shard.compat import profiler_label
from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.messages import Message, ServedRoute, label_routes, route_sizes, row_dtype, served_routes
from lightning_shard.lookup.routed_ids import RoutedIds
from lightning_shard.lookup.routing import route_ids
from lightning_shard.store.base import RowStore
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.waits import read_together


@dataclass
class SavedRouting:
    """The differentiable part of a round. If just those lookups get gradients, their keys need not travel again."""

    lookups: list[Lookup] = field(default_factory=list)
    routes: dict[int, RoutedIds] = field(default_factory=dict)
    requests: dict[int, ServedRoute] = field(default_factory=dict)


class Round:
    def __init__(self, channel: Channel, stores: Sequence[RowStore], wire_dtype: torch.dtype | None) -> None:
        self._channel = channel
        self._stores = stores
        self._wire_dtype = wire_dtype
        self._lookups: Sequence[Lookup] = ()
        self.routes: list[RoutedIds] = []
        self._outgoing: dict[int, RoutedIds] = {}  # the routes that travel, by label
        self._served: dict[int, ServedRoute] = {}  # what this rank is asked, by label
        self._reply = Message(channel, "the rows of a lookup")

    def route(self, lookups: Sequence[Lookup]) -> None:
        """Check, de-duplicate and group the ids by owner. Raises on a bad id, before anything has been sent."""
        with profiler_label("route"):
            self._lookups = lookups
            self.routes = route_ids(lookups)
            sharded = [route for route in self.routes if not route.store.kind.replicated]
            self._outgoing = label_routes(sharded, self._stores)

    def headers(self) -> list[RouteSizes]:
        """What this rank asks of the owners."""
        return route_sizes(self._outgoing)

    def send_ids(self, received: Sequence[RouteSizes]) -> None:
        """A collective. `received` has what the ranks ask of this one."""
        self._served = served_routes(received, self._stores)
        with profiler_label("send_ids"):
            message = Message(self._channel, "the ids of a lookup")
            for route in self._outgoing.values():
                message.put_keys(route)
            for request in self._served.values():
                message.expect_keys(request)
            message.send()
            for request in self._served.values():
                message.take_keys(request)

    def keep_ids(self) -> None:
        """In the place of `send_ids`, on the only rank."""
        self._served = {label: ServedRoute.of_own(route) for label, route in self._outgoing.items()}

    def serve(self) -> int:
        """A collective: read the rows that were asked for, and send them back. Returns their count."""
        requests = self._served.values()
        with profiler_label("read_rows"):
            if not takes_cpu_path(self._channel.mesh.device):
                self._stage_cached_rows()
            for request in requests:
                rows = request.answer().to(row_dtype(request.store, self._wire_dtype))
                self._reply.put(rows, request.row_counts)
        with profiler_label("send_rows"):
            for route in self._outgoing.values():
                self._reply.expect(route.row_counts, row_dtype(route.store, self._wire_dtype), route.store.kind.width)
            self._reply.send(meanwhile=self._sort_for_backward)
        return sum([sum(request.key_counts) for request in requests])

    def _stage_cached_rows(self) -> None:
        """Have the stores with a cache bring in the rows that are asked for, sharing their waits for the device."""
        slots_by_store: dict[RowStore, list[Tensor]] = {}
        for request in self._served.values():
            if request.slots is not None and not request.kind.by_key:
                slots_by_store.setdefault(request.store, []).append(request.slots)
        read_together(store.stage(slots) for store, slots in slots_by_store.items())

    def _sort_for_backward(self) -> None:
        trained = [request for request in self._served.values() if request.kind.differentiable]
        stores = [request.store for request in trained]
        for request in trained:
            if stores.count(request.store) == 1:  # several requests' gradients for one store are sorted together, later
                request.sort_slots()

    def receive(self) -> dict[RoutedIds, Tensor]:
        """The owners' answers for each route in a sharded store."""
        arrived = {route: self._reply.take().to(route.store.kind.dtype) for route in self._outgoing.values()}
        answers = {}
        for route in self.routes:
            if route in arrived:
                answers[route] = arrived[route]
            elif not route.store.kind.replicated:  # it has no keys, so it did not travel
                answers[route] = route.store.read_rows(route.keys)
        return answers

    def read_replicas(self) -> dict[RoutedIds, Tensor]:
        return {route: route.store.read_rows(route.keys) for route in self.routes if route.store.kind.replicated}

    def saved_routing(self) -> SavedRouting:
        return SavedRouting(
            [lookup for lookup in self._lookups if lookup.differentiable and not lookup.table.replicated],
            {label: route for label, route in self._outgoing.items() if route.kind.differentiable},
            {label: request for label, request in self._served.items() if request.kind.differentiable},
        )
