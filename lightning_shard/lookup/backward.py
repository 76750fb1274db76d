"""One backward pass's gradients on their way to the stores. See Note [Gradients wait in `.grad`].

Those of sharded tables go to the rows' owners, along the forward's routing. Those of replicated tables take the other
path, in `replica_gradients.py`. One header serves both.

Note [Promised gradients]
In a steady step, exactly the last round's lookups get gradients, so the header before the backward pass can already say
what the one after it would. If every rank makes that promise, the second is left out. A rank that cannot keep it sends
a mark in the place of its gradients, and all then exchange the header and send again. Only CPU ranks promise: on an
accelerator, looking for the mark would mean waiting for the whole backward pass, while the header travels beside it.

Promised gradients leave as soon as DDP has started its last reduction, so that the two travel side by side.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lightning_shard.comm.headers import Words
from lightning_shard.compat import plain_torch_functions, profiler_label
from lightning_shard.keyed.gradients import KeyedGradients
from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.messages import Message, describe, gradient_dtype, label_routes, read_requests
from lightning_shard.lookup.replica_gradients import ReplicaGradients
from lightning_shard.lookup.round import SavedRouting
from lightning_shard.lookup.routed_ids import RoutedIds
from lightning_shard.lookup.routing import route_ids
from lightning_shard.store.base import RowStore
from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.table import Table, by_store
from lightning_shard.tensors.devices import takes_cpu_path

_WHAT = "the tables' gradients"
_FLAGS_IN_A_WORD = 63
_MARK = b"\xa5\xff" * 8  # a NaN in every floating-point type, which no arithmetic makes


def promise(engine: Any, flags: int) -> list[int]:
    """This rank's words for the header before a backward pass, or none. See Note [Promised gradients]."""
    saved = engine.saved_routing
    if not (engine.promises and engine.was_steady and takes_cpu_path(engine.channel.device)):
        return []
    sizes = [0] * engine.channel.size
    for route in saved.routes.values():
        row = route.store.kind.width * gradient_dtype(route.store, engine.wire_dtype).itemsize
        sizes = [size or rows * row for size, rows in zip(sizes, route.row_counts, strict=True)]
    return [engine.rounds_served, min(sizes) >= len(_MARK), *_use_flags(engine, saved.lookups), flags]


def _use_flags(engine: Any, lookups: Collection[Lookup]) -> list[int]:
    """A bit for each table, and then one for each keyed table's lookups by key."""
    bits, uses = 0, engine.uses
    for lookup in lookups:
        bits |= 1 << uses[lookup.table, lookup.is_by_key]
    return [bits >> start & (1 << _FLAGS_IN_A_WORD) - 1 for start in range(0, len(uses), _FLAGS_IN_A_WORD)]


