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
    """Add the advice to torch's error for parameters that are missing, unexpected or of another shape."""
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
    """Raise unless the optimizer has the parameters that it was saved with.

    `saved_names` is empty for an ordinary checkpoint. A saved name that is not `in_model` is no error by itself, since
    a hook may have renamed it.
    """
    sizes = [len(group["params"]) for group in adapter.optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    added: list[str] = []
    dropped: list[str] = []
    if len(saved_names) == sum(saved_sizes):  # otherwise there are no names, or a hook has changed the saved groups
        added = sorted(set(names) - set(saved_names))
        dropped = sorted(set(saved_names) - set(names))
    if sizes == saved_sizes and not any(name in in_model for name in dropped):
        return
    facts = [f"The saved optimizer has groups of {saved_sizes} parameters, and this one of {sizes}."]
    if added:
        facts.append(f"Only this one has {listed(added)}.")
    if dropped:
        facts.append(f"Only the saved one has {listed(dropped)}.")
    if not added and not dropped:
        facts.append(f"This one has {listed(names)}.")
    raise ValueError(" ".join([*facts, ADVICE]))


def check_state(adapter: OptimizerAdapter, parameter: Tensor, state: Mapping[str, object], name: str | None) -> None:
    """Raise if `state`, which the saved optimizer has in the parameter's place, is shaped for another parameter.

    Only a known optimizer's arrays are checked. Any other optimizer may keep arrays of any shape.
    """
    shape = tuple(parameter.shape)
    expected = shape[:1] if known.dimensions(adapter.optimizer) == 1 else shape
    for array_name in known.array_names(adapter.optimizer):
        saved_shape = shape_of(state.get(array_name))
        if saved_shape not in ((), expected):
            raise ValueError(
                f"The saved optimizer has state of shape {saved_shape} in the place of {_label(parameter, name)}, "
                f"which has shape {shape}. Either that shape or the optimizer's list of parameters has changed. "
                f"{ADVICE}"
            )


def _label(parameter: Tensor, name: str | None) -> str:
    if table := table_of(parameter):
        return f"table '{table.name}'"
    return f"parameter '{name}'" if name else "a parameter"


def shape_of(value: object) -> tuple[int, ...]:
    """The shape of a tensor, in memory or on disk. Anything else, such as a step count, has that of a scalar."""
    return tuple(getattr(value, "shape", ()))


def listed(names: Sequence[str]) -> str:
    text = ", ".join(map(repr, names[:_MOST_NAMES]))
    if len(names) > _MOST_NAMES:
        text += f" and {len(names) - _MOST_NAMES} more"
    return text
