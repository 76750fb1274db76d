"""Ordinary tensors that would share a table's memory in plain torch, and are only copies while it is sharded.

A write to such a copy cannot reach the table. So each is watched, and a write to it becomes an error at the table's
next use. Likewise, a table that was assigned another table's `data` is an error once either is about to change.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from lightning_shard import compat
from lightning_shard.weight.remote.encoding import digest
from lightning_shard.weight.remote.nodes import LeafTest, Weight


def version_of(tensor: Tensor) -> int:
    """A count that rises with each in-place change. An inference tensor keeps none."""
    return 0 if tensor.is_inference() else compat.version(tensor)


class _Copy(NamedTuple):
    tensor: Tensor  # a detached alias, which shares the memory and the version of the user's tensor
    version: int
    digest: int
    message: str  # of the error
    assigned_to: Hashable  # the key of the table's array that it was assigned to, or None


class Tie(NamedTuple):
    """Two tables whose weights plain torch would keep in one memory."""

    weights: tuple[Weight, Weight]
    is_trained: bool  # either of them
    message: str  # of the error


class WatchedCopies:
    def __init__(self) -> None:
        self.copies: list[_Copy] = []
        self.ties: list[Tie] = []

    def add(self, tensor: Tensor, message: str, assigned_to: Hashable = None) -> None:
        tensor = tensor.detach()
        self.copies.append(_Copy(tensor, version_of(tensor), digest(tensor), message, assigned_to))

    def forget(self, assigned_to: Hashable) -> None:
        """That array has been replaced or dropped, so what was assigned to it no longer stands for it."""
        self.copies = [copy for copy in self.copies if copy.assigned_to != assigned_to]
        self.ties = [tie for tie in self.ties if all(weight.key != assigned_to for weight in tie.weights)]

    def check_ties_before_write(self, is_changing: LeafTest) -> None:
        for tie in self.ties:
            if any(map(is_changing, tie.weights)):
                raise RuntimeError(tie.message)

    def check_ties_before_step(self) -> None:
        for tie in self.ties:
            if tie.is_trained:
                raise RuntimeError(tie.message)

    def check(self) -> None:
        """Raise if a copy has been written to. Those that the user no longer holds are checked for the last time."""
        watched, self.copies = self.copies, []
        addresses = [copy.tensor.untyped_storage().data_ptr() for copy in watched]
        sharers = Counter(addresses)  # copies in one memory would otherwise keep each other for good
        messages = []
        for copy, address in zip(watched, addresses, strict=True):
            is_held = compat.is_shared(copy.tensor, known=sharers[address])
            version = version_of(copy.tensor)
            # Writes through `data` or NumPy leave the version as it was, so the last check compares the values anyway.
            may_have_changed = version != copy.version or not is_held
            if may_have_changed and digest(copy.tensor) != copy.digest:
                messages.append(copy.message)
            elif is_held:
                self.copies.append(copy._replace(version=version))
        if messages:
            raise RuntimeError(messages[0])
