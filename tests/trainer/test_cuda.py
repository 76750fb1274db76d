"""What only a GPU can get wrong: state and flags that cross between the device and the host."""

import gc
import time
from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from benchmarks.workloads import Model, Workload
from lightning_shard import Rebalance, Reshard
from lightning_shard.lookup import pending
from tests.legs import STEPS, assert_holds, leg
from tests.models import OPTIMIZERS, Batches, Zoo, assert_same, everywhere, fit, make_trainer, train_plainly
from tests.ranks import device_of, hardware, rank, world
from tests.trainer.helpers import MIXED


def resumes(folder, optimizer, storage):
    leg(Zoo(optimizer), everywhere("row_wise", storage=storage), save=folder / "first.ckpt")
    strategy = {"partition_optimizer": True}
    leg(Zoo(optimizer, seed=1), MIXED, folder / "first.ckpt", folder / "second.ckpt", strategy=strategy)
    assert_holds(folder / "second.ckpt", train_plainly(Zoo(optimizer), 2 * STEPS))


@pytest.mark.gpu
@pytest.mark.parametrize(("optimizer", "storage"), [("adagrad", "device"), ("adamw", "host"), ("row_wise", "disk")])
def test_a_checkpoint_resumes_under_another_plan(gpus, tmp_path, optimizer, storage):
    gpus.run(resumes, tmp_path, optimizer, storage)


def moves(optimizer, **settings):
    make = partial(OPTIMIZERS[optimizer], **settings)
    at = {
        1: everywhere("column_wise", storage="host"),
        2: everywhere("data_parallel"),
        3: everywhere("row_wise", storage="device"),
    }
    trainer = fit(Zoo(make), MIXED, steps=6, callbacks=[Reshard(at=at), Rebalance(every_n_steps=4)])
    assert_same(trainer, train_plainly(Zoo(optimizer), 6))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [{"optimizer": "adagrad"}, {"optimizer": "adamw", "fused": True}], ids=["rows", "fused"]
)
def test_tables_move_between_the_device_and_the_host_with_their_state(gpus, case):
    gpus.run(moves, **case)


class Busy(Zoo):
    """Keeps the GPU behind the host, so that a copy which is not waited for has not arrived."""

    def forward(self, batch):
        with torch.autocast(self.device.type, enabled=False):
            return super().forward(batch)

    def on_after_backward(self):
        if self.device.type == "cuda":
            torch.cuda._sleep(100_000_000)


def scales(optimizer, **settings):
    device = hardware().device
    scaler = torch.amp.GradScaler(device, init_scale=1024, growth_interval=1)  # another scale in every step
    plugin, make = MixedPrecision("16-mixed", device, scaler), partial(OPTIMIZERS[optimizer], **settings)
    trainer = fit(Busy(make), everywhere("row_wise", storage="host"), plugins=[plugin])
    assert scaler.get_scale() == 1024 * 2**4
    assert_same(trainer, train_plainly(Zoo(optimizer)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [{"optimizer": "adagrad"}, {"optimizer": "adamw", "fused": True}], ids=["rows", "fused"]
)
def test_gradients_of_host_tables_are_unscaled_by_this_steps_factor(gpus, case):
    gpus.run(scales, **case)


class Interacts(Model):
    """As in DLRM, dense features are joined with the tables' results, here in 16 bits as under CUDA's autocast."""

    def __init__(self, extras):
        torch.manual_seed(0)
        super().__init__(Workload((50,) * 4, batch=16), "cpu")
        self.bottom, self.head = torch.nn.Linear(1, 64), torch.nn.Linear((4 + extras) * 64, 1)
        self.extras = extras

    def forward(self, ids, labels):
        rows = [table(own) for table, own in zip(self.tables, ids, strict=True)]
        dense = [self.bottom(labels[:, None] + index).bfloat16() for index in range(self.extras)]
        return self.head(torch.cat([*dense, *rows], 1)).square().mean()

    def loss(self, batch):
        return self(*batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def joins(extras, precision):
    batches, outcomes, real = Workload((50,) * 4, batch=16).batches(2), [], pending._joined
    if world() > 1:
        torch.distributed.broadcast_object_list(batches)

    def noting(*args, **kwargs):
        outcomes.append(real(*args, **kwargs))
        return outcomes[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pending, "_joined", noting)
        trainer = fit(Interacts(extras), everywhere("row_wise"), 2, lambda _, step: batches[step], precision=precision)
    reference = train_plainly(Interacts(extras), 2, lambda _, step: batches[step], sizes=[1, 1])
    assert_same(trainer, reference, 1e-4 if precision == "32-true" else 1e-2)
    return [outcome is not None for outcome in outcomes]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_results_are_joined_without_a_copy_under_autocast_too(gpus, precision):
    assert gpus.run(joins, 1, precision) == [[True, True]] * gpus.size


@pytest.mark.parametrize("extras", [1, 2])
def test_results_are_joined_without_a_copy_beside_16_bit_features(ranks, extras):
    assert ranks(2).run(joins, extras, "32-true") == [[True, True]] * 2


def memory_left_behind():
    def used():
        if world() > 1:  # NCCL's process group holds a collective's tensors until a later one, once it has seen it end
            torch.cuda.synchronize()
            time.sleep(0.5)
            torch.distributed.all_reduce(torch.zeros(1, device=device_of(rank())))
        gc.collect()
        return torch.cuda.memory_allocated(device_of(rank()))

    def train(batch):
        workload = Workload((100_000,) * 4, batch=batch)
        make_trainer(everywhere("row_wise")).fit(Model(workload), Batches(workload.batches(2)))

    train(16)  # cuBLAS takes its workspace
    before = used()
    train(8192)
    return used() - before


@pytest.mark.gpu
def test_a_fit_leaves_nothing_on_the_gpu_once_its_model_has_gone(gpus):
    if gpus.hardware.device == "cpu":
        pytest.skip("needs CUDA's count of its memory")
    assert max(gpus.run(memory_left_behind)) <= 0
