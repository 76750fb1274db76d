"""A Fabric on the test's ranks, and the usual loop."""

import lightning as L

from lightning_shard.fabric import ShardedEmbeddingStrategy
from tests.models import zoo_batch
from tests.ranks import device_of, hardware, rank, world


def make_fabric(tables=None, strategy=None, **options):
    """It is launched as a script's is, so its run stays open until the next one connects."""
    strategy, devices = strategy or {}, world()
    if hardware().device == "cuda":
        places = [device_of(index) for index in range(world())]
        strategy, devices = {"parallel_devices": places, "process_group_backend": hardware().backend} | strategy, 1
    strategy = ShardedEmbeddingStrategy(tables, **strategy)
    fabric = L.Fabric(accelerator=hardware().device, devices=devices, strategy=strategy, **options)
    fabric.launch()
    return fabric


def set_up(fabric, plain):
    model, optimizer = fabric.setup(plain, plain.configure_optimizers())
    model.mark_forward_method("loss")
    return model, optimizer


def train(fabric, model, optimizer, steps=4, make_batch=zoo_batch, first=0, before_step=None):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        fabric.backward(model.loss(fabric.to_device(make_batch(rank(), step))))
        if before_step:
            before_step()
        optimizer.step()


def ending(function, *args):
    """Leaves the ranks without an open run, for the tests that follow."""
    function(*args)
    make_fabric().strategy.teardown()
