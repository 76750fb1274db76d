"""Training a keyed module that is not sharded, under any torch optimizer. See Note [Keys wait for the step].

The module cannot know its optimizer, so one hook on all optimizers looks for keyed weights among their parameters.

Note [Telling a zeroed gradient]
`zero_grad` cancels the keys of the passes before it, and clipping does not. But a gradient is all zeros anyway while
its keys wait for `min_count`. So each pass leaves a mark that scaling and clamping keep, and that `zero_` removes: a
dense gradient does not start with a positive zero, and an empty sparse one gets a row of zeros until the step.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakSet, ref

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_shard import compat
from lightning_shard.keyed.admission import PendingStep, StateResets, take_rows, with_rows
from lightning_shard.keyed.hashing import first_slots
from lightning_shard.keyed.index import Sightings
from lightning_shard.keyed.resizing import Restored, read_rows
from lightning_shard.store.gradients import sparse_rows
from lightning_shard.store.table import table_of

_MANY_DROPPED = 100  # steps in a row, far more than a gradient scaler skips
_everyone: WeakSet[Training] = WeakSet()
_everyone_lock = threading.Lock()  # a serving thread may build or copy a module while another thread steps


class _Pass(list[tuple[Sightings, Tensor]]):
    """The keys and gradients of a backward pass. Only its final callback owns them, so they go if it fails."""


class Training:
    """One module's, which owns it."""

    def __init__(self, module: Any, resized: Restored | None = None) -> None:
        self._module, self._resized = ref(module), resized  # the optimizer's state has yet to follow `resized`
        self._pending: PendingStep | None = None
        self._running: Callable[[], _Pass | None] = lambda: None
        self._filler: Tensor | None = None  # the row that marks an empty sparse gradient
        self._dropped = 0  # steps that never came
        self._resets = StateResets()
        with _everyone_lock:
            _everyone.add(self)
            _hook_optimizers()

    @property
    def module(self) -> Any:
        return self._module()

    def look_up(self, keys: Tensor, counts: Tensor) -> Tensor:
        """The rows of distinct keys."""
        weight = self.module.weight
        is_training = torch.is_grad_enabled() and weight.requires_grad
        if weight.is_meta:
            raise RuntimeError(
                "This keyed table is on the meta device. Train it with ShardedEmbeddingStrategy, or give it memory "
                "with `to_empty(device=...)`."
            )
        if is_training and "weight" not in self.module._parameters:
            raise RuntimeError(
                "A keyed table cannot train with a parametrized or pruned weight, since it writes new keys' rows "
                "there. Transform its output instead."
            )
        if is_training and compat.ranks_of_running_ddp() > 1:
            raise RuntimeError(
                "A keyed table cannot train under DDP, where each rank would put other keys in the same slots. Use "
                "ShardedEmbeddingStrategy."
            )
        return _Rows.apply(weight, self, keys, counts)

    def note(self, seen: Sightings, gradient: Tensor) -> None:
        if not (noted := self._running()):
            noted = _Pass()
            self._running = ref(noted)
            self._drop_if_zeroed()
            self._pending = self._pending or PendingStep(self.module.index(), gradient)
            self._pending.reopen(partial(take_rows, self.module.weight))
            if compat.with_gradient_hooks([self.module.weight]):
                compat.hook_first_and_once(self.module.weight, self._place_for_hooks)
        noted.append((seen, gradient.clone()))
        compat.after_backward(partial(self._place_new_keys, noted))

    def _is_zeroed(self) -> bool:
        """See Note [Telling a zeroed gradient]."""
        gradient = self.module.weight.grad
        if gradient is None:
            return True
        if gradient.is_sparse:
            return not len(gradient.coalesce().values())
        return not (gradient[0, 0] or gradient[0, 0].signbit() or gradient.any())

    def _drop_if_zeroed(self) -> None:
        filler, self._filler = self._filler, None
        if self._pending is None:
            return
        if not self._is_zeroed():
            if filler is not None and not self.module.weight.grad.any():
                take_rows(self.module.weight, filler)
            return
        self._pending, self._dropped = None, self._dropped + 1
        if self._dropped == _MANY_DROPPED:
            warnings.warn(
                f"A keyed table has had {_MANY_DROPPED} gradients and no step of a `torch.optim.Optimizer`, which is "
                "when it admits keys. Give its weight to an optimizer, or freeze it.",
                stacklevel=2,
            )

    def _assign_slots(self, running: _Pass) -> tuple[Tensor, Tensor, Tensor | None]:
        """The new keys' slots, their gradients that no hook has seen, and the rest of their gradients."""
        assert self._pending is not None
        slots, values = self._pending.add([seen for seen, _ in running], [gradient for _, gradient in running])
        running.clear()
        new = self._pending.new_slots
        return new, values[torch.isin(slots, new)], self._pending.take_carried()

    @torch.no_grad()
    def _place_for_hooks(self, gradient: Tensor | None) -> Tensor | None:
        """A hook that runs before the user's, so that they see the new keys' gradients."""
        running, weight = self._running(), self.module.weight
        if not running or self._pending is None or gradient is None:
            return None
        new, unseen, carried = self._assign_slots(running)
        if weight.grad is not None:
            weight.grad = with_rows(weight.grad, new, carried)
        return with_rows(gradient.clone(), new, unseen)

    @torch.no_grad()
    def _place_new_keys(self, running: _Pass) -> None:
        weight = self.module.weight
        if self._pending is None or weight.grad is None:
            running.clear()
            return
        if running:
            new, unseen, carried = self._assign_slots(running)
            weight.grad = with_rows(weight.grad, new, unseen if carried is None else unseen + carried)
        # See Note [Telling a zeroed gradient].
        if not weight.grad.is_sparse:
            corner = weight.grad[0, 0]
            corner.masked_fill_(corner == 0, -0.0)
        elif self._is_zeroed():
            self._filler = torch.zeros(1, dtype=torch.int64, device=weight.device)
            weight.grad = with_rows(weight.grad, self._filler, weight.new_zeros(1, weight.shape[1]))

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer, group: dict[str, Any], clock: int) -> None:
        """`clock` is the table's when `optimizer.step` was called."""
        module, state = self.module, optimizer.state.get(self.module.weight, {})
        if self._resized is not None:
            for name, array in state.items():
                if isinstance(array, Tensor) and array.shape[:1] == (self._resized.saved_capacity,):
                    state[name] = read_rows(self._resized.fit(array), range(module.capacity)).to(array.device)
            self._resized = None
        self._resets.stepping(module.weight, optimizer, group)
        if (running := self._running()) is not None:  # an optimizer may step inside the backward pass
            self._place_new_keys(running)
        self._drop_if_zeroed()
        if self._pending is not None and module.history.clock != clock:  # L-BFGS runs its closure many times a step
            take_rows(module.weight, self._pending.new_slots)
            self._pending = None
        if self._pending is not None:
            pending, self._pending, self._dropped = self._pending, None, 0
            new = pending.commit([True])
            module.weight.data[new.slots] = pending.index.initial_rows(new.firsts, new.keys, module.embedding_dim)
            module.history.clock += 1
            self._resets.admitted(module.weight, new.slots)
            if message := module.history.crowding("A keyed table", module.history.tally):
                warnings.warn(message, stacklevel=2)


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


