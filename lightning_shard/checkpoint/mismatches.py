"""What a resume says when the model or its optimizer is not the one that was saved."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lightning_shard.optim import known
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.store.table import table_of

ADVICE = (
    "`ckpt_path` resumes the same model. To train a changed one from this checkpoint, leave out `ckpt_path` and add "
    "the callback `WarmStart(path)`."
)
_MOST_NAMES = 8


@contextmanager
def advising_on_weights() -> Iterator[None]:
    """Torch names the parameters that are missing, unexpected or of another shape. Only their modules can tell."""
    try:
        yield
    except RuntimeError as error:
        if str(error).startswith("Error(s) in loading state_dict"):
            error.args = (f"{error}\n{ADVICE}",)
        raise


def check_parameter_list(
    adapter: OptimizerAdapter,
    saved: Mapping[str, Any],
    saved_names: Sequence[str],
    names: Sequence[str],
    in_model: Collection[str],
) -> None:
    """`saved_names` is empty for an ordinary checkpoint. A hook may have renamed what the model lacks."""
    ours, theirs = (
        [len(group["params"]) for group in x] for x in (adapter.optimizer.param_groups, saved["param_groups"])
    )
    is_named = len(saved_names) == sum(theirs)  # unless a hook has changed the saved groups
    added, dropped = (sorted({*x} - {*y}) if is_named else [] for x, y in [(names, saved_names), (saved_names, names)])
    if ours == theirs and not any(name in in_model for name in dropped):
        return
    facts = [f"The saved optimizer has groups of {theirs} parameters, and this one of {ours}."]
    facts += [f"Only this one has {_listed(added)}."] * bool(added)
    facts += [f"Only the saved one has {_listed(dropped)}."] * bool(dropped)
    if not added and not dropped:
        facts.append(f"This one has {_listed(names)}.")
    raise ValueError(" ".join([*facts, ADVICE]))


def check_state(adapter: OptimizerAdapter, parameter: Tensor, state: Mapping[str, Any], name: str | None) -> None:
    """`state` is what the saved optimizer has in the parameter's place. An unknown one may keep arrays of any shape."""
    table, shape = table_of(parameter), tuple(parameter.shape)
    expected = shape[:1] if known.dimensions(adapter.optimizer) == 1 else shape
    shapes = [tuple(getattr(state.get(key), "shape", ())) for key in known.array_names(adapter.optimizer)]
    if odd := [own for own in shapes if own not in ((), expected)]:
        what = f"table '{table.name}'" if table else f"parameter '{name}'" if name else "a parameter"
        raise ValueError(
            f"The saved optimizer has state of shape {odd[0]} in the place of {what}, which has "
            f"shape {shape}. Either that shape or the optimizer's list of parameters has changed. {ADVICE}"
        )


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(map(repr, names[:_MOST_NAMES])) + (f" and {rest} more" if rest > 0 else "")
