"""The tensor that takes the place of a table's weight.

Note [Only the weight is quantized]
Modules keep their classes, so a subclass's `forward`, a tied output layer and a keyed table all run their own code. The
weight has the float table's shape and dtype, and holds only packed rows. Lookups unpack the rows that they ask for,
and products a tile at a time. Any other operator gets the whole table unpacked, for that call alone.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.plan.sizes import format_size
from lightning_shard.serving.packed_rows import sum_bags, unpack
from lightning_shard.tensors.devices import takes_cpu_path
from lightning_shard.tensors.wrappers import PackedWeight

_TILE_VALUES = 1 << 20
_MOST_UNANNOUNCED = 16 << 20  # bytes that an operator may unpack without a warning
_IDS = (torch.int64, torch.int32)


class QuantizedWeight(PackedWeight):
    """A read-only matrix. See Note [Only the weight is quantized]."""

    packed: Tensor  # [rows, bytes a row]
    bits: int
    width: int
    table_name: str
    is_transposed: bool

    @classmethod
    def of(
        cls, packed: Tensor, bits: int, width: int, dtype: torch.dtype, name: str, is_transposed: bool = False
    ) -> QuantizedWeight:
        shape = (width, len(packed)) if is_transposed else (len(packed), width)
        weight = compat.wrapper_tensor(cls, shape, dtype, packed.device)
        weight.packed, weight.bits, weight.width = packed, bits, width
        weight.table_name, weight.is_transposed = name, is_transposed
        return weight

    def like(self, packed: Tensor, dtype: torch.dtype | None = None, transpose: bool = False) -> QuantizedWeight:
        is_transposed = self.is_transposed != transpose
        return self.of(packed, self.bits, self.width, dtype or self.dtype, self.table_name, is_transposed)

    def rows(self, index: Any) -> Tensor:
        """`table[index]`, for an index into the rows alone."""
        packed = self.packed[index]
        values = unpack(packed.reshape(-1, packed.shape[-1]), self.bits, self.width)
        return values.to(self.dtype).view(*packed.shape[:-1], self.width)

    def look_up(self, ids: Tensor) -> Tensor:
        """Unlike an index, it refuses negative ids."""
        values = unpack(self.packed.index_select(0, ids.flatten()), self.bits, self.width)
        return values.to(self.dtype).view(*ids.shape, self.width)

    def distinct_rows(self, ids: Tensor, padding_idx: int | None) -> tuple[Tensor, Tensor, int | None]:
        """For a stock operator: a float table of just these rows, each id's place in it, and the place of padding."""
        if torch.compiler.is_compiling():  # a graph's shapes cannot depend on the ids' values
            distinct, places = ids.flatten(), torch.arange(ids.numel(), device=ids.device).view(ids.shape)
        else:
            distinct, places = ids.unique(return_inverse=True)
        rows = F.pad(self.look_up(distinct), (0, 0, 1, 0))  # padding comes first, so that its place is a constant
        places = places.to(ids.dtype) + 1
        if padding_idx is None:
            return rows, places, None
        return rows, places.masked_fill(ids == padding_idx % len(self), 0), 0

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """`Module.to` assigns the converted weight. Any other value is a write."""
        if not isinstance(value, _ConvertedWeight) or not self._has_layout_of(value):
            _refuse_write(self)
        elif (value.dtype, value.device) != (self.dtype, self.device) or value.packed is not self.packed:
            with compat.plain_torch_functions():
                Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
            self.packed = value.packed

    def _has_layout_of(self, other: QuantizedWeight) -> bool:
        return (other.bits, other.shape, other.is_transposed) == (self.bits, self.shape, self.is_transposed)

    # Torch's own would use this wrapper's storage, which has no memory.
    def share_memory_(self) -> QuantizedWeight:
        self.packed.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.packed.is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight(int{self.bits}, shape={tuple(self.shape)}, dtype={self.dtype})"

    # With these two, the compiler and `torch.export` find the packed rows.
    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["packed"], (self.bits, self.width, self.dtype, self.table_name, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], settings: tuple[Any, ...], *_: Any) -> QuantizedWeight:
        return QuantizedWeight.of(tensors["packed"], *settings)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with compat.plain_torch_functions():
            handler, kwargs = _HANDLERS.get(func), kwargs or {}
            result = NotImplemented if handler is None or "out" in kwargs else handler(*args, **kwargs)
            return func(*args, **kwargs) if result is NotImplemented else result

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first, name = kwargs or {}, args[0], func.overloadpacket.__name__
        if any(getattr(arg, "is_nested", False) for arg in args):
            return NotImplemented  # the nested tensor calls again with its values
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode leaves this undone
            return result
        if func.is_view and first.is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(first.is_inference()):  # a view must be of its base's kind
                return cls.__torch_dispatch__(func, types, args, kwargs)
        if isinstance(first, QuantizedWeight):
            result = first._without_unpacking(name, args[1:], kwargs)
            if result is not None:
                return result
        is_in_place = name.endswith("_") and not name.endswith("__")
        for target in compat.tree_leaves([first if is_in_place else None, kwargs.get("out")]):
            if isinstance(target, QuantizedWeight):
                _refuse_write(target)
        args, kwargs = compat.tree_map_only(QuantizedWeight, lambda weight: weight._whole(name), (args, kwargs))
        return func(*args, **kwargs)

    def _without_unpacking(self, name: str, args: Any, kwargs: Any) -> Tensor | None:
        """The operators that need no row, or only some."""
        if name in ("detach", "alias", "clone"):
            return self.like(self.packed.clone() if name == "clone" else self.packed)
        if name == "_to_copy" and (dtype := kwargs.get("dtype") or self.dtype).is_floating_point:
            return self.like(self.packed.to(kwargs.get("device") or self.device), dtype)
        if name == "copy_" and isinstance(source := args[0], QuantizedWeight):
            if self._has_layout_of(source):
                self.packed.copy_(source.packed)
                return self
        elif self.is_transposed:
            return None
        elif name == "index" and len(args[0]) == 1 and (args[0][0].dtype in _IDS or args[0][0].dim() == 1):
            return self.rows(args[0][0])
        elif name == "index_select" and args[0] == 0:
            return self.look_up(args[1].flatten())
        elif name == "embedding":  # nested ids get past `__torch_function__`, here and below
            return self.look_up(args[0])
        elif name.startswith("_embedding_bag") and "backward" not in name:
            rows, places, padding = self.distinct_rows(args[0], args[7] if len(args) > 7 and args[7] >= 0 else None)
            return getattr(torch.ops.aten, name)(
                rows, places, *args[1:7], padding_idx=-1 if padding is None else padding
            )
        elif name == "select" and args[0] == 0:
            return self.rows(args[1])
        elif name == "slice" and len(args) > 2 and args[0] == 0:
            return self.like(self.packed[slice(*args[1:])])._whole(name)
        return None

    def _whole(self, operator: str) -> Tensor:
        if (size := self.numel() * self.dtype.itemsize) > _MOST_UNANNOUNCED:
            warnings.warn(
                f"`{operator}` unpacks {format_size(size)} of the quantized table '{self.table_name}' at every call. "
                "Lookups, indexing by ids, and products with queries do not.",
                stacklevel=2,
            )
        values = self.rows(slice(None))
        return values.T if self.is_transposed else values


