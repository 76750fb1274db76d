"""The tensor that takes the place of a table's weight.

Note [Only the weight is quantized]
Modules keep their classes, so a subclass's `forward`, a tied output layer and a keyed table all run their own code. The
weight has the float table's shape and dtype, and holds only packed rows. Lookups unpack the rows that they ask for,
and products a tile at a time. Any other operator gets the whole table unpacked, for that call alone.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, TypeGuard, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.plan.sizes import format_size
from lightning_shard.serving import torchscript
from lightning_shard.serving.fused_bags import ID_DTYPES, BagOptions, fused_bags
from lightning_shard.serving.packed_rows import unpack
from lightning_shard.tensors.exported_bags import bags_without_first_row
from lightning_shard.tensors.wrappers import PackedWeight

_TILE_VALUES = 1 << 20
_MOST_UNANNOUNCED = 16 << 20  # bytes that an operator may unpack without a warning

_Attributes = tuple[int, int, torch.dtype, str, bool]  # the arguments of `QuantizedWeight.of` after the packed rows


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
        torchscript.guard_saving()
        shape = (width, len(packed)) if is_transposed else (len(packed), width)
        weight = compat.wrapper_tensor(cls, shape, dtype, packed.device)
        weight.packed = packed
        weight.bits = bits
        weight.width = width
        weight.table_name = name
        weight.is_transposed = is_transposed
        return weight

    def like(self, packed: Tensor, dtype: torch.dtype | None = None, transpose: bool = False) -> QuantizedWeight:
        is_transposed = self.is_transposed != transpose
        return self.of(packed, self.bits, self.width, dtype or self.dtype, self.table_name, is_transposed)

    def rows(self, index: int | slice | Tensor) -> Tensor:
        """`table[index]`, for an index into the rows alone."""
        packed = self.packed[index]
        values = unpack(packed.reshape(-1, packed.shape[-1]), self.bits, self.width)
        return values.to(self.dtype).view(*packed.shape[:-1], self.width)

    def look_up(self, ids: Tensor) -> Tensor:
        """[*ids.shape, width]. Unlike an index, it refuses negative ids."""
        values = unpack(self.packed.index_select(0, ids.flatten()), self.bits, self.width)
        return values.to(self.dtype).view(*ids.shape, self.width)

    def distinct_rows(self, ids: Tensor, padding_idx: int | None) -> tuple[Tensor, Tensor, int | None]:
        """For a stock operator: a float table of just these rows, each id's place in it, and the place of padding."""
        if torch.compiler.is_compiling():  # a graph's shapes cannot depend on the ids' values
            distinct = ids.flatten()
            places = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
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
    def __tensor_flatten__(self) -> tuple[list[str], _Attributes]:
        return ["packed"], (self.bits, self.width, self.dtype, self.table_name, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], attributes: _Attributes, *_: object) -> QuantizedWeight:
        return QuantizedWeight.of(tensors["packed"], *attributes)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        with compat.plain_torch_functions():
            handler = _HANDLERS.get(func)
            if handler is not None and "out" not in kwargs:
                result = handler(*args, **kwargs)
                if result is not None:
                    return result
            return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        first = args[0]
        name = func.overloadpacket.__name__
        if any(getattr(arg, "is_nested", False) for arg in args):
            return NotImplemented  # the nested tensor calls again with its values
        result = func.decompose(*args, **kwargs)  # in inference mode, torch has not done so yet
        if result is not NotImplemented:
            return result
        if func.is_view and first.is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(first.is_inference()):  # a view must be of its base's kind
                return cls.__torch_dispatch__(func, types, args, kwargs)
        if isinstance(first, QuantizedWeight):
            result = first._without_rows(name, args[1:], kwargs)
            if result is None and not first.is_transposed:
                result = first._with_some_rows(name, args[1:])
            if result is not None:
                return result

        written = compat.tree_leaves([kwargs.get("out")])
        if name.endswith("_") and not name.endswith("__"):  # an operator that works in place
            written += compat.tree_leaves([first])
        for target in written:
            if isinstance(target, QuantizedWeight):
                _refuse_write(target)
        args, kwargs = compat.tree_map_only(QuantizedWeight, lambda weight: weight._whole(name), (args, kwargs))
        return func(*args, **kwargs)

    def _without_rows(self, operator: str, args: Sequence[object], kwargs: Mapping[str, Any]) -> Tensor | None:
        """The result of an operator that leaves all the rows packed. None for any other."""
        if operator in ("detach", "alias"):
            return self.like(self.packed)
        if operator == "clone":
            return self.like(self.packed.clone())
        if operator == "_to_copy":
            dtype = kwargs.get("dtype") or self.dtype
            if dtype.is_floating_point:
                return self.like(self.packed.to(kwargs.get("device") or self.device), dtype)
        if operator == "copy_" and isinstance(args[0], QuantizedWeight) and self._has_layout_of(args[0]):
            self.packed.copy_(args[0].packed)
            return self
        return None

    def _with_some_rows(self, operator: str, args: Sequence[Any]) -> object:
        """The result of an operator that needs only some rows unpacked. None for any other."""
        if operator == "index" and len(args[0]) == 1:
            (index,) = args[0]
            if index.dtype in ID_DTYPES or index.dim() == 1:  # ids, or a mask over the rows
                return self.rows(index)
        if operator == "index_select" and args[0] == 0:
            return self.look_up(args[1].flatten())
        if operator == "select" and args[0] == 0:
            return self.rows(args[1])
        if operator == "slice" and len(args) > 2 and args[0] == 0:
            return self.like(self.packed[slice(*args[1:])])._whole(operator)

        # Nested ids get past `__torch_function__`, and arrive as these two.
        if operator == "embedding":
            return self.look_up(args[0])
        if operator.startswith("_embedding_bag") and "backward" not in operator:
            ids, options = args[0], args[1:7]
            has_padding = len(args) > 7 and args[7] >= 0  # these operators take -1 for none
            rows, places, padding = self.distinct_rows(ids, args[7] if has_padding else None)
            return getattr(torch.ops.aten, operator)(rows, places, *options, padding_idx=padding if has_padding else -1)
        return None

    def _whole(self, operator: str) -> Tensor:
        size = self.numel() * self.dtype.itemsize
        if size > _MOST_UNANNOUNCED:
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
    def __tensor_flatten__(self) -> NoReturn:
        raise AttributeError("__tensor_flatten__")


