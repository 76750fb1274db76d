"""Putting given keys and rows into a keyed table, for `set_items`.

A new key takes the first free slot of its bucket, in the order in which the keys were given, and evicts none. So the
result depends neither on the plan nor on how the keys were cut into calls.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard.keyed.hashing import ranks_in_buckets
from lightning_shard.keyed.index import KeyIndex
from lightning_shard.keyed.policy import History
from lightning_shard.plan.placement import BUCKET
from lightning_shard.tensors.arrays import where_true

BEFORE_THE_STEP = (
    "`set_items` cannot come between a backward pass and the optimizer's step, whose new keys have been given their "
    "slots. Call it after the step, or after `zero_grad`."
)


class Placement(NamedTuple):
    """The keys that find room."""

    keys: Tensor
    sources: Tensor  # each one's place among those that were given
    slots: Tensor
    is_new: Tensor
    rejected: int  # the count of the other distinct keys


def find_room(index: KeyIndex, history: History, bucket_starts: Tensor, keys: Tensor) -> Placement:
    """It changes nothing. A key that is given several times gets its last row."""
    distinct, inverse = keys.unique(return_inverse=True)
    places = torch.arange(len(keys), device=keys.device)
    firsts = torch.empty_like(distinct).scatter_reduce_(0, inverse, places, "amin", include_self=False)
    lasts = torch.empty_like(distinct).scatter_reduce_(0, inverse, places, "amax", include_self=False)
    starts = bucket_starts[firsts]
    slots = index.find(starts, distinct)
    is_new = slots < 0

    new = where_true(is_new)
    new = new[starts[new].argsort()]
    if len(new):
        buckets, bucket_of_key, ranks = ranks_in_buckets(starts[new], -firsts[new])
        last_used = index.arrays["last_used"].view(-1, BUCKET)[buckets // BUCKET]
        is_held = last_used >= index.policy.oldest(history.clock)  # [buckets, BUCKET]
        free_first = is_held.byte().argsort(dim=1, stable=True)
        has_room = ranks < (~is_held).sum(1)[bucket_of_key]
        free_slots = starts[new] + free_first[bucket_of_key, ranks.clamp(max=BUCKET - 1)]
        slots[new] = free_slots.where(has_room, -1)

    placed = where_true(slots >= 0)
    return Placement(distinct[placed], lasts[placed], slots[placed], is_new[placed], len(distinct) - len(placed))


def occupy(index: KeyIndex, history: History, placement: Placement) -> None:
    """Record the keys as just used. Call `History.note_edit` first."""
    new_slots = placement.slots[placement.is_new]
    new_keys = placement.keys[placement.is_new]
    bucket_starts = new_slots - new_slots % BUCKET
    if index.policy.max_idle_steps is not None:
        index.clear_forgotten(bucket_starts.unique())
    index.drop_candidates(bucket_starts, new_keys)
    index.arrays["slot_keys"][new_slots] = new_keys
    index.arrays["uses"][new_slots] = 1
    index.arrays["last_used"][placement.slots] = history.clock
