"""Imported by the server that ranks are forked from, so that no rank repeats this work."""

import gc

import torch

from lightning_shard.store.kernels import KERNELS
from lightning_shard.store.kernels.compiled import numba_problem

if numba_problem() is None:  # numba takes over a second to set itself up, at its first call
    KERNELS["numba"]().read(torch.zeros(2, 2), torch.tensor([0, 1]), torch.tensor([0]))
gc.collect()
gc.freeze()  # each full collection would otherwise walk all of torch and Lightning
