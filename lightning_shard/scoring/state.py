"""What a lazy tensor of scores is: a product, and how the tensor's dimensions lie over it.

Note [A score has one value]
A score is rounded differently when it is picked, ranked in a tile, or built with all the others. Code such as
`(scores > scores.gather(1, targets)).sum(1)` would then rank a target below itself. So the scores that were handed out
are remembered, and a later reading of one, which differs only by rounding, is replaced by the first.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.scoring.product import Product


@dataclass(frozen=True)
class State:
    product: Product
    axis: int  # the dimension that runs over the table's rows. The others are the queries' leading ones, in order
    dtype: torch.dtype
    first_keys: Tensor  # [..., 1]. Plus an id, it numbers a score alike in every view. See Note [A score has one value]
    handed_out: list[tuple[Tensor, Tensor]]  # keys and values; shared by the states in which those scores are the same
    is_log_softmax: bool = False  # along `axis`
    after: tuple[Callable[[Tensor], Tensor], ...] = ()  # each `torch.exp` or `torch.neg`, applied to the log-softmax

    @staticmethod
    def of(product: Product, axis: int) -> State:
        leading = product.queries.shape[:-1]
        first_keys = torch.arange(leading.numel(), device=product.queries.device) * product.count
        return State(product, axis, product.dtype, first_keys.view(*leading, 1), [])

    @property
    def leading(self) -> tuple[int, ...]:
        return tuple(self.product.queries.shape[:-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shape_with(self.product.count)

    @property
    def is_last(self) -> bool:
        return self.axis == len(self.leading)

    def shape_with(self, size: int) -> tuple[int, ...]:
        return (*self.leading[: self.axis], size, *self.leading[self.axis :])

    def is_axis(self, dim: object) -> bool:
        return isinstance(dim, int) and dim in (self.axis, self.axis - len(self.shape))

    def unflatten(self, values: Tensor) -> Tensor:
        """From [queries, some] to this tensor's order of dimensions."""
        return values.view(*self.leading, values.shape[1]).movedim(-1, self.axis)

    def flatten(self, values: Tensor) -> Tensor:
        values = values.movedim(self.axis, -1)
        return values.reshape(values.shape[:-1].numel(), values.shape[-1])

    def having(self, product: Product | None) -> State | None:
        return None if product is None else replace(self, product=product)

    def with_new_values(self, **fields: Any) -> State:
        return replace(self, handed_out=[], **fields)

    def detach(self) -> State:
        return replace(self, product=self.product.detach())

    def each_query(self, change: Callable[[Tensor], Tensor], axis: int) -> State:
        return replace(self, product=self.product.each_query(change), first_keys=change(self.first_keys), axis=axis)

    def flat(self) -> State:
        """As [queries, rows]."""
        count = self.first_keys.numel()
        return self.each_query(lambda tensor: tensor.reshape(count, tensor.shape[-1]), 1)

    def narrow(self, kept: range) -> State:
        return replace(self, product=self.product.narrow(kept), first_keys=self.first_keys + kept.start)

    def finish(self, values: Tensor) -> Tensor:
        """From scores, or their log-softmax if it is one, to what the tensor holds."""
        for function in self.after:
            values = function(values)
        return values.to(self.dtype)

    def hand_out(self, keys: Tensor, values: Tensor) -> Tensor:
        """`values`, except that a score which was handed out before keeps the value that it had then."""
        values = values.clone(memory_format=torch.contiguous_format)
        keys, flat = keys.reshape(-1), values.detach().view(-1)
        if len(keys) and self.handed_out:
            known, earlier = self._known()
            at = torch.searchsorted(known, keys).clamp_(max=len(known) - 1)
            flat.copy_(torch.where(known[at] == keys, self._if_close(earlier[at], flat), flat))
        if len(keys):
            self.handed_out.append((keys, flat.clone()))
        return values

    def _known(self) -> tuple[Tensor, Tensor]:
        keys, values = (torch.cat(parts) for parts in zip(*self.handed_out, strict=True))
        keys, order = keys.sort(stable=True)
        return keys, values[order].to(self.dtype)

    def _if_close(self, earlier: Tensor, values: Tensor) -> Tensor:
        """They are far apart where only one of two tensors has masked the score."""
        of_sums = 256 * torch.finfo(self.product.wide).eps
        is_close = torch.isclose(earlier, values, rtol=of_sums + 2 * torch.finfo(self.product.dtype).eps, atol=of_sums)
        return torch.where(is_close, earlier, values)

    def _restore_handed_out(self, scores: Tensor) -> None:
        """In `scores`, which is [queries, rows]."""
        (keys, earlier), (first_keys, queries) = self._known(), self.first_keys.reshape(-1).sort()
        at = (torch.searchsorted(first_keys, keys, right=True) - 1).clamp_(min=0)
        ids = keys - first_keys[at]
        is_here = (ids >= 0) & (ids < self.product.count)
        places = (queries[at][is_here], ids[is_here])
        scores[places] = self._if_close(earlier[is_here], scores[places])

    def dense(self) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad(), compat.without_autocast():
            scores = self.product.flat().dense().to(self.dtype)
            if self.is_log_softmax:
                dtype = torch.promote_types(self.dtype, torch.float32) if self.after else None
                scores = self.finish(scores.log_softmax(1, dtype=dtype)).clone()
            if self.handed_out and len(scores):
                self._restore_handed_out(scores.detach())
            return self.unflatten(scores).contiguous()
