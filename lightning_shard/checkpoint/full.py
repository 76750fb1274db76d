"""Saving a checkpoint as one ordinary file, which rank 0 gathers and writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import psutil
import torch
from torch import Tensor

from lightning_shard.checkpoint import contents, files, rank_states
from lightning_shard.checkpoint.destinations import Destination
from lightning_shard.checkpoint.format import CheckpointError, explaining_write_errors, incomplete_tensor
from lightning_shard.checkpoint.items import Chunk, TensorPart
from lightning_shard.checkpoint.payload import Payload
from lightning_shard.checkpoint.writer import CHUNK_BYTES, chunks_of
from lightning_shard.comm.channel import Channel
from lightning_shard.plan.sizes import format_size

_GATHERING = "the checkpoint to be gathered on rank 0"


def write_file(destination: Destination, payload: Payload, channel: Channel) -> None:
    """A collective, in which only rank 0 uses `destination`."""
    is_writer = channel.mesh.rank == 0
    with channel.raising_on_all("the checkpoint's name"):
        if is_writer:
            check_file_name(str(destination))
    tensors = _gather(channel, payload.tensors)
    objects_by_rank = channel.gather_unannounced(_GATHERING, {} if is_writer else payload.objects)
    with channel.raising_on_all("rank 0 to write the checkpoint"):
        if is_writer:
            objects = dict(payload.objects)
            for others in objects_by_rank:
                objects.update(others)
            publish(destination, _file_contents(tensors, objects, payload.summary))


def check_file_name(name: str) -> None:
    """Readers choose the format by a file's suffix."""
    if name.endswith(".safetensors"):
        raise CheckpointError(
            f"Cannot save {name}: a checkpoint file is written by `torch.save`, and no safetensors reader could open "
            "it. Use a name that ends in .ckpt. `lightning_shard.consolidate` turns that into a .safetensors file."
        )


def publish(destination: Destination, checkpoint: Mapping[str, object]) -> None:
    """Write an ordinary checkpoint file, which replaces what was there in one step."""
    with explaining_write_errors(destination):
        try:
            destination.prepare_file()
            with files.publishing(str(destination), destination.options, destination.token) as staged:
                try:
                    torch.save(checkpoint, staged)
                except RuntimeError as error:  # how torch reports a full disk
                    raise OSError(f"{error}. Check the free space in {staged.parent}") from error
        finally:
            destination.clean_up()


def _gather(channel: Channel, tensors: Mapping[str, TensorPart]) -> dict[str, Tensor]:
    """The whole tensors, on rank 0's CPU. They travel in rounds, so that the other ranks need little memory."""
    wholes: dict[str, Tensor] = {}
    filled: Counter[str] = Counter()  # the elements that have arrived, by key

    def put(key: str, offset: tuple[int, ...], values: Tensor) -> None:
        if key not in wholes:
            raise incomplete_tensor(key)
        box = tuple(slice(start, start + size) for start, size in zip(offset, values.shape, strict=True))
        wholes[key][box] = values
        filled[key] += values.numel()

    messages: list[list[Chunk]] = []
    with channel.raising_on_all(_GATHERING):
        if channel.mesh.rank == 0:
            wholes.update(_allocate(tensors))
            for chunk in chunks_of(tensors):
                put(chunk.key, chunk.offset, chunk.view)
        else:
            messages = _in_messages(chunks_of(tensors))
    rounds = max(channel.all_gather_int(_GATHERING, len(messages)))
    for _ in range(rounds):
        with channel.raising_on_all(_GATHERING):
            chunks = messages.pop() if messages else []
            sent = [(chunk.key, chunk.offset, chunk.values()) for chunk in chunks]
        received = channel.gather_unannounced(_GATHERING, sent)
        with channel.raising_on_all(_GATHERING):
            for message in received:
                for key, offset, values in message:
                    put(key, offset, values)
    with channel.raising_on_all(_GATHERING):
        for key, whole in wholes.items():
            if filled[key] != whole.numel():
                raise incomplete_tensor(key)
    return wholes


def _allocate(tensors: Mapping[str, TensorPart]) -> dict[str, Tensor]:
    needed = sum(part.shape.numel() * part.dtype.itemsize for part in tensors.values())
    free = psutil.virtual_memory().available
    if needed > free:
        raise CheckpointError(
            f'No checkpoint was saved: state_dict_type="full" gathers {format_size(needed)} on rank 0, whose host has '
            f'{format_size(free)} free. Use "sharded", and `lightning_shard.consolidate` where you need one file.'
        )
    wholes = {}
    for key, part in tensors.items():
        order = part.dim_order or tuple(range(len(part.shape)))
        wholes[key] = torch.empty_permuted(part.shape, order, dtype=part.dtype, device="cpu")
    return wholes


def _in_messages(chunks: Iterable[Chunk]) -> list[list[Chunk]]:
    """Small chunks share a message, up to the size of a large one."""
    messages: list[list[Chunk]] = []
    room = 0
    for chunk in chunks:
        if chunk.view.nbytes > room:
            messages.append([])
            room = CHUNK_BYTES
        messages[-1].append(chunk)
        room -= chunk.view.nbytes
    return messages


def _file_contents(
    wholes: Mapping[str, Tensor], objects: Mapping[str, Any], summary: Mapping[str, Any]
) -> dict[str, object]:
    """Lightning's checkpoint dict, with what a directory's manifest knows under keys that Lightning ignores."""
    checkpoint = contents.with_tensors(objects[contents.SKELETON], wholes)
    table_ids = {id(wholes[key]) for key in summary["tables"]}
    tables = [name for name, value in checkpoint.get("state_dict", {}).items() if id(value) in table_ids]
    checkpoint[files.NAMES] = {"tables": tables, "parameters": summary["parameters"]}
    checkpoint[files.PLAN] = {"plan": summary["plan"], "fingerprint": summary["fingerprint"]}

    ranks = range(summary["world_size"])
    generators = [objects.get(f"generators.{rank}") for rank in ranks]
    loaders = [objects.get(f"loaders.{rank}") for rank in ranks]
    rank_states.add_to_file(checkpoint, loaders, generators)
    return checkpoint
