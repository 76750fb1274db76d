"""Working out which parameters an optimizer's numbered states belonged to.

Note [State without names]
The strategy saves the names of every optimizer's parameters. Another strategy's checkpoint only numbers them. Their
names are then worked out from the states' shapes, on the assumption that torch's own loading makes: that the old run
listed its parameters in the order that this one does. A parameter that could have more than one number gets no state.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_shard.checkpoint.mismatches import shape_of

State = Mapping[str, Any]  # what one optimizer keeps for one parameter
Shape = tuple[int, ...]


class Candidate(NamedTuple):
    """A tensor of the checkpoint that a saved group may have held."""

    key: str
    shape: Shape
    is_certain: bool


@dataclass(frozen=True)
class PresentGroup:
    """A parameter group of this run."""

    keys: Sequence[str]  # that its parameters have in the checkpoint
    is_in_model_order: bool


def match_groups(
    saved_groups: Sequence[Sequence[State]],
    present_groups: Sequence[PresentGroup],
    shapes: Mapping[str, Shape],
    trained: Collection[str],
) -> list[tuple[str, State | None]]:
    """Each key that may own one of the saved states, with that state, or with None if it is unsure.

    `shapes` has the checkpoint's tensors that may own any, in its order. `trained` are those that this run trains.
    """
    untrained = [key for key in shapes if key not in trained]
    anywhere = [Candidate(key, shape, is_certain=False) for key, shape in shapes.items()]
    matches: list[tuple[str, State | None]] = []
    for index, states in enumerate(saved_groups):
        pairing = None
        if len(present_groups) == len(saved_groups):  # so the group probably is the one that it was
            pairing = pair_up(states, _candidates(present_groups[index], untrained, shapes))
        if pairing is None:
            pairing = pair_up(states, anywhere)
        if pairing is None:
            pairing = dict.fromkeys(shapes)
        for key, number in pairing.items():
            matches.append((key, None if number is None else states[number]))
    return matches


def _candidates(group: PresentGroup, untrained: Sequence[str], shapes: Mapping[str, Shape]) -> list[Candidate]:
    """The group's own tensors and those that this run does not train, in the order that the old group had them."""
    certain = dict.fromkeys(key for key in group.keys if key in shapes)
    if group.is_in_model_order:
        possible = {*certain, *untrained}
        keys = [key for key in shapes if key in possible]
    else:  # in an order of the user's, an untrained tensor may have been anywhere
        keys = list(untrained)
        for key in certain:
            keys += [key, *untrained]
    return [Candidate(key, shapes[key], key in certain) for key in keys]


def pair_up(states: Sequence[State], candidates: Sequence[Candidate]) -> dict[str, int | None] | None:
    """Give every state a candidate of its shape, keeping their order, and leaving out none that is certain.

    Returns the state's index for each candidate that can get one, or None for a candidate on which the ways to do so
    disagree. Returns None if there is no way.
    """
    arrays = [_array_shapes(state) for state in states]
    taken_before = _counts_taken(arrays, candidates)
    taken_after = _counts_taken(arrays[::-1], candidates[::-1])[::-1]
    if len(states) not in taken_before[-1]:
        return None

    pairing: dict[str, int | None] = {}
    for index, (key, shape, is_certain) in enumerate(candidates):
        later_starts = {len(states) - count for count in taken_after[index + 1]}
        numbers = [n for n in taken_before[index] if n + 1 in later_starts and _fits(arrays[n], shape)]
        if not numbers:
            continue
        may_be_left_out = not is_certain and not taken_before[index].isdisjoint(later_starts)
        is_unsure = len(numbers) > 1 or may_be_left_out or key in pairing
        pairing[key] = None if is_unsure else numbers[0]
    return pairing


def _counts_taken(arrays: Sequence[set[Shape]], candidates: Sequence[Candidate]) -> list[set[int]]:
    """Item i has each number of leading states that the first i candidates can have taken."""
    counts = [{0}]
    for candidate in candidates:
        earlier = counts[-1]
        taken = {count + 1 for count in earlier if count < len(arrays) and _fits(arrays[count], candidate.shape)}
        counts.append(taken if candidate.is_certain else taken | earlier)
    return counts


def fits(state: State, shape: Shape) -> bool:
    """Whether the state has a value for each element or for each row, or is factored, as Adafactor's is."""
    return _fits(_array_shapes(state), shape)


def _array_shapes(state: State) -> set[Shape]:
    return {shape_of(value) for value in state.values()} - {()}


def _fits(arrays: set[Shape], shape: Shape) -> bool:
    factors = {(*shape[:-1], 1), (*shape[:-2], 1, *shape[-1:])}
    return arrays <= {shape, shape[:1]} or arrays == factors