class _ConvertedWeight(QuantizedWeight):
    """What casting or moving a parameter gives.

    `Module.to` swaps a parameter with a result that the compiler can flatten, and torch refuses to swap one that a
    traced or exported module refers to. This class cannot be flattened, so it is assigned to `.data` instead.
    """

    @property
    def __tensor_flatten__(self) -> Any:
        raise AttributeError("__tensor_flatten__")


# So that `torch.load(weights_only=True)` opens a state dict. Building either class runs no code from the file.
torch.serialization.add_safe_globals([QuantizedWeight, _ConvertedWeight])


def _convert(method: Callable[..., Any], weight: Any, *args: Any, **kwargs: Any) -> Any:
    result = method(weight, *args, **kwargs)
    if not isinstance(weight, nn.Parameter) or not _is_table(result) or torch.compiler.is_compiling():
        return result
    if result.is_meta or weight.is_meta:  # `.data` cannot be assigned between that device and another
        return result
    return _ConvertedWeight.of(result.packed, result.bits, result.width, result.dtype, result.table_name)


def _refuse_write(weight: Any, *_: Any) -> Any:
    if isinstance(weight, QuantizedWeight):
        raise RuntimeError(
            f"Table '{weight.table_name}' is quantized and cannot be changed. Train or edit the float model, and "
            "quantize it again."
        )
    return NotImplemented


def _is_table(weight: Any, is_transposed: bool = False) -> bool:
    return isinstance(weight, QuantizedWeight) and weight.is_transposed == is_transposed


