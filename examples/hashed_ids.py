"""A keyed table beside modulo hashing at the same memory, on ratings that arrive in time order.

    python examples/hashed_ids.py
    python examples/hashed_ids.py --capacity 8192

Users and films are known only by 64-bit hashes, and new ones keep arriving. Each batch is scored before it is trained
on, as a model in production would be. The data is MovieLens (Harper and Konstan, 2015).
"""

import argparse
import warnings
from collections.abc import Callable, Sequence
from hashlib import blake2b

import lightning as L
import numpy as np
import torch
from ratings import load_ratings
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics.classification import BinaryAUROC

from lightning_shard import KeyedEmbedding, ShardedEmbeddingStrategy

WIDTH, BATCH = 16, 256  # ratings in a step of all ranks


class Modulo(nn.Embedding):
    """Ids that fall on one row share it."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.05)

    def forward(self, keys: Tensor) -> Tensor:
        return super().forward(keys % self.num_embeddings)


class Online(L.LightningModule):
    def __init__(self, make_table: Callable[[int], nn.Module], samples: TensorDataset) -> None:
        super().__init__()
        self.user, self.film, self.samples = make_table(0), make_table(1), samples
        torch.manual_seed(0)
        self.head = nn.Sequential(nn.Linear(3 * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))
        self.auroc = BinaryAUROC()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        user, film, liked = batch
        taste, traits = self.user(user), self.film(film)
        logits = self.head(torch.cat([taste, traits, taste * traits], dim=1)).squeeze(1)
        self.auroc.update(logits.detach().sigmoid(), liked)
        self.log("auroc", self.auroc, on_step=False, on_epoch=True)
        return nn.functional.binary_cross_entropy_with_logits(logits, liked.float())

    def train_dataloader(self) -> DataLoader:
        ranks = self.trainer.world_size
        in_order = DistributedSampler(self.samples, ranks, self.global_rank, shuffle=False)
        return DataLoader(self.samples, BATCH // ranks, sampler=in_order)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=0.05)


def hashes(numbers: np.ndarray) -> Tensor:
    digests = b"".join(blake2b(b"%d" % number, digest_size=8).digest() for number in range(numbers.max() + 1))
    return torch.from_numpy(np.frombuffer(digests, dtype="<i8")[numbers])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--capacity", type=int, default=2048, help="slots in each keyed table (default: 2048)")
    parser.add_argument("--devices", type=int, default=2, help="CPU ranks (default: 2)")
    args = parser.parse_args(argv)
    ratings = load_ratings()
    order = np.argsort(ratings.time, kind="stable")
    liked = torch.from_numpy(ratings.stars[order] >= 4)
    samples = TensorDataset(hashes(ratings.user[order]), hashes(ratings.film[order]), liked)

    def keyed(seed: int) -> KeyedEmbedding:
        return KeyedEmbedding(args.capacity, WIDTH, eviction="lru", init="normal(std=0.05)", seed=seed)

    # A row and its Adagrad state take 8 bytes a column. Modulo hashing gets more rows in place of the bookkeeping.
    sample = keyed(0)
    rows = (2 * sample.weight.nbytes + sum(buffer.nbytes for buffer in sample.buffers())) // (8 * WIDTH)
    warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec)")
    results = {}
    for name, make_table in {f"Keyed, {sample.capacity:,} slots": keyed, f"Modulo, {rows:,} rows": None}.items():
        torch.manual_seed(0)
        trainer = L.Trainer(
            strategy=ShardedEmbeddingStrategy(),
            accelerator="cpu",
            devices=args.devices,
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(Online(make_table or (lambda _: Modulo(rows, WIDTH)), samples))
        results[name] = trainer.callback_metrics["auroc"]
    if trainer.is_global_zero:
        for name, auroc in results.items():
            print(f"{name}: AUROC {auroc:.3f}")


if __name__ == "__main__":
    main()
