"""The lookups of one model on one rank: their queues, when a round runs, and the backward pass."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.request_headers import RouteSizes
from lightning_shard.lookup.arguments import Lookup
from lightning_shard.lookup.backward import BackwardPass, ForwardRecord
from lightning_shard.lookup.call_sites import call_site
from lightning_shard.lookup.replica_gradients import ReplicaGradients
from lightning_shard.lookup.results import LookupQueue
from lightning_shard.lookup.round import Round, SavedRouting
from lightning_shard.lookup.routed_ids import RoutedIds
from lightning_shard.lookup.uses import TableUses
from lightning_shard.phase import Phase, Phases
from lightning_shard.store.table import Table, stores_of
from lightning_shard.store.unsummed import UnsummedGradients
from lightning_shard.tensors import scratch
from lightning_shard.tensors.devices import takes_cpu_path

_MANY_ROUNDS = 6  # in one step, at which the user is warned


class LookupEngine:
    def __init__(self, tables: Sequence[Table], channel: Channel, phases: Phases) -> None:
        self.tables = list(tables)
        self.weights = [table.weight for table in tables]
        self.unsummed = UnsummedGradients()
        self.wire_dtype: torch.dtype | None = None
        self.lazy = True  # lookups in a step wait, and share a round
        self.counts: Counter[str] = Counter()
        self.observer: Callable[[Sequence[RoutedIds]], None] | None = None  # is shown each round's routes
        self.backward_pass: BackwardPass | None = None
        # While `torch.autograd.grad` runs: each read of a table that it has reached, and that read's gradient.
        self.captured: list[tuple[Any, Tensor]] | None = None
        self._has_warned = False
        self.connect(channel, phases)
        self.reset()

    def connect(self, channel: Channel, phases: Phases) -> None:
        """To the runtime of the latest Trainer, or to the channel that serves between runs."""
        self.channel = channel
        self.phases = phases
        channel.serve_lookups = self._serve
        for table in self.tables:
            table.device = channel.mesh.device

    def reset(self) -> None:
        """Drop what refers to earlier lookups, and take note of the tables' present stores."""
        scratch.release()
        self.stores = stores_of(self.tables)
        self._uses = TableUses(self.tables)
        self.saved_routing = SavedRouting()
        self.replicated_tables = [table for table in self.tables if table.replicated]
        self.saved_replica_routes: list[RoutedIds] = []
        self.end_forward()

    def end_forward(self) -> None:
        """Begin new queues. A forward pass that has failed leaves lookups in the old ones."""
        self._queue = LookupQueue(self.flush)
        self._replica_queue = LookupQueue(self.flush_replicas)  # apart, since answering these takes no other rank
        self._rounds_in_step = 0

    def enqueue(self, lookup: Lookup) -> LookupQueue:
        queue = self._replica_queue if lookup.table.replicated else self._queue
        queue.lookups.append(lookup)
        return queue

    def flush(self) -> None:
        """Run a round for all queued lookups. The other ranks join it from their next header."""
        queue = self._queue
        replica_queue = self._replica_queue
        if not queue.lookups:
            if replica_queue.lookups:
                self.flush_replicas()
            return
        self._queue = LookupQueue(self.flush)
        self._replica_queue = LookupQueue(self.flush_replicas)

        round_ = self._new_round()
        with torch.no_grad():
            round_.route([*queue.lookups, *replica_queue.lookups])
            if replica_queue.lookups:  # first, since serving the other ranks may change their weights
                self._answer_replicas(replica_queue, round_)
            with self.channel.session():
                self._exchange(round_, self._open(round_))
            answers = round_.receive()
            queue.receive(answers)
        self.counts["lookups"] += len(queue.lookups)
        self._count_round(list(answers))

    def _open(self, round_: Round) -> Sequence[RouteSizes] | None:
        """Exchange the round's headers. Returns what the ranks ask of this one, or None if there is no other rank."""
        if self.channel.mesh.size == 1:
            return None
        where = None if self.phases.in_forward_or_evaluation else str(call_site())
        return self.channel.open_round(round_.headers(), where)

    def flush_replicas(self) -> None:
        """Answer the queued lookups in data-parallel tables."""
        if self._queue.lookups and not takes_cpu_path(self.channel.mesh.device):
            self.flush()  # one wait for the device then serves both queues
            return
        queue = self._replica_queue
        if not queue.lookups:
            return
        self._replica_queue = LookupQueue(self.flush_replicas)
        with torch.no_grad(), compat.profiler_label("read_replicas"):
            round_ = self._new_round()
            round_.route(queue.lookups)
            self._answer_replicas(queue, round_)

    def _answer_replicas(self, queue: LookupQueue, round_: Round) -> None:
        answers = round_.read_replicas()
        queue.receive(answers)
        self.saved_replica_routes = [route for route in answers if route.kind.differentiable]

    def _serve(self, received: Sequence[RouteSizes]) -> None:
        """Take part in a round without asking for anything."""
        with torch.no_grad():
            self._exchange(self._new_round(), received)

    def _new_round(self) -> Round:
        return Round(self.channel, self.stores, self.wire_dtype)

    def exchanging(self) -> AbstractContextManager[None]:
        """Around this rank's part in a round or a request."""
        if self.channel.is_standby:  # it may be on another thread than the user's, which the phases describe
            return nullcontext()
        return self.phases.entering(Phase.ROUND)

    def _exchange(self, round_: Round, received: Sequence[RouteSizes] | None) -> None:
        with self.exchanging():
            if received is None:
                round_.keep_ids()
            else:
                round_.send_ids(received)
            self.counts["rows_served"] += round_.serve()
        self.saved_routing = round_.saved_routing()

    def _count_round(self, routes: list[RoutedIds]) -> None:
        self.counts["rounds"] += 1
        self.counts["unique_ids"] += sum([sum(route.key_counts) for route in routes])
        if self.observer is not None:
            self.observer(routes)
        if Phase.FORWARD in self.phases:
            self._rounds_in_step += 1
        could_share_rounds = self.lazy and self.channel.mesh.size > 1
        if self._rounds_in_step == _MANY_ROUNDS and could_share_rounds and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"This step needs {_MANY_ROUNDS} or more rounds of collectives for its lookups; the last was forced at "
                f"{call_site()}. Lookups share a round until one of their results is used, so call all the tables "
                "first and compute with the results afterwards.",
                stacklevel=2,
            )

    def require_backward_pass(self, table: str) -> BackwardPass:
        if self.backward_pass is None:
            raise RuntimeError(
                f"A backward pass that the strategy did not start reached the sharded table '{table}', "
                "whose gradient would be lost. Use `self.manual_backward(loss)` in a Trainer with "
                "ShardedEmbeddingStrategy, or `fabric.backward(loss)` with Fabric, or call `strategy.unshard()` first."
            )
        return self.backward_pass

    @contextmanager
    def recording_gradients(
        self, loss: Tensor, is_one_pass: bool, collect_direct_gradients: Callable[[], bool]
    ) -> Iterator[BackwardPass]:
        """Around autograd's pass and the sending of its gradients. For the arguments, see `BackwardPass`."""
        record = ForwardRecord(
            self.channel, self.stores, self.wire_dtype, self._uses, self.unsummed, self.saved_routing
        )
        replicas = ReplicaGradients(self.replicated_tables, self.saved_replica_routes, self.unsummed)
        running = BackwardPass(record, replicas, is_one_pass, collect_direct_gradients)
        self.saved_routing = SavedRouting()
        self.saved_replica_routes = []
        hook = None
        if loss.grad_fn is not None and (self.channel.mesh.size > 1 or not is_one_pass):  # or `send` packs in time
            hook = loss.grad_fn.register_prehook(running.pack_after_autograd)
        try:
            with self.phases.entering(Phase.AUTOGRAD):
                self.backward_pass = running
                yield running
        finally:
            self.backward_pass = None
            if hook is not None:
                hook.remove()
