"""Which modules `shard_dense` makes into blocks."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

Selector = str | type[nn.Module]  # a class, or a glob for the name of a module or of its class
ShardDense = bool | tuple[Selector, ...]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def parse_shard_dense(value: object) -> ShardDense:
    if isinstance(value, bool):
        return value
    items: Collection[Any] = value if isinstance(value, list | tuple | set | frozenset) else [value]
    for item in items:
        if not isinstance(item, str) and not (isinstance(item, type) and issubclass(item, nn.Module)):
            raise TypeError(f"shard_dense takes True, False, or a list of module classes and globs, not {item!r}.")
    return tuple(sorted(items, key=str)) or False  # the ranks compare it, and a set's order varies


def choose_blocks(model: nn.Module, option: ShardDense, tables: Collection[Tensor]) -> list[nn.Module]:
    """`tables` are the tables' weights. A block may be inside another."""
    if isinstance(option, bool):
        return list(_default_blocks(model, tables)) if option else []
    chosen: list[nn.Module] = []
    for selector in option:
        matches = [module for name, module in model.named_modules() if _matches(selector, name, module)]
        if not matches:
            _refuse_unmatched(model, selector, tables)
        for module in matches:
            chosen += _callable_parts(module)
    return chosen


def _matches(selector: Selector, name: str, module: nn.Module) -> bool:
    if isinstance(selector, type):
        return isinstance(module, selector)
    if fnmatchcase(type(module).__name__, selector) and selector.isidentifier():
        return True
    # A wildcard stops at the outermost match, so that "layers.*" means each layer and not all that is inside it.
    parts = name.split(".")
    outer_names = [".".join(parts[:count]) for count in range(1, len(parts))]
    return bool(name) and fnmatchcase(name, selector) and not any(fnmatchcase(outer, selector) for outer in outer_names)


def _refuse_unmatched(model: nn.Module, selector: Selector, tables: Collection[Tensor]) -> None:
    label = repr(selector) if isinstance(selector, str) else selector.__name__
    defaults = set(_default_blocks(model, tables))
    names = [f"'{name}' ({type(module).__name__})" for name, module in model.named_modules() if module in defaults]
    raise ValueError(f"shard_dense names {label}, which matches no module. The model has {', '.join(names[:8])}.")


def _callable_parts(module: nn.Module) -> Sequence[nn.Module]:
    """FSDP2 gathers a block when it is called, so a list of layers stands for its members."""
    if _has_forward(module):
        return [module]
    return [part for child in module.children() for part in _callable_parts(child)]


def _default_blocks(parent: nn.Module, tables: Collection[Tensor]) -> Iterator[nn.Module]:
    """The members of lists of layers, and the other single layers that have a matrix.

    Modules in between are passed over, since models often use those through other methods than `forward`.
    """
    for child in parent.children():
        is_member = isinstance(parent, _CONTAINERS) and not isinstance(child, _CONTAINERS)
        if not _has_forward(child) or not (is_member or _is_single_layer(child)):
            yield from _default_blocks(child, tables)
        elif any(parameter not in tables and _is_matrix(parameter) for parameter in child.parameters()):
            yield child


def _is_single_layer(module: nn.Module) -> bool:
    """Torch's own count as one even if they have parts, whose weights `nn.MultiheadAttention` reads directly."""
    if any(isinstance(part, _CONTAINERS) for part in module.modules()):
        return False
    is_torchs = type(module).forward.__module__.startswith("torch.nn.")
    return is_torchs or next(module.children(), None) is None


def _is_matrix(parameter: Tensor) -> bool:
    return not nn.parameter.is_lazy(parameter) and parameter.dim() > 1


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
