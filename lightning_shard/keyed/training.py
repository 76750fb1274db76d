"""Training a keyed module that is not sharded, under any torch optimizer. See Note [Only the step admits keys].

Note [Detecting `zero_grad`]
`zero_grad` cancels the keys of the passes before it, and clipping does not. But a gradient is all zeros anyway while
its keys wait for `min_count`. So each pass leaves a mark that scaling and clamping keep, and that `zero_` removes: a
dense gradient does not start with a positive zero, and an empty sparse one gets a row of zeros until the step.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol
from weakref import ref

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.optim import Optimizer

from lightning_shard import compat
from lightning_shard.keyed.admission import PendingStep, take_rows, with_rows
from lightning_shard.keyed.hashing import first_slots
from lightning_shard.keyed.index import KeyIndex, SeenKeys
from lightning_shard.keyed.optimizers import StateResets, check_state_fits
from lightning_shard.keyed.policy import History
from lightning_shard.keyed.resizing import Restored
from lightning_shard.nn.kind import ParameterGroup
from lightning_shard.store.gradients import sparse_rows
from lightning_shard.store.source import as_tensor

_MANY_DROPPED = 100  # steps in a row, far more than a gradient scaler skips


class PlainModule(Protocol):
    """What training needs of a `KeyedModule`."""

    weight: nn.Parameter
    slot_keys: Tensor
    history: History
    sparse: bool
    _parameters: dict[str, nn.Parameter | None]
    _training: Training

    def index(self) -> KeyIndex: ...


class _Pass(list[tuple[SeenKeys, Tensor]]):
    """The keys and gradients of a backward pass. Only its final callback owns them, so they go if it fails."""


class Training:
    """One module's state between a backward pass and the step. The module owns it."""

    def __init__(self, module: PlainModule, resized: Restored | None = None) -> None:
        """`resized` is a load at another capacity, which the optimizers' state has yet to follow."""
        self._module = ref(module)
        self._resized = resized
        self._pending: PendingStep | None = None
        self._running: Callable[[], _Pass | None] = lambda: None  # a weak reference, once there has been a pass
        self._filler: Tensor | None = None  # the row that marks an empty sparse gradient
        self._dropped = 0  # gradients in a row whose step never came
        self._resets = StateResets()

    @property
    def module(self) -> PlainModule:
        module = self._module()
        assert module is not None  # an autograd graph that uses this object keeps the module alive
        return module

    def look_up(self, keys: Tensor, counts: Tensor) -> Tensor:
        """The rows of distinct keys, each of which was asked for `counts` times."""
        weight = self.module.weight
        is_training = torch.is_grad_enabled() and weight.requires_grad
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

    def note(self, seen: SeenKeys, gradient: Tensor) -> None:
        """Record one lookup's keys and gradient, during backward."""
        noted = self._running()
        if not noted:  # the first of this pass
            noted = _Pass()
            self._running = ref(noted)
            self._drop_if_zeroed()
            self._pending = self._pending or PendingStep(self.module.index(), gradient)
            self._pending.reopen(partial(take_rows, self.module.weight))
            if compat.with_gradient_hooks([self.module.weight]):
                compat.hook_first_and_once(self.module.weight, self._place_for_hooks)
        noted.append((seen, gradient.clone()))
        compat.after_backward(partial(self._place_new_keys, noted))

    @property
    def awaits_step(self) -> bool:
        """Whether a gradient has been given slots for its new keys."""
        return self._pending is not None and not self._is_zeroed()

    def note_placed(self, slots: Tensor) -> None:
        """`set_items` has given these slots to new keys."""
        self._resets.placed(self.module.weight, slots)

    def _is_zeroed(self) -> bool:
        """See Note [Detecting `zero_grad`]."""
        gradient = self.module.weight.grad
        if gradient is None:
            return True
        if gradient.is_sparse:
            return not len(gradient.coalesce().values())
        corner = gradient[0, 0]
        return not (corner or corner.signbit() or gradient.any())

    def _drop_if_zeroed(self) -> None:
        """Forget the pending keys if their gradient has been zeroed. Otherwise take the filler row out of it."""
        filler = self._filler
        self._filler = None
        if self._pending is None:
            return
        if not self._is_zeroed():
            weight = self.module.weight
            if filler is not None and weight.grad is not None and not weight.grad.any():
                take_rows(weight, filler)
            return
        self._pending = None
        self._dropped += 1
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
        running = self._running()
        weight = self.module.weight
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
            values = unseen if carried is None else unseen + carried
            weight.grad = with_rows(weight.grad, new, values)
        # See Note [Detecting `zero_grad`].
        if not weight.grad.is_sparse:
            corner = weight.grad[0, 0]
            corner.masked_fill_(corner == 0, -0.0)
        elif self._is_zeroed():
            self._filler = torch.zeros(1, dtype=torch.int64, device=weight.device)
            weight.grad = with_rows(weight.grad, self._filler, weight.new_zeros(1, weight.shape[1]))

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer, group: ParameterGroup, clock: int) -> None:
        """Admit the pending keys. `clock` is the table's when `optimizer.step` was called."""
        module = self.module
        state = optimizer.state.get(module.weight, {})
        self._follow_new_capacity(state)
        check_state_fits(state, module.weight)
        self._resets.stepping(module.weight, optimizer, group)
        running = self._running()
        if running is not None:  # an optimizer may step inside the backward pass
            self._place_new_keys(running)
        self._drop_if_zeroed()
        pending = self._pending
        self._pending = None
        if pending is None:
            return
        if module.history.clock != clock:  # L-BFGS runs its closure many times a step, and only the first counts
            take_rows(module.weight, pending.new_slots)
            return
        self._admit(pending)

    def _follow_new_capacity(self, state: dict[str, object]) -> None:
        """Move an optimizer's state to its keys' new slots."""
        if self._resized is None:
            return
        # One step after the load, another optimizer can still follow, since `_resets` knows that step's new keys.
        if self.module.history.clock > self._resized.history.clock + 1:
            self._resized = None
            return
        for name, array in state.items():
            if isinstance(array, Tensor) and array.shape[:1] == (self._resized.saved_capacity,):
                state[name] = as_tensor(self._resized.fit(array)).to(array.device)

    def _admit(self, pending: PendingStep) -> None:
        weight = self.module.weight
        history = self.module.history
        self._dropped = 0
        new = pending.commit([True])
        weight.data[new.slots] = pending.index.initial_rows(new.bucket_starts, new.keys, weight.shape[1])
        history.clock += 1
        self._resets.admitted(weight, new.slots)
        if message := history.crowding_warning("A keyed table", history.tally):
            warnings.warn(message, stacklevel=2)


