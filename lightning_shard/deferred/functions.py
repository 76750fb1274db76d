"""The torch functions that may run on a deferred tensor without building it.

See Note [A function is recorded or builds the table].
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from lightning_shard.deferred.steps import ELEMENT_WISE
from lightning_shard.tensors.function_names import CONVERSIONS, LIKE_FACTORIES, METADATA_METHODS, NEW_FACTORIES

ARITHMETIC = {"mul", "div", "add", "sub"}
FACTORIES = LIKE_FACTORIES | NEW_FACTORIES

_NEED_NO_VALUES = (
    METADATA_METHODS
    | {"__get__", "__delete__", "__dir__"}  # the first two are those of any attribute
    | {"storage_offset", "dim_order", "is_signed", "is_conj", "is_neg", "is_inference", "is_same_size", "has_names"}
    | {"result_type", "_is_view", "_has_compatible_shallow_copy_type"}
    | {"requires_grad_", "register_hook", "register_post_accumulate_grad_hook"}
)
_VIEWS = {
    *("detach", "__getitem__", "select", "narrow", "view", "view_as", "reshape", "flatten", "contiguous", "t"),
    *("transpose", "squeeze", "unsqueeze", "expand", "expand_as"),
}
_WRITES = ELEMENT_WISE | {"copy_", "__setitem__", "constant_", "kaiming_uniform_", "__idiv__", "__itruediv__"}
_RECORDED = _VIEWS | CONVERSIONS | {"clone"} | _WRITES | ARITHMETIC | FACTORIES


def may_stay_deferred(func: Any, args: object, kwargs: dict[str, object], deferred_class: type) -> bool:
    name = getattr(func, "__name__", "")
    if kwargs.get("out") is not None:
        return False
    if name == "__set__":
        return getattr(func.__self__, "__name__", "") != "data"
    if name in _NEED_NO_VALUES:
        return True
    if name not in _RECORDED:
        return False
    # Other kinds of tensors must get their turn at `__torch_function__`.
    return all(type(tensor) in (deferred_class, Tensor, nn.Parameter) for tensor in tensors_in([args, kwargs]))


def tensors_in(value: object) -> list[Tensor]:
    """Unlike torch's pytrees, it also looks into slices and into subclasses of tuple and list."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, slice):
        value = [value.start, value.stop, value.step]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []
