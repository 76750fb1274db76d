"""Tables that are described but not built.

Note [Initial values by row block]
A deferred weight records what is done to it (`normal_`, `fill_`, ...) instead of doing it. Each rank replays the record
for the blocks of rows that its shard touches, at full width, from a seed that depends only on the table and the
block. So no rank holds the whole table, and every plan gives the same values.

The seed belongs to a `Stream`. A copy of a weight shares the streams of the steps recorded so far, and so gets the same
values. Its own later steps draw from a new stream, and so do either weight's once it has been overwritten.
"""

from __future__ import annotations

import inspect
import warnings
import zlib
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_shard import compat
from lightning_shard.plan.options import parse_init
from lightning_shard.plan.placement import overlap
from lightning_shard.store.memory import lazy_zeros

_BLOCK_VALUES = 1 << 18
_OVERWRITES = {"normal_", "uniform_", "fill_", "zero_", "trunc_normal_"}
_ELEMENT_WISE = _OVERWRITES | {"mul_", "div_", "add_", "sub_", "clamp_", "erfinv_"}


@dataclass(eq=False)
class Stream:
    """The random numbers of consecutive steps. The first table that needs them sets the seed."""

    seed: int | None = None


class Step(NamedTuple):
    action: str | Callable[[Tensor], Any]  # a method of Tensor, "trunc_normal_", or the user's `init`
    rows: range
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}  # noqa: RUF012
    stream: Stream = Stream(0)