# So that `torch.load(weights_only=True)` opens a state dict. Building either class runs no code from the file.
torch.serialization.add_safe_globals([QuantizedWeight, _ConvertedWeight])
# A state dict that release 0.2.0 saved has the class under another name.
torch.serialization.add_safe_globals([(QuantizedWeight, "lightning_shard.nn.quantized.weight.QuantizedWeight")])


def _refuse_write(weight: QuantizedWeight) -> NoReturn:
    raise RuntimeError(
        f"Table '{weight.table_name}' is quantized and cannot be changed. Train or edit the float model, and "
        "quantize it again."
    )


def _is_table(weight: object, is_transposed: bool = False) -> TypeGuard[QuantizedWeight]:
    return isinstance(weight, QuantizedWeight) and weight.is_transposed == is_transposed


# The handlers of torch functions. One that returns None leaves the call to torch, and so to `__torch_dispatch__`.


def _convert(method: Callable[..., Tensor], weight: Tensor, *args: object, **kwargs: object) -> Tensor:
    result = method(weight, *args, **kwargs)
    if not isinstance(weight, nn.Parameter) or not _is_table(result) or torch.compiler.is_compiling():
        return result
    if result.is_meta or weight.is_meta:  # `.data` cannot be assigned between that device and another
        return result
    return _ConvertedWeight.of(result.packed, result.bits, result.width, result.dtype, result.table_name)


def _set_item(target: Tensor, index: object, value: object) -> None:
    if isinstance(target, QuantizedWeight):
        _refuse_write(target)


def _embedding(
    input: Tensor, weight: Tensor, max_norm: float | None = None, norm_type: float = 2.0, **_: object
) -> Tensor | None:
    if not _is_table(weight):
        return None
    rows = weight.look_up(input)
    if max_norm is None:
        return rows
    return rows.view(-1, weight.width).renorm(norm_type, 0, max_norm).view_as(rows)


def _embedding_bag(input: Tensor, weight: Tensor, **options: Unpack[BagOptions]) -> Tensor | None:
    if not _is_table(weight):
        return None
    if weight.itemsize <= 4:  # the fused operator sums in float32
        bags = fused_bags(weight.packed, weight.bits, weight.width, input, options)
        if bags is not None:
            return bags.to(weight.dtype)
    rows, places, padding = weight.distinct_rows(input, options["padding_idx"])
    if compat.is_exporting():
        if options["max_norm"] is not None:
            rows = rows.renorm(options["norm_type"], 0, options["max_norm"])
        offsets = options["offsets"]
        has_end = options["include_last_offset"] and offsets is not None
        return bags_without_first_row(places, rows, offsets, options["mode"], options["per_sample_weights"], has_end)
    options["padding_idx"] = padding
    return F.embedding_bag(places, rows, **options)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not _is_table(weight) or not len(weight):
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    height = max(1, _TILE_VALUES // weight.width)
    scores = None  # [*, rows]. It is made once the first tile shows its dtype, which autocast may change
    for start in range(0, len(weight), height):
        tile = slice(start, start + height)
        part = F.linear(input, weight.rows(tile), None if bias is None else bias[tile])
        if scores is None:
            scores = part.new_empty(*part.shape[:-1], len(weight))
        scores[..., tile] = part
    return scores


def _matmul(input: Tensor, other: object) -> Tensor | None:
    if _is_table(other, is_transposed=True):  # queries @ weight.T
        return _linear(input, other.like(other.packed, transpose=True))
    if not _is_table(input) or not isinstance(other, Tensor) or not other.dim():
        return None
    if other.dim() == 1:  # weight @ query
        return _linear(other, input)
    scores = _linear(other.mT, input)
    return None if scores is None else scores.mT


def _transpose(input: QuantizedWeight, dim0: int = 0, dim1: int = 1) -> Tensor | None:
    if {dim0, dim1} in ({0, 1}, {-1, -2}):
        return input.like(input.packed, transpose=True)
    return None


def _slice_of_rows(weight: Tensor, index: object) -> Tensor | None:
    if _is_table(weight) and isinstance(index, slice):
        return weight.like(weight.packed[index])
    return None


_CONVERSIONS = (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16)
_HANDLERS: dict[object, Callable[..., object]] = {
    F.embedding: _embedding,
    F.embedding_bag: _embedding_bag,
    F.linear: _linear,
    Tensor.__getitem__: _slice_of_rows,
    Tensor.numpy: lambda weight, **options: weight._whole("numpy").numpy(**options),
    Tensor.tolist: lambda weight: weight._whole("tolist").tolist(),
    Tensor.__setitem__: _set_item,
    **{method: partial(_convert, method) for method in _CONVERSIONS},
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul),
    **dict.fromkeys([torch.t, Tensor.t, torch.transpose, Tensor.transpose], _transpose),
    **dict.fromkeys([Tensor.T.__get__, Tensor.mT.__get__], _transpose),  # type: ignore[attr-defined]
}
