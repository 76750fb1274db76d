"""The `.metadata` file of a checkpoint directory. docs/checkpoints.md has the whole format.

Note [The manifest]
`.metadata` starts with the pickle that torch.distributed.checkpoint reads, and ends with the same index as JSON. Only
the JSON is read here: a pickle can run code, and names classes that a later torch may move.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

FORMAT = 2  # the newest. See `format_of`
METADATA = ".metadata"
ROW_NUMBER = np.dtype("<u4")  # in a patch
_DATA_FILE = re.compile(r"__[\w.]+_(?P<token>[0-9a-f]{12})\.distcp")

Piece = tuple[tuple[int, ...], Tensor]  # a box of a larger tensor: where it starts, and its values


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written or read."""


def format_of(manifest: Mapping[str, Any]) -> int:
    """The oldest format that can say it. A reader of format 1 would ignore patches, and return stale rows."""
    return 2 if any("patches" in chunk for entry in manifest["tensors"].values() for chunk in entry["chunks"]) else 1


def with_patches(item: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """An item, and then its patches from the oldest to the newest."""
    return [item, *item.get("patches", ())]


def data_file(label: str, token: str) -> str:
    return f"__{label}_{token}.distcp"


def token_in(name: str) -> str | None:
    """That of the save which a data file belongs to. None for any other file."""
    return match["token"] if (match := _DATA_FILE.fullmatch(name)) else None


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


def not_a_checkpoint(place: object) -> CheckpointError:
    return CheckpointError(
        f"{place} is not a checkpoint directory: {place}/{METADATA} is missing. Check the path. If it is a run's "
        "folder, name one checkpoint in it, such as last.ckpt. A consolidated file cannot be inspected."
    )
