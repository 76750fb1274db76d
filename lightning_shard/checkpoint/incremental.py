"""Deciding what a rank must write, given what it has saved before.

Note [Incremental checkpoints share files]
A chunk that was saved before is not written again. The new checkpoint gets the file that holds it, as a hard link or a
copy inside the store, and a patch with the rows that have changed since. A shared file gets a name of the new save's,
so the rules for committing and deleting files know nothing of sharing.

Each rank decides alone, from its hashes of the rows. A chunk that it does not recognise, as after a reshard, or whose
files have gone, is written whole. So the history can make a save smaller, but never wrong.

Checkpoints that share a file share any damage to it. So before the commit, each rank reads back every chunk and patch
that it inherits, from the new checkpoint's own files, and compares their checksums. A rank that finds damage writes its
part in full. Nothing cheaper is sound: a sample would let a damaged checkpoint replace a good one, and a file's size,
time or ETag does not change when its bytes decay.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from lightning_shard.checkpoint.destinations import Destination
from lightning_shard.checkpoint.format import ROW_NUMBER, data_file, with_patches
from lightning_shard.checkpoint.items import Chunk, Item, row_bytes
from lightning_shard.checkpoint.row_hashes import RowHasher

log = logging.getLogger("lightning.pytorch.lightning_shard")

MOST_FILES = 32  # of earlier saves, that one rank adds to a checkpoint
# The cost of a resume is modelled in bytes. Patches may add this share to it, which keeps it below twice its time.
_PATCH_SHARE = 0.75
_SCATTER = 2  # what a byte of a patch costs, since its rows are scattered
_FIXED_REQUESTS = 8  # what any resume spends besides its chunks: on the manifest, the listing and the objects
_LEAST_SHARED = 1024  # bytes. A smaller chunk is not worth keeping a file for


@dataclass(frozen=True)
class _SavedChunk:
    hashes: np.ndarray  # [rows]
    item: Item  # where it is stored, with its patches


@dataclass(frozen=True)
class _SavedFile:
    destination: Destination  # the latest checkpoint that has this file
    size: int


@dataclass
class Changes:
    """How one rank saves its chunks. Those that are not in `inherited` are written whole."""

    inherited: dict[Chunk, Item] = field(default_factory=dict)  # where each lies in the shared files
    changed_rows: dict[Chunk, np.ndarray] = field(default_factory=dict)  # of the inherited chunks that need a patch
    shared_sizes: dict[str, int] = field(default_factory=dict)  # of the shared files, by their new names
    hashes: dict[Chunk, np.ndarray] = field(default_factory=dict)  # of the rows as they are now


class SaveHistory:
    """What one rank's committed checkpoints hold. One save uses it at a time."""

    def __init__(self) -> None:
        self._hash_rows = RowHasher()
        self._chunks: dict[tuple[object, ...], _SavedChunk] = {}  # by `Chunk.identity`
        self._files: dict[str, _SavedFile] = {}  # by the file's name in its latest checkpoint
        self._has_warned = False

    def inherit(self, chunks: Sequence[Chunk], destination: Destination, rank: int) -> Changes:
        """Give `destination` the intact files that hold earlier versions of `chunks`, and say what is left to write."""
        compared = self._compare(chunks)
        changes = Changes(hashes=compared.hashes)
        if self._is_time_to_compact(chunks, compared, destination.request_bytes):
            return changes

        new_names: dict[str, str] = {}  # of the files that could be shared, by their old names
        for index, old in enumerate(sorted(_files_of(compared.inherited.values()))):
            new = data_file(f"{rank}.{index}", destination.token)
            if self._share(old, destination, new):
                new_names[old] = new
                changes.shared_sizes[new] = self._files[old].size
        for chunk, item in compared.inherited.items():
            if _files_of([item]) <= new_names.keys():
                changes.inherited[chunk] = _renamed(item, new_names)
                if chunk in compared.changed_rows:
                    changes.changed_rows[chunk] = compared.changed_rows[chunk]

        damaged = _first_damaged_file(destination, changes.inherited.values())
        if damaged is None:
            return changes
        old = next(old for old, new in new_names.items() if new == damaged)
        log.warning(
            f"The checkpoint file {self._files[old].destination}/{old} is damaged or unreadable, so rank {rank} writes "
            f"its part of {destination} in full. Earlier checkpoints may share that file: check them with "
            "`lightning-shard inspect --verify`."
        )
        self._chunks.clear()
        return Changes(hashes=compared.hashes)

    def _compare(self, chunks: Sequence[Chunk]) -> Changes:
        """Hash the rows, and find the chunks for which a patch pays. Their items still name the old files."""
        changes = Changes()
        for chunk in chunks:
            if chunk.view.dim() == 0 or chunk.view.nbytes < _LEAST_SHARED:
                continue
            hashes = self._hash_rows(row_bytes(chunk.values()))
            changes.hashes[chunk] = hashes
            saved = self._chunks.get(chunk.identity)
            if saved is None:
                continue
            rows = np.flatnonzero(hashes != saved.hashes).astype(ROW_NUMBER)
            if 2 * _patch_bytes(chunk, rows) <= chunk.view.nbytes:
                changes.inherited[chunk] = saved.item
                if len(rows):
                    changes.changed_rows[chunk] = rows
        return changes

    def _is_time_to_compact(self, chunks: Sequence[Chunk], changes: Changes, request_bytes: int) -> bool:
        """Whether the chain would be too slow to read, have too many files, or be mostly bytes that nothing uses."""
        items = changes.inherited.values()
        full_bytes = sum(chunk.view.nbytes for chunk in chunks)

        patch_lengths = [patch["length"] for item in items for patch in item.get("patches", ())]
        patch_lengths += [_patch_bytes(chunk, rows) for chunk, rows in changes.changed_rows.items()]
        patch_cost = sum(_SCATTER * length + request_bytes for length in patch_lengths)
        full_cost = full_bytes + (len(chunks) + _FIXED_REQUESTS) * request_bytes
        is_slow = patch_cost > _PATCH_SHARE * full_cost

        files = _files_of(items)
        used_bytes = sum(part["length"] for item in items for part in with_patches(item))
        unused_bytes = sum(self._files[name].size for name in files) - used_bytes
        is_wasteful = unused_bytes > full_bytes + request_bytes
        return is_slow or is_wasteful or len(files) > MOST_FILES

    def _share(self, old: str, destination: Destination, new: str) -> bool:
        file = self._files[old]
        try:
            destination.share(file.destination, old, new, file.size)
        except FileNotFoundError:  # that checkpoint was removed or replaced, or is in another store
            return False
        except OSError as error:
            if not self._has_warned:
                log.warning(
                    f"{destination} is saved in full, because it cannot share files with {file.destination}: {error}"
                )
            self._has_warned = True
            return False
        return True

    def record(
        self,
        destination: Destination,
        keys: Collection[str],
        changes: Changes,
        items: Mapping[Chunk, Item],
        file_sizes: Mapping[str, int],
    ) -> None:
        """After the commit. Tensors that are not among `keys`, as in a save of the weights alone, stay known."""
        chunks = {identity: saved for identity, saved in self._chunks.items() if identity[0] not in keys}
        for chunk, hashes in changes.hashes.items():
            chunks[chunk.identity] = _SavedChunk(hashes, items[chunk])
        files = self._files | {name: _SavedFile(destination, size) for name, size in file_sizes.items()}
        names_in_use = _files_of(saved.item for saved in chunks.values())
        self._chunks = chunks
        self._files = {name: files[name] for name in names_in_use}


def _first_damaged_file(destination: Destination, items: Iterable[Item]) -> str | None:
    """The first new file in which one of `items`, or a patch of one, does not read back as it was written."""
    parts_by_file = defaultdict(list)
    for item in items:
        for part in with_patches(item):
            parts_by_file[part["file"]].append(part)
    for name, parts in parts_by_file.items():
        try:
            with destination.open_created(name) as stream:
                for part in parts:
                    stream.seek(part["start"])
                    if xxhash.xxh3_64_hexdigest(stream.read(part["length"])) != part["checksum"]:
                        return name
        except OSError:  # as for a bad sector
            return name
    return None


def _patch_bytes(chunk: Chunk, rows: np.ndarray) -> int:
    return len(rows) * (chunk.view[0].nbytes + ROW_NUMBER.itemsize)


def _files_of(items: Iterable[Item]) -> set[str]:
    return {part["file"] for item in items for part in with_patches(item)}


def _renamed(item: Item, new_names: Mapping[str, str]) -> Item:
    renamed = item | {"file": new_names[item["file"]]}
    if "patches" in item:
        renamed["patches"] = [_renamed(patch, new_names) for patch in item["patches"]]
    return renamed
