"""`python -m tests.gpu`: run the gpu tests, time each kernel beside plain Lightning, and print a report for a bug.

It needs pytest and the package's own dependencies, but no install and no network. It ends within ten minutes.
"""

import argparse
import gc
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch

from benchmarks import contenders, kernels
from benchmarks.workloads import WORKLOADS
from tests.conftest import GPU_SETUPS
from tests.ranks import NCCL, SIMULATED, Ranks

ROOT = Path(__file__).parents[1]
TEST_SECONDS, ALL_SECONDS = 390, 560
STEPS = WORKLOADS
PACKAGES = ("torch", "lightning", "torchmetrics", "numpy", "triton", "fbgemm-gpu", "fbgemm-gpu-cpu")


def describe_machine(device):
    versions = {}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    print(f"Python {platform.python_version()} on {platform.platform()}, {os.cpu_count()} cores")
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    if device == "cpu":
        print("No GPU is used: CPU tensors take the CUDA code path, over gloo. The times say nothing about a GPU.")
        return
    count, nccl = torch.cuda.device_count(), ".".join(map(str, torch.cuda.nccl.version()))
    print(f"{count} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, NCCL {nccl}")
    if count == 1:
        print("Two ranks share the GPU. Under NCCL they pass for two hosts, and talk over loopback sockets.")


def run_tests(device, keyword, folder):
    """One pytest for each set-up, side by side. Returns whether all passed."""
    files = [str(file) for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in file.read_text()]
    processes, deadline = {}, time.monotonic() + TEST_SECONDS
    for setup in (name for name in GPU_SETUPS if (name, device) != ("nccl-2", "cpu")):
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu", *files]
        command += ["-k", f"{setup} and ({keyword})", f"--device={device}", f"--junit-xml={folder / setup}.xml"]
        command += [f"--basetemp={folder / setup}"]
        with (folder / f"{setup}.log").open("w") as log:
            processes[setup] = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
    try:
        for process in processes.values():
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGINT)  # pytest still writes what it has
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
    finally:
        for process in processes.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    for setup, process in processes.items():
        report_tests(setup, process.wait(), folder)
    return not any(process.returncode for process in processes.values())


def report_tests(setup, status, folder):
    log, results = (folder / f"{setup}.log").read_text().strip().splitlines(), folder / f"{setup}.xml"
    print(
        f"{setup}: {log[-1] if log else 'no output'}" + ("" if status in (0, 1) else f" (cut short: status {status})")
    )
    cases = ElementTree.parse(results).iter("testcase") if results.exists() else ()
    failed = [(case.get("name"), fault) for case in cases for fault in case if fault.tag in ("failure", "error")]
    for name, fault in failed[:10]:
        print(f"  FAILED {name}")
        for line in (fault.get("message") or "").strip().splitlines()[-6:]:
            print(f"    {line[:200]}")


def time_steps(device, names, deadline):
    """On one rank, the contenders alternate over three rounds. Returns whether all could be timed."""
    with Ranks(1, NCCL if device == "cuda" else SIMULATED) as rank:
        try:
            (usable,) = rank.run(kernels.usable_on, torch.device(device), seconds=deadline - time.monotonic())
            field = {"plain": contenders.plain_lightning}
            field |= {kernel: partial(contenders.ours, kernel=kernel) for kernel in usable}
            print(f"{'ms a step':10}", *(f"{contender:>15}" for contender in field))
            for name in names:
                rounds = [
                    [rank.run(alone, run, name, seconds=deadline - time.monotonic())[0] for run in field.values()]
                    for _ in range(3)
                ]
                times = np.median(rounds, axis=0)
                print(f"{name:10}", *(f"{own:8.2f} {times[0] / own:5.2f}x" for own in times))
            print("\nThe kernels alone")
            rank.run(time_kernels, device, seconds=deadline - time.monotonic())
        except AssertionError as error:
            print(str(error).strip().splitlines()[-1])
            return False
    return True


def alone(run, name):
    gc.collect()  # a Trainer and its model refer to each other, so earlier runs' tables would pile up
    return run(STEPS[name])


def time_kernels(device):
    kernels.run([device])
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu needs no GPU")
    parser.add_argument("-k", default="test", metavar="EXPRESSION", help="run only these tests, as in pytest")
    parser.add_argument("--steps", nargs="*", choices=list(STEPS), default=list(STEPS), help="the workloads to time")
    args, start = parser.parse_args(), time.monotonic()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU. Use --device cpu to run without one.")
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    folder = Path(tempfile.mkdtemp(prefix="lightning-shard-gpu-"))
    print("lightning-shard GPU report\n")
    describe_machine(args.device)
    print("\nTests, by back end and ranks")
    passed = run_tests(args.device, args.k, folder)
    print("\nEach kernel on one rank, beside plain Lightning, which has sparse gradients and the same Adagrad")
    timed = time_steps(args.device, args.steps, start + ALL_SECONDS)
    print(f"\n{'PASSED' if passed and timed else 'FAILED'} in {time.monotonic() - start:.0f} s. Logs: {folder}")
    return 0 if passed and timed else 1


if __name__ == "__main__":
    sys.exit(main())
