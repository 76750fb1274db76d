"""The scores that the user has been given.

Note [A score reads the same every time]
A score is rounded differently when it is picked, ranked in a tile, or built with all the others. Code such as
`(scores > scores.gather(1, targets)).sum(1)` would then rank a target below itself. So the scores that were returned
are remembered, and a later reading of one, which differs only by rounding, is replaced by the first.
"""

from __future__ import annotations

import torch
from torch import Tensor

from lightning_shard.scoring.tiles import accumulation_dtype


class ReturnedScores:
    """A score's key is its position in the scores as they were first made, so it is the same in every view of them."""

    def __init__(self) -> None:
        self._keys: list[Tensor] = []
        self._values: list[Tensor] = []

    def remember(self, keys: Tensor, values: Tensor, product_dtype: torch.dtype) -> Tensor:
        """A copy of `values`, in which a score that was returned before has the value that it had then."""
        values = values.clone(memory_format=torch.contiguous_format)
        keys = keys.reshape(-1)
        if not len(keys):
            return values
        flat = values.detach().view(-1)  # writes to it leave the gradient alone
        if self._keys:
            known, earlier = self._sorted(values.dtype)
            at = torch.searchsorted(known, keys).clamp_(max=len(known) - 1)
            flat.copy_(torch.where(known[at] == keys, _earlier_if_close(earlier[at], flat, product_dtype), flat))
        self._keys.append(keys)
        self._values.append(flat.clone())
        return values

    def write_into(self, scores: Tensor, first_keys: Tensor, product_dtype: torch.dtype) -> None:
        """`scores` is [queries, rows], and `first_keys` has the key of each query's first score."""
        if not self._keys or not len(scores):
            return
        keys, earlier = self._sorted(scores.dtype)
        first_keys, queries = first_keys.reshape(-1).sort()
        at = (torch.searchsorted(first_keys, keys, right=True) - 1).clamp_(min=0)
        ids = keys - first_keys[at]
        is_in_view = (ids >= 0) & (ids < scores.shape[1])
        places = (queries[at][is_in_view], ids[is_in_view])
        scores[places] = _earlier_if_close(earlier[is_in_view], scores[places], product_dtype)

    def _sorted(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Keys and values. Of equal keys, the one that was returned first comes first."""
        keys, order = torch.cat(self._keys).sort(stable=True)
        return keys, torch.cat(self._values)[order].to(dtype)


def _earlier_if_close(earlier: Tensor, values: Tensor, product_dtype: torch.dtype) -> Tensor:
    """The two are far apart where only one of two tensors has masked the score."""
    error_of_sums = 256 * torch.finfo(accumulation_dtype(product_dtype)).eps
    error_of_rounding = 2 * torch.finfo(product_dtype).eps
    is_close = torch.isclose(earlier, values, rtol=error_of_sums + error_of_rounding, atol=error_of_sums)
    return torch.where(is_close, earlier, values)
