"""What a round's messages hold, and how both ends know their sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_shard.tables import wire
from lightning_shard.tables.arrays import Groups, bag_of_each, starts_of
from lightning_shard.tables.banks import Bank
from lightning_shard.tables.channel import Channel
from lightning_shard.tables.gradients import Contribution
from lightning_shard.tables.headers import Words
from lightning_shard.tables.routing import Kind, Parcel

_KINDS = 1 << len(Kind._fields)


def row_dtype(bank: Bank, wire_dtype: torch.dtype | None) -> torch.dtype:
    return wire_dtype if wire_dtype and bank.kind.dtype.itemsize > 2 else bank.kind.dtype


def gradient_dtype(bank: Bank, wire_dtype: torch.dtype | None) -> torch.dtype:
    # Gradients of a mean loss underflow in fp16, and scaled ones overflow. bf16 is as small and does neither.
    return row_dtype(bank, wire_dtype and torch.bfloat16)


def label_parcels(parcels: Sequence[Parcel], banks: Sequence[Bank]) -> dict[int, Parcel]:
    """The parcels that are not empty, by a number that means the same on every rank. Messages are in its order."""
    numbers = {bank: number for number, bank in enumerate(banks)}
    labelled = {
        numbers[parcel.bank] * _KINDS + parcel.kind.code: parcel for parcel in parcels if any(parcel.row_counts)
    }
    return dict(sorted(labelled.items()))


def describe(parcels: Mapping[int, Parcel], rank: int) -> list[int]:
    """Header words for `rank`: label, keys and rows of each parcel that has something for it."""
    return [
        word
        for label, parcel in parcels.items()
        if parcel.row_counts[rank]
        for word in (label, parcel.key_counts[rank], parcel.row_counts[rank])
    ]


@dataclass
class Request:
    """The owner's view of all ranks' parcels with one label."""

    bank: Bank
    kind: Kind
    key_counts: list[int]
    row_counts: list[int]
    slots: Tensor | None = None
    lengths: Tensor | None = None
    factors: Tensor | None = None
    groups: Groups | None = None

    def answer(self) -> Tensor:
        assert self.slots is not None
        return self.bank.read(self.slots, None if self.lengths is None else starts_of(self.lengths), self.factors)

    def prepare(self) -> None:
        """Sort the slots early, while a message travels, for the gradients that will come."""
        assert self.slots is not None
        if self.kind.differentiable:
            self.groups = Groups(self.slots, self.bank.stride)

    def contribution(self, gradients: Tensor) -> Contribution:
        assert self.slots is not None
        return Contribution(self.slots, gradients, self._sources, self.factors, self.groups)

    @cached_property
    def _sources(self) -> Tensor | None:
        return None if self.lengths is None else bag_of_each(self.lengths, sum(self.key_counts))


def read_requests(heard: Words, banks: Sequence[Bank]) -> dict[int, Request]:
    requests: dict[int, Request] = {}
    for rank, words in enumerate(heard):
        for label, keys, rows in zip(words[0::3], words[1::3], words[2::3], strict=True):
            if label not in requests:
                bank, kind = banks[label // _KINDS], Kind.from_code(label % _KINDS)
                requests[label] = Request(bank, kind, [0] * len(heard), [0] * len(heard))
            requests[label].key_counts[rank], requests[label].row_counts[rank] = keys, rows
    return dict(sorted(requests.items()))


class Letter:
    """One all-to-all, put together from tensors that are each split by rank along their first dimension."""

    def __init__(self, channel: Channel, what: str) -> None:
        self._channel, self._what = channel, what
        self._outgoing: list[tuple[Tensor, list[int]]] = []
        self._expected: list[tuple[wire.Expected, list[int]]] = []

    def put(self, tensor: Tensor, counts: list[int]) -> None:
        self._outgoing.append((tensor, counts))

    def expect(self, counts: list[int], dtype: torch.dtype, *width: int) -> None:
        self._expected.append((wire.Expected((sum(counts), *width), dtype), counts))

    def put_keys(self, parcel: Parcel) -> None:
        self.put(parcel.keys.to(parcel.bank.key_dtype), parcel.key_counts)
        if parcel.sent_lengths is not None:
            self.put(parcel.sent_lengths.int(), parcel.row_counts)
        if parcel.sent_factors is not None:
            self.put(parcel.sent_factors, parcel.key_counts)

    def expect_keys(self, request: Request) -> None:
        self.expect(request.key_counts, request.bank.key_dtype)
        if request.kind.pooled:
            self.expect(request.row_counts, torch.int32)
            if request.kind.weighted:
                self.expect(request.key_counts, request.bank.kind.dtype)

    def send(self, meanwhile: Callable[[], None] | None = None) -> None:
        """The collective. Afterwards `take` gives what was expected, in the same order."""
        self._arrived = iter(wire.deal(self._channel, self._what, self._outgoing, self._expected, meanwhile))
        self._outgoing = []

    def take(self) -> Tensor:
        return next(self._arrived)

    def take_keys(self, request: Request) -> None:
        request.slots = self.take().long() - self._channel.rank * request.bank.stride
        if request.kind.pooled:
            request.lengths = self.take().long()
            if request.kind.weighted:
                request.factors = self.take()
