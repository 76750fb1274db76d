"""Regions of activation checkpointing, and what their forward passes got from the tables.

Note [Recomputation replays]
A region runs again during backward, when no rank is serving. So every answer that other ranks give inside a region is
written on the region's `Tape`, and a recomputation reads it from there. The tape is kept on torch's own object for the
region, and goes when that does. Regions nest, so an answer is written on the tapes of all regions that are open.

A reentrant region first runs under `no_grad`, where nothing shows which tensors will need gradients. So there, what is
asked of the other ranks must not depend on that: see `is_reentrant`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointError

from lightning_shard import compat

Question = Sequence[object]  # tensors and plain values

_TAPE = "_sharded_tape"
_ROUNDING = 0.02  # of its norm, by which a recomputed tensor may differ, as after 16-bit sums in another order
_NOTHING_TO_HIDE = nullcontext()


class Tape:
    def __init__(self) -> None:
        self.entries: list[tuple[Question, Any]] = []
        self.is_reentrant = False  # the region is, or lies inside one that is
        self._position = 0  # of the entry that is expected next
        self._backward_pass = -1  # in which `_position` was reached

    def replay(self, question: Question, table: str) -> Any:
        """The next answer to this question. A recomputation may skip questions, and may stop early."""
        if self._backward_pass != backward_pass_id():
            self._backward_pass = backward_pass_id()
            self._position = 0
        for step in range(len(self.entries)):
            position = (self._position + step) % len(self.entries)
            asked, answer = self.entries[position]
            if len(asked) == len(question) and all(map(_is_same, asked, question)):
                self._position = position + 1
                return answer
        raise CheckpointError(
            f"A function under activation checkpointing asked table '{table}' for something else when it was "
            "recomputed than in the forward pass, and no rank is serving now. Make both runs use the same ids and "
            "operations (random ids need `preserve_rng_state=True`), or use the table outside the function."
        )


class Regions(NamedTuple):
    """Those that the running code is inside."""

    recording: list[Tape]  # of the regions that are in their forward pass
    replaying: Tape | None  # of the one that is being recomputed

    @property
    def is_reentrant(self) -> bool:
        return any(tape.is_reentrant for tape in (*self.recording, self.replaying) if tape is not None)

    def record(self, question: Question, answer: object) -> None:
        for tape in self.recording:
            tape.entries.append((question, answer))
            if self.replaying is not None:
                tape.is_reentrant |= self.replaying.is_reentrant


def may_be_inside() -> bool:
    """A test that is quick enough for every lookup. An autograd function's `forward` turns forward gradients off."""
    return compat.has_saved_tensor_hooks() or compat.in_backward() or not torch._C._is_fwd_grad_enabled()


def current() -> Regions | None:
    if torch.is_inference_mode_enabled():
        return None
    recording = []
    replaying = None
    for hook in _pack_hooks():
        function = inspect.unwrap(hook)
        if getattr(function, "__module__", None) != CheckpointError.__module__:
            continue
        cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
        if "target_frame_ref" in cells:
            replaying = _tape_of(cells["target_frame_ref"].cell_contents())
            break
        recording.append(_tape_of(cells["frame"].cell_contents))
    if replaying is None:
        replaying = getattr(torch._C._current_autograd_node(), _TAPE, None)
    for context in _running_functions():
        recording.append(_tape_of(context))
        recording[-1].is_reentrant = True
    if not recording and replaying is None:
        return None
    return Regions(recording, replaying)


def is_reentrant() -> bool:
    """Whether to ask of the other ranks what gradients would need, whether or not any are needed now."""
    regions = current()
    return regions is not None and regions.is_reentrant


def is_recomputing() -> bool:
    regions = current()
    return regions is not None and regions.replaying is not None


@contextmanager
def unrecorded() -> Iterator[None]:
    """Around what a recomputation leaves out."""
    tapes = (current() or Regions([], None)).recording
    lengths = [len(tape.entries) for tape in tapes]
    yield
    for tape, length in zip(tapes, lengths, strict=True):
        del tape.entries[length:]


def unobserved() -> AbstractContextManager[object]:
    """Selective checkpointing pairs the operators of a region's two runs by count, so it must not see the package's."""
    if torch._C._len_torch_dispatch_stack() and compat.has_saved_tensor_hooks():
        return _disable_current_modes()
    return _NOTHING_TO_HIDE


def saving_hook() -> object:
    """It differs between any two runs of regions that are not reentrant, and is None outside them."""
    pair = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return pair and pair[0]


def backward_pass_id() -> int:
    """Each call of autograd has its own, as has each reentrant region's."""
    return torch._C._current_graph_task_id()


def _tape_of(region: object) -> Tape:
    return vars(region).setdefault(_TAPE, Tape())


def _pack_hooks() -> list[Callable[..., object]]:
    """Innermost first. Torch shows only the top of its stack, so the stack is taken apart and put back."""
    autograd = torch._C._autograd
    hooks = []
    with ExitStack() as stack:
        while (pair := autograd._top_saved_tensors_default_hooks(False)) is not None:
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *pair)
            hooks.append(pair[0])
    return hooks


def _running_functions() -> Iterator[FunctionCtx]:
    """The autograd functions whose `forward` is running. Any may run it again, as Megatron's and DeepSpeed's do."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        may_have_context = code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self"
        # Torch's private functions are those of compiled graphs and custom operators.
        if may_have_context and not frame.f_globals.get("__name__", "").startswith("torch._"):
            context: Any = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, FunctionCtx) and getattr(context, "next_functions", None):  # it is in a graph
                yield context
        frame = frame.f_back


def _is_same(first: object, second: object) -> bool:
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return type(first) is type(second) and first == second
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    if first.is_set_to(second):  # which spares a wait for the device
        return True
    if not first.is_floating_point():
        return torch.equal(first, second)
    first, second = (tensor.detach().double().nan_to_num(0, 0, 0) for tensor in (first, second))
    return bool(first.dist(second) <= _ROUNDING * first.norm())
