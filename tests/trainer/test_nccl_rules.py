"""What CUDA and NCCL need of the strategy, checked against stand-ins for them."""

from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from lightning_shard import RankError
from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.mesh import Mesh
from lightning_shard.trainer.ddp import DDPBackend

CAUSE = "Rank 1 failed with ValueError: no luck"


def channel_of_two(is_closed=False):
    connections = mock.Mock(closed=is_closed, sockets=None, **{"close.return_value": CAUSE})
    return Channel(Mesh(rank=0, size=2, timeout=timedelta(seconds=1)), connections=connections)


@pytest.mark.parametrize(
    "message",
    ["NCCL communicator was aborted after a previous error", "NCCL Async Error: remote", "NCCL operation timed out"],
)
def test_a_plain_error_of_nccls_is_given_the_failed_ranks_message(message):
    with pytest.raises(RankError, match=CAUSE), channel_of_two().waiting_for("rows"):
        raise RuntimeError(message)
    channel_of_two().explain_or_report(in_ddp := RuntimeError(message))
    assert str(in_ddp) == f"{CAUSE}\n{message}"


def test_any_other_error_of_nccls_is_lost_contact_only_after_an_abort():
    error = RuntimeError("ProcessGroupNCCL not initialized")
    assert channel_of_two(is_closed=True).is_lost_contact(error)
    assert not channel_of_two().is_lost_contact(error)


def test_no_collective_starts_once_the_connections_are_closing():
    with mock.patch("torch.distributed.all_reduce") as all_reduce, pytest.raises(RankError, match=CAUSE):
        wire.all_sum(channel_of_two(is_closed=True), "a sum", [torch.ones(4)])
    all_reduce.assert_not_called()


def test_ddp_is_built_between_two_waits_for_the_device():
    events = []
    mesh = Mesh(size=2, device=torch.device("cuda", 1))
    runtime = SimpleNamespace(mesh=mesh, channel=mock.Mock(mesh=mesh))
    dense = DDPBackend(SimpleNamespace(lightning_module=nn.Linear(1, 1)), runtime)
    with mock.patch("torch.cuda.synchronize", events.append):
        dense.configure(lambda: events.append("built"))
    assert events == [runtime.mesh.device, "built", runtime.mesh.device]
