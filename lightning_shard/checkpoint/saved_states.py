"""Finding each parameter's optimizer state in the checkpoint of a model that has since changed.

Note [State without names]
A directory names the parameters of each optimizer. An ordinary checkpoint, and most wrappers, only number them. Their
names are then worked out from the state's shapes, on the one assumption that torch's own loading makes: that the old
run listed its parameters in the order that this one does. A parameter that could have more than one number gets none.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_shard.checkpoint.contents import IN_BACKWARD
from lightning_shard.checkpoint.files import Saved, identity
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim import wrappers
from lightning_shard.optim.adapter import OptimizerAdapter

State = Mapping[str, Any]  # one optimizer's, for one parameter


class Candidate(NamedTuple):
    """A tensor of the checkpoint that a group may have held."""

    key: str
    shape: tuple[int, ...]
    is_certain: bool


def saved_states(
    saved: Saved,
    sharded: ShardedModel,
    optimizers: Sequence[Optimizer],
    adapters: Sequence[OptimizerAdapter],
    old_keys: Mapping[Tensor, str],
    buffers: Collection[str],
) -> dict[Tensor, list[State] | None]:
    """Each loaded parameter's state in every saved optimizer that has some. None if it cannot be identified.

    `old_keys` has those parameters' keys in the checkpoint, and `buffers` the keys that are known to be no parameter's.
    """
    firsts: dict[Any, str] = {}
    first_key = {key: firsts.setdefault(identity(value), key) for key, value in saved.state.items()}  # of tied ones
    old_keys = {parameter: first_key[key] for parameter, key in old_keys.items()}
    named, unnamed = _split_by_naming(saved, optimizers, old_keys)
    unsure: set[str] = set()
    if unnamed:
        taken = {first_key.get(key) for key, _ in named}.union(buffers)
        shapes = {k: tuple(x.shape) for k in firsts.values() if k not in taken and _is_trainable(x := saved.state[k])}
        order = {parameter: index for index, parameter in enumerate(sharded.model.parameters())}
        leaves = [leaf for optimizer in optimizers for leaf in wrappers.leaves_of(optimizer)]
        groups = [[p for p in group["params"] if old_keys.get(p) in shapes] for x in leaves for group in x.param_groups]
        trained = {old_keys.get(p) for adapter in adapters for p in wrappers.parameters_of(adapter.optimizer)}
        for index, states in enumerate(unnamed):
            pairing = None
            if len(groups) == len(unnamed):  # so this group probably is the one that it was
                places = [order[parameter] for parameter in groups[index]]
                certain = list(dict.fromkeys(old_keys[parameter] for parameter in groups[index]))
                others = [key for key in shapes if key not in trained]
                pairing = pair_up(states, _candidates(shapes, certain, others, places == sorted(places)))
            if pairing is None:
                pairing = pair_up(states, _candidates(shapes, [], list(shapes), True))
            named += [(key, states[place]) for key, place in (pairing or {}).items() if place is not None]
            unsure.update(shapes if pairing is None else [key for key, place in pairing.items() if place is None])
    by_key: dict[str | None, list[State]] = {}
    for key, state in named:
        by_key.setdefault(first_key.get(key), []).extend([state] if state else [])
    return {p: by_key.get(key, None if key in unsure else []) for p, key in old_keys.items()}


def _is_trainable(value: Any) -> bool:
    return hasattr(value, "shape") and (value.dtype.is_floating_point or value.dtype.is_complex)


def _split_by_naming(
    saved: Saved, optimizers: Sequence[Optimizer], old_keys: Mapping[Tensor, str]
) -> tuple[list[tuple[str, State]], list[list[State]]]:
    """The states whose parameters have a name, with it; and for each group of the others, its states in order."""
    named: list[tuple[str, State]] = []
    unnamed: list[list[State]] = []
    # A wrapper like TorchRec's has names of its own, which need not be the model's.
    own_names = [names for x in optimizers if isinstance(names := getattr(x, "params", None), Mapping)]
    aliases = {name: old_keys[p] for names in own_names for name, p in names.items() if p in old_keys}
    for index, whole in enumerate(saved.contents.get("optimizer_states", ())):
        for leaf in _state_dicts(whole):
            states, groups = leaf["state"], leaf.get("param_groups", ())
            if any(isinstance(key, str) for key in states):
                named += [(key if key in saved.state else aliases.get(key, key), x) for key, x in states.items()]
                continue
            numbers = [number for group in groups for number in group["params"]]
            names = saved.parameters[index] if leaf is whole and index < len(saved.parameters) else []
            names = names or [name for group in groups for name in group.get("param_names", ())]
            if len(names) == len(numbers) and any(name in saved.state for name in names):
                named += [(name, states.get(number, {})) for name, number in zip(names, numbers, strict=True)]
            else:
                unnamed += [[states.get(number, {}) for number in group["params"]] for group in groups]
    for table, leaves in saved.contents.get(IN_BACKWARD, {}).items():
        named += [(f"{table}.weight", state) for leaf in leaves for state in leaf["state"].values()]
    return named, unnamed


def _state_dicts(value: Any) -> Iterator[Mapping[str, Any]]:
    """Those of the optimizers that a wrapper's state dict is made of, or an ordinary optimizer's own."""
    if isinstance(value, Mapping) and isinstance(value.get("state"), Mapping):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _state_dicts(inner)


def _candidates(
    shapes: Mapping[str, tuple[int, ...]], certain: list[str], others: list[str], in_model_order: bool
) -> list[Candidate]:
    """In the order that the group would have had them. In an order of the user's, `others` may have been anywhere."""
    known, possible = set(certain), {*certain, *others}
    if in_model_order:
        keys = [key for key in shapes if key in possible]
    else:
        keys = [*others, *(key for next_certain in certain for key in (next_certain, *others))]
    return [Candidate(key, shapes[key], key in known) for key in keys]


