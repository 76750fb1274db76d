"""The public keyed modules."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lightning_shard.compat import is_exporting
from lightning_shard.keyed.base import KeyedModule, as_keys
from lightning_shard.nn.compiling import only_inlined, trace_lookup
from lightning_shard.plan.options import choice
from lightning_shard.tensors.exported_bags import bags_without_first_row


class KeyedEmbedding(KeyedModule):
    """An `nn.Embedding` for any 64-bit keys, which gives each key a row of its own for as long as there is room.

    A key that the table does not hold reads as its initial row. Keys are admitted at the optimizer's step.

    Args:
        capacity: The most keys that it holds, rounded up to a multiple of 32.
        embedding_dim: The width of a row.
        min_count: How often training must look a key up before it is admitted, up to 255.
        eviction: Which key makes room for a new one: the least recently (lru) or least often (lfu) used.
        max_idle_steps: Forget a key that more than this many steps have not used. Unset, never.
        padding_key: A key that reads as zeros and is never admitted.
        init: The distribution of initial rows: a function that fills a block of rows in place, or text such as
            "normal(std=0.01)". Unset, the standard normal.
        seed: A key's initial row depends only on the key and this.
        sparse: Whether the gradient is sparse, as in `nn.Embedding`.
        device: As in `nn.Embedding`.
        dtype: As in `nn.Embedding`.
    """

    @only_inlined
    def forward(self, input: Tensor) -> Tensor:
        if is_exporting():
            return self.embed(as_keys(input))
        if is_dynamo_compiling() and (result := trace_lookup(self, input)) is not None:
            return result
        return self.eager_forward(input)

    @torch.compiler.disable
    def eager_forward(self, input: Tensor) -> Tensor:
        if getattr(input, "is_nested", False):
            keys, offsets = _unnest(input)
            return torch.nested.nested_tensor_from_jagged(self.embed(as_keys(keys)).clone(), offsets)
        return self.embed(as_keys(input))


class KeyedEmbeddingBag(KeyedModule):
    """An `nn.EmbeddingBag` for any 64-bit keys. Bags leave out `padding_key`.

    Args:
        capacity: The most keys that it holds, rounded up to a multiple of 32.
        embedding_dim: The width of a row.
        mode: One of sum, mean and max.
        include_last_offset: As in `nn.EmbeddingBag`.
        device: As in `nn.EmbeddingBag`.
        **options: Those of `KeyedEmbedding`.
    """

    def __init__(
        self,
        capacity: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        device: torch.device | str | None = None,  # `skip_init` looks for it in the signature
        **options: Any,
    ) -> None:
        mode = choice("mode", mode, ("sum", "mean", "max"))
        super().__init__(capacity, embedding_dim, device=device, **options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @only_inlined
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if is_exporting():
            return self._pool(as_keys(input), offsets, per_sample_weights, self.include_last_offset)
        if is_dynamo_compiling() and (result := trace_lookup(self, input, offsets, per_sample_weights)) is not None:
            return result
        return self.eager_forward(input, offsets, per_sample_weights)

    @torch.compiler.disable
    def eager_forward(self, input: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None) -> Tensor:
        has_end = self.include_last_offset
        if getattr(input, "is_nested", False):
            input, offsets = _unnest(input)
            has_end = True
            if per_sample_weights is not None:
                per_sample_weights, _ = _unnest(per_sample_weights)
        keys = as_keys(input)
        _check_bags(keys, offsets, per_sample_weights)
        if offsets is not None and keys.dim() == 1 and (has_end or not len(offsets)):  # keys in no bag are not seen
            end = int(offsets[-1]) if len(offsets) else 0
            keys = keys[:end]
            if per_sample_weights is not None:
                per_sample_weights = per_sample_weights[:end]
        return self._pool(keys, offsets, per_sample_weights, has_end)

    def _pool(self, keys: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None, has_end: bool) -> Tensor:
        places, rows, padding = self._distinct_rows(keys)
        if not is_exporting() and not len(rows):  # `embedding_bag` needs a row, even for empty bags
            rows = F.pad(rows, (0, 0, 0, 1))
        if offsets is not None:
            offsets = offsets.long()
        if per_sample_weights is not None:
            per_sample_weights = per_sample_weights.to(rows.dtype)
        has_end = has_end and offsets is not None
        if is_exporting():
            return bags_without_first_row(places, rows, offsets, self.mode, per_sample_weights, has_end)
        return F.embedding_bag(
            places,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=has_end,
            padding_idx=padding,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def _unnest(nested: Any) -> tuple[Tensor, Tensor]:
    """Its values and offsets, without the gaps that `torch.nested.narrow` leaves."""
    if nested.layout != torch.jagged:
        raise TypeError(f"A keyed table needs nested arguments to have layout=torch.jagged, not {nested.layout}.")
    if nested.lengths() is not None:
        nested = nested.contiguous()
    return nested.values(), nested.offsets()


def _check_bags(keys: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None) -> None:
    """What torch would refuse, had the arguments not been cast and trimmed first."""
    if offsets is not None and (not isinstance(offsets, Tensor) or offsets.dim() != 1 or offsets.is_floating_point()):
        raise ValueError("offsets has to be a 1D Tensor of integers.")
    if per_sample_weights is not None and per_sample_weights.shape != keys.shape:
        raise ValueError(
            f"per_sample_weights must have the same shape as the input, {tuple(keys.shape)}, not "
            f"{tuple(per_sample_weights.shape)}."
        )
