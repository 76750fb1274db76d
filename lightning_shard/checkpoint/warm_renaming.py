"""Which key of an old checkpoint each key of the new model is loaded from."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping

Renames = Mapping[str, str | None]  # old name -> new name, of a module or a tensor. None leaves it out


def old_keys_for(
    saved_keys: Collection[str], model_keys: set[str], rename: Renames, inferred: Mapping[str, str] | None = None
) -> dict[str, str]:
    """For keys of the new model, their keys in the checkpoint. The longest name in `rename` that fits a key counts.

    `inferred` has the new names of keys that `rename` does not single out.
    """
    for source, new_name in rename.items():
        _check_exists(source, saved_keys, "checkpoint")
        if new_name is not None:
            _check_exists(new_name, model_keys, "model")

    inferred = inferred or {}
    kept: dict[str, str] = {}
    renamed: dict[str, str] = {}
    results: dict[str, list[str]] = {}  # the new keys that each old name in `rename` has led to
    for key in saved_keys:
        old_name = rule_for(key, rename)
        if old_name is None:
            kept[inferred.get(key, key)] = key
            continue
        new_name = rename[old_name]
        if new_name is None:
            continue
        rest = key.removeprefix(old_name).removeprefix(".")
        new_key = inferred.get(key) or ".".join(part for part in (new_name, rest) if part)
        if new_key in renamed:
            raise ValueError(f"`rename` gives both '{renamed[new_key]}' and '{key}' the name '{new_key}'.")
        renamed[new_key] = key
        results.setdefault(old_name, []).append(new_key)

    for old_name, new_keys in results.items():
        if model_keys.isdisjoint(new_keys):
            raise ValueError(
                f"`rename` turns {old_name!r} into {first_few(new_keys)}, which the model lacks. Map a module to a "
                "module with the same tensors, or a tensor to a tensor."
            )
    return {key: old_key for key, old_key in (kept | renamed).items() if key in model_keys}


def rule_for(key: str, rename: Renames) -> str | None:
    """The old name in `rename` that decides on a key."""
    return max((name for name in rename if _is_inside(key, name)), key=len, default=None)


def is_left_out(key: str, rename: Renames) -> bool:
    old_name = rule_for(key, rename)
    return old_name is not None and rename[old_name] is None


def _check_exists(name: str, keys: Collection[str], place: str) -> None:
    if any(_is_inside(key, name) for key in keys):
        return
    modules = sorted({module_of(key) for key in keys})
    raise ValueError(
        f"`rename` maps old names to new ones, and the {place} has no {name!r}. The nearest names there "
        f"are {first_few(difflib.get_close_matches(name, modules, cutoff=0))}."
    )


def _is_inside(key: str, name: str) -> bool:
    return name in ("", key) or key.startswith(f"{name}.")


def module_of(key: str) -> str:
    """A tensor of the model itself goes by its own name."""
    return key.rpartition(".")[0] or key


def first_few(keys: Iterable[str]) -> str:
    names = [repr(key) for key in keys]
    if len(names) > 3:
        names[3:] = ["..."]
    return ", ".join(names)
