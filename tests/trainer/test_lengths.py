"""Training loaders whose length is wrong."""

import pytest
from torch.utils.data import DataLoader, IterableDataset

from tests.models import Batches, Zoo, assert_same, loader, make_trainer, train_plainly
from tests.ranks import rank


class Boastful(Batches):
    def __len__(self):
        return 5


class BoastfulStream(Boastful, IterableDataset):
    pass


def lengths_that_are_too_large():
    trainer = make_trainer()
    trainer.fit(Zoo(), DataLoader(BoastfulStream(loader(3 + rank())), batch_size=None))
    assert_same(trainer, train_plainly(Zoo(), 3))
    with pytest.raises(RuntimeError, match="has a length of 5 but ended after 3 batches"):
        make_trainer().fit(Zoo(), Boastful(loader(3 + rank())))


def test_a_streams_length_is_a_guess_and_any_other_wrong_one_is_an_error(ranks):
    ranks(2).run(lengths_that_are_too_large)
