"""What the tables did, for Lightning's loggers."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import torch
from lightning.pytorch import Trainer

from lightning_shard.runtime.runtime import Runtime
from lightning_shard.store.table import Table, by_store

_COUNTS = ("lookups", "unique_ids", "rows_served", "bytes", "rounds")


def log_values(trainer: Trainer, values: dict[str, float]) -> None:
    values = {f"sharding/{name}": value for name, value in values.items()}
    trainer.callback_metrics.update({name: torch.tensor(value, device="cpu") for name, value in values.items()})
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.log_metrics(values, step=trainer.global_step)


@dataclass
class _Counts:
    """Of one rank, or summed over all."""

    traffic: Counter[str] = field(default_factory=Counter)
    cache_hits: Counter[str] = field(default_factory=Counter)  # by table, as are the rest
    cache_reads: Counter[str] = field(default_factory=Counter)
    events: dict[str, Counter[str]] = field(default_factory=dict)

    def add(self, other: _Counts) -> None:
        self.traffic += other.traffic
        self.cache_hits += other.cache_hits
        self.cache_reads += other.cache_reads
        for name, events in other.events.items():
            self.events[name] = self.events.get(name, Counter()) + events


class TrafficLogger:
    """Adds up the training batches since it last logged."""

    def __init__(self, runtime: Runtime, log_traffic: bool) -> None:
        self._runtime = runtime
        self._log_traffic = log_traffic
        self._batches = 0
        self._traffic: Counter[str] = Counter()
        self._start: Counter[str] | None = None  # the running totals when counting last began; None during a pause

    def _running_totals(self) -> Counter[str]:
        return self._runtime.sharded.engine.counts + Counter(bytes=self._runtime.channel.bytes_sent)

    def begin_batch(self) -> None:
        self._batches += 1
        if self._start is None:
            self._start = self._running_totals()

    def pause(self) -> None:
        """Until the next training batch, so that a validation is not counted."""
        if self._start is not None:
            self._traffic += self._running_totals() - self._start
        self._start = None

    def log(self, trainer: Trainer, at_least: int) -> None:
        """A collective, if there is anything to log and `at_least` batches have run."""
        batches = self._batches
        if batches < at_least:
            return
        tables = self._runtime.sharded.tables
        cached = [table for table in tables.values() if table.plan and table.plan.storage != "device"]
        own = self._take_counts(cached)
        if not (cached or own.events or self._log_traffic):
            return
        by_rank: list[_Counts] = self._runtime.channel.all_gather_object("the tables' metrics", own)
        total = _Counts()
        for counts in by_rank:
            total.add(counts)

        values = {f"cache_hit_rate/{name}": total.cache_hits[name] / reads for name, reads in total.cache_reads.items()}
        for name in own.events:
            summary = tables[name].summarize_events(total.events[name], warns=trainer.is_global_zero)
            values |= {f"{event}/{name}": value for event, value in summary.items()}
        if self._log_traffic:
            values |= {name: total.traffic[name] / batches / len(by_rank) for name in _COUNTS}
            busiest = max(counts.traffic["rows_served"] for counts in by_rank)
            values["busiest_rank_share"] = busiest / max(total.traffic["rows_served"], 1)
        log_values(trainer, values)

    def _take_counts(self, cached: list[Table]) -> _Counts:
        """This rank's, which then start again from zero."""
        self.pause()
        counts = _Counts(traffic=self._traffic)
        self._batches = 0
        self._traffic = Counter()
        for name, table in self._runtime.sharded.tables.items():
            events = table.take_event_counts()
            if events is not None:
                counts.events[name] = events
        for store in by_store(cached):
            for stored, (hits, reads) in store.take_cache_counts().items():
                counts.cache_hits[stored.name] += hits
                counts.cache_reads[stored.name] += reads
        return counts
