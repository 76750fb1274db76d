"""A loop after which the ranks go different ways. Usage: script.py FOLDER ENDING START_METHOD."""

import sys
import time
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from torch import nn

from lightning_shard.fabric import ShardedEmbeddingStrategy


def loop(fabric, folder, ending):
    model = nn.Embedding.from_pretrained(torch.ones(101, 2), freeze=False)
    model, optimizer = fabric.setup(nn.Sequential(model), torch.optim.SGD(model.parameters(), lr=0.25))
    for step in range(2):
        if ending == "error" and step == fabric.global_rank == 1:
            raise ValueError("on purpose")
        optimizer.zero_grad()
        fabric.backward(model(torch.arange(101)).sum())
        optimizer.step()
    fabric.save(folder / "last.ckpt", {"model": model})
    if ending == "destroy":
        fabric.strategy.wait_for_checkpoints()
        dist.destroy_process_group()
    elif fabric.global_rank == 0:
        time.sleep(1)
        torch.save(model.state_dict(), folder / "model.pt")


def main(folder, ending, start_method):
    tables = {"0": {"sharding": "row_wise"}}
    strategy = ShardedEmbeddingStrategy(tables, start_method=start_method, async_checkpoints=True)
    fabric = L.Fabric(strategy=strategy, accelerator="cpu", devices=2)
    if start_method == "popen":
        fabric.launch()
        loop(fabric, Path(folder), ending)
    else:
        fabric.launch(loop, Path(folder), ending)


if __name__ == "__main__":
    main(*sys.argv[1:])
