"""Filling and loading large tables shows a bar on one rank, and gives the same values."""

import io
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import torch
from lightning.pytorch.callbacks import ProgressBar
from torch import nn

from lightning_shard.plan import progress
from tests.keyed.models import Keyed, crowded, keyed_batch
from tests.models import Zoo, assert_same, everywhere, fit, loader, make_trainer
from tests.ranks import rank


class OnMeta(Zoo):
    def __init__(self):
        super().__init__()
        self.item = nn.Embedding(5000, 64, device="meta")


class Silent(ProgressBar):
    def disable(self):
        """Lightning calls this on every rank but the first."""


def run(model, tables, batches, *, is_large=True, shows=True, delay=0, ckpt_path=None):
    trainer = make_trainer(tables, max_epochs=2, enable_progress_bar=shows, callbacks=[Silent()] * shows)
    sizes = {"DELAY": delay, "STRETCH_BYTES": 256 if is_large else progress.STRETCH_BYTES}
    with (
        mock.patch.multiple(progress, **sizes),
        redirect_stderr(io.StringIO()) as shown,
        redirect_stdout(io.StringIO()),
    ):
        trainer.fit(model, batches, ckpt_path=ckpt_path)
    return trainer, shown.getvalue()


def shows_progress(folder):
    tables = {"item": {"sharding": "table_wise", "ranks": [1]}}
    small, shown = run(OnMeta(), tables, loader(1), is_large=False)
    assert "on rank" not in shown
    large, shown = run(OnMeta(), tables, loader(1))
    assert ("Filling tables on rank 1: 100%" in shown, "on rank 0" in shown) == (rank() == 1, False)
    assert_same(large, small.strategy.full_state_dict(), tolerance=0)
    assert "on rank" not in run(OnMeta(), tables, loader(1), shows=False)[1]
    assert "on rank" not in run(OnMeta(), tables, loader(1), delay=3600)[1]

    with crowded():
        fit(Keyed(), None, 2, keyed_batch).save_checkpoint(folder / "keyed.ckpt")
        arguments = everywhere("row_wise"), loader(1, keyed_batch)
        small, _ = run(Keyed(capacity=640), *arguments, is_large=False, ckpt_path=folder / "keyed.ckpt")
        large, shown = run(Keyed(capacity=640), *arguments, ckpt_path=folder / "keyed.ckpt")
    assert [f"Loading {what} on rank 0: 100%" in shown for what in ("tables", "optimizer state")] == [rank() == 0] * 2
    torch.testing.assert_close(large.strategy.full_state_dict(), small.strategy.full_state_dict(), atol=0, rtol=0)


def test_a_long_fill_or_load_shows_progress_on_one_rank(ranks, tmp_path):
    ranks(2).run(shows_progress, tmp_path)
