"""Noticing that a table on the meta device was written to, so that the write is refused and not ignored.

Note [Writes to meta tables are counted]
A meta tensor keeps no values, so a meta table starts from what its `reset_parameters` does. That is right only if
nothing else has written to it since that method last ran. A tensor's version counts in-place writes, so the version is
noted after each reset, and compared when a run takes the table over. A weight that was assigned and not reset counts as
written to. A table that was moved to the meta device, or built before this package was imported, has no note, so its
version is compared with what torch's own code leaves there.

Torch leaves some writes out of the version: those through `data`, and the initialisers that return at once for a meta
tensor. Patches count those too. They must be in place while a model's `__init__` runs, which is usually before any
strategy exists. So they are made when the process builds its first meta table, and they stay. They change nothing but
the versions of meta tensors, and leave out writes in a `forward`, which would make autograd refuse a saved tensor.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Mapping
from functools import cache, wraps
from types import FunctionType
from typing import Any, SupportsIndex
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.nn.modules import module as torch_module

from lightning_shard import compat
from lightning_shard.tensors.wrappers import DataProperty

_LAST_RESET = "_last_meta_reset"  # an attribute of the table's module
_PLAIN_CLASSES = (Tensor, nn.Parameter)
_built_with_values: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # by id, as a class may not hash
_patches: WeakSet[Callable[..., object]] = WeakSet()  # the functions that this file has put in place of others


def watch_meta_tables(is_table: Callable[[nn.Module], bool]) -> None:
    """From now on, note the resets of every table that is given a meta weight."""

    def on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if name != "weight" or not is_table(module):
            return
        if not _is_plain_meta(parameter):
            _built_with_values[id(module)] = module
            return
        vars(module).setdefault(_LAST_RESET, None)
        for cls in type(module).__mro__:
            if "reset_parameters" in vars(cls):
                _patch(cls, "reset_parameters", _noting_reset)
                break

    torch_module.register_module_parameter_registration_hook(on_parameter)


def writes_since_reset(module: nn.Module) -> int | None:
    """To a table's meta weight. None if the module's `reset_parameters` has not been seen to run on that weight."""
    if _LAST_RESET not in vars(module):
        return _writes_without_a_note(module)
    last_reset = vars(module)[_LAST_RESET]
    return None if last_reset is None else last_reset.count_writes()


def _writes_without_a_note(module: nn.Module) -> int | None:
    if not isinstance(module, nn.Embedding | nn.EmbeddingBag) or not _is_plain_meta(module.weight):
        return None
    writes = compat.version(module.weight)
    if id(module) in _built_with_values:  # `to("meta")` has started a new version
        return writes
    in_constructor = 1 if module.padding_idx is None else 2
    return max(0, writes - in_constructor)


def stop_watching(module: nn.Module) -> None:
    vars(module).pop(_LAST_RESET, None)


def writes_made_by(initialize: Callable[[Tensor], object], shape: tuple[int, int]) -> int:
    """What one call adds to `writes_since_reset`."""
    with torch.inference_mode(False), torch.no_grad():
        weight = nn.Parameter(torch.empty(shape, device="meta"))
        initialize(weight)
    return compat.version(weight)


class _LastReset:
    """The version that a module's meta weight had after `reset_parameters`."""

    def __init__(self, parameters: Mapping[str, Any], writes_since: int = 0) -> None:
        _count_hidden_writes()
        self._module_parameters = parameters
        self._weight = parameters["weight"]
        self._version_then = compat.version(self._weight) - writes_since

    def count_writes(self) -> int | None:
        """None if the module has another weight now, or the weight has been given values."""
        is_replaced = self._module_parameters.get("weight") is not self._weight
        if is_replaced or not _is_plain_meta(self._weight):
            return None
        writes = compat.version(self._weight) - self._version_then
        return writes if writes >= 0 else None  # `swap_tensors` brings another tensor's version

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """A deep copy or a pickle of a weight starts a new version, so the count travels beside it."""
        writes = self.count_writes()
        if writes is None:  # the pickle of a model with values does not depend on this package
            return type(None), ()
        return _LastReset, (self._module_parameters, writes)


