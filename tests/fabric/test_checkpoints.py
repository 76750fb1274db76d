"""`fabric.save` and `fabric.load`, and the Trainer's checkpoints."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

from lightning_shard import WarmStart, consolidate
from lightning_shard.fabric import checkpoints
from lightning_shard.serving.summary import describe
from tests.fabric.loops import ending, make_fabric, set_up, train
from tests.keyed.models import Keyed, crowded, keyed_batch
from tests.models import Zoo, assert_same, everywhere, fit, loader, make_trainer, train_plainly
from tests.trainer.helpers import MIXED

ROWS = everywhere("row_wise")


class Scheduled(Zoo):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": StepLR(optimizer, 3, 0.5), "interval": "step"}}


def scheduled_loop(tables, options=None, seed=0):
    fabric = make_fabric(tables, options)
    model, optimizer = set_up(fabric, Zoo("adamw", seed=seed))
    return fabric, {"net": model, "adam": optimizer, "schedule": StepLR(optimizer, 3, 0.5)}


def go_on(fabric, state, first):
    for step in (first, first + 1):
        train(fabric, state["net"], state["adam"], 1, first=step)
        state["schedule"].step()


def saves(path, options):
    fabric, state = scheduled_loop(ROWS, options)
    go_on(fabric, state, 0)
    extras = {"step": 2, "epoch": torch.tensor(7), "callbacks": "mine", "critic": nn.Linear(1, 1, bias=False)}
    nn.init.constant_(extras["critic"].weight, 5)
    fabric.save(path, state | extras)


def resumes(path):
    fabric, state = scheduled_loop(MIXED, seed=1)
    state |= {"step": 0, "critic": nn.Linear(1, 1, bias=False)}
    with pytest.raises(KeyError, match="absent"):
        fabric.load(path, state | {"absent": 0})
    assert fabric.load(path, state) == {"epoch": 7, "callbacks": "mine"}
    assert state["step"] == 2 and state["critic"].weight.item() == 5
    go_on(fabric, state, 2)
    expected = train_plainly(Scheduled("adamw"), sizes=[2, 2, fabric.world_size, fabric.world_size])
    assert_same(fabric, expected)

    trainer = make_trainer(ROWS)
    trainer.fit(Scheduled("adamw", seed=1), loader(2, first=2), ckpt_path=path)
    assert_same(trainer, expected)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"partition_optimizer": True}, 1),
        ({"state_dict_type": "full"}, 2),
        pytest.param({"async_checkpoints": True, "incremental_checkpoints": True}, 3, marks=pytest.mark.slow),
    ],
)
def test_a_loop_and_a_trainer_resume_a_loops_checkpoint(ranks, tmp_path, options, size):
    ranks(2).run(ending, saves, tmp_path / "loop.ckpt", options)
    ranks(size).run(ending, resumes, tmp_path / "loop.ckpt")


def resumes_a_trainers(path):
    fit(Scheduled("adamw"), MIXED, steps=2).save_checkpoint(path)
    fabric, state = scheduled_loop(ROWS, seed=1)
    state["global_step"] = 0
    rest = fabric.load(path, state)
    assert state["global_step"] == 2 and "loops" in rest and "state_dict" not in rest
    go_on(fabric, state, 2)
    assert_same(fabric, train_plainly(Scheduled("adamw")))


def test_a_loop_resumes_a_trainers_checkpoint(ranks, tmp_path):
    ranks(2).run(ending, resumes_a_trainers, tmp_path / "trainer.ckpt")


def reads_in_other_ways(folder):
    path = folder / "loop.ckpt"
    expected = train_plainly(Scheduled("adamw"), 2)
    sources = [path, folder / "one.ckpt", folder / "one.safetensors", folder / "bare.pt"]
    for source in sources:
        fabric, state = scheduled_loop(MIXED, seed=1)
        fabric.load_raw(source, state["net"])
        assert_same(fabric, expected)

    for limit in (1 << 20, 0):
        with mock.patch.object(checkpoints, "_MOST_READ_AT_ONCE", limit):
            everything = fabric.load(path)
        assert set(everything) == {"net", "adam", "schedule", "step", "epoch", "callbacks", "critic"}
        torch.testing.assert_close(everything["net"], expected.state_dict(), atol=1e-5, rtol=0)

    fabric, state = scheduled_loop(ROWS, seed=1)
    assert fabric.load(folder / "plain.pt", state | {"absent": 0}, strict=False) == {"step": 2}
    go_on(fabric, state, 2)
    assert_same(fabric, train_plainly(Scheduled("adamw")))

    fabric.save(folder / "part.ckpt", {"net": state["net"]}, filter={"net": lambda key, _: "item" in key})
    with pytest.raises(RuntimeError, match="Missing key"):
        fabric.load(folder / "part.ckpt", {"net": state["net"]})
    fabric, state = scheduled_loop(MIXED, seed=1)
    fabric.load(folder / "part.ckpt", state, strict=False)
    item = train_plainly(Scheduled("adamw")).item.weight
    assert_same(fabric, Zoo(seed=1).state_dict() | {"item.weight": item})
    with pytest.raises(TypeError, match="a key of its own"):
        fabric.save(folder / "nested.ckpt", {"optimizers": [state["adam"]]})

    assert_same(fit(Zoo(lambda p: torch.optim.SGD(p, lr=0), seed=1), ROWS, 1, callbacks=[WarmStart(path)]), expected)


def test_other_readers_and_other_files(ranks, tmp_path):
    path = tmp_path / "loop.ckpt"
    ranks(2).run(ending, saves, path, {})
    assert "Step 2" in describe(path, verify=True)
    consolidate(path, tmp_path / "one.ckpt")
    consolidate(path, tmp_path / "one.safetensors")
    whole = torch.load(tmp_path / "one.ckpt")
    torch.save(whole["state_dict"], tmp_path / "bare.pt")
    as_under_ddp = {"adam": whole["optimizer_states"][0], "schedule": whole["lr_schedulers"][0], "step": 2}
    torch.save(as_under_ddp | {"net": whole["state_dict"]}, tmp_path / "plain.pt")
    ranks(2).run(ending, reads_in_other_ways, tmp_path)


def resumes_exactly(path, make_model, tables, options):
    with crowded():
        first = make_fabric(tables)
        model, optimizer = set_up(first, make_model())
        train(first, model, optimizer, 2, **options)
        first.save(path, {"optimizer": optimizer, "model": model})
        train(first, model, optimizer, 2, first=2, **options)

        second = make_fabric(tables)
        model, optimizer = set_up(second, make_model())
        second.load(path, {"optimizer": optimizer, "model": model})
        train(second, model, optimizer, 2, first=2, **options)
    assert_same(second, first.strategy.full_state_dict(), tolerance=0)


@pytest.mark.parametrize(
    "case", [(Keyed, ROWS, {"make_batch": keyed_batch}), (Zoo, everywhere("row_wise", dtype="bf16"), {})]
)
def test_keyed_and_half_size_tables_resume_exactly(ranks, tmp_path, case):
    ranks(2).run(ending, resumes_exactly, tmp_path / "loop.ckpt", *case)
