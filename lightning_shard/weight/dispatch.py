"""Choosing the handler for a torch function that is called on views.

Note [Every handler must equal gather-then-compute]
`fallback` gathers the arguments and calls torch's own function, which is exact for any function. A handler only spares
that gather. So a new one must be tested against plain torch, and may always decline by returning `NotImplemented`.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_shard import compat
from lightning_shard.weight import indexing, maps, names, reductions, structural, writes
from lightning_shard.weight.fallback import fallback
from lightning_shard.weight.maps import Named
from lightning_shard.weight.sparse import on_sparse_gradient
from lightning_shard.weight.views import Call, Handler, Redirect, View, views_in

_ADDITIONS = {"add_", "sub_", "__iadd__", "__isub__"}
# The names of a function's first tensors, where they are not just "input".
_LEADING_PARAMETERS = {
    **dict.fromkeys(("copy_", "view_as", "reshape_as", "expand_as", "equal", "allclose", "dist"), ("input", "other")),
    "where": ("condition", "input", "other"),
}


def dispatch(call: Call) -> Any:
    """Returns views where the result stands for sharded values, and the first argument itself if it was changed."""
    if call.kwargs:
        call = _by_position(call)
    result = _try_handlers(call)
    if result is NotImplemented:
        return fallback(call)
    if isinstance(result, Redirect):
        dispatch(result.call)
        return result.result
    return result


def _try_handlers(call: Call) -> object:
    result: object = NotImplemented
    if any(isinstance(argument, View) and argument.is_sparse for argument in call.args[:3]):
        result = on_sparse_gradient(call)
    if result is NotImplemented and isinstance(call.kwargs.get("out"), View):
        result = _with_out(call)
    if result is not NotImplemented:
        return result
    handler = _handler_for(call)
    return NotImplemented if handler is None else handler(call)


def _handler_for(call: Call) -> Handler | None:
    name = call.name
    if name in structural.LOCAL_HANDLERS:
        return structural.LOCAL_HANDLERS[name]
    if compat.in_function_transform():  # other arguments are batched, and cannot travel
        return None
    if name in _ADDITIONS and len(call.args) == 2 and type(call.args[1]) is Tensor and call.args[1].is_sparse:
        return indexing.add_sparse
    if name in names.POINTWISE_IN_PLACE or (name == "renorm_" and maps.renorms_rows(call)):
        return writes.in_place
    if name in HANDLERS:
        return HANDLERS[name]
    for view in views_in((call.args, call.kwargs)):
        if name in view.service.extra_handlers:
            return view.service.extra_handlers[name]
    return None


def _by_position(call: Call) -> Call:
    """The same call, with the tensors that handlers look for among `args` even if they were given by keyword."""
    if not (call.name in structural.LOCAL_HANDLERS or call.name in HANDLERS or call.name in _LEADING_PARAMETERS):
        return call
    args = list(call.args)
    kwargs = dict(call.kwargs)
    for name in _LEADING_PARAMETERS.get(call.name, ("input",))[len(args) :]:
        if name not in kwargs:
            break
        args.append(kwargs.pop(name))
    return Call(call.func, call.name, tuple(args), kwargs)


def _with_out(call: Call) -> object:
    """An element-wise function with `out=`, as that function and a `copy_`."""
    options = dict(call.kwargs)
    out = options.pop("out")
    if call.name not in names.POINTWISE or torch.is_grad_enabled() or out.is_few_rows:
        return NotImplemented
    if not views_in((call.args, options)):
        return NotImplemented
    values = dispatch(call._replace(kwargs=options))
    if tuple(values.shape) != out.shape or values.dtype != out.dtype:
        return NotImplemented
    return Redirect.to_method("copy_", out, values, result=out)


def _as_autocast_would(handler: Handler, call: Call) -> object:
    """Autocast runs some functions in float32, but it may be off by the time their nodes are evaluated."""
    halves = [arg for arg in call.args if isinstance(arg, View) and arg.dtype in (torch.float16, torch.bfloat16)]
    if not halves or not torch.is_autocast_enabled(halves[0].device.type) or call.kwargs.get("out") is not None:
        return handler(call)

    def sample(tensor: View | Tensor) -> Tensor:
        return torch.ones([min(size, 2) for size in tensor.shape], dtype=tensor.dtype, device=tensor.device)

    args, kwargs = compat.tree_map_only((View, Tensor), sample, (call.args, call.kwargs))
    if getattr(call.func(*args, **kwargs), "dtype", None) != torch.float32:
        return handler(call)
    floats = {id(view): maps.apply(Named("Tensor", "float"), (view,), {}) for view in halves}
    if None in floats.values():
        return NotImplemented
    return handler(call._replace(args=tuple(floats.get(id(arg), arg) for arg in call.args)))


HANDLERS: dict[str, Handler] = {
    **{name: partial(_as_autocast_would, handler) for name, handler in (maps.HANDLERS | reductions.HANDLERS).items()},
    **indexing.HANDLERS,
    **structural.HANDLERS,
    **writes.HANDLERS,
}
