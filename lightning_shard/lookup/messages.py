"""What a round's messages hold, and how both ends know their sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.request_headers import RouteSizes
from lightning_shard.lookup.routed_ids import KINDS, RoutedIds, RouteKind
from lightning_shard.store.base import FoundSlots, RowStore
from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.tensors.arrays import bag_of_each, offsets_of
from lightning_shard.tensors.grouping import KeyOrder


def row_dtype(store: RowStore, wire_dtype: torch.dtype | None) -> torch.dtype:
    """In which the store's rows travel."""
    if wire_dtype is not None and store.kind.dtype.itemsize > 2:
        return wire_dtype
    return store.kind.dtype


def gradient_dtype(store: RowStore, wire_dtype: torch.dtype | None) -> torch.dtype:
    """In which their gradients travel."""
    if wire_dtype is None:
        return store.kind.dtype
    # Gradients of a mean loss underflow in fp16, and scaled ones overflow. bf16 is as small and does neither.
    return row_dtype(store, torch.bfloat16)


def label_routes(routes: Sequence[RoutedIds], stores: Sequence[RowStore]) -> dict[int, RoutedIds]:
    """The routes that are not empty, by a number that means the same on every rank. Messages are in its order."""
    store_numbers = {store: number for number, store in enumerate(stores)}
    labelled = {}
    for route in routes:
        if any(route.row_counts):
            labelled[store_numbers[route.store] * len(KINDS) + route.kind.code] = route
    return dict(sorted(labelled.items()))


def route_sizes(routes: Mapping[int, RoutedIds]) -> list[RouteSizes]:
    return [RouteSizes(label, route.key_counts, route.row_counts) for label, route in routes.items()]


@dataclass
class ServedRoute:
    """The owner's view of all ranks' routes with one label."""

    store: RowStore
    kind: RouteKind
    key_counts: list[int]  # from each rank
    row_counts: list[int]  # for each rank

    # What has arrived, with the ranks' parts end to end:
    slots: Tensor | None = None  # [keys]
    lengths: Tensor | None = None  # [rows]: of the bags, if this rank is to sum them
    per_sample_weights: Tensor | None = None  # [keys]
    table_keys: Tensor | None = None  # [keys, 2]: see `RoutedIds.table_keys`. `slots` then has their buckets

    # What is kept for the gradients:
    order: KeyOrder | None = None  # of `slots`
    found: FoundSlots | None = None  # for `table_keys`

    @staticmethod
    def of_own(route: RoutedIds) -> ServedRoute:
        """On the only rank, where keys are slots."""
        sizes = route.key_counts, route.row_counts
        return ServedRoute(
            route.store, route.kind, *sizes, route.keys, route.sent_lengths, route.sent_weights, route.table_keys
        )

    def answer(self) -> Tensor:
        """[rows, width]: the rows that were asked for, or the sums of their bags."""
        assert self.slots is not None
        if self.table_keys is not None:
            assert self.store.index is not None
            rows, self.found = self.store.index.read(self.store, self.slots, self.table_keys[:, 0].contiguous())
            return rows
        offsets = None if self.lengths is None else offsets_of(self.lengths)
        return self.store.read_rows(self.slots, offsets, self.per_sample_weights)

    def sort_slots(self) -> None:
        """Sort them for the gradients that will come, if the kernel can use that order."""
        assert self.slots is not None
        if self.kind.differentiable and not self.kind.by_key and self.store.kernel.sums_like_torch:
            self.order = self.store.kernel.sort(self.slots, self.store.layout.stride)

    def pass_to_index(self, gradients: Tensor) -> None:
        """For the gradients of a lookup by key, whose keys may have no slots yet."""
        assert self.slots is not None and self.table_keys is not None and self.store.index is not None
        keys, counts = self.table_keys.T.contiguous()
        self.store.index.add_gradients(self.slots, keys, counts, gradients, self.found)

    def row_gradients(self, gradients: Tensor) -> RowGradients:
        """What each slot gains, from the gradient of this route's `answer`."""
        assert self.slots is not None
        bag_of_slot = None if self.lengths is None else bag_of_each(self.lengths, sum(self.key_counts))
        return RowGradients(self.slots, gradients, bag_of_slot, self.per_sample_weights, self.order)


def served_routes(asked: Sequence[RouteSizes], stores: Sequence[RowStore]) -> dict[int, ServedRoute]:
    """What this rank is asked, by label."""
    requests = {}
    for label, key_counts, row_counts in asked:
        store_number, kind_code = divmod(label, len(KINDS))
        requests[label] = ServedRoute(stores[store_number], KINDS[kind_code], key_counts, row_counts)
    return requests


class Message:
    """One all-to-all, put together from tensors that are each split by rank along their first dimension.

    A rank calls `put` for what it sends and `expect` for what it gets, then `send`, and then `take` for each `expect`.
    """

    def __init__(self, channel: Channel, what: str) -> None:
        self._channel = channel
        self._what = what
        self._outgoing: list[tuple[Tensor, list[int]]] = []
        self._expected: list[tuple[wire.TensorSpec, list[int]]] = []
        self._arrived: Iterator[Tensor] = iter(())

    def put(self, tensor: Tensor, counts: list[int]) -> None:
        self._outgoing.append((tensor, counts))

    def expect(self, counts: list[int], dtype: torch.dtype, *width: int) -> None:
        self._expected.append((wire.TensorSpec((sum(counts), *width), dtype), counts))

    def put_keys(self, route: RoutedIds) -> None:
        self.put(route.keys.to(route.store.layout.key_dtype), route.key_counts)
        if route.table_keys is not None:
            self.put(route.table_keys, route.key_counts)
        if route.sent_lengths is not None:
            self.put(route.sent_lengths.int(), route.row_counts)
        if route.sent_weights is not None:
            self.put(route.sent_weights, route.key_counts)

    def expect_keys(self, served: ServedRoute) -> None:
        self.expect(served.key_counts, served.store.layout.key_dtype)
        if served.kind.by_key:
            self.expect(served.key_counts, torch.int64, 2)
        if served.kind.pooled:
            self.expect(served.row_counts, torch.int32)
            if served.kind.weighted:
                self.expect(served.key_counts, served.store.kind.dtype)

    def send(self, meanwhile: Callable[[], None] | None = None) -> None:
        """The collective. Afterwards `take` gives what was expected, in the same order."""
        arrived = wire.all_to_all_split(self._channel, self._what, self._outgoing, self._expected, meanwhile)
        self._arrived = iter(arrived)
        self._outgoing = []

    def take(self) -> Tensor:
        return next(self._arrived)

    def take_keys(self, served: ServedRoute) -> None:
        first_key = self._channel.mesh.rank * served.store.layout.stride  # that of this rank's slot 0
        served.slots = self.take().to(torch.int64, copy=True)
        if first_key:
            served.slots -= first_key
        if served.kind.by_key:
            served.table_keys = self.take()
        if served.kind.pooled:
            served.lengths = self.take().long()
            if served.kind.weighted:
                served.per_sample_weights = self.take()
