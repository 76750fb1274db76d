"""Two hosts, as network namespaces joined by a virtual cable, launched as docs/hosts.md says."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("hosts_script.py")
ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # reserved for documentation, and reachable only inside the namespaces


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def hosts():
    names = [f"lightning-shard-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", names[0], "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", names[1])
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2 and the right to make network namespaces")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", name, "link", "set", link, "up")
        yield names


def kill(host):
    """Its launcher and its ranks, which are all that runs in the namespace."""
    for process in ip("netns", "pids", host).split():
        with suppress(ProcessLookupError):
            os.kill(int(process), signal.SIGKILL)


@contextmanager
def job(hosts, folder, function, port):
    """Yields the two launchers, and a function that returns a host's output so far."""
    environment = os.environ | {"PYTHONPATH": str(SCRIPT.parents[2]), "GLOO_SOCKET_IFNAME": "eth0"}
    launchers = []
    with ExitStack() as stack:
        for number, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            command += ["--nproc-per-node=2", f"--node-rank={number}", f"--master-addr={ADDRESSES[0]}"]
            command += [f"--master-port={port}", SCRIPT, function]
            log = stack.enter_context((folder / f"{number}.log").open("w"))
            options = {"cwd": folder, "env": environment, "stdout": log, "stderr": log}
            launchers.append(stack.enter_context(subprocess.Popen(command, **options)))
            stack.callback(kill, host)
        yield launchers, lambda number: (folder / f"{number}.log").read_text()


@pytest.mark.slow  # `test_torchrun_joins_two_nodes_on_loopback` is the quick case
def test_two_hosts_train_save_lose_one_and_resume(hosts, tmp_path):
    with job(hosts, tmp_path, "trains_until_killed", 29500) as (launchers, output):
        deadline = time.monotonic() + 150
        while (output(0) + output(1)).count("is training") < 4:
            assert time.monotonic() < deadline and {x.poll() for x in launchers} == {None}, output(0) + output(1)
            time.sleep(0.1)
        assert all(f"rank {rank} matches" in output(rank // 2) for rank in range(4))
        kill(hosts[1])
        assert launchers[0].wait(60) != 0
        assert "lost contact with another rank" in output(0)
    with job(hosts, tmp_path, "resumes", 29501) as (launchers, output):
        assert [launcher.wait(150) for launcher in launchers] == [0, 0], output(0) + output(1)
        assert all(f"rank {rank} resumed" in output(rank // 2) for rank in range(4))
