"""The keys of one optimizer step, from its first backward pass until they are admitted.

Note [Only the step admits keys]
A lookup never changes a keyed table: a key that it does not hold reads as its initial row. After each backward pass the
new keys get the slots that they would have if the step came now, and their gradients go to those rows of `.grad`, where
unscaling, clipping and any optimizer find them. A further pass takes them out again, since it may use a key that was to
be evicted. Only the step itself writes keys, so a step that never comes leaves no trace.

A hook on the weight sees each part of a key's gradient once: in the first pass that ends with the key in a slot. What a
further pass takes out of `.grad` has been seen, so it is *carried* apart from the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_shard.keyed.hashing import SortedPairs
from lightning_shard.keyed.index import KeyIndex, SeenKeys
from lightning_shard.store.gradients import sparse_rows, touched_rows
from lightning_shard.store.kernels.stock import TorchKernel
from lightning_shard.tensors.arrays import join, where_true
from lightning_shard.tensors.grouping import stable_order


class PendingStep:
    def __init__(self, index: KeyIndex, like: Tensor, kernel: TorchKernel | None = None) -> None:
        """`like` has the width and the dtype of a gradient."""
        self.index = index
        self._slot_count = len(index.arrays["slot_keys"])
        self._kernel = kernel or TorchKernel()
        nothing = torch.empty(0, dtype=torch.int64, device=index.device)
        self._seen = SeenKeys(nothing, nothing, nothing, nothing)  # distinct, and in the order of `SortedPairs`
        self._targets = nothing  # each key's slot after the step, or -1: see `KeyIndex.assign`
        # The gradients that have never been in `.grad`, and for each key its row there, or -1.
        self._aside = like.new_empty(0, like.shape[1])
        self._row_aside = nothing
        # The same for those that were taken out of it.
        self._carried = self._aside
        self._row_carried = nothing
        self.new_slots = nothing  # the rows of `.grad` that hold new keys' gradients, ascending

    def add(self, seen: Sequence[SeenKeys], gradients: Sequence[Tensor], scale: float = 1) -> tuple[Tensor, Tensor]:
        """Add one backward pass's keys, with a gradient for each. Returns ascending slots, and what they get.

        For those in `new_slots`, that and `take_carried` replace what `.grad` has there.
        """
        assert not len(self.new_slots)
        earlier_keys, key_of_row = self._merge(seen)
        rows = join([self._aside[:0], *gradients])
        waiting = where_true(self._row_aside >= 0)
        if len(waiting):
            key_of_row = torch.cat([earlier_keys[waiting], key_of_row])
            rows = torch.cat([self._aside[self._row_aside[waiting]], rows * scale])
            scale = 1

        # Keys without a slot get numbers past the last one, so that one pass sums everything.
        has_no_slot = self._targets < 0
        self._row_aside = torch.where(has_no_slot, has_no_slot.cumsum(0) - 1, -1)
        numbers = torch.where(has_no_slot, self._slot_count + self._row_aside, self._targets)
        order = self._kernel.sort(numbers.index_select(0, key_of_row), self._slot_count + len(numbers))
        groups = self._kernel.group(order)
        sums = self._kernel.sum(groups, rows, None, None, scale)
        placed = len(groups.keys) - int(has_no_slot.sum())
        self._aside = sums[placed:]
        self.new_slots = self._targets.index_select(0, self._newcomers())
        return groups.keys[:placed], sums[:placed]

    def _merge(self, seen: Sequence[SeenKeys]) -> tuple[Tensor, Tensor]:
        """Add keys to `_seen`, and choose slots anew. Returns the places there of the earlier keys and of these."""
        earlier_count = len(self._targets)
        every = SeenKeys(*map(join, zip(self._seen, *seen, strict=True)))
        groups = SortedPairs(every.bucket_starts, every.keys, self._slot_count)
        counts = torch.zeros_like(groups.keys).index_add_(0, groups.inverse, every.counts)
        self._seen = SeenKeys(groups.keys, groups.raw, counts, every.slots.index_select(0, groups.leaders))
        self._targets = self.index.assign(self._seen)
        earlier_keys = groups.inverse[:earlier_count]
        self._row_carried = torch.full_like(counts, -1).index_copy_(0, earlier_keys, self._row_carried)
        return earlier_keys, groups.inverse[earlier_count:]

    def _newcomers(self) -> Tensor:
        """The places in `_seen` of the keys that are to be admitted, in the order of their slots."""
        places = where_true(self._targets != self._seen.slots)
        by_slot = stable_order(self._targets.index_select(0, places), self._slot_count)
        return places.index_select(0, by_slot)

    def reopen(self, take: Callable[[Tensor], Tensor]) -> None:
        """Prepare for a further backward pass. `take` removes the rows at some slots from `.grad`, and returns them."""
        if not len(self.new_slots):
            return
        newcomers = self._newcomers()
        taken = take(self.new_slots)
        rows = torch.arange(len(taken), device=self.index.device)
        self._row_carried = self._row_carried.index_copy(0, newcomers, rows + len(self._carried))
        self._carried = torch.cat([self._carried, taken])
        # `add` counts on a row for every key that the table does not hold, even if the next pass gives it nothing.
        self._row_aside = self._row_aside.index_copy(0, newcomers, rows + len(self._aside))
        self._aside = torch.cat([self._aside, torch.zeros_like(taken)])
        self.new_slots = self.new_slots[:0]

    def take_carried(self) -> Tensor | None:
        """After `add`: what `reopen` took from the keys that are now in `new_slots`. None stands for zeros."""
        if not len(self._carried):
            return None
        rows = self._row_carried.index_select(0, self._newcomers())
        return self._carried[rows].masked_fill_((rows < 0)[:, None], 0)

    def remove(self, members: Sequence[bool]) -> tuple[SeenKeys, Tensor]:
        """Take out the keys of the index's members that are flagged. Returns them and their targets."""
        seen = self._seen
        targets = self._targets
        if not len(targets):
            return seen, targets
        if all(members):
            self._keep(targets[:0])
            return seen, targets
        flags = torch.tensor(members, device=self.index.device)
        is_removed = flags[self.index.member_at(seen.bucket_starts)]
        self.new_slots = self.new_slots[~flags[self.index.member_at(self.new_slots)]]
        self._keep(where_true(~is_removed))
        removed = where_true(is_removed)
        return seen.pick(removed), targets[removed]

    def _keep(self, places: Tensor) -> None:
        """Forget the keys at all other places in `_seen`."""
        self._seen = self._seen.pick(places)
        self._targets = self._targets[places]
        self._row_aside = self._row_aside[places]
        self._row_carried = self._row_carried[places]
        if not len(places):
            self._aside = self._carried = self._aside.new_empty(0, self._aside.shape[1])
            self.new_slots = self.new_slots[:0]

    def commit(self, members: Sequence[bool]) -> SeenKeys:
        """Admit those members' new keys, which it returns by ascending bucket. The caller advances the clocks."""
        return self.index.record(*self.remove(members))


def take_rows(weight: Tensor, rows: Tensor) -> Tensor:
    """Remove some ascending rows from a parameter's gradient, and return them."""
    assert weight.grad is not None
    rows = rows.to(weight.grad.device)
    taken = weight.grad.index_select(0, rows).to_dense()
    weight.grad = with_rows(weight.grad, rows, None)
    return taken


def with_rows(gradient: Tensor, rows: Tensor, values: Tensor | None) -> Tensor:
    """The gradient with some distinct rows replaced, by zeros if there are no `values`. A dense one is changed."""
    rows = rows.to(gradient.device)
    if not gradient.is_sparse:
        if values is None:
            return gradient.index_fill_(0, rows, 0)
        return gradient.index_copy_(0, rows, values.to(gradient))
    # The rows are swapped and not added, since torch cannot add sparse tensors of float16.
    ids, kept = touched_rows(gradient)
    is_kept = ~torch.isin(ids, rows)
    ids = ids[is_kept]
    kept = kept[is_kept]
    if values is not None:
        ids, order = torch.cat([ids, rows]).sort()
        kept = torch.cat([kept, values.to(kept)])[order]
    return sparse_rows(ids, kept, (gradient.shape[0], gradient.shape[1]))
