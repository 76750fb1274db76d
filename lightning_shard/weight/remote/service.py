"""Asking all ranks for a computation with whole tables, and taking part in what others ask.

`Service.ask` sends a header. Every rank, the asker included, then runs `Service._serve`, which runs the request.
See Note [Requests take turns].
"""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.comm.channel import Channel, JointWrite
from lightning_shard.comm.request_headers import RequestHeader
from lightning_shard.compat import plainly
from lightning_shard.lookup.call_sites import CallSite, call_site
from lightning_shard.lookup.engine import LookupEngine
from lightning_shard.phase import Phase
from lightning_shard.store.table import Table
from lightning_shard.tensors import scratch
from lightning_shard.weight.remote.arrays import Array, Arrays, shape_of, shard_on
from lightning_shard.weight.remote.encoding import digest, encode
from lightning_shard.weight.remote.gradients import Backpropagate, RowGradient
from lightning_shard.weight.remote.materializing import materialize
from lightning_shard.weight.remote.nodes import (
    Gradient,
    Leaf,
    LeafTest,
    Node,
    OptimizerState,
    Stored,
    Weight,
    is_stepped,
    is_table_leaf,
)
from lightning_shard.weight.remote.ordering import (
    SharedRequest,
    WriteOrder,
    WriteSite,
    group_equal_requests,
    refuse_stale_replicas,
)
from lightning_shard.weight.remote.requests import Request, Store, lease_on
from lightning_shard.weight.remote.tiles import WHAT, Tiling
from lightning_shard.weight.remote.watching import WatchedCopies
from lightning_shard.weight.remote.writes import Change

_MARK = "_sharded_service"


@dataclass(eq=False)
class LazyStorage:
    """Takes the place of a tensor's storage: an expression, which the tensor and its views share."""

    service: Service
    table: Table  # that it was derived from
    node: Node
    is_alias: bool = False  # `node` is one of a table's own arrays: it follows changes, and writes go there
    real: Tensor | None = None  # its values, once this rank has them all. `node` then only gives the shape
    on_write: Callable[[], None] | None = None  # called after `real` has changed
    is_in_state_dict: bool = False
    gathered: Tensor | None = None  # between runs, it keeps its table's entry in `Service.gathered` alive

    def __post_init__(self) -> None:
        # Optimizer state is left out, since it lives through every step and would slow each one's checks.
        if not (self.is_alias and isinstance(self.node, OptimizerState)):
            self.service.storages.add(self)

    def must_outlast(self, is_changing: LeafTest) -> bool:
        """Whether its values would change with these leaves, and should not."""
        if self.real is not None or self.is_alias:
            return False
        return any(is_changing(use.leaf) for use in self.node.uses.values())


