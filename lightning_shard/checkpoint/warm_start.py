"""Starting a new run from an old checkpoint's weights, by name.

Note [A warm start overwrites initial values]
A warm start runs once the tables have their places and their usual initial values, and the optimizers their first
state. It then overwrites, shard by shard, whatever the checkpoint has. So new rows, tables and layers are exactly those
of a run without it, and it allocates nothing that training would not.
"""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_shard.checkpoint import contents, warm_pretrained
from lightning_shard.checkpoint.files import Saved, blocks, identity
from lightning_shard.checkpoint.mismatches import shape_of
from lightning_shard.checkpoint.reader import StoredTensor
from lightning_shard.checkpoint.saved_states import SavedStates
from lightning_shard.checkpoint.saved_table import BOOKKEEPING, SavedTable, is_bookkeeping
from lightning_shard.checkpoint.warm_dense import copy_dense
from lightning_shard.checkpoint.warm_optimizers import Grown, OldParameter, load_states
from lightning_shard.checkpoint.warm_renaming import Renames, first_few, is_left_out, module_of, old_keys_for
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.wrappers import parameters_of
from lightning_shard.store.source import read_rows
from lightning_shard.store.table import Table

_MOST_LINES = 30  # of the report on a pretrained model, beyond which it lists only what is special


@dataclass
class _Entry:
    """One entry of the new model's state dict, under all its keys. A tied tensor has several."""

    tensor: Tensor | None  # None for a module's extra state
    table: Table | None
    keys: list[str] = field(default_factory=list)
    old_keys: list[str] = field(default_factory=list)  # in the checkpoint. The first is the one that is loaded


class _Outcome(NamedTuple):
    """What happened to one tensor."""

    values: str
    optimizer_state: str | None = None  # None for a buffer, or if the optimizer keeps no state


def warm_start(
    saved: Saved,
    sharded: ShardedModel,
    rename: Renames,
    optimizers: Sequence[Optimizer],
    adapters: Sequence[OptimizerAdapter],
) -> list[str]:
    """Every rank calls it. Loads the weights, and the state of `adapters`. Returns the report's lines."""
    model_state = sharded.model.state_dict(keep_vars=True)
    bookkeeping = _bookkeeping_keys(sharded)
    inferred = {}
    if saved.is_pretrained:
        saved = replace(saved, contents={"state_dict": warm_pretrained.in_model_form(saved.state, model_state, rename)})
        inferred = warm_pretrained.names_in_model(saved.state, sharded.model, model_state, rename)
    old_keys = old_keys_for(saved.state, {*model_state, *bookkeeping}, rename, inferred)
    entries = _entries(sharded, model_state, bookkeeping)
    for entry in entries:
        entry.old_keys = [old_keys[key] for key in entry.keys if key in old_keys]
    matched = [entry for entry in entries if entry.old_keys]
    if not matched:
        raise ValueError(
            f"No name in the checkpoint is in the model: it has {first_few(saved.state)}, and the model "
            f"{first_few(model_state)}. Map the old names to the new ones with `rename`."
        )

    for entry in matched:
        _check(entry, saved)
    used = {key for entry in matched for key in entry.old_keys}
    skipped = [key for key in saved.state if key not in used and not is_bookkeeping(key, saved.state)]
    if saved.is_pretrained:
        loaded = {entry.tensor: saved.state[entry.old_keys[0]] for entry in matched if entry.tensor is not None}
        warm_pretrained.check_sizes(sharded.model, loaded)
        warm_pretrained.check_complete(sharded.model, loaded, [key for key in skipped if not is_left_out(key, rename)])

    values: OrderedDict[str, object] = OrderedDict()
    # Without their versions, modules would take their entries for those of an older torch.
    values._metadata = getattr(model_state, "_metadata", None)  # type: ignore[attr-defined]
    for entry in matched:
        values.update(_values_for(entry, saved, rename))
    sharded.model.load_state_dict(values, strict=False)
    sharded.forget_updates()

    notes: dict[Tensor, str] = {}
    if adapters:
        buffers = {old for key, old in old_keys.items() if not isinstance(model_state.get(key), nn.Parameter)}
        notes = load_states(adapters, _old_parameters(matched, saved, optimizers, adapters, buffers))

    outcomes = {entry.keys[0]: _outcome(entry, saved, notes) for entry in entries}
    return _report(outcomes, skipped, is_brief=saved.is_pretrained)


