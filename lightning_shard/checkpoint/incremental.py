"""Deciding what a rank must write, given what it has saved before.

Note [Every directory stands alone]
A chunk that was saved before is not written again. The new checkpoint gets the file that holds it, as a hard link or a
copy inside the store, and a patch with the rows that have changed since. A shared file gets a name of the new save's,
so the rules for committing and deleting files know nothing of sharing.

Each rank decides alone, from its hashes of the rows. A chunk that it does not recognise, as after a reshard, or whose
files have gone, is written whole. So the history can make a save smaller, but never wrong.

Checkpoints that share a file share any damage to it. So each save reads some of the chunks that it inherits, and checks
them and their patches against their checksums. A chunk's turn comes once in `SAVES_BETWEEN_CHECKS` saves. A rank that
finds damage forgets its history, and writes its part in full.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
import xxhash

from lightning_shard.checkpoint.destinations import Destination
from lightning_shard.checkpoint.format import ROW_NUMBER, data_file, with_patches
from lightning_shard.checkpoint.items import Chunk, Item, row_bytes
from lightning_shard.checkpoint.row_hashes import RowHasher

log = logging.getLogger("lightning.pytorch.lightning_shard")

MOST_FILES = 32  # of earlier saves, that one rank adds to a checkpoint
SAVES_BETWEEN_CHECKS = 4
# Reading is costed in bytes. Patches may add this share to a resume, which leaves a margin below twice its time.
_PATCH_SHARE = 0.75
_SCATTER = 2  # what a byte of a patch costs, since its rows are scattered
_FIXED_REQUESTS = 8  # what any resume spends besides its chunks: on the manifest, the listing and the objects
_LEAST_SHARED = 1024  # bytes. A smaller chunk is not worth keeping a file for


@dataclass(frozen=True)
class _Saved:
    hashes: np.ndarray  # of its rows
    item: Item  # with its patches
    turn: int  # how many saves may still inherit it without checking it


@dataclass(frozen=True)
class _Home:
    """The latest checkpoint that has a file."""

    place: Destination
    size: int


@dataclass
class Changes:
    """How one rank saves its chunks. Those that are not in `kept` are written whole."""

    kept: dict[Chunk, Item] = field(default_factory=dict)  # in the shared files
    rows: dict[Chunk, np.ndarray] = field(default_factory=dict)  # of kept chunks, that need a patch
    sizes: dict[str, int] = field(default_factory=dict)  # of the shared files, by their new names
    hashes: dict[Chunk, np.ndarray] = field(default_factory=dict)


class History:
    """What one rank's committed checkpoints hold. One save uses it at a time."""

    def __init__(self) -> None:
        self._hash = RowHasher()
        self._saved: dict[tuple[Any, ...], _Saved] = {}  # by `Chunk.identity`
        self._homes: dict[str, _Home] = {}  # by the file's name there
        self._has_warned = False

    def changes(self, chunks: Sequence[Chunk], place: Destination, rank: int) -> Changes:
        """Compare `chunks` with their saved rows, and give `place` the files that hold those."""
        changes = Changes()
        for chunk in chunks:
            if chunk.view.dim() and chunk.view.nbytes >= _LEAST_SHARED:
                hashes = changes.hashes[chunk] = self._hash(row_bytes(chunk.values()))
                if saved := self._saved.get(chunk.identity):
                    rows = np.flatnonzero(hashes != saved.hashes).astype(ROW_NUMBER)
                    if 2 * _patch_bytes(chunk, rows) <= chunk.view.nbytes:
                        changes.kept[chunk], changes.rows[chunk] = saved.item, rows
        if self._is_time_to_compact(chunks, changes, place.request_bytes):
            changes.kept.clear()
        renamed: dict[str, str] = {}
        for index, old in enumerate(sorted(_files(changes.kept.values()))):
            if self._share(old, place, new := data_file(f"{rank}.{index}", place.token)):
                renamed[old], changes.sizes[new] = new, self._homes[old].size
        changes.kept = {
            chunk: _renamed(item, renamed) for chunk, item in changes.kept.items() if _files([item]) <= renamed.keys()
        }
        changes.rows = {chunk: rows for chunk, rows in changes.rows.items() if chunk in changes.kept and len(rows)}
        due = [item for chunk, item in changes.kept.items() if self._saved[chunk.identity].turn == 0]
        if damaged := _damaged_file(place, due):
            old = next(old for old, new in renamed.items() if new == damaged)
            log.warning(
                f"The checkpoint file {self._homes[old].place}/{old} is damaged or unreadable, so rank {rank} writes "
                f"its part of {place} in full. Earlier checkpoints may share that file: check them with "
                "`lightning-shard inspect --verify`."
            )
            self._saved.clear()
            return Changes(hashes=changes.hashes)
        return changes

    def _is_time_to_compact(self, chunks: Sequence[Chunk], changes: Changes, request: int) -> bool:
        """Whether the chain would be too slow to read, have too many files, or be mostly bytes that nothing uses."""
        patches = [patch["length"] for item in changes.kept.values() for patch in item.get("patches", ())]
        patches += [_patch_bytes(chunk, rows) for chunk, rows in changes.rows.items() if len(rows)]
        full = sum(chunk.view.nbytes + request for chunk in chunks) + _FIXED_REQUESTS * request
        files = _files(changes.kept.values())
        used = sum(part["length"] for item in changes.kept.values() for part in with_patches(item))
        unused = sum(self._homes[name].size for name in files) - used
        is_slow = sum(_SCATTER * length + request for length in patches) > _PATCH_SHARE * full
        return is_slow or len(files) > MOST_FILES or unused > sum(chunk.view.nbytes for chunk in chunks) + request

    def _share(self, old: str, place: Destination, new: str) -> bool:
        home = self._homes[old]
        try:
            place.share(home.place, old, new, home.size)
        except FileNotFoundError:  # that checkpoint was removed or replaced, or is in another store
            return False
        except OSError as error:
            if not self._has_warned:
                log.warning(f"{place} is saved in full, because it cannot share files with {home.place}: {error}")
            self._has_warned = True
            return False
        return True

    def record(
        self,
        place: Destination,
        keys: Collection[str],
        changes: Changes,
        items: dict[Chunk, Item],
        sizes: dict[str, int],
    ) -> None:
        """After the commit. Tensors that are not among `keys`, as in a save of the weights alone, stay known."""
        now_saved = {identity: saved for identity, saved in self._saved.items() if identity[0] not in keys}
        for index, (chunk, hashes) in enumerate(changes.hashes.items()):
            # Newly written chunks get different turns, so that each save checks about as many.
            turn = self._saved[chunk.identity].turn - 1 if chunk in changes.kept else index
            now_saved[chunk.identity] = _Saved(hashes, items[chunk], turn % SAVES_BETWEEN_CHECKS)
        self._saved = now_saved
        homes = self._homes | {name: _Home(place, size) for name, size in sizes.items()}
        self._homes = {name: homes[name] for name in _files(saved.item for saved in self._saved.values())}