class _Rows(torch.autograd.Function):
    """The rows of distinct keys. Held keys get their gradient at once, and the rest after backward."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, training: Training, keys: Tensor, counts: Tensor) -> Tensor:
        module = training.module
        index = module.index()
        bucket_starts = first_slots(keys, module.history.bucket_counts)
        slots = index.find(bucket_starts, keys)
        ctx.training = training
        ctx.module = module  # the graph keeps it alive
        ctx.seen = SeenKeys(bucket_starts, keys, counts, slots)
        ctx.version = module.history.version
        rows = weight[slots.clamp(min=0)]
        is_absent = slots < 0
        rows[is_absent] = index.initial_rows(bucket_starts[is_absent], keys[is_absent], weight.shape[1])
        return rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        module = ctx.module
        seen = ctx.seen
        if module.history.version != ctx.version:  # as when a step has come between
            seen = seen._replace(slots=module.index().find(seen.bucket_starts, seen.keys))
        weight_node = ctx.next_functions[0][0]
        if compat.feeds_leaf(weight_node):  # false under `torch.autograd.grad`
            ctx.training.note(seen, gradient)
        is_held = seen.slots >= 0
        slots, order = seen.slots[is_held].sort()
        weight_gradient = sparse_rows(slots, gradient[is_held][order], module.weight.shape)
        if not module.sparse:
            weight_gradient = weight_gradient.to_dense()
        return weight_gradient, None, None, None
