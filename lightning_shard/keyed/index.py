"""Finding keys, choosing slots for new ones, and recording a step, for many tables at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_shard.keyed.hashing import initial_rows, ranks_in_buckets
from lightning_shard.keyed.policy import MOST_COUNT, PROTECTED, RECENT_STEPS, History, Policy
from lightning_shard.plan.placement import BUCKET
from lightning_shard.store.kernels.stock import write_rows
from lightning_shard.tensors.arrays import where_true
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.waits import upload


class Member(NamedTuple):
    """One table's part of an index."""

    start: int  # its first slot
    seed: int
    history: History


class SeenKeys(NamedTuple):
    """Keys that training has looked up."""

    bucket_starts: Tensor  # the first slot of each one's bucket
    keys: Tensor
    counts: Tensor  # how often
    slots: Tensor  # where it is held, or -1

    def pick(self, which: Tensor) -> SeenKeys:
        return SeenKeys(*(values.index_select(0, which) for values in self))


class KeyIndex:
    """The bookkeeping of some tables' shards, end to end. See Note [Buckets]."""

    def __init__(self, arrays: Mapping[str, Tensor], policy: Policy, members: Sequence[Member], pool: Tensor) -> None:
        """`arrays` are those of `policy.layout`. For `pool`, see `initial_rows`."""
        self.arrays = arrays
        self.policy = policy
        self.members = members
        self.device = arrays["slot_keys"].device
        self._pool = pool
        self._starts = upload([member.start for member in members], self.device)
        self._seeds = upload([member.seed for member in members], self.device)

    def member_at(self, slots: Tensor) -> Tensor:
        """The number of each slot's member."""
        return torch.bucketize(slots, self._starts[1:], right=True)

    def _for_slots(self, slots: Tensor, values: Sequence[int]) -> Tensor | int:
        """Spread a value for each member over some slots. If all are equal, that one value stands for them."""
        if len(set(values)) == 1:
            return values[0]
        return upload(values, self.device).take(self.member_at(slots))

    def _oldest(self, slots: Tensor) -> Tensor | int:
        """For each slot, the least `last_used` at which it holds a key."""
        return self._for_slots(slots, [self.policy.oldest(member.history.clock) for member in self.members])

    def _buckets(self, name: str, bucket_starts: Tensor) -> Tensor:
        """A copy of some buckets of an array, [buckets, BUCKET]."""
        return self.arrays[name].view(-1, BUCKET).index_select(0, bucket_starts // BUCKET)

    def _write_buckets(self, name: str, bucket_starts: Tensor, values: Tensor) -> None:
        self.arrays[name].view(-1, BUCKET).index_copy_(0, bucket_starts // BUCKET, values)

    def find(self, bucket_starts: Tensor, keys: Tensor) -> Tensor:
        """Each key's slot, or -1."""
        return self._find("slot_keys", "last_used", bucket_starts, keys)

    def _find(self, name: str, stamps: str, bucket_starts: Tensor, keys: Tensor) -> Tensor:
        """Search the array `name`, in the slots that the array `stamps` shows to be in use."""
        held = self._buckets(name, bucket_starts)
        if takes_cpu_path(keys):  # where NumPy is faster
            is_equal = torch.from_numpy(np.equal(held.numpy(), keys.numpy()[:, None]))
        else:
            is_equal = held == keys[:, None]
        matches = where_true(is_equal.flatten())
        found = matches // BUCKET  # places in `keys`
        slots = bucket_starts.index_select(0, found) + matches % BUCKET
        # A slot that is empty or forgotten still has some key in it.
        live = where_true(self.arrays[stamps][slots] >= self._least_stamp(stamps, slots))
        return torch.full_like(keys, -1).index_copy_(0, found.index_select(0, live), slots.index_select(0, live))

    def _least_stamp(self, stamps: str, slots: Tensor) -> Tensor | int:
        """The least value of the array `stamps` at which these slots are in use."""
        return self._oldest(slots) if stamps == "last_used" else 1

    def initial_rows(self, bucket_starts: Tensor, keys: Tensor, width: int) -> Tensor:
        return initial_rows(self._pool, keys, self._seeds_at(bucket_starts), width)

    def write_initial_rows(self, out: Tensor, places: Tensor, bucket_starts: Tensor, keys: Tensor) -> None:
        """`out[places] = initial_rows(...)`."""
        rows = self.initial_rows(bucket_starts, keys, out.shape[1]).to(out.device, out.dtype)
        write_rows(out, places.to(out.device), rows.contiguous())

    def _seeds_at(self, bucket_starts: Tensor) -> Tensor:
        return self._seeds.index_select(0, self.member_at(bucket_starts))

    def _totals(self, absent: SeenKeys) -> tuple[Tensor, Tensor | None]:
        """How often each key was seen, earlier steps included; and its place among the candidates, or -1."""
        if self.policy.min_count == 1:
            return absent.counts, None
        places = self._find("candidate_keys", "candidate_counts", absent.bucket_starts, absent.keys)
        earlier_counts = self.arrays["candidate_counts"][places] * (places >= 0)
        return absent.counts + earlier_counts, places

    def assign(self, seen: SeenKeys) -> Tensor:
        """The slot that each of a step's distinct keys will have after it, or -1. It changes nothing.

        In each bucket, the new key that was seen most takes the slot with the lowest score, and so on. Ties go by the
        keys' order and the slots' position. A key that this step uses is never evicted.
        """
        new = where_true(seen.slots < 0)
        totals, _ = self._totals(seen.pick(new))
        if self.policy.min_count > 1:
            ready = where_true(totals >= self.policy.min_count)
            new = new[ready]
            totals = totals[ready]
        if not len(new):
            return seen.slots
        bucket_starts = seen.bucket_starts.index_select(0, new)
        buckets, bucket_of_key, ranks = ranks_in_buckets(bucket_starts, totals)
        victims = self._eviction_order(buckets, seen).flatten()
        victims = victims.index_select(0, bucket_of_key * BUCKET + ranks.clamp(max=BUCKET - 1))
        has_room = (ranks < BUCKET) & (victims < PROTECTED * BUCKET)
        return seen.slots.index_copy(0, new, torch.where(has_room, bucket_starts + victims % BUCKET, -1))

    def _eviction_order(self, buckets: Tensor, seen: SeenKeys) -> Tensor:
        """[buckets, BUCKET]: each slot's `score * BUCKET + position`, ascending within a bucket."""
        last_used = self._buckets("last_used", buckets)
        is_held = last_used >= self._oldest(buckets[:, None])
        scores = self.policy.score(last_used, self._buckets("uses", buckets)).mul_(is_held)

        bucket_of_key = torch.searchsorted(buckets, seen.bucket_starts).clamp_(max=len(buckets) - 1)
        is_in_these = buckets.index_select(0, bucket_of_key) == seen.bucket_starts
        used = where_true(is_in_these & (seen.slots >= 0))
        scores[bucket_of_key[used], seen.slots[used] % BUCKET] = PROTECTED

        packed = scores.mul_(BUCKET).add_(torch.arange(BUCKET, device=self.device))
        if takes_cpu_path(packed):  # where NumPy is faster
            return torch.from_numpy(np.sort(packed.numpy()))
        return packed.sort().values

    def record(self, seen: SeenKeys, targets: Tensor) -> SeenKeys:
        """Apply a step, before the clocks advance. `targets` is from `assign`. Returns the admitted keys and slots."""
        held = seen.pick(where_true(seen.slots >= 0))
        new = where_true(seen.slots < 0)
        absent = seen.pick(new)
        totals, candidate_places = self._totals(absent)
        absent = absent._replace(counts=totals, slots=targets.index_select(0, new))
        admitted = absent.pick(where_true(absent.slots >= 0))
        waiting = absent.pick(where_true(absent.slots < 0))
        clocks = [member.history.clock + 1 for member in self.members]

        evicted_stamps = self.arrays["last_used"].index_select(0, admitted.slots)
        evicts = evicted_stamps >= self._oldest(admitted.slots)
        was_recent = evicted_stamps + RECENT_STEPS > self._for_slots(admitted.slots, clocks)
        self._count_events(
            lookups=(seen.bucket_starts, seen.counts),
            hits=(held.bucket_starts, held.counts),
            admissions=(admitted.bucket_starts, torch.ones_like(admitted.counts)),
            evictions=(admitted.bucket_starts, evicts),
            early_evictions=(admitted.bucket_starts, evicts & was_recent),
            rejections=(waiting.bucket_starts, waiting.counts >= self.policy.min_count),
        )

        if self.policy.max_idle_steps is not None:
            self.clear_forgotten(admitted.bucket_starts)
        self.arrays["slot_keys"].index_copy_(0, admitted.slots, admitted.keys)
        self._mark_used(held.slots, held.counts + self.arrays["uses"].index_select(0, held.slots), clocks)
        self._mark_used(admitted.slots, admitted.counts, clocks)
        if candidate_places is not None:
            self.arrays["candidate_counts"][candidate_places[candidate_places >= 0]] = 0
            self._remember(waiting)
        return admitted

    def clear_forgotten(self, bucket_starts: Tensor) -> None:
        """A forgotten key may come back in another slot. Its old one is emptied, so no reader can find it twice."""
        stamps = self._buckets("last_used", bucket_starts)
        stamps.mul_(stamps >= self._oldest(bucket_starts[:, None]))
        self._write_buckets("last_used", bucket_starts, stamps)

    def drop_candidates(self, bucket_starts: Tensor, keys: Tensor) -> None:
        if self.policy.min_count > 1:
            places = self._find("candidate_keys", "candidate_counts", bucket_starts, keys)
            self.arrays["candidate_counts"][places[places >= 0]] = 0

    def _mark_used(self, slots: Tensor, uses: Tensor, clocks: Sequence[int]) -> None:
        stamps = self._for_slots(slots, clocks)
        if isinstance(stamps, int):
            self.arrays["last_used"].index_fill_(0, slots, stamps)
        else:
            self.arrays["last_used"].index_copy_(0, slots, stamps.int())
        self.arrays["uses"].index_copy_(0, slots, uses.clamp(max=MOST_COUNT).to(self.arrays["uses"].dtype))

    def _remember(self, waiting: SeenKeys) -> None:
        """Make these keys candidates. A bucket keeps the candidates that were seen last, latest first."""
        buckets, bucket_of_key, ranks = ranks_in_buckets(waiting.bucket_starts, waiting.counts)
        # The earlier candidates move behind the new ones. A spare last column takes all that do not stay.
        is_candidate = self._buckets("candidate_counts", buckets) > 0
        new_in_bucket = torch.bincount(bucket_of_key, minlength=len(buckets))
        places = is_candidate.cumsum(1) - 1 + new_in_bucket[:, None]
        places.masked_fill_(~is_candidate, BUCKET).clamp_(max=BUCKET)
        counts = waiting.counts.clamp(max=MOST_COUNT)
        for name, values in (("candidate_keys", waiting.keys), ("candidate_counts", counts)):
            old = self._buckets(name, buckets)
            new = old.new_zeros(len(buckets), BUCKET + 1).scatter_(1, places, old)
            new[bucket_of_key, ranks.clamp(max=BUCKET)] = values.to(old.dtype)
            self._write_buckets(name, buckets, new[:, :BUCKET])

    def _count_events(self, **events: tuple[Tensor, Tensor]) -> None:
        """Add to the members' histories. Each kind of event has ascending slots, and how much happened at each."""
        totals = []
        for slots, amounts in events.values():
            running = torch.cat([slots.new_zeros(1), amounts.cumsum(0)])
            before_member = running[torch.searchsorted(slots, self._starts)]
            totals.append(before_member.diff(append=running[-1:]))
        by_member = torch.stack(totals, dim=1).tolist()
        for member, counts in zip(self.members, by_member, strict=True):
            for name, count in zip(events, counts, strict=True):
                member.history.tally[name] += count
