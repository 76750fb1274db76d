"""What both keyed modules share: settings, memory, the state dict, and training in one process."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from typing import Any, Self, SupportsIndex

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.keyed import torch_hooks
from lightning_shard.keyed.entries import (
    NAMES,
    REQUIRED,
    SETTINGS,
    Entries,
    history_entries,
    read_history,
    read_settings,
)
from lightning_shard.keyed.hashing import first_slots, initial_rows
from lightning_shard.keyed.index import KeyIndex, Member
from lightning_shard.keyed.initial_rows import Init, draw_pool
from lightning_shard.keyed.placing import BEFORE_THE_STEP, find_room, occupy
from lightning_shard.keyed.policy import MOST_COUNT, History, Policy
from lightning_shard.keyed.resizing import Restored
from lightning_shard.keyed.settings import Settings, describe_init
from lightning_shard.keyed.training import Training
from lightning_shard.plan.options import choice
from lightning_shard.plan.placement import BUCKET
from lightning_shard.store.memory import lazy_zeros
from lightning_shard.store.source import SavedArray, as_tensor

_MOST_SLOTS = 1 << 32
_INT64_MIN = -(1 << 63)
_INT64_MAX = (1 << 63) - 1
_AS_DRAWN = (torch.device("cpu"), torch.float64)  # the device and dtype of the pool that the others are copies of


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
        init: Init | None = None,
        seed: int = 0,
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        buckets = -(-_whole_number("capacity", capacity, 1, _MOST_SLOTS) // BUCKET)
        self.capacity = buckets * BUCKET
        self.embedding_dim = _whole_number("embedding_dim", embedding_dim, 1)
        min_count = _whole_number("min_count", min_count, 1, MOST_COUNT)
        eviction = choice("eviction", eviction, ("lru", "lfu"))
        if max_idle_steps is not None:
            max_idle_steps = _whole_number("max_idle_steps", max_idle_steps, 1)
        self.policy = Policy(min_count, eviction, max_idle_steps)
        self.padding_key = None if padding_key is None else signed_key("padding_key", padding_key)
        self.seed = _whole_number("seed", seed, _INT64_MIN)
        self.sparse = sparse
        self.history = History((buckets,))
        # The values that initial rows are made of. They are not a buffer: they are no state, and follow no cast.
        self._pools = {_AS_DRAWN: draw_pool(init or "normal", self.embedding_dim)}
        device = torch.get_default_device() if device is None else torch.device(device)
        self._allocate(device, dtype or torch.get_default_dtype())
        self._training = Training(self)
        torch_hooks.watch(self)

    @property
    def min_count(self) -> int:
        return self.policy.min_count

    @property
    def eviction(self) -> str:
        return self.policy.eviction

    @property
    def max_idle_steps(self) -> int | None:
        return self.policy.max_idle_steps

    def _allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        self.weight = nn.Parameter(lazy_zeros((self.capacity, self.embedding_dim), dtype, device))
        for name, kind in self.policy.layout.items():
            self.register_buffer(name, lazy_zeros((self.capacity,), kind, device))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Forget every key."""
        for tensor in (self.weight, *self.buffers(recurse=False)):
            tensor.zero_()
        self.history.clock = 0
        self._training = Training(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        bookkeeping = {id(self._buffers[name]) for name in self.policy.layout}

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if id(tensor) not in bookkeeping:
                return result
            if result.is_cpu and result.is_shared():
                self.history.clock_tensor.share_memory_()
            if tensor.is_meta:  # or `to_empty` would fill the table with whatever keys that memory held
                return torch.zeros_like(result, dtype=tensor.dtype)
            if result.dtype != tensor.dtype:  # `Module.type` casts integers too
                return tensor.to(result.device)
            return result

        return super()._apply(convert, recurse)

    @property
    def drawn_pool(self) -> Tensor:
        """The values that initial rows are made of, in float64 on CPU. See `initial_rows`."""
        return self._pools[_AS_DRAWN]

    def pool(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """A cached copy of `drawn_pool`."""
        if (device, dtype) not in self._pools:
            self._pools[device, dtype] = self.drawn_pool.to(device, dtype)
        return self._pools[device, dtype]

    def saved_settings(self) -> Settings:
        """The settings that its state dict records."""
        return Settings(self.seed, self.max_idle_steps, describe_init(self.drawn_pool), self.padding_key)

    def index(self) -> KeyIndex:
        arrays = {name: getattr(self, name) for name in self.policy.layout}
        pool = self.pool(self.weight.device, self.weight.dtype)
        return KeyIndex(arrays, self.policy, [Member(0, self.seed, self.history)], pool)

    @torch.no_grad()
    def items(self) -> tuple[Tensor, Tensor]:
        """The keys that the table holds and a copy of their rows, on CPU. One rank may call it alone."""
        is_held = self.last_used >= self.policy.oldest(self.history.clock)
        return self.slot_keys[is_held].cpu(), self.weight[is_held].cpu()

    @torch.no_grad()
    def set_items(self, keys: Tensor, rows: Tensor) -> int:
        """Give these keys these rows, in one call or in chunks. It evicts no key, and ignores `min_count`.

        Args:
            keys: [keys]. One that is given several times gets its last row.
            rows: [keys, embedding_dim].

        Returns:
            The count of keys that found no room in their buckets. There is also a warning if it is not 0.
        """
        keys = as_keys(keys)
        if not isinstance(rows, Tensor) or keys.dim() != 1 or rows.shape != (len(keys), self.embedding_dim):
            found = tuple(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__
            raise ValueError(
                f"set_items needs keys of shape (n,) and a tensor of rows of shape (n, {self.embedding_dim}), not "
                f"{tuple(keys.shape)} and {found}."
            )
        rows = rows.detach().to(keys.device, self.weight.dtype)
        if self.padding_key is not None:
            is_padding = keys == self.padding_key
            if rows[is_padding].any():
                raise ValueError(f"Key {self.padding_key} is the `padding_key`, which reads as zeros. Leave it out.")
            keys = keys[~is_padding]
            rows = rows[~is_padding]
        rejected = self._set_items(keys, rows)
        if rejected:
            warnings.warn(
                f"{rejected:,} of these {len(keys):,} keys found no room in a keyed table, and read as their initial "
                f"rows. Raise its `capacity` from {self.capacity:,}: twice the count of keys holds nearly all.",
                stacklevel=3,
            )
        return rejected

    def _set_items(self, keys: Tensor, rows: Tensor) -> int:
        self.check_has_memory()
        if self._training.awaits_step:
            raise RuntimeError(BEFORE_THE_STEP)
        index = self.index()
        keys = keys.to(index.device)
        placement = find_room(index, self.history, first_slots(keys, self.history.bucket_counts), keys)
        self.weight[placement.slots] = rows.to(index.device)[placement.sources]  # first, since a quantized one refuses
        self.history.note_edit()
        occupy(index, self.history, placement)
        self._training.note_placed(placement.slots[placement.is_new])
        return placement.rejected

    def check_has_memory(self) -> None:
        if self.weight.is_meta:
            raise RuntimeError(
                "This keyed table is on the meta device. Under ShardedEmbeddingStrategy it has memory from "
                "`on_fit_start` onwards. Otherwise give it some with `to_empty(device=...)`."
            )

    def embed(self, keys: Tensor) -> Tensor:
        """[*keys.shape, embedding_dim], also for a module that pools."""
        places, rows, padding = self._distinct_rows(keys)
        return nn.functional.embedding(places, rows, padding)

    def _distinct_rows(self, keys: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """Each key's place in a matrix of rows; that matrix; and the place of `padding_key`."""
        if compat.is_exporting():
            return self._rows_for_export(keys)
        self.check_has_memory()
        distinct, places, counts = keys.unique(return_inverse=True, return_counts=True)
        if self.padding_key is None:
            return places, self._training.look_up(distinct, counts), None
        is_kept = distinct != self.padding_key
        rows = self._training.look_up(distinct[is_kept], counts[is_kept])
        padding_place = len(rows)
        rows = nn.functional.pad(rows, (0, 0, 0, 1))
        place_of_distinct = torch.where(is_kept, is_kept.cumsum(0) - 1, padding_place)
        return place_of_distinct[places], rows, padding_place

    def _rows_for_export(self, keys: Tensor) -> tuple[Tensor, Tensor, int]:
        """`_distinct_rows` with a row for each key, since a graph's shapes cannot depend on the keys' values."""
        # A graph may get narrower keys than its example had. A cast would be traced away, and this promotion stays.
        flat = keys.flatten() + torch.zeros(1, dtype=torch.int64, device=keys.device)
        bucket_starts = first_slots(flat, self.history.bucket_counts)
        slots = bucket_starts[:, None] + torch.arange(BUCKET, device=flat.device)  # [keys, BUCKET]
        last_used = self.last_used[slots]
        is_held = last_used > 0
        if self.max_idle_steps is not None:  # as `Policy.oldest`, by a clock that stays the module's
            is_held = is_held & (self.history.clock_tensor - last_used.long() <= self.max_idle_steps)
        is_match = is_held & (self.slot_keys[slots] == flat[:, None])
        held = nn.functional.embedding((slots * is_match).sum(1), self.weight)
        initial = initial_rows(self.drawn_pool.to(flat.device), flat, self.seed, self.embedding_dim)
        rows = torch.where(is_match.any(1, keepdim=True), held, initial.to(held.dtype))

        places = torch.arange(1, flat.shape[0] + 1, device=flat.device)  # padding comes first
        if self.padding_key is not None:
            places = places.masked_fill(flat == self.padding_key, 0)
        return places.view(keys.shape), nn.functional.pad(rows, (0, 0, 1, 0)), 0

    def extra_repr(self) -> str:
        text = f"{self.capacity}, {self.embedding_dim}, min_count={self.min_count}, eviction={self.eviction!r}"
        for name, default in {"max_idle_steps": None, "padding_key": None, "seed": 0, "sparse": False}.items():
            if getattr(self, name) != default:
                text += f", {name}={getattr(self, name)}"
        return text

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_training": None, "_pools": {_AS_DRAWN: self.drawn_pool}}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._training = Training(self)
        torch_hooks.watch(self)

    def _save_to_state_dict(self, destination: dict[str, object], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, value in history_entries(self.history).items():
            destination[prefix + name] = value
        destination[prefix + SETTINGS] = self.saved_settings().to_entry()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        *args: list[str],
    ) -> None:
        """The table's own entries are loaded here, and hidden from torch, which loads what a subclass adds."""
        parameters = {}
        buffers = {}

        def load_own(*_: object) -> None:
            self._load_entries(state_dict, prefix, bool(metadata.get("assign_to_params_buffers")), missing)
            parameters["weight"] = self._parameters["weight"]
            buffers.update({name: self._buffers[name] for name in self.policy.layout})
            self._parameters["weight"] = None
            self._buffers.update(dict.fromkeys(buffers))

        try:
            # It is the last pre-hook, so that the user's may rename entries first.
            with self.register_load_state_dict_pre_hook(load_own):
                nn.Module._load_from_state_dict(self, state_dict, prefix, metadata, strict, missing, *args)
        finally:
            self._parameters.update(parameters)
            self._buffers.update(buffers)

    def _load_entries(self, state_dict: dict[str, SavedArray], prefix: str, assign: bool, missing: list[str]) -> None:
        entries = {name: state_dict.pop(prefix + name) for name in NAMES if prefix + name in state_dict}
        if not entries:
            missing += [prefix + name for name in REQUIRED]
            return
        label = f"Table '{prefix[:-1]}'" if prefix else "The table"
        _check_entries(label, entries, prefix)
        # Another width has other initial rows too, and `_restored` names that cause.
        if entries["weight"].shape[1:] == (self.embedding_dim,):
            self.check_settings(label, entries, prefix)
        self._restore(label, entries, assign)

    def check_settings(self, label: str, entries: Entries, prefix: str) -> None:
        """Raise if keys would read other rows than in the saved table."""
        saved = read_settings(entries)
        if saved is not None:
            self.saved_settings().check_initial_rows(saved, label, prefix + SETTINGS)

    def _restored(self, label: str, entries: Entries) -> Restored:
        """Take over the saved history, and return the arrays to fill the table from."""
        shape = (read_history(entries).capacity, self.embedding_dim)
        if tuple(entries["weight"].shape) != shape:
            raise ValueError(
                f"{label} needs saved rows of shape {shape}, not {tuple(entries['weight'].shape)}. Its width must stay "
                "the same, and the state dict must be the whole table's."
            )
        restored = Restored(label, entries, self.policy, self.capacity)
        self.history.bucket_counts = restored.history.bucket_counts
        self.history.clock = restored.history.clock
        return restored

    @torch.no_grad()
    def _restore(self, label: str, entries: Entries, assign: bool) -> None:
        if self.weight.is_meta and not (assign or getattr(entries["weight"], "is_meta", False)):
            warnings.warn(f"{label} is on the meta device, so it loads nothing. Pass `assign=True`.", stacklevel=2)
        if assign:
            self.history.unshare_clock()
        restored = self._restored(label, entries)
        for name, source in restored.arrays.items():
            values = as_tensor(source)
            if not assign:
                getattr(self, name).copy_(values)
            elif name == "weight":
                self.weight = nn.Parameter(values.contiguous(), self.weight.requires_grad)
            else:
                setattr(self, name, values.contiguous())
        if restored.saved_capacity == self.capacity:
            self._training = Training(self)
        else:
            restored.release_state_dict()  # since the step that it waits for may never come
            self._training = Training(self, restored)


def _check_entries(label: str, entries: Entries, prefix: str) -> None:
    for name in REQUIRED:
        if name not in entries:
            raise ValueError(f"{label} is keyed, and the state dict has no '{prefix}{name}' to go with its rows.")
    for name, entry in entries.items():
        if name != "weight" and entry.dtype.is_floating_point:
            raise ValueError(
                f"{label} needs '{prefix}{name}' as integers, and it was cast to {entry.dtype}, which loses keys. "
                "Cast only the floating-point entries of a state dict."
            )


def as_keys(keys: Tensor) -> Tensor:
    """The keys as int64. An unsigned key is the signed one with the same bits."""
    if not isinstance(keys, Tensor) or keys.dtype not in (torch.int64, torch.int32, torch.uint64):
        found = keys.dtype if isinstance(keys, Tensor) else type(keys).__name__
        raise TypeError(f"A keyed table needs its keys as an int64, int32 or uint64 tensor, not {found}.")
    if keys.dtype == torch.int64:
        return keys
    return keys.view(torch.int64) if keys.dtype == torch.uint64 else keys.long()


def signed_key(name: str, value: object) -> int:
    """One key, as `as_keys` would give it. `name` is for the error."""
    key = _whole_number(name, value, _INT64_MIN, (1 << 64) - 1)
    return key - (1 << 64) if key > _INT64_MAX else key


def _whole_number(name: str, value: object, least: int, most: int = _INT64_MAX) -> int:
    if isinstance(value, SupportsIndex) and not isinstance(value, bool) and least <= operator.index(value) <= most:
        return operator.index(value)
    if most == _INT64_MAX and least > 0:
        limits = f"of at least {least}"
    else:
        limits = f"from {least:,} to {most:,}"
    raise ValueError(f"{name} must be a whole number {limits}, not {value!r}.")
