"""One run's saves and removals, in order, each in the foreground or in the background.

Note [One step is saved at a time]
A background save first waits for those of earlier steps, so the host holds one step's snapshot at most. A foreground
save waits for all. A removal is queued behind the saves before it, and is dropped if one of them fails, so the
checkpoint that a failed save should have replaced stays.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from lightning_shard.checkpoint.background import Worker
from lightning_shard.checkpoint.destinations import Destination
from lightning_shard.checkpoint.format import explaining_write_errors
from lightning_shard.checkpoint.incremental import SaveHistory
from lightning_shard.checkpoint.local import LocalDirectory
from lightning_shard.checkpoint.payload import Payload
from lightning_shard.checkpoint.snapshot import NoRoom, Snapshots
from lightning_shard.checkpoint.writer import write_directory
from lightning_shard.comm.channel import Channel
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.sizes import format_size


class _SnapshotHeader(NamedTuple):
    needed: int  # bytes of host memory, or 0 if the snapshot has been taken
    room: int


class Saver:
    def __init__(self, is_async: bool, is_incremental: bool) -> None:
        self._is_async = is_async
        self._history = SaveHistory() if is_incremental else None
        self._is_training = False  # only during training does a background save gain anything
        self._has_run_failed = False  # if so, a failed save only warns, so that it does not hide the run's error
        self._worker: Worker | None = None  # on all ranks or on none, from the first background save
        self._snapshots: Snapshots | None = None
        self._background_step = -1  # of the latest background save

    def memory_notes(self, plan: ShardingPlan) -> list[str]:
        """What saving takes beyond the plan, on the rank that has the least to spare."""
        if not self._is_async and self._history is None:
            return []
        ranks = range(plan.cluster.world_size)
        needs = [self._hash_bytes(plan, rank) for rank in ranks]
        if self._is_async:
            needs = [needs[rank] + plan.snapshot_bytes(rank) for rank in ranks]
        tightest = min(ranks, key=lambda rank: plan.spare_host_memory(rank) - needs[rank])
        spare = plan.spare_host_memory(tightest)
        note = (
            f"Checkpoints take up to {format_size(needs[tightest])} more host memory on rank {tightest}, which has "
            f"{format_size(int(spare))} to spare."
        )
        if self._is_async and needs[tightest] > spare:
            note += " That is too little, so expect saves in the foreground."
        return [note]

    def _hash_bytes(self, plan: ShardingPlan, rank: int) -> int:
        return 0 if self._history is None else plan.row_hash_bytes(rank)

    # The run

    def begin_training(self) -> None:
        self._is_training = True

    def end_training(self, channel: Channel) -> None:
        """A collective."""
        self._is_training = False
        self.wait(channel)

    @contextmanager
    def in_foreground(self) -> Iterator[None]:
        was_training = self._is_training
        self._is_training = False
        try:
            yield
        finally:
            self._is_training = was_training

    def note_failure(self) -> None:
        self._is_training = False
        self._has_run_failed = True

    def close(self) -> None:
        """Let this rank's background work end. It is no collective, since it also runs after an exception."""
        self.note_failure()
        if self._worker is not None:
            self._worker.close()
            self.raise_if_failed()
        self._worker = None
        self._snapshots = None
        self._has_run_failed = False

    def raise_if_failed(self) -> None:
        """Raise the error of a background save that has ended, after giving notice of those that were committed."""
        if self._worker is None:
            return
        error = self._worker.take_error()
        try:
            self._worker.give_notices()
        except Exception as notice_error:
            error = error or notice_error
        if error is None:
            return
        if not self._has_run_failed:
            raise error
        warnings.warn(f"A background save failed: {error}", stacklevel=2)

    def wait(self, channel: Channel) -> None:
        """A collective. Returns once all background work has ended, or raises its error on all ranks."""
        if self._worker is not None:
            with channel.raising_on_all("the background saves to end"):
                self._worker.wait()
                self.raise_if_failed()

    # Saving

    def save(self, destination: Destination, payload: Payload, step: int, plan: ShardingPlan, channel: Channel) -> None:
        """A collective. Writes a checkpoint directory now, or takes a snapshot for the background thread to write."""
        snapshot = None
        if self._is_async and self._is_training:
            if step != self._background_step:
                self.wait(channel)
            snapshot = self._take_snapshot(payload, plan, channel)
        if snapshot is None:
            self.wait(channel)
            write_directory(destination, payload, channel, self._history)
            return
        if self._worker is None:
            with channel.waiting_for("the other ranks to connect for background saves"):
                self._worker = Worker(channel.mesh)
        self._background_step = step
        self._worker.save(destination, snapshot, self._history)

    def _take_snapshot(self, payload: Payload, plan: ShardingPlan, channel: Channel) -> Payload | None:
        """A collective. None on all ranks if any lacks the memory."""
        if self._snapshots is None:
            self._snapshots = Snapshots()
        own_rank = channel.mesh.rank
        free = psutil.virtual_memory().available // plan.cluster.ranks_per_host + self._snapshots.held_bytes
        planned = plan.spare_host_memory(own_rank) - self._hash_bytes(plan, own_rank)
        room = max(0, int(min(free, planned)))

        snapshot = None
        needed = 0
        with channel.raising_on_all("the other ranks to take their snapshots"):
            try:
                snapshot = self._snapshots.take(payload, room)
            except NoRoom as shortage:
                needed = shortage.needed

        headers = channel.all_gather_headers("the sizes of the snapshots", _SnapshotHeader(needed, room))
        short_ranks = [rank for rank, header in enumerate(headers) if header.needed]
        if not short_ranks:
            return snapshot
        if own_rank == 0:
            rank = short_ranks[0]
            warnings.warn(
                f"Saving in the foreground, although async_checkpoints=True: the snapshot needs "
                f"{format_size(headers[rank].needed)} of host memory on rank {rank}, which has "
                f"{format_size(headers[rank].room)} to spare.",
                stacklevel=2,
            )
        return None

    # For rank 0 alone. Each change waits until every save so far has been committed, and is dropped if one fails.

    def remove(self, destination: Destination) -> None:
        self._after_saves(destination.remove, str(destination), exists_afterwards=False)

    def link(self, path: str, target: str, only_from: str | None = None) -> None:
        """Make the local `path` a link to `target`. With `only_from`, do so only if it links to that checkpoint now."""
        link = LocalDirectory(Path(os.path.abspath(path)))

        def move_link() -> None:
            if only_from is None or _links_to(path, only_from):
                with explaining_write_errors(path):
                    link.link_to(Path(target))

        self._after_saves(move_link, str(link), exists_afterwards=True)

    def _after_saves(self, work: Callable[[], None], path: str, exists_afterwards: bool) -> None:
        if self._worker is None or self._worker.is_idle:
            work()
        else:
            self._worker.run_unless_failed(work, path, exists_afterwards)

    def after_commit(self, notify: Callable[[], None]) -> None:
        """`notify` is called on the main thread, and before the save of any later step."""
        if self._worker is None or self._worker.is_idle:
            notify()
        else:
            self._worker.add_notice(notify)

    def will_exist(self, destination: Destination) -> bool:
        """Whether the name is taken once the background work has ended. What a killed save left does not take it."""
        if self._worker is not None and (expected := self._worker.will_exist(str(destination))) is not None:
            return expected
        return destination.saved_at() is not None


def _links_to(path: str, target: str) -> bool:
    return os.path.islink(path) and os.path.realpath(path) == os.path.realpath(target)