def _damaged_file(place: Destination, items: Iterable[Item]) -> str | None:
    """The first of `place`'s new files in which one of `items`, or a patch of one, does not read back as written."""
    parts_by_file: defaultdict[str, list[Mapping[str, Any]]] = defaultdict(list)
    for item in items:
        for part in with_patches(item):
            parts_by_file[part["file"]].append(part)
    for name, parts in parts_by_file.items():
        try:
            with place.open_created(name) as stream:
                if not all(_is_intact(stream, part) for part in parts):
                    return name
        except OSError:  # as for a bad sector
            return name
    return None


def _is_intact(stream: BinaryIO, part: Mapping[str, Any]) -> bool:
    stream.seek(part["start"])
    return xxhash.xxh3_64_hexdigest(stream.read(part["length"])) == part["checksum"]


def _patch_bytes(chunk: Chunk, rows: np.ndarray) -> int:
    return len(rows) * (chunk.view[0].nbytes + ROW_NUMBER.itemsize)


def _files(items: Iterable[Item]) -> set[str]:
    return {part["file"] for item in items for part in with_patches(item)}


def _renamed(item: Item, names: dict[str, str]) -> Item:
    patches = {"patches": [_renamed(patch, names) for patch in item["patches"]]} if "patches" in item else {}
    return item | {"file": names[item["file"]]} | patches
