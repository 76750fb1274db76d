"""Describing a live model's tables to the planner."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.plan.specs import TableSpec, UpdateSpec
from lightning_shard.store.table import Table


def table_specs(sharded: ShardedModel, adapters: Sequence[OptimizerAdapter]) -> list[TableSpec]:
    updates: dict[str, UpdateSpec] = {}
    for adapter in adapters:
        for table, group in adapter.groups().items():
            earlier = updates.get(table.name, UpdateSpec())
            updates[table.name] = _combined(earlier, adapter.describe(table, group))
    return [
        TableSpec(
            name=name,
            rows=table.rows,
            cols=table.cols,
            dtype=str(table.dtype).removeprefix("torch."),
            poolable=any(isinstance(m, nn.EmbeddingBag) and m.mode != "max" for m in table.modules.values()),
            update=updates.get(name, UpdateSpec()),
            queries_per_sample=_queries_per_sample(sharded.model, table),
            bookkeeping=sum(dtype.itemsize for dtype in table.bookkeeping_layout.values()),
            stored_dtype=_stored_dtype(table),
        )
        for name, table in sharded.tables.items()
    ]


def _combined(first: UpdateSpec, second: UpdateSpec) -> UpdateSpec:
    """For a table in two optimizers. Each keeps its own state, and the gradient is dense if either needs that."""
    return UpdateSpec(
        rule="dense" if first.rule == "dense" else second.rule,
        state_per_element=first.state_per_element + second.state_per_element,
        state_per_row=first.state_per_row + second.state_per_row,
    )


def _stored_dtype(table: Table) -> str | None:
    if table.options.dtype and table.dtype != torch.float32:
        raise ValueError(
            f"Table '{table.name}' has dtype='bf16', which stores the rows of a float32 table at half size, but the "
            f"table is {str(table.dtype).removeprefix('torch.')}. Drop the option, or keep the table float32, with "
            "precision='32-true' or 'bf16-mixed'."
        )
    return None if table.stored_dtype == table.dtype else "bfloat16"


def _queries_per_sample(model: nn.Module, table: Table) -> float:
    """An output layer that is tied to a table mostly gets one query for each id that the table looked up."""
    if table.options.queries_per_sample:
        return table.options.queries_per_sample
    tied_modules = [model.get_submodule(key.rpartition(".")[0]) for key in table.tied]
    if any(isinstance(module, nn.Linear) for module in tied_modules):
        return table.options.ids_per_sample or 1.0
    return 0.0
