"""Moving rectangles between ranks: only the bytes whose owner changes, rank to rank, in bounded pieces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lightning_shard.plan.placement import Shard, overlap
from lightning_shard.tables import scratch, wire
from lightning_shard.tables.channel import Channel
from lightning_shard.tables.table import cut

BUFFER_BYTES = 16 << 20  # that a rank sends, and receives, in one collective


@dataclass(frozen=True)
class Move:
    """One array of a table (its weight, or state), from one placement to another.

    Both tensors are this rank's parts, with the array's dtype and dimensions even where the rank has no part.
    """

    old: Sequence[Shard]
    source: Tensor
    new: Sequence[Shard]
    target: Tensor


def transfer(channel: Channel, what: str, moves: Sequence[Move]) -> int:
    """A collective. Returns the bytes that crossed between ranks, over all ranks."""
    outgoing: list[list[Tensor]] = [[] for _ in range(channel.size)]
    incoming: list[list[tuple[Tensor, wire.Expected]]] = [[] for _ in range(channel.size)]
    budget = BUFFER_BYTES // max(1, channel.size - 1)
    for move in moves:
        for old, new, rows, cols in _intersections(move, channel.rank):
            if old.rank == new.rank:
                _window(move.target, new, rows, cols).copy_(_window(move.source, old, rows, cols))
                continue
            height = max(1, budget // (len(cols) * move.source.element_size()))
            if old.rank == channel.rank:
                outgoing[new.rank] += _window(move.source, old, rows, cols).split(height)
            else:
                pieces = _window(move.target, new, rows, cols).split(height)
                incoming[old.rank] += [(x, wire.Expected(tuple(x.shape), move.source.dtype)) for x in pieces]

    sends = [
        [[tensors[i] for i in batch] for batch in _batches([x.nbytes for x in tensors], budget)] for tensors in outgoing
    ]
    receipts = [
        [[items[i] for i in batch] for batch in _batches([x.nbytes for _, x in items], budget)] for items in incoming
    ]
    summary = [max(map(len, sends)), sum(tensor.nbytes for tensors in outgoing for tensor in tensors)]
    counts, sizes = zip(*channel.meet(what, [summary] * channel.size), strict=True)
    for turn in range(max(counts)):
        sent = [batches[turn] if turn < len(batches) else [] for batches in sends]
        awaited = [batches[turn] if turn < len(batches) else [] for batches in receipts]
        _swap(channel, what, sent, awaited)
    scratch.release()
    return sum(sizes)


def _swap(
    channel: Channel, what: str, sent: list[list[Tensor]], awaited: list[list[tuple[Tensor, wire.Expected]]]
) -> None:
    arrived = wire.all_to_all(channel, what, sent, [[expected for _, expected in batch] for batch in awaited])
    for batch, tensors in zip(awaited, arrived, strict=True):
        for (target, _), tensor in zip(batch, tensors, strict=True):
            target.copy_(tensor)


def _intersections(move: Move, rank: int) -> Iterator[tuple[Shard, Shard, range, range]]:
    """Those that `rank` sends or receives. Where several ranks hold the same values, a receiver prefers its own."""
    old, new = move.old, move.new
    if move.source.dim() == 1:  # one value a row: the column shards of a row band are copies
        old, new = ([replace(shard, cols=range(1)) for shard in shards] for shards in (old, new))
    holders: dict[tuple[range, range], dict[int, Shard]] = {}
    for shard in old:
        holders.setdefault((shard.rows, shard.cols), {})[shard.rank] = shard
    for (held_rows, held_cols), copies in holders.items():
        for receiver in new:
            sender = copies.get(receiver.rank) or list(copies.values())[receiver.rank % len(copies)]
            if rank in (sender.rank, receiver.rank):
                rows, cols = overlap(held_rows, receiver.rows), overlap(held_cols, receiver.cols)
                if rows and cols:
                    yield sender, receiver, rows, cols


def _window(local: Tensor, shard: Shard, rows: range, cols: range) -> Tensor:
    top, left = shard.rows.start, shard.cols.start
    return cut(local, range(rows.start - top, rows.stop - top), range(cols.start - left, cols.stop - left))


def _batches(sizes: Sequence[int], budget: int) -> list[list[int]]:
    """Consecutive indices whose sizes add up to at most `budget`. Sender and receiver arrive at the same ones."""
    batches: list[list[int]] = []
    room = 0
    for index, size in enumerate(sizes):
        if size > room:
            batches.append([])
            room = budget
        batches[-1].append(index)
        room -= size
    return batches
