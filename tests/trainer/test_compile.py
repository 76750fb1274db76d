"""`torch.compile` compiles the dense part around the lookups, whose rounds it leaves as they are."""

import re

import pytest
import torch

import lightning_shard
from tests.models import Zoo, assert_same, fit, train_plainly
from tests.trainer.helpers import MIXED


class Recorder:
    """A compiler back end that runs graphs as they are."""

    def __init__(self):
        torch.compiler.reset()
        self.operators, self.input_types, self.files = set(), set(), set()

    def __call__(self, graph, inputs):
        self.input_types |= {type(value) for value in inputs}
        for node in graph.graph.nodes:
            self.operators.add(getattr(node.target, "__name__", node.target))
            self.files.update(re.findall(r'File "(.*?)"', node.meta.get("stack_trace") or ""))
        return graph.forward

    def check(self, *operators):
        assert set(operators) <= self.operators
        assert self.input_types <= {torch.Tensor, torch.nn.Parameter, torch.SymInt, torch.SymFloat}
        assert not [file for file in self.files if file.startswith(lightning_shard.__path__[0])]


class Joined(Zoo):
    """The first use of its results is a call, after which the compiler takes over again."""

    def forward(self, batch):
        user, item = self.user(batch["user"]), self.item(batch["item"][:, 0])
        bags = [self.bags[name](batch["history"] % 41) for name in ("tags", "history")]
        return self.head(torch.cat([user, item, self.bias(batch["user"] % 2), *bags], 1)).squeeze(1)


def compiles(backend=None, kind=Joined, lazy_lookups=True):
    recorder = Recorder()
    trainer = fit(torch.compile(kind(), backend=backend or recorder), MIXED, 2, strategy={"lazy_lookups": lazy_lookups})
    assert_same(trainer, train_plainly(kind(), 2))
    if backend is None:
        recorder.check("linear", "tanh")
    return trainer.strategy.runtime.sharded.engine.counts["rounds"] / 2


def test_a_compiled_module_matches_and_keeps_one_round_a_step(ranks):
    assert ranks(2).run(compiles) == [1, 1]


def test_with_eager_lookups_arithmetic_on_their_results_is_compiled_too(ranks):
    assert ranks(2).run(compiles, kind=Zoo, lazy_lookups=False) == [4, 4]


@pytest.mark.gpu
def test_inductor_matches_on_cuda(gpus):
    gpus.run(compiles, "inductor")


class Direct(Zoo):
    """Does in its step what a compiler could get wrong about a pending result, a shard or the strategy."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.tower = torch.nn.Linear(10, 1)

    def loss(self, batch):
        rows = self.user(batch["user"] % self.user.weight.shape[0])
        scale = rows.size(1) * rows.shape[0] if isinstance(rows, torch.Tensor) and torch.is_tensor(rows) else 0
        return super().loss(batch) + (self.tower(rows) + batch["target"][:, None] * rows[:, :1]).sum() / scale

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        loss = self.loss(batch)
        self.trainer.strategy.reduce(loss.detach().clone())
        self.manual_backward(loss)
        lightning_shard.clip_grad_norm_(self.parameters(), 0.1)
        self.optimizers().step()


def compiles_manual_steps(backend=None):
    recorder = Recorder()
    trainer = fit(torch.compile(Direct(), backend=backend or recorder), MIXED, steps=2)
    clip = torch.nn.utils.clip_grad_norm_
    assert_same(trainer, train_plainly(Direct(), 2, before_step=lambda model, _: clip(model.parameters(), 0.1)))
    if backend is None:
        recorder.check("mse_loss")


def test_a_compiled_manual_step_matches(ranks):
    ranks(2).run(compiles_manual_steps)


class Penalized(Zoo):
    def loss(self, batch):
        return super().loss(batch) + (self.user.weight * self.head[0].weight.mean()).square().sum()


def sees_the_whole_table():
    torch.compiler.reset()
    assert_same(fit(torch.compile(Penalized(), backend="eager"), MIXED), train_plainly(Penalized()))


def test_compiled_code_sees_the_whole_table_too(ranks):
    ranks(2).run(sees_the_whole_table)
