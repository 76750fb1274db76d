"""Finding keys, choosing slots for new ones, and recording a step, for many tables at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_shard.keyed.hashing import initial_rows, ranks_in_buckets
from lightning_shard.keyed.policy import MOST_COUNT, SOON, History, Policy
from lightning_shard.plan.placement import BUCKET
from lightning_shard.store.kernels.stock import write_rows
from lightning_shard.tensors.arrays import where_true
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.waits import upload

_PROTECTED = 1 << 50  # as a slot's worth


class Member(NamedTuple):
    """One table's part of an index."""

    start: int  # its first slot
    seed: int
    history: History


class Sightings(NamedTuple):
    """Keys that training has looked up."""

    firsts: Tensor  # the first slot of each one's bucket
    keys: Tensor
    counts: Tensor  # how often
    slots: Tensor  # where it is held, or -1

    def pick(self, which: Tensor) -> Sightings:
        return Sightings(*(values.index_select(0, which) for values in self))


class KeyIndex:
    """The bookkeeping of some tables' shards, end to end. See Note [Buckets]."""

    def __init__(self, arrays: Mapping[str, Tensor], policy: Policy, members: Sequence[Member], pool: Tensor) -> None:
        self.arrays, self.policy, self.members, self._pool = arrays, policy, members, pool
        self.device = arrays["slot_keys"].device
        self._starts = self._tensor([member.start for member in members])
        self._seeds = self._tensor([member.seed for member in members])

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return upload(values, self.device)

    def member_at(self, slots: Tensor) -> Tensor:
        return torch.bucketize(slots, self._starts[1:], right=True)

    def _at(self, slots: Tensor, values: Sequence[int]) -> Tensor | int:
        """The members' values, for each slot."""
        return values[0] if len(set(values)) == 1 else self._tensor(values).take(self.member_at(slots))

    def _oldest(self, slots: Tensor) -> Tensor | int:
        return self._at(slots, [self.policy.oldest(member.history.clock) for member in self.members])

    def _buckets(self, name: str, firsts: Tensor) -> Tensor:
        """[len(firsts), BUCKET]: a copy."""
        return self.arrays[name].view(-1, BUCKET).index_select(0, firsts // BUCKET)

    def find(self, firsts: Tensor, keys: Tensor) -> Tensor:
        """Each key's slot, or -1."""
        return self._find("slot_keys", "last_used", firsts, keys)

    def _find(self, name: str, stamps: str, firsts: Tensor, keys: Tensor) -> Tensor:
        held = self._buckets(name, firsts)
        is_equal = torch.from_numpy(np.equal(held.numpy(), keys.numpy()[:, None])) if takes_cpu_path(keys) else None
        matches = where_true((held == keys[:, None] if is_equal is None else is_equal).flatten())
        which = matches // BUCKET
        slots = firsts.index_select(0, which) + matches % BUCKET
        # A slot that is empty or forgotten still has some key in it.
        live = where_true(self.arrays[stamps][slots] >= (self._oldest(slots) if stamps == "last_used" else 1))
        return torch.full_like(keys, -1).index_copy_(0, which.index_select(0, live), slots.index_select(0, live))

    def initial_rows(self, firsts: Tensor, keys: Tensor, width: int) -> Tensor:
        return initial_rows(self._pool, keys, self._seeds_at(firsts), width)

    def write_initial_rows(self, out: Tensor, places: Tensor, firsts: Tensor, keys: Tensor) -> None:
        rows = self.initial_rows(firsts, keys, out.shape[1]).to(out.device, out.dtype)
        write_rows(out, places.to(out.device), rows.contiguous())

    def _seeds_at(self, firsts: Tensor) -> Tensor:
        return self._seeds.index_select(0, self.member_at(firsts))

    def _totals(self, absent: Sightings) -> tuple[Tensor, Tensor | None]:
        """How often each was seen, earlier steps included; and its place among the candidates, or -1."""
        if self.policy.min_count == 1:
            return absent.counts, None
        places = self._find("candidate_keys", "candidate_counts", absent.firsts, absent.keys)
        return absent.counts + self.arrays["candidate_counts"][places] * (places >= 0), places

    def assign(self, seen: Sightings) -> Tensor:
        """The slot that each of a step's distinct keys will have after it, or -1. It changes nothing.

        In each bucket, the new key that was seen most takes the slot of least worth, and so on. Ties go by the keys'
        order and the slots' position. A key that this step uses is never evicted.
        """
        new = where_true(seen.slots < 0)
        totals, _ = self._totals(seen.pick(new))
        if self.policy.min_count > 1:
            ready = where_true(totals >= self.policy.min_count)
            new, totals = new[ready], totals[ready]
        if not len(new):
            return seen.slots
        firsts = seen.firsts.index_select(0, new)
        buckets, which, ranks = ranks_in_buckets(firsts, totals)
        last_used, oldest = self._buckets("last_used", buckets), self._oldest(buckets[:, None])
        worth = self.policy.worth(last_used, self._buckets("uses", buckets)).mul_(last_used >= oldest)
        rows = torch.searchsorted(buckets, seen.firsts).clamp_(max=len(buckets) - 1)
        used = where_true((buckets.index_select(0, rows) == seen.firsts) & (seen.slots >= 0))
        worth[rows[used], seen.slots[used] % BUCKET] = _PROTECTED
        worth = worth.mul_(BUCKET).add_(torch.arange(BUCKET, device=self.device))
        worth = torch.from_numpy(np.sort(worth.numpy())) if takes_cpu_path(worth) else worth.sort().values
        victims = worth.flatten().index_select(0, which * BUCKET + ranks.clamp(max=BUCKET - 1))
        has_room = (ranks < BUCKET) & (victims < _PROTECTED * BUCKET)
        return seen.slots.index_copy(0, new, torch.where(has_room, firsts + victims % BUCKET, -1))

    def record(self, seen: Sightings, targets: Tensor) -> Sightings:
        """Apply a step, before the clocks tick. `targets` is from `assign`. Returns the admitted keys and slots."""
        keys, last_used, uses = (self.arrays[name] for name in ("slot_keys", "last_used", "uses"))
        held, new = seen.pick(where_true(seen.slots >= 0)), where_true(seen.slots < 0)
        absent = seen.pick(new)
        totals, places = self._totals(absent)
        absent = absent._replace(counts=totals, slots=targets.index_select(0, new))
        admitted, left = absent.pick(where_true(absent.slots >= 0)), absent.pick(where_true(absent.slots < 0))
        clocks = [member.history.clock + 1 for member in self.members]
        before, now = last_used.index_select(0, admitted.slots), self._at(admitted.slots, clocks)
        evicts = before >= self._oldest(admitted.slots)
        self._count(
            lookups=(seen.firsts, seen.counts),
            hits=(held.firsts, held.counts),
            admissions=(admitted.firsts, torch.ones_like(admitted.counts)),
            evictions=(admitted.firsts, evicts),
            early_evictions=(admitted.firsts, evicts & (before + SOON > now)),
            rejections=(left.firsts, left.counts >= self.policy.min_count),
        )
        if self.policy.max_idle_steps is not None:  # or a larger limit after a resume could find a key twice
            stamps = self._buckets("last_used", admitted.firsts)
            stamps.mul_(stamps >= self._oldest(admitted.firsts[:, None]))
            last_used.view(-1, BUCKET).index_copy_(0, admitted.firsts // BUCKET, stamps)
        keys.index_copy_(0, admitted.slots, admitted.keys)
        for part, counts in ((held, held.counts + uses.index_select(0, held.slots)), (admitted, admitted.counts)):
            stamp = self._at(part.slots, clocks)
            last_used.index_fill_(0, part.slots, stamp) if isinstance(stamp, int) else last_used.index_copy_(
                0, part.slots, stamp.int()
            )
            uses.index_copy_(0, part.slots, counts.clamp(max=MOST_COUNT).to(uses.dtype))
        if places is not None:
            self.arrays["candidate_counts"][places[places >= 0]] = 0
            self._remember(left)
        return admitted

    def _remember(self, waiting: Sightings) -> None:
        """A bucket keeps the candidates that were seen last, latest first."""
        buckets, which, ranks = ranks_in_buckets(waiting.firsts, waiting.counts)
        is_kept = self._buckets("candidate_counts", buckets) > 0
        places = is_kept.cumsum(1) - 1 + torch.bincount(which, minlength=len(buckets))[:, None]
        places = places.masked_fill_(~is_kept, BUCKET).clamp_(max=BUCKET)  # a spare column takes those that go
        counts = waiting.counts.clamp(max=MOST_COUNT)
        for name, values in (("candidate_keys", waiting.keys), ("candidate_counts", counts)):
            old = self._buckets(name, buckets)
            new = old.new_zeros(len(buckets), BUCKET + 1).scatter_(1, places, old)
            new[which, ranks.clamp(max=BUCKET)] = values.to(old.dtype)
            self.arrays[name].view(-1, BUCKET).index_copy_(0, buckets // BUCKET, new[:, :BUCKET])

    def _count(self, **events: tuple[Tensor, Tensor]) -> None:
        """Each is ascending slots, and how much happened at each."""
        totals = []
        for slots, amounts in events.values():
            sums = torch.cat([slots.new_zeros(1), amounts.cumsum(0)])
            totals.append(sums[torch.searchsorted(slots, self._starts)].diff(append=sums[-1:]))
        for member, counts in zip(self.members, torch.stack(totals, dim=1).tolist(), strict=True):
            for name, count in zip(events, counts, strict=True):
                member.history.tally[name] += count
