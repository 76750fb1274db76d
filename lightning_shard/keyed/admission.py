"""The keys of one optimizer step, from its first backward pass until they are admitted.

Note [Keys wait for the step]
A lookup never changes a keyed table: a key that it does not hold reads as its initial row. After each backward pass the
new keys get the slots that they would have if the step came now, and their gradients go to those rows of `.grad`, where
unscaling, clipping and any optimizer find them. A further pass takes them out again, since it may use a key that was to
be evicted. Only the step itself writes keys, so a step that never comes leaves no trace.

A hook on the weight sees each part of a key's gradient once: in the first pass that ends with the key in a slot. What a
further pass takes out of `.grad` has been seen, so it is *carried* apart from the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_shard.keyed.hashing import SortedPairs
from lightning_shard.keyed.index import KeyIndex, Sightings
from lightning_shard.nn.kind import StateHolder
from lightning_shard.store.kernels.stock import TorchKernel, fill_rows
from lightning_shard.tensors.arrays import join, where_true
from lightning_shard.tensors.grouping import stable_order


class PendingStep:
    def __init__(self, index: KeyIndex, like: Tensor, kernel: TorchKernel | None = None) -> None:
        """`like` has the width and the dtype of a gradient."""
        self.index, self._limit = index, len(index.arrays["slot_keys"])
        self._kernel = kernel or TorchKernel()
        nothing = torch.empty(0, dtype=torch.int64, device=index.device)
        self._seen = Sightings(nothing, nothing, nothing, nothing)  # distinct, and in the order of `SortedPairs`
        self._targets = nothing  # see `KeyIndex.assign`
        # The gradients that have never been in `.grad`, and for each key its row there, or -1.
        self._aside, self._row_aside = like.new_empty(0, like.shape[1]), nothing
        # The same for those that were taken out of it.
        self._carried, self._row_carried = self._aside, nothing
        self.new_slots = nothing  # those of `.grad` that hold new keys' gradients, ascending

    def add(self, seen: Sequence[Sightings], gradients: Sequence[Tensor], scale: float = 1) -> tuple[Tensor, Tensor]:
        """One backward pass's keys, with a gradient for each. Returns ascending slots, and what they get.

        For those in `new_slots`, that and `take_carried` replace what `.grad` has there.
        """
        assert not len(self.new_slots)
        every, known = Sightings(*map(join, zip(self._seen, *seen, strict=True))), len(self._targets)
        groups = SortedPairs(every.firsts, every.keys, self._limit)
        counts = torch.zeros_like(groups.keys).index_add_(0, groups.inverse, every.counts)
        self._seen = Sightings(groups.keys, groups.raw, counts, every.slots.index_select(0, groups.leaders))
        self._targets = self.index.assign(self._seen)
        self._row_carried = torch.full_like(counts, -1).index_copy_(0, groups.inverse[:known], self._row_carried)

        owners, rows = groups.inverse[known:], join([self._aside[:0], *gradients])
        if len(waiting := where_true(self._row_aside >= 0)):
            owners = torch.cat([groups.inverse[waiting], owners])
            rows, scale = torch.cat([self._aside[self._row_aside[waiting]], rows * scale]), 1
        # Keys without a slot get numbers past the last one, so that one pass sums everything.
        is_left = self._targets < 0
        self._row_aside = torch.where(is_left, is_left.cumsum(0) - 1, -1)
        numbers = torch.where(is_left, self._limit + self._row_aside, self._targets)
        sums = self._kernel.group(self._kernel.sort(numbers.index_select(0, owners), self._limit + len(numbers)))
        values, placed = self._kernel.sum(sums, rows, None, None, scale), len(sums.keys) - int(is_left.sum())
        self._aside, self.new_slots = values[placed:], self._targets.index_select(0, self._newcomers())
        return sums.keys[:placed], values[:placed]

    def _newcomers(self) -> Tensor:
        """The keys that are to be admitted, in the order of their slots."""
        which = where_true(self._targets != self._seen.slots)
        return which.index_select(0, stable_order(self._targets.index_select(0, which), self._limit))

    def reopen(self, take: Callable[[Tensor], Tensor]) -> None:
        """Before a further backward pass. `take` removes the rows at some slots from `.grad`, and returns them."""
        if not len(self.new_slots):
            return
        newcomers, taken = self._newcomers(), take(self.new_slots)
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

    def remove(self, members: Sequence[bool]) -> tuple[Sightings, Tensor]:
        """Take out the keys of the index's members that are flagged. Returns them and their targets."""
        seen, targets = self._seen, self._targets
        if not len(targets):
            return seen, targets
        flags = torch.tensor(members, device=self.index.device)
        kept = targets[:0] if all(members) else where_true(~flags[self.index.member_at(seen.firsts)])
        self._seen, self._targets, self._row_aside = seen.pick(kept), targets[kept], self._row_aside[kept]
        self._row_carried = self._row_carried[kept]
        if not len(kept):
            self._aside = self._carried = self._aside.new_empty(0, self._aside.shape[1])
            self.new_slots = self.new_slots[:0]
            return seen, targets
        self.new_slots = self.new_slots[~flags[self.index.member_at(self.new_slots)]]
        goes = where_true(flags[self.index.member_at(seen.firsts)])
        return seen.pick(goes), targets[goes]

    def commit(self, members: Sequence[bool]) -> Sightings:
        """Admit those members' new keys, which it returns by ascending bucket. The caller ticks the clocks."""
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
        return (
            gradient.index_fill_(0, rows, 0) if values is None else gradient.index_copy_(0, rows, values.to(gradient))
        )
    # Not by adding, which torch cannot do with sparse tensors of float16.
    gradient = gradient.coalesce()
    is_kept = ~torch.isin(gradient.indices()[0], rows)
    ids, kept = gradient.indices()[0][is_kept], gradient.values()[is_kept]
    if values is not None:
        ids, order = torch.cat([ids, rows]).sort()
        kept = torch.cat([kept, values.to(kept)])[order]
    return torch.sparse_coo_tensor(
        ids[None], kept, gradient.shape, device=kept.device, is_coalesced=True, check_invariants=False
    )


