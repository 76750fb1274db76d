"""The ranks of a run, and the process groups between them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Mesh:
    """This rank's place among the others. The default is one process on CPU, which has no groups."""

    rank: int = 0
    size: int = 1
    device: torch.device = _CPU  # on which this rank computes
    ranks_per_host: int = 1
    timeout: timedelta = timedelta(0)  # for any one wait for the other ranks
    data_group: ProcessGroup | None = None  # carries ids, rows and gradients. DDP uses it too
    control_group: ProcessGroup | None = None  # always gloo: carries headers and pickled objects

    @staticmethod
    def join(device: torch.device, ranks_per_host: int, timeout: timedelta) -> Mesh:
        """The ranks of the default process group. The first call for that group is a collective."""
        world = dist.group.WORLD
        assert world is not None
        control_group = _ControlGroup.of(world, timeout)
        return Mesh(world.rank(), world.size(), device, ranks_per_host, timeout, world, control_group)

    @property
    def ranks(self) -> range:
        return range(self.size)

    def on_new_group(self) -> Mesh:
        """A collective. The same ranks on CPU and on one new gloo group, for the use of another thread."""
        if self.size == 1:
            return replace(self, device=_CPU)
        group = dist.new_group(backend="gloo", timeout=self.timeout)
        return replace(self, device=_CPU, data_group=group, control_group=group)


class _ControlGroup:
    """All Trainers of a process share one, as they share the default group."""

    _latest: tuple[ProcessGroup, ProcessGroup] | None = None  # with the default group that it was made under

    @classmethod
    def of(cls, world: ProcessGroup, timeout: timedelta) -> ProcessGroup:
        if cls._latest is None or cls._latest[0] is not world:
            cls._latest = world, dist.new_group(backend="gloo", timeout=timeout)
        return cls._latest[1]
