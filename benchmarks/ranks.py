"""Counts of collectives, messages and bytes on many ranks, from the functions that the ranks themselves call."""

import json
import random
import zlib

from lightning_shard.checkpoint.reader import files_to_check
from lightning_shard.checkpoint.writer import CHUNK_BYTES
from lightning_shard.comm.headers import header_cost
from lightning_shard.plan.placement import Shard, intersections
from lightning_shard.plan.sizes import format_size
from lightning_shard.reshard.transfer import count_turns

SIZES = (8, 128, 1024)
COLS, ROWS = 128, (20 << 30) // (4 * 128)  # 20 GiB of float32
TABLES = 26


def bands(count, parts):
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def layouts(ranks):
    return {
        "on rank 0": [Shard(0, range(ROWS), range(COLS))],
        "on rank 1": [Shard(1, range(ROWS), range(COLS))],
        "rows": [Shard(rank, rows, range(COLS)) for rank, rows in enumerate(bands(ROWS, ranks))],
        "columns": [Shard(rank, range(ROWS), cols) for rank, cols in enumerate(bands(COLS, min(ranks, COLS // 4)))],
    }


def reshard_cost(old, new, ranks):
    """The collectives, and the bytes of the busiest rank."""
    sent, received = [0] * ranks, [0] * ranks
    for rank in range(ranks):
        for sender, receiver, rows, cols in intersections(old, new, rank):
            if sender.rank != receiver.rank:
                (sent if sender.rank == rank else received)[rank] += len(rows) * len(cols) * 4
    return count_turns(max(*sent, *received)), max(*sent, *received)


def index_bytes(ranks):
    """Of a manifest for 26 row-wise tables that make up the 20 GiB, and as much Adagrad state: plain, and as sent."""
    draw, tensors, start = random.Random(0), [], 0
    for _ in range(2 * TABLES):
        tensors.append([])
        for rank, rows in enumerate(bands(ROWS // TABLES, ranks)):
            for first in rows[:: CHUNK_BYTES // (4 * COLS)]:
                height = min(rows.stop - first, CHUNK_BYTES // (4 * COLS))
                chunk = {"file": f"__{rank}_0123456789ab.distcp", "start": start, "length": height * COLS * 4 + 1577}
                chunk |= {"checksum": f"{draw.getrandbits(64):016x}", "offset": [first, 0], "shape": [height, COLS]}
                tensors[-1].append(chunk | {"values": 704})
        start += chunk["length"]
    text = json.dumps(tensors, separators=(",", ":")).encode()
    return len(text), len(zlib.compress(text, 1))


def run():
    def row(name, values):
        print(f"{name:58}", *(f"{value:>18}" for value in values))

    row("ranks", SIZES)
    row("header: messages a rank", [header_cost(ranks)[0] for ranks in SIZES])
    row("header: bytes a rank", [format_size(header_cost(ranks)[1]) for ranks in SIZES])
    for old, new in (("on rank 0", "on rank 1"), ("on rank 0", "rows"), ("rows", "columns")):
        costs = [reshard_cost(layouts(ranks)[old], layouts(ranks)[new], ranks) for ranks in SIZES]
        row(f"reshard {old} -> {new}: collectives, busiest", [f"{n}, {format_size(size)}" for n, size in costs])
    row("load: files that a rank checks", [len(files_to_check(range(ranks), 0, ranks)) for ranks in SIZES])
    row("load: index, read once", [format_size(index_bytes(ranks)[0]) for ranks in SIZES])
    row("load: index, broadcast", [format_size(index_bytes(ranks)[1]) for ranks in SIZES])
