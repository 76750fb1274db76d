"""The strategy's collectives refuse unequal tensors on all ranks, and `pad_evaluation` gives DDP's batches."""

from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed import all_gather
from torch.utils.data import DataLoader, DistributedSampler

from lightning_shard import ShardedEmbeddingStrategy
from lightning_shard.comm.headers import Headers
from tests.legs import error_of
from tests.models import Batches, Zoo, fit, make_trainer
from tests.ranks import rank, world


class Gathering(Zoo):
    def __init__(self, where):
        super().__init__()
        self.where, self.seen, self.gathered = where, [], []

    def validation_step(self, ids, batch_idx):
        self.seen.append(ids)
        self.log("mean", self.user(ids).mean(), sync_dist=True, batch_size=len(ids))
        if self.where == "raw gather":
            parts = [torch.empty_like(ids) for _ in range(world())]
            all_gather(parts, ids)
            self.gathered.append(torch.cat(parts).tolist())
        if self.where == "raw sum":
            dist.all_reduce(self.user(ids).sum())
        if self.where == "step":
            self.gathered.append(self.all_gather(ids).tolist())

    def on_validation_epoch_end(self):
        if self.where == "epoch end":
            self.gathered.append(self.all_gather(torch.cat(self.seen)).tolist())
        if self.where == "list at the epoch's end":
            self.all_gather(self.seen)
        if self.where == "raw at the epoch's end":
            dist.broadcast(torch.cat(self.seen), 0)

    def predict_step(self, ids):
        self.all_gather(ids)


def gathers_unevenly(where, batch_size):
    return error_of(make_trainer().validate, Gathering(where), DataLoader(range(7), batch_size), verbose=False)


@pytest.mark.parametrize(
    ("where", "batch_size", "message"),
    [
        ("step", 2, "ranks [0] have [2] of torch.int64; ranks [1] have [1] of torch.int64"),
        ("epoch end", 2, "ranks [0] have [4] of torch.int64; ranks [1] have [3] of torch.int64"),
        ("step", 3, "The ranks are out of step"),
        ("list at the epoch's end", 3, "ranks [0] are waiting for an all-gather"),
        ("raw gather", 2, "ranks [0] have [2, 2] elements of torch.int64; ranks [1] have [1, 1] elements"),
        ("raw sum", 3, "ranks [0] are waiting for a `torch.distributed` collective"),
        ("raw at the epoch's end", 2, "ranks [0] have [4] elements of torch.int64; ranks [1] have [3] elements"),
    ],
    ids=[
        "a shorter batch",
        "at the epoch's end",
        "one batch fewer",
        "a list",
        "raw, shorter",
        "raw, fewer",
        "raw, end",
    ],
)
def test_an_uneven_all_gather_raises_on_all_ranks_and_names_the_option(ranks, where, batch_size, message):
    for error in ranks(2).run(gathers_unevenly, where, batch_size):
        assert message in error
        assert "pad_evaluation=True" in error


def errors_that_padding_would_not_mend():
    own_batches = Batches([torch.arange(1 + rank())])
    errors = [error_of(make_trainer().validate, Gathering("step"), own_batches, verbose=False)]
    for pads in (False, True):
        trainer = make_trainer(strategy={"pad_evaluation": pads})
        errors.append(error_of(trainer.predict, Gathering(None), DataLoader(range(7), 2)))
    return errors


def test_the_option_is_not_named_where_it_would_not_help(ranks):
    for errors in ranks(2).run(errors_that_padding_would_not_mend):
        assert all("one shape and dtype" in error and "pad_evaluation" not in error for error in errors), errors


def pads_as_ddp_does(where):
    def outcome(trainer, loader):
        model = Gathering(where)
        (metrics,) = trainer.validate(model, loader, verbose=False)
        return model.gathered, metrics["mean"]

    data = range(7)
    ddp = make_trainer(classes=(L.Trainer, lambda _, **options: DDPStrategy(**options)))
    gathered, mean = outcome(ddp, DataLoader(data, 3))
    own = DataLoader(data, 3, sampler=DistributedSampler(data, world(), rank(), shuffle=False))
    (unpadded,) = make_trainer().validate(Gathering(None), own, verbose=False)
    assert unpadded["mean"] != pytest.approx(mean)
    for loader in (DataLoader(data, 3), own):
        assert outcome(make_trainer(strategy={"pad_evaluation": True}), loader) == (gathered, pytest.approx(mean))


@pytest.mark.parametrize("where", ["step", "epoch end", "raw gather"])
def test_padded_evaluation_has_the_batches_and_results_of_ddp(ranks, where):
    ranks(2).run(pads_as_ddp_does, where)


def test_pad_evaluation_takes_only_a_bool():
    with pytest.raises(TypeError, match="pad_evaluation must be True or False"):
        ShardedEmbeddingStrategy(pad_evaluation="no")


def survives_unequal_tensors():
    def check(strategy):
        unequal = {
            "ranks [1] have [3] of torch.float32": torch.ones(2 + rank()),
            "ranks [1] have [2, 3] of torch.float32": torch.ones((2, 3) if rank() else (3, 2)),
            "ranks [1] have [2] of torch.float16": torch.ones(2, dtype=torch.float16 if rank() else torch.bfloat16),
        }
        for group in (None, subgroup):
            for message, tensor in unequal.items():
                for collective in (strategy.all_gather, strategy.reduce):
                    assert message in error_of(collective, tensor.to(strategy.root_device), group)
            assert strategy.reduce(torch.ones(2, device=strategy.root_device), group, "sum").tolist() == [2, 2]

    model, subgroup = Zoo(), dist.new_group([0, 1])
    model.on_train_batch_end = lambda *_: check(model.trainer.strategy)
    check(fit(model, steps=1).strategy)


def test_unequal_shapes_and_dtypes_are_refused_in_training_after_it_and_in_a_users_group(ranks):
    ranks(2).run(survives_unequal_tensors)


def reduces_without_one_rank():
    model = Zoo()
    model.validation_step = lambda values: model.trainer.strategy.reduce(values)
    batches = Batches([torch.ones(1 + rank())] if rank() < 2 else [])
    return error_of(make_trainer().validate, model, batches, verbose=False)


def test_a_rank_without_batches_also_hears_of_unequal_tensors(ranks):
    for error in ranks(3).run(reduces_without_one_rank):
        assert "ranks [0] have [1] of torch.float32; ranks [1] have [2] of torch.float32" in error


def counts_headers():
    def count(*_):
        strategy = model.trainer.strategy
        for collective in (strategy.all_gather, strategy.reduce):
            with mock.patch.object(Headers, "start", autospec=True, side_effect=Headers.start) as start:
                collective(torch.ones(2, device=strategy.root_device))
            counts.append(start.call_count)

    model, counts = Zoo(), []
    model.on_train_batch_end = count
    fit(model, steps=1)
    return counts


def test_a_collective_in_training_takes_one_header(ranks):
    assert ranks(2).run(counts_headers) == [[1, 1]] * 2
