"""The `.metadata` file of a checkpoint directory. docs/checkpoints.md has the whole format.

Note [The manifest]
`.metadata` starts with the pickle that torch.distributed.checkpoint reads, and ends with the same index as JSON. Only
the JSON is read here: a pickle can run code, and names classes that a later torch may move.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import xxhash
from torch import Tensor

FORMAT = 1
METADATA = ".metadata"

Piece = tuple[tuple[int, ...], Tensor]  # a box of a larger tensor: where it starts, and its values


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written or read."""


def seal(index: bytes, manifest: Mapping[str, Any]) -> bytes:
    """The contents of `.metadata`. Every format ends this way, so that any release can tell the version."""
    text = json.dumps(manifest, separators=(",", ":")).encode()
    data = index + text + len(text).to_bytes(8, "little")
    return data + xxhash.xxh3_64_digest(data)


def unseal(data: bytes, name: str) -> bytes:
    """The manifest's JSON, from the contents of the file `name`."""
    if xxhash.xxh3_64_digest(data[:-8]) != data[-8:]:
        raise CheckpointError(f"{name} is damaged or was not written by lightning-shard: its checksum is wrong.")
    return data[-16 - int.from_bytes(data[-16:-8], "little") : -16]
