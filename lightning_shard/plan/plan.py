"""The public plan."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_shard.plan import plan_file, typed_values
from lightning_shard.plan.estimate import EstimatedPlan
from lightning_shard.plan.report import render_text


@dataclass(frozen=True, repr=False)
class ShardingPlan(EstimatedPlan):
    """Which rank holds which part of each table. `str(plan)` is the report."""

    def to_dict(self) -> dict[str, Any]:
        return plan_file.encode(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> ShardingPlan:
        return cls(**plan_file.decode(data))

    def save(self, path: str | os.PathLike) -> None:
        """Write the plan as JSON that `read` and the strategy's `plan=` accept."""
        # A lone surrogate in a name has no UTF-8, and its backslash escape is also JSON's.
        Path(path).write_text(plan_file.dumps(self.to_dict()) + "\n", encoding="utf-8", errors="backslashreplace")

    @classmethod
    def read(cls, path: str | os.PathLike) -> ShardingPlan:
        """Read and check a saved or hand-written plan."""
        try:
            content = typed_values.read_limited(path, typed_values.MOST_JSON_BYTES, "a plan")
            return cls.from_dict(plan_file.loads(content))
        except ValueError as error:
            raise ValueError(f"{typed_values.printable(os.fspath(path))}: {typed_values.brief(error)}") from None

    def __str__(self) -> str:
        return render_text(self)

    def __repr__(self) -> str:
        return f"<ShardingPlan of {len(self.tables)} tables on {self.cluster.world_size} ranks>"