class BackwardPass:
    def __init__(
        self,
        engine: Any,
        is_one_pass: bool,
        own_flags: Callable[[], int],
        keyed: KeyedGradients,
        promises: Words,
        first_flags: int,
    ) -> None:
        """`promises` has each rank's `promise`, and `first_flags` is what `own_flags` gave for this one's."""
        self._first_flags = first_flags
        self._engine, self._channel, self._keyed, self.is_one_pass = engine, engine.channel, keyed, is_one_pass
        self._saved: SavedRouting = engine.saved_routing
        self._own_flags, self.flags = own_flags, 0  # the caller's bits, and after `send` those that any rank has set
        # A round may have been served since a promise was made.
        self._promises = promises if all(words[:1] == [engine.rounds_served] for words in promises) else ()
        self._replicas = ReplicaGradients(engine.replicated_tables, engine.saved_replica_routes, engine.deferred)
        self._recorded: dict[Lookup, Tensor] = {}
        self._routes: dict[int, RoutedIds] = {}
        self._rows: list[Tensor] | None = None  # each route's gradients, ready to travel
        self._words: Words | None = None
        self._heard: Words | None = None  # what the header would have said, once promised gradients have arrived
        self._arrived: dict[RowStore, list[RowGradients]] = {}

    def record(self, lookup: Lookup, gradient: Tensor) -> None:
        recorded = self._replicas.recorded if lookup.table.replicated else self._recorded
        recorded[lookup] = gradient + recorded[lookup] if lookup in recorded else gradient
        if recorded is self._recorded:
            self._rows = None

    def pack(self, is_final: bool) -> None:
        """Runs before DDP finishes and writes to dense gradients, which autograd may alias with recorded ones."""
        with profiler_label("sum_gradients"), plain_torch_functions(), torch.no_grad():
            engine, self._routes = self._engine, self._saved.routes
            if self._recorded.keys() != set(self._saved.lookups):
                self._routes = label_routes(route_ids(list(self._recorded)), engine.stores)
            if is_final:
                self._words = self._describe()
                if not self._promises:  # the header can then travel during the sums and DDP's reduction
                    self._channel.start_header_exchange(_WHAT, self._words)
            self._rows = [
                route.reduce(self._recorded).to(gradient_dtype(route.store, engine.wire_dtype))
                for route in self._routes.values()
            ]
        if is_final and self._promises and engine.sends_early():
            with plain_torch_functions(), torch.no_grad():
                self._try_promise()

    def _describe(self) -> Words:
        """Whether the keys are the last round's, the tables with a gradient, flags, the replicas' sizes, routes."""
        flags = [*_use_flags(self._engine, self._recorded), self._own_flags()]
        common = [self._routes is self._saved.routes, *flags, *self._replicas.sizes()]
        self._flags, self._sizes = slice(1, 1 + len(flags)), slice(1 + len(flags), len(common))
        return [common + describe(self._routes, rank) for rank in range(self._channel.size)]

    def send(self) -> None:
        """A collective."""
        with plain_torch_functions(), torch.no_grad():
            if self._rows is None and self._heard is None:
                self.pack(is_final=False)
            self._words = words = self._words or self._describe()
            if self._promises:
                self._try_promise()
            if (heard := self._heard) is None:
                heard = self._channel.exchange_headers(_WHAT, words)
                if any(any(theirs[self._flags][:-1]) for theirs in heard):
                    self._exchange(heard)
            self._engine.was_steady = self._is_steady
            self._finish(heard)

    @property
    def _is_steady(self) -> bool:
        assert self._words is not None
        is_same = self._words[0][0] and self._words[0][self._flags][-1] == self._first_flags
        return bool(is_same) and self._replicas.is_idle

    def _try_promise(self) -> None:
        self._heard, self._promises = self._send_as_promised(self._is_steady), ()

    def _send_as_promised(self, can_keep: bool) -> Words | None:
        """Returns what the header would have said, or None if a rank has sent the mark."""
        message, dtype = Message(self._channel, _WHAT), self._engine.wire_dtype
        has_room = all(words[1] for words in self._promises)  # in the first gradients that each rank sends to each
        if not has_room:
            ones = [1] * self._channel.size
            message.put(torch.zeros(len(ones), len(_MARK), dtype=torch.uint8, device=self._channel.device), ones)
            message.expect(ones, torch.uint8, len(_MARK))
        for index, route in enumerate(self._saved.routes.values()):
            shape, kind = (sum(route.row_counts), route.store.kind.width), gradient_dtype(route.store, dtype)
            rows = self._rows[index] if can_keep and self._rows else torch.empty(shape, dtype=kind, device="cpu")
            message.put(rows, route.row_counts)
        for request in self._saved.requests.values():
            message.expect(request.row_counts, gradient_dtype(request.store, dtype), request.store.kind.width)
        with profiler_label("send_gradients"):
            if message.send_or_mark(_MARK, is_marked=not can_keep):
                return None
        if not has_room:
            message.take()
        self._take(message, self._saved.requests.values(), with_keys=False)
        return [[True, *words[2:], *self._replicas.idle_sizes] for words in self._promises]

    def _exchange(self, heard: Words) -> None:
        with_keys, requests, dtype = not all(words[0] for words in heard), self._saved.requests, self._engine.wire_dtype
        if with_keys:
            requests = read_requests([words[self._sizes.stop :] for words in heard], self._engine.stores)
        message = Message(self._channel, _WHAT)
        for route, rows in zip(self._routes.values(), self._rows or (), strict=True):
            if with_keys:
                message.put_keys(route)
            message.put(rows, route.row_counts)
        for request in requests.values():
            if with_keys:
                message.expect_keys(request)
            message.expect(request.row_counts, gradient_dtype(request.store, dtype), request.store.kind.width)
        with profiler_label("send_gradients"):
            message.send()
        self._take(message, requests.values(), with_keys)

    def _take(self, message: Message, requests: Collection[Any], with_keys: bool) -> None:
        self._recorded, self._rows = {}, None
        for request in requests:
            if with_keys:
                message.take_keys(request)
            rows = message.take().to(request.store.kind.dtype)
            if request.kind.keyed:
                self._keyed.arrived.setdefault(request.store, []).append((request.sightings(), rows))
            else:
                self._arrived.setdefault(request.store, []).append(request.contribution(rows))

    def _finish(self, heard: Words) -> None:
        *flags, self.flags = [
            reduce(operator.or_, x) for x in zip(*[words[self._flags] for words in heard], strict=True)
        ]
        bits = sum(word << index * _FLAGS_IN_A_WORD for index, word in enumerate(flags))
        uses = [use for use, bit in self._engine.uses.items() if bits >> bit & 1]
        with profiler_label("accumulate"):
            _accumulate(self._engine, uses, self._arrived)
            self._keyed.sum([table for table, is_by_key in uses if is_by_key], self._channel.size)
        used = [table for table, _ in uses]
        if self._engine.replicated_tables:
            used += self._replicas.reduce(self._channel, [words[self._sizes] for words in heard])
        for table in used:
            table.unstepped = True


def _accumulate(engine: Any, uses: Sequence[tuple[Table, bool]], arrived: dict[RowStore, list[RowGradients]]) -> None:
    engine.deferred.add_nothing([table for table, _ in uses if table.store is None])
    for store, tables in by_store([table for table, is_by_key in uses if not is_by_key]).items():
        engine.deferred.add(store, tables, arrived.get(store, []), 1 / engine.channel.size, has_padding=True)
