"""Rounds: queued lookups go out together, and their gradients go back together."""

from __future__ import annotations

import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.profiler import record_function

from lightning_shard import internals
from lightning_shard.tables.arrays import own_storage
from lightning_shard.tables.banks import Bank, banks_of
from lightning_shard.tables.channel import Channel, Words
from lightning_shard.tables.gradients import Contribution, add_gradients, add_rows
from lightning_shard.tables.lookups import Lookup
from lightning_shard.tables.messages import Letter, Request, describe, label_parcels, read_requests
from lightning_shard.tables.replicas import ReplicaGradients
from lightning_shard.tables.routing import Parcel, Piece, make_parcels
from lightning_shard.tables.table import Table

_MANY_ROUNDS = 6
_FLAGS_IN_A_WORD = 63


class Exchange:
    """Answers the lookups of one model's tables on this rank, and serves the other ranks'."""

    def __init__(self, tables: Sequence[Table], channel: Channel) -> None:
        self.tables, self.channel = list(tables), channel
        self.banks: list[Bank] = []
        self.wire_dtype: torch.dtype | None = None
        self.lazy = True
        self.in_step = False  # lookups wait for company
        self.served = False  # the other ranks answer lookups that they do not make themselves
        self.counts: Counter[str] = Counter()
        self.observer: Callable[[Sequence[Parcel]], None] | None = None
        self._warned = False
        self._recorded: dict[Lookup, None] | None = None  # the lookups that the running backward pass has reached
        self.forget()

    def forget(self) -> None:
        """Drop what refers to earlier lookups, and take note of the tables' present banks."""
        self.banks = banks_of(self.tables)
        self._queue: list[Lookup] = []
        self._rounds_in_step = 0
        self._last_round: tuple[list[Lookup], dict[int, Parcel], dict[int, Request]] = ([], {}, {})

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
            self.in_step, self._queue = False, []

    def enqueue(self, lookup: Lookup) -> None:
        self._queue.append(lookup)
        self.counts["lookups"] += 1

    def flush(self) -> None:
        """Give every queued lookup its value."""
        lookups, self._queue = self._queue, []
        if not lookups:
            return
        with torch.no_grad():
            with record_function("lightning_shard::route"):
                parcels = self._route_outside_step(lookups) if not self.served else make_parcels(lookups)
                labelled = label_parcels(parcels, self.banks)
            heard = self.channel.ask([describe(labelled, rank) for rank in range(self.channel.size)])
            answers = self._round(lookups, labelled, heard)
            with record_function("lightning_shard::expand"):
                _fill(lookups, parcels, answers)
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
        requests = read_requests(heard, self.banks)
        with record_function("lightning_shard::send_ids"):
            letter = Letter(self.channel, "the ids of a lookup")
            for parcel in parcels.values():
                letter.put_keys(parcel)
            for request in requests.values():
                letter.expect_keys(request)
            letter.send()
        with record_function("lightning_shard::read_rows"):
            reply = Letter(self.channel, "the rows of a lookup")
            for request in requests.values():
                letter.take_keys(request)
                reply.put(request.answer().to(self._row_dtype(request.bank)), request.row_counts)
                self.counts["rows_served"] += sum(request.key_counts)
        with record_function("lightning_shard::send_rows"):
            for parcel in parcels.values():
                reply.expect(parcel.row_counts, self._row_dtype(parcel.bank), parcel.bank.kind.width)
            reply.send()
        self._last_round = (
            [lookup for lookup in lookups if lookup.differentiable],
            {label: parcel for label, parcel in parcels.items() if parcel.kind.differentiable},
            {label: request for label, request in requests.items() if request.kind.differentiable},
        )
        return {parcel: reply.take().to(parcel.bank.kind.dtype) for parcel in parcels.values()}

    def _row_dtype(self, bank: Bank) -> torch.dtype:
        return self.wire_dtype if self.wire_dtype and bank.kind.dtype.itemsize > 2 else bank.kind.dtype

    def _gradient_dtype(self, bank: Bank) -> torch.dtype:
        # Gradients of a mean loss underflow in fp16, and scaled ones overflow. bf16 is as small and does neither.
        return torch.bfloat16 if self._row_dtype(bank) != bank.kind.dtype else bank.kind.dtype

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
        if self._recorded is None:
            raise RuntimeError(
                f"A backward pass that the strategy did not start reached the sharded table '{lookup.table.name}', "
                "whose gradient would be lost. Use `self.manual_backward(loss)` in a Trainer with "
                "ShardedEmbeddingStrategy, or call `strategy.unshard()` first."
            )
        lookup.gradient = gradient if lookup.gradient is None else gradient + lookup.gradient
        self._recorded[lookup] = None

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        """Around a backward pass. See Note [Gradients wait in `.grad`]."""
        recorded: dict[Lookup, None] = {}
        packed: list[tuple[dict[int, Parcel], list[Tensor]]] = []
        replicas = ReplicaGradients([table for table in self.tables if table.replicated])

        def pack() -> None:
            packed.append(self._pack_gradients(list(recorded)))

        # Packed before DDP finishes: it writes to dense gradients, which autograd may have aliased with recorded ones.
        hook = loss.register_hook(lambda _: internals.after_backward(pack)) if loss.requires_grad else None
        self._recorded = recorded
        try:
            with self.channel.waiting_for("the dense gradients"):
                yield
        finally:
            self._recorded = None
            if hook is not None:
                hook.remove()
        if len(packed) != 1:  # the module's own `backward` ran no pass from `loss`, or several
            pack()
        for lookup in recorded:
            lookup.gradient = None
        with torch.no_grad():
            self._deliver({lookup.table for lookup in recorded}, *packed[-1], replicas)

    def _pack_gradients(self, lookups: list[Lookup]) -> tuple[dict[int, Parcel], list[Tensor]]:
        with torch.no_grad(), record_function("lightning_shard::sum_gradients"):
            last_lookups, parcels, _ = self._last_round
            if set(lookups) != set(last_lookups):
                parcels = label_parcels(make_parcels(lookups), self.banks)
            return parcels, [parcel.reduce().to(self._gradient_dtype(parcel.bank)) for parcel in parcels.values()]

    def _deliver(
        self, used: set[Table], parcels: dict[int, Parcel], gradients: list[Tensor], replicas: ReplicaGradients
    ) -> None:
        # Words: whether the keys are the last round's, which tables have a gradient, the replicas' sizes, the parcels.
        flags, sizes = _to_words([table in used for table in self.tables]), replicas.sizes()
        common = [parcels is self._last_round[1], *flags, *sizes]
        heard = self.channel.meet(
            "the tables' gradients", [common + describe(parcels, rank) for rank in range(self.channel.size)]
        )
        any_flags = [0] * len(flags)
        for words in heard:
            any_flags = [ours | theirs for ours, theirs in zip(any_flags, words[1:], strict=False)]
        tables = [t for i, t in enumerate(self.tables) if any_flags[i // _FLAGS_IN_A_WORD] >> i % _FLAGS_IN_A_WORD & 1]

        if tables:
            known = all(words[0] for words in heard)
            requests = self._last_round[2] if known else read_requests([w[len(common) :] for w in heard], self.banks)
            contributions = self._send_gradients(parcels, gradients, requests, with_keys=not known)
            with record_function("lightning_shard::accumulate"):
                _accumulate(tables, contributions, self.channel.size)
        with record_function("lightning_shard::reduce_replicas"):
            tables += replicas.reduce(self.channel, [words[1 + len(flags) : len(common)] for words in heard])
        for table in tables:
            table.unstepped = True
        self._last_round = ([], {}, {})

    def _send_gradients(
        self, parcels: dict[int, Parcel], gradients: list[Tensor], requests: dict[int, Request], with_keys: bool
    ) -> dict[Bank, list[Contribution]]:
        with record_function("lightning_shard::send_gradients"):
            letter = Letter(self.channel, "the tables' gradients")
            for parcel, rows in zip(parcels.values(), gradients, strict=True):
                if with_keys:
                    letter.put_keys(parcel)
                letter.put(rows, parcel.row_counts)
            for request in requests.values():
                if with_keys:
                    letter.expect_keys(request)
                letter.expect(request.row_counts, self._gradient_dtype(request.bank), request.bank.kind.width)
            letter.send()
        contributions: dict[Bank, list[Contribution]] = {}
        for request in requests.values():
            if with_keys:
                letter.take_keys(request)
            rows = letter.take().to(request.bank.kind.dtype)
            contributions.setdefault(request.bank, []).append(request.contribution(rows))
        return contributions


def _fill(lookups: list[Lookup], parcels: list[Parcel], answers: dict[Parcel, Tensor]) -> None:
    results: dict[Piece, Tensor] = {}
    for parcel in parcels:
        rows = answers[parcel] if parcel in answers else parcel.bank.read(parcel.keys)
        results.update(zip(parcel.pieces, parcel.expand(rows), strict=True))
    for lookup in lookups:
        bands = [results[lookup, lane] for lane in lookup.table.lanes]
        value = bands[0] if len(bands) == 1 else torch.cat(bands, dim=1)
        if lookup.pooling is not None:
            lookup.rows, value = value, lookup.pooling(value, lookup.learned_factors)
        # Autograd places an in-place change to a view by its storage offset, which a pending result reports as 0.
        lookup.value = own_storage(value.view(lookup.shape).to(lookup.device, lookup.table.dtype))


def _accumulate(tables: list[Table], contributions: dict[Bank, list[Contribution]], ranks: int) -> None:
    by_bank: dict[Bank, list[Table]] = {}
    for table in tables:
        if table.bank is not None:
            by_bank.setdefault(table.bank, []).append(table)
        else:
            add_rows(table, table.weight.new_empty(0, dtype=torch.int64), table.weight.detach())
    for bank, members in by_bank.items():
        add_gradients(bank, sorted(members, key=lambda table: table.start), contributions.get(bank, []), ranks)


def _to_words(flags: list[bool]) -> list[int]:
    return [
        sum(flag << bit for bit, flag in enumerate(flags[start : start + _FLAGS_IN_A_WORD]))
        for start in range(0, len(flags), _FLAGS_IN_A_WORD)
    ]


def _call_site() -> str:
    libraries = (str(Path(torch.__file__).parent), str(Path(internals.__file__).parent))
    frame = next(frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(libraries))
    return f"{frame.filename}:{frame.lineno}"
