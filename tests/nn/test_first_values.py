"""The first values of deferred tables that are copied, or described by TorchRec's configs."""

import warnings
from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from torch import nn

from tests.models import LAYOUTS, make_trainer
from tests.ranks import rank


class Built(L.LightningModule):
    def __init__(self, build, late):
        super().__init__()
        self.build, self.parts = build, None if late else build()

    def configure_model(self):
        self.parts = self.build() if self.parts is None else self.parts

    def training_step(self, batch):
        raise NotImplementedError

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def first_values(build, tables, late=True):
    torch.manual_seed(rank())
    trainer = make_trainer(tables, limit_train_batches=0)
    trainer.fit(Built(build, late), [])
    return {key.split(".")[-2]: value for key, value in trainer.strategy.full_state_dict().items()}


def family():
    original = nn.Embedding(40, 8)
    parts = {name: deepcopy(original) for name in ("copy", "scaled", "redrawn", "head", "other_head", "whole")}
    parts |= {"original": original, "fresh": nn.Embedding(40, 8), "copy_of_copy": deepcopy(parts["copy"])}
    parts["copy"].requires_grad_(False)
    parts["scaled"].weight.data.mul_(2)
    nn.init.normal_(parts["redrawn"].weight)
    parts["head"].weight.data[:5].normal_()
    parts["other_head"].weight.data[:5].normal_()
    with warnings.catch_warnings(action="ignore"):
        parts["whole"].weight.data.add_(torch.ones(8))
    parts["copy_of_whole"] = deepcopy(parts["whole"])
    parts["whole"].weight.data.add_(1)
    parts["former"] = nn.Embedding(40, 8)
    parts["latter"] = deepcopy(parts["former"])
    parts["kept"] = deepcopy(parts["former"])
    nn.init.normal_(parts["former"].weight)
    assert isinstance(parts["latter"].weight, nn.Parameter)
    return nn.ModuleDict(parts)


def copies():
    for layout in LAYOUTS:
        values = SimpleNamespace(**first_values(family, {"*": layout}))
        original = values.original
        for same in (values.copy, values.copy_of_copy, values.scaled / 2, values.whole - 2, values.copy_of_whole - 1):
            torch.testing.assert_close(same, original)
        assert torch.equal(values.head[5:], original[5:])
        assert torch.equal(values.latter, values.kept)
        independent = [
            original,
            values.fresh,
            values.redrawn,
            values.head,
            values.other_head,
            values.former,
            values.kept,
        ]
        assert len({tuple(table[0].tolist()) for table in independent}) == len(independent)


def test_a_copy_of_a_deferred_table_has_its_values_until_one_of_them_is_changed(ranks):
    ranks(2).run(copies)


class BagCollection(nn.Module):
    """Shaped like TorchRec's, which does not initialise its tables on the meta device."""

    def __init__(self, device="meta"):
        super().__init__()
        self.configs = [
            SimpleNamespace(name="small", init_fn=partial(nn.init.uniform_, a=-0.03, b=0.03)),
            SimpleNamespace(name="custom", init_fn=lambda weight: weight.fill_(len(weight))),
            SimpleNamespace(name="overruled", init_fn=nn.init.zeros_),
        ]
        self.embedding_bags = nn.ModuleDict({c.name: nn.EmbeddingBag(200, 8, device=device) for c in self.configs})

    def embedding_bag_configs(self):
        return self.configs


class Collection(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.ModuleDict({"sequence": nn.Embedding(9, 8, device="meta"), "real": nn.Embedding(9, 8)})
        nn.init.ones_(self.embeddings["sequence"].weight)  # TorchRec's calls `init_fn` on any device

    def embedding_configs(self):
        return [SimpleNamespace(name=name, init_fn=nn.init.ones_) for name in self.embeddings]


def collections():
    return nn.ModuleList([BagCollection(), Collection()])


def configured(late):
    for layout in LAYOUTS:
        values = first_values(collections, {"*.overruled": {"init": "uniform(2, 3)"}, "*": layout}, late)
        assert values["small"].std() == pytest.approx(0.03 / 3**0.5, rel=0.05)
        assert (values["custom"] == 200).all()
        assert (values["overruled"] >= 2).all()
        assert (values["sequence"] == 1).all()
        assert values["real"].std() > 0.5


@pytest.mark.parametrize("late", [False, True])
def test_a_collections_meta_tables_start_from_their_init_fn(ranks, late):
    ranks(2).run(configured, late)


def written_to_by_the_user():
    bags, sequences = BagCollection(), Collection()
    bags.embedding_bags["small"].weight.data.normal_()
    sequences.embeddings["sequence"].weight.data.normal_()
    for collection in (bags, sequences):
        with pytest.raises(ValueError, match="was initialised on the meta device"):
            first_values(partial(nn.ModuleList, [collection]), None, late=False)


def test_an_init_fn_does_not_hide_a_write_to_a_collections_meta_table(ranks):
    ranks(2).run(written_to_by_the_user)


def tied_on_meta():
    with torch.device("meta"):
        parts = nn.ModuleDict({"table": nn.Embedding(400, 8), "head": nn.Linear(8, 400)})
    parts["head"].weight = parts["table"].weight
    trainer = make_trainer(limit_train_batches=0)
    trainer.fit(Built(lambda: parts, late=False), [])
    state = trainer.strategy.full_state_dict()
    return state["parts.head.weight"].std().item(), state["parts.head.bias"].abs().max().item()


def test_a_meta_layer_that_is_tied_to_a_table_takes_the_tables_values(ranks):
    for spread, largest_bias in ranks(2).run(tied_on_meta):
        assert spread == pytest.approx(1, abs=0.1) and 0.3 < largest_bias <= 8**-0.5
