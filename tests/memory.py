"""A model of large tables, and what a rank's memory really holds."""

import ctypes
import gc
from pathlib import Path

import lightning as L
import psutil
import torch
from torch import nn

from tests.models import OPTIMIZERS


class Large(L.LightningModule):
    def __init__(self, rows, optimizer="adagrad", count=1):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, 64, device="meta") for _ in range(count))
        self.head, self.optimizer = nn.Linear(64, 1), optimizer

    def training_step(self, ids):
        return self.head(sum([table(ids) for table in self.tables])).square().mean()

    def configure_optimizers(self):
        return OPTIMIZERS[self.optimizer](self.parameters())


def ids_below(rows):
    return lambda rank, step: torch.randint(rows, (256,), generator=torch.Generator().manual_seed(10 * step + rank))


def private_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def _status(field):
    return next(int(x.split()[1]) << 10 for x in Path("/proc/self/status").read_text().splitlines() if field in x)


def start_peak():
    """Returns a function that gives the most memory that this process has held since, above what it holds now."""
    private_bytes()
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    return lambda: _status("VmHWM") - before
