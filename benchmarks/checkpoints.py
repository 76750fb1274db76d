"""Saving and loading: against plain torch.distributed.checkpoint, in the background, and incrementally.

`python -m benchmarks.checkpoints [plain] [background] [incremental]` runs some of the three.
"""

import ctypes
import gc
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_shard.checkpoint.reader import Reader
from tests.checkpoint import s3
from tests.models import Batches, everywhere, make_trainer
from tests.ranks import Ranks, rank

MIB = 1 << 20
TABLES, WIDTH, ROUNDS = 2, 64, 5
MOST_MEMORY, MOST_TIME = 128 * MIB, 1.5
MOST_STALL, TOUCHED, MOST_BYTES, MOST_RESUME = 0.25, 0.005, 0.02, 2.0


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


def _fit(size, sharding, ckpt_path=None, batches=None, strategy=None, **options):
    trainer = make_trainer(everywhere(sharding), strategy, max_epochs=1 if ckpt_path is None else 2, **options)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        trainer.fit(Tables(size), Batches(batches or [torch.arange(64)]), ckpt_path=ckpt_path)
    return trainer


def _load(strategy, path):
    checkpoint = strategy.load_checkpoint(path)
    strategy.load_model_state_dict(checkpoint)
    strategy.load_optimizer_state_dict(checkpoint)


