"""What a round's messages hold, and how both ends know their sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.headers import Words
from lightning_shard.keyed.index import Sightings
from lightning_shard.keyed.table import pending_in, read_keys
from lightning_shard.lookup.routed_ids import KINDS, RoutedIds, RouteKind
from lightning_shard.store.base import RowStore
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


def describe(routes: Mapping[int, RoutedIds], rank: int) -> list[int]:
    """Header words for `rank`: label, keys and rows of each route that has something for it."""
    return [
        word
        for label, route in routes.items()
        if route.row_counts[rank]
        for word in (label, route.key_counts[rank], route.row_counts[rank])
    ]


@dataclass
class Request:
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
    found: tuple[Tensor, list[int]] | None = None  # their slots, and the tables' clocks at the time

    def answer(self) -> Tensor:
        assert self.slots is not None
        if self.keys is not None:
            rows, slots = read_keys(self.store, self.slots, self.keys[:, 0].contiguous())
            self.found = slots, self._clocks()
            return rows
        return self.store.read_rows(
            self.slots, None if self.lengths is None else offsets_of(self.lengths), self.per_sample_weights
        )

    def prepare(self) -> None:
        """Sort the slots early, while a message travels, for the gradients that will come."""
        assert self.slots is not None
        if self.kind.differentiable and not self.kind.keyed and self.store.kernel.sums_like_torch:
            self.order = self.store.kernel.sort(self.slots, self.store.layout.stride)

    def _clocks(self) -> list[int]:
        return [table.history.clock for table in self.store.members]

    def sightings(self) -> Sightings:
        assert self.slots is not None and self.keys is not None
        keys, counts = self.keys.T.contiguous()
        slots, clocks = self.found or (self.slots, None)
        if clocks != self._clocks():  # the keys travelled again, or a step has come between
            slots = pending_in(self.store).index.find(self.slots, keys)
        return Sightings(self.slots, keys, counts, slots)

    def contribution(self, gradients: Tensor) -> RowGradients:
        assert self.slots is not None
        return RowGradients(self.slots, gradients, self._sources, self.per_sample_weights, self.order)

    @cached_property
    def _sources(self) -> Tensor | None:
        return None if self.lengths is None else bag_of_each(self.lengths, sum(self.key_counts))


def read_requests(heard: Words, stores: Sequence[RowStore]) -> dict[int, Request]:
    requests: dict[int, Request] = {}
    for rank, words in enumerate(heard):
        for label, keys, rows in zip(words[0::3], words[1::3], words[2::3], strict=True):
            if label not in requests:
                store, kind = stores[label // _KINDS], KINDS[label % _KINDS]
                requests[label] = Request(store, kind, [0] * len(heard), [0] * len(heard))
            requests[label].key_counts[rank], requests[label].row_counts[rank] = keys, rows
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

    def expect_keys(self, request: Request) -> None:
        self.expect(request.key_counts, request.store.layout.key_dtype)
        if request.kind.keyed:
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

    def send_or_mark(self, mark: bytes, is_marked: bool) -> bool:
        """`send`, on CPU. Returns whether any rank `is_marked`, which overwrites the start of what it sends to each."""
        for start in _starts(self._outgoing, len(mark)) if is_marked else ():
            start[:] = np.frombuffer(mark, dtype=np.uint8)
        self.send()
        arrived = list(self._arrived)
        self._arrived = iter(arrived)
        pieces = [(tensor, counts) for tensor, (_, counts) in zip(arrived, self._expected, strict=True)]
        return any(start.tobytes() == mark for start in _starts(pieces, len(mark)))

    def take(self) -> Tensor:
        return next(self._arrived)

    def take_keys(self, request: Request) -> None:
        keys, first = self.take(), self._channel.rank * request.store.layout.stride
        if takes_cpu_path(keys):  # in one pass
            request.slots = torch.from_numpy(np.subtract(keys.numpy(), first, dtype=np.int64))
        else:
            request.slots = keys.to(torch.int64, copy=True).sub_(first)
        if request.kind.keyed:
            request.keys = self.take()
        if request.kind.pooled:
            request.lengths = self.take().long()
            if request.kind.weighted:
                request.per_sample_weights = self.take()


def _starts(pieces: Sequence[tuple[Tensor, list[int]]], length: int) -> Iterator[np.ndarray]:
    """For each rank, the first bytes of the first matrix that has rows for it."""
    found: set[int] = set()
    for matrix, counts in pieces:
        data, row = matrix.view(torch.uint8).numpy() if matrix.numel() else None, 0
        for rank, count in enumerate(counts):
            if count and data is not None and rank not in found:
                found.add(rank)
                yield data[row : row + count].reshape(-1)[:length]
            row += count
