"""Taking one backward pass's gradients to the tables' owners. See Note [Gradients wait in `.grad`]."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from lightning_shard.internals import phase
from lightning_shard.tables.banks import Bank, by_bank
from lightning_shard.tables.channel import Channel
from lightning_shard.tables.gradients import Contribution, add_nothing, add_rows, sum_rows, without_padding
from lightning_shard.tables.headers import Words
from lightning_shard.tables.lookups import Lookup
from lightning_shard.tables.messages import Letter, Request, describe, gradient_dtype, label_parcels, read_requests
from lightning_shard.tables.replica_gradients import ReplicaGradients
from lightning_shard.tables.routing import Parcel, make_parcels
from lightning_shard.tables.table import Table

_WHAT = "the tables' gradients"
_FLAGS_IN_A_WORD = 63


@dataclass
class Round:
    """The differentiable part of a round. If just those lookups get gradients, their keys need not travel again."""

    lookups: list[Lookup] = field(default_factory=list)
    parcels: dict[int, Parcel] = field(default_factory=dict)
    requests: dict[int, Request] = field(default_factory=dict)


class Delivery:
    def __init__(
        self,
        tables: Sequence[Table],
        banks: Sequence[Bank],
        channel: Channel,
        last_round: Round,
        wire_dtype: torch.dtype | None,
        is_one_pass: bool,
    ) -> None:
        self._tables, self._banks, self._channel = tables, banks, channel
        self._last_round, self._wire_dtype, self.is_one_pass = last_round, wire_dtype, is_one_pass
        self.replicas = ReplicaGradients([table for table in tables if table.replicated])
        self._recorded: dict[Lookup, Tensor] = {}
        self._parcels: dict[int, Parcel] = {}
        self._rows: list[Tensor] | None = None  # each parcel's gradients, ready to travel
        self._words: Words | None = None

    def record(self, lookup: Lookup, gradient: Tensor) -> None:
        self._recorded[lookup] = gradient + self._recorded[lookup] if lookup in self._recorded else gradient
        self._rows = None

    @torch.no_grad()
    def pack(self, is_final: bool) -> None:
        """Runs before DDP finishes and writes to dense gradients, which autograd may alias with recorded ones."""
        with phase("sum_gradients"):
            self._parcels = self._last_round.parcels
            if set(self._recorded) != set(self._last_round.lookups):
                self._parcels = label_parcels(make_parcels(list(self._recorded)), self._banks)
            if is_final:  # the header can then travel during the sums and DDP's reduction
                self._words = self._describe()
                self._channel.set_out(_WHAT, self._words)
            self._rows = [
                parcel.reduce(self._recorded).to(gradient_dtype(parcel.bank, self._wire_dtype))
                for parcel in self._parcels.values()
            ]

    def _describe(self) -> Words:
        """Whether the keys are the last round's, the tables that have a gradient, the replicas' sizes, the parcels."""
        used, flags = {lookup.table for lookup in self._recorded}, [0] * -(-len(self._tables) // _FLAGS_IN_A_WORD)
        for index, table in enumerate(self._tables):
            flags[index // _FLAGS_IN_A_WORD] |= (table in used) << index % _FLAGS_IN_A_WORD
        common = [self._parcels is self._last_round.parcels, *flags, *self.replicas.sizes()]
        self._flags, self._sizes = slice(1, 1 + len(flags)), slice(1 + len(flags), len(common))
        return [common + describe(self._parcels, rank) for rank in range(self._channel.size)]

    @torch.no_grad()
    def send(self) -> None:
        """A collective."""
        if self._rows is None:
            self.pack(is_final=False)
        heard = self._channel.meet(_WHAT, self._words or self._describe())
        flags = [reduce(operator.or_, column) for column in zip(*(words[self._flags] for words in heard), strict=True)]
        used = [t for i, t in enumerate(self._tables) if flags[i // _FLAGS_IN_A_WORD] >> i % _FLAGS_IN_A_WORD & 1]
        if used:
            with phase("send_gradients"):
                contributions = self._exchange(heard)
            with phase("accumulate"):
                _accumulate(used, contributions, self._channel.size)
        used += self.replicas.reduce(self._channel, [words[self._sizes] for words in heard])
        for table in used:
            table.unstepped = True

    def _exchange(self, heard: Words) -> dict[Bank, list[Contribution]]:
        with_keys, requests = not all(words[0] for words in heard), self._last_round.requests
        if with_keys:
            requests = read_requests([words[self._sizes.stop :] for words in heard], self._banks)
        letter = Letter(self._channel, _WHAT)
        for parcel, rows in zip(self._parcels.values(), self._rows or (), strict=True):
            if with_keys:
                letter.put_keys(parcel)
            letter.put(rows, parcel.row_counts)
        for request in requests.values():
            if with_keys:
                letter.expect_keys(request)
            letter.expect(request.row_counts, gradient_dtype(request.bank, self._wire_dtype), request.bank.kind.width)
        letter.send()
        self._recorded, self._rows = {}, None
        contributions: dict[Bank, list[Contribution]] = {}
        for request in requests.values():
            if with_keys:
                letter.take_keys(request)
            rows = letter.take().to(request.bank.kind.dtype)
            contributions.setdefault(request.bank, []).append(request.contribution(rows))
        return contributions


def _accumulate(tables: list[Table], contributions: dict[Bank, list[Contribution]], ranks: int) -> None:
    for table in tables:
        if table.bank is None:
            add_nothing(table)
    for bank, members in by_bank(tables).items():
        add_rows(bank, members, *without_padding(members, *sum_rows(bank, contributions.get(bank, []), ranks)))
