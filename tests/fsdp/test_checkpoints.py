"""Checkpoints hold the blocks and their optimizer state as shards, and do not depend on FSDP2."""

import pytest
import torch

from lightning_shard import WarmStart
from lightning_shard.checkpoint.reader import Reader, StoredTensor
from tests.fsdp.models import ROW_WISE, ByHand, Language, Normalized, fit_sharded, text
from tests.legs import STEPS, assert_holds, error_of, leg
from tests.models import assert_same, train_plainly
from tests.ranks import rank

BLOCKS = {"shard_dense": True}


def run_leg(make, optimizer, folder, number, strategy):
    load = folder / f"{number - 1}.ckpt" if number > 1 else None
    model = make(optimizer, number - 1)
    leg(model, ROW_WISE, load, folder / f"{number}.ckpt", number=number, make_batch=text, strategy=strategy)


@pytest.mark.parametrize(
    "optimizer",
    ["adamw", pytest.param("row_wise", marks=pytest.mark.slow), Normalized],
    ids=["adamw", "rows", "unknown"],
)
def test_a_run_resumes_on_any_world_size_with_or_without_blocks(ranks, tmp_path, optimizer):
    legs = [
        (2, Language, BLOCKS | {"async_checkpoints": True, "incremental_checkpoints": True}),
        (3, Language, BLOCKS | {"state_dict_type": "full"}),
        (2, ByHand, {}),
        (1, Language, {}),
        (2, Language, {"partition_optimizer": optimizer == "adamw"}),
        (3, ByHand, {}),
    ]
    for number, (size, make, strategy) in enumerate(legs, 1):
        ranks(size).run(run_leg, make, optimizer, tmp_path, number, strategy)
    sizes = [size for size, _, _ in legs for _ in range(STEPS)]
    assert_holds(tmp_path / "6.ckpt", train_plainly(Language(optimizer), len(sizes), text, sizes=sizes), 1e-4)

    tensors = Reader(tmp_path / "6.ckpt").manifest["tensors"]
    for key in (key for key in tensors if "layers.0.up.weight" in key and not key.endswith(".step")):
        assert [chunk["shape"][0] for chunk in tensors[key]["chunks"]] == [3, 3, 1]


def rows_read(folder):
    run_leg(Language, "adamw", folder, 1, {})
    rows, fill = {}, StoredTensor._fill

    def note(stored, offset, target, *args):
        rows[stored.key] = target.shape[:1]
        fill(stored, offset, target, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoredTensor, "_fill", note)
        run_leg(Language, "adamw", folder, 2, BLOCKS)
    return [shape[0] for key, shape in rows.items() if "layers.0.up.weight" in key and shape]


def test_a_rank_reads_only_its_rows_of_the_blocks_and_of_their_state(ranks, tmp_path):
    assert ranks(2).run(rows_read, tmp_path) == [[4, 4, 4], [3, 3, 3]]


def loads_whole_tensors():
    model = Language()
    trainer = fit_sharded(model, 1)
    state = Language(seed=5).state_dict()
    model.load_state_dict(state)
    assert_same(trainer, state, 0)
    assert "size mismatch for mix.0.bias" in error_of(model.load_state_dict, state | {"mix.0.bias": torch.ones(3)})


def test_load_state_dict_takes_a_plain_models_weights(ranks):
    ranks(2).run(loads_whole_tensors)


def starts_warm(folder):
    run_leg(Language, "adamw", folder, 1, BLOCKS)
    reference = train_plainly(Language(), STEPS, text)
    saved = reference.trained_with[0]
    reference.make_optimizer = lambda _: saved
    trainer = fit_sharded(Language(seed=rank() + 1), callbacks=[WarmStart(folder / "1.ckpt")])
    assert_same(trainer, train_plainly(reference, 3, text))


def test_a_warm_start_fills_the_blocks_and_their_state(ranks, tmp_path):
    ranks(2).run(starts_warm, tmp_path)


@pytest.mark.gpu
def test_blocks_resume_on_gpus(gpus, tmp_path):
    for number in (1, 2):
        gpus.run(run_leg, Language, "adamw", tmp_path, number, BLOCKS)
    assert_holds(tmp_path / "2.ckpt", train_plainly(Language(), 2 * STEPS, text, sizes=[gpus.size] * 2 * STEPS), 1e-4)
