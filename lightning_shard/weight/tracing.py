"""Refusing to trace or export a model whose tables are sharded."""

from __future__ import annotations

import torch

from lightning_shard import compat
from lightning_shard.phase import Phase
from lightning_shard.store.table import Table
from lightning_shard.weight.remote.service import engine_of


def refuse_tracing(table: Table) -> None:
    if compat.is_tracing() or (
        Phase.FORWARD not in engine_of(table).phases.activities and torch.compiler.is_exporting()
    ):
        raise RuntimeError(
            f"Table '{table.name}' is sharded, so a traced or exported model could not look it up. Call "
            "`strategy.unshard()` on every rank first."
        )