def _trained_by(optimizer: Optimizer) -> list[tuple[Any, dict[str, Any]]]:
    """The keyed modules that are not sharded and whose weight it has, each with its parameter group."""
    with _everyone_lock:
        modules = dict.fromkeys(module for x in _everyone if (module := x.module) is not None)
    groups = {id(p): group for group in (optimizer.param_groups if modules else ()) for p in group["params"]}
    weights = {module: module._parameters.get("weight") for module in modules}
    own = {module: weight for module, weight in weights.items() if id(weight) in groups and table_of(weight) is None}
    if len({id(module.slot_keys) for module in own}) > len({id(weight) for weight in own.values()}):
        raise RuntimeError(
            "Two keyed modules share a weight, so each would put its own keys in the same slots. Use one module in "
            "both places. A `KeyedEmbeddingBag` gives single rows for `keys[:, None]`."
        )
    return [(module, groups[id(weight)]) for module, weight in own.items()]


@torch.compiler.disable
def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    own = [(module, group, module.history.clock) for module, group in _trained_by(optimizer)]
    if not own:
        return None

    def admit(loss: Any = None) -> Any:
        if not getattr(optimizer, "found_inf", 0):  # a GradScaler leaves the skipping to a fused optimizer
            for module, group, clock in own:
                module._training.before_step(optimizer, group, clock)
        return loss

    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        return admit()
    return args[:1], kwargs | {"closure": lambda: admit(closure())}
