"""What a round's messages hold, and how both ends know their sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.comm.asking import RouteSize
from lightning_shard.comm.channel import Channel
from lightning_shard.lookup.routed_ids import KINDS, RoutedIds, RouteKind
from lightning_shard.store.base import FoundSlots, RowStore
from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.tensors.arrays import bag_of_each, offsets_of
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.grouping import KeyOrder

_KINDS = len(KINDS)


def row_dtype(store: RowStore, wire_dtype: torch.dtype | None) -> torch.dtype:
    return wire_dtype if wire_dtype and store.kind.dtype.itemsize > 2 else store.kind.dtype


def gradient_dtype(store: RowStore, wire_dtype: torch.dtype | None) -> torch.dtype:
    # Gradients of a mean loss underflow in fp16, and scaled ones overflow. bf16 is as small and does neither.
    return row_dtype(store, wire_dtype and torch.bfloat16)


def label_routes(routes: Sequence[RoutedIds], stores: Sequence[RowStore]) -> dict[int, RoutedIds]:
    """The routes that are not empty, by a number that means the same on every rank. Messages are in its order."""
    numbers = {store: number for number, store in enumerate(stores)}
    labelled = {numbers[route.store] * _KINDS + route.kind.code: route for route in routes if any(route.row_counts)}
    return dict(sorted(labelled.items()))


def route_sizes(routes: Mapping[int, RoutedIds], rank: int) -> list[RouteSize]:
    """Of the routes that have something for `rank`."""
    return [
        RouteSize(label, route.key_counts[rank], route.row_counts[rank])
        for label, route in routes.items()
        if route.row_counts[rank]
    ]


@dataclass
class ServedRoute:
    """The owner's view of all ranks' routes with one label."""

    store: RowStore
    kind: RouteKind
    key_counts: list[int]
    row_counts: list[int]
    slots: Tensor | None = None
    lengths: Tensor | None = None
    per_sample_weights: Tensor | None = None
    order: KeyOrder | None = None
    keys: Tensor | None = None  # see `RoutedIds.sent_keys`. `slots` then has their buckets
    found: FoundSlots | None = None

    def answer(self) -> Tensor:
        assert self.slots is not None
        if self.keys is not None:
            assert self.store.index is not None
            rows, self.found = self.store.index.read(self.store, self.slots, self.keys[:, 0].contiguous())
            return rows
        return self.store.read_rows(
            self.slots, None if self.lengths is None else offsets_of(self.lengths), self.per_sample_weights
        )

    def prepare(self) -> None:
        """Sort the slots early, while a message travels, for the gradients that will come."""
        assert self.slots is not None
        if self.kind.differentiable and not self.kind.by_key and self.store.kernel.sums_like_torch:
            self.order = self.store.kernel.sort(self.slots, self.store.layout.stride)

    def pass_to_index(self, gradients: Tensor) -> None:
        """The gradients of a lookup by key, whose keys may have no slots yet."""
        assert self.slots is not None and self.keys is not None and self.store.index is not None
        keys, counts = self.keys.T.contiguous()
        self.store.index.add_gradients(self.slots, keys, counts, gradients, self.found)

    def contribution(self, gradients: Tensor) -> RowGradients:
        assert self.slots is not None
        return RowGradients(self.slots, gradients, self._sources, self.per_sample_weights, self.order)

    @cached_property
    def _sources(self) -> Tensor | None:
        return None if self.lengths is None else bag_of_each(self.lengths, sum(self.key_counts))


def read_requests(sizes_by_rank: Sequence[Sequence[RouteSize]], stores: Sequence[RowStore]) -> dict[int, ServedRoute]:
    """What this rank is asked, by label."""
    ranks = len(sizes_by_rank)
    requests: dict[int, ServedRoute] = {}
    for rank, sizes in enumerate(sizes_by_rank):
        for label, keys, rows in sizes:
            if label not in requests:
                store_number, kind_code = divmod(label, _KINDS)
                requests[label] = ServedRoute(stores[store_number], KINDS[kind_code], [0] * ranks, [0] * ranks)
            requests[label].key_counts[rank] = keys
            requests[label].row_counts[rank] = rows
    return dict(sorted(requests.items()))


class Message:
    """One all-to-all, put together from tensors that are each split by rank along their first dimension."""

    def __init__(self, channel: Channel, what: str) -> None:
        self._channel, self._what = channel, what
        self._outgoing: list[tuple[Tensor, list[int]]] = []
        self._expected: list[tuple[wire.TensorSpec, list[int]]] = []

    def put(self, tensor: Tensor, counts: list[int]) -> None:
        self._outgoing.append((tensor, counts))

    def expect(self, counts: list[int], dtype: torch.dtype, *width: int) -> None:
        self._expected.append((wire.TensorSpec((sum(counts), *width), dtype), counts))

    def put_keys(self, route: RoutedIds) -> None:
        self.put(route.keys.to(route.store.layout.key_dtype), route.key_counts)
        if route.sent_keys is not None:
            self.put(route.sent_keys, route.key_counts)
        if route.sent_lengths is not None:
            self.put(route.sent_lengths.int(), route.row_counts)
        if route.sent_weights is not None:
            self.put(route.sent_weights, route.key_counts)

    def expect_keys(self, request: ServedRoute) -> None:
        self.expect(request.key_counts, request.store.layout.key_dtype)
        if request.kind.by_key:
            self.expect(request.key_counts, torch.int64, 2)
        if request.kind.pooled:
            self.expect(request.row_counts, torch.int32)
            if request.kind.weighted:
                self.expect(request.key_counts, request.store.kind.dtype)

    def send(self, meanwhile: Callable[[], None] | None = None) -> None:
        """The collective. Afterwards `take` gives what was expected, in the same order."""
        self._arrived = iter(
            wire.all_to_all_split(self._channel, self._what, self._outgoing, self._expected, meanwhile)
        )
        self._outgoing = []

    def take(self) -> Tensor:
        return next(self._arrived)

    def take_keys(self, request: ServedRoute) -> None:
        keys, first = self.take(), self._channel.mesh.rank * request.store.layout.stride
        if takes_cpu_path(keys):  # in one pass
            request.slots = torch.from_numpy(np.subtract(keys.numpy(), first, dtype=np.int64))
        else:
            request.slots = keys.to(torch.int64, copy=True).sub_(first)
        if request.kind.by_key:
            request.keys = self.take()
        if request.kind.pooled:
            request.lengths = self.take().long()
            if request.kind.weighted:
                request.per_sample_weights = self.take()
