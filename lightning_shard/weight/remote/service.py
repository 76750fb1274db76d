"""Asking all ranks for a computation with whole tables, and taking part in what others ask.

Note [Requests take turns]
A rank asks with a header, and the others join from whichever header they reach next, so a rank may ask alone. Of the
requests and lookups that meet in one exchange, the earliest by the ranks' clocks goes first; then reads, lookups and
writes, in that order, because a write that one rank has reached may be one that the others have still to reach. When
all ranks ask the same, as they mostly do, only its digest travels and it runs once.

Note [Derived tensors are computed before their table is written]
An expression is evaluated when it is needed, but must give the values of when it was made. So every live one is in a
`LazyStorage`, and before a weight or gradient changes, the storages that read it are materialized: evaluated,
and stored in shards.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.comm.asking import RequestHeader
from lightning_shard.comm.channel import Channel, JointWrite
from lightning_shard.compat import plainly
from lightning_shard.lookup.engine import CallSite, LookupEngine, call_site
from lightning_shard.phase import Phase
from lightning_shard.store.table import Table
from lightning_shard.tensors import scratch
from lightning_shard.weight.remote.arrays import Array, Arrays
from lightning_shard.weight.remote.encoding import decode, digest, encode
from lightning_shard.weight.remote.gradients import Backpropagate, RowGradient
from lightning_shard.weight.remote.nodes import (
    Gradient,
    Leaf,
    LeafTest,
    Local,
    Node,
    Operand,
    OptimizerState,
    Stored,
    TableLeaf,
    Weight,
    detached,
    is_table_leaf,
    substitute,
)
from lightning_shard.weight.remote.requests import Request, Store, lease_on, leased
from lightning_shard.weight.remote.tiles import WHAT, Tiling
from lightning_shard.weight.remote.writes import Change

_MARK = "_sharded_service"


@dataclass(eq=False)
class LazyStorage:
    """What a tensor's storage is to the tensor and its views."""

    service: Service
    table: Table  # that it was derived from
    node: Node
    is_alias: bool = False  # `node` is one of a table's own arrays: it follows changes, and writes go there
    real: Tensor | None = None  # its values, once this rank has them all. `node` then only gives the shape
    on_write: Any = None  # called after `real` has changed
    is_in_state_dict: bool = False
    gathered: Tensor | None = None  # between runs, it keeps its table's entry in `Service.gathered` alive

    def __post_init__(self) -> None:
        if not (self.is_alias and isinstance(self.node, OptimizerState)):  # which would slow every step's checks
            self.service.storages.add(self)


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


class Site(NamedTuple):
    """Where a change comes from. See Note [One write for all ranks]."""

    call: CallSite
    what: str
    is_repeatable: bool  # it does no harm if one rank makes it after another has


class _MaterializingHeader(NamedTuple):
    digest: int  # of what this rank has to store
    released: Sequence[int]  # see `RequestHeader`


class _Asked(NamedTuple):
    requests: Sequence[Request]
    bodies: list[bytes]
    site: Site | None
    results: dict[bytes, Any]


