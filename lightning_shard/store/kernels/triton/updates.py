"""The Triton program that sums each slot's gradient and steps its row. See Note [Triton programs do not race]."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_shard.store.kernels.noise import HASH_FACTORS, StoreNoise
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.store.kernels.triton.keys import count_at_most
from lightning_shard.store.kernels.triton.launch import absent, as_bits, as_indices, program, tile_for
from lightning_shard.store.kernels.triton.sums import Terms, load_rows, sum_chunks, walk_runs

_FIRST_FACTOR, _SECOND_FACTOR, _THIRD_FACTOR = map(tl.constexpr, HASH_FACTORS)
_NAN_BITS = tl.constexpr(0x7FC00000)


def step_rows(
    rule: UpdateRule,
    arrays: Sequence[Tensor],
    origin: int,
    slots: Tensor,
    terms: Terms,
    scale: float,
    squares: Tensor | None,
    noise: StoreNoise | None,
) -> None:
    """`slots` has each term's. They ascend if the terms have an order; otherwise each term is a whole gradient."""
    slots = as_indices(slots)
    chunks = sum_chunks(terms, len(slots) * terms.has_order, slots, are_keys=True)
    weights, *state = arrays
    tile = tile_for(weights.shape[1])
    row_blocks, _ = tile.grid(len(slots))
    no_values = absent(torch.float32, weights.device)
    tables, store_slots = map(as_indices, noise or (slots, slots))
    _step_rows(
        (row_blocks,),
        as_bits(weights),
        *(*state, no_values, no_values, no_values)[:3],
        tuple(map(float, rule.loop_settings)),
        slots,
        len(slots),
        origin,
        float(-scale if rule.maximize else scale),
        no_values if squares is None else squares.float().contiguous(),
        int(squares is not None),
        tables,
        tables.shape[-1],
        store_slots,
        chunks,
        len(chunks),
        *terms,
        rule.name,
        len(state),
        *tile,
    )


@triton.jit
def _hash(numbers: tl.tensor, seeds: tl.tensor) -> tl.tensor:
    """As in `noise.py`."""
    bits = numbers * _FIRST_FACTOR + seeds
    bits = (bits ^ ((bits >> 32) & 0xFFFFFFFF)) * _SECOND_FACTOR
    bits = (bits ^ ((bits >> 32) & 0xFFFFFFFF)) * _THIRD_FACTOR
    return bits >> 32


@triton.jit
def _round(values: tl.tensor, cols: tl.tensor, noise: tl.tuple) -> tl.tensor:
    """The bits of the bf16 values that `round_into` gives. See Note [Half-size rows]."""
    tables, table_count, slots = noise
    table = count_at_most(tables + 1, table_count - 1, slots)
    rows = slots + tl.load(tables + table_count + table)
    first_cols = tl.load(tables + 2 * table_count + table)
    seeds = tl.load(tables + 3 * table_count + table)
    factors = _hash(first_cols[:, None] + cols[None, :], -1 - seeds[:, None]) | 1
    chance = ((_hash(rows, seeds)[:, None] * factors) >> 16) & 0xFFFF
    bits = tl.where(values == values, values.to(tl.int32, bitcast=True), _NAN_BITS)
    return ((bits + chance.to(tl.int32)) >> 16).to(tl.int16)


@triton.jit
def _adam(
    weight: tl.tensor,
    gradient: tl.tensor,
    state: tl.tuple,
    where: tl.tensor,
    mask: tl.tensor,
    settings: tl.tuple,
    AMSGRAD: tl.constexpr,
) -> tl.tensor:
    step_size, eps, rest1, beta2, rest2, correction, weight_factor, l2_penalty = settings
    if l2_penalty != 0:  # or an infinite weight would make the gradient NaN
        gradient += weight * l2_penalty
    average = tl.load(state[0] + where, mask=mask, other=0)
    average += (gradient - average) * rest1
    square = tl.load(state[1] + where, mask=mask, other=1) * beta2 + gradient * gradient * rest2
    largest = square
    if AMSGRAD:
        largest = tl.maximum(tl.load(state[2] + where, mask=mask, other=1), square, tl.PropagateNan.ALL)
    tl.debug_barrier()
    tl.store(state[0] + where, average, mask=mask)
    tl.store(state[1] + where, square, mask=mask)
    if AMSGRAD:
        tl.store(state[2] + where, largest, mask=mask)
    return weight * weight_factor - tl.div_rn(average, tl.sqrt_rn(largest) / correction + eps) * step_size


