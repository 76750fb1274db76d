"""A Fabric on the test's ranks, and the usual loop."""

import lightning as L
import torch
from torch import nn

from lightning_shard.fabric import ShardedEmbeddingStrategy
from tests.models import assert_same, train_plainly, zoo_batch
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


def accumulates_and_clips(fabric, make, make_batch):
    model, optimizer = set_up(fabric, make())
    norms, expected = [], []
    for step in range(4):
        with fabric.no_backward_sync(model, enabled=step % 2 == 0):
            fabric.backward(model.loss(make_batch(rank(), step)) / 2)
        if step % 2:
            norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.3))
            fabric.clip_gradients(model, optimizer, clip_val=0.02)
            optimizer.step()
            optimizer.zero_grad()

    def clip(plain, _):
        expected.append(nn.utils.clip_grad_norm_(plain.parameters(), 0.3))
        nn.utils.clip_grad_value_(plain.parameters(), 0.02)

    assert_same(fabric, train_plainly(make(), 4, make_batch, accumulate=2, before_step=clip))
    torch.testing.assert_close(norms, expected)
