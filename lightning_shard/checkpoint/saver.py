"""One run's saves and removals, in order, each in the foreground or in the background.

Note [At most one step is in flight]
A background save first waits for those of earlier steps, so the host holds one step's snapshot at most. A foreground
save waits for all. A removal is queued behind the saves before it, and is dropped if one of them fails, so the
checkpoint that a failed save should have replaced stays.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import psutil

from lightning_shard.checkpoint.background import BackgroundRanks, Worker
from lightning_shard.checkpoint.destinations import Destination
from lightning_shard.checkpoint.incremental import History
from lightning_shard.checkpoint.items import TensorPart
from lightning_shard.checkpoint.snapshot import NoRoom, Snapshot, Snapshots
from lightning_shard.checkpoint.writer import write_directory
from lightning_shard.comm.channel import Channel
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.sizes import format_size


class _SnapshotHeader(NamedTuple):
    needed: int  # bytes of host memory, or 0 if the snapshot has been taken
    room: int


class Saver:
    def __init__(self, is_async: bool, is_incremental: bool) -> None:
        self._is_async, self._history = is_async, History() if is_incremental else None
        self._is_training = False  # only then is anything gained by saving in the background
        self._has_failed = False  # the run, whose error must not be hidden by that of a save
        self._worker: Worker | None = None  # on all ranks or on none, from the first background save
        self._snapshots: Snapshots | None = None
        self._step = -1  # of the latest background save

    def memory_notes(self, plan: ShardingPlan) -> list[str]:
        """What saving takes beyond the plan, on the rank that has the least to spare."""
        if not self._is_async and self._history is None:
            return []
        ranks, is_incremental = range(plan.cluster.world_size), self._history is not None
        needs = [self._is_async * plan.snapshot_bytes(r) + is_incremental * plan.row_hash_bytes(r) for r in ranks]
        rank = min(ranks, key=lambda rank: plan.spare_host_memory(rank) - needs[rank])
        spare = plan.spare_host_memory(rank)
        verdict = " That is too little, so expect saves in the foreground." * (self._is_async and needs[rank] > spare)
        return [
            f"Checkpoints take up to {format_size(needs[rank])} more host memory on rank {rank}, which has "
            f"{format_size(int(spare))} to spare.{verdict}"
        ]

    # The run

    def begin_training(self) -> None:
        self._is_training = True

    def end_training(self, channel: Channel) -> None:
        """A collective."""
        self._is_training = False
        self.wait(channel)

    @contextmanager
    def in_foreground(self) -> Iterator[None]:
        was_training, self._is_training = self._is_training, False
        try:
            yield
        finally:
            self._is_training = was_training

    def note_failure(self) -> None:
        self._is_training, self._has_failed = False, True

    def close(self) -> None:
        """Let this rank's background work end. It is no collective, since it also runs after an exception."""
        self.note_failure()
        if self._worker is not None:
            self._worker.close()
            self.raise_if_failed()
        self._worker, self._snapshots, self._has_failed = None, None, False

    def raise_if_failed(self) -> None:
        """Raise the error of a background save that has ended, after giving notice of those that were committed."""
        if self._worker is None:
            return
        error = self._worker.take_error()
        try:
            self._worker.give_notices()
        except Exception as notice_error:
            error = error or notice_error
        if error is not None:
            if not self._has_failed:
                raise error
            warnings.warn(f"A background save failed: {error}", stacklevel=2)

    def wait(self, channel: Channel) -> None:
        """A collective. Returns once all background work has ended, or raises its error on all ranks."""
        if self._worker is not None:
            with channel.raising_on_all("the background saves to end"):
                self._worker.wait()
                self.raise_if_failed()

    # Saving

    def write(
        self,
        place: Destination,
        step: int,
        plan: ShardingPlan,
        channel: Channel,
        tensors: Mapping[str, TensorPart],
        objects: Mapping[str, Any],
        summary: dict[str, Any],
    ) -> None:
        """A collective. See `write_directory`."""
        in_background = self._is_async and self._is_training
        if not in_background or step != self._step:
            self.wait(channel)
        snapshot = self._take_snapshot(plan, channel, tensors, objects) if in_background else None
        if snapshot is None:
            if in_background:
                self.wait(channel)
            write_directory(place, channel, tensors, objects, summary, self._history)
            return
        if self._worker is None:
            with channel.waiting_for("the other ranks to connect for background saves"):
                self._worker = Worker(BackgroundRanks(channel.mesh))
        ranks, self._step = self._worker.ranks, step
        work = partial(write_directory, place, ranks, snapshot.tensors, snapshot.objects, summary, self._history)
        self._worker.submit(work, str(place))

    def _take_snapshot(
        self, plan: ShardingPlan, channel: Channel, tensors: Mapping[str, TensorPart], objects: Mapping[str, Any]
    ) -> Snapshot | None:
        """A collective. None on all ranks if any lacks the memory."""
        snapshots = self._snapshots = self._snapshots or Snapshots()
        free = psutil.virtual_memory().available // plan.cluster.ranks_per_host + snapshots.held_bytes
        planned = plan.spare_host_memory(channel.mesh.rank) - (
            plan.row_hash_bytes(channel.mesh.rank) if self._history else 0
        )
        room, snapshot, needed = max(0, int(min(free, planned))), None, 0
        with channel.raising_on_all("the other ranks to take their snapshots"):
            try:
                snapshot = snapshots.take(tensors, objects, room)
            except NoRoom as shortage:
                needed = shortage.needed
        headers = channel.all_gather_headers("the sizes of the snapshots", _SnapshotHeader(needed, room))
        for rank, (needed, room) in enumerate(headers):
            if needed:
                if channel.mesh.rank == 0:
                    warnings.warn(
                        f"Saving in the foreground, although async_checkpoints=True: the snapshot needs "
                        f"{format_size(needed)} of host memory on rank {rank}, which has {format_size(room)} to spare.",
                        stacklevel=2,
                    )
                return None
        return snapshot

    # For rank 0 alone

    def after_saves(self, work: Callable[[], None], place: Destination, leaves_it: bool) -> None:
        """Remove or link a checkpoint once every save so far has been committed."""
        if self._worker is None or self._worker.is_idle:
            work()
        else:
            self._worker.submit_unless_failed(work, str(place), leaves_it)

    def after_commit(self, notice: Callable[[], None]) -> None:
        """Call `notice` on the main thread, once every save so far has been committed, and before a later step's."""
        if self._worker is None or self._worker.is_idle:
            notice()
        else:
            self._worker.add_notice(notice)

    def will_exist(self, place: Destination) -> bool:
        """Whether the name is taken once the background work has ended. What a killed save left does not take it."""
        expected = self._worker.will_exist(str(place)) if self._worker else None
        return place.saved_at() is not None if expected is None else expected
