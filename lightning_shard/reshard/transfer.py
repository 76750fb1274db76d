"""Moving whole arrays between layouts, in turns of bounded size. Only the bytes whose owner changes travel.

The busiest rank sets the count of turns, and what each pair of ranks has to exchange is spread evenly over them. So the
count of collectives follows the bytes alone, however many ranks there are.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lightning_shard.comm.channel import Channel
from lightning_shard.comm.rectangles import Delivery, Piece, Routes, copy_local_pieces, exchange
from lightning_shard.plan.placement import Shard
from lightning_shard.tensors import scratch
from lightning_shard.tensors.arrays import cut

BUFFER_BYTES = 16 << 20  # that a rank sends, and receives, in one collective; and up to a row more for each peer


@dataclass(frozen=True)
class Move:
    """One array of a table (its weight, or state), from one placement to another.

    Both tensors are this rank's parts, with the array's dtype and dimensions even where the rank has no part.
    """

    old: Sequence[Shard]
    source: Tensor
    new: Sequence[Shard]
    target: Tensor

    def as_delivery(self, rank: int) -> Delivery:
        source = _LocalPart(self.source, self.old, rank)
        target = _LocalPart(self.target, self.new, rank)
        return Delivery(self.old, source.window, self.new, target.write, self.source.dtype, self.source.dim())


class _LocalPart:
    """A rank's part of an array, addressed by the whole array's rows and columns."""

    def __init__(self, values: Tensor, shards: Sequence[Shard], rank: int) -> None:
        self._values = values
        self._shard = next((shard for shard in shards if shard.rank == rank), None)

    def window(self, rows: range, cols: range) -> Tensor:
        assert self._shard is not None
        top = self._shard.rows.start
        left = self._shard.cols.start
        return cut(self._values, range(rows.start - top, rows.stop - top), range(cols.start - left, cols.stop - left))

    def write(self, rows: range, cols: range, values: Tensor) -> None:
        self.window(rows, cols).copy_(values)


class _TrafficHeader(NamedTuple):
    sent: int  # bytes
    received: int


def transfer(channel: Channel, what: str, moves: Sequence[Move]) -> int:
    """A collective. Returns the bytes that crossed between ranks, over all ranks."""
    mesh = channel.mesh
    routes = copy_local_pieces(mesh, [move.as_delivery(mesh.rank) for move in moves])
    traffic = _TrafficHeader(_bytes_in(routes.outgoing), _bytes_in(routes.incoming))
    headers = channel.all_gather_headers(what, traffic)

    turns = count_turns(max(max(header.sent, header.received) for header in headers))
    outgoing_by_rank = [_by_turn(pieces, turns) for pieces in routes.outgoing]
    incoming_by_rank = [_by_turn(pieces, turns) for pieces in routes.incoming]
    for turn in range(turns):
        outgoing = [by_turn.get(turn, []) for by_turn in outgoing_by_rank]
        incoming = [by_turn.get(turn, []) for by_turn in incoming_by_rank]
        exchange(channel, what, Routes(outgoing, incoming))
    scratch.release()
    return sum(header.sent for header in headers)


def _bytes_in(pieces_by_rank: list[list[Piece]]) -> int:
    return sum(piece.spec.nbytes for pieces in pieces_by_rank for piece in pieces)


def count_turns(busiest: int) -> int:
    """The collectives that a transfer takes, from the most bytes that any rank sends or receives."""
    return _divide_up(busiest, BUFFER_BYTES)


def spread(blocks: Sequence[tuple[int, int]], turns: int) -> Iterator[tuple[int, int, range]]:
    """Cut one pair's blocks, each given as (rows, bytes a row), into equal turns. Yields (turn, block, its rows).

    A row goes in the turn in which its first byte falls, so sender and receiver arrive at the same cuts.
    """
    total = sum(rows * row_bytes for rows, row_bytes in blocks)
    start = 0  # the bytes before this block
    for index, (rows, row_bytes) in enumerate(blocks):
        row = 0
        while row < rows:
            turn = (start + row * row_bytes) * turns // total
            end_of_turn = _divide_up((turn + 1) * total, turns)
            stop = min(rows, _divide_up(end_of_turn - start, row_bytes))
            yield turn, index, range(row, stop)
            row = stop
        start += rows * row_bytes


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _by_turn(pieces: list[Piece], turns: int) -> dict[int, list[Piece]]:
    blocks = [(len(piece.rows), piece.spec.nbytes // len(piece.rows)) for piece in pieces]
    by_turn: dict[int, list[Piece]] = {}
    for turn, index, rows in spread(blocks, turns):
        piece = pieces[index]
        by_turn.setdefault(turn, []).append(piece._replace(rows=piece.rows[rows.start : rows.stop]))
    return by_turn
