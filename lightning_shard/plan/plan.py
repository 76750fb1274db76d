"""The public plan."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_shard.plan import limits, plan_file
from lightning_shard.plan.estimate import EstimatedPlan
from lightning_shard.plan.messages import errors_about
from lightning_shard.plan.report import render_text


@dataclass(frozen=True, repr=False)
class ShardingPlan(EstimatedPlan):
    """Which rank holds which part of each table. `str(plan)` is the report."""

    def to_dict(self) -> dict[str, Any]:
        return plan_file.encode(self)

    @classmethod
    def from_dict(cls, data: object) -> ShardingPlan:
        # Importing pydantic takes a quarter of a second, which a run that reads no plan should not pay.
        from lightning_shard.plan.plan_schema import decode

        plan = decode(data)
        return cls(plan.tables, plan.specs, plan.cluster, plan.unsharded, plan.ids_per_sample, plan.traffic)

    def save(self, path: str | os.PathLike) -> None:
        """Write the plan as JSON that `read` and the strategy's `plan=` accept."""
        # A lone surrogate in a name has no UTF-8, and its backslash escape is also JSON's.
        Path(path).write_text(plan_file.dumps(self.to_dict()) + "\n", encoding="utf-8", errors="backslashreplace")

    @classmethod
    def read(cls, path: str | os.PathLike) -> ShardingPlan:
        """Read and check a saved or hand-written plan."""
        with errors_about(os.fspath(path)):
            content = limits.read_limited(path, limits.MOST_JSON_BYTES, "a plan")
            return cls.from_dict(plan_file.loads(content))

    def __str__(self) -> str:
        return render_text(self)

    def __repr__(self) -> str:
        return f"<ShardingPlan of {len(self.tables)} tables on {self.cluster.world_size} ranks>"
