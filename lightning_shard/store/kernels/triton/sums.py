"""Triton programs that gather rows, and sum runs of them: the bags of a lookup, or the gradients of one slot.

A program walks a run one term after another, so one very long run would keep the device waiting. A first pass therefore
sums each aligned *chunk* of terms that lies inside one run, and the walk takes such a chunk as one term.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_shard.store.kernels.triton.keys import count_at_most
from lightning_shard.store.kernels.triton.launch import TUNING, absent, as_bits, as_indices, program, tile_for

_CHUNK = tl.constexpr(TUNING.chunk)
_UNROLL = tl.constexpr(TUNING.unroll)


class Terms(NamedTuple):
    """Term `i` is `rows[sources[order[i]]] * factors[order[i]]`. Programs take these fields as separate arguments."""

    rows: Tensor
    order: Tensor
    sources: Tensor
    factors: Tensor
    has_order: int
    has_sources: int
    has_factors: int

    @staticmethod
    def of(rows: Tensor, order: Tensor | None, sources: Tensor | None, factors: Tensor | None) -> "Terms":
        """None stands for the identity and for 1."""
        flags = [int(tensor is not None) for tensor in (order, sources, factors)]
        no_indices = absent(torch.int64, rows.device)
        order = no_indices if order is None else as_indices(order)
        sources = no_indices if sources is None else as_indices(sources)
        factors = absent(torch.float32, rows.device) if factors is None else factors.float().contiguous()
        return Terms(as_bits(rows.contiguous()), order, sources, factors, *flags)

    def new_rows(self, count: int) -> Tensor:
        return self.rows.new_empty(count, self.rows.shape[1], dtype=torch.float32)


def aligned(gradients: Tensor) -> Tensor:
    """So that one compiled program sums them, in one order, wherever they lie."""
    return gradients.clone() if gradients.data_ptr() % 16 else gradients


def gather(rows: Tensor, indices: Tensor, sources: Tensor | None) -> Tensor:
    terms = Terms.of(rows, indices, sources, None)
    out = terms.new_rows(len(indices))
    tile = tile_for(rows.shape[1])
    _gather(tile.grid(len(out)), out, len(out), terms.rows, terms.order, terms.sources, terms.has_sources, *tile)
    return out


def sum_runs(terms: Terms, count: int, offsets: Tensor, scale: float, splits: bool) -> Tensor:
    """The sums of the runs that begin at `offsets`, among `count` terms. `splits` asks for the first pass."""
    offsets = as_indices(offsets)
    chunks = sum_chunks(terms, count if splits else 0, offsets, are_keys=False)
    out = terms.new_rows(len(offsets))
    tile = tile_for(out.shape[1])
    _sum_runs(tile.grid(len(out)), out, offsets, len(out), count, float(scale), chunks, len(chunks), *terms, *tile)
    return out


def sum_chunks(terms: Terms, count: int, runs: Tensor, are_keys: bool) -> Tensor:
    """The first pass, which leaves other chunks unfilled. `runs` has the runs' offsets, or each term's sorted key."""
    chunks = terms.new_rows(count // TUNING.chunk)
    tile = tile_for(chunks.shape[1])
    _, column_blocks = tile.grid(0)
    _sum_chunks((len(chunks), column_blocks), chunks, runs, len(runs), int(are_keys), *terms, *tile)
    return chunks


@triton.jit
def load_rows(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As float32. A bf16 is the top half of one."""
    values = tl.load(pointers, mask=mask, other=0)
    if values.dtype == tl.int16:
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _load_terms(
    terms: tl.tuple, places: tl.tensor, exists: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """[places, cols], with zeros for the terms that do not exist."""
    rows, order, sources, factors, has_order, has_sources, has_factors = terms
    term = tl.load(order + places, mask=exists * has_order != 0, other=places)
    source = tl.load(sources + term, mask=exists * has_sources != 0, other=term)
    factor = tl.load(factors + term, mask=exists * has_factors != 0, other=1.0)
    mask = exists[:, None] & (cols < WIDTH)[None, :]
    return load_rows(rows + source[:, None] * WIDTH + cols[None, :], mask) * factor[:, None]


@triton.jit
def walk_runs(runs: tl.tuple, terms: tl.tuple, cols: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[runs, cols]: the sums of the terms from each start up to its stop."""
    starts, stops, chunks, chunk_count = runs
    first_chunk = (starts + _CHUNK - 1) // _CHUNK
    whole_chunks = tl.maximum(tl.minimum(stops // _CHUNK, chunk_count) - first_chunk, 0)
    loose_terms = stops - starts - whole_chunks * _CHUNK  # before and after those chunks
    total = tl.full([starts.shape[0], cols.shape[0]], 0, tl.float32)

    most = tl.max(loose_terms, 0)
    done = most * 0
    while done < most:
        for _ in tl.static_range(_UNROLL):
            places = starts + done
            places += tl.where(places >= first_chunk * _CHUNK, whole_chunks * _CHUNK, 0)
            total += _load_terms(terms, places, done < loose_terms, cols, WIDTH)
            done += 1

    most = tl.max(whole_chunks, 0)
    done = most * 0
    while done < most:
        for _ in tl.static_range(_UNROLL):
            mask = (done < whole_chunks)[:, None] & (cols < WIDTH)[None, :]
            total += tl.load(chunks + (first_chunk + done)[:, None] * WIDTH + cols[None, :], mask=mask, other=0)
            done += 1
    return total


@program("out", "rows")
def _gather(
    out: tl.tensor,
    count: tl.int64,
    rows: tl.tensor,
    indices: tl.tensor,
    sources: tl.tensor,
    has_sources: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)
    exists = places < count
    index = tl.load(indices + places, mask=exists, other=0)
    source = tl.load(sources + index, mask=exists * has_sources != 0, other=index)
    mask = exists[:, None] & (cols < WIDTH)[None, :]
    values = load_rows(rows + source[:, None] * WIDTH + cols[None, :], mask)
    tl.store(out + places[:, None] * WIDTH + cols[None, :], values, mask=mask)


@program("chunks", "rows")
def _sum_chunks(
    chunks: tl.tensor,
    runs: tl.tensor,
    run_count: tl.int64,
    are_keys: tl.int32,
    rows: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    has_order: tl.int32,
    has_sources: tl.int32,
    has_factors: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    chunk = tl.program_id(0).to(tl.int64)
    ends = chunk * _CHUNK + tl.arange(0, 2) * (_CHUNK - 1)  # its first and its last term
    if are_keys != 0:
        run_at_ends = tl.load(runs + ends)
    else:
        run_at_ends = count_at_most(runs, run_count, ends)
    if tl.min(run_at_ends, 0) == tl.max(run_at_ends, 0):
        terms = (rows, order, sources, factors, has_order, has_sources, has_factors)
        cols = tl.program_id(1) * COLS + tl.arange(0, COLS)
        every = tl.full([ROWS], 1, tl.int1)
        total = tl.full([ROWS, COLS], 0, tl.float32)
        for first in range(0, _CHUNK, ROWS):
            total += _load_terms(terms, chunk * _CHUNK + first + tl.arange(0, ROWS), every, cols, WIDTH)
        tl.store(chunks + chunk * WIDTH + cols, tl.sum(total, 0), mask=cols < WIDTH)


@program("out", "chunks", "rows")
def _sum_runs(
    out: tl.tensor,
    offsets: tl.tensor,
    run_count: tl.int64,
    count: tl.int64,
    scale: tl.float32,
    chunks: tl.tensor,
    chunk_count: tl.int64,
    rows: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    has_order: tl.int32,
    has_sources: tl.int32,
    has_factors: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)
    starts = tl.load(offsets + run, mask=run < run_count, other=count)
    stops = tl.load(offsets + run + 1, mask=run + 1 < run_count, other=count)
    terms = (rows, order, sources, factors, has_order, has_sources, has_factors)
    total = walk_runs((starts, stops, chunks, chunk_count), terms, cols, WIDTH)
    mask = (run < run_count)[:, None] & (cols < WIDTH)[None, :]
    tl.store(out + run[:, None] * WIDTH + cols[None, :], total * scale, mask=mask)
