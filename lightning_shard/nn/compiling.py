"""Lookups inside graphs of `torch.compile`.

Note [Compiled lookups]
Dynamo gives up on a whole function if its graph breaks inside a loop, as one over tables would. So a lookup is traced
as two opaque operators: `start_lookup` calls the module as eager code does, and `finish_lookup` gives the values. Each
finish is moved behind the later starts, for as long as nothing has used it, so that lookups still share their round.

A weight cannot be an input of a graph. An *anchor* takes its place: a scalar that is made from the weight before each
run of the graph, and whose value names a `_Run`. The graph's backward leaves each result's gradient with the module.
Autograd then reaches the anchor only if the weight is to get a gradient, and there the eager results' backward runs.

A result of an eager lookup may also enter compiled code, which `trainer/torch_patches.py` sees to.
"""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, fx
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.source import AttrSource, UnspecializedBuiltinNNModuleSource
from torch._dynamo.variables import VariableTracker
from torch.autograd.graph import saved_tensors_hooks

from lightning_shard import compat
from lightning_shard.lookup.pending import plain
from lightning_shard.lookup.regions import backward_pass_id
from lightning_shard.phase import Phase
from lightning_shard.store.table import Table, table_of
from lightning_shard.weight.remote.service import engine_of

Function = TypeVar("Function", bound=Callable[..., Any])

_VIEWS = {"view", "reshape", "squeeze", "unsqueeze", "flatten", "transpose", "permute"}
_OPAQUE = (torch.Tag.cudagraph_unsafe,)
_PACKAGE_FRAME = f'  File "{Path(compat.__file__).parent}{os.sep}'
_numbers = itertools.count()
_places = itertools.count()
_runs: WeakValueDictionary[int, _Run] = WeakValueDictionary()
# Results and their gradients, by backward pass and table. Not by run, since a recomputed graph has a run of its own.
_reached: dict[tuple[int, int], deque[tuple[Tensor, Tensor]]] = {}


class _Run:
    """One module's part in one run of a graph."""

    def __init__(self, module: Any, table: Table) -> None:
        self.module = module
        self.table = table
        self.results: dict[int, Tensor] = {}  # by their lookups' places in the graph


@torch.compiler.disable
def new_anchor(module: Any) -> tuple[Tensor, int, torch.dtype] | None:
    """An anchor, with the table's width and dtype. None outside a step, where the graph is left to break."""
    table = table_of(module.weight)
    if table is None or table.plan is None:
        return None
    engine = engine_of(table)
    if Phase.FORWARD not in engine.phases and engine.backward_pass is None:
        return None
    with torch.inference_mode(False), torch.enable_grad():
        return _Anchor.apply(table.weight, _Run(module, table)), table.cols, table.dtype


class _Anchor(torch.autograd.Function):
    apply = compat.direct_apply

    @staticmethod
    def forward(ctx: Any, weight: Tensor, run: _Run) -> Tensor:
        number = next(_numbers)
        anchor = torch.tensor([number], dtype=torch.float64, device="cpu")
        # The run lasts as long as the graph, or as any alias of the anchor.
        _runs[number] = ctx.run = vars(anchor.untyped_storage())["run"] = run
        return anchor

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        table = ctx.run.table
        reached = _reached.get((backward_pass_id(), id(table)), deque())
        pairs = [reached.popleft() for _ in range(len(reached))]
        if not pairs:
            return None, None
        results, gradients = zip(*pairs, strict=True)
        options: dict[str, Any] = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
        with compat.plain_torch_functions():
            if compat.feeds_leaf(ctx.next_functions[0][0]):
                torch.autograd.backward(results, gradients, **options)
                return None, None
            return torch.autograd.grad(results, table.weight, gradients, allow_unused=True, **options)[0], None


# The operators. `place` tells the lookups of a graph apart, and keeps the compiler from merging equal ones.


@torch.library.custom_op("lightning_shard::start_lookup", mutates_args=(), tags=_OPAQUE)
def _start(
    anchor: Tensor, place: int, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, with_gradient: bool
) -> Tensor:
    """Returns a ticket, by which the graph orders the finish after it."""
    run = _runs[int(anchor)]
    if place not in run.results:
        # The compiler may use its buffers again, and activation checkpointing must not count what is saved in here.
        given = [None if tensor is None else tensor.clone() for tensor in (ids, offsets, weights)]
        arguments = given if hasattr(run.module, "include_last_offset") else given[:1]
        if with_gradient:  # leaving inference mode brings back autograd, which is off inside an operator
            with torch.inference_mode(False), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                run.results[place] = run.module.eager_forward(*arguments)
        else:
            with torch.no_grad():
                run.results[place] = run.module.eager_forward(*arguments)
    elif not compat.in_backward():  # there, the graph is recomputing a part of itself
        raise RuntimeError(
            f"Table '{run.table.name}' is looked up in the body of a compiled control-flow operator, such as `scan`, "
            "that runs more than once. Look it up before that operator, or in a Python loop."
        )
    return _ticket()


