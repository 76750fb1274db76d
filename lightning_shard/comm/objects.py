"""Small collectives of pickled objects, on the control group.

They answer nobody while they wait, so they may be called only by ranks that have just exchanged a header.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch.distributed as dist

from lightning_shard.comm.link import Link, WaitingFor, outside_inference

T = TypeVar("T")


def all_gather(link: Link, what: str, value: T) -> list[T]:
    """Every rank's `value`."""
    values = [value] * link.mesh.size
    if link.mesh.size > 1:
        with _exchanging(link, what):
            dist.all_gather_object(values, value, group=link.mesh.control_group)
    return values


def gather(link: Link, what: str, value: T) -> list[T]:
    """Every rank's `value` on rank 0, and an empty list on the others."""
    values = [value] * link.mesh.size if link.mesh.rank == 0 else []
    if link.mesh.size > 1:
        with _exchanging(link, what):
            dist.gather_object(value, values or None, group=link.mesh.control_group)
    return values


def broadcast(link: Link, what: str, value: T) -> T:
    """Rank 0's `value`."""
    values = [value]
    if link.mesh.size > 1:
        with _exchanging(link, what):
            dist.broadcast_object_list(values, 0, group=link.mesh.control_group)
    return values[0]


@contextmanager
def _exchanging(link: Link, what: str) -> Iterator[None]:
    link.is_mid_exchange = True
    with WaitingFor(link, what), outside_inference():
        yield
    link.is_mid_exchange = False
