"""Telling loggers of a background save only once its checkpoint exists."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from lightning_shard.checkpoint.saver import Saver
from lightning_shard.nn.patching import replacing

# What a logger reads of a ModelCheckpoint. The next save changes these before it waits for the last one.
_SAVE_STATE = (
    "best_k_models",
    "best_model_path",
    "best_model_score",
    "current_score",
    "kth_best_model_path",
    "kth_value",
    "last_model_path",
    "_last_checkpoint_saved",
    "_last_global_step_saved",
)


@contextmanager
def notifying_after_commit(loggers: Sequence[Any], saver: Saver) -> Iterator[None]:
    """Delay `after_save_checkpoint`. The classes are patched, so that the loggers can still be pickled."""

    def delayed(hook: Callable[..., None]) -> Callable[..., None]:
        @wraps(hook)
        def after_save_checkpoint(logger: Any, checkpoint_callback: Any) -> None:
            if not any(logger is own for own in loggers):
                hook(logger, checkpoint_callback)
                return
            state = _save_state(checkpoint_callback)

            def notify() -> None:
                with _rewound(checkpoint_callback, state):
                    hook(logger, checkpoint_callback)

            saver.after_commit(notify)

        return after_save_checkpoint

    with ExitStack() as stack:
        for kind in {type(logger) for logger in loggers}:
            stack.enter_context(replacing(kind, "after_save_checkpoint", delayed))
        yield


def _save_state(callback: Any) -> dict[str, Any]:
    return {name: copy.copy(value) for name, value in vars(callback).items() if name in _SAVE_STATE}


@contextmanager
def _rewound(callback: Any, state: dict[str, Any]) -> Iterator[None]:
    """Loggers keep the callback for the end of the run, so a copy of it would not do."""
    present = {name: vars(callback)[name] for name in state}
    vars(callback).update(state)
    try:
        yield
    finally:
        vars(callback).update(present)
