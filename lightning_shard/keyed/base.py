"""What both keyed modules share: settings, memory, the state dict, and training in one process."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_shard.deferred import initializer
from lightning_shard.keyed.hashing import SEGMENTS
from lightning_shard.keyed.index import KeyIndex, Member
from lightning_shard.keyed.policy import MOST_COUNT, History, Policy
from lightning_shard.keyed.resizing import CANDIDATES, REQUIRED, SETTINGS, Restored, history_entries, read_rows
from lightning_shard.keyed.settings import Settings, describe_init
from lightning_shard.keyed.training import Training
from lightning_shard.plan.options import choice
from lightning_shard.plan.placement import BUCKET
from lightning_shard.store.memory import lazy_zeros

_MOST_SLOTS = 1 << 32
_INT64 = -(1 << 63), (1 << 63) - 1


class KeyedModule(nn.Module):
    weight: nn.Parameter
    slot_keys: Tensor
    last_used: Tensor

    def __init__(
        self,
        capacity: int,
        embedding_dim: int,
        *,
        min_count: int = 1,
        eviction: str = "lru",
        max_idle_steps: int | None = None,
        padding_key: int | None = None,
        init: str | Callable[[Tensor], Any] | None = None,
        seed: int = 0,
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.capacity = -(-_whole("capacity", capacity, 1, _MOST_SLOTS) // BUCKET) * BUCKET
        self.embedding_dim = _whole("embedding_dim", embedding_dim, 1, _INT64[1])
        self.policy = Policy(
            _whole("min_count", min_count, 1, MOST_COUNT),
            choice("eviction", eviction, ("lru", "lfu")),
            None if max_idle_steps is None else _whole("max_idle_steps", max_idle_steps, 1, _INT64[1]),
        )
        self.padding_key = None if padding_key is None else _as_key(padding_key)
        self.seed, self.sparse = _whole("seed", seed, *_INT64), sparse
        self.history = History((self.capacity // BUCKET,))
        # The values that initial rows are made of. It is not a buffer: it is no state, and follows no cast.
        draw = _draw_named_pool if isinstance(init, str | None) else _draw_pool
        self._pools = {(torch.device("cpu"), torch.float64): draw(init or "normal", self.embedding_dim)}
        device = torch.get_default_device() if device is None else torch.device(device)
        self._allocate(device, dtype or torch.get_default_dtype())
        self._training = Training(self)

    min_count = property(lambda self: self.policy.min_count)
    eviction = property(lambda self: self.policy.eviction)
    max_idle_steps = property(lambda self: self.policy.max_idle_steps)

    def _allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        self.weight = nn.Parameter(lazy_zeros((self.capacity, self.embedding_dim), dtype, device))
        for name, kind in self.policy.layout.items():
            self.register_buffer(name, lazy_zeros((self.capacity,), kind, device))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Forget every key."""
        for tensor in (self.weight, *self.buffers(recurse=False)):
            tensor.zero_()
        self.history.clock, self._training = 0, Training(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        bookkeeping = {id(self._buffers[name]) for name in self.policy.layout}

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if id(tensor) not in bookkeeping:
                return result
            if tensor.is_meta:  # or `to_empty` would fill the table with whatever keys that memory held
                return torch.zeros_like(result, dtype=tensor.dtype)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)  # `type` casts integers too

        return super()._apply(convert, recurse)

    def pool(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """See `initial_rows`."""
        if (device, dtype) not in self._pools:
            self._pools[device, dtype] = self._pools[torch.device("cpu"), torch.float64].to(device, dtype)
        return self._pools[device, dtype]

    def saved_settings(self) -> Settings:
        """Those that its state dict records."""
        return Settings(self.seed, self.max_idle_steps, describe_init(self.pool(torch.device("cpu"), torch.float64)))

    def index(self) -> KeyIndex:
        arrays = {name: getattr(self, name) for name in self.policy.layout}
        pool = self.pool(self.weight.device, self.weight.dtype)
        return KeyIndex(arrays, self.policy, [Member(0, self.seed, self.history)], pool)

    @torch.no_grad()
    def items(self) -> tuple[Tensor, Tensor]:
        """The keys that the table holds and a copy of their rows, on CPU. Once it is sharded, a collective."""
        is_held = self.last_used >= self.policy.oldest(self.history.clock)
        return self.slot_keys[is_held].cpu(), self.weight[is_held].cpu()

    def _distinct_rows(self, keys: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """Each key's place in a matrix of rows; that matrix; and the place of `padding_key`."""
        distinct, places, counts = keys.unique(return_inverse=True, return_counts=True)
        if self.padding_key is None:
            return places, self._training.look_up(distinct, counts), None
        is_kept = distinct != self.padding_key
        rows = nn.functional.pad(self._training.look_up(distinct[is_kept], counts[is_kept]), (0, 0, 0, 1))
        return torch.where(is_kept, is_kept.cumsum(0) - 1, len(rows) - 1)[places], rows, len(rows) - 1

    def extra_repr(self) -> str:
        defaults = {"max_idle_steps": None, "padding_key": None, "seed": 0, "sparse": False}
        others = "".join(f", {name}={getattr(self, name)}" for name, x in defaults.items() if getattr(self, name) != x)
        return f"{self.capacity}, {self.embedding_dim}, min_count={self.min_count}, eviction={self.eviction!r}{others}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_training": None, "_pools": dict([next(iter(self._pools.items()))])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._training = Training(self)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: value for name, value in history_entries(self.history).items()})
        destination[prefix + SETTINGS] = self.saved_settings().to_entry()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *args: Any
    ) -> None:
        own: dict[str, Any] = {}

        def load_own(*_: Any) -> None:
            """As the last pre-hook, so that the user's may rename entries. Torch then loads what a subclass adds."""
            self._load_entries(state_dict, prefix, metadata, missing)
            own.update({name: (self._parameters | self._buffers)[name] for name in ("weight", *self.policy.layout)})
            self._parameters["weight"] = None
            self._buffers.update(dict.fromkeys(self.policy.layout))

        try:
            with self.register_load_state_dict_pre_hook(load_own):
                nn.Module._load_from_state_dict(self, state_dict, prefix, metadata, strict, missing, *args)
        finally:
            if own:
                self._parameters["weight"] = own.pop("weight")
                self._buffers.update(own)

    def _load_entries(self, state_dict: dict[str, Any], prefix: str, metadata: Any, missing: list[str]) -> None:
        names = [name for name in (*REQUIRED, *CANDIDATES, SETTINGS) if prefix + name in state_dict]
        entries = {name: state_dict.pop(prefix + name) for name in names}
        label = f"Table '{prefix[:-1]}'" if prefix else "The table"
        if not entries:
            missing += [prefix + name for name in REQUIRED]
        elif lacking := [name for name in REQUIRED if name not in entries]:
            raise ValueError(f"{label} is keyed, and the state dict has no '{prefix}{lacking[0]}' to go with its rows.")
        elif cast := [name for name in names if name != "weight" and entries[name].dtype.is_floating_point]:
            raise ValueError(
                f"{label} needs '{prefix}{cast[0]}' as integers, and it was cast to {entries[cast[0]].dtype}, which "
                "loses keys. Cast only the floating-point entries of a state dict."
            )
        else:
            # Another width has other initial rows too, and `_restore` names that cause.
            if SETTINGS in entries and entries["weight"].shape[1:] == (self.embedding_dim,):
                saved = Settings.from_entry(entries[SETTINGS])
                self.saved_settings().check_initial_rows(saved, label, prefix + SETTINGS)
            self._restore(label, entries, metadata.get("assign_to_params_buffers"))

    def _restored(self, label: str, entries: dict[str, Any]) -> Restored:
        shape = (int(entries["bucket_counts"][-1]) * BUCKET, self.embedding_dim)
        if tuple(entries["weight"].shape) != shape:
            raise ValueError(
                f"{label} needs saved rows of shape {shape}, not {tuple(entries['weight'].shape)}. Its width must stay "
                "the same, and the state dict must be the whole table's."
            )
        restored = Restored(label, entries, self.policy, self.capacity)
        self.history.bucket_counts, self.history.clock = restored.history.bucket_counts, restored.history.clock
        return restored

    @torch.no_grad()
    def _restore(self, label: str, entries: dict[str, Any], assign: bool) -> None:
        if self.weight.is_meta and not (assign or getattr(entries["weight"], "is_meta", False)):
            warnings.warn(f"{label} is on the meta device, so it loads nothing. Pass `assign=True`.", stacklevel=2)
        restored = self._restored(label, entries)
        for name, source in restored.arrays.items():
            values = source if isinstance(source, Tensor) else read_rows(source, range(self.capacity))
            if assign:
                values = values.contiguous()
                setattr(self, name, nn.Parameter(values, self.weight.requires_grad) if name == "weight" else values)
            else:
                getattr(self, name).copy_(values)
        is_resized = restored.saved_capacity != self.capacity
        if is_resized:  # until the next step, which may never come, `restored` needs the saved keys but not their rows
            restored.arrays.clear()
            del entries["weight"]
            entries.update({name: x.clone() for name, x in entries.items() if isinstance(x, Tensor)})
        self._training = Training(self, restored if is_resized else None)


