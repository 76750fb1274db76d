"""The optimizers that are known to treat every element, or every row, apart from the others.

Only these may step a shard, or a slice of a dense parameter. Classes are compared exactly, because a subclass may step
differently. See Note [Other optimizers step whole tables].
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import optim

from lightning_shard.optim.row_wise_adagrad import RowWiseAdagrad

Group = dict[str, Any]  # an item of `optimizer.param_groups`

_ADAM = {"exp_avg": None, "exp_avg_sq": None, "max_exp_avg_sq": "amsgrad"}
# Each one's arrays of state, with the setting that turns the array on if it is optional.
_ARRAYS: dict[type[optim.Optimizer], Mapping[str, str | None]] = {
    optim.Adadelta: {"square_avg": None, "acc_delta": None},
    optim.Adagrad: {"sum": None},
    optim.Adam: _ADAM,
    optim.Adamax: {"exp_avg": None, "exp_inf": None},
    optim.AdamW: _ADAM,
    optim.ASGD: {"ax": None},
    optim.NAdam: _ADAM,
    optim.RAdam: _ADAM,
    optim.RMSprop: {"square_avg": None, "momentum_buffer": "momentum", "grad_avg": "centered"},
    optim.Rprop: {"prev": None, "step_size": None},
    optim.SGD: {"momentum_buffer": "momentum"},
    optim.SparseAdam: _ADAM,
    RowWiseAdagrad: {"sum": None},
}
ASSUMED_ARRAYS = 2  # that a plan counts for any other optimizer, as for Adam


def is_known(optimizer: optim.Optimizer) -> bool:
    return type(optimizer) in _ARRAYS


def array_names(optimizer: optim.Optimizer, group: Group | None = None) -> list[str]:
    """Of the arrays that a known optimizer keeps for a parameter in `group` or, without one, may keep."""
    arrays = _ARRAYS.get(type(optimizer), {})
    return [name for name, setting in arrays.items() if group is None or setting is None or group.get(setting)]


def dimensions(optimizer: optim.Optimizer) -> int:
    """Of a known optimizer's arrays for a table: 1 if they have one value a row."""
    return 1 if type(optimizer) is RowWiseAdagrad else 2


def count_arrays(optimizer: optim.Optimizer, group: Group) -> int:
    return len(array_names(optimizer, group)) if is_known(optimizer) else ASSUMED_ARRAYS
