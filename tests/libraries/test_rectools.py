"""RecTools' SASRec with its default options. It uses the `pytorch_lightning` package and builds its own module."""

from functools import cache

import numpy as np
import torch

from tests.libraries.parity import (
    assert_equal,
    assert_sharded,
    drawer,
    every_layout,
    tables_in,
    tables_of,
    trainer_options,
)

USERS, ITEMS, EVENTS = 12, 41, 150
# Half a step of its Adam, whose `eps` of 1e-8 magnifies the rounding of gradients near zero. Under plain DDP, changing
# the first weights in their last bit moves the attention's key bias by 1e-4, and the tables by 1e-7.
DENSE_TOLERANCE = 5e-4


def dataset():
    """Items have a genre, which gives the model an EmbeddingBag beside its two Embeddings."""
    import pandas as pd
    from rectools import Columns
    from rectools.dataset import Dataset

    draw = drawer(0)
    events = pd.DataFrame(
        {
            Columns.User: draw(USERS, EVENTS).numpy(),
            Columns.Item: draw(ITEMS, EVENTS).numpy(),
            Columns.Weight: 1.0,
            Columns.Datetime: pd.date_range("2020-01-01", periods=EVENTS, freq="h"),
        }
    )
    genres = pd.DataFrame({"id": range(ITEMS), "feature": "genre", "value": draw(7, ITEMS).numpy()})
    return Dataset.construct(events, item_features_df=genres, cat_item_features=["genre"])


def get_trainer(layout):
    import pytorch_lightning as pl

    if layout is None:
        strategy = pl.strategies.DDPStrategy()
    else:
        from lightning_shard.pytorch_lightning import ShardedEmbeddingStrategy

        strategy = ShardedEmbeddingStrategy(tables_in(layout))
    return pl.Trainer(strategy=strategy, **trainer_options(max_epochs=3))


def fit_sasrec(layout):
    from rectools.models import SASRecModel

    torch.manual_seed(0)
    return SASRecModel(get_trainer_func=get_trainer, get_trainer_func_kwargs={"layout": layout}).fit(dataset())


def recommend(model):
    return model.recommend(users=np.arange(USERS), dataset=dataset(), k=3, filter_viewed=True)


@cache
def with_ddp():
    model = fit_sasrec(None)
    return model.lightning_model, recommend(model)


def sasrec(layout):
    plain, expected = with_ddp()
    model = fit_sasrec(layout)
    strategy = model.fit_trainer.strategy
    assert len(tables_of(plain)) == 3
    assert_sharded(strategy.plan, tables_of(plain), layout)
    trained, reference = strategy.full_state_dict(), plain.state_dict()
    assert_equal(trained, reference, DENSE_TOLERANCE)
    keys = [f"{name}.weight" for (name,) in tables_of(plain)]
    assert_equal({key: trained[key] for key in keys}, {key: reference[key] for key in keys})

    strategy.unshard()
    actual = recommend(model)
    assert len(actual) == 3 * USERS
    assert actual.drop(columns="score").equals(expected.drop(columns="score"))
    np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-3)


@every_layout
def test_sasrec_equals_ddp_and_recommends_the_same(ranks, layout):
    ranks(2).run(sasrec, layout)
