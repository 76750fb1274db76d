"""fbgemm beside torch for each update rule. `kernel="auto"` follows this."""

import time

import numpy as np
import torch

from lightning_shard.optim.rules import RULES
from lightning_shard.store.kernels import KERNELS
from lightning_shard.store.memory import allocate

ROWS, WIDTH, TOUCHED = 2_000_000, 64, 30_000
RULE_NAMED = {rule.name: rule for rule in RULES}
STATE = {"sgd": [], "adagrad": [(ROWS, WIDTH)], "row_wise_adagrad": [(ROWS,)]}


def run():
    torch.set_num_threads(1)
    for device in map(torch.device, ["cpu", "cuda"][: 1 + torch.cuda.is_available()]):
        print(f"{f'ms for {TOUCHED:,} rows, {device}':28} {'torch':>6} {'fbgemm':>7}")
        gradients = torch.randn(TOUCHED, WIDTH, device=device)
        for name in ("read", *STATE):
            shapes = [(ROWS, WIDTH), *STATE.get(name, [])]
            arrays = [allocate(shape, torch.float32, "device", device, None).fill_(1) for shape in shapes]
            kernels, times = {key: kind() for key, kind in KERNELS.items()}, {key: [] for key in KERNELS}
            for _ in range(15):
                for key, kernel in kernels.items():
                    slots = torch.randint(ROWS, (TOUCHED,), device=device).unique()
                    start = time.perf_counter()
                    if name == "read":
                        kernel.read(arrays[0], slots)
                    else:
                        kernel.update(RULE_NAMED[name](lr=0.1, eps=1e-8), arrays, slots, gradients[: len(slots)])
                    arrays[0][0, 0].item()  # waits for the device
                    times[key].append((time.perf_counter() - start) * 1e3)
            print(f"{name:28} {np.median(times['torch']):6.1f} {np.median(times['fbgemm']):7.1f}")
