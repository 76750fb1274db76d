"""A user's script, which `test_launching.py` starts in each of the ways that Lightning knows."""

import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn

from lightning_shard import Reshard
from tests.models import Zoo, assert_same, loader, make_trainer, train_plainly, zoo_batch
from tests.ranks import rank
from tests.trainer.helpers import MIXED


class Launched(Zoo):
    def train_dataloader(self):
        return loader(4 + rank())

    def test_dataloader(self):
        return loader(1)

    def test_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), batch_size=1)

    def predict_dataloader(self):
        return loader(1)

    def predict_step(self, batch, batch_idx):
        return self(batch)


def trains(**options):
    trainer = make_trainer(MIXED, **options)
    trainer.fit(model := Launched())
    reference = train_plainly(Zoo(), sizes=[2] * 4)
    assert_same(trainer, reference)
    torch.testing.assert_close(trainer.predict(model), [reference(zoo_batch(rank(), 0))])
    print(f"rank {trainer.global_rank} on node {trainer.node_rank} matches\n", end="", flush=True)
    return model


def by_subprocess():
    model = trains(devices=2)
    batches = loader(2)
    batches.batches[1]["user"][0] = 37 * rank()
    make_trainer(MIXED, devices=2).fit(model, batches)


def by_torchrun():
    trains(devices=1, num_nodes=2)


class OnMeta(Launched):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(37, 10, device="meta")

    def configure_model(self):
        self.late = nn.Embedding(4, 4)

    def on_fit_start(self):
        start = self.trainer.strategy.full_state_dict()
        if self.global_rank == 0:
            torch.save(start, "start.pt")


class Failing(Launched):
    def on_train_end(self):
        raise ValueError("no luck")


class Interrupted(Launched):
    def on_before_backward(self, loss):
        if self.global_rank == 1 and self.global_step == 0:
            signal.raise_signal(signal.SIGINT)


def from_a_notebook():
    trainer = make_trainer(MIXED, {"start_method": "fork"}, devices=2, callbacks=[OnExceptionCheckpoint(".", "last")])
    with pytest.raises(Exception, match="no luck"), pytest.warns(UserWarning, match="only the weights that it gave"):
        trainer.fit(Failing())
    assert not Path("last.ckpt").exists()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(Exception, match="exit code 130"):
        make_trainer(MIXED, {"start_method": "fork"}, devices=2).fit(Interrupted())
    trained = []
    for method in ("fork", "spawn"):
        model, moves = OnMeta(), Reshard(at={2: {"user": {"sharding": "column_wise"}}})
        trainer = make_trainer(MIXED, {"start_method": method}, devices=2, callbacks=[moves])
        with pytest.warns(UserWarning, match=r"tables \['late'\] were built in the spawned ranks"):
            trainer.fit(model)
        assert trainer.strategy.plan.tables["user"].sharding == "column_wise"
        trained.append((method, model, trainer, torch.load("start.pt")))
        if method == "fork":
            (result,) = trainer.test(model, verbose=False)
    for method, model, trainer, start in trained:  # only now, as a process that has run backward should not fork
        reference = Zoo()
        reference.load_state_dict(start, strict=False)
        assert reference.user.weight.std() > 0.5
        assert type(model.user) is nn.Embedding
        torch.testing.assert_close(model.state_dict(), train_plainly(reference, sizes=[2] * 4).state_dict())
        assert_same(trainer, reference)
        trainer.save_checkpoint(f"{method}.ckpt")
        torch.testing.assert_close(torch.load(f"{method}.ckpt")["state_dict"], reference.state_dict())
        if method == "fork":
            assert result["loss"] == pytest.approx(reference.loss(zoo_batch(0, 0)).item(), abs=1e-5)
        print(f"the parent matches after {method}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="lightning")
    globals()[sys.argv[1]]()
