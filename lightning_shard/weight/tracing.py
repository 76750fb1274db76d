"""What is checked before each use of a table, be it a lookup or a computation with its weight."""

from __future__ import annotations

import torch

from lightning_shard import compat
from lightning_shard.phase import Phase
from lightning_shard.store.table import Table
from lightning_shard.weight.remote.service import service_of


def check_before_use(table: Table) -> None:
    """Raise if the model is being traced or exported, or if a write that was meant for a table has not reached it."""
    service = service_of(table)
    is_exporting = Phase.FORWARD not in service.engine.phases.activities and compat.is_exporting()
    if is_exporting or torch.jit.is_tracing():
        raise tracing_error(table)
    if service.watched.copies:
        service.watched.check()


def tracing_error(table: Table) -> RuntimeError:
    return RuntimeError(
        f"Table '{table.name}' is sharded, so a traced or exported model could not look it up. Call "
        "`strategy.unshard()` on every rank first."
    )
