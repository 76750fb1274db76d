"""The checkpoint entry that lets half-size tables go on with the noise where a save left it.

See Note [Half-size rows].
"""

from __future__ import annotations

from collections.abc import Mapping

from lightning_shard.store.table import Table

NOISE = "lightning_shard.rounding_noise"  # a key of the checkpoint dict

# By table name: the `NoiseSeeds.position` of its updates, and that of the writes to it.
Positions = dict[str, list[tuple[int, int]]]


def noise_entry(tables: Mapping[str, Table]) -> dict[str, Positions]:
    """What to add to a checkpoint. It is empty if no table is rounded."""
    positions = {
        name: [table.seeds.position, table.write_seeds.position] for name, table in tables.items() if table.codec.rounds
    }
    return {NOISE: positions} if positions else {}


def resume_noise(tables: Mapping[str, Table], positions: Positions) -> None:
    for name, table in tables.items():
        if name in positions:
            table.seeds.position, table.write_seeds.position = positions[name]
