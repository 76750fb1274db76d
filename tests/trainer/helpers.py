import inspect
import logging
from contextlib import contextmanager
from itertools import count
from unittest import mock

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_shard.weight.remote.service import Service
from tests.models import zoo_batch
from tests.ranks import rank, world

MIXED = {
    "user": {"sharding": "row_wise"},
    "item": {"sharding": "column_wise"},
    "bias": {"sharding": "data_parallel"},
    "bags.tags": {"sharding": "table_wise", "ranks": [0]},
    "bags.history": {"sharding": "row_wise"},
}


def rescuer(folder, name="rescued"):
    """A callback that saves on an exception. ModelCheckpoint cannot in the oldest Lightning."""
    if "save_on_exception" in inspect.signature(ModelCheckpoint).parameters:
        return ModelCheckpoint(folder, name, save_on_exception=True)
    return OnExceptionCheckpoint(folder, name)


def quick_and_slow(cases, quick):
    """The parameters of a sweep, of which `make test` runs only the `quick` ones."""
    assert all(case in cases for case in quick)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def mean_loss(model, step):
    return sum(model.loss(zoo_batch(other, step)) for other in range(world())) / world()


@contextmanager
def logged():
    """The library's log messages."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("lightning.pytorch.lightning_shard")
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)


def failing_as_rank_0_steps(step):
    """Rank 1 fails just after the last header before that optimizer step, which rank 0 therefore makes."""
    real, calls = Service.prepare_change, count()

    def prepare_change(*args):
        real(*args)
        if next(calls) == step and rank() == 1:
            raise ValueError("no luck")

    return mock.patch.object(Service, "prepare_change", prepare_change)
