"""`torch.compile` gets the operators that it gets under DDP, however the lookups' results are first used."""

from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_shard import KeyedEmbedding
from tests.models import assert_same, everywhere, fit, loader, make_trainer, train_plainly
from tests.whole import ITEMS, WIDTH, Recommender, batch_of, calling, gathering, named

LENGTH = 5


class Counter:
    """A compiler back end that counts torch's operators, and runs graphs as they are."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = self.operators = 0
        self.graphs_by_step = []

    def __call__(self, graph, inputs):
        assert {type(value) for value in inputs} <= {torch.Tensor, nn.Parameter, torch.SymInt, torch.SymFloat}
        calls = [node for node in graph.graph.nodes if node.op.startswith("call_")]
        # Of the three calls of a lookup, one counts.
        starts = [node for node in calls if "start_lookup" in str(node.target)]
        self.operators += len(calls) - 2 * len(starts)
        self.graphs += 1
        return graph.forward

    def callback(self):
        return calling(on_train_batch_end=lambda _: self.graphs_by_step.append(self.graphs))


def sequences(rank, step):
    return torch.randint(1, ITEMS, (4, LENGTH + 1), generator=torch.Generator().manual_seed(100 * step + rank))


class SASRec(L.LightningModule):
    def __init__(self, is_tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.is_tied = is_tied
        self.item = nn.Embedding(ITEMS, 8, padding_idx=0)
        self.position = nn.Embedding(LENGTH, 8)
        layer = partial(nn.TransformerEncoderLayer, 8, 2, 16, dropout=0.0, batch_first=True)
        self.layers = nn.ModuleList([layer(), layer()])
        self.norm = nn.LayerNorm(8)

    def forward(self, ids):
        hidden = self.item(ids) + self.position(torch.arange(LENGTH, device=ids.device))
        mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=ids.device).triu(1)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.norm(hidden)

    def loss(self, batch):
        hidden, targets = self(batch[:, :-1]), batch[:, 1:]
        if self.is_tied:
            return F.cross_entropy((hidden @ self.item.weight.T).flatten(0, 1), targets.flatten())
        return -F.logsigmoid((hidden * (self.item(targets) - self.item(targets.flip(0)))).sum(2)).mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Looping(SASRec):
    """Its graph could not break at a lookup, since Dynamo then gives up on a function with a loop."""

    def __init__(self):
        L.LightningModule.__init__(self)
        torch.manual_seed(0)
        self.tables = nn.ModuleDict({name: nn.Embedding(ITEMS + ord(name), 8) for name in "abc"})
        self.bags = nn.ModuleList(nn.EmbeddingBag(ITEMS, 8, mode=mode) for mode in ("sum", "max"))
        self.top = nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 1))

    def loss(self, batch):
        parts = []
        for column, table in enumerate(self.tables.values()):
            parts.append(table(batch[:, column]).unsqueeze(1))
        for bag in self.bags:
            parts.append(bag(batch)[:, None] if bag.mode == "max" else bag(batch).view(-1, 1, 8))
        hidden = torch.cat(parts, 1)
        hidden += self.tables["a"](batch[:, 1:])
        return self.top(hidden).square().mean() / 9


def count_operators(build, left_out):
    under_ddp = Counter()
    classes = (L.Trainer, lambda _, **options: L.pytorch.strategies.DDPStrategy(**options))
    make_trainer(classes=classes).fit(torch.compile(build(), backend=under_ddp), loader(1, sequences))

    counter = Counter()
    with gathering(is_allowed=False):
        model = torch.compile(build(), backend=counter)
        trainer = fit(model, everywhere("row_wise"), 4, sequences, callbacks=[counter.callback()])
    assert_same(trainer, train_plainly(build(), 4, sequences))
    assert len(set(counter.graphs_by_step)) == 1
    assert counter.operators == under_ddp.operators - left_out > 15
    return trainer.strategy.runtime.sharded.engine.counts["rounds"] / 4


# A tied head's product, its loss and their three views run in tiles, outside the graph.
@pytest.mark.parametrize(
    ("build", "left_out", "rounds"),
    [(SASRec, 0, 2), (partial(SASRec, is_tied=True), 5, 1), (Looping, 0, 2)],
    ids=["sampled", "tied head", "loops"],
)
def test_ddps_operators_are_compiled_and_only_once(ranks, build, left_out, rounds):
    assert ranks(2).run(count_operators, build, left_out) == [rounds] * 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.Embedding(ITEMS, WIDTH)
        self.keyed = KeyedEmbedding(64, WIDTH, min_count=3)
        self.frozen = nn.Embedding(ITEMS, WIDTH).requires_grad_(False)
        self.gate = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, ids):
        rows = self.memory((ids * 7) % ITEMS) * self.keyed(ids % 5) * self.keyed(ids % 5) + self.frozen(ids)
        return x + self.gate(x).sigmoid() * rows.sin()


def changes_its_input(x):
    x *= 2
    return x.sin()[:, 1:].sum()


def first_use(model, batch):
    rows = model.item(batch["user"])
    return model.compiled(changes_its_input)(rows) + rows.square().mean()


def table_gradient(model, batch):
    loss = model.compiled(model.block)(model.query(batch), batch["item"]).square().mean()
    (of_table,) = torch.autograd.grad(loss, model.block.memory.weight, retain_graph=True)
    (of_gate,) = torch.autograd.grad(loss, model.block.gate.bias, retain_graph=True)
    return loss * (of_table.sum() + of_gate.sum()).cos()


def compiled_inside(is_reentrant, model, batch):
    block = model.compiled(model.block)
    return checkpoint(block, model.query(batch), batch["item"], use_reentrant=is_reentrant).square().mean()


def compiled_around(model, batch):
    def run(x, ids):
        return checkpoint(model.block, x, ids, use_reentrant=False).square().mean()

    return model.compiled(run)(model.query(batch), batch["item"])


PROGRAMS = {
    "a block": lambda m, b: m.compiled(m.block)(m.item(b["user"]), b["item"]).square().mean(),
    "a block in a region": partial(compiled_inside, False),
    "a block in a reentrant region": partial(compiled_inside, True),
    "a region in a graph": compiled_around,
    "a pending input that is changed": first_use,
    "autograd.grad": table_gradient,
}


def build(backend, name, model):
    if name != "a pending input that is changed":
        model.block = Block()
    model.compiled = partial(torch.compile, backend=backend, fullgraph=True) if backend else lambda function: function


def run_programs(backend, names, layout="row_wise"):
    for name in names:
        torch.compiler.reset()
        tables = {"*keyed": {"sharding": "row_wise"}} if "pending" not in name else {}
        with named(name), torch._functorch.config.patch(donated_buffer=False), gathering(is_allowed=True):
            model = Recommender(PROGRAMS[name], partial(build, backend, name))
            trainer = fit(model, everywhere(layout) | tables, 3, batch_of)
            reference = train_plainly(Recommender(PROGRAMS[name], partial(build, None, name)), 3, batch_of)
            assert_same(trainer, reference, 1e-4)


def test_blocks_with_tables_compile_as_one_graph_with_and_without_checkpointing(ranks):
    ranks(2).run(run_programs, "eager", list(PROGRAMS))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["row_wise", "data_parallel"])
def test_so_they_do_through_aot_autograd(ranks, layout):
    ranks(2).run(run_programs, "aot_eager_decomp_partition", list(PROGRAMS), layout)


@pytest.mark.gpu
def test_so_they_do_with_inductor_on_cuda(gpus):
    gpus.run(run_programs, "inductor", list(PROGRAMS))
