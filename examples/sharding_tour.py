"""Train one model under four shardings, and show what each rank holds.

    python examples/sharding_tour.py

The shards differ, and the loss does not: a plan never changes the result.
"""

import warnings

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_shard import ShardedEmbeddingStrategy

SHARDINGS = ["table_wise", "row_wise", "column_wise", "data_parallel"]
ROWS = {"large_a": 4096, "large_b": 4096, "small_a": 1024, "small_b": 1024}


class FourTables(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleDict({name: nn.EmbeddingBag(rows, 64) for name, rows in ROWS.items()})
        self.head = nn.Linear(len(ROWS) * 64, 1)

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        bags = [table(batch[name]) for name, table in self.tables.items()]  # [batch, 64] each
        loss = (self.head(torch.cat(bags, dim=1)) - 1).square().mean()
        self.log("loss", loss, batch_size=len(bags[0]))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def visit(sharding: str) -> None:
    torch.manual_seed(0)
    model = FourTables()
    samples = [{name: torch.randint(rows, (3,)) for name, rows in ROWS.items()} for _ in range(512)]
    trainer = L.Trainer(
        strategy=ShardedEmbeddingStrategy(tables={"tables.*": {"sharding": sharding}}),
        accelerator="cpu",
        devices=2,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(samples, batch_size=32))

    with trainer.strategy.local_shards():  # `weight` is then this rank's shard, which is empty if it has none
        shapes = {name: table.weight.shape for name, table in model.tables.items()}
    held = ", ".join(f"{name} {rows}×{cols}" for name, (rows, cols) in shapes.items() if rows * cols)
    lines = [trainer.strategy.broadcast(held, src=rank) for rank in range(trainer.world_size)]
    if trainer.is_global_zero:
        print(f"\n{sharding}: last loss {trainer.callback_metrics['loss']:.4f}")
        for rank, line in enumerate(lines):
            print(f"  rank {rank} holds {line}")
        print(flush=True)


def main() -> None:
    warnings.filterwarnings("ignore", ".*does not have many workers")  # the data is already in memory
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch has deprecated
    for sharding in SHARDINGS:
        visit(sharding)


if __name__ == "__main__":
    main()