def _bookkeeping_keys(sharded: ShardedModel) -> set[str]:
    """The keys that are loaded along with a table's rows, and are never matched by themselves."""
    tables = [table for table in sharded.tables.values() if not table.has_fixed_rows]
    return {key for table in tables for name in BOOKKEEPING for key in table.keys_of(name)}


def _entries(sharded: ShardedModel, model_state: Mapping[str, object], bookkeeping: Collection[str]) -> list[_Entry]:
    tables = {key: table for table in sharded.tables.values() for key in table.keys}
    entries: dict[int | str, _Entry] = {}  # a tensor's by its id, so that tied keys meet
    for key, value in model_state.items():
        if key in bookkeeping:
            continue
        table = tables.get(key)
        if table is not None:
            value = table.weight
        if isinstance(value, Tensor) and not key.endswith("_extra_state"):
            entry = entries.setdefault(id(value), _Entry(value, table))
        else:
            entry = entries.setdefault(key, _Entry(None, None))
        entry.keys.append(key)
    return list(entries.values())


def _check(entry: _Entry, saved: Saved) -> None:
    """Raise if the checkpoint's tensor cannot become the entry's."""
    if entry.tensor is None:
        return
    key, old_key = entry.keys[0], entry.old_keys[0]
    old = saved.state[old_key]
    advice = f"To start it fresh, pass rename={{{old_key.removesuffix('.weight')!r}: None}} to WarmStart."
    if not isinstance(old, Tensor | StoredTensor):
        raise ValueError(f"'{key}' is a tensor in the model and not in the checkpoint. {advice}")
    is_codes = old.dtype.itemsize == 1 or not (old.dtype.is_floating_point or old.dtype.is_complex)
    is_weight = isinstance(entry.tensor, nn.Parameter) and entry.tensor.is_floating_point()
    if saved.is_pretrained and is_codes and is_weight and old.dtype != entry.tensor.dtype:
        raise ValueError(
            f"'{old_key}' is quantized, as {old.dtype}, and means nothing without its scales. Use the model's folder "
            "with float weights."
        )

    is_keyed = entry.table is not None and not entry.table.has_fixed_rows
    was_keyed = SavedTable(saved.state, old_key).is_keyed
    if is_keyed and not was_keyed:
        raise ValueError(f"'{key}' is a keyed table's in the model and not in the checkpoint. {advice}")
    if was_keyed and not is_keyed:
        raise ValueError(f"'{key}' is a keyed table's in the checkpoint and not in the model. {advice}")

    shape, old_shape = shape_of(entry.tensor), shape_of(old)
    shapes = f"'{key}' has shape {shape} in the model and {old_shape} in the checkpoint"
    if len(old_shape) != len(shape) or old_shape[1:] != shape[1:]:
        raise ValueError(f"{shapes}. A warm start can add rows, but cannot change their width. {advice}")
    if old_shape[:1] > shape[:1] and not is_keyed:
        raise ValueError(f"{shapes}. A warm start can add rows, but cannot tell which to drop. {advice}")

    for other_key in entry.old_keys[1:]:
        if not _are_equal(old, saved.state[other_key]):
            raise ValueError(
                f"'{old_key}' and '{other_key}' differ in the checkpoint, and are one tied tensor in the model. Leave "
                f"one out: pass rename={{{other_key!r}: None}} to WarmStart."
            )


def _are_equal(first: Tensor | StoredTensor, second: Tensor | StoredTensor) -> bool:
    if identity(first) == identity(second):
        return True
    if first.shape != second.shape:
        return False
    if len(first.shape) != 2:
        return torch.equal(contents.load_tensors(first), contents.load_tensors(second))
    return all(torch.equal(read_rows(first, rows), read_rows(second, rows)) for rows in blocks(first))


