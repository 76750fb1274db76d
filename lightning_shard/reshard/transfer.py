"""Moving rectangles between ranks: only the bytes whose owner changes, rank to rank, in bounded pieces.

The busiest rank sets the count of turns, and what each pair of ranks has to exchange is spread evenly over them. So the
count of collectives follows the bytes alone, however many ranks there are.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.plan.placement import Shard, intersections
from lightning_shard.tensors import scratch
from lightning_shard.tensors.arrays import cut

BUFFER_BYTES = 16 << 20  # that a rank sends, and receives, in one collective; and up to a row more for each peer

Window = tuple[Tensor, wire.TensorSpec]  # rows of a local shard, and their form on the wire


@dataclass(frozen=True)
class Move:
    """One array of a table (its weight, or state), from one placement to another.

    Both tensors are this rank's parts, with the array's dtype and dimensions even where the rank has no part.
    """

    old: Sequence[Shard]
    source: Tensor
    new: Sequence[Shard]
    target: Tensor


class _TrafficHeader(NamedTuple):
    sent: int  # bytes
    received: int


def transfer(channel: Channel, what: str, moves: Sequence[Move]) -> int:
    """A collective. Returns the bytes that crossed between ranks, over all ranks."""
    outgoing: list[list[Window]] = [[] for _ in channel.mesh.ranks]
    incoming: list[list[Window]] = [[] for _ in channel.mesh.ranks]
    for move in moves:
        for old, new, rows, cols in intersections(move.old, move.new, channel.mesh.rank, move.source.dim()):
            if old.rank == new.rank:
                _window(move.target, new, rows, cols).copy_(_window(move.source, old, rows, cols))
                continue
            is_sender = old.rank == channel.mesh.rank
            window = _window(move.source, old, rows, cols) if is_sender else _window(move.target, new, rows, cols)
            form = wire.TensorSpec(tuple(window.shape), move.source.dtype)
            (outgoing[new.rank] if is_sender else incoming[old.rank]).append((window, form))

    headers = channel.all_gather_headers(what, _TrafficHeader(_bytes_in(outgoing), _bytes_in(incoming)))
    turns = count_turns(max(max(header.sent, header.received) for header in headers))
    sends, receipts = ([_by_turn(windows, turns) for windows in side] for side in (outgoing, incoming))
    for turn in range(turns):
        _swap(channel, what, [own.get(turn, []) for own in sends], [own.get(turn, []) for own in receipts])
    scratch.release()
    return sum(header.sent for header in headers)


def _bytes_in(windows_by_rank: list[list[Window]]) -> int:
    return sum(form.nbytes for windows in windows_by_rank for _, form in windows)


def count_turns(busiest: int) -> int:
    """The collectives that a transfer takes, from the most bytes that any rank sends or receives."""
    return -(-busiest // BUFFER_BYTES)


def spread(blocks: Sequence[tuple[int, int]], turns: int) -> Iterator[tuple[int, int, range]]:
    """Cut one pair's blocks, each given as (rows, bytes a row), into equal turns. Yields (turn, block, its rows).

    A row goes in the turn in which its first byte falls, so sender and receiver arrive at the same cuts.
    """
    total, start = sum(rows * row_bytes for rows, row_bytes in blocks), 0
    for index, (rows, row_bytes) in enumerate(blocks):
        row = 0
        while row < rows:
            turn = (start + row * row_bytes) * turns // total
            end_of_turn = -(-(turn + 1) * total // turns)
            stop = min(rows, -(-(end_of_turn - start) // row_bytes))
            yield turn, index, range(row, stop)
            row = stop
        start += rows * row_bytes


def _by_turn(windows: list[Window], turns: int) -> dict[int, list[Window]]:
    pieces: dict[int, list[Window]] = {}
    for turn, index, rows in spread([(len(x), form.nbytes // len(x)) for x, form in windows], turns):
        window, form = windows[index]
        piece = window[rows.start : rows.stop]
        pieces.setdefault(turn, []).append((piece, form._replace(shape=tuple(piece.shape))))
    return pieces


def _swap(channel: Channel, what: str, sent: list[list[Window]], awaited: list[list[Window]]) -> None:
    outgoing = [[window for window, _ in windows] for windows in sent]
    arrived = wire.all_to_all(channel, what, outgoing, [[form for _, form in windows] for windows in awaited])
    for windows, tensors in zip(awaited, arrived, strict=True):
        for (target, _), tensor in zip(windows, tensors, strict=True):
            target.copy_(tensor)


def _window(local: Tensor, shard: Shard, rows: range, cols: range) -> Tensor:
    top, left = shard.rows.start, shard.cols.start
    return cut(local, range(rows.start - top, rows.stop - top), range(cols.start - left, cols.stop - left))
