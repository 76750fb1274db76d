"""A small language model with a tied head, a table inside a block, and dense parameters outside any block."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tests.models import OPTIMIZERS, everywhere, fit

WORDS, WIDTH = 23, 6
ROW_WISE = everywhere("row_wise")


class Block(nn.Module):
    def __init__(self, has_memory):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 7)  # rows that no count of ranks divides
        self.gate = nn.Linear(WIDTH, 1)  # and fewer rows than ranks
        self.down = nn.Linear(7, WIDTH)
        self.memory = nn.Embedding(31, WIDTH) if has_memory else None

    def forward(self, hidden, ids):
        if self.memory is not None:
            hidden = hidden + self.memory((ids * 7 + ids.roll(1, 1)) % 31)
        normed = self.norm(hidden)
        return hidden + self.down(self.up(normed).tanh()) * self.gate(normed).sigmoid()


class Language(L.LightningModule):
    def __init__(self, optimizer="adamw", seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.make_optimizer = OPTIMIZERS.get(optimizer, optimizer)
        self.words = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(Block(has_memory=number == 1) for number in range(3))
        self.mix = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(inplace=True))  # which writes to a view
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight

    def hidden(self, ids):
        hidden = self.words(ids)
        for layer in self.layers:
            hidden = layer(hidden, ids)
        return self.norm(self.mix(hidden))

    def forward(self, ids):
        return self.head(self.hidden(ids))

    def loss(self, batch):
        return F.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), batch_size=len(batch), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self.hidden(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class ByHand(Language):
    """Calls `fully_shard` itself, on the layers and perhaps on the whole module."""

    def __init__(self, *args, root=False, **options):
        super().__init__(*args)
        self.root = root
        self.options = options

    def configure_model(self):
        if not is_sharded(self):
            for layer in self.layers:
                fully_shard(layer, mesh=self.device_mesh, **self.options)
            if self.root:
                fully_shard(self, mesh=self.device_mesh["data_parallel"], **self.options)


class Normalized(torch.optim.Optimizer):
    """An optimizer that the package does not know, and that needs a parameter's whole norm."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            momentum = state.setdefault("momentum", torch.zeros_like(parameter))
            momentum.mul_(0.9).add_(parameter.grad)
            parameter.sub_(momentum, alpha=0.05 / (momentum.norm().item() + 0.1))
        return loss


def is_sharded(model):
    return isinstance(model.layers[0].up.weight, DTensor)


def text(rank, step):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randint(WORDS, (2 + rank, 5), generator=generator)


def fit_sharded(model, steps=3, tables=ROW_WISE, shard_dense=True, strategy=None, **options):
    return fit(model, tables, steps, text, {"shard_dense": shard_dense} | (strategy or {}), **options)
