"""Starting a new run from an old checkpoint's weights, by name.

Note [Old values go over new ones]
A warm start runs once the tables have their places and their usual initial values, and the optimizers their first
state. It then overwrites, shard by shard, whatever the checkpoint has. So new rows, tables and layers are exactly those
of a run without it, and it allocates nothing that training would not.
"""

from __future__ import annotations

import difflib
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard.checkpoint import contents
from lightning_shard.checkpoint.files import Saved, blocks, identity
from lightning_shard.checkpoint.reader import StoredTensor
from lightning_shard.checkpoint.saved_states import saved_states
from lightning_shard.checkpoint.warm_optimizers import Grown, load_states
from lightning_shard.keyed.resizing import CANDIDATES, SCALARS, read_rows
from lightning_shard.keyed.table import KeyedTable
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.store.table import table_of

Renames = Mapping[str, str | None]  # old name -> new name, of a module or a tensor. None leaves it out
_BOOKKEEPING = ("slot_keys", "last_used", "uses", *CANDIDATES, *SCALARS)


@dataclass
class _Entry:
    """One tensor of the new model, under all its names."""

    keys: list[str]
    present: Any  # in the model's state dict: a table's is its parameter
    shape: tuple[int, ...] | None  # the whole one. None for extra state
    source: str | None = None  # its key in the checkpoint


def warm_start(
    saved: Saved,
    sharded: ShardedModel,
    rename: Renames,
    optimizers: Sequence[Optimizer],
    adapters: Sequence[OptimizerAdapter],
) -> list[str]:
    """Every rank calls it. Returns the report's lines. The state of `adapters` is loaded too."""
    own = sharded.model.state_dict(keep_vars=True)
    keyed = [table for table in sharded.tables.values() if isinstance(table, KeyedTable)]
    bookkeeping = {key for table in keyed for name in _BOOKKEEPING for key in table.keys_of(name)}
    entries, sources = _entries(sharded, own, bookkeeping), _sources(saved.state, {*own, *bookkeeping}, rename)
    state, used = OrderedDict[str, Any](), set()
    for entry in entries:
        if not (found := [sources[key] for key in entry.keys if key in sources]):
            continue
        entry.source, table = found[0], table_of(entry.present) if isinstance(entry.present, Tensor) else None
        _check(entry, found, saved.state, isinstance(table, KeyedTable))
        used.update(found)
        value = saved.state[entry.source]
        if isinstance(table, KeyedTable):  # which fits the saved keys to its capacity itself
            for name in ("weight", *_BOOKKEEPING):
                old = entry.source.removesuffix("weight") + name
                if rename.get(old, old) is not None and (array := saved.state.get(old)) is not None:
                    state[table.keys_of(name)[0]] = contents.load_tensors(array) if name in SCALARS else array
        elif table is not None:
            state[entry.keys[0]] = Grown(value, torch.Size((table.rows, table.cols)))
        else:
            state[entry.keys[0]] = _fitted(entry, value)
    if not used:
        raise ValueError(
            f"No name in the checkpoint is in the model: it has {_some(saved.state)}, and the model {_some(own)}. "
            "Map the old names to the new ones with `rename`."
        )
    state._metadata = getattr(own, "_metadata", None)  # type: ignore[attr-defined]
    sharded.model.load_state_dict(state, strict=False)
    sharded.forget_updates()

    old_keys: dict[Tensor, str] = {
        x.present: x.source for x in entries if x.source and isinstance(x.present, torch.nn.Parameter)
    }
    notes: dict[Tensor, str] = {}
    if adapters:
        buffers = {old for key, old in sources.items() if not isinstance(own.get(key), torch.nn.Parameter)}
        states = saved_states(saved, sharded, optimizers, adapters, old_keys, buffers)
        notes = load_states(adapters, states, {p: tuple(saved.state[key].shape) for p, key in old_keys.items()})
    skipped = [key for key in saved.state if key not in used and not _is_bookkeeping(key, saved.state)]
    return _report(entries, saved.state, notes, skipped)


def _entries(sharded: ShardedModel, own: Mapping[str, Any], bookkeeping: set[str]) -> list[_Entry]:
    tables = {key: table for table in sharded.tables.values() for key in table.keys}
    entries: dict[int, _Entry] = {}
    for key, value in own.items():
        if key in bookkeeping:
            continue
        shape = tuple(value.shape) if isinstance(value, Tensor) and not key.endswith("_extra_state") else None
        if table := tables.get(key):
            value, shape = table.weight, (table.rows, table.cols)
        entries.setdefault(id(key if shape is None else value), _Entry([], value, shape)).keys.append(key)
    return list(entries.values())


def _is_inside(key: str, name: str) -> bool:
    return name in ("", key) or key.startswith(f"{name}.")


