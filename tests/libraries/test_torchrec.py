"""TorchRec's own DLRM, with its EmbeddingBagCollection, KeyedJaggedTensor and optimizers."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.libraries.parity import (
    STEPS,
    Wrapper,
    assert_equal,
    equals_ddp,
    every_layout,
    seeded,
    train_sharded,
    train_with_ddp,
    trainer_for,
)

ROWS = {"user": 37, "item": 53, "tag": 11}
FEATURES = {"user": "user", "item": "item", "history": "item", "tag": "tag"}  # each with its table
BATCH = 6
adagrad = partial(torch.optim.Adagrad, lr=0.1, eps=1e-3)


def make_batch(draw):
    from torchrec import KeyedJaggedTensor

    lengths = draw(4, len(FEATURES), BATCH)
    ids = [draw(ROWS[table], int(bags.sum())) for table, bags in zip(FEATURES.values(), lengths, strict=True)]
    sparse = KeyedJaggedTensor.from_lengths_sync(list(FEATURES), torch.cat(ids), lengths.flatten().int())
    return {"dense": draw(100, BATCH, 3) / 100, "sparse": sparse, "clicked": draw(2, BATCH).float()}


def loss(model, batch):
    logits = model(batch["dense"], batch["sparse"]).squeeze(1)
    return nn.functional.binary_cross_entropy_with_logits(logits, batch["clicked"])


def make_dlrm(rows=ROWS, device=None, tag_init=None):
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType
    from torchrec.models.dlrm import DLRM

    tables = [
        EmbeddingBagConfig(
            name=name,
            num_embeddings=count,
            embedding_dim=16,
            feature_names=[feature for feature, table in FEATURES.items() if table == name],
            pooling=PoolingType.MEAN if name == "tag" else PoolingType.SUM,
            init_fn=tag_init if name == "tag" else None,
        )
        for name, count in rows.items()
    ]
    return DLRM(EmbeddingBagCollection(tables, device=device), 3, [8, 16], [16, 1])


def dlrm():
    return Wrapper(make_dlrm(), loss, make_batch, adagrad)


class Combined(Wrapper):
    """TorchRec hands the closure to each of the two optimizers, so Lightning runs a batch twice."""

    def configure_optimizers(self):
        from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

        tables = dict(self.model.sparse_arch.named_parameters("sparse_arch"))
        dense = {name: parameter for name, parameter in self.model.named_parameters() if name not in tables}
        # Adagrad has its state from the start, and a KeyedOptimizer loads only into state that exists.
        return CombinedOptimizer(
            [KeyedOptimizerWrapper(tables, adagrad), KeyedOptimizerWrapper(dense, partial(adagrad, lr=0.02))]
        )


class CombinedByHand(Combined):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(self.model, batch))
        optimizer.step()


def combined():
    return Combined(make_dlrm(), loss, make_batch)


def combined_by_hand():
    return CombinedByHand(make_dlrm(), loss, make_batch)


def in_backward():
    """The tables are stepped during backward, and the Trainer's optimizer has only the rest."""
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    model = make_dlrm()
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.sparse_arch.parameters(), adagrad.keywords)

    def optimizer(_):
        return adagrad([parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())])

    return Wrapper(model, loss, make_batch, optimizer)


@every_layout
@pytest.mark.parametrize("build", [dlrm, combined, combined_by_hand])
def test_equals_ddp(ranks, build, layout):
    ranks(2).run(equals_ddp, build, layout)


def step_in_backward(layout):
    """DDP steps in backward only on an accelerator, so the reference steps after it, which gives the same result."""
    expected = train_with_ddp(dlrm).state_dict()
    assert_equal(train_sharded(in_backward, layout).strategy.full_state_dict(), expected)


@every_layout
def test_an_optimizer_in_backward_equals_ddp(ranks, layout):
    ranks(2).run(step_in_backward, layout)