class LazyStorages(WeakSet[LazyStorage]):
    """Between runs, one thread may list them while another adds one."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()

    def add(self, storage: LazyStorage) -> None:
        with self._lock:
            super().add(storage)

    def __iter__(self) -> Iterator[LazyStorage]:
        with self._lock:
            return iter(list(super().__iter__()))


@dataclass
class _Question:
    """What this rank is waiting to have served."""

    requests: dict[bytes, Request]  # by their encoded bodies
    site: WriteSite | None  # None for reads
    results: dict[bytes, object] = field(default_factory=dict)


class Service:
    """One model's, on one rank."""

    def __init__(self, engine: LookupEngine) -> None:
        self.engine = engine
        self.arrays = Arrays({table.name: table for table in engine.tables}, engine.channel)
        self.storages = LazyStorages()
        self.watched = WatchedCopies()
        self.gathered: MutableMapping[Hashable, Tensor] = {}  # whole arrays by their leaves' keys, until they change
        self.addressed: dict[Hashable, Tensor | None] = {}  # those whose address was asked for, which must stay valid
        self.budget: int | None = None  # the bytes that the plan may use of a device
        self.gradients: dict[Hashable, Any] = {}  # requests that the running backward pass has recorded
        self.queries: Counter[str] = Counter()  # that this rank has scored against each table
        # For torch functions, by name, from the layers above `weight/`. The runtime sets them.
        self.extra_handlers: Mapping[str, Callable[..., object]] = {}
        self.is_quiet = False  # gathers do not warn
        self.is_stepping_whole = False  # see Note [Other optimizers step whole tables]
        self.is_closed = False  # the model is plain again
        self._warned: set[Hashable] = set()
        self._question: _Question | None = None
        self._write_order = WriteOrder(engine.channel)

    def connect(self, channel: Channel) -> None:
        self.arrays.channel = channel
        channel.serve_requests = self._serve
        self._write_order = WriteOrder(channel)
        self.addressed = {}
        # Between runs no step would ever drop a gathered table, so it lasts only as long as the tensor that was read.
        self.gathered = WeakValueDictionary() if channel.is_standby else {}
        for table in self.engine.tables:
            setattr(table.weight, _MARK, self)

    def close(self) -> None:
        """The model is plain again."""
        self.is_closed = True
        for table in self.engine.tables:
            vars(table.weight).pop(_MARK, None)
        for held in (self.gathered, self.addressed, self.arrays.stored, self.arrays.states, self.watched.copies):
            held.clear()

    @property
    def channel(self) -> Channel:
        return self.arrays.channel

    @property
    def may_ask(self) -> bool:
        phases = self.engine.phases
        return not self.is_closed and Phase.AUTOGRAD not in phases and Phase.ROUND not in phases

    def gathered_for(self, leaf: Leaf) -> Tensor | None:
        whole = self.gathered.get(leaf.key)
        if whole is None or whole.dtype != leaf.dtype:  # the model may have been cast
            return None
        return whole

    def forget_gathered(self) -> None:
        self.gathered.clear()
        self.addressed.clear()

    def warn_once(self, key: Hashable, message: str) -> None:
        """At the user's line."""
        if key not in self._warned:
            self._warned.add(key)
            site = call_site()
            warnings.warn_explicit(message, UserWarning, site.file, site.line)

    @contextmanager
    def quietly(self) -> Iterator[None]:
        was_quiet = self.is_quiet
        self.is_quiet = True
        try:
            yield
        finally:
            self.is_quiet = was_quiet

    # Asking

    def ask(self, request: Request, is_repeatable: bool = False) -> Any:
        """Returns what the request's `run` returns on this rank. For `is_repeatable`, see `WriteSite`."""
        return self.ask_all([request], is_repeatable)[0]

    def ask_all(self, requests: Sequence[Request], is_repeatable: bool = False) -> list[Any]:
        """Several reads, or one change."""
        first = requests[0]
        call = call_site()
        self._check_may_ask(call)
        self.watched.check()
        site = None
        joint = None
        if isinstance(first, Change):
            self.engine.flush()  # queued lookups must see the earlier values
            what = f"{type(first).__name__} {[target.key for target in first.targets]}"
            site = WriteSite(call, what, is_repeatable or type(first) is Change)
            if not site.is_repeatable:
                self.watched.check_ties_before_write(first.affects)
                joint = joint_write(call, repr(site))
        with plainly():
            bodies = [encode(request) for request in requests]

        question = _Question(dict(zip(bodies, requests, strict=True)), site)
        with self.channel.session(joint):
            released = list(self.arrays.released)
            header = RequestHeader(first.priority, digest(*bodies, repr(site).encode()), released)
            self._question = question
            try:
                self.channel.request(header, str(call))
            finally:
                self._question = None
            del self.arrays.released[: len(released)]
        return [question.results.get(body) for body in bodies]

    def _check_may_ask(self, call: CallSite) -> None:
        if self.is_closed:
            raise RuntimeError(
                f"{call} uses values that were left in the shards by `unshard()`, such as a table's optimizer state. "
                "Copy them before that, or build a new optimizer."
            )
        if Phase.AUTOGRAD in self.engine.phases:
            raise RuntimeError(
                f"{call} uses a sharded table's weight or gradient during the backward pass, when no rank is "
                "serving. Compute with the weight before backward and pass the result in, and read gradients in "
                "`on_after_backward`."
            )

    @contextmanager
    def loading(self, table: Table) -> Iterator[None]:
        """Every rank enters it, and writes its own shard of the table."""
        point = f"the loading of table '{table.name}', which all ranks must do"
        with self.channel.session(joint_write(call_site(), point)):
            self.ask(Change((Weight.of(table),)))
            self.channel.exchange_headers(point)
            yield

    def store(self, node: Node, table: Table) -> Stored:
        """Evaluate an expression, and keep its values in shards."""
        return self.ask(Store.of(node, table.name))

    def allocate(self, node: Node, table: Table) -> Stored:
        """Every rank calls it, and fills its own shard."""
        number = self.arrays.allocate(node, table.name, self.channel.mesh.ranks)
        return Stored(node.shape, node.dtype, number, lease_on(self.arrays, number))

    def new_state(self, table: Table, shape: tuple[int, ...], dtype: torch.dtype) -> OptimizerState:
        """Every rank calls it, and enters its own shard in `arrays.states`."""
        number = self.arrays.new_number(self.channel.mesh.ranks)
        return OptimizerState(shape, dtype, table.name, number, lease_on(self.arrays, number))

    def in_whole_rows(self, leaf: Leaf) -> Array:
        """A collective. A copy of a leaf, with an even share of its rows on each rank."""
        self.channel.exchange_headers(WHAT)
        bands = self.arrays.row_bands(leaf)
        own = shard_on(self.channel.mesh.rank, bands)
        copy = Array(bands, own, torch.empty(shape_of(own, leaf.width), dtype=leaf.dtype, device="cpu"))
        with self._serving():
            Tiling(self.arrays, leaf, bands).write_to(copy)
        return copy

    # Gradients

    def begin_backward(self) -> None:
        self.gradients = {}
        self.engine.unsummed.begin_backward()
        for table in self.engine.tables:
            table.gradient.begin_backward()
        if self.gathered:
            for table in self.engine.tables:
                self.gathered.pop(Gradient.key_of(table), None)

    def record(self, request: Backpropagate | RowGradient) -> None:
        """During the backward pass. Gradients of equal reads are summed here, and travel once."""
        key: Hashable
        if isinstance(request, Backpropagate):
            key = encode(request)
        else:
            key = request.table, request.is_dense
        if key in self.gradients:
            self.gradients[key].add(request)
        else:
            self.gradients[key] = request

    def send_gradients(self) -> None:
        """A collective, after the backward pass."""
        requests = list(self.gradients.values())
        self.gradients = {}
        if requests:
            self.ask_all(requests)
        self.channel.exchange_headers("the gradients of the tables' weights")

    # Serving

    def _serve(self, asking: Mapping[int, RequestHeader]) -> Collection[int]:
        """A collective. `asking` has the headers of the ranks whose turn it is. Returns those that were served."""
        mesh = self.channel.mesh
        for rank, header in asking.items():
            self.arrays.release(rank, header.released)
        by_site = self._bodies_by_site(asking)
        site = None
        if None not in by_site:
            site = self._write_order.choose({site: bodies for site, bodies in by_site.items() if site is not None})
        bodies_by_rank = by_site[site]
        question = _Question({}, site)
        if self._question is not None and mesh.rank in bodies_by_rank:
            question = self._question

        with self._serving():
            shared = group_equal_requests(bodies_by_rank, question.requests, mesh.device)
            if site is None:
                for body, (request, askers) in shared.items():
                    request.set_askers(askers)
                    result = request.run(self.arrays, askers)
                    if mesh.rank in askers:
                        question.results[body] = result
            else:
                self._write(site, list(shared.values()))
        return bodies_by_rank.keys()

    def _bodies_by_site(self, asking: Mapping[int, RequestHeader]) -> dict[WriteSite | None, dict[int, list[bytes]]]:
        """A collective. The encoded requests of each rank that asks. Reads have no site."""
        mesh = self.channel.mesh
        own: tuple[WriteSite | None, list[bytes]] = (None, [])
        if self._question is not None and mesh.rank in asking:
            own = self._question.site, list(self._question.requests)
        digests = {header.digest for header in asking.values()}
        if len(asking) == mesh.size and len(digests) == 1:
            questions = [own] * mesh.size
        else:
            questions = self.channel.all_gather_unannounced(WHAT, own)
        by_site: dict[WriteSite | None, dict[int, list[bytes]]] = {}
        for rank in asking:
            site, bodies = questions[rank]
            by_site.setdefault(site, {})[rank] = bodies
        return by_site

    def _write(self, site: WriteSite, shared: Sequence[SharedRequest[Request]]) -> None:
        """A collective. See Note [One write for all ranks]."""
        changes = [request for request, _ in shared if isinstance(request, Change)]
        counts = [len(askers) for _, askers in shared]
        first = changes[0]
        if sum(counts) < self.channel.mesh.size and not site.is_repeatable:
            (target,) = first.targets
            if isinstance(target, Weight) and self.arrays.tables[target.table].replicated:
                refuse_stale_replicas(self.channel, self.engine.phases, target.table, site.call)
        self._materialize(first.affects)
        for request, askers in shared:
            request.set_askers(askers)
        first.run_together(self.arrays, changes, counts)

    @contextmanager
    def _serving(self) -> Iterator[None]:
        with self.engine.exchanging(), plainly(), compat.profiler_label("whole_table"):
            self.engine.unsummed.build()
            yield
        scratch.release(WHAT)

    # Materializing. See Note [Derived tensors are computed before their table is written].

    def readers(self, is_changing: LeafTest) -> list[LazyStorage]:
        """This rank's storages that have to be materialized before these leaves change."""
        if not self.storages:
            return []
        return [storage for storage in self.storages if storage.must_outlast(is_changing)]

    def has_to_materialize(self, is_changing: LeafTest) -> bool:
        """Materializing also frees what this rank has released, which would otherwise wait for its next request."""
        return bool(self.arrays.released or self.readers(is_changing))

    def prepare_change(self, point: str, is_changing: LeafTest = is_table_leaf) -> None:
        """A collective, before the ranks change their shards of these leaves by themselves."""
        if self.watched.copies:
            self.watched.check()
        if self.watched.ties and is_changing is is_stepped:
            self.watched.check_ties_before_step()
        self.forget_gathered()
        if any(self.channel.all_gather_int(point, self.has_to_materialize(is_changing))):
            self.materialize(is_changing)
        self.forget_gathered()

    def materialize(self, is_changing: LeafTest) -> None:
        """A collective, for ranks that have just exchanged a header, before they change these leaves by themselves."""
        with self._serving():
            self._materialize(is_changing)

    def _materialize(self, is_changing: LeafTest) -> None:
        self.forget_gathered()
        materialize(self.arrays, self.readers(is_changing), is_changing)


def joint_write(call: CallSite, what: str) -> JointWrite:
    return JointWrite(digest(repr((call, what)).encode()), str(call))


def service_of(table: Table) -> Service:
    """A table's parameter leads to the service of the model that it is in."""
    service: Service = table.weight.__dict__[_MARK]
    return service


def engine_of(table: Table) -> LookupEngine:
    return service_of(table).engine