def _on_each_rank(size, folder):
    trainer, ours, theirs = _fit(size, "row_wise"), folder / "ours", folder / "theirs"
    strategy, plain = trainer.strategy, {}
    with strategy.local_shards():
        for index, table in enumerate(trainer.lightning_module.tables):
            plain[f"weight.{index}.{rank()}"] = table.weight.detach().clone()
            plain[f"sum.{index}.{rank()}"] = trainer.optimizers[0].state[table.weight]["sum"].clone()

    contenders = {
        "save": lambda: trainer.save_checkpoint(ours),
        "dcp.save": lambda: dcp.save(plain, checkpoint_id=theirs),
        "load": lambda: _load(strategy, ours),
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


def plain():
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


@contextmanager
def _folder(where):
    """An S3 server or None, and an empty folder."""
    with s3.running() if where == "S3" else nullcontext() as server, tempfile.TemporaryDirectory() as folder:
        yield server, server.new_folder() if server else folder


def _on_two_ranks(where, function, *args):
    with _folder(where) as (server, folder), Ranks(2) as ranks:
        first = (server.call, function) if server else (function, None)
        return ranks.run(*first, folder, *args, seconds=1200)


def _stalls(server, folder, size, rounds):
    """Saves of the two kinds take turns in one fit."""
    results = {"foreground": [], "background": [], "rest": []}

    def save(trainer, module, outputs, batch, step):
        strategy, path = trainer.strategy, f"{folder}/{step}.ckpt"
        with nullcontext() if step % 2 else strategy.runtime.saver.in_foreground():
            results["background" if step % 2 else "foreground"].append(_measure(lambda: trainer.save_checkpoint(path)))
        rest = _measure(strategy.wait_for_checkpoints)
        results["rest"] += [rest] * (step % 2)
        strategy.remove_checkpoint(path)

    strategy = {"async_checkpoints": True, "storage_options": server and server.options}
    callbacks = [LambdaCallback(on_train_batch_end=save)]
    trainer = _fit(size, "row_wise", None, [torch.arange(64)] * 2 * rounds, strategy, callbacks=callbacks)
    return results, trainer.strategy.plan.snapshot_bytes(rank())


def background():
    print("Seconds for which a save of 1 GiB stops training, on two ranks. S3 is moto, on the same cores.")
    print(f"Target: on S3, a background save stalls at most {MOST_STALL} times as long as a foreground one.\n")
    print("Where  Foreground  Background  Ratio  Committed after  Extra MiB  Planned MiB  Foreground's MiB  Target")
    for where, rounds in (("disk", 3), ("S3", 2)):
        (results, planned), _ = _on_two_ranks(where, _stalls, 1024 * MIB, rounds)
        slow, quick, rest = (statistics.median(taken for taken, _ in own) for own in results.values())
        streaming, extra, _ = (max(extra for _, extra in own) / MIB for own in results.values())
        verdict = "" if where == "disk" else "met" if quick / slow <= MOST_STALL else "MISSED"
        print(
            f"{where:5}  {slow:10.2f}  {quick:10.2f}  {quick / slow:5.2f}  {quick + rest:15.2f}  {extra:9.0f}  "
            f"{planned / MIB:11.0f}  {streaming:16.0f}  {verdict}"
        )


def _chain(server, folder, size, share):
    """Each step trains on a new random share of the rows and saves, until some rank compacts its chain."""
    options, written, seconds, files = server and server.options, [], [], []

    def save(trainer, module, outputs, batch, step):
        path = f"{folder}/{step}.ckpt"
        if server and rank() == 0:
            server.requests()
        seconds.append(_measure(lambda: trainer.save_checkpoint(path))[0])
        if rank() == 0 and server:
            written.append(sum(sent for _, sent, _ in server.requests()))
        elif rank() == 0:
            written.append(sum(x.st_size for x in map(Path.stat, Path(path).iterdir()) if x.st_nlink == 1))
        files.append(len(Reader(path, storage_options=options).manifest["files"]))
        trainer.should_stop = step > 0 and files[-1] <= files[-2]
        if step > 2:
            trainer.strategy.remove_checkpoint(f"{folder}/{step - 2}.ckpt")

    rows, generator = size // (2 * TABLES * WIDTH * 4), torch.Generator().manual_seed(0)
    batches = [torch.randperm(rows, generator=generator)[: int(share * rows)][rank() :: 2].clone() for _ in range(40)]
    strategy = {"incremental_checkpoints": True, "storage_options": options}
    trainer = _fit(size, "row_wise", None, batches, strategy, callbacks=[LambdaCallback(on_train_batch_end=save)])
    assert trainer.should_stop
    loads = {f"{folder}/{step}.ckpt": [] for step in (0, len(seconds) - 2)}  # the full one, and the longest chain
    for _ in range(3):
        for path, taken in loads.items():
            taken.append(_measure(lambda path=path: _load(trainer.strategy, path))[0])
    return written, seconds, [statistics.median(taken) for taken in loads.values()]


def incremental():
    print("Incremental saves on two ranks. 'Most' is the largest one's bytes against a full one's, and 'Mean' includes")
    print("the full one. Loads leave out the Trainer's set-up, which would flatter the ratio.")
    print(f"Targets: at most {MOST_BYTES:.0%} with {TOUCHED:.1%} of the rows touched, and {MOST_RESUME}× the load.\n")
    print("Where       Size  Touched  Chain   Most   Mean  Save: full  changes  Load: full  longest  Ratio  Targets")
    for where, size, share in (("disk", 1024 * MIB, TOUCHED), ("disk", 256 * MIB, 0.05), ("S3", 128 * MIB, TOUCHED)):
        (written, seconds, (full, longest)), _ = _on_two_ranks(where, _chain, size, share)
        most, mean = max(written[1:-1]) / written[0], statistics.mean(written[:-1]) / written[0]
        met = longest / full <= MOST_RESUME and (share > TOUCHED or most <= MOST_BYTES)
        print(
            f"{where:5}  {size // MIB:5} MiB  {share:7.1%}  {len(written) - 2:5}  {most:5.2%}  {mean:5.1%}  "
            f"{seconds[0]:10.2f}  {statistics.median(seconds[1:-1]):7.2f}  {full:10.2f}  {longest:7.2f}  "
            f"{longest / full:5.2f}  {'met' if met else 'MISSED'}"
        )


SECTIONS = {section.__name__: section for section in (plain, background, incremental)}


def run(names=SECTIONS) -> None:
    for name in names:
        SECTIONS[name]()
        print(flush=True)


if __name__ == "__main__":
    run(sys.argv[1:] or SECTIONS)