def resume(layout, directory):
    expected = train_with_ddp(combined, max_epochs=2).state_dict()

    trainer, module = trainer_for(None), seeded(combined)
    trainer.fit(seeded(combined))
    trainer.save_checkpoint(directory / "plain.ckpt")
    trainer_for(None, max_epochs=2).fit(module, ckpt_path=directory / "plain.ckpt")
    assert_equal(module.state_dict(), expected)

    train_sharded(combined, layout).save_checkpoint(directory / "sharded.ckpt")
    for name in ("sharded.ckpt", "plain.ckpt"):
        resumed = train_sharded(combined, layout, ckpt_path=directory / name, max_epochs=2)
        assert_equal(resumed.strategy.full_state_dict(), expected)


@every_layout
def test_a_combined_optimizer_resumes(ranks, layout, tmp_path):
    ranks(2).run(resume, layout, tmp_path)


class WarmedUp(Wrapper):
    """Adam's state is made late, and the warm-up keeps its count in that state, under a parameter of its own."""

    def configure_optimizers(self):
        from torchrec.optim import KeyedOptimizerWrapper, WarmupOptimizer, WarmupPolicy, WarmupStage

        keyed = KeyedOptimizerWrapper(dict(self.model.named_parameters()), self.make_optimizer)
        return WarmupOptimizer(keyed, [WarmupStage(WarmupPolicy.LINEAR, max_iters=7, value=0.1)], lr=0.02)


def warmed_up():
    return WarmedUp(make_dlrm(), loss, make_batch)


def resume_a_warm_up(layout, directory):
    train_sharded(warmed_up, layout).save_checkpoint(directory / "a.ckpt")
    resumed = train_sharded(warmed_up, layout, ckpt_path=directory / "a.ckpt", max_epochs=2)
    assert_equal(resumed.strategy.full_state_dict(), train_with_ddp(warmed_up, max_epochs=2).state_dict())


@every_layout
def test_a_warm_up_optimizer_resumes(ranks, layout, tmp_path):
    ranks(2).run(resume_a_warm_up, layout, tmp_path)


def start_from_meta(layout):
    def build(device):
        rows = dict.fromkeys(ROWS, 1000)
        model = make_dlrm(rows, torch.device(device), tag_init=partial(nn.init.normal_, mean=0.5, std=0.1))
        return Wrapper(model, loss, make_batch, partial(torch.optim.SGD, lr=0))

    expected = seeded(partial(build, "cpu")).state_dict()
    actual = train_sharded(partial(build, "meta"), layout).strategy.full_state_dict()
    quantiles = torch.linspace(0.05, 0.95, 19)
    for name in ROWS:
        key = f"model.sparse_arch.embedding_bag_collection.embedding_bags.{name}.weight"
        table, plain = actual[key], expected[key]
        assert table.shape == plain.shape
        assert len(table.unique()) > 0.99 * table.numel(), "Shards repeat each other."
        torch.testing.assert_close(
            table.quantile(quantiles), plain.quantile(quantiles), atol=0.1 * plain.std().item(), rtol=0
        )


def start_sequences_from_meta():
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

    def build():
        config = EmbeddingConfig(name="item", num_embeddings=1000, embedding_dim=16)
        model = EmbeddingCollection([config], device=torch.device("meta"))
        _apply_optimizer_in_backward(torch.optim.Adagrad, model.parameters(), adagrad.keywords)
        return Wrapper(
            model,
            lambda model, batch: model(batch)["item"].values().sum(),
            lambda _: KeyedJaggedTensor.from_lengths_sync(["item"], torch.tensor([999]), torch.tensor([1])),
        )

    table = train_sharded(build, "row_wise").strategy.full_state_dict()["model.embeddings.item.weight"]
    assert table[:999].std() == pytest.approx(0.018, abs=0.001)
    assert table[999].mean() == pytest.approx(-0.1 * sum(step**-0.5 for step in range(1, STEPS + 1)), abs=0.02)


def test_a_meta_embedding_collection_starts_from_its_init_fn_and_steps_in_backward(ranks):
    ranks(2).run(start_sequences_from_meta)


@every_layout
def test_meta_tables_start_from_their_init_fn(ranks, layout):
    ranks(2).run(start_from_meta, layout)