class StateResets:
    """Keeps an evicted key's optimizer state from its successor, in every optimizer that steps one table."""

    def __init__(self) -> None:
        self._groups: WeakKeyDictionary[StateHolder, Mapping[str, Any]] = WeakKeyDictionary()
        self._rows: Tensor | None = None  # the latest that went to new keys

    def admitted(self, weight: Tensor, rows: Tensor) -> None:
        self._rows = rows
        for holder, group in self._groups.items():
            reset_state(holder.state.get(weight, {}), group, len(weight), rows)

    def stepping(self, weight: Tensor, holder: StateHolder, group: Mapping[str, Any]) -> None:
        """An optimizer that is new here may be inside another, whose step has admitted the keys already."""
        if self._rows is not None and holder not in self._groups:
            reset_state(holder.state.get(weight, {}), group, len(weight), self._rows)
        self._groups[holder] = group


def reset_state(state: Mapping[str, Any], group: Mapping[str, Any], height: int, rows: Tensor) -> None:
    """Make an optimizer's state for these rows what it is for a row that was never stepped."""
    starts = {"sum": group.get("initial_accumulator_value", 0), "step_size": group.get("lr") or 0}  # Adagrad; Rprop
    for name, array in state.items():
        if isinstance(array, Tensor) and array.dim() and array.shape[0] == height and name != "step":
            if array.is_sparse:  # SGD's momentum, from sparse gradients
                array.mul_(array.new_ones(height, 1, layout=torch.strided).index_fill_(0, rows, 0))
            else:
                fill_rows(array, rows.to(array.device), starts.get(name, 0))
