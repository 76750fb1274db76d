"""The less usual ways to write an index, a dimension or an argument mean what they do in plain torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.whole import ITEMS, WIDTH, check, named

IDS = torch.tensor([3, 50, 0])
SHARDED = {
    "index_copy_": lambda w: w.index_copy_(0, IDS, torch.ones(3, WIDTH, device=w.device))[IDS],
    "index_fill_ with 1": lambda w: w.index_fill_(0, IDS, 1e30).index_fill_(0, IDS, 1)[IDS],
    "a range": lambda w: w[range(3, 50, 9)],
    "a dimension from numpy": lambda w: w.sum(np.int64(0)) + w.var(np.int64(1)).mean(),
    "input=": lambda w: torch.sum(input=torch.detach(input=torch.conj(input=w)), dim=0),
    "input= and index=": lambda w: torch.index_select(input=w, dim=0, index=IDS.to(w.device)),
    "condition=": lambda w: torch.where(condition=w > 0, input=w, other=0.0).sum(),
    "other=": lambda w: w.copy_(other=w.view_as(other=w) / 2).norm(),
}
GATHERED = {
    "nested lists, which are a tuple": lambda w: w[[[1, 2], [3, 4]]],
    "a list of tensors, which is too": lambda w: w[[torch.tensor([1, 2]), torch.tensor([3, 4])]],
    "no dimensions": lambda w: (w > 0).any(dim=[]).sum() + w.sum(dim=[]),
    "to_dense with a dtype": lambda w: w.to_dense(torch.float64)[0],
    "a target of booleans": lambda w: F.mse_loss(w, torch.ones(ITEMS, WIDTH, dtype=torch.bool, device=w.device)),
    "_foreach_ with keywords": lambda w: torch._foreach_mul(self=[w], scalar=2.0)[0][0],
}


@pytest.mark.parametrize("layout", ["row_wise", "column_wise"])
def test_spellings_equal_plain_torch(ranks, layout):
    ranks(2).run(run_spellings, layout)


def run_spellings(layout):
    for cases in (SHARDED, GATHERED):

        def run_all(model, cases=cases):
            for case, function in cases.items():
                with named(case):
                    model.seen.append({case: function(model.item.weight.data).tolist()})

        check(layout, after_batch=run_all, gathers=cases is GATHERED, steps=1)
