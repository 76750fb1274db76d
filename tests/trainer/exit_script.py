"""A fit after which the ranks go different ways. Usage: exit_script.py FOLDER ENDING START_METHOD."""

import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from torch import nn

from lightning_shard import ShardedEmbeddingStrategy


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.item = nn.Embedding.from_pretrained(torch.ones(101, 2), freeze=False)

    def training_step(self, ids):
        return self.item(ids).sum() * 0

    def validation_step(self, ids):
        self.item(ids)

    def on_train_batch_end(self, *_):
        self.item.weight.data.mul_(0.5)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def main(folder, ending, start_method):
    model, strategy = Model(), ShardedEmbeddingStrategy({"item": {"sharding": "row_wise"}}, start_method=start_method)
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, barebones=True)
    batches = torch.utils.data.DataLoader(torch.arange(4))
    trainer.fit(model, batches)
    trainer.validate(model, batches, verbose=False)
    if trainer.global_rank == 1:
        if ending == "error":
            raise ValueError("on purpose")
        return  # which also drops the model
    if ending == "barrier":
        dist.barrier()
    if ending == "interrupt":
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
        os.kill(os.getpid(), signal.SIGINT)
    time.sleep(60 if ending == "error" else 1)
    torch.save(model.state_dict(), Path(folder) / "model.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