def _sources(saved: Iterable[str], own: set[str], rename: Renames) -> dict[str, str]:
    """For keys of the new model, their keys in the checkpoint. The longest name in `rename` that fits a key counts."""
    for old, new in rename.items():
        for name, keys, place in ((old, saved, "checkpoint"), (new, own, "model")):
            if name is not None and not any(_is_inside(key, name) for key in keys):
                modules = sorted({key.rpartition(".")[0] or key for key in keys})
                raise ValueError(
                    f"`rename` maps old names to new ones, and the {place} has no {name!r}. The nearest names there "
                    f"are {_some(difflib.get_close_matches(name, modules, cutoff=0))}."
                )
    kept: dict[str, str] = {}
    renamed: dict[str, str] = {}
    targets: dict[str, list[str]] = {}  # by the old name in `rename`
    for key in saved:
        if not (names := [old for old in rename if _is_inside(key, old)]):
            kept[key] = key
        elif (new := rename[old := max(names, key=len)]) is not None:
            target = ".".join(filter(None, [new, key.removeprefix(old).removeprefix(".")]))
            if renamed.setdefault(target, key) != key:
                raise ValueError(f"`rename` gives both '{renamed[target]}' and '{key}' the name '{target}'.")
            targets.setdefault(old, []).append(target)
    for old, made in targets.items():
        if own.isdisjoint(made):
            raise ValueError(
                f"`rename` turns {old!r} into {_some(made)}, which the model lacks. Map a module to a module with "
                "the same tensors, or a tensor to a tensor."
            )
    return {key: old for key, old in (kept | renamed).items() if key in own}


def _is_bookkeeping(key: str, state: Mapping[str, Any]) -> bool:
    module, _, name = key.rpartition(".")
    return name in _BOOKKEEPING and f"{module}.slot_keys" in state


def _check(entry: _Entry, found: list[str], state: Mapping[str, Any], is_keyed: bool) -> None:
    key, old = entry.keys[0], found[0]
    advice = f"To start it fresh, pass rename={{{old.removesuffix('.weight')!r}: None}} to WarmStart."
    if entry.shape is None:
        return
    if not isinstance(value := state[old], Tensor | StoredTensor):
        raise ValueError(f"'{key}' is a tensor in the model and not in the checkpoint. {advice}")
    if is_keyed != (old.endswith(".weight") and f"{old.removesuffix('weight')}slot_keys" in state):
        places = ("model", "checkpoint") if is_keyed else ("checkpoint", "model")
        raise ValueError(f"'{key}' is a keyed table's in the {places[0]} and not in the {places[1]}. {advice}")
    shapes = f"'{key}' has shape {entry.shape} in the model and {tuple(value.shape)} in the checkpoint"
    if len(value.shape) != len(entry.shape) or value.shape[1:] != entry.shape[1:]:
        raise ValueError(f"{shapes}. A warm start can add rows, but cannot change their width. {advice}")
    if value.shape[:1] > entry.shape[:1] and not is_keyed:
        raise ValueError(f"{shapes}. A warm start can add rows, but cannot tell which to drop. {advice}")
    for other in found[1:]:
        if not _are_equal(value, state[other]):
            raise ValueError(
                f"'{old}' and '{other}' differ in the checkpoint, and are one tied tensor in the model. Leave one "
                f"out: pass rename={{{other!r}: None}} to WarmStart."
            )


def _are_equal(first: Any, second: Any) -> bool:
    if identity(first) == identity(second):
        return True
    if first.shape != second.shape:
        return False
    if len(first.shape) != 2:
        return torch.equal(contents.load_tensors(first), contents.load_tensors(second))
    return all(torch.equal(read_rows(first, rows), read_rows(second, rows)) for rows in blocks(first))


def _fitted(entry: _Entry, saved: Any) -> Any:
    """The value to load into what is not a sharded table. An output layer or its bias may grow with a vocabulary."""
    value = contents.load_tensors(saved)
    if entry.shape is None or value.shape == entry.shape:
        return value
    return torch.cat([value.to(entry.present), entry.present.detach()[len(value) :]])


def _some(keys: Iterable[str]) -> str:
    names = list(keys)
    return ", ".join(map(repr, names[:3])) + (", ..." if len(names) > 3 else "")


def _report(
    entries: list[_Entry], state: Mapping[str, Any], notes: Mapping[Tensor, str], skipped: list[str]
) -> list[str]:
    """A line for each module, or for each of its tensors if they fared differently."""
    outcomes: dict[str, tuple[str, str | None]] = {}  # what happened to the tensor, and to its optimizer state
    for entry in entries:
        key, text = entry.keys[0], "new, starts fresh"
        if entry.source is not None:
            module, _, name = entry.source.rpartition(".")
            old_name = module if module and key.endswith(f".{name}") else entry.source
            text = "loaded" if entry.source in entry.keys else f"loaded from {old_name}"
            if entry.shape and (rows := state[entry.source].shape[0]) != entry.shape[0]:
                unit = "slots" if f"{module}.slot_keys" in state else "rows"
                text += f", {'grown' if rows < entry.shape[0] else 'shrunk'} from {rows:,} to {entry.shape[0]:,} {unit}"
        outcomes[key] = text, notes.get(entry.present) if entry.source and isinstance(entry.present, Tensor) else None
    lines = [*_by_module(outcomes), *_by_module(dict.fromkeys(skipped, ("only in the checkpoint, skipped", None)))]
    width = max(len(name) for name, _ in lines)
    return [f"{name:<{width}}  {text}" for name, text in lines]


def _by_module(outcomes: Mapping[str, tuple[str, str | None]]) -> list[tuple[str, str]]:
    modules: dict[str, list[str]] = {}
    for key in outcomes:
        modules.setdefault(key.rpartition(".")[0] or key, []).append(key)
    lines = []
    for module, keys in modules.items():
        texts, notes = ({outcomes[key][part] for key in keys} - {None} for part in (0, 1))  # a buffer has no note
        if len(texts) == 1 and len(notes) <= 1:
            lines.append((module, "; ".join(filter(None, [*texts, *notes]))))
        else:
            lines += [(key, "; ".join(filter(None, outcomes[key]))) for key in keys]
    return lines
