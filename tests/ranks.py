"""Real ranks that stay up and run one test's function after another.

They are forked from a server that has already imported torch and Lightning, so replacing them after a failure is cheap.
"""

import logging
import multiprocessing
import os
import signal
import socket
import time
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from lightning.pytorch.loops import utilities as loop_utilities

from lightning_shard.comm import sockets
from lightning_shard.tensors import devices

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["lightning_shard", "torch._dynamo", "torch.testing", "pytest", "tests.warm"])


def free_port():
    """A port that stays free for a minute.

    The server's end closes first, which leaves the port in TIME_WAIT. The kernel then gives it to no socket that asks
    for just any port, as the ranks of other tests do, while a server that names it can still listen there.
    """
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


@dataclass(frozen=True)
class Hardware:
    """What ranks compute on and talk over."""

    device: str = "cpu"
    backend: str = "gloo"
    simulated: bool = False  # CPU tensors take the accelerators' code path


CPU = Hardware(simulated=devices.simulated)
SIMULATED = Hardware(simulated=True)
GLOO_ON_CUDA = Hardware("cuda")
NCCL = Hardware("cuda", "nccl")
_hardware = DEFAULT = {"cpu": CPU, "gloo": GLOO_ON_CUDA, "nccl": NCCL}[os.environ.get("TEST_HARDWARE", "cpu")]


def hardware():
    """This rank's."""
    return _hardware


def device_of(rank):
    """Ranks share the GPUs if there are too few."""
    return torch.device("cpu") if _hardware.device == "cpu" else torch.device("cuda", rank % torch.cuda.device_count())


def _take_hardware(given, rank, size):
    global _hardware
    _hardware, devices.simulated = given, given.simulated
    if given.simulated:
        # Lightning evaluates in inference mode, unless it finds gloo.
        loop_utilities._distributed_is_initialized = lambda: False
        sockets.MOST_RANKS = 0  # headers then travel as they do between hosts
    if given.device == "cuda":
        torch.cuda.set_device(device_of(rank))
    if given.backend == "nccl" and size > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU of one host, so each passes for a host, and they talk over loopback.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET="Socket")


def _serve(rank, size, port, given, pipe):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.trainer.connectors.checkpoint_connector").setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.accelerators.cuda").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    _take_hardware(given, rank, size)
    if size > 1:
        dist.init_process_group(given.backend, rank=rank, world_size=size, timeout=timedelta(seconds=90))
    while True:
        function, args, kwargs = pipe.recv()
        try:
            pipe.send((True, function(*args, **kwargs)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    def __init__(self, size, hardware=DEFAULT):
        self.size, self.hardware = size, hardware
        self._processes, self._pipes = [], []

    def _start(self):
        port = free_port()
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_serve, args=(rank, self.size, port, self.hardware, theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def outcomes(self, function, *args, seconds=120, stop_early=False, **kwargs):
        """For each rank, (True, result), (False, traceback), or (False, "died" or "timed out")."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, args, kwargs))
        outcomes, waiting = [(False, "timed out")] * self.size, list(self._pipes)
        deadline = time.monotonic() + seconds
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    outcome = pipe.recv()
                except (EOFError, ConnectionError):
                    outcome = (False, "died")
                outcomes[self._pipes.index(pipe)] = outcome
                if stop_early and not outcome[0]:
                    deadline = min(deadline, time.monotonic() + 2)
        if not all(ok for ok, _ in outcomes):
            self.close()
        return outcomes

    def run(self, function, *args, **kwargs):
        """Every rank's result."""
        outcomes = self.outcomes(function, *args, stop_early=True, **kwargs)
        failures = [f"--- rank {rank}\n{text}" for rank, (ok, text) in enumerate(outcomes) if not ok]
        if failures:
            raise AssertionError("\n".join(failures))
        return [result for _, result in outcomes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1
