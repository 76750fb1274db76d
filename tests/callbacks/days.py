"""A model whose tables change from one day to the next, and a warm start done by hand in plain torch."""

import contextlib
import io
from functools import partial

import lightning as L
import torch
from torch import nn

from tests.models import OPTIMIZERS, assert_same, fit, loader, make_trainer, train_plainly
from tests.ranks import rank, world

MONDAY = {"user": 20, "item": 20, "shop": 20, "tags": 13}  # of one shape, so that only names tell them apart
TUESDAY = {"city": 5, "item": 47, "user": 20, "tags": 14}
MAKERS = OPTIMIZERS | {
    "adagrad": partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.25),
    "nadam": partial(torch.optim.NAdam, lr=0.02, eps=1e-3),
    "fused": partial(torch.optim.Adam, lr=0.02, eps=1e-3, fused=True),
}


class Shop(L.LightningModule):
    """Its output layer is tied to `item`, and has a bias that grows with it."""

    def __init__(self, rows, optimizer="adagrad", seed=0, width=9, tied=True):
        super().__init__()
        torch.manual_seed(seed)
        self.make_optimizer = MAKERS.get(optimizer, optimizer)
        self.tables = nn.ModuleDict(
            {
                name: (nn.EmbeddingBag if name == "tags" else nn.Embedding)(count, width, padding_idx=1)
                for name, count in rows.items()
            }
        )
        self.mix, self.scale = nn.Linear(width, width), nn.Parameter(torch.ones(()))
        self.register_buffer("shift", torch.randn(width))
        if "item" in rows:
            self.out = nn.Linear(width, rows["item"])
            self.out.weight = self.tables["item"].weight if tied else self.out.weight

    def loss(self, ids):
        found = [table(ids % table.num_embeddings) for table in self.tables.values()]
        hidden = self.mix(sum(x.mean(1) if x.dim() == 3 else x for x in found) + self.shift).tanh() * self.scale
        return (self.out(hidden) if hasattr(self, "out") else hidden).square().mean()

    def training_step(self, ids):
        return self.loss(ids)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def shop_batch(rank, step):
    return torch.randint(1000, (6, 2), generator=torch.Generator().manual_seed(100 * step + rank))


def save_monday(model, path, tables=None, **options):
    fit(model, tables, 3, shop_batch, **options).save_checkpoint(path)


def save_plainly(model, path):
    """An ordinary checkpoint of a model from `train_plainly`."""
    if rank() == 0:
        states = [optimizer.state_dict() for optimizer in model.trained_with]
        torch.save({"state_dict": model.state_dict(), "optimizer_states": states, "global_step": 3}, path)


def by_hand(new, old, renamed=None, with_state=True, first_sum=0.0):
    """Copy what `old` has into `new`. `renamed` maps new names to old ones. Its next optimizer has the state."""
    renamed, optimizer = renamed or {}, new.configure_optimizers()
    saved, olds = old.state_dict(), dict(old.named_parameters())
    for key, value in new.state_dict().items():
        if (source := saved.get(renamed.get(key, key))) is not None:
            (value[: len(source)] if value.dim() else value).copy_(source)
    for key, parameter in new.named_parameters() if with_state else ():
        for name, value in old.trained_with[0].state.get(olds.get(renamed.get(key, key)), {}).items():
            if torch.is_tensor(value) and value.dim():
                added = value.new_full((len(parameter) - len(value), *value.shape[1:]), first_sum * (name == "sum"))
                value = torch.cat([value, added])
            optimizer.state[parameter][name] = value.clone() if torch.is_tensor(value) else value
    new.configure_optimizers = lambda: optimizer
    return new


def warm_fit(model, callbacks, tables=None, make_batch=shop_batch, steps=3, ckpt_path=None, **options):
    """The Trainer, and the lines that this rank printed, with single spaces."""
    trainer = make_trainer(tables, callbacks=callbacks, **options)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        trainer.fit(model, loader(steps, make_batch), ckpt_path=ckpt_path)
    return trainer, [" ".join(line.split()) for line in output.getvalue().splitlines()]


def assert_trains_like(trainer, reference, make_batch=shop_batch):
    assert trainer.global_step == 3
    assert_same(trainer, train_plainly(reference, 3, make_batch, sizes=[world()] * 3))
