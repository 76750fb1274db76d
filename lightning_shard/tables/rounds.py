"""Rounds: queued lookups go out together, and every rank answers for the rows that it holds."""

from __future__ import annotations

import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lightning_shard import internals
from lightning_shard.internals import phase
from lightning_shard.tables import scratch
from lightning_shard.tables.banks import Bank, banks_of, reclaim
from lightning_shard.tables.channel import Channel
from lightning_shard.tables.delivery import Delivery, Round
from lightning_shard.tables.headers import Words
from lightning_shard.tables.lookups import Lookup
from lightning_shard.tables.messages import Letter, Request, describe, label_parcels, read_requests, row_dtype
from lightning_shard.tables.results import Batch
from lightning_shard.tables.routing import Parcel, make_parcels
from lightning_shard.tables.table import Table

_MANY_ROUNDS = 6


class Exchange:
    """Answers the lookups of one model's tables on this rank, and serves the other ranks'."""

    def __init__(self, tables: Sequence[Table], channel: Channel) -> None:
        self.tables, self.channel = list(tables), channel
        self.banks: list[Bank] = []
        self.wire_dtype: torch.dtype | None = None
        self.lazy = True
        self.in_step = False  # lookups wait for company
        self.in_round = False
        self.served = False  # the other ranks answer lookups that they do not make themselves
        self.counts: Counter[str] = Counter()
        self.observer: Callable[[Sequence[Parcel]], None] | None = None
        self._warned = False
        self.delivery: Delivery | None = None  # of the running backward pass
        self.forget()

    def forget(self) -> None:
        """Drop what refers to earlier lookups, and take note of the tables' present banks."""
        scratch.release()
        self.banks = banks_of(self.tables)
        self._batch, self._replica_batch = Batch(), Batch()
        self._rounds_in_step = 0
        self._last_round = Round()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """A stretch that ends in a meeting on every rank, so that lookups in it need not match across the ranks."""
        served, self.served = self.served, True
        try:
            yield
        finally:
            self.served = served

    @contextmanager
    def step(self) -> Iterator[None]:
        self.in_step, self._rounds_in_step = True, 0
        try:
            with self.serving():
                yield
                self.flush()
        finally:
            self.in_step, self._batch, self._replica_batch = False, Batch(), Batch()

    def enqueue(self, lookup: Lookup) -> Batch:
        batch = self._replica_batch if lookup.table.replicated else self._batch
        batch.lookups.append(lookup)
        self.counts["lookups"] += batch is self._batch
        return batch

    def flush_replicas(self) -> None:
        """Answer the queued lookups in data-parallel tables, which takes no other rank."""
        if self._replica_batch.lookups:
            batch, self._replica_batch = self._replica_batch, Batch()
            with torch.no_grad(), phase("read_replicas"):
                batch.receive({parcel: parcel.bank.read(parcel.keys) for parcel in make_parcels(batch.lookups)})

    def flush(self) -> None:
        """Get the answers to all queued lookups."""
        self.flush_replicas()
        if not self._batch.lookups:
            return
        batch, self._batch = self._batch, Batch()
        with torch.no_grad():
            with phase("route"):
                parcels = make_parcels(batch.lookups) if self.served else self._route_outside_step(batch.lookups)
                labelled = label_parcels(parcels, self.banks)
            heard = self.channel.ask([describe(labelled, rank) for rank in range(self.channel.size)])
            answers = self._round(batch.lookups, labelled, heard)
            batch.receive({x: answers[x] if x in answers else x.bank.read(x.keys) for x in parcels})
        self._count_round(parcels)

    def serve(self, heard: Words) -> None:
        """Take part in a round without asking for anything."""
        with torch.no_grad():
            self._round([], {}, heard)

    def _route_outside_step(self, lookups: list[Lookup]) -> list[Parcel]:
        # Nothing here guarantees that the other ranks are listening, so all must be making a lookup.
        with self.channel.together(
            f"a lookup in table '{lookups[0].table.name}' outside a step, which all ranks must make"
        ):
            return make_parcels(lookups)

    def _round(self, lookups: list[Lookup], parcels: dict[int, Parcel], heard: Words) -> dict[Parcel, Tensor]:
        self.in_round = True
        try:
            return self._exchange_rows(lookups, parcels, heard)
        finally:
            self.in_round = False

    def _exchange_rows(self, lookups: list[Lookup], parcels: dict[int, Parcel], heard: Words) -> dict[Parcel, Tensor]:
        reclaim(table for table in self.tables if not table.replicated)
        requests = read_requests(heard, self.banks)
        with phase("send_ids"):
            letter = Letter(self.channel, "the ids of a lookup")
            for parcel in parcels.values():
                letter.put_keys(parcel)
            for request in requests.values():
                letter.expect_keys(request)
            letter.send(meanwhile=partial(_prepare, parcels.values()))
        with phase("read_rows"):
            reply = Letter(self.channel, "the rows of a lookup")
            for request in requests.values():
                letter.take_keys(request)
                reply.put(request.answer().to(row_dtype(request.bank, self.wire_dtype)), request.row_counts)
                self.counts["rows_served"] += sum(request.key_counts)
        with phase("send_rows"):
            for parcel in parcels.values():
                reply.expect(parcel.row_counts, row_dtype(parcel.bank, self.wire_dtype), parcel.bank.kind.width)
            # Gradients of several requests to one bank are sorted together, later.
            crowd = Counter(request.bank for request in requests.values() if request.kind.differentiable)
            reply.send(meanwhile=partial(_prepare, [x for x in requests.values() if crowd[x.bank] == 1]))
        self._last_round = Round(
            [lookup for lookup in lookups if lookup.differentiable],
            {label: parcel for label, parcel in parcels.items() if parcel.kind.differentiable},
            {label: request for label, request in requests.items() if request.kind.differentiable},
        )
        return {parcel: reply.take().to(parcel.bank.kind.dtype) for parcel in parcels.values()}

    def _count_round(self, parcels: list[Parcel]) -> None:
        self.counts["rounds"] += 1
        self.counts["unique_ids"] += sum(len(parcel.keys) for parcel in parcels)
        if self.observer is not None:
            self.observer(parcels)
        self._rounds_in_step += self.in_step
        if self._rounds_in_step == _MANY_ROUNDS and self.lazy and self.channel.size > 1 and not self._warned:
            self._warned = True
            warnings.warn(
                f"This step needs {_MANY_ROUNDS} or more rounds of collectives for its lookups; the last was forced at "
                f"{_call_site()}. Lookups share a round until one of their results is used, so call all the tables "
                "first and compute with the results afterwards.",
                stacklevel=2,
            )

    def record(self, lookup: Lookup, gradient: Tensor) -> None:
        if self.delivery is None:
            raise RuntimeError(
                f"A backward pass that the strategy did not start reached the sharded table '{lookup.table.name}', "
                "whose gradient would be lost. Use `self.manual_backward(loss)` in a Trainer with "
                "ShardedEmbeddingStrategy, or call `strategy.unshard()` first."
            )
        self.delivery.record(lookup, gradient)

    @contextmanager
    def backward(self, loss: Tensor, is_one_pass: bool) -> Iterator[None]:
        """Around a backward pass, or several. See Note [Gradients wait in `.grad`]."""
        delivery = Delivery(self.tables, self.banks, self.channel, self._last_round, self.wire_dtype, is_one_pass)
        self.delivery, self._last_round = delivery, Round()
        with ExitStack() as stack:
            stack.callback(setattr, self, "delivery", None)
            if loss.requires_grad:
                pack = partial(delivery.pack, is_final=is_one_pass)
                stack.enter_context(loss.register_hook(lambda _: internals.after_backward(pack)))
            with self.channel.waiting_for("the dense gradients"):
                yield
        delivery.send()


def _prepare(items: Iterable[Parcel | Request]) -> None:
    for item in items:
        item.prepare()


def _call_site() -> str:
    libraries = (str(Path(torch.__file__).parent), str(Path(internals.__file__).parent))
    frame = next(frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(libraries))
    return f"{frame.filename}:{frame.lineno}"
