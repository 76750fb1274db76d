"""A loop after which the ranks go different ways. Usage: script.py FOLDER ENDING START_METHOD [shard_dense]."""

import os
import sys
import time
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from torch import nn

from lightning_shard.fabric import ShardedEmbeddingStrategy

STEPS = 2


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(101, 2), nn.Linear(2, 3))
    return model, torch.optim.SGD(model.parameters(), lr=0.25)


def loss_of(model, rank):
    return model(torch.arange(rank, 101, 2 + rank)).square().mean()


def loop(fabric, folder, ending):
    model, optimizer = fabric.setup(*build())
    for step in range(STEPS):
        if ending in ("error", "vanish") and step == fabric.global_rank == 1:
            (folder / "failed").touch()
            if ending == "vanish":
                os._exit(3)
            raise ValueError("on purpose")
        optimizer.zero_grad()
        fabric.backward(loss_of(model, fabric.global_rank))
        optimizer.step()
    fabric.save(folder / "last.ckpt", {"model": model})
    if ending == "destroy":
        fabric.strategy.wait_for_checkpoints()
        dist.destroy_process_group()
    elif fabric.global_rank == 0:
        time.sleep(1)
        with torch.no_grad():
            torch.save(loss_of(model, 0), folder / "loss.pt")


def main(folder, ending, start_method, shard_dense=False):
    strategy = ShardedEmbeddingStrategy(
        {"0": {"sharding": "row_wise"}},
        start_method=start_method,
        async_checkpoints=True,
        shard_dense=bool(shard_dense),
    )
    fabric = L.Fabric(strategy=strategy, accelerator="cpu", devices=2)
    if start_method == "popen":
        fabric.launch()
        loop(fabric, Path(folder), ending)
    else:
        fabric.launch(loop, Path(folder), ending)


if __name__ == "__main__":
    main(*sys.argv[1:])
