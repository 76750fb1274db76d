"""A dense part that is itself sharded is refused, since a checkpoint would hold one rank's part of it."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from tests.legs import error_of
from tests.models import Zoo, fit
from tests.ranks import hardware, world


class Split(Zoo):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def configure_model(self):
        mesh = init_device_mesh(hardware().device, (world(),))
        if self.how == "a table":
            self.extra = nn.Embedding(4, 2)
            self.extra.weight = nn.Parameter(distribute_tensor(torch.ones(4, 2), mesh, [Shard(0)]))
            return
        fully_shard(self.head, mesh=mesh)
        if self.how == "ignored by DDP":
            self._ddp_params_and_buffers_to_ignore = [name for name, _ in self.head.named_parameters("head")]
        if self.how == "gathered":
            self.head.unshard()


def refusal(how):
    return error_of(fit, Split(how))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("fully_shard", "'head.0.weight' is a DTensor"),
        ("ignored by DDP", "'head.0.weight' is a DTensor"),
        ("gathered", "'head' is under `fully_shard`"),
        ("a table", "'extra.weight' is a DTensor"),
    ],
)
def test_dtensor_parameters_are_refused_at_set_up(ranks, how, message):
    for error in ranks(2).run(refusal, how):
        assert error.startswith(f"ValueError: {message}")
