"""A hand-written loop with the dense part under FSDP2 equals one plain process."""

import pytest
import torch
from lightning.fabric.plugins import MixedPrecision
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from lightning_shard import RankError
from tests.fabric.loops import accumulates_and_clips, ending, make_fabric, set_up, train
from tests.fsdp.models import ROW_WISE, WORDS, Language, fit_sharded, is_sharded, text
from tests.keyed.models import Keyed, crowded, keyed_batch
from tests.models import OPTIMIZERS, assert_same, everywhere, loader, make_trainer, train_plainly
from tests.ranks import hardware, rank, world

BLOCKS = {"shard_dense": True}


def plainly(model, steps=3, **options):
    return train_plainly(model, steps, text, **options)


def optimizer_before_and_after():
    fabric = make_fabric(ROW_WISE, BLOCKS)
    model, optimizer = set_up(fabric, Language("adagrad", seed=rank()))  # rank 0's values win
    assert is_sharded(model) == (world() > 1)
    train(fabric, model, optimizer, 3, text)
    assert_same(fabric, plainly(Language("adagrad")))

    fabric = make_fabric(ROW_WISE, BLOCKS)
    model = fabric.setup_module(Language())
    model.mark_forward_method("loss")
    optimizer = fabric.setup_optimizers(OPTIMIZERS["adamw"](model.parameters()))
    train(fabric, model, optimizer, 1, text)
    fabric.strategy.reshard(everywhere("column_wise"))
    train(fabric, model, optimizer, 2, text, first=1)
    fabric.strategy.unshard()
    assert not is_sharded(model)
    torch.testing.assert_close(model.state_dict(), plainly(Language()).state_dict(), atol=1e-5, rtol=0)


def shard_by_hand(fabric, model, root):
    for module in [*model.layers, model] if root else model.layers:
        fully_shard(module, mesh=fabric.strategy.device_mesh)
    return model


def by_hand():
    for root in (False, True):
        fabric = make_fabric(ROW_WISE)
        with fabric.init_module():
            plain = Language()
        model, optimizer = set_up(fabric, shard_by_hand(fabric, plain, root))
        assert set(fabric.strategy.plan.tables) == {"words", "layers.1.memory"}
        with torch.no_grad():
            model.loss(text(rank(), 9))
        train(fabric, model, optimizer, 3, text)
        assert_same(fabric, plainly(Language()))

    fabric, plain = make_fabric(ROW_WISE), Language()
    fully_shard(plain.head, mesh=fabric.strategy.device_mesh)
    with pytest.raises(ValueError, match=r"table 'words' from a layer that was tied.*ignored_params"):
        set_up(fabric, plain)


def from_meta():
    for options in (BLOCKS, {}):
        fabric = make_fabric(ROW_WISE, options, precision="64-true")
        with torch.device("meta"):
            plain = Language("adagrad").double()
        model, optimizer = set_up(fabric, plain if options else shard_by_hand(fabric, plain, root=False))
        reference = Language("adagrad").double()
        reference.load_state_dict(fabric.strategy.full_state_dict())
        train(fabric, model, optimizer, 3, text)
        assert_same(fabric, plainly(reference), 1e-9)


def accumulation_and_clipping():
    accumulates_and_clips(make_fabric(ROW_WISE, BLOCKS), lambda: Language("sgd"), text)

    fabric = make_fabric(ROW_WISE, BLOCKS)  # the same by two forward passes and one backward pass
    model, optimizer = set_up(fabric, Language("sgd"))
    fabric.backward(sum(model.loss(text(rank(), step)) for step in range(2)) / 2)
    optimizer.step()
    assert_same(fabric, plainly(Language("sgd"), 2, accumulate=2))


def precisions():
    fabric = make_fabric(ROW_WISE, BLOCKS, precision="64-true")
    train(fabric, *set_up(fabric, Language("sgd")), 3, text)
    assert_same(fabric, plainly(Language("sgd").double()), 1e-9)

    fabric = make_fabric(ROW_WISE, BLOCKS, precision="bf16-mixed")
    train(fabric, *set_up(fabric, Language("sgd")), 3, text)
    reference = Language("sgd")
    reference.loss = torch.autocast("cpu", torch.bfloat16)(reference.loss)
    assert_same(fabric, plainly(reference), 0.02)

    scaler = torch.amp.GradScaler(hardware().device, init_scale=2.0**30, backoff_factor=2.0**-25)
    fabric = make_fabric(ROW_WISE, BLOCKS, plugins=MixedPrecision("16-mixed", hardware().device, scaler))
    model, optimizer = set_up(fabric, Language("sgd"))
    train(fabric, model, optimizer, 1, text)  # which overflows, and is skipped
    train(fabric, model, optimizer, 3, text, before_step=lambda: fabric.clip_gradients(model, optimizer, max_norm=100))
    assert_same(fabric, plainly(Language("sgd")), 0.01)


def keyed_tables():
    with crowded():
        fabric = make_fabric(ROW_WISE, BLOCKS)
        train(fabric, *set_up(fabric, Keyed()), make_batch=keyed_batch)
        assert_same(fabric, train_plainly(Keyed(), make_batch=keyed_batch))