def as_keys(keys: Tensor) -> Tensor:
    if not isinstance(keys, Tensor) or keys.dtype not in (torch.int64, torch.int32, torch.uint64):
        found = keys.dtype if isinstance(keys, Tensor) else type(keys).__name__
        raise TypeError(f"A keyed table needs its keys as an int64, int32 or uint64 tensor, not {found}.")
    return keys.view(torch.int64) if keys.dtype == torch.uint64 else keys if keys.dtype == torch.int64 else keys.long()


def _as_key(padding_key: Any) -> int:
    """An unsigned key is the signed one with the same bits."""
    return (_whole("padding_key", padding_key, _INT64[0], (1 << 64) - 1) - _INT64[0]) % (1 << 64) + _INT64[0]


def _whole(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= operator.index(value) <= most:
        limits = f"of at least {least}" if most == _INT64[1] and least > 0 else f"from {least:,} to {most:,}"
        raise ValueError(f"{name} must be a whole number {limits}, not {value!r}.")
    return operator.index(value)


def _draw_pool(init: str | Callable[[Tensor], Any], width: int) -> Tensor:
    """In a new thread, to escape the caller's modes: `init_module(empty_init=True)` would skip the initialiser."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_fill_pool, init, width).result()


_draw_named_pool = lru_cache(maxsize=16)(_draw_pool)  # a function may be unhashable, or give other values next time


def _fill_pool(init: str | Callable[[Tensor], Any], width: int) -> Tensor:
    rows, columns = 1 << min(16, max(10, 18 - (width - 1).bit_length())), -(-width // SEGMENTS)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        block = torch.zeros(rows, width, dtype=torch.float32, device="cpu")
        result = initializer(init)(block)
        block = result if isinstance(result, Tensor) and result.shape == block.shape else block
        return nn.functional.pad(block.double(), (0, SEGMENTS * columns - width)).view(rows, SEGMENTS, columns)