@triton.jit
def _step_columns(
    update: tl.tuple,
    gradient: tl.tensor,
    cols: tl.tensor,
    RULE: tl.constexpr,
    STATES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    weights, state, settings, row, is_first, row_sum, noise = update
    where = row[:, None] * WIDTH + cols[None, :]
    mask = is_first[:, None] & (cols < WIDTH)[None, :]
    weight = load_rows(weights + where, mask)
    if RULE == "adam":
        weight = _adam(weight, gradient, state, where, mask, settings, STATES == 3)
    elif RULE == "adagrad":
        total = tl.load(state[0] + where, mask=mask, other=1) + gradient * gradient
        tl.debug_barrier()
        tl.store(state[0] + where, total, mask=mask)
        weight -= tl.div_rn(gradient, tl.sqrt_rn(total) + settings[1]) * settings[0]
    elif RULE == "row_wise_adagrad":
        weight -= tl.div_rn(gradient, tl.sqrt_rn(row_sum)[:, None] + settings[1]) * settings[0]
    else:
        weight -= gradient * settings[0]
    if weights.dtype.element_ty == tl.int16:
        weight = _round(weight, cols, noise)
    tl.debug_barrier()
    tl.store(weights + where, weight, mask=mask)


@program("weights", "first_state", "second_state", "third_state", "chunks", "rows")
def _step_rows(
    weights: tl.tensor,
    first_state: tl.tensor,
    second_state: tl.tensor,
    third_state: tl.tensor,
    settings: tl.tuple,  # the rule's `loop_settings`
    slots: tl.tensor,
    count: tl.int64,
    origin: tl.int64,
    scale: tl.float32,
    squares: tl.tensor,
    has_squares: tl.int32,
    tables: tl.tensor,  # this and `store_slots` are a `StoreNoise`
    table_count: tl.int64,
    store_slots: tl.tensor,
    chunks: tl.tensor,
    chunk_count: tl.int64,
    rows: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    has_order: tl.int32,
    has_sources: tl.int32,
    has_factors: tl.int32,
    RULE: tl.constexpr,
    STATES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    # Only the first place of each run of equal slots has work to do. The others get empty runs.
    places = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    exists = places < count
    slot = tl.load(slots + places, mask=exists, other=-1)
    is_first = slot != tl.load(slots + places - 1, mask=exists & (places > 0), other=-1)
    stops = places + 1
    if has_order != 0:
        stops = count_at_most(slots, count, slot)
    runs = (places, tl.where(is_first, stops, places), chunks, chunk_count)
    terms = (rows, order, sources, factors, has_order, has_sources, has_factors)
    row = slot - origin

    # Most rows fit one tile. The loops are for the further columns of wider ones.
    cols = tl.arange(0, COLS)
    gradient = walk_runs(runs, terms, cols, WIDTH) * scale
    row_sum = tl.full([ROWS], 0, tl.float32)
    if RULE == "row_wise_adagrad":
        if has_squares != 0:
            row_sum = tl.load(squares + places, mask=is_first, other=0)
        else:
            row_sum = tl.sum(gradient * gradient, 1)
            if WIDTH > COLS:
                for first in range(COLS, WIDTH, COLS):
                    further = walk_runs(runs, terms, first + cols, WIDTH) * scale
                    row_sum += tl.sum(further * further, 1)
            row_sum /= WIDTH
        row_sum += tl.load(first_state + row, mask=is_first, other=1)
        tl.debug_barrier()
        tl.store(first_state + row, row_sum, mask=is_first)

    term = tl.load(order + places, mask=is_first * has_order != 0, other=places)
    noise = (tables, table_count, tl.load(store_slots + term, mask=is_first, other=0))
    update = (weights, (first_state, second_state, third_state), settings, row, is_first, row_sum, noise)
    _step_columns(update, gradient, cols, RULE, STATES, WIDTH)
    if WIDTH > COLS:
        for first in range(COLS, WIDTH, COLS):
            further = walk_runs(runs, terms, first + cols, WIDTH) * scale
            _step_columns(update, further, first + cols, RULE, STATES, WIDTH)
