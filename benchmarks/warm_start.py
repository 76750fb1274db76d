"""The peak memory of a fit that begins with a warm start, against one that resumes a model of the same size.

Also that of writing a Hugging Face folder, and of starting from it.
"""

import os
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import lightning as L
import torch
from torch import nn

from lightning_shard import KeyedEmbedding, WarmStart, consolidate
from tests.memory import start_peak
from tests.models import Batches, everywhere, make_trainer
from tests.ranks import Ranks

MIB = 1 << 20
ROWS, WIDTH, GROWTH = 1 << 21, 64, 1.25  # with Adagrad's state, 1 GiB
MOST_MEMORY = 1.1


class Model(L.LightningModule):
    def __init__(self, rows, is_keyed):
        super().__init__()
        self.rows, self.is_keyed, self.head = rows, is_keyed, nn.Linear(WIDTH, 1)

    def configure_model(self):
        self.table = (KeyedEmbedding if self.is_keyed else nn.Embedding)(self.rows, WIDTH, sparse=True)

    def training_step(self, ids):
        return self.head(self.table(ids)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters())


def _fit(rows, is_keyed, batches, callbacks=(), ckpt_path=None):
    trainer = make_trainer(everywhere("row_wise"), max_epochs=2 if ckpt_path else 1, callbacks=list(callbacks))
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        trainer.fit(Model(rows, is_keyed), Batches(batches), ckpt_path=ckpt_path)
    return trainer


def _save(rows, is_keyed, path):
    """A keyed table is first filled to half, since only the keys that it holds have to move."""
    _fit(rows, is_keyed, torch.arange(rows // 2 if is_keyed else 64).split(1 << 16)).save_checkpoint(path)


def _measure(is_keyed, path, is_warm):
    """Seconds, and the peak resident memory beyond that of the process before the fit."""
    _fit(64, is_keyed, [torch.arange(8)])  # what a process loads for its first fit would flatter the ratio
    peak, start, batches = start_peak(), time.perf_counter(), [torch.arange(64)]
    _fit(ROWS, is_keyed, batches, [WarmStart(path)]) if is_warm else _fit(ROWS, is_keyed, batches, ckpt_path=path)
    return time.perf_counter() - start, peak()


def _measure_writing(path, folder):
    peak, start = start_peak(), time.perf_counter()
    consolidate(path, folder, max_shard_size="100MB")
    return time.perf_counter() - start, peak()


def _on_new_ranks(function, *args, size=2):
    with Ranks(size) as ranks:
        return ranks.run(function, *args, seconds=600)


def run() -> None:
    print(f"A fit of one step on two ranks, with a table of {ROWS:,} × {WIDTH} and Adagrad: the most memory on a rank.")
    print(f"The warm start grows the table {GROWTH}×. Target: at most {MOST_MEMORY}× the memory of the resume.\n")
    print(f"{'':24}  {'Resume MiB':>10}  {'Warm MiB':>8}  {'Ratio':>5}  {'Resume s':>8}  {'Warm s':>6}  Target")
    for is_keyed in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, "same"), Path(folder, "smaller")]
            for rows, path in zip((ROWS, int(ROWS / GROWTH)), paths, strict=True):
                _on_new_ranks(_save, rows, is_keyed, path)
            for kind in ("directory",) if is_keyed else ("directory", "folder", "ordinary file"):
                sources = paths
                if kind == "folder":  # no run resumes from one
                    sources = [paths[0], Path(folder, "pieces")]
                    (writing,) = _on_new_ranks(_measure_writing, paths[1], sources[1], size=1)
                if kind == "ordinary file":
                    for path in paths:
                        consolidate(path, path.with_suffix(".ckpt"))
                    sources = [path.with_suffix(".ckpt") for path in paths]
                results = [_on_new_ranks(_measure, is_keyed, path, path is sources[1]) for path in sources]
                (resume_time, resume), (warm_time, warm) = (map(max, zip(*x, strict=True)) for x in results)
                print(
                    f"{('keyed, ' if is_keyed else 'plain, ') + kind:24}  {resume / MIB:10.0f}  {warm / MIB:8.0f}  "
                    f"{warm / resume:5.2f}  {resume_time:8.2f}  {warm_time:6.2f}  "
                    f"{'met' if warm <= MOST_MEMORY * resume else 'MISSED'}"
                )
    seconds, peak = writing
    table_bytes = int(ROWS / GROWTH) * WIDTH * 4
    print(f"\nWriting the folder, with a table of {table_bytes / MIB:.0f} MiB: {peak / MIB:.0f} MiB, {seconds:.2f} s")


if __name__ == "__main__":
    run()