def _is_plain_meta(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_CLASSES and tensor.is_meta


def _patch(owner: object, name: str, wrap: Callable[[Any], Callable[..., object]]) -> None:
    """Wrap a function, unless that is done. A library may have put the earlier one back since."""
    present = inspect.getattr_static(owner, name)
    if inspect.isfunction(present) and present not in _patches:
        patched = wrap(getattr(owner, name))
        _patches.add(patched)
        setattr(owner, name, patched)


def _noting_reset(stock: Callable[..., object]) -> Callable[..., object]:
    @wraps(stock)
    def reset_parameters(module: nn.Module, *args: object, **kwargs: object) -> object:
        result = stock(module, *args, **kwargs)
        weight = module._parameters.get("weight")
        if weight is None or not _is_plain_meta(weight) or weight.is_inference():  # which has no version
            return result
        # Only a call that set-up will repeat counts: the class's own method, without arguments.
        if getattr(type(module), "reset_parameters", None) is reset_parameters and not args and not kwargs:
            vars(module)[_LAST_RESET] = _LastReset(module._parameters)
        return result

    return reset_parameters


def _count_hidden_writes() -> None:
    _patch(nn.init, "_no_grad_trunc_normal_", _counting_truncated_normal)
    _count_calls_in_place(nn.init.orthogonal_)
    _count_calls_in_place(nn.init.sparse_)
    _count_writes_through_data()


def _counting_truncated_normal(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(stock)
    def truncated_normal(tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
        if tensor.is_meta:  # one write in any release of torch, since a recipe records it as one step
            increment_version(tensor)
            return tensor
        return stock(tensor, *args, **kwargs)

    return truncated_normal


def _count_calls_in_place(initializer: Any) -> None:
    """The function object stays. A new one would miss `from torch.nn.init import orthogonal_`, and break pickling."""
    initializer = inspect.unwrap(initializer, stop=_patches.__contains__)
    if initializer in _patches or not inspect.isfunction(initializer) or initializer.__closure__:
        return
    stock = FunctionType(initializer.__code__, initializer.__globals__, argdefs=initializer.__defaults__)
    stock.__kwdefaults__ = initializer.__kwdefaults__

    def counted(tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
        if _is_plain_meta(tensor):
            increment_version(tensor)
        return stock(tensor, *args, **kwargs)

    # Its code runs with the globals of `nn.init` and no closure, so it gets `counted` as a default.
    def redirect(*args: object, to: Callable[..., Tensor], **kwargs: object) -> Tensor:
        return to(*args, **kwargs)

    initializer.__code__ = redirect.__code__
    initializer.__defaults__ = None
    initializer.__kwdefaults__ = {"to": counted}
    vars(initializer)["__wrapped__"] = stock  # for its signature
    _patches.add(initializer)


@cache
def _count_writes_through_data() -> None:
    stock = inspect.getattr_static(Tensor, "data")

    # Compiled, each would become a use of `data`, and so call itself.
    @torch.compiler.disable
    def get(tensor: Tensor) -> Tensor:
        # `_is_plain_meta` is written out, since training steps read `data`.
        if type(tensor) in _PLAIN_CLASSES and tensor.is_meta and not _is_inside("forward"):
            return tensor.detach()  # unlike `data`, it shares the tensor's version
        return stock.__get__(tensor)

    @torch.compiler.disable
    def assign(tensor: Tensor, value: Tensor) -> None:
        earlier = tensor.detach() if _is_plain_meta(tensor) else None
        stock.__set__(tensor, value)
        # A view of the earlier data, or a cast by `Module.to`, is no new initialisation.
        if earlier is None or compat.is_alias(tensor, earlier):
            return
        if not _is_inside("_apply", "forward") and not _is_unsharing():
            increment_version([tensor, value])  # `value` too, which later writes to `tensor` would reach uncounted

    Tensor.data = DataProperty(get, assign)  # type: ignore[assignment]


def _is_unsharing() -> bool:
    """Whether Lightning is giving each parameter a clone of its data, as it does in spawned CPU ranks."""
    return any(
        frame.f_code.co_name == "_disable_module_memory_sharing"
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


def _is_inside(*methods: str) -> bool:
    """Whether a module's method with one of these names is on the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in methods and isinstance(frame.f_locals.get("self"), nn.Module):
            return True
        frame = frame.f_back
    return False
