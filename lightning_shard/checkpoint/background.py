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
from typing import Any

import torch.distributed as dist

from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.comm.mesh import Mesh


class BackgroundRanks:
    """`Writers`. Making it is a collective, on the main threads."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh.on_new_group()
        self._group = self.mesh.control_group

    def broadcast_object(self, point: str, value: Any) -> Any:
        values = [value]
        self._run(point, dist.broadcast_object_list, values, 0)
        return values[0]

    def gather_unannounced(self, point: str, value: Any) -> list[Any]:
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
        if any(messages):  # not a RankError, which would say that the other ranks' main threads know of it
            raise CheckpointError("\n".join(filter(None, messages)))

    def _run(self, point: str, collective: Callable[..., Any], *args: Any) -> None:
        try:
            if self.mesh.size > 1:
                collective(*args, group=self._group)
        except RuntimeError as error:
            raise CheckpointError(
                f"A background save on rank {self.mesh.rank} lost contact with another rank while waiting for {point}. "
                "That rank was killed, or did not get there within the strategy's `timeout`."
            ) from error

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            with suppress(ValueError, AssertionError):  # it has gone with the default group
                dist.destroy_process_group(group)


@dataclass(frozen=True)
class _Task:
    future: Future[None]
    path: str
    leaves_it: bool  # whether there is a checkpoint at `path` afterwards


class Worker:
    """Only the main thread calls it. A task stays listed until it has succeeded or its error has been taken."""

    def __init__(self, ranks: BackgroundRanks) -> None:
        self.ranks = ranks
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="lightning_shard.checkpoints")
        self._tasks: list[_Task] = []
        self._notices: deque[tuple[list[Future[None]], Callable[[], None]]] = deque()  # each with what it waits for

    @property
    def is_idle(self) -> bool:
        return not self._tasks

    def submit(self, work: Callable[[], None], path: str, leaves_it: bool = True) -> None:
        held = [work]  # the executor would keep it, and so its snapshot, for a moment after the future is done
        self._tasks.append(_Task(self._thread.submit(lambda: held.pop()()), path, leaves_it))

    def submit_unless_failed(self, work: Callable[[], None], path: str, leaves_it: bool) -> None:
        """`work` is skipped if any task before it fails."""
        earlier = [task.future for task in self._tasks]
        self.submit(lambda: None if any(future.exception() for future in earlier) else work(), path, leaves_it)

    def add_notice(self, notice: Callable[[], None]) -> None:
        """`give_notices` calls it once the tasks so far have succeeded. It is dropped if one of them fails."""
        self._notices.append(([task.future for task in self._tasks], notice))

    def give_notices(self) -> None:
        while self._notices and all(future.done() for future in self._notices[0][0]):
            futures, notice = self._notices.popleft()
            if not any(future.exception() for future in futures):
                notice()

    def will_exist(self, path: str) -> bool | None:
        """None if no unfinished task bears on it."""
        return next((x.leaves_it for x in reversed(self._tasks) if x.path == path and not x.future.done()), None)

    def wait(self) -> None:
        wait([task.future for task in self._tasks])

    def take_error(self) -> BaseException | None:
        """The first error of the tasks that have ended."""
        ended = [task for task in self._tasks if task.future.done()]
        self._tasks = [task for task in self._tasks if task not in ended]
        return next(filter(None, (task.future.exception() for task in ended)), None)

    def close(self) -> None:
        self._thread.shutdown()
        self.ranks.close()
