"""The best of the keys that a keyed table holds. Each owner scores its own: see Note [Queries are sent to the rows]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_shard import compat
from lightning_shard.comm import wire
from lightning_shard.keyed.base import KeyedModule, as_keys, signed_key
from lightning_shard.keyed.sharded import ShardedKeyed
from lightning_shard.keyed.table import KeyedTable
from lightning_shard.lookup import regions
from lightning_shard.lookup.pending import plain
from lightning_shard.scoring.product import flatten_queries
from lightning_shard.scoring.requests import Queries, Setting, all_gather_queries
from lightning_shard.scoring.tiles import NO_ID, TiledScores, TileMasks, TopK
from lightning_shard.tensors.arrays import where_true
from lightning_shard.weight import replay
from lightning_shard.weight.remote.arrays import Arrays
from lightning_shard.weight.remote.nodes import Local
from lightning_shard.weight.remote.requests import Request
from lightning_shard.weight.remote.service import service_of
from lightning_shard.weight.remote.tiles import WHAT

Excluded = Tensor | Sequence[Sequence[int] | Tensor]

_BLOCK_ROWS = 1 << 16  # that are copied out of their slots at a time


class _Best(NamedTuple):
    """Each field is [queries, k]. Where there are fewer keys, the slot is `NO_ID`."""

    scores: Tensor
    slots: Tensor
    keys: Tensor


def top_keys(queries: Tensor, module: KeyedModule, k: int, exclude: Excluded | None) -> tuple[Tensor, Tensor]:
    """`top_k` for a keyed table. `queries` is an ordinary tensor of [..., width]."""
    query_shape = queries.shape[:-1]
    vectors = flatten_queries(queries)
    with compat.plain_torch_functions():
        dtype = F.linear(vectors[:0], vectors.new_empty(1, vectors.shape[1], dtype=module.weight.dtype)).dtype
        is_trained = module.weight.requires_grad
    masks = _masks(exclude, query_shape, queries.device)
    with torch.no_grad(), compat.without_autocast(), regions.unobserved():
        own = Queries(vectors.detach().to(dtype), masks, extras=vectors.new_empty(len(vectors), 0))
        scores, keys = _ask(module, own, k) if isinstance(module, ShardedKeyed) else _score_here(module, own, k)

    if (torch.is_grad_enabled() and (queries.requires_grad or is_trained)) or regions.is_reentrant():
        # The winners are scored again with autograd. Adding a zero keeps the tiles' values and takes that gradient.
        again = (module.embed(keys).to(scores.dtype) * vectors[:, None].to(scores.dtype)).sum(2)
        scores = scores + torch.where(scores.isfinite(), again - again.detach(), 0)
    shape = (*query_shape, keys.shape[1])
    return scores.reshape(shape), keys.reshape(shape)


def _masks(exclude: Excluded | None, query_shape: torch.Size, device: torch.device) -> TileMasks:
    """Masks whose `ids` are keys."""
    nothing = torch.empty(0, dtype=torch.int64, device=device)
    count = query_shape.numel()
    if exclude is None:
        exclude = nothing.view(*query_shape, 0)
    elif isinstance(exclude, Tensor) and exclude.is_nested:
        exclude = exclude.unbind()

    if isinstance(exclude, Tensor) and exclude.dim() and exclude.shape[:-1] == query_shape:
        keys = as_keys(plain(exclude)).to(device).flatten()
        lengths = nothing.new_full((count,), exclude.shape[-1])
    elif not isinstance(exclude, Tensor) and len(exclude) == count:
        by_query = [_keys_of(own, device) if len(own) else nothing for own in exclude]
        keys = torch.cat([nothing, *by_query])
        lengths = nothing.new_tensor([len(own) for own in by_query])
    else:
        raise ValueError(f"exclude needs keys for each of the {tuple(query_shape)} queries.")
    queries = torch.repeat_interleave(lengths, output_size=len(keys))
    values = torch.full_like(keys, -torch.inf, dtype=torch.float64)
    return TileMasks(nothing, values[:0], keys, queries, values)


def _keys_of(own: Sequence[int] | Tensor, device: torch.device) -> Tensor:
    """One query's excluded keys."""
    if isinstance(own, list | tuple):  # torch takes no number from 2**63 on
        own = [signed_key("An excluded key", key) if isinstance(key, int) else key for key in own]
    return as_keys(torch.as_tensor(own, device=device)).flatten()


def _score_here(module: KeyedModule, queries: Queries, k: int) -> tuple[Tensor, Tensor]:
    module.check_has_memory()
    held = where_true(module.last_used >= module.policy.oldest(module.history.clock))
    best = _best_of(queries, k, module.weight, held, module.slot_keys[held])
    return _merged([best], min(k, len(held)))


def _ask(module: ShardedKeyed, queries: Queries, k: int) -> tuple[Tensor, Tensor]:
    table = module.placed_table()
    masks = queries.masks
    setting = Setting(table.name, queries.vectors.dtype, masks.columns, masks.column_values, None)
    scores, keys = replay.ask(service_of(table), table, ScoreKeys(setting, Local(queries), k))
    return scores.to(queries.vectors.device), keys.to(queries.vectors.device)


@dataclass
class ScoreKeys(Request):
    """Gives each asker the scores and keys for its own queries."""

    setting: Setting
    queries: Local  # holds `Queries`
    k: int

    def run(self, arrays: Arrays, askers: Sequence[int]) -> tuple[Tensor, Tensor]:
        channel = arrays.channel
        table = arrays.tables[self.setting.table]
        assert isinstance(table, KeyedTable)
        by_rank = all_gather_queries(channel, self.queries.value, self.setting, table.cols, num_extras=0)
        held = where_true(table.held_keys())
        keys = table.bookkeeping()["slot_keys"][held]
        first_slot = 0 if table.shard is None else table.shard.rows.start
        best = _best_of(Queries.joined(by_rank), self.k, table.shard_for_read(), held, keys, first_slot)
        total = sum(channel.all_gather_int(WHAT, len(held)))

        counts = [len(own.vectors) for own in by_rank]
        outgoing = list(zip(*(tensor.split(counts) for tensor in best), strict=True))
        expected = [wire.TensorSpec(tuple(tensor.shape), tensor.dtype) for tensor in outgoing[channel.mesh.rank]]
        received = wire.all_to_all(channel, WHAT, outgoing, [expected] * channel.mesh.size)
        return _merged([_Best(*part) for part in received], min(self.k, total))


def _best_of(queries: Queries, k: int, rows: Tensor, held: Tensor, keys: Tensor, first_slot: int = 0) -> _Best:
    """`held` has the ascending slots of `rows` that hold `keys`."""
    running = TopK(TiledScores(queries.vectors, _by_position(queries.masks, keys)), k)
    for start in range(0, len(held), _BLOCK_ROWS):
        block = rows[held[start : start + _BLOCK_ROWS].to(rows.device)]
        running.add(block.to(queries.vectors.device), start)
    scores, positions = running.partial()
    positions = positions.clamp(max=len(held))  # one more entry stands for no key
    slots = torch.cat([held + first_slot, held.new_tensor([NO_ID])])
    return _Best(scores, slots[positions], F.pad(keys, (0, 1))[positions])


def _by_position(masks: TileMasks, keys: Tensor) -> TileMasks:
    """The masks of those excluded keys that are in `keys`, with their positions there as ids."""
    if not len(masks.ids):
        return masks
    excluded, inverse = masks.ids.unique(return_inverse=True)
    nearest = torch.searchsorted(excluded, keys).clamp_(max=len(excluded) - 1)
    positions = where_true(excluded[nearest] == keys)
    ids = torch.full_like(excluded, -1).index_copy_(0, nearest[positions], positions)[inverse]
    kept = where_true(ids >= 0)
    kept = kept[ids[kept].argsort()]
    return masks._replace(ids=ids[kept], queries=masks.queries[kept], values=masks.values[kept])


def _merged(parts: Sequence[_Best], k: int) -> tuple[Tensor, Tensor]:
    """Ties go to the lower slot."""
    scores, slots, keys = (torch.cat(field, dim=1) for field in zip(*parts, strict=True))
    by_slot = slots.argsort(dim=1)
    by_score = scores.gather(1, by_slot).argsort(dim=1, descending=True, stable=True)
    winners = by_slot.gather(1, by_score[:, :k])
    return scores.gather(1, winners), keys.gather(1, winners)
