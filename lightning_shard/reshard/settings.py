"""What the user has asked of the planner, and how to tell whether an earlier run asked for the same."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace

import xxhash

from lightning_shard.fsdp.choice import ShardDense
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.specs import Cluster, TableSpec


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The strategy's arguments that bear on the plan."""

    tables: dict[str, TableOptions]
    plan: ShardingPlan | None = None
    memory_per_rank: int | None = None
    kernel: str = "auto"
    partition_optimizer: bool = False
    shard_dense: ShardDense = False
    batch_size: int = Cluster.batch_size

    @property
    def are_defaults(self) -> bool:
        return self == Settings(tables={})

    def for_comparison(self) -> dict[str, object]:
        """Values that must be equal on all ranks, by their name in an error. Functions in `init` cannot be compared."""
        values = dict(vars(self))
        values["tables"] = {key: asdict(replace(options, init=None)) for key, options in self.tables.items()}
        values["plan"] = self.plan and self.plan.tables
        return {f"the option {name}": value for name, value in values.items()}


def fingerprint_of(
    settings: Settings, options: Mapping[str, TableOptions], specs: Sequence[TableSpec], cluster: Cluster
) -> str:
    """A hash of the settings, the tables and the ranks. The optimizers are left out, since evaluation has none.

    Only values that differ from their defaults count, so a release that adds an option keeps the same hashes.
    """
    asked = {
        "settings": _changed_fields(settings, ignored=("tables", "plan")),
        "plan": settings.plan and settings.plan.to_dict()["tables"],
        "tables": [_changed_fields(spec, ignored=("update",)) for spec in specs],
        "options": [_changed_fields(options[spec.name], ignored=("init",)) for spec in specs],
        "ranks": [cluster.world_size, cluster.ranks_per_host],
    }
    return xxhash.xxh3_64_hexdigest(json.dumps(asked, sort_keys=True, default=str).encode())


def _changed_fields(instance: Settings | TableOptions | TableSpec, ignored: Sequence[str]) -> dict[str, object]:
    changed = {}
    for field in fields(instance):
        value = getattr(instance, field.name)
        if field.name not in ignored and value != field.default:
            changed[field.name] = value
    return changed
