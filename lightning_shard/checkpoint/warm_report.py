"""The lines in which a warm start says what it did."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightning_shard.checkpoint.warm_renaming import module_of


class Outcome(NamedTuple):
    """What happened to one tensor."""

    values: str
    optimizer_state: str | None = None  # None for a buffer, or if the optimizer keeps no state


def report(outcomes: Mapping[str, Outcome], skipped: Sequence[str]) -> list[str]:
    """`outcomes` are by the model's keys. `skipped` are the checkpoint's keys that were not loaded."""
    left_out = dict.fromkeys(skipped, Outcome("only in the checkpoint, skipped"))
    rows = [*_by_module(outcomes), *_by_module(left_out)]
    width = max(len(name) for name, _ in rows)
    return [f"{name:<{width}}  {'; '.join(filter(None, outcome))}" for name, outcome in rows]


def _by_module(outcomes: Mapping[str, Outcome]) -> list[tuple[str, Outcome]]:
    """A row for each module, or for each of its tensors if they fared differently."""
    modules: dict[str, dict[str, Outcome]] = {}
    for key, outcome in outcomes.items():
        modules.setdefault(module_of(key), {})[key] = outcome
    rows = []
    for module, tensors in modules.items():
        values = {outcome.values for outcome in tensors.values()}
        states = {outcome.optimizer_state for outcome in tensors.values() if outcome.optimizer_state}
        if len(values) == 1 and len(states) <= 1:
            rows.append((module, Outcome(*values, *states)))
        else:
            rows.extend(tensors.items())
    return rows
