"""The torch functions that may run on a deferred tensor without building it. See Note [Recorded or ordinary]."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from lightning_shard.deferred.recipes import ELEMENT_WISE

_NEED_NO_VALUES = {
    *("__get__", "__set__", "__delete__", "__len__", "__dir__", "size", "dim", "ndimension", "numel", "nelement"),
    *("stride", "storage_offset", "element_size", "get_device", "dim_order", "is_contiguous", "is_floating_point"),
    *("is_complex", "is_signed", "is_conj", "is_neg", "is_inference", "is_same_size", "result_type", "has_names"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook"),
    *("_is_view", "_has_compatible_shallow_copy_type"),
}
_VIEWS = {
    *("detach", "__getitem__", "select", "narrow", "view", "view_as", "reshape", "flatten", "contiguous", "t"),
    *("transpose", "squeeze", "unsqueeze", "expand", "expand_as"),
}
_COPIES = {"clone", "to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type", "type_as"}
_WRITES = ELEMENT_WISE | {"copy_", "__setitem__", "constant_", "kaiming_uniform_", "__idiv__", "__itruediv__"}
ARITHMETIC = {"mul", "div", "add", "sub"}
CONSTANTS_LIKE = {"empty_like": 0, "zeros_like": 0, "ones_like": 1, "full_like": None}
FACTORIES = {*CONSTANTS_LIKE, "rand_like", "randn_like", "new_empty", "new_zeros", "new_ones", "new_full"}
_MAY_STAY_DEFERRED = _NEED_NO_VALUES | _VIEWS | _COPIES | _WRITES | ARITHMETIC | FACTORIES


def may_stay_deferred(func: Any, args: Any, kwargs: dict[str, Any], deferred_class: type) -> bool:
    name = getattr(func, "__name__", "")
    if name not in _MAY_STAY_DEFERRED or kwargs.get("out") is not None:
        return False
    if name == "__set__":
        return getattr(func.__self__, "__name__", "") != "data"
    if name in _NEED_NO_VALUES:
        return True
    # Other kinds of tensors must get their turn at `__torch_function__`.
    return all(type(tensor) in (deferred_class, Tensor, nn.Parameter) for tensor in tensors_in([args, kwargs]))


def as_number(value: Any) -> Any:
    is_number = type(value) is Tensor and value.dim() == 0 and not (value.requires_grad or value.is_meta)
    return value.item() if is_number else value


def tensors_in(value: Any) -> list[Tensor]:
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
