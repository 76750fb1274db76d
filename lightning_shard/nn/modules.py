"""Finding a model's tables, and turning their modules into sharded ones in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_shard.lookup.arguments import bag_lookup, embedding_lookup
from lightning_shard.nn.functional import look_up
from lightning_shard.store.table import Table, TableModule, table_of


class Sharded(nn.Module):
    """Mixed into a table's own class. The module keeps its identity, attributes, hooks and parameter."""

    plain_class: type[nn.Module]
    weight: Tensor

    @property
    def sharded_table(self) -> Table:
        table = table_of(self.weight)
        if table is None:
            raise RuntimeError(
                "The `weight` of a sharded table was replaced. Call `strategy.unshard()` before you replace it."
            )
        return table

    @contextmanager
    def _without_weight(self) -> Iterator[None]:
        weight, self._parameters["weight"] = self._parameters["weight"], None
        try:
            yield
        finally:
            self._parameters["weight"] = weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # The shard stays in its store. A new dtype is noted, and the next `setup` converts the rows.
        table = self.sharded_table
        table.dtype = fn(torch.empty(0, dtype=table.dtype, device="cpu")).dtype
        with self._without_weight():
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.sharded_table.give_block()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Takes the whole table, as the plain module does, or this rank's shard, as `state_dict` gives it."""
        table, value = self.sharded_table, state_dict.get(f"{prefix}weight")
        table.take_block()
        if value is None or (isinstance(value, Tensor) and table.plan and value.shape == table.local_shape):
            super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
            return
        source = state_dict.pop(f"{prefix}weight")
        table.check_shape(source.shape)
        table.load(source)
        with self._without_weight():
            super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            f"Table '{self.sharded_table.name}' is sharded, so a copy or pickle of its module would hold one rank's "
            "part. Use `strategy.full_state_dict()`, or call `strategy.unshard()` first."
        )


class _ShardedEmbedding(Sharded):
    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        return look_up(embedding_lookup(self.sharded_table, input))


class _ShardedBag(Sharded):
    @torch.compiler.disable
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        assert isinstance(self, nn.EmbeddingBag)
        return look_up(bag_lookup(self.sharded_table, self, input, offsets, per_sample_weights))


@cache
def _sharded_class(plain: Any) -> Any:
    mixin = _ShardedBag if issubclass(plain, nn.EmbeddingBag) else _ShardedEmbedding
    return type(f"Sharded{plain.__name__}", (mixin, plain), {"plain_class": plain})


def convert(table: Table) -> None:
    table.mark()
    for module in table.modules.values():
        if not isinstance(module, Sharded):
            module.__class__ = _sharded_class(module.__class__)  # type: ignore[arg-type]


def revert(table: Table) -> None:
    table.unmark()
    for module in table.modules.values():
        if isinstance(module, Sharded):
            module.__class__ = module.plain_class  # type: ignore[assignment]


def find_tables(model: nn.Module) -> tuple[list[dict[str, TableModule]], dict[str, str]]:
    """The modules of each table that can be sharded, by name; and for every other table, the reason why not."""
    users: dict[int, list[str]] = defaultdict(list)  # memory -> the names of all tensors in it
    sharers: dict[int, dict[str, TableModule]] = defaultdict(dict)
    for name, module in model.named_modules(remove_duplicate=False):
        tensors = chain(
            module.named_parameters(name, recurse=False, remove_duplicate=False),
            module.named_buffers(name, recurse=False, remove_duplicate=False),
        )
        for key, tensor in tensors:
            users[_memory(tensor)].append(key)
        if isinstance(module, TableModule):
            weight = dict(module.named_parameters(recurse=False)).get("weight")
            sharers[id(module if weight is None else weight)][name] = module

    shardable, unsharded = [], {}
    for modules in sharers.values():
        reason = next(filter(None, map(_obstacle, modules.values())), None) or _tie(modules, users)
        if reason is None:
            shardable.append(modules)
        elif any(isinstance(module, Sharded) for module in modules.values()):
            raise RuntimeError(
                f"Table '{next(iter(modules))}' is sharded but no longer can be: {reason}. "
                "Call `strategy.unshard()` before you change it."
            )
        else:
            unsharded.update(dict.fromkeys(modules, reason))
    return shardable, unsharded


def _memory(tensor: Tensor) -> int:
    has_memory = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not table_of(tensor)
    return (tensor.data_ptr() if has_memory else 0) or id(tensor)


def _obstacle(module: TableModule) -> str | None:
    plain = module.plain_class if isinstance(module, Sharded) else type(module)
    if plain.forward not in (nn.Embedding.forward, nn.EmbeddingBag.forward) or "forward" in vars(module):
        return "it overrides forward"
    if "weight" not in dict(module.named_parameters(recurse=False)):
        return "its weight is computed, not a parameter"
    if module.max_norm is not None:
        return "max_norm rewrites rows as they are read"
    if module.scale_grad_by_freq:
        return "scale_grad_by_freq depends on each rank's batch"
    if not isinstance(module, Sharded) and not (module.weight.numel() and module.weight.is_floating_point()):
        return "it is empty or does not hold floating-point values"
    return None


def _tie(modules: dict[str, TableModule], users: dict[int, list[str]]) -> str | None:
    own = {f"{name}.weight" for name in modules}
    others = [key for key in users[_memory(next(iter(modules.values())).weight)] if key not in own]
    if others:
        return f"its weight is tied to {others[0]}"
    if len({module.padding_idx for module in modules.values()}) > 1:
        return f"the modules that share its weight ({', '.join(modules)}) differ in padding_idx"
    return None
