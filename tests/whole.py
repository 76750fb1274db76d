"""Models whose code is given as functions, run under the strategy and in one plain process."""

import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from tests.models import OPTIMIZERS, assert_same, fit, train_plainly

LAYOUTS = {
    "row_wise": {"sharding": "row_wise"},
    "column_wise": {"sharding": "column_wise"},
    "cached": {"sharding": "row_wise", "storage": "host", "cache_load_factor": 0.3},
    "table_wise": {"sharding": "table_wise"},
    "data_parallel": {"sharding": "data_parallel"},
}
USERS, ITEMS, WIDTH = 19, 61, 6


def batch_of(rank, step):
    draw = partial(torch.randint, generator=torch.Generator().manual_seed(100 * step + rank))
    return {"user": draw(USERS, (4 + rank,)), "item": draw(ITEMS, (4 + rank,))}


class Recommender(L.LightningModule):
    """`extra(model, batch)` is added to the loss, and `build(model)` may change the modules."""

    def __init__(self, extra=None, build=None, optimizer="adagrad", sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.extra, self.make_optimizer = extra, OPTIMIZERS.get(optimizer, optimizer)
        self.user = nn.Embedding(USERS, WIDTH, sparse=sparse)
        self.item = nn.Embedding(ITEMS, WIDTH, sparse=sparse)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.seen = []  # what hooks have read
        if build:
            build(self)

    def query(self, batch):
        return self.mix(self.user(batch["user"]))

    def loss(self, batch):
        loss = ((self.query(batch) * self.item(batch["item"])).sum(1) - 1).square().mean()
        return loss + self.extra(self, batch) if self.extra else loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def tie(model, **options):
    model.item = nn.Embedding(ITEMS, WIDTH, **options)
    model.head = nn.Linear(WIDTH, ITEMS)
    model.head.weight = model.item.weight


def tied_loss(model, batch):
    return F.cross_entropy(model.head(model.query(batch)), batch["item"])


def calling(**hooks):
    """A callback that calls each function with the module, in the hook of that name."""
    methods = {name: lambda _, trainer, module, *args, f=f, **kwargs: f(module) for name, f in hooks.items() if f}
    return type("Calling", (L.Callback,), methods)()


def check(layout, start=None, after_backward=None, after_batch=None, gathers=True, tolerance=2e-5, steps=3, **model):
    """Trains both ways with these hooks, and compares the weights and what the hooks have seen."""
    accumulate = model.pop("accumulate", 1)
    reference = Recommender(**model)
    torch.manual_seed(1)
    if start:
        start(reference)
    for step in range(0, steps, accumulate):
        before_step = after_backward and (lambda module, _: after_backward(module))
        train_plainly(reference, accumulate, batch_of, before_step=before_step, first=step, accumulate=accumulate)
        reference.configure_optimizers = partial(lambda optimizer: optimizer, reference.trained_with[0])
        if after_batch:
            after_batch(reference)
    callback = calling(
        on_train_start=lambda module: (torch.manual_seed(1), start and start(module)),
        on_before_optimizer_step=after_backward,
        on_train_batch_end=after_batch,
    )
    module = Recommender(**model)
    with gathering(gathers):
        trainer = fit(
            module,
            {"*": LAYOUTS.get(layout, {"sharding": layout})},
            steps,
            batch_of,
            callbacks=[callback],
            accumulate_grad_batches=accumulate,
        )
    assert not trainer.strategy.plan.unsharded
    assert_same(trainer, reference, tolerance)
    torch.testing.assert_close(module.seen, reference.seen, atol=tolerance, rtol=1e-4, check_device=False)
    return trainer, module, reference


@contextmanager
def gathering(is_allowed):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if is_allowed else "error", "This line gathers")
        warnings.filterwarnings("error", "The dense parameter")
        yield


@contextmanager
def named(case):
    """For many cases in one launch."""
    try:
        yield
    except BaseException as error:
        error.add_note(f"in the case {case!r}")
        raise


@contextmanager
def small_tiles():
    """So that these small tables take several."""
    with (
        mock.patch.dict("lightning_shard.plan.memory.SCORE_TILES", cpu=(3, 7), cuda=(3, 7)),
        mock.patch("lightning_shard.weight.remote.tiles.TILE_BYTES", 400),
    ):
        yield
