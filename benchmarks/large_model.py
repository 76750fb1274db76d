"""A transformer with a 1 GiB table inside one layer: `shard_dense=True` beside FSDP2 alone over everything.

FSDP2 gathers the table on every rank, so on four ranks this needs about 20 GiB of memory.
"""

import time
from functools import partial

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

from benchmarks import contenders
from benchmarks.wire import sent_so_far
from lightning_shard.tuning import batch_policy_for_socket_threads, keep_freed_memory
from tests.memory import start_peak
from tests.models import loader, make_trainer
from tests.ranks import rank, world

WORDS, WIDTH, LAYERS = 4096, 256, 4
MEMORY_ROWS = (1 << 30) // (4 * WIDTH)
SEQUENCES, LENGTH = 4, 128  # of a rank's batch
WARM_UP, STEPS = 2, 5


class Layer(nn.Module):
    def __init__(self, has_memory):
        super().__init__()
        self.memory = nn.Embedding(MEMORY_ROWS, WIDTH) if has_memory else None
        self.inner = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)

    def forward(self, hidden, ids):
        if self.memory is not None:
            bigrams = (ids * 1_000_003 + ids.roll(1, 1)) % MEMORY_ROWS
            hidden = hidden + self.memory(bigrams)
        return self.inner(hidden, nn.Transformer.generate_square_subsequent_mask(LENGTH), is_causal=True)


class Language(L.LightningModule):
    def __init__(self):
        super().__init__()
        with torch.device("meta"):
            self.words = nn.Embedding(WORDS, WIDTH)
            self.layers = nn.ModuleList(Layer(has_memory=number == 1) for number in range(LAYERS))
            self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, text):
        ids, targets = text[:, :-1], text[:, 1:]
        hidden = self.words(ids)
        for layer in self.layers:
            hidden = layer(hidden, ids)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())

    def training_step(self, text):
        return self(text)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.01)


def text_of(rank, step):
    return torch.randint(WORDS, (SEQUENCES, LENGTH + 1), generator=torch.Generator().manual_seed(100 * step + rank))


class Meter(L.Callback):
    """Made before the model, so that the peak includes building it."""

    def __init__(self):
        self.peak = start_peak()
        self.times, self.sent = [], []

    def on_train_batch_end(self, *_):
        self.sent.append(sent_so_far())
        self.times.append(time.perf_counter())

    def figures(self):
        """Seconds and MiB sent a rank a step, and the peak MiB of the rank that held most."""
        peak = torch.tensor(self.peak())
        torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX)
        seconds, sent = (np.median(np.diff(values[WARM_UP - 1 :])) for values in (self.times, self.sent))
        return seconds, sent / world() / 2**20, peak.item() / 2**20


def ours():
    meter = Meter()
    trainer = make_trainer(strategy={"shard_dense": True}, callbacks=[meter])
    with contenders.quietly():
        trainer.fit(Language(), loader(STEPS, text_of))
    return meter.figures()


def fsdp2(keeps_table):
    """In a bare loop. With `keeps_table`, it gathers the table once a step instead of twice, and holds it longer."""
    meter, model = Meter(), Language()
    fully_shard(model.layers[1].memory, reshard_after_forward=not keeps_table)
    for layer in model.layers:
        fully_shard(layer)
    fully_shard(model)
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        nn.init.normal_(parameter.data.to_local(), std=0.02)
    optimizer = model.configure_optimizers()
    keep_freed_memory()
    with batch_policy_for_socket_threads():
        for step in range(STEPS):
            optimizer.zero_grad()
            model(text_of(rank(), step)).backward()
            optimizer.step()
            meter.on_train_batch_end()
    return meter.figures()


def run():
    field = {"ours": ours, "FSDP2": partial(fsdp2, False), "FSDP2, table kept": partial(fsdp2, True)}
    print(f"{'':28} {'s a step':>9} {'MiB sent':>9} {'peak MiB':>9}")
    for size in (2, 4):
        results = {name: contenders.on_fresh_ranks(contender, size) for name, contender in field.items()}
        for name, (seconds, sent, peak) in results.items():
            print(f"{f'{name}, {size} ranks':28} {seconds:9.2f} {sent:9.1f} {peak:9.0f}")
        own = results.pop("ours")
        seconds, sent, peak = np.min(list(results.values()), axis=0) / own
        print(f"Against the best of each: {seconds:.1f}x the speed, 1/{sent:.0f} the bytes, 1/{peak:.1f} the memory")
