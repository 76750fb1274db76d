"""Kinds of torch functions, by their names. Each kind is listed once, here or beside its only handler."""

from __future__ import annotations

from collections.abc import Callable


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Questions that need no values.
ABOUT_SHAPE = _names(
    """
    shape size numel nelement __len__ ndim dim ndimension stride is_contiguous storage_offset nbytes dim_order
    is_same_size
    """
)
ABOUT_TYPE = _names(
    """
    dtype device layout element_size itemsize is_floating_point is_complex is_signed get_device is_cuda is_cpu is_meta
    is_mps is_xpu is_xla is_sparse is_sparse_csr is_nested is_quantized is_mkldnn is_conj is_neg is_pinned is_shared
    is_inference names has_names new new_empty new_zeros new_ones new_full new_tensor result_type
    """
)
ABOUT_IDENTITY = _names("__hash__ __dir__ _version _base _is_view _cdata _has_compatible_shallow_copy_type")
ABOUT_AUTOGRAD = _names("requires_grad requires_grad_ is_leaf grad_fn register_hook retain_grad")

# A table's parameter is a real autograd leaf with the table's shape, so torch's own code answers these for it.
OF_THE_PARAMETER = (
    ABOUT_IDENTITY
    | ABOUT_AUTOGRAD
    | _names(
        """
        shape size numel ndim dim dtype device layout element_size is_floating_point is_complex is_sparse is_meta
        is_nested retains_grad output_nr register_post_accumulate_grad_hook _backward_hooks _post_accumulate_grad_hooks
        name grad_dtype backward _use_count
        """
    )
)

VIEWS = _names(
    """
    t T mT transpose permute movedim swapaxes view reshape flatten unflatten ravel squeeze unsqueeze narrow select
    expand diagonal split chunk contiguous view_as reshape_as expand_as
    """
)
RESHAPES_IN_PLACE = _names("t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ as_strided_ resize_ resize_as_")
CONVERSIONS = _names("to type type_as float double half bfloat16 long int bool cpu cuda")

POINTWISE = _names(
    """
    abs absolute acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or
    bitwise_xor ceil clamp clamp_max clamp_min clip copy copysign cos cosh div divide elu eq erf erfc erfinv exp exp2
    expm1 fill floor floor_divide fmax fmin fmod frac ge gelu greater greater_equal gt hardshrink hardtanh hypot isclose
    isfinite isinf isnan isneginf isposinf le leaky_relu lerp less less_equal log log10 log1p log2 logical_and
    logical_not logical_or logical_xor logit logsigmoid log_sigmoid lt masked_fill maximum minimum mul multiply
    nan_to_num ne neg negative not_equal pow reciprocal relu remainder round rsqrt rsub sgn sigmoid sign silu sin sinh
    softplus softshrink softsign sqrt square sub subtract tan tanh true_divide trunc where xlogy zero
    __abs__ __add__ __and__ __eq__ __floordiv__ __ge__ __gt__ __invert__ __le__ __lt__ __mod__ __mul__ __ne__ __neg__
    __or__ __pow__ __radd__ __rand__ __rdiv__ __rfloordiv__ __rmod__ __rmul__ __ror__ __rpow__ __rsub__ __rtruediv__
    __rxor__ __sub__ __truediv__ __xor__
    """
)
_IN_PLACE_OPERATORS = _names("__iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__ __iand__ __ior__ __ixor__")
POINTWISE_IN_PLACE = _IN_PLACE_OPERATORS | {f"{name}_" for name in POINTWISE}


def is_in_place(name: str) -> bool:
    """Whether the function's name says that it changes its first argument."""
    if name.endswith("__"):
        return name == "__setitem__" or name in _IN_PLACE_OPERATORS
    return name.endswith("_")


def name_of(func: Callable[..., object]) -> tuple[str, str]:
    """The function's name and "" or, for an attribute, its name and "__get__", "__set__" or "__delete__"."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return func.__self__.__name__, name  # type: ignore[attr-defined]
    return name, ""