def _embedding(input: Tensor, weight: Any, max_norm: float | None = None, norm_type: float = 2.0, **_: Any) -> Any:
    if not _is_table(weight):
        return NotImplemented
    rows = weight.look_up(input)
    return rows if max_norm is None else rows.view(-1, weight.width).renorm(norm_type, 0, max_norm).view_as(rows)


def _embedding_bag(input: Tensor, weight: Any, **options: Any) -> Any:
    """`F.embedding_bag` passes all but its first two arguments on by name."""
    if not _is_table(weight):
        return NotImplemented
    if (edges := _edges_for_fused_sum(input, weight, **options)) is not None:
        weights = None if options["per_sample_weights"] is None else options["per_sample_weights"].flatten()
        sums = sum_bags(weight.packed, weight.bits, weight.width, input.flatten(), edges, weights)
        return (sums if options["mode"] == "sum" else sums.div_(edges.diff().clamp_(min=1)[:, None])).to(weight.dtype)
    rows, places, options["padding_idx"] = weight.distinct_rows(input, options["padding_idx"])
    return F.embedding_bag(places, rows, **options)


def _edges_for_fused_sum(ids: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
    """None if the fused operator cannot make these bags, or if an argument is one for torch to refuse."""
    if torch.compiler.is_compiling():  # the checks below read values, which a graph cannot branch on
        return None
    offsets, weights, mode = options["offsets"], options["per_sample_weights"], options["mode"]
    is_plain = mode in ("sum", "mean") and options["padding_idx"] is None and options["max_norm"] is None
    if not (is_plain and takes_cpu_path(weight) and ids.dtype in _IDS and ids.numel() and weight.itemsize <= 4):
        return None
    if weights is not None and (mode != "sum" or weights.shape != ids.shape or weights.requires_grad):
        return None
    least, most = ids.aminmax()
    if least < 0 or most >= len(weight):
        return None
    if ids.dim() == 2 and offsets is None:
        return torch.arange(0, ids.numel() + 1, ids.shape[1], dtype=ids.dtype, device=ids.device)
    if ids.dim() != 1 or offsets is None or offsets.dim() != 1 or offsets.dtype not in _IDS or not len(offsets):
        return None
    edges = offsets if options["include_last_offset"] else F.pad(offsets, (0, 1), value=len(ids))
    return edges.to(ids.dtype) if edges[0] == 0 and edges[-1] == len(ids) and (edges.diff() >= 0).all() else None


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    if not _is_table(weight) or not len(weight) or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    height, scores = max(1, _TILE_VALUES // weight.width), None
    for start in range(0, len(weight), height):
        tile = slice(start, start + height)
        part = F.linear(input, weight.rows(tile), None if bias is None else bias[tile])
        scores = part.new_empty(*part.shape[:-1], len(weight)) if scores is None else scores
        scores[..., tile] = part
    return scores


def _matmul(input: Any, other: Any) -> Any:
    if _is_table(other, is_transposed=True):
        return _linear(input, _transpose(other))
    if _is_table(input) and len(input) and isinstance(other, Tensor) and other.dim():
        return _linear(other, input) if other.dim() == 1 else _linear(other.mT, input).mT
    return NotImplemented


def _transpose(input: QuantizedWeight, dim0: int = 0, dim1: int = 1) -> Any:
    return input.like(input.packed, transpose=True) if {dim0, dim1} in ({0, 1}, {-1, -2}) else NotImplemented


def _slice_of_rows(weight: Any, index: Any) -> Any:
    return weight.like(weight.packed[index]) if _is_table(weight) and isinstance(index, slice) else NotImplemented


_CONVERSIONS = (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16)
_HANDLERS: dict[Any, Callable[..., Any]] = {
    F.embedding: _embedding,
    F.embedding_bag: _embedding_bag,
    F.linear: _linear,
    Tensor.__getitem__: _slice_of_rows,
    Tensor.numpy: lambda weight, **options: weight._whole("numpy").numpy(**options),
    Tensor.tolist: lambda weight: weight._whole("tolist").tolist(),
    Tensor.__setitem__: _refuse_write,
    **{method: partial(_convert, method) for method in _CONVERSIONS},
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul),
    **dict.fromkeys([torch.t, Tensor.t, torch.transpose, Tensor.transpose], _transpose),
    **dict.fromkeys([Tensor.T.__get__, Tensor.mT.__get__], _transpose),  # type: ignore[attr-defined]
}
