import inspect
import logging
from contextlib import contextmanager

from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from tests.models import zoo_batch
from tests.ranks import world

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
