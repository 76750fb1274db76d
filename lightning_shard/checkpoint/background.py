"""One thread a rank that writes checkpoints in order, and how those threads talk to each other.

Note [Background saves have their own group]
The training loop may be in any collective while a save runs, so the threads use a gloo group that nothing else does.
All ranks queue the same saves in the same order, so their collectives match. The group does not depend on the run's
connections: a save that is under way when training fails is still committed, if every rank is alive.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist

from lightning_shard.checkpoint.destinations import Destination
from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.checkpoint.incremental import SaveHistory
from lightning_shard.checkpoint.payload import Payload
from lightning_shard.checkpoint.writer import write_directory
from lightning_shard.comm.mesh import Mesh

T = TypeVar("T")


class BackgroundRanks:
    """The threads of all ranks, as `Writers`. Making it is a collective, on the main threads."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh.on_new_group()
        self._group = self.mesh.control_group

    def broadcast_object(self, point: str, value: T) -> T:
        values = [value]
        self._run(point, dist.broadcast_object_list, values, 0)
        return values[0]

    def gather_unannounced(self, point: str, value: T) -> list[T]:
        values = [value] * self.mesh.size if self.mesh.rank == 0 else []
        self._run(point, dist.gather_object, value, values or None)
        return values

    @contextmanager
    def raising_on_all(self, point: str) -> Iterator[None]:
        messages: list[str | None] = [None] * self.mesh.size
        try:
            yield
        except Exception as error:
            with suppress(CheckpointError):
                message = f"Rank {self.mesh.rank} failed with {type(error).__name__}: {error}"
                self._run(point, dist.all_gather_object, messages, message)
            raise
        self._run(point, dist.all_gather_object, messages, None)
        if any(messages):
            # A RankError would mean that the other ranks' main threads know of the failure already.
            raise CheckpointError("\n".join(filter(None, messages)))

    def _run(self, point: str, collective: Callable[..., object], *args: object) -> None:
        if self.mesh.size == 1:
            return
        try:
            collective(*args, group=self._group)
        except RuntimeError as error:
            raise CheckpointError(
                f"A background save on rank {self.mesh.rank} lost contact with another rank while waiting for {point}. "
                "That rank was killed, or did not get there within the strategy's `timeout`."
            ) from error

    def close(self) -> None:
        group = self._group
        self._group = None
        if group is not None:
            with suppress(ValueError, AssertionError):  # it was destroyed together with the default group
                dist.destroy_process_group(group)


@dataclass(frozen=True)
class _Task:
    future: Future[None]
    path: str
    exists_afterwards: bool  # whether there is a checkpoint at `path` once the task has succeeded


@dataclass(frozen=True)
class _Notice:
    waits_for: list[Future[None]]
    notify: Callable[[], None]


class Worker:
    """The thread and its queue, which only the main thread calls. A task stays listed until `take_error` sees it."""

    def __init__(self, mesh: Mesh) -> None:
        """A collective."""
        self._ranks = BackgroundRanks(mesh)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="lightning_shard.checkpoints")
        self._tasks: list[_Task] = []
        self._notices: deque[_Notice] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._tasks

    def save(self, destination: Destination, snapshot: Payload, history: SaveHistory | None) -> None:
        # The executor keeps a task's arguments for a moment after its future is done. The task takes the snapshot out
        # of this list, so that its memory is free by the time that `wait` returns.
        holder = [snapshot]

        def write() -> None:
            write_directory(destination, holder.pop(), self._ranks, history)

        self._tasks.append(_Task(self._thread.submit(write), str(destination), exists_afterwards=True))

    def run_unless_failed(self, work: Callable[[], None], path: str, exists_afterwards: bool) -> None:
        """Queue `work` on `path`. It is skipped if any task before it fails."""
        earlier = self._futures()

        def run() -> None:
            if _have_succeeded(earlier):
                work()

        self._tasks.append(_Task(self._thread.submit(run), path, exists_afterwards))

    def add_notice(self, notify: Callable[[], None]) -> None:
        """`give_notices` calls it once the tasks so far have succeeded. It is dropped if one of them fails."""
        self._notices.append(_Notice(self._futures(), notify))

    def give_notices(self) -> None:
        while self._notices and all(future.done() for future in self._notices[0].waits_for):
            notice = self._notices.popleft()
            if _have_succeeded(notice.waits_for):
                notice.notify()

    def will_exist(self, path: str) -> bool | None:
        """None if no unfinished task changes that path."""
        for task in reversed(self._tasks):
            if task.path == path and not task.future.done():
                return task.exists_afterwards
        return None

    def wait(self) -> None:
        wait(self._futures())

    def take_error(self) -> BaseException | None:
        """Forget the tasks that have ended, and return the first of their errors."""
        ended = [task for task in self._tasks if task.future.done()]
        self._tasks = [task for task in self._tasks if task not in ended]
        for task in ended:
            if (error := task.future.exception()) is not None:
                return error
        return None

    def close(self) -> None:
        self._thread.shutdown()
        self._ranks.close()

    def _futures(self) -> list[Future[None]]:
        return [task.future for task in self._tasks]


def _have_succeeded(futures: list[Future[None]]) -> bool:
    return all(future.exception() is None for future in futures)
