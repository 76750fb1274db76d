"""A warm start fills the blocks and their optimizer state, each rank with its own rows."""

import pytest
from torch.distributed.tensor import DTensor

from lightning_shard import WarmStart
from lightning_shard.checkpoint.reader import StoredTensor
from tests.callbacks.days import MONDAY, TUESDAY, Shop, assert_trains_like, by_hand, save_monday, shop_batch, warm_fit
from tests.fsdp.models import ROW_WISE, Normalized
from tests.models import train_plainly

BLOCKS = {"shard_dense": True}


def grows(folder, optimizer, strategy):
    """The output layer is a block here. Of its 47 rows, the first rank has only old ones and the last only new ones."""
    path = folder / "monday.ckpt"
    save_monday(Shop(MONDAY, optimizer, tied=False), path, ROW_WISE, strategy=strategy)
    monday = train_plainly(Shop(MONDAY, optimizer, tied=False), 3, shop_batch, sizes=[3] * 3)

    model = Shop(TUESDAY, optimizer, seed=1, tied=False)
    trainer, _ = warm_fit(model, [WarmStart(path)], ROW_WISE, strategy=BLOCKS)
    assert isinstance(model.out.weight, DTensor)
    reference = by_hand(Shop(TUESDAY, optimizer, seed=1, tied=False), monday, first_sum=0.25 * (optimizer == "adagrad"))
    assert_trains_like(trainer, reference)


@pytest.mark.parametrize(
    ("optimizer", "strategy"),
    [("adagrad", BLOCKS), ("row_wise", {}), ("fused", BLOCKS | {"state_dict_type": "full"}), (Normalized, BLOCKS)],
    ids=["adagrad", "row_wise", "file", "unknown"],
)
def test_a_block_that_has_grown_keeps_its_rows_and_their_state(ranks, tmp_path, optimizer, strategy):
    ranks(3).run(grows, tmp_path, optimizer, strategy)


def rows_read(path):
    save_monday(Shop(MONDAY), path, ROW_WISE)
    rows, fill = [], StoredTensor._fill

    def note(stored, offset, target, *args):
        if "mix.weight" in stored.key and target.dim():
            rows.append(len(target))
        fill(stored, offset, target, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoredTensor, "_fill", note)
        warm_fit(Shop(MONDAY), [WarmStart(path)], ROW_WISE, strategy=BLOCKS)
    return rows


def test_a_rank_reads_only_its_rows_of_a_block_and_of_its_state(ranks, tmp_path):
    assert ranks(2).run(rows_read, tmp_path / "monday.ckpt") == [[5, 5], [4, 4]]
