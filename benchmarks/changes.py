"""A file of changes beside a full export, for a table of 1 GiB of which 0.5% of the rows have changed."""

import gc
import tempfile
import time
from pathlib import Path

import lightning as L
import torch
from torch import nn

from lightning_shard import apply_changes, consolidate, export_changes, load_from_checkpoint, load_quantized

ROWS, WIDTH, SHARE = 1 << 22, 64, 0.005


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ROWS, WIDTH, device="meta")
        self.head = nn.Linear(WIDTH, 16)


def timed(function, *args, **kwargs):
    gc.collect()  # what earlier calls have left
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def save_both(before, after):
    state = {"table.weight": torch.rand(ROWS, WIDTH), **nn.Linear(WIDTH, 16).state_dict(prefix="head.")}
    torch.save({"state_dict": state}, before)
    state["table.weight"][torch.randperm(ROWS)[: int(SHARE * ROWS)]] *= 0.9
    state["head.weight"] *= 0.9
    torch.save({"state_dict": state}, after)


def run():
    print(f"{'':8} {'full MiB':>9} {'changes':>8} {'export s':>9} {'load s':>7} {'apply s':>8} {'speed':>6}")
    with tempfile.TemporaryDirectory() as name:
        before, after, full, changes = (
            Path(name, x) for x in ("a.ckpt", "b.ckpt", "full.safetensors", "c.safetensors")
        )
        save_both(before, after)
        for quantize in (None, "int8"):
            options = {"quantize": quantize, "tables": quantize and ["table"]}
            consolidate(before, full, **options)
            _, export_seconds = timed(export_changes, before, after, changes, **options)
            if quantize is None:
                server, load_seconds = timed(load_from_checkpoint, Model, full)
            else:
                server, load_seconds = timed(load_quantized, Model(), full)
            _, seconds = timed(apply_changes, server, changes)
            size = full.stat().st_size
            print(
                f"{quantize or 'float32':8} {size / 2**20:9.0f} {changes.stat().st_size / size:8.2%} "
                f"{export_seconds:9.2f} {load_seconds:7.2f} {seconds:8.3f} {load_seconds / seconds:5.0f}x"
            )
            del server
