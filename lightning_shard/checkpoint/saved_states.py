"""Finding each parameter's optimizer state in the checkpoint of a model that has since changed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard.checkpoint.contents import IN_BACKWARD
from lightning_shard.checkpoint.files import Saved, identity
from lightning_shard.checkpoint.mismatches import shape_of
from lightning_shard.checkpoint.numbered_states import PresentGroup, State, fits, match_groups
from lightning_shard.checkpoint.optimizers import WRAPPED_GROUPS, named_parameters_of
from lightning_shard.optim import wrappers


class SavedStates:
    """All the optimizer state of a checkpoint, by the keys of its parameters in that checkpoint's state dict."""

    def __init__(self, saved: Saved, optimizers: Sequence[Optimizer], old_keys: Mapping[Tensor, str]) -> None:
        """`old_keys` has the new parameters' keys in the checkpoint, in the model's order."""
        self._saved = saved
        self._first_key = _first_keys(saved.state)
        self._old_keys = {parameter: self._first_key[key] for parameter, key in old_keys.items()}
        self._optimizers = optimizers
        self._aliases = _aliases(optimizers, old_keys)
        self._states: dict[str, list[State]] = {}
        self._named: set[str] = set()  # the parameters that an optimizer saved by name, even without state
        self._numbered_groups: list[list[State]] = []
        self._ambiguous: set[str] = set()

        for index, optimizer_state in enumerate(saved.contents.get("optimizer_states", ())):
            self._add_optimizer(index, optimizer_state)
        for table_name, state_dicts in saved.contents.get(IN_BACKWARD, {}).items():
            for state_dict in state_dicts:
                for state in state_dict["state"].values():
                    self._add(f"{table_name}.weight", state)

    def match_numbered(self, trained: Iterable[Tensor], buffers: Collection[str]) -> None:
        """Find the owners of the states that have no name. See Note [State without names].

        `trained` are the parameters of all of this run's optimizers. `buffers` are keys that are no parameter's.
        """
        if not self._numbered_groups:
            return
        shapes = {}
        for key in self._first_key.values():
            if key not in buffers and key not in self._named and _is_trainable(self._saved.state[key]):
                shapes[key] = shape_of(self._saved.state[key])
        trained_keys = {self._old_keys[parameter] for parameter in trained if parameter in self._old_keys}
        for key, state in match_groups(self._numbered_groups, self._present_groups(shapes), shapes, trained_keys):
            if state is None:
                self._ambiguous.add(key)
            else:
                self._add(key, state)

    def _present_groups(self, keys: Collection[str]) -> list[PresentGroup]:
        """This run's parameter groups, with only the parameters that have one of `keys`."""
        place_of = {parameter: place for place, parameter in enumerate(self._old_keys)}
        leaves = [leaf for optimizer in self._optimizers for leaf in wrappers.leaves_of(optimizer)]
        groups = []
        for leaf in leaves:
            for group in leaf.param_groups:
                parameters = [parameter for parameter in group["params"] if self._old_keys.get(parameter) in keys]
                places = [place_of[parameter] for parameter in parameters]
                groups.append(PresentGroup([self._old_keys[p] for p in parameters], places == sorted(places)))
        return groups

    def of(self, key: str) -> list[State] | None:
        """A parameter's state in every saved optimizer that has some. None if it cannot be identified."""
        key = self._first_key[key]
        if key in self._states:
            return self._states[key]
        return None if key in self._ambiguous else []

    def _add(self, key: str, state: State) -> None:
        if key not in self._first_key:
            return
        self._named.add(self._first_key[key])
        if state:
            self._states.setdefault(self._first_key[key], []).append(state)

    def _add_optimizer(self, index: int, optimizer_state: object) -> None:
        for state_dict in _state_dicts_in(optimizer_state):
            states = state_dict["state"]
            if any(isinstance(key, str) for key in states):  # saved by name, as TorchRec's optimizers do
                for name, state in states.items():
                    self._add(name if name in self._saved.state else self._aliases.get(name, name), state)
                continue
            for group in state_dict.get("param_groups", ()):
                group_states = [states.get(number, {}) for number in group["params"]]
                names = None
                if state_dict is optimizer_state:
                    names = self._names_in_manifest(index, group["params"], state_dict)
                names = names or self._names_in_group(group) or self._names_in_wrapper(index, group_states)
                if names:
                    for name, state in zip(names, group_states, strict=True):
                        self._add(name, state)
                else:
                    self._numbered_groups.append(group_states)

    def _names_in_manifest(self, index: int, numbers: Sequence[int], state_dict: Mapping[str, Any]) -> list[str] | None:
        """The names that the strategy saved for these parameters of an optimizer whose state has torch's form."""
        if index >= len(self._saved.parameters):
            return None
        names = self._saved.parameters[index]
        all_numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        if len(names) != len(all_numbers) or not self._are_keys(names):  # a hook has changed one or the other
            return None
        name_of = dict(zip(all_numbers, names, strict=True))
        return [name_of[number] for number in numbers]

    def _names_in_group(self, group: Mapping[str, Any]) -> list[str] | None:
        """The names that torch saves for an optimizer that was built from `named_parameters()`."""
        names = group.get("param_names", [])
        are_keys = len(names) == len(group["params"]) and all(name in self._saved.state for name in names)
        return names if are_keys else None

    def _names_in_wrapper(self, index: int, states: Sequence[State]) -> list[str] | None:
        """The names that the strategy saved for a group inside a wrapper, which may save its groups in any order."""
        groups = self._saved.contents.get(WRAPPED_GROUPS, {}).get(index, ())
        candidates = [names for names in groups if len(names) == len(states) and self._are_keys(names)]
        if len(candidates) > 1:
            candidates = [names for names in candidates if all(map(self._may_have, names, states))]
        return candidates[0] if len(candidates) == 1 else None

    def _may_have(self, key: str, state: State) -> bool:
        return key not in self._saved.state or fits(state, shape_of(self._saved.state[key]))

    def _are_keys(self, names: Sequence[str]) -> bool:
        return any(name in self._saved.state for name in names)


def _first_keys(state: Mapping[str, object]) -> dict[str, str]:
    """For each key, the first one under which the same tensor is saved. A tied tensor has several."""
    first_by_identity: dict[object, str] = {}
    return {key: first_by_identity.setdefault(identity(value), key) for key, value in state.items()}


def _aliases(optimizers: Sequence[Optimizer], old_keys: Mapping[Tensor, str]) -> dict[str, str]:
    """A wrapper like TorchRec's has names of its own for its parameters. Gives their keys in the checkpoint."""
    aliases = {}
    for optimizer in optimizers:
        for name, parameter in (named_parameters_of(optimizer) or {}).items():
            if parameter in old_keys:
                aliases[name] = old_keys[parameter]
    return aliases


def _is_trainable(value: object) -> bool:
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)


def _state_dicts_in(value: object) -> Iterator[Mapping[str, Any]]:
    """The state dicts that a wrapper's is made of. An ordinary optimizer's gives itself."""
    if isinstance(value, Mapping):
        if isinstance(value.get("state"), Mapping):
            yield value
            return
        value = list(value.values())
    if isinstance(value, list | tuple):
        for inner in value:
            yield from _state_dicts_in(inner)