def _values_for(entry: _Entry, saved: Saved, rename: Renames) -> dict[str, object]:
    """What `load_state_dict` gets for the entry. A table's rows stay on disk until it reads its shard."""
    key, old_key, table = entry.keys[0], entry.old_keys[0], entry.table
    if table is None:
        tensor = entry.tensor
        if tensor is None or tensor.layout != torch.strided or tensor.is_quantized:
            return {key: contents.load_tensors(saved.state[old_key])}
        # It is filled now, so that the dense part is never held twice. The module's loading hooks still see it.
        copy_dense(tensor, saved.state[old_key])
        return {key: tensor.detach()}

    old = SavedTable(saved.state, old_key)
    if table.has_fixed_rows:
        return {key: Grown(old.weight, torch.Size((table.rows, table.cols)))}
    values: dict[str, object] = {table.keys[0]: old.weight}  # the table itself fits them to its capacity
    for name, value in old.bookkeeping().items():
        if rename.get(old.prefix + name, "") is not None:
            values[table.keys_of(name)[0]] = value
    return values


def _old_parameters(
    matched: Sequence[_Entry],
    saved: Saved,
    optimizers: Sequence[Optimizer],
    adapters: Sequence[OptimizerAdapter],
    buffers: Collection[str],
) -> dict[Tensor, OldParameter]:
    old_keys: dict[Tensor, str] = {x.tensor: x.old_keys[0] for x in matched if isinstance(x.tensor, nn.Parameter)}
    states = SavedStates(saved, optimizers, old_keys)
    trained = [parameter for adapter in adapters for parameter in parameters_of(adapter.optimizer)]
    states.match_numbered(trained, buffers)
    return {parameter: OldParameter(shape_of(saved.state[key]), states.of(key)) for parameter, key in old_keys.items()}


def _outcome(entry: _Entry, saved: Saved, notes: Mapping[Tensor, str]) -> _Outcome:
    if not entry.old_keys:
        return _Outcome("new, starts fresh")
    old_key = entry.old_keys[0]
    text = "loaded"
    if old_key not in entry.keys:
        old_module, _, old_name = old_key.rpartition(".")
        is_module_renamed = old_module and entry.keys[0].endswith(f".{old_name}")
        text += f" from {old_module if is_module_renamed else old_key}"
    if entry.tensor is None:
        return _Outcome(text)

    old_shape = shape_of(saved.state[old_key])
    if old_shape != shape_of(entry.tensor):
        old_rows, rows = old_shape[0], entry.tensor.shape[0]
        change = "grown" if old_rows < rows else "shrunk"
        unit = "slots" if SavedTable(saved.state, old_key).is_keyed else "rows"
        text += f", {change} from {old_rows:,} to {rows:,} {unit}"
    return _Outcome(text, notes.get(entry.tensor))


def _report(outcomes: Mapping[str, _Outcome], skipped: Sequence[str], is_brief: bool) -> list[str]:
    """`outcomes` are by the model's keys. `skipped` are the checkpoint's keys that were not loaded."""
    left_out = dict.fromkeys(skipped, _Outcome("only in the checkpoint, skipped"))
    rows = _by_module(outcomes)
    if is_brief and len(rows) > _MOST_LINES:  # the few that did not load would be lost among them
        usual = [row for row in rows if re.fullmatch(r"loaded( from \S+)?", row[1].values)]
        rows = [row for row in rows if row not in usual[1:]]
        rows.append((f"{len(usual[1:]):,} more modules", _Outcome("loaded")))
    rows += _by_module(left_out)
    width = max(len(name) for name, _ in rows)
    return [f"{name:<{width}}  {'; '.join(filter(None, outcome))}" for name, outcome in rows]


def _by_module(outcomes: Mapping[str, _Outcome]) -> list[tuple[str, _Outcome]]:
    """A row for each module, or for each of its tensors if they fared differently."""
    modules: dict[str, dict[str, _Outcome]] = {}
    for key, outcome in outcomes.items():
        modules.setdefault(module_of(key), {})[key] = outcome
    rows = []
    for module, tensors in modules.items():
        values = {outcome.values for outcome in tensors.values()}
        states = {outcome.optimizer_state for outcome in tensors.values() if outcome.optimizer_state}
        if len(values) == 1 and len(states) <= 1:
            rows.append((module, _Outcome(*values, *states)))
        else:
            rows.extend(tensors.items())
    return rows
