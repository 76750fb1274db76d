"""Writing tensors with no Trainer, and comparing a checkpoint anywhere with a plain module."""

import torch

from lightning_shard.checkpoint import contents
from lightning_shard.checkpoint.destinations import destination_for
from lightning_shard.checkpoint.items import TensorPart
from lightning_shard.checkpoint.payload import Payload
from lightning_shard.checkpoint.reader import Reader
from lightning_shard.checkpoint.writer import write_directory
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.mesh import Mesh


def write(path, tensors, options=None, history=None):
    parts = {key: TensorPart(x.shape, x.dtype, [((0,) * x.dim(), x)]) for key, x in tensors.items()}
    alone = Channel(Mesh())
    write_directory(destination_for(path, options), Payload(parts, {}, {}), alone, history)


def read(path, options=None):
    reader = Reader(path, storage_options=options)
    return {key: reader.tensor(key).load() for key in reader.manifest["tensors"]}


def load(path, options=None):
    return contents.load_tensors(contents.load(Reader(path, storage_options=options), True))


def assert_at(path, reference, steps, options=None):
    """The checkpoint is of that step, with the weights and optimizer state of a module from `train_plainly`."""
    saved, state = load(path, options), reference.trained_with[0].state_dict()["state"]
    assert saved["global_step"] == steps
    torch.testing.assert_close(dict(saved["state_dict"]), dict(reference.state_dict()), atol=1e-5, rtol=0)
    state = {index: own for index, own in state.items() if own}
    torch.testing.assert_close(saved["optimizer_states"][0]["state"], state, atol=1e-5, rtol=0)


def patched_keys(path, options=None):
    tensors = Reader(path, storage_options=options).manifest["tensors"]
    return {key for key, entry in tensors.items() if any("patches" in chunk for chunk in entry["chunks"])}