class Service:
    def __init__(self, engine: LookupEngine) -> None:
        self.engine = engine
        self.arrays = Arrays({table.name: table for table in engine.tables}, engine.channel)
        self.storages = LazyStorages()
        self.gathered: MutableMapping[Any, Tensor] = {}  # whole arrays by their leaves' keys, until they change
        self.addressed: dict[Any, Tensor | None] = {}  # those whose address was asked for, which must stay valid
        self.budget: int | None = None  # the bytes that the plan may use of a device
        self.gradients: dict[Any, Any] = {}  # requests that the running backward pass has recorded
        self.queries: Counter[str] = Counter()  # that this rank has scored against each table
        self.is_quiet = False  # about gathers
        self.is_stepping_whole = False  # see Note [Other optimizers step whole tables]
        self.is_closed = False  # the model is plain again
        self._said: set[Any] = set()
        self._copies: list[tuple[Tensor, int, Table]] = []  # see `watch`
        self._released: list[int] = []
        self._asked: _Asked | None = None
        self._missed: dict[Site, tuple[Any, set[int]]] = {}  # changes that ran without some ranks, and when

    def connect(self, channel: Channel) -> None:
        self.arrays.channel, channel.serve_requests = channel, self._serve
        self._missed.clear()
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
        for held in (self.gathered, self.addressed, self.arrays.stored, self.arrays.states):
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
        return whole if whole is not None and whole.dtype == leaf.dtype else None  # the model may have been cast

    def forget_gathered(self) -> None:
        self.gathered.clear()
        self.addressed.clear()

    def warn_once(self, key: Any, message: str) -> None:
        """At the user's line."""
        if key not in self._said:
            self._said.add(key)
            site = call_site()
            warnings.warn_explicit(message, UserWarning, site.file, site.line)

    @contextmanager
    def quietly(self) -> Iterator[None]:
        was_quiet, self.is_quiet = self.is_quiet, True
        try:
            yield
        finally:
            self.is_quiet = was_quiet

    def watch(self, copy: Tensor, table: Table) -> Tensor:
        """For a copy that plain torch would have made a view, so that a write to it is an error and is not lost."""
        self._check_copies()
        if copy.is_inference():  # which has no version
            with torch.inference_mode(False):
                copy = copy.clone()
        self._copies.append((copy, compat.version(copy), table))
        return copy

    def _check_copies(self) -> None:
        """Those that the user no longer holds are checked for the last time."""
        if not self._copies:
            return
        written = [table for copy, version, table in self._copies if compat.version(copy) != version]
        unwritten = [
            (weakref.ref(x), version, table) for x, version, table in self._copies if compat.version(x) == version
        ]
        self._copies.clear()
        self._copies += [(copy, version, table) for held, version, table in unwritten if (copy := held()) is not None]
        if written:
            raise RuntimeError(
                f"Table '{written[0].name}' was written to through a view with another dtype, which is only a copy "
                "while the table is sharded. Compute the new values, and `weight.copy_` them."
            )

    def ask(self, request: Request, is_repeatable: bool = False) -> Any:
        return self.ask_all([request], is_repeatable)[0]

    def ask_all(self, requests: Sequence[Request], is_repeatable: bool = False) -> list[Any]:
        """Several reads, or one change."""
        first, call, site = requests[0], call_site(), None
        self._check_may_ask(call)
        self._check_copies()
        if isinstance(first, Change):
            self.engine.flush()  # queued lookups must see the earlier values
            what = f"{type(first).__name__} {[target.key for target in first.targets]}"
            site = Site(call, what, is_repeatable or type(first) is Change)
        with plainly():
            bodies = [encode(request) for request in requests]
        is_joint = site is not None and not site.is_repeatable
        with self.channel.session(joint_write(call, repr(site)) if is_joint else None):
            asked = self._asked = _Asked(requests, bodies, site, {})
            released = list(self._released)
            try:
                header = RequestHeader(first.priority, digest(*bodies, repr(site).encode()), released)
                self.channel.request(header, str(call))
            finally:
                self._asked = None
            del self._released[: len(released)]
        return [asked.results.get(body) for body in bodies]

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
        return self.ask(self._storing(node, table))

    def allocate(self, node: Node, table: Table) -> Stored:
        """Every rank calls it, and fills its own shard."""
        number = self.arrays.allocate(node, table.name, self.channel.mesh.ranks)
        return leased(node, number, self._released.append)

    def in_whole_rows(self, leaf: Leaf) -> Array:
        """A collective. A copy of a leaf, with an even share of its rows on each rank."""
        self.channel.exchange_headers(WHAT)
        bands = self.arrays.row_bands(leaf)
        own = next((band for band in bands if band.rank == self.channel.mesh.rank), None)
        block = torch.empty(len(own.rows) if own else 0, leaf.width, dtype=leaf.dtype, device="cpu")
        with self._serving():
            Tiling(self.arrays, leaf, bands).write_to(copy := Array(bands, own, block))
        return copy

    def new_state(self, table: Table, shape: tuple[int, ...], dtype: torch.dtype) -> OptimizerState:
        """Every rank calls it, and enters its own shard in `arrays.states`."""
        number = self.arrays.new_number(self.channel.mesh.ranks)
        return OptimizerState(shape, dtype, table.name, number, lease_on(number, self._released.append))

    def _storing(self, node: Node, table: Table) -> Store:
        return Store(detached(node), table.name, Local(self._released.append))

    # Gradients

    def begin_backward(self) -> None:
        self.gradients = {}
        self.engine.unsummed.begin_backward()
        for table in self.engine.tables:
            table.gradient.begin_backward()
        if self.gathered:
            self.gathered = {key: whole for key, whole in self.gathered.items() if key[0] is not Gradient}

    def record(self, request: Backpropagate | RowGradient) -> None:
        key = encode(request) if isinstance(request, Backpropagate) else (request.table, request.is_dense)
        if self.gradients.setdefault(key, request) is not request:
            self.gradients[key].add(request)

    def send_gradients(self) -> None:
        """A collective, after the backward pass."""
        requests, self.gradients = list(self.gradients.values()), {}
        if requests:
            self.ask_all(requests)
        self.channel.exchange_headers("the gradients of the tables' weights")

    # Serving

    def _serve(self, asking: Mapping[int, RequestHeader]) -> Collection[int]:
        """A collective. `asking` has the headers of the ranks whose turn it is. Returns those that were served."""
        channel, own = self.channel, self._asked if self.channel.mesh.rank in asking else None
        self._release({rank: header.released for rank, header in asking.items()})
        envelope = own and (own.site, own.bodies)
        is_shared = len(asking) == channel.mesh.size and len({header.digest for header in asking.values()}) == 1
        envelopes = [envelope] * channel.mesh.size if is_shared else channel.all_gather_unannounced(WHAT, envelope)
        sites: dict[Site | None, dict[int, list[bytes]]] = {}
        for rank in asking:
            site, bodies = envelopes[rank]  # type: ignore[misc]
            sites.setdefault(site, {})[rank] = bodies
        site = self._next_site(sites)
        with self._serving():
            requests = self._distinct(sites[site], own)
            if site is None:
                for body, (request, askers) in requests.items():
                    result = _bound(request, askers).run(self.arrays, askers)
                    if own and channel.mesh.rank in askers:
                        own.results[body] = result
            else:
                self._materialize(next(iter(requests.values()))[0].affects)
                changes = [_bound(request, askers) for request, askers in requests.values()]
                type(changes[0]).run_together(self.arrays, changes)
        return sites[site].keys()

    def _release(self, numbers: Mapping[int, Sequence[int]]) -> None:
        """Of the stored arrays that each rank no longer refers to. They ride in the headers of requests."""
        for rank, own in numbers.items():
            for number in own:
                self.arrays.release(number, rank)

    @contextmanager
    def _serving(self) -> Iterator[None]:
        with self.engine.exchanging(), plainly(), compat.profiler_label("whole_table"):
            self.engine.unsummed.build()
            yield
        scratch.release(WHAT)

    def _distinct(self, bodies: Mapping[int, list[bytes]], own: _Asked | None) -> dict[bytes, tuple[Any, list[int]]]:
        """Each request once, with the ranks that made it."""
        mine = dict(zip(own.bodies, own.requests, strict=True)) if own and self.channel.mesh.rank in bodies else {}
        requests: dict[bytes, tuple[Any, list[int]]] = {}
        for rank, theirs in bodies.items():
            for body in dict.fromkeys(theirs):
                if body not in requests:
                    requests[body] = mine.get(body) or decode(body, self.channel.mesh.device), []
                requests[body][1].append(rank)
        return requests

    def _next_site(self, sites: Mapping[Any, Collection[int]]) -> Site | None:
        """Ranks at different writes: those that make an extra one are behind, and the fewer or earlier in the file."""
        if None in sites:
            return None
        site = min(sites, key=lambda x: (len(sites[x]), x.call.line, min(sites[x])))
        now = self.channel.turn
        self._missed = {other: entry for other, entry in self._missed.items() if entry[0] == now}
        if late := sorted(self._missed.get(site, (now, set()))[1] & set(sites[site])):
            raise RuntimeError(
                f"Ranks {late} reached the write to a table at {site.call} after other ranks had made it, "
                "so it would be made twice. Before it, the ranks made different writes. Make each write on every rank, "
                "or call `trainer.strategy.barrier()` after those that only some make."
            )
        if not site.is_repeatable:
            self._missed[site] = now, set(self.channel.mesh.ranks) - set(sites[site])
        return site

    # Materializing. See Note [Derived tensors are computed before their table is written].

    def readers(self, is_changing: LeafTest) -> list[LazyStorage]:
        """This rank's storages whose values would change with these leaves, and should not."""
        if not self.storages:
            return []
        return [
            storage
            for storage in self.storages
            if storage.real is None
            and not storage.is_alias
            and any(is_changing(x.leaf) for x in storage.node.uses.values())
        ]

    def has_to_materialize(self, is_changing: LeafTest) -> bool:
        """Materializing also frees what this rank has released, which would otherwise wait for its next request."""
        return bool(self._released or self.readers(is_changing))

    def prepare_change(self, point: str, is_changing: LeafTest = is_table_leaf) -> None:
        """A collective, before the ranks change their shards of these leaves by themselves."""
        self._check_copies()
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
        waiting: dict[bytes, tuple[Store, list[tuple[LazyStorage, TableLeaf | None]]]] = {}
        for storage in self.readers(is_changing):
            # Gradients may still flow through a differentiable expression, so it keeps its form and reads a copy.
            changing: dict[Any, Any] = {x.leaf.key: x.leaf for x in storage.node.uses.values() if is_changing(x.leaf)}
            for leaf in changing.values() if storage.node.is_differentiable else [None]:
                request = self._storing(leaf or storage.node, self.arrays.tables[leaf.table] if leaf else storage.table)
                waiting.setdefault(encode(request), (request, []))[1].append((storage, leaf))
        own = _Asked([waiting[body][0] for body in sorted(waiting)], sorted(waiting), None, {})
        released = list(self._released)
        headers = self.channel.all_gather_headers(WHAT, _MaterializingHeader(digest(*own.bodies), released))
        del self._released[: len(released)]
        self._release({rank: header.released for rank, header in enumerate(headers)})
        bodies = [own.bodies] * len(headers)
        if len({header.digest for header in headers}) > 1:
            bodies = self.channel.all_gather_unannounced(WHAT, own.bodies)
        for body, (request, askers) in self._distinct(dict(enumerate(bodies)), own).items():
            stored = _bound(request, askers).run(self.arrays, askers)
            for storage, leaf in waiting.get(body, (None, ()))[1]:
                snapshot = replace(stored, snapshot_of=leaf and leaf.gradient_to)
                storage.node = substitute(storage.node, leaf.key, snapshot) if leaf else stored


def joint_write(call: CallSite, what: str) -> JointWrite:
    return JointWrite(digest(repr((call, what)).encode()), str(call))


def _bound(request: Request, askers: Sequence[int]) -> Any:
    """Tell a request's operands which ranks hold them."""
    for node in request.nodes:
        for use in node.uses.values():
            if isinstance(use.leaf, Operand):
                use.leaf.tensor.holders = askers
    return request


def service_of(table: Table) -> Service:
    """A table's parameter leads to the service of the model that it is in."""
    service: Service = table.weight.__dict__[_MARK]
    return service


def engine_of(table: Table) -> LookupEngine:
    return service_of(table).engine