def uneven_data():
    """No collective parts an evaluation from the training around it."""
    fabric = make_fabric(ROW_WISE, BLOCKS)
    model, optimizer = set_up(fabric, Language())
    own = DataLoader([text(rank(), step) for step in range(2 + rank())], batch_size=None)
    training = fabric.setup_dataloaders(own, use_distributed_sampler=False)
    samples = torch.arange(5 * (2 * world() + 1)).view(-1, 5) % WORDS
    validation = fabric.setup_dataloaders(DataLoader(samples, batch_size=2))
    totals = []
    for _ in range(2):
        with torch.inference_mode():
            totals.append(sum(model.loss(batch).item() * len(batch) for batch in validation))
        for batch in training:
            optimizer.zero_grad()
            fabric.backward(model.loss(batch))
            optimizer.step()
    expected = [plainly(Language(), steps).loss(samples).item() * len(samples) for steps in (0, 2)]
    assert fabric.all_reduce(torch.tensor(totals, device=fabric.device), reduce_op="sum").tolist() == pytest.approx(
        expected, abs=1e-4
    )
    assert_same(fabric, train_plainly(Language(), 4, lambda rank, step: text(rank, step % 2)))


def compiled():
    torch.compiler.reset()
    fabric, plain = make_fabric(ROW_WISE, BLOCKS), Language()
    model, optimizer = fabric.setup(torch.compile(plain, backend="eager"), plain.configure_optimizers())
    for step in range(3):
        batch = text(rank(), step)
        optimizer.zero_grad()
        fabric.backward(nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()))
        optimizer.step()
    assert_same(fabric, plainly(Language()))


def a_failure_on_one_rank():
    fabric = make_fabric(ROW_WISE, BLOCKS)
    model, optimizer = set_up(fabric, Language())

    def fail(*_):
        if rank() == world() - 1:
            raise KeyError("on purpose")

    with model.layers[1].up.register_forward_hook(fail), pytest.raises((KeyError, RankError), match="on purpose"):
        train(fabric, model, optimizer, 1, text)
    train(fabric, model, optimizer, 3, text)
    assert_same(fabric, plainly(Language()))


LOOPS = [
    optimizer_before_and_after,
    by_hand,
    from_meta,
    accumulation_and_clipping,
    precisions,
    keyed_tables,
    uneven_data,
    pytest.param(compiled, marks=pytest.mark.slow),
    a_failure_on_one_rank,
]


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_with_blocks_equals_one_plain_process(ranks, loop, size):
    ranks(size).run(ending, loop, seconds=60)


def goes_on(source, target, options, first):
    fabric = make_fabric(ROW_WISE, options)
    model, optimizer = set_up(fabric, Language(seed=1))
    state = {"model": model, "optimizer": optimizer, "global_step": 0}
    fabric.load(source, state)
    assert state["global_step"] == first
    train(fabric, model, optimizer, 1, text, first=first)
    fabric.save(target, state | {"global_step": first + 1})


def trainer_begins(path):
    fit_sharded(Language(), 1).save_checkpoint(path)


def trainer_ends(path, sizes):
    trainer = make_trainer(ROW_WISE, BLOCKS)
    trainer.fit(Language(seed=1), loader(1, text, first=len(sizes) - 1), ckpt_path=path)
    assert_same(trainer, plainly(Language(), len(sizes), sizes=sizes), 1e-4)


def test_checkpoints_pass_between_trainers_and_loops_with_and_without_blocks(ranks, tmp_path):
    legs = [(3, BLOCKS), (1, {}), (2, BLOCKS | {"state_dict_type": "full"}), (2, BLOCKS | {"async_checkpoints": True})]
    ranks(2).run(trainer_begins, tmp_path / "1.ckpt")
    for step, (size, options) in enumerate(legs, 1):
        ranks(size).run(ending, goes_on, tmp_path / f"{step}.ckpt", tmp_path / f"{step + 1}.ckpt", options, step)
    ranks(2).run(trainer_ends, tmp_path / "5.ckpt", [2, 3, 1, 2, 2, 2])


def saves_parts(path):
    """As loops do that were written for DDP."""
    first = make_fabric(ROW_WISE, BLOCKS)
    model, optimizer = set_up(first, Language())
    train(first, model, optimizer, 2, text)
    first.save(path, {"weights": model.state_dict(), "adam": optimizer.state_dict(), "layer": model.layers[1]})
    expected = plainly(Language(), 2).layers[1].state_dict()

    second = make_fabric(ROW_WISE, BLOCKS)
    model, optimizer = set_up(second, Language(seed=1))
    rest = second.load(path, {"layer": model.layers[1]})
    loaded = second.strategy.full_state_dict()
    torch.testing.assert_close({key: loaded[f"layers.1.{key}"] for key in expected}, dict(expected))
    model.load_state_dict(rest["weights"])
    optimizer.load_state_dict(rest["adam"])
    train(second, model, optimizer, 1, text, first=2)
    assert_same(second, plainly(Language()))


def test_state_dicts_and_parts_of_the_model_may_be_saved_and_loaded(ranks, tmp_path):
    ranks(2).run(ending, saves_parts, tmp_path / "parts.ckpt")


@pytest.mark.gpu
def test_a_loop_with_blocks_runs_on_an_accelerator(gpus):
    gpus.run(ending, optimizer_before_and_after)
    gpus.run(ending, uneven_data)
