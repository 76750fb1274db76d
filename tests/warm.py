"""Imported by the server that ranks are forked from, so that no rank repeats this work."""

import gc
from functools import cache

import torch
from lightning.fabric.utilities import registry
from lightning_utilities import module_available

from lightning_shard.store.kernels import KERNELS
from lightning_shard.store.kernels.compiled import numba_problem

if numba_problem() is None:  # numba takes over a second to set itself up, at its first call
    KERNELS["numba"]().read(torch.zeros(2, 2), torch.tensor([0, 1]), torch.tensor([0]))
module_available("s3fs")  # Lightning imports it, if it can, wherever it asks whether a path is a directory
registry.entry_points = cache(registry.entry_points)  # which every Trainer would read from all installed packages
gc.collect()
gc.freeze()  # each full collection would otherwise walk all of torch and Lightning
