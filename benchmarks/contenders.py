"""Each function trains a workload on the calling rank, and returns its median step in milliseconds."""

import contextlib
import io
import logging
import warnings

import lightning as L
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.workloads import LEARNING_RATE, Clock, Model, loss_of
from lightning_shard.tuning import batch_policy_for_socket_threads, keep_freed_memory
from tests.models import Batches, make_trainer
from tests.ranks import Ranks, hardware, world


def quietly():
    return contextlib.redirect_stdout(io.StringIO())


def train(workload, tables=None, strategy=None, callbacks=(), batches=None, model=None):
    """Inside `Trainer.fit`. Returns the trainer and its clock."""
    logging.getLogger("lightning.pytorch.lightning_shard").setLevel(logging.ERROR)
    clock = Clock()
    trainer = make_trainer(tables, strategy, callbacks=[*callbacks, clock])
    with quietly():
        trainer.fit(model or Model(workload), Batches(batches or workload.batches()))
    return trainer, clock


def ours(workload, tables=None, **strategy):
    return train(workload, tables, strategy)[1].milliseconds()


def plain_lightning(workload):
    clock = Clock()
    options = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    with warnings.catch_warnings(action="ignore"):
        trainer = L.Trainer(accelerator=hardware().device, devices=1, max_epochs=1, callbacks=[clock], **options)
        trainer.fit(Model(workload, hardware().device), Batches(workload.batches()))
    return clock.milliseconds()


def bare_loop(model, optimizer, batches):
    clock = Clock()
    with warnings.catch_warnings(action="ignore"):
        for batch in batches:
            optimizer.zero_grad()
            model(*batch).backward()
            optimizer.step()
            clock.tick()
    return clock.milliseconds()


def ddp(workload):
    model = Model(workload, "cpu")
    return bare_loop(DistributedDataParallel(model), model.configure_optimizers(), workload.batches())


def dense_alone(workload):
    """The head under DDP, down to the gradient of its input: the floor for any way of doing the tables."""
    head = DistributedDataParallel(workload.head())
    features = torch.randn(workload.batch, len(workload.rows) * workload.width)
    optimizer = torch.optim.Adagrad(head.parameters(), lr=LEARNING_RATE)
    keep_freed_memory()
    with batch_policy_for_socket_threads():
        return bare_loop(
            lambda _, y: loss_of(head, features.detach().requires_grad_(), y), optimizer, workload.batches()
        )


def build_torchrec(workload, table_wise):
    """The model and its dense optimizer. The tables have fused Adagrad."""
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        import torchrec
        from torch.distributed.optim import _apply_optimizer_in_backward
        from torchrec.distributed import DistributedModelParallel, planner
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

        names = [f"t{number}" for number in range(len(workload.rows))]
        configs = [
            torchrec.EmbeddingBagConfig(
                name=name, num_embeddings=rows, embedding_dim=workload.width, feature_names=[name]
            )
            for name, rows in zip(names, workload.rows, strict=True)
        ]

        class Peer(nn.Module):
            def __init__(self):
                super().__init__()
                self.tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
                self.head = workload.head()

            def forward(self, ids, labels):
                return loss_of(self.head, self.tables(ids).values(), labels)

        model, sharders = Peer(), [EmbeddingBagCollectionSharder()]
        _apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), {"lr": LEARNING_RATE})
        limits = (
            {name: planner.ParameterConstraints(sharding_types=["table_wise"]) for name in names}
            if table_wise
            else None
        )
        topology = planner.Topology(world_size=world(), compute_device="cpu")
        plan = planner.EmbeddingShardingPlanner(
            topology, batch_size=workload.batch, constraints=limits
        ).collective_plan(model, sharders, dist.group.WORLD)
        model = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan, sharders=sharders)
    dense = [p for p in model.parameters() if not hasattr(p, "_in_backward_optimizers")]
    return model, torch.optim.Adagrad(dense, lr=LEARNING_RATE)


def as_jagged(batches):
    from torchrec import KeyedJaggedTensor

    def convert(ids):
        lengths = torch.cat([torch.full((len(own),), own.shape[1], dtype=torch.int32) for own in ids])
        values = torch.cat([own.flatten() for own in ids])
        return KeyedJaggedTensor(keys=[f"t{number}" for number in range(len(ids))], values=values, lengths=lengths)

    return [(convert(ids), labels) for ids, labels in batches]


def torchrec(workload, table_wise=False, parts=None, batches=None):
    """With the settings that the strategy makes for its whole process, since any library could have those."""
    parts = parts or build_torchrec(workload, table_wise)
    keep_freed_memory()
    with batch_policy_for_socket_threads():
        return bare_loop(*parts, as_jagged(batches or workload.batches()))


def on_fresh_ranks(function, size=2):
    """Rank 0's result. Fresh processes keep one contender's heap and imports from touching the next."""
    with Ranks(size) as ranks:
        return ranks.run(function, seconds=900)[0]


def compare(contenders, rounds=3, size=2):
    """Alternate the contenders, and return each one's median over the rounds."""
    results = [{name: on_fresh_ranks(run, size) for name, run in contenders.items()} for _ in range(rounds)]
    return {name: float(np.median([result[name] for result in results])) for name in contenders}
