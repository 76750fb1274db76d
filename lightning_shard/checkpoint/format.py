"""The `.metadata` file of a checkpoint directory. docs/files.md has the whole format.

Note [Only the JSON index is read]
`.metadata` starts with the pickle that torch.distributed.checkpoint reads, and ends with the same index as JSON. Only
the JSON is read here: a pickle can run code, and names classes that a later torch may move.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

FORMAT = 2  # the newest version. `format_of` chooses the one to write
METADATA = ".metadata"
ROW_NUMBER = np.dtype("<u4")  # how a patch stores the numbers of its rows
_DATA_FILE = re.compile(r"__[\w.]+_(?P<token>[0-9a-f]{12})\.distcp")

Piece = tuple[tuple[int, ...], Tensor]  # a box of a larger tensor: where it starts, and its values
StorageOptions = Mapping[str, Any] | None  # for fsspec's back end of a URL


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written or read."""


def format_of(manifest: Mapping[str, Any]) -> int:
    """The oldest format that can hold this checkpoint. A reader of format 1 would skip patches and give old rows."""
    for tensor in manifest["tensors"].values():
        if any("patches" in chunk for chunk in tensor["chunks"]):
            return 2
    return 1


def with_patches(item: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """An item, and then its patches from the oldest to the newest."""
    return [item, *item.get("patches", ())]


def data_file(label: str, token: str) -> str:
    return f"__{label}_{token}.distcp"


def token_in(name: str) -> str | None:
    """The token of the save that a data file belongs to. None for any other file."""
    match = _DATA_FILE.fullmatch(name)
    return match["token"] if match else None


def seal(index: bytes, manifest: Mapping[str, object]) -> bytes:
    """The contents of `.metadata`. Every format ends this way, so that any release can tell the version."""
    text = json.dumps(manifest, separators=(",", ":")).encode()
    data = index + text + len(text).to_bytes(8, "little")
    return data + xxhash.xxh3_64_digest(data)


def unseal(data: bytes, name: str) -> bytes:
    """The manifest's JSON, from the contents of the file `name`."""
    checked, digest = data[:-8], data[-8:]
    if xxhash.xxh3_64_digest(checked) != digest:
        raise CheckpointError(f"{name} is damaged or was not written by lightning-shard: its checksum is wrong.")
    length = int.from_bytes(checked[-8:], "little")
    return checked[-8 - length : -8]


# Errors that several writers and destinations raise


def not_a_checkpoint(place: object) -> CheckpointError:
    return CheckpointError(
        f"{place} is not a checkpoint directory: {place}/{METADATA} is missing. Check the path. If it is a run's "
        "folder, name one checkpoint in it, such as last.ckpt. A consolidated file cannot be inspected."
    )


def other_files_in(destination: object) -> CheckpointError:
    return CheckpointError(
        f"{destination} is a directory with other files in it. Give the checkpoint a path of its own."
    )


def incomplete_tensor(key: str) -> CheckpointError:
    return CheckpointError(
        f"The ranks' parts of '{key}' do not add up to the whole. `on_save_checkpoint` must keep and rename the same "
        "entries on every rank."
    )


@contextmanager
def explaining_write_errors(destination: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {destination}: {error}. Any earlier checkpoint there is unchanged."
        ) from error
