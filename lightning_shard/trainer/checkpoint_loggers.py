"""Telling loggers of a background save only once its checkpoint exists."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger

from lightning_shard.checkpoint.saver import Saver
from lightning_shard.nn.patching import replacing

# What a logger reads of a ModelCheckpoint. The next save changes these before the previous one is committed.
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
def notifying_after_commit(loggers: Sequence[Logger], saver: Saver) -> Iterator[None]:
    """Delay `after_save_checkpoint`. The classes are patched, so that the loggers can still be pickled."""

    def delayed(hook: Callable[..., None]) -> Callable[..., None]:
        @wraps(hook)
        def after_save_checkpoint(logger: Logger, checkpoint_callback: ModelCheckpoint) -> None:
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


def _save_state(callback: ModelCheckpoint) -> dict[str, object]:
    return {name: copy.copy(value) for name, value in vars(callback).items() if name in _SAVE_STATE}


@contextmanager
def _rewound(callback: ModelCheckpoint, state: dict[str, object]) -> Iterator[None]:
    """Give the callback its earlier state for a while. A copy would not do: loggers keep it for the run's end."""
    present = {name: vars(callback)[name] for name in state}
    vars(callback).update(state)
    try:
        yield
    finally:
        vars(callback).update(present)
