"""What the tables did, for Lightning's loggers."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_shard.runtime.runtime import Runtime
from lightning_shard.store.table import by_store

_COUNTS = ("lookups", "unique_ids", "rows_served", "bytes", "rounds")


def log_values(trainer: Trainer, values: dict[str, float]) -> None:
    values = {f"sharding/{name}": value for name, value in values.items()}
    trainer.callback_metrics.update({name: torch.tensor(value, device="cpu") for name, value in values.items()})
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.log_metrics(values, step=trainer.global_step)


class TrafficLogger:
    """Adds up the training batches since it last logged."""

    def __init__(self, runtime: Runtime, log_traffic: bool) -> None:
        self._runtime, self._log_traffic = runtime, log_traffic
        self._batches = 0
        self._counts: Counter[Any] = Counter()
        self._start: Counter[str] | None = None

    def _now(self) -> Counter[str]:
        return self._runtime.sharded.engine.counts + Counter(bytes=self._runtime.channel.bytes_sent)

    def begin_batch(self) -> None:
        self._batches += 1
        if self._start is None:
            self._start = self._now()

    def pause(self) -> None:
        if self._start is not None:
            self._counts += self._now() - self._start
        self._start = None

    def log(self, trainer: Trainer, at_least: int) -> None:
        """A collective, if there is anything to log and `at_least` batches have run."""
        if self._batches < at_least:
            return
        self.pause()
        batches, counts, self._batches, self._counts = self._batches, self._counts, 0, Counter()
        cached = [
            table for table in self._runtime.sharded.tables.values() if table.plan and table.plan.storage != "device"
        ]
        events = {
            table: own
            for table in self._runtime.sharded.tables.values()
            if (own := table.take_event_counts()) is not None
        }
        if not (cached or events or self._log_traffic):
            return
        for table, own in events.items():
            counts.update({(table.name, event): count for event, count in own.items()})
        for store in by_store(cached):
            for table, (hits, reads) in store.take_cache_counts().items():
                counts.update({f"hits/{table.name}": hits, f"reads/{table.name}": reads})
        by_rank = self._runtime.channel.all_gather_object("the tables' metrics", counts)
        total: Counter[Any] = sum(by_rank, Counter())
        values = {
            f"cache_hit_rate/{table.name}": total[f"hits/{table.name}"] / reads
            for table in cached
            if (reads := total[f"reads/{table.name}"])
        }
        for table in events:
            summary = table.summarize_events(_events_of(table.name, total), warns=trainer.is_global_zero)
            values |= {f"{name}/{table.name}": value for name, value in summary.items()}
        if self._log_traffic:
            values |= {name: total[name] / batches / len(by_rank) for name in _COUNTS}
            values["busiest_rank_share"] = max(own["rows_served"] for own in by_rank) / max(total["rows_served"], 1)
        log_values(trainer, values)


def _events_of(name: str, total: Counter[Any]) -> Counter[str]:
    return Counter({key[1]: count for key, count in total.items() if isinstance(key, tuple) and key[0] == name})
