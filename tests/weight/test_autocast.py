"""Autocast chooses the precision of a function of a table, as it does for a plain tensor."""

import torch
import torch.nn.functional as F

from tests.whole import check


def test_functions_of_a_half_precision_table_have_the_dtype_that_autocast_gives_them(ranks):
    ranks(2).run(run_under_autocast)


def run_under_autocast():
    check("row_wise", start=read_under_autocast, gathers=False, steps=1)


def read_under_autocast(model):
    half = model.item.weight.detach().bfloat16()
    with torch.autocast(model.device.type, torch.bfloat16):
        results = [F.mse_loss(half, half * 2), F.l1_loss(half, half * 2), half.prod(1), half.amax(), half * 2]
    model.seen += [result[:3].clone() if result.dim() else result for result in results]
