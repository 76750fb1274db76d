"""The kernels beside each other, on 163,840 skewed ids in bags of 20. `kernel="auto"` follows this."""

import time

import numpy as np
import torch

from benchmarks.workloads import Workload
from lightning_shard.optim.rules import RULES
from lightning_shard.reshard.kernels import kernel_problem
from lightning_shard.store.kernels import KERNELS
from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.memory import allocate
from lightning_shard.tensors.devices import takes_cpu_path

ROWS, WIDTH, BAGS, LENGTH = 2_000_000, 64, 8192, 20
RULE_NAMED = {rule.name: rule for rule in RULES}


def work(kernel, name, arrays, ids, gradients):
    bags = torch.arange(len(ids), device=ids.device)
    if name == "rows":
        return lambda: kernel.read(arrays[0], ids[:30_000])
    if name == "bags":
        return lambda: kernel.read(arrays[0], ids, bags[::LENGTH].contiguous())
    arrived = RowGradients(ids, gradients, bags // LENGTH)
    return lambda: kernel.sum_and_update(RULE_NAMED[name](lr=0.1, eps=1e-8), arrays, 0, arrived, 0.5)


def usable_on(device):
    """The kernels' names."""
    wanted = [name for name in KERNELS if name != "numba" or takes_cpu_path(device)]
    return [name for name in wanted if kernel_problem(name, device) is None]


def run(devices=None):
    torch.set_num_threads(1)
    batches = Workload((ROWS,), BAGS, LENGTH).batches(9)
    for device in map(torch.device, devices or ["cpu", "cuda"][: 1 + torch.cuda.is_available()]):
        kernels = {name: KERNELS[name]() for name in usable_on(device)}
        print(f"{f'ms on {device}':20}", *(f"{key:>7}" for key in kernels))
        gradients = torch.randn(BAGS, WIDTH, device=device)
        shapes = [(ROWS, WIDTH), (ROWS, WIDTH), (ROWS,)]
        weights, sums, row_sums = (allocate(x, torch.float32, "device", device, None).fill_(1) for x in shapes)
        for name, state in {
            "rows": [],
            "bags": [],
            "sgd": [],
            "adagrad": [sums],
            "row_wise_adagrad": [row_sums],
        }.items():
            times = {key: [] for key in kernels}
            for (ids,), _ in batches:
                for number, (key, kernel) in enumerate(kernels.items()):  # each on other rows, which are not cached
                    call = work(
                        kernel, name, [weights, *state], (ids.flatten().to(device) + 7 * number) % ROWS, gradients
                    )
                    start = time.perf_counter()
                    call()
                    weights[0, 0].item()  # waits for the device
                    times[key].append((time.perf_counter() - start) * 1e3)
            print(f"{name:20}", *(f"{np.median(own):7.2f}" for own in times.values()))