@dataclass
class Recipe:
    shape: tuple[int, int]
    steps: list[Step] = field(default_factory=list)
    value: Tensor | None = None  # set once something could not be recorded
    stream: Stream = field(default_factory=Stream)  # for the steps to come
    stands_for_meta: bool = False  # the table was asked for on the meta device, and has only its module's own values

    def add(self, step: Step) -> None:
        if step.action in _OVERWRITES and len(step.rows) == self.shape[0]:
            self.steps, self.stream = [], Stream()
        self.steps.append(step._replace(stream=self.stream))
        self.stands_for_meta = False

    def copy(self) -> Recipe:
        value = None if self.value is None else self.value.clone()
        return replace(self, steps=list(self.steps), value=value, stream=Stream())

    def seeded(self, seed: int, name: str = "") -> Recipe:
        """Seed the streams that no copy of this recipe has seeded."""
        streams = dict.fromkeys(step.stream for step in self.steps if step.stream.seed is None)
        for index, stream in enumerate(streams):
            stream.seed = seed + zlib.crc32(name.encode() + b"/" * index)
        return self

    def read_into(self, target: Tensor, rows: range, cols: range) -> None:
        height = max(1, _BLOCK_VALUES // self.shape[1])
        dtype = torch.float64 if target.dtype == torch.float64 else torch.float32
        is_inference = torch.is_inference_mode_enabled()  # which, like `no_grad`, is per thread

        def fill(index: int, generator: torch.Generator | None = None) -> None:
            generator, stream = generator or torch.Generator(), None
            span = overlap(range(index * height, (index + 1) * height), range(self.shape[0]))
            with torch.inference_mode(is_inference), torch.no_grad():
                block = torch.zeros(len(span), self.shape[1], dtype=dtype, device="cpu")
                for step in self.steps:
                    if step.stream is not stream:
                        stream = step.stream
                        generator.manual_seed(((stream.seed or 0) + index) % 2**32)
                    if part := overlap(step.rows, span):
                        _replay(step, block[part.start - span.start : part.stop - span.start], generator)
                part = overlap(rows, span)
                wanted = block[part.start - span.start : part.stop - span.start, cols.start : cols.stop]
                target[part.start - rows.start : part.stop - rows.start] = wanted

        blocks = range(rows.start // height, -(-rows.stop // height))
        threads = min(torch.get_num_threads(), len(blocks))
        if threads > 1 and all(isinstance(step.action, str) or _is_stock(step.action) for step in self.steps):
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(fill, blocks))  # torch draws a tensor's random values on one thread
            return
        with torch.random.fork_rng(devices=[]):  # a function of the user's draws from the default generator
            for index in blocks:
                fill(index, torch.default_generator)

    def whole(self, dtype: torch.dtype) -> Tensor:
        if self.value is None:
            with torch.inference_mode(False):
                self.seeded(int(torch.randint(2**31, (), device="cpu")))
                value = torch.empty(self.shape, dtype=dtype, device="cpu")
            self.read_into(value, range(self.shape[0]), range(self.shape[1]))
            self.value = value
        return self.value


def _is_stock(init: Callable[..., Any]) -> bool:
    """Whether it is one of torch's random initialisers, which can be given a generator."""
    is_random = getattr(init, "func", init) in (nn.init.normal_, nn.init.uniform_, nn.init.trunc_normal_)
    return is_random and "generator" not in getattr(init, "keywords", ())


def _replay(step: Step, block: Tensor, generator: torch.Generator) -> None:
    if step.action == "trunc_normal_":
        nn.init.trunc_normal_(block, *step.args, generator=generator)  # type: ignore[misc]
    elif isinstance(step.action, str):
        random = {"generator": generator} if step.action in ("normal_", "uniform_") else {}
        getattr(block, step.action)(*step.args, **step.kwargs, **random)
    elif _is_stock(step.action):
        step.action(block, generator=generator)  # type: ignore[call-arg]
    elif isinstance(result := step.action(block), Tensor) and result.shape == block.shape:
        block.copy_(result)


class Deferred(Tensor):
    """Some rows of a table that exists only as a `Recipe`."""

    recipe: Recipe
    selection: range | int

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def of(recipe: Recipe, dtype: torch.dtype, device: torch.device, index: range | int | None = None) -> Deferred:
        index = range(recipe.shape[0]) if index is None else index
        shape = recipe.shape[1:] if isinstance(index, int) else (len(index), recipe.shape[1])
        tensor = compat.wrapper_tensor(Deferred, shape, dtype, device)
        tensor.recipe, tensor.selection = recipe, index
        return tensor

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, Deferred):
            self.recipe = value.recipe
        else:
            self.recipe = Recipe((value.shape[0], value.shape[1]), value=value.detach())
            self.selection = range(len(value))
        Tensor.data.__set__(self, Deferred.of(self.recipe, value.dtype, value.device))  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self.recipe) not in memo:  # weights that share their values still do in the copy
            memo[id(self.recipe)] = self.recipe.copy()
        twin = Deferred.of(memo[id(self.recipe)], self.dtype, self.device, self.selection)
        own = {key: value for key, value in vars(self).items() if key not in vars(twin)}
        memo[id(self)] = twin.requires_grad_(self.requires_grad)
        vars(twin).update(deepcopy(own, memo))
        return twin

    def record(self, action: str, args: Any, kwargs: Any) -> Deferred:
        rows = range(self.selection, self.selection + 1) if isinstance(self.selection, int) else self.selection
        self.recipe.add(Step(action, rows, tuple(args), {k: v for k, v in kwargs.items() if k != "generator"}))
        return self

    def _real(self) -> Tensor:
        whole = self.recipe.whole(self.dtype)
        return whole[
            self.selection if isinstance(self.selection, int) else slice(self.selection.start, self.selection.stop)
        ]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first, name = kwargs or {}, args[0], func.overloadpacket.__name__
        if isinstance(first, Deferred):
            if name in ("detach", "alias") or (name == "view" and args[1] == list(first.shape)):
                return Deferred.of(first.recipe, first.dtype, first.device, first.selection)
            if first.recipe.value is None:
                result = first._defer(name, args[1:], kwargs)
                if result is not None:
                    return result
                warnings.warn(
                    f"`{name}` on the weight of a {first.recipe.shape} table cannot be replayed block by block, so the "
                    "table is built whole in host memory. Use element-wise initialisers, or the table's `init` option.",
                    stacklevel=2,
                )
        real_args, real_kwargs = compat.tree_map_only(Deferred, Deferred._real, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        return first if result is real_args[0] else result

    def _defer(self, name: str, args: Any, kwargs: Any) -> Tensor | None:
        args = [arg.item() if type(arg) is Tensor and arg.dim() == 0 else arg for arg in args]
        if any(isinstance(arg, Tensor) for arg in args):
            return None
        if name in _ELEMENT_WISE:
            return self.record(name, args, kwargs)
        if name == "copy_":
            return self.record("fill_", args[:1], {})
        if name in ("zeros_like", "full_like") and self.selection == range(self.recipe.shape[0]):  # optimizer state
            like = Deferred.of(Recipe(self.recipe.shape), kwargs.get("dtype") or self.dtype, self.device)
            return like.record("fill_", args[:1] or [0], {})
        if name in ("_to_copy", "clone"):
            dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
            return Deferred.of(self.recipe.copy(), dtype, device, self.selection)
        if name in ("select", "slice") and isinstance(self.selection, range) and args[0] == 0 and args[3:] in ([], [1]):
            index = self.selection[args[1]] if name == "select" else self.selection[slice(*args[1:3])]
            return Deferred.of(self.recipe, self.dtype, self.device, index)
        return None


def recording_truncated_normal(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def truncated_normal(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(tensor, Deferred) and tensor.recipe.value is None:
            return tensor.record("trunc_normal_", args[:4], {})
        return stock(tensor, *args, **kwargs)

    return truncated_normal


def deferring_constructor(init: Callable[..., None]) -> Callable[..., None]:
    """The `__init__` of an Embedding or EmbeddingBag that gets a deferred weight."""
    signature = inspect.signature(init)

    @wraps(init)
    def build(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        if given.get("_weight") is not None:
            init(*args, **kwargs)
            return
        recipe = Recipe((int(given["num_embeddings"]), int(given["embedding_dim"])))
        given["_weight"] = Deferred.of(recipe, given.get("dtype") or torch.get_default_dtype(), torch.device("cpu"))
        init(*bound.args, **bound.kwargs)
        given["self"].reset_parameters()
        recipe.stands_for_meta = str(given.get("device")) == "meta"

    return build


def deferring_keyed_memory(allocate: Callable[..., None]) -> Callable[..., None]:
    """The `_allocate` of a keyed module that gets a deferred weight."""

    def build(module: Any, device: torch.device, dtype: torch.dtype) -> None:
        allocate(module, torch.device("meta"), dtype)
        recipe, cpu = Recipe((module.capacity, module.embedding_dim)), torch.device("cpu")
        module.weight = nn.Parameter(Deferred.of(recipe, dtype, cpu))
        module._buffers.update({name: lazy_zeros(x.shape, x.dtype, cpu) for name, x in module._buffers.items()})

    return build


def swap_data(parameter: Tensor, value: Tensor) -> None:
    """Give a meta or deferred parameter other data, where assigning to `.data` cannot. The object stays the same."""
    attributes = {k: v for k, v in vars(parameter).items() if k not in ("recipe", "selection", "_is_param")}
    with compat.rehooking_in_backward(parameter):
        torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))
        vars(parameter).update(attributes)


def recipe_of(module: nn.Embedding | nn.EmbeddingBag) -> Recipe | None:
    """How to build a meta or deferred table, or None if it has values. Call it under `recording_initializers`."""
    weight = module.weight
    if weight.is_meta and not isinstance(weight, Deferred):
        swap_data(weight, Deferred.of(Recipe((weight.shape[0], weight.shape[1])), weight.dtype, torch.device("cpu")))
        module.reset_parameters()
        weight.recipe.stands_for_meta = True  # type: ignore[attr-defined]
    if isinstance(weight, Deferred) and weight.recipe.value is not None:
        swap_data(weight, weight.recipe.value.to(weight.dtype))
    return weight.recipe if isinstance(weight, Deferred) else None


def initializer(init: str | Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """The function that fills a block of rows in place, for a value of `TableOptions.init`."""
    if callable(init):
        return init
    name, arguments = parse_init(init)
    return partial(getattr(nn.init, f"{name}_"), **arguments)


def recipe_from(init: Callable[[Tensor], Any], shape: tuple[int, int], padding_idx: int | None) -> Recipe:
    """The recipe for a table's `init` option."""
    recipe = Recipe(shape)
    if getattr(getattr(init, "func", init), "__name__", "").startswith(("xavier", "kaiming")):
        init(Deferred.of(recipe, torch.float32, torch.device("cpu")))  # these read the whole table's shape
    else:
        recipe.add(Step(init, range(shape[0])))
    if padding_idx is not None:
        recipe.add(Step("zero_", range(padding_idx, padding_idx + 1)))
    return recipe


def materialize(model: nn.Module, tables: Collection[Any] = ()) -> None:
    """Build whatever is still meta or deferred, on CPU, apart from the modules in `tables`."""
    weights = {id(table.weight) for table in tables}
    for name, module in reversed(list(model.named_modules())):  # a parent may reset its children's parameters
        if module in tables:
            continue
        if isinstance(weight := module._parameters.get("weight"), Deferred) and id(weight) not in weights:
            swap_data(weight, weight.recipe.whole(weight.dtype).to(weight.dtype))
            for key, buffer in module.named_buffers(recurse=False):  # a keyed table's
                if buffer.is_meta:
                    setattr(module, key, torch.zeros_like(buffer, device="cpu"))
        parameters = [parameter for parameter in module.parameters(recurse=False) if parameter.is_meta]
        buffers = [key for key, buffer in module.named_buffers(recurse=False) if buffer.is_meta]
        if not parameters and not buffers:
            continue
        reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        if reset is None:
            raise ValueError(
                f"Module '{name}' has tensors on the meta device and no `reset_parameters` to initialise them. "
                "Build it on a real device; only the tables need to be meta."
            )
        for parameter in parameters:
            swap_data(parameter, torch.empty_like(parameter, device="cpu"))
        for key in buffers:
            setattr(module, key, torch.zeros_like(getattr(module, key), device="cpu"))
        tied = {key: x for key, x in module._parameters.items() if x is not None and id(x) in weights}
        module._parameters.update({key: nn.Parameter(torch.empty(x.shape, device="meta")) for key, x in tied.items()})
        try:
            reset()  # a tied layer takes the table's values, and not the table its
        finally:
            module._parameters.update(tied)


def restore(parameter: Tensor, recipe: Recipe) -> None:
    """Make a parameter deferred again."""
    swap_data(parameter, Deferred.of(recipe, parameter.dtype, torch.device("cpu")))
