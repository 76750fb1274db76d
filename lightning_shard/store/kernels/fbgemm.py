"""The fbgemm kernel: table-batched lookups and fused updates, for float32 rows whose width is a multiple of four."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_shard.store.kernels.gradients import RowGradients
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.store.kernels.stock import TorchKernel
from lightning_shard.tensors.devices import takes_cpu_path

if TYPE_CHECKING:
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen as Tbe

_SUM = 0  # as a pooling mode
_MINOR_GAP = 5  # fbgemm 1.8 is built for torch 2.13, 1.9 for 2.14, and so on


@cache
def fbgemm_problem(device: torch.device, rules: tuple[type[UpdateRule], ...]) -> str | None:
    """Why fbgemm cannot be used on `device` and what to install, or None if it can."""
    try:
        for rule in rules:
            _check_against_torch(device, rule(lr=0.5, eps=0.1))
    except Exception as error:  # a build for another torch raises OSError; one for another device, almost anything
        package = "fbgemm-gpu" if device.type == "cuda" else "fbgemm-gpu-cpu"
        found = _installed_version()
        wanted = int(torch.__version__.split(".")[1]) - _MINOR_GAP
        state = f"fbgemm {found} does not work" if found else "fbgemm is not installed for use"
        return (
            f"{state} with torch {torch.__version__} on {device.type} ({type(error).__name__}: {error}). "
            f'Install the build for this torch, if there is one yet: pip install "{package}==1.{wanted}.*"'
        )
    return None


def _installed_version() -> str | None:
    for package in ("fbgemm-gpu", "fbgemm-gpu-cpu"):
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return None


def _check_against_torch(device: torch.device, rule: UpdateRule) -> None:
    """The kernel lends fbgemm its tensors by attribute name, so see that this build really steps them."""
    slots = torch.tensor([1, 6], device=device)
    results = []
    for kernel in (TorchKernel(), FbgemmKernel()):
        weights = torch.arange(32, dtype=torch.float32, device=device).view(8, 4)
        arrays = [weights, *(weights.new_ones(weights.shape[:dims]) for dims in rule.state_layout.values())]
        kernel.update(rule, arrays, slots, kernel.read(weights, slots))
        results.append(arrays)
    torch.testing.assert_close(*results)


class _ReadOnly(UpdateRule):
    fbgemm_optimizer = "EXACT_SGD"  # a module must have some optimizer


class FbgemmKernel(TorchKernel):
    """Presents the caller's tensors to fbgemm as one table, for the length of a call.

    fbgemm's modules keep no rows of their own here. So they never reach DDP, an optimizer, a cast or a pickle, and
    the same tensors can be cached, saved and moved whichever kernel runs.
    """

    sums_like_torch = False

    def __init__(self) -> None:
        self._modules: dict[tuple[str | None, float, torch.Size], Tbe] = {}

    def read(
        self, weights: Tensor, slots: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not len(slots):
            return super().read(weights, slots, offsets, per_sample_weights)
        with self._lend(_ReadOnly(lr=0.0), [weights]) as module, torch.no_grad():
            return module(*_bags(slots, offsets), per_sample_weights)

    def update(
        self,
        rule: UpdateRule,
        arrays: Sequence[Tensor],
        slots: Tensor,
        gradients: Tensor,
        squares: Tensor | None = None,
    ) -> None:
        if rule.fbgemm_optimizer is None or squares is not None:
            super().update(rule, arrays, slots, gradients, squares)
        else:
            self.sum_and_update(rule, arrays, 0, RowGradients(slots, gradients), 1)

    def sum_and_update(
        self, rule: UpdateRule, arrays: Sequence[Tensor], origin: int, gradients: RowGradients, scale: float
    ) -> None:
        """fbgemm's fused backward takes the ids and the bags' gradients, and sorts and sums for itself."""
        slots, rows, sources, per_sample_weights, *_ = gradients
        if not len(slots):
            return
        if rule.fbgemm_optimizer is None:
            super().sum_and_update(rule, arrays, origin, gradients, scale)
            return
        ids = slots - origin
        offsets = torch.arange(len(rows) + 1, device=rows.device)  # each row of the gradient is a bag's
        if sources is not None:
            offsets = torch.searchsorted(sources, offsets)
        factor = -scale if rule.maximize else scale
        rows = rows.contiguous() if factor == 1 else rows * factor
        with self._lend(rule, arrays) as module:
            if takes_cpu_path(rows):
                _backward_on_cpu(module, rule, rows, ids, offsets, per_sample_weights)
                return
            # On CUDA only autograd is a stable way in, and it steps with the rate that its forward saw.
            with torch.enable_grad():
                module.set_learning_rate(rule.lr)
                module(ids, offsets, per_sample_weights).backward(rows)

    @contextmanager
    def _lend(self, rule: UpdateRule, arrays: Sequence[Tensor]) -> Iterator[Tbe]:
        """A module whose weights and state are `arrays`."""
        weights = arrays[0]
        with torch.inference_mode(False):
            key = (rule.fbgemm_optimizer, rule.eps, weights.shape)
            if key not in self._modules:
                self._modules[key] = _build(rule, weights)
            module = self._modules[key]
            place = "host" if weights.device.type == "cpu" else "dev"
            buffers = [getattr(module, f"{name}_{place}") for name in ("weights", "momentum1")[: len(arrays)]]
            for buffer, array in zip(buffers, arrays, strict=True):
                buffer.data = array.view(-1)
            try:
                yield module
            finally:
                for buffer in buffers:
                    buffer.data = buffer.new_empty(0)


def _backward_on_cpu(
    module: Tbe, rule: UpdateRule, rows: Tensor, ids: Tensor, offsets: Tensor, per_sample_weights: Tensor | None
) -> None:
    name = str(rule.fbgemm_optimizer).removeprefix("EXACT_").lower()
    table = (module.weights_host, module.weights_placements, module.weights_offsets, module.D_offsets, module.max_D)
    bags = (module.hash_size_cumsum, module.total_hash_size_bits, ids, offsets, _SUM, per_sample_weights, False)
    lr = torch.tensor(rule.lr, dtype=torch.float32, device="cpu")
    operator = getattr(torch.ops.fbgemm, f"split_embedding_backward_codegen_{name}_cpu")
    with torch.no_grad():
        if rule.state_layout:
            state = (module.momentum1_host, module.momentum1_placements, module.momentum1_offsets)
            operator(rows, *table, *bags, *state, lr, rule.eps)
        else:
            operator(rows, *table, *bags, lr)


def _bags(slots: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Ids and offsets as fbgemm takes them, with the last bag's end. Without `offsets`, each id is a bag."""
    if offsets is None:
        return slots.contiguous(), torch.arange(len(slots) + 1, device=slots.device)
    return slots.contiguous(), torch.cat([offsets, offsets.new_full((1,), len(slots))])


def _build(rule: UpdateRule, weights: Tensor) -> Tbe:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
        from fbgemm_gpu.split_embedding_configs import EmbOptimType

    rows, width = weights.shape
    if weights.device.type == "cpu":
        table = (1, width, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
        gpus = []
    else:
        table = (1, width, ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA)
        gpus = [weights.device]
    # The constructor draws initial values, which must not move the user's random stream.
    with torch.random.fork_rng(devices=gpus):
        module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [table],
            optimizer=EmbOptimType[rule.fbgemm_optimizer],
            eps=rule.eps,
            stochastic_rounding=False,
            bounds_check_mode=ops.BoundsCheckMode.NONE,  # ids are checked before they travel
            device=weights.device,
        )
    # Built with one row so that nothing is allocated; now tell it the real count.
    module.hash_size_cumsum[1] = module.rows_per_table[0] = module.total_hash_size = rows
    module.total_hash_size_bits = rows.bit_length()
    return module