@torch.library.custom_op("lightning_shard::finish_lookup", mutates_args=(), tags=_OPAQUE)
def _finish(
    anchor: Tensor, place: int, tickets: list[Tensor], shape: list[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    return plain(_runs[int(anchor)].results[place]).detach().clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("lightning_shard::lookup_backward", mutates_args=(), tags=_OPAQUE)
def _leave_gradient(anchor: Tensor, place: int, gradient: Tensor) -> Tensor:
    """Returns the anchor's gradient, which only keeps this call in the graph."""
    run = _runs[int(anchor)]
    key = backward_pass_id(), id(run.table)
    if key not in _reached:
        _reached[key] = deque()
        compat.after_backward(partial(_reached.pop, key))
    _reached[key].append((run.results[place], gradient.clone()))
    return torch.zeros_like(anchor)


def _ticket(*_: object) -> Tensor:
    return torch.zeros(1, dtype=torch.int64, device="cpu")


def _empty_result(
    anchor: Tensor, place: int, tickets: list[Tensor], shape: list[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def _save_anchor(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    anchor, ctx.place, *_ = inputs
    ctx.save_for_backward(anchor)


def _finish_backward(ctx: Any, gradient: Tensor) -> tuple[object, ...]:
    (anchor,) = ctx.saved_tensors
    return _leave_gradient(anchor.detach(), ctx.place, gradient), None, [None, None], None, None, None


_start.register_fake(_ticket)
_finish.register_fake(_empty_result)
_finish.register_autograd(_finish_backward, setup_context=_save_anchor)
_leave_gradient.register_fake(lambda anchor, place, gradient: torch.empty_like(anchor))


# Tracing


def only_inlined(forward: Function) -> Function:
    """Dynamo traces it as a part of its caller's graph. Called from eager code, it stays eager."""
    skip_code(forward.__code__)
    return forward


def trace_lookup(
    module: Any, ids: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None
) -> Tensor | None:
    """The result, in the graph that is being traced. None if the graph has to break for this lookup."""
    if not isinstance(ids, Tensor) or ids.is_nested:
        return None
    if weights is not None and weights.requires_grad:
        return None
    anchored: Any = None
    place = 0
    comptime(_bind_anchor)  # which sets those two
    if anchored is None:
        return None

    anchor, cols, dtype = anchored
    if not hasattr(module, "include_last_offset"):
        shape = [*ids.shape, cols]
    elif offsets is None:
        shape = [ids.shape[0], cols]
    else:
        shape = [offsets.numel() - int(module.include_last_offset), cols]
    ticket = _start(anchor.detach(), place, ids, offsets, weights, torch.is_grad_enabled())
    result = _finish(anchor, place, [ticket, ticket], shape, dtype, ids.device)
    comptime(_delay_unused_results)
    comptime(_attribute_to_caller)
    return result


def _bind_anchor(context: ComptimeContext) -> None:
    """Make `module.compile_anchor` an input that is read for each run. Dynamo would trace into the property."""
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    variables = tracer.symbolic_locals
    module: Any = variables["module"].realize()
    is_sharded = hasattr(type(module.value), "compile_anchor")
    if is_sharded and module.source is not None and not compat.in_function_transform():
        # This kind of source has no guard on tensors' addresses, which anchors that come and go would fail.
        source = AttrSource(UnspecializedBuiltinNNModuleSource(module.source), "compile_anchor")
        variables["anchored"] = VariableTracker.build(tracer, module.value.compile_anchor, source)
        variables["place"] = VariableTracker.build(tracer, next(_places))


def _delay_unused_results(context: ComptimeContext) -> None:
    """Move the finishes that only views have used, and those views, behind the newest start."""
    nodes = iter(reversed(context.graph().nodes))  # under torch 2.11, `reversed` gives a list of nodes
    newest = next(nodes)
    ticket = newest.args[2][0]
    unused: list[fx.Node] = []  # the last first
    for node in nodes:
        if "example_value" not in node.meta and node.op != "placeholder":  # such as a change of the gradient mode
            break
        is_view = node.op == "call_method" and node.target in _VIEWS
        if (is_view or node.target is newest.target) and all(user in unused for user in node.users):
            unused.append(node)
    for node in reversed(unused):
        newest.prepend(node)
        if node.target is newest.target:
            node.update_arg(2, [node.args[2][0], ticket])  # type: ignore[index]


def _attribute_to_caller(context: ComptimeContext) -> None:
    """Graph dumps and profiles name a node's innermost frame, which should be the user's line."""
    for node in context.graph().nodes:
        if __file__ in (node.stack_trace or ""):
            node.stack_trace = node.stack_trace.partition(_PACKAGE_FRAME)[0]
