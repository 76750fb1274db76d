"""The memory and time of saving and loading, against plain torch.distributed.checkpoint on the same bytes."""

import ctypes
import gc
import os
import re
import shutil
import statistics
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from tests.models import Batches, everywhere, make_trainer
from tests.ranks import Ranks, rank

MIB = 1 << 20
TABLES, WIDTH, ROUNDS = 2, 64, 5
MOST_MEMORY, MOST_TIME = 128 * MIB, 1.5


class Tables(L.LightningModule):
    """Half of `size` is weights, and half is Adagrad's state."""

    def __init__(self, size):
        super().__init__()
        rows = size // (2 * TABLES * WIDTH * 4)
        self.tables = nn.ModuleList(nn.Embedding(rows, WIDTH, sparse=True, device="meta") for _ in range(TABLES))
        self.head = nn.Linear(WIDTH, 1)

    def training_step(self, ids, batch_idx):
        return self.head(sum(table(ids) for table in self.tables)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters())


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def _measure(action, keeps=0):
    """Seconds until all ranks are done, and this rank's peak resident memory beyond the start and what it `keeps`."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    dist.barrier()
    before, start = _status("VmRSS"), time.perf_counter()
    action()
    dist.barrier()
    return time.perf_counter() - start, _status("VmHWM") - before - keeps


def _fit(size, sharding, ckpt_path=None):
    trainer = make_trainer(everywhere(sharding), max_epochs=1 if ckpt_path is None else 2)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        trainer.fit(Tables(size), Batches([torch.arange(64)]), ckpt_path=ckpt_path)
    return trainer


def _on_each_rank(size, folder):
    trainer, ours, theirs = _fit(size, "row_wise"), folder / "ours", folder / "theirs"
    strategy, plain = trainer.strategy, {}
    for index, table in enumerate(trainer.lightning_module.tables):
        plain[f"weight.{index}.{rank()}"] = table.weight.detach().clone()
        plain[f"sum.{index}.{rank()}"] = trainer.optimizers[0].state[table.weight]["sum"].clone()

    def load():
        checkpoint = strategy.load_checkpoint(ours)
        strategy.load_model_state_dict(checkpoint)
        strategy.load_optimizer_state_dict(checkpoint)

    contenders = {
        "save": lambda: trainer.save_checkpoint(ours),
        "dcp.save": lambda: dcp.save(plain, checkpoint_id=theirs),
        "load": load,
        "dcp.load": lambda: dcp.load(plain, checkpoint_id=theirs),
    }
    results = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        if rank() == 0:
            shutil.rmtree(ours, ignore_errors=True)
            shutil.rmtree(theirs, ignore_errors=True)
        for name, action in contenders.items():
            results[name].append(_measure(action))
    results["resume"] = [_measure(lambda: _fit(size, "column_wise", ours), keeps=size // dist.get_world_size())]
    return results


def run() -> None:
    print(f"Checkpoints on two ranks: median times of {ROUNDS} rounds, and the most extra memory on any rank.")
    print("'resume' is a new fit under another plan, and leaves out the shards that it goes on to train.")
    print(f"Targets: at most {MOST_MEMORY // MIB} MiB and {MOST_TIME}× the time of dcp.\n")
    print(f"{'Size':>9}  {'':6}  {'Extra MiB':>9}  {'dcp MiB':>7}  {'Seconds':>7}  {'dcp s':>7}  {'Ratio':>5}  Targets")
    for size in (1024 * MIB // 10, 1024 * MIB):
        with Ranks(2) as ranks, tempfile.TemporaryDirectory() as folder:
            results = ranks.run(_on_each_rank, size, Path(folder), seconds=1200)
        seconds = {name: statistics.median(taken for taken, _ in rounds) for name, rounds in results[0].items()}
        memory = {name: max(extra for own in results for _, extra in own[name]) for name in seconds}
        for name in ("save", "load", "resume"):
            line, met = f"{size / MIB:5.0f} MiB  {name:6}  {memory[name] / MIB:9.0f}", memory[name] <= MOST_MEMORY
            if (peer := f"dcp.{name}") in seconds:
                ratio = seconds[name] / seconds[peer]
                line += f"  {memory[peer] / MIB:7.0f}  {seconds[name]:7.3f}  {seconds[peer]:7.3f}  {ratio:5.2f}"
                met = met and ratio <= MOST_TIME
            print(f"{line:62}  {'met' if met else 'MISSED'}")


if __name__ == "__main__":
    run()
