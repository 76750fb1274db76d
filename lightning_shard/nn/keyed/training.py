"""Training a keyed module that is not sharded, under any torch optimizer. See Note [Keys wait for the step].

The module cannot know its optimizer, so one hook on all optimizers looks for keyed weights among their parameters.
"""

from __future__ import annotations

import warnings
from functools import cache, partial
from typing import Any
from weakref import WeakSet, ref

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_shard import compat
from lightning_shard.lookup.gradients import sparse_rows
from lightning_shard.store.keyed.admission import PendingStep, reset_state, take_rows
from lightning_shard.store.keyed.hashing import first_slots
from lightning_shard.store.keyed.index import Sightings
from lightning_shard.store.keyed.resizing import Restored, read_rows
from lightning_shard.store.table import table_of

_MANY_DROPPED = 100  # steps in a row, far more than a gradient scaler skips
_everyone: WeakSet[Training] = WeakSet()


class Training:
    """One module's, which owns it."""

    def __init__(self, module: Any, resized: Restored | None = None) -> None:
        self._module, self._resized = ref(module), resized  # the optimizer's state has yet to follow `resized`
        self._pending: PendingStep | None = None
        self._noted: list[tuple[Sightings, Tensor]] = []  # by the running backward pass
        self._version = self._dropped = 0  # of `.grad` when that pass ended; steps that never came
        self._admitted: Tensor | None = None
        self._reset_for: set[int] = set()
        _everyone.add(self)
        _hook_optimizers()

    @property
    def module(self) -> Any:
        return self._module()

    @property
    def is_plain(self) -> bool:
        return self.module is not None and self.module._training is self and table_of(self.module.weight) is None

    def look_up(self, keys: Tensor, counts: Tensor) -> Tensor:
        """The rows of distinct keys."""
        if torch.is_grad_enabled() and self.module.weight.requires_grad and compat.ranks_of_running_ddp() > 1:
            raise RuntimeError(
                "A keyed table cannot train under DDP, where each rank would put other keys in the same slots. Use "
                "ShardedEmbeddingStrategy."
            )
        return _Rows.apply(self.module.weight, self, keys, counts)

    def note(self, seen: Sightings, gradient: Tensor) -> None:
        if not self._noted:
            self._drop_if_zeroed()
            self._pending = self._pending or PendingStep(self.module.index(), gradient)
            self._pending.reopen(partial(take_rows, self.module.weight))
        self._noted.append((seen, gradient.clone()))
        compat.after_backward(self._place_new_keys)

    def _drop_if_zeroed(self) -> None:
        gradient = self.module.weight.grad
        is_changed = gradient is not None and compat.version(gradient) != self._version
        if self._pending is None or not (gradient is None or (is_changed and not gradient.any())):
            return
        self._pending, self._dropped = None, self._dropped + 1
        if self._dropped == _MANY_DROPPED:
            warnings.warn(
                f"A keyed table has had {_MANY_DROPPED} gradients and no step of a `torch.optim.Optimizer`, which is "
                "when it admits keys. Give its weight to an optimizer, or freeze it.",
                stacklevel=2,
            )

    @torch.no_grad()
    def _place_new_keys(self) -> None:
        noted, self._noted, weight = self._noted, [], self.module.weight
        if not noted or self._pending is None or weight.grad is None:
            return
        slots, values = self._pending.add([seen for seen, _ in noted], [gradient for _, gradient in noted])
        new = self._pending.new_slots
        take_rows(weight, new)
        weight.grad.add_(sparse_rows(new, values[torch.isin(slots, new)], weight.shape))
        self._version = compat.version(weight.grad)

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        module, state = self.module, optimizer.state.get(self.module.weight, {})
        if self._resized is not None:
            for name, array in state.items():
                if isinstance(array, Tensor) and array.shape[:1] == (self._resized.saved_capacity,):
                    state[name] = read_rows(self._resized.fit(array), range(module.capacity)).to(array.device)
            self._resized = None
        self._place_new_keys()  # an optimizer may step inside the backward pass
        self._drop_if_zeroed()
        if self._pending is not None:
            pending, self._pending, self._dropped = self._pending, None, 0
            new = pending.commit([True])
            module.weight.data[new.slots] = pending.index.initial_rows(new.firsts, new.keys, module.embedding_dim)
            module.history.clock += 1
            self._admitted, self._reset_for = new.slots, set()
            if message := module.history.crowding("A keyed table", module.history.tally):
                warnings.warn(message, stacklevel=2)
        if self._admitted is not None and id(optimizer) not in self._reset_for:
            self._reset_for.add(id(optimizer))
            reset_state(state, group, module.capacity, self._admitted)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, training: Training, keys: Tensor, counts: Tensor) -> Tensor:
        index, history = training.module.index(), training.module.history
        firsts = first_slots(keys, history.bucket_counts)
        slots = index.find(firsts, keys)
        ctx.training, ctx.seen, ctx.clock = training, Sightings(firsts, keys, counts, slots), history.clock
        ctx.module = training.module  # the graph keeps it alive
        rows = weight[slots.clamp(min=0)]
        rows[slots < 0] = index.initial_rows(firsts[slots < 0], keys[slots < 0], weight.shape[1])
        return rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        module, seen = ctx.module, ctx.seen
        if module.history.clock != ctx.clock:
            seen = seen._replace(slots=module.index().find(seen.firsts, seen.keys))
        if compat.feeds_leaf(ctx.next_functions[0][0]):
            ctx.training.note(seen, gradient)
        slots, order = seen.slots[seen.slots >= 0].sort()
        held = sparse_rows(slots, gradient[seen.slots >= 0][order], module.weight.shape)
        return held if module.sparse else held.to_dense(), None, None, None


@cache
def _hook_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_any_step)


@torch.compiler.disable
def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    by_weight = {id(x.module.weight): x for x in _everyone if x.is_plain}
    groups = optimizer.param_groups if by_weight else ()
    own = [(by_weight[id(p)], group) for group in groups for p in group["params"] if id(p) in by_weight]
    if not own:
        return None

    def admit(loss: Any = None) -> Any:
        if not getattr(optimizer, "found_inf", 0):  # a GradScaler leaves the skipping to a fused optimizer
            for training, group in own:
                training.before_step(optimizer, group)
        return loss

    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        return admit()
    return args[:1], kwargs | {"closure": lambda: admit(closure())}
