"""Checking the arguments that the Trainer's strategy and Fabric's share."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

import torch

from lightning_shard.fsdp.choice import parse_shard_dense
from lightning_shard.plan.options import KERNELS, TableOptions, choice, parse_tables
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.sizes import parse_size
from lightning_shard.reshard.settings import Settings
from lightning_shard.runtime.runtime import Options, Runtime

_WIRE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def runtime_for(
    *,
    tables: Mapping[str, Mapping[str, Any] | TableOptions] | None,
    plan: str | os.PathLike | ShardingPlan | None,
    memory_per_rank: int | str | None,
    kernel: str,
    partition_optimizer: bool,
    shard_dense: object,
    wire_dtype: str | None,
    batch_size: int,
    lazy_lookups: bool,
    tune_process: bool,
    async_checkpoints: bool,
    incremental_checkpoints: bool,
    storage_options: dict[str, Any] | None,
    state_dict_type: str,
    pad_evaluation: bool,
) -> Runtime:
    """`ShardedEmbeddingStrategy` documents the arguments."""
    if not isinstance(batch_size, int) or batch_size < 1:
        raise ValueError(f"batch_size must be a whole number above 0, not {batch_size!r}.")
    _require_bools(
        async_checkpoints=async_checkpoints,
        incremental_checkpoints=incremental_checkpoints,
        pad_evaluation=pad_evaluation,
    )
    state_dict_type = choice("state_dict_type", state_dict_type, ["sharded", "full"])
    if state_dict_type == "full" and (async_checkpoints or incremental_checkpoints):
        raise ValueError(
            'state_dict_type="full" writes one whole file while training waits, so it cannot be combined with '
            'async_checkpoints or incremental_checkpoints. Turn those off, or use "sharded".'
        )
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict for fsspec, not a {type(storage_options).__name__}.")
    if plan is not None and not isinstance(plan, ShardingPlan):
        plan = ShardingPlan.read(plan)

    settings = Settings(
        tables=parse_tables(tables),
        plan=plan,
        memory_per_rank=None if memory_per_rank is None else parse_size(memory_per_rank),
        kernel=choice("kernel", kernel, KERNELS),
        partition_optimizer=partition_optimizer,
        shard_dense=parse_shard_dense(shard_dense),
        batch_size=batch_size,
    )
    options = Options(
        wire_dtype=_parse_wire_dtype(wire_dtype),
        lazy_lookups=lazy_lookups,
        tune_process=tune_process,
        async_checkpoints=async_checkpoints,
        incremental_checkpoints=incremental_checkpoints,
        storage_options=storage_options,
        state_dict_type=state_dict_type,
        pad_evaluation=pad_evaluation,
    )
    return Runtime(settings, options)


def refuse_unknown_options(given: Collection[str], valid: Collection[str]) -> None:
    for name in given:
        if name not in valid:
            raise TypeError(f"ShardedEmbeddingStrategy has no option {name!r}. Choose from: {', '.join(valid)}.")


def _require_bools(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}.")


def _parse_wire_dtype(name: str | None) -> torch.dtype | None:
    if not name:
        return None
    return _WIRE_DTYPES[choice("wire_dtype", name, list(_WIRE_DTYPES))]
