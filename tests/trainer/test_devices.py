"""What can be known about CUDA without a GPU: no tensor is made on whatever the default device happens to be."""

import ast
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.overrides import TorchFunctionMode

import lightning_shard
from lightning_shard import Rebalance, Reshard, consolidate
from tests.models import Zoo, everywhere, loader, make_trainer
from tests.ranks import rank
from tests.trainer.helpers import MIXED

FACTORIES = {
    getattr(torch, name)
    for name in (
        *("tensor", "empty", "empty_strided", "zeros", "ones", "full", "eye", "arange", "linspace", "logspace"),
        *("rand", "randn", "randint", "randperm", "scalar_tensor", "sparse_coo_tensor", "tril_indices", "triu_indices"),
    )
}
CONVERTERS = {torch.as_tensor, torch.asarray}  # which keep the device of a tensor


class DeviceAudit(TorchFunctionMode):
    """Notes the lines under `folder` that make a tensor without naming its device."""

    def __init__(self, folder=lightning_shard.__path__[0]):
        super().__init__()
        self.folder, self.unplaced, self.files = folder, set(), set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, caller = kwargs or {}, sys._getframe(1)
        while caller.f_code.co_name == "__torch_function__":  # another mode is passing the call on
            caller = caller.f_back
        if (file := caller.f_code.co_filename).startswith(self.folder):
            self.files.add(file.removeprefix(f"{self.folder}/"))
            creates = func in FACTORIES or (func in CONVERTERS and not isinstance(args[0], torch.Tensor))
            if creates and kwargs.get("device") is None and kwargs.get("out") is None:
                self.unplaced.add(f"{file}:{caller.f_lineno}")
        return func(*args, **kwargs)


def test_the_audit_notices_a_tensor_without_a_device():
    with DeviceAudit(__file__) as audit:
        placed = torch.zeros(2, device="cpu")
        placed.new_ones(2) + torch.ones_like(placed)
        assert not audit.unplaced
        torch.arange(2)
    assert len(audit.unplaced) == 1


class Everything(Zoo):
    def __init__(self, optimizer):
        super().__init__(optimizer, sparse=True)
        self.bags["peak"] = nn.EmbeddingBag(211, 8, mode="max", padding_idx=1)
        self.bags["weighted"] = nn.EmbeddingBag(41, 8, mode="sum", include_last_offset=True, device="meta")

    def loss(self, batch):
        tags, offsets = batch["tags"], nn.functional.pad(batch["offsets"], (0, 1), value=len(batch["tags"]))
        weights = self.head[0].bias[tags % 5]
        parts = [self.bags["weighted"](tags, offsets, factors) for factors in (weights, weights.detach())]
        return super().loss(batch) + torch.cat([self.bags["peak"](batch["history"]), *parts]).mean()

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), sync_dist=True, batch_size=1)


def audited(folder, optimizer, tables, scaled=False, **strategy):
    def train(**options):
        moves = {1: everywhere("data_parallel"), 2: everywhere("column_wise"), 3: tables}
        trainer = make_trainer(
            tables,
            strategy | {"log_traffic": True},
            callbacks=[Reshard(at=moves), Rebalance(every_n_steps=2)],
            plugins=[MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0))] if scaled else None,
            gradient_clip_val=0.1,
            accumulate_grad_batches=2,
            default_root_dir=folder,
            max_epochs=options.pop("max_epochs"),
        )
        trainer.fit(Everything(optimizer), loader(8), loader(rank()), **options)
        return trainer

    with DeviceAudit() as audit:
        train(max_epochs=1).save_checkpoint(folder / "saved.ckpt")
        train(max_epochs=2, ckpt_path=folder / "saved.ckpt").strategy.unshard()
        consolidate(folder / "saved.ckpt", folder / f"whole{rank()}.ckpt")
    return audit.unplaced, audit.files


@pytest.mark.parametrize(
    "case",
    [
        {"optimizer": "adamw", "tables": MIXED, "scaled": True, "partition_optimizer": True, "wire_dtype": "bf16"},
        {"optimizer": "row_wise", "tables": everywhere("row_wise", storage="disk"), "kernel": "torch"},
        pytest.param(
            {"optimizer": "adagrad", "tables": everywhere("table_wise", storage="host"), "kernel": "fbgemm"},
            marks=pytest.mark.fbgemm,
        ),
    ],
    ids=lambda case: case["optimizer"],
)
def test_every_tensor_takes_its_device_from_an_input(ranks, tmp_path, case):
    for unplaced, files in ranks(2).run(audited, tmp_path, **case):
        assert not unplaced
        assert {"optim/clipping.py", "lookup/autograd.py", "reshard/transfer.py", "checkpoint/writer.py"} <= files
        assert "store/cache.py" in files or case["tables"] == MIXED


def test_no_factory_call_in_the_source_lacks_a_device():
    """Covers the lines that only CUDA reaches, and backward functions, where the audit is switched off."""
    names, unplaced = {f"torch.{factory.__name__}" for factory in FACTORIES}, []
    for file in Path(lightning_shard.__path__[0]).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            is_factory = isinstance(node, ast.Call) and ast.unparse(node.func) in names
            if is_factory and not {"device", "out", None} & {keyword.arg for keyword in node.keywords}:
                unplaced.append(f"{file}:{node.lineno}")
    assert not unplaced
