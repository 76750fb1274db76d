"""One backward pass's gradients on their way to the stores. See Note [Gradients wait in `.grad`].

Those of sharded tables go to the rows' owners, along the forward's routing. Those of replicated tables take the other
path, in `replica_gradients.py`. One header serves both.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from lightning_shard.comm.channel import Channel
from lightning_shard.comm.headers import Words
from lightning_shard.compat import plain_torch_functions, profiler_label
from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.gradients import RowGradients, add_nothing, add_rows, sum_rows, without_padding
from lightning_shard.lookup.keyed import KeyedGradients
from lightning_shard.lookup.messages import Message, describe, gradient_dtype, label_routes, read_requests
from lightning_shard.lookup.replica_gradients import ReplicaGradients
from lightning_shard.lookup.round import SavedRouting
from lightning_shard.lookup.routing import RoutedIds, route_ids
from lightning_shard.store.base import RowStore
from lightning_shard.store.table import Table, by_store

_WHAT = "the tables' gradients"
_FLAGS_IN_A_WORD = 63


class BackwardPass:
    def __init__(
        self,
        tables: Sequence[Table],
        stores: Sequence[RowStore],
        channel: Channel,
        saved: SavedRouting,
        wire_dtype: torch.dtype | None,
        is_one_pass: bool,
        own_flags: Callable[[], int],
        keyed: KeyedGradients,
    ) -> None:
        self._tables, self._stores, self._channel, self._keyed = tables, stores, channel, keyed
        self._saved, self._wire_dtype, self.is_one_pass = saved, wire_dtype, is_one_pass
        self._own_flags, self.flags = own_flags, 0  # the caller's bits, and after `send` those that any rank has set
        with plain_torch_functions():
            self._replicas = ReplicaGradients([table for table in tables if table.replicated])
        self._uses = [*((table, False) for table in tables), *((table, True) for table in keyed.tables)]  # by key?
        self._recorded: dict[Lookup, Tensor] = {}
        self._routes: dict[int, RoutedIds] = {}
        self._rows: list[Tensor] | None = None  # each route's gradients, ready to travel
        self._words: Words | None = None

    def record(self, lookup: Lookup, gradient: Tensor) -> None:
        recorded = self._replicas.recorded if lookup.table.replicated else self._recorded
        recorded[lookup] = gradient + recorded[lookup] if lookup in recorded else gradient
        if recorded is self._recorded:
            self._rows = None

    @torch.no_grad()
    def pack(self, is_final: bool) -> None:
        """Runs before DDP finishes and writes to dense gradients, which autograd may alias with recorded ones."""
        with profiler_label("sum_gradients"), plain_torch_functions():
            self._routes = self._saved.routes
            if set(self._recorded) != set(self._saved.lookups):
                self._routes = label_routes(route_ids(list(self._recorded)), self._stores)
            if is_final:  # the header can then travel during the sums and DDP's reduction
                self._words = self._describe()
                self._channel.start_header_exchange(_WHAT, self._words)
            self._rows = [
                route.reduce(self._recorded).to(gradient_dtype(route.store, self._wire_dtype))
                for route in self._routes.values()
            ]

    def _describe(self) -> Words:
        """Whether the keys are the last round's, the tables with a gradient, flags, the replicas' sizes, routes."""
        used = {(lookup.table, lookup.is_by_key) for lookup in self._recorded}
        flags = [0] * -(-len(self._uses) // _FLAGS_IN_A_WORD)
        for index, use in enumerate(self._uses):
            flags[index // _FLAGS_IN_A_WORD] |= (use in used) << index % _FLAGS_IN_A_WORD
        flags.append(self._own_flags())
        common = [self._routes is self._saved.routes, *flags, *self._replicas.sizes()]
        self._flags, self._sizes = slice(1, 1 + len(flags)), slice(1 + len(flags), len(common))
        return [common + describe(self._routes, rank) for rank in range(self._channel.size)]

    @torch.no_grad()
    def send(self) -> None:
        """A collective."""
        with plain_torch_functions():
            self._send()

    def _send(self) -> None:
        if self._rows is None:
            self.pack(is_final=False)
        heard = self._channel.exchange_headers(_WHAT, self._words or self._describe())
        flags = [reduce(operator.or_, column) for column in zip(*(words[self._flags] for words in heard), strict=True)]
        uses = [x for i, x in enumerate(self._uses) if flags[i // _FLAGS_IN_A_WORD] >> i % _FLAGS_IN_A_WORD & 1]
        used, self.flags, contributions = [table for table, _ in uses], flags[-1], {}
        if used:
            with profiler_label("send_gradients"):
                contributions = self._exchange(heard)
        with profiler_label("accumulate"):
            for table in used:
                if table.store is None:
                    add_nothing(table)
            _accumulate([table for table, is_by_key in uses if not is_by_key], contributions, self._channel.size)
            self._keyed.sum([table for table, is_by_key in uses if is_by_key], self._channel.size)
        used += self._replicas.reduce(self._channel, [words[self._sizes] for words in heard])
        for table in used:
            table.unstepped = True

    def _exchange(self, heard: Words) -> dict[RowStore, list[RowGradients]]:
        with_keys, requests = not all(words[0] for words in heard), self._saved.requests
        if with_keys:
            requests = read_requests([words[self._sizes.stop :] for words in heard], self._stores)
        message = Message(self._channel, _WHAT)
        for route, rows in zip(self._routes.values(), self._rows or (), strict=True):
            if with_keys:
                message.put_keys(route)
            message.put(rows, route.row_counts)
        for request in requests.values():
            if with_keys:
                message.expect_keys(request)
            message.expect(
                request.row_counts, gradient_dtype(request.store, self._wire_dtype), request.store.kind.width
            )
        message.send()
        self._recorded, self._rows = {}, None
        contributions: dict[RowStore, list[RowGradients]] = {}
        for request in requests.values():
            if with_keys:
                message.take_keys(request)
            rows = message.take().to(request.store.kind.dtype)
            if request.kind.keyed:
                self._keyed.arrived.setdefault(request.store, []).append((request.sightings(), rows))
            else:
                contributions.setdefault(request.store, []).append(request.contribution(rows))
        return contributions


def _accumulate(tables: list[Table], contributions: dict[RowStore, list[RowGradients]], ranks: int) -> None:
    for store, members in by_store(tables).items():
        add_rows(store, members, *without_padding(members, *sum_rows(store, contributions.get(store, []), ranks)))
