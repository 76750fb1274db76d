"""Moving rectangles of an array from the ranks that hold them to the ranks that want them.

Every rank knows both layouts, so each pair of ranks agrees on what travels without a message about it. Callers bound
the memory: they either deliver a few megabytes at a time, or cut the routes into turns as `reshard/transfer.py` does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.mesh import Mesh
from lightning_shard.plan.placement import Shard, intersections


class Delivery(NamedTuple):
    """One array in two layouts. `read` and `write` take rows and columns that count from the whole array's corner."""

    senders: Sequence[Shard]
    read: Callable[[range, range], Tensor]
    receivers: Sequence[Shard]
    write: Callable[[range, range, Tensor], None]
    dtype: torch.dtype  # on the wire
    dimensions: int = 2  # 1 for an array with one value a row


class Piece(NamedTuple):
    """A rectangle that one rank sends to another."""

    delivery: Delivery
    rows: range
    cols: range

    @property
    def spec(self) -> wire.TensorSpec:
        shape = (len(self.rows), len(self.cols))
        return wire.TensorSpec(shape[: self.delivery.dimensions], self.delivery.dtype)

    def read(self) -> Tensor:
        return self.delivery.read(self.rows, self.cols).to(self.delivery.dtype)

    def write(self, values: Tensor) -> None:
        self.delivery.write(self.rows, self.cols, values)


class Routes(NamedTuple):
    """This rank's pieces, by the rank at their other end."""

    outgoing: list[list[Piece]]
    incoming: list[list[Piece]]


def deliver(channel: Channel, what: str, deliveries: Sequence[Delivery]) -> None:
    """A collective, unless there are no deliveries. Everything travels in one all-to-all."""
    if deliveries:
        exchange(channel, what, copy_local_pieces(channel.mesh, deliveries))


def copy_local_pieces(mesh: Mesh, deliveries: Sequence[Delivery]) -> Routes:
    """Copy the rectangles that stay on this rank, and return those that have to travel."""
    routes = Routes([[] for _ in mesh.ranks], [[] for _ in mesh.ranks])
    for delivery in deliveries:
        shared = intersections(delivery.senders, delivery.receivers, mesh.rank, delivery.dimensions)
        for sender, receiver, rows, cols in shared:
            if sender.rank == receiver.rank:
                delivery.write(rows, cols, delivery.read(rows, cols))
            elif sender.rank == mesh.rank:
                routes.outgoing[receiver.rank].append(Piece(delivery, rows, cols))
            else:
                routes.incoming[sender.rank].append(Piece(delivery, rows, cols))
    return routes


def exchange(channel: Channel, what: str, routes: Routes) -> None:
    """A collective. Send the outgoing pieces and write the incoming ones."""
    outgoing = [[piece.read() for piece in pieces] for pieces in routes.outgoing]
    expected = [[piece.spec for piece in pieces] for pieces in routes.incoming]
    arrived = wire.all_to_all(channel, what, outgoing, expected)
    for pieces, tensors in zip(routes.incoming, arrived, strict=True):
        for piece, values in zip(pieces, tensors, strict=True):
            piece.write(values)