def pair_up(states: Sequence[State], candidates: Sequence[Candidate]) -> dict[str, int | None] | None:
    """Give every state a candidate of its shape, keeping their order, and leaving out none that is certain.

    Returns the state's index for each candidate that can get one, or None for a candidate on which the ways to do so
    disagree. Returns None if there is no way.
    """
    shapes = [{tuple(x.shape) for x in state.values() if getattr(x, "shape", ())} for state in states]

    def reach(candidates: Sequence[Candidate], shapes: Sequence[set[tuple[int, ...]]]) -> list[set[int]]:
        """For each count of candidates, how many states they can have taken."""
        counts = [{0}]
        for _, shape, is_certain in candidates:
            taken = {count + 1 for count in counts[-1] if count < len(shapes) and _fits(shapes[count], shape)}
            counts.append(taken if is_certain else taken | counts[-1])
        return counts

    before, after = reach(candidates, shapes), reach(candidates[::-1], shapes[::-1])[::-1]
    if len(states) not in before[-1]:
        return None
    pairing: dict[str, int | None] = {}
    for index, (key, shape, is_certain) in enumerate(candidates):
        rest = {len(states) - count for count in after[index + 1]}  # where the later candidates can begin
        places = [count for count in before[index] if count + 1 in rest and _fits(shapes[count], shape)]
        if places:
            may_be_left_out = not is_certain and not before[index].isdisjoint(rest)
            pairing[key] = None if len(places) > 1 or may_be_left_out or key in pairing else places[0]
    return pairing


def _fits(arrays: set[tuple[int, ...]], shape: tuple[int, ...]) -> bool:
    """State has a value for each element or for each row, or is factored, as Adafactor's is."""
    return arrays <= {shape, shape[:1]} or arrays == {(*shape[:-1], 1), (*shape[:-2], 1, *shape[-1:])}
