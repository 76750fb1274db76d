"""A full softmax, `F.cross_entropy(q @ weight.T, y)`, under default options and under DDP."""

import time
from functools import partial

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import contenders
from tests.memory import start_peak
from tests.models import loader, make_trainer
from tests.ranks import world

ROWS, WIDTH, QUERIES = 200_000, 64, 512


def plain(queries, weight, targets):
    return F.cross_entropy(queries @ weight.T, targets)


def chunked(queries, weight, targets):
    return F.linear_cross_entropy(queries, weight, targets, options=nn.LinearCrossEntropyOptions())


class NextItem(L.LightningModule):
    def __init__(self, rows, loss, device):
        super().__init__()
        self.item, self.mix, self.loss = nn.Embedding(rows, WIDTH, device=device), nn.Linear(WIDTH, WIDTH), loss
        self.times, self.sent = [], []

    def on_train_start(self):
        self.peak = start_peak()

    def on_train_batch_end(self, *_):
        self.times.append(time.perf_counter())
        runtime = getattr(self.trainer.strategy, "runtime", None)
        self.sent.append(runtime.channel.bytes_sent if runtime else np.nan)
        self.extra = self.peak()

    def training_step(self, ids):
        return self.loss(self.mix(self.item(ids[0])), self.item.weight, ids[1])

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.01)


def ids_of(rows, rank, step):
    return torch.randint(rows, (2, QUERIES), generator=torch.Generator().manual_seed(10 * step + rank))


def measure(rows, loss, is_sharded, steps=6):
    """Seconds a step, the peak above what a rank holds when training starts, and the bytes that it sends a step."""
    model, trainer = NextItem(rows, loss, "meta" if is_sharded else "cpu"), make_trainer()
    if not is_sharded:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = L.Trainer(strategy="ddp", accelerator="cpu", devices=world(), max_epochs=1, **quiet)
    with contenders.quietly():
        trainer.fit(model, loader(steps, partial(ids_of, rows)))
    return np.median(np.diff(model.times)), model.extra, np.diff(model.sent)[-1]


def run():
    field = {"ours": (ROWS, plain, True), "DDP": (ROWS, plain, False)}
    if hasattr(F, "linear_cross_entropy"):
        field["DDP, chunked"] = ROWS, chunked, False
    rounds = [{name: contenders.on_fresh_ranks(partial(measure, *x)) for name, x in field.items()} for _ in range(3)]
    results = {name: np.median([own[name] for own in rounds], axis=0) for name in field}
    results["ours, 10x the rows"] = contenders.on_fresh_ranks(partial(measure, 10 * ROWS, plain, True, steps=3))
    print(f"{'':20} {'s a step':>9} {'extra MiB':>10} {'less the gradient':>18} {'KiB sent':>9}")
    for name, (seconds, extra, sent) in results.items():
        gradient = ROWS * WIDTH * 4 * (10 if "10x" in name else 1) / (2 if "ours" in name else 1)
        print(f"{name:20} {seconds:9.2f} {extra / 2**20:10.0f} {(extra - gradient) / 2**20:18.0f} {sent / 2**10:9.0f}")
    speed, memory = results["DDP"][:2] / results["ours"][:2]
    print(f"{speed:.2f}x as fast as DDP (at least 1.4x), with 1/{memory:.1f} of its extra memory (at most 1/8)")
