"""A new update rule is one class in one list."""

from functools import partial
from unittest import mock

import torch

from lightning_shard import ShardingPlan
from lightning_shard.optim import rules
from tests.legs import STEPS, assert_holds, leg
from tests.models import Zoo, everywhere, train_plainly
from tests.trainer.helpers import MIXED


class AbsoluteSum(torch.optim.Optimizer):
    """Like Adagrad, with the sum of the gradients' sizes."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        loss = closure and closure()
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            total = self.state[parameter].setdefault("total", torch.zeros_like(parameter))
            parameter.data.addcdiv_(parameter.grad, total.add_(parameter.grad.abs()) + 1, value=-self.defaults["lr"])
        return loss


class AbsoluteSumRule(rules.RowRule):
    @classmethod
    def stands_for(cls, optimizer, group, sparse_updates):
        return type(optimizer) is AbsoluteSum

    @property
    def state_layout(self):
        return {"total": 2}

    def apply(self, weight, gradient, total, squares):
        weight.addcdiv_(gradient, total.add_(gradient.abs()) + 1, value=-self.lr)


def trains_saves_and_resumes(folder):
    make = partial(AbsoluteSum, lr=0.1)
    with mock.patch.object(rules, "RULES", [*rules.RULES, AbsoluteSumRule]):
        leg(Zoo(make), MIXED, save=folder / "a")
        on_disk = everywhere("row_wise", storage="disk")  # which refuses an optimizer that has no rule
        plan = leg(Zoo(make, seed=1), on_disk, folder / "a", folder / "b", default_root_dir=folder).strategy.plan
    assert_holds(folder / "b", train_plainly(Zoo(make), 2 * STEPS))
    assert ShardingPlan.from_dict(plan.to_dict()).specs["user"].update.rule == "rows"


def test_a_new_rule_trains_saves_and_resumes_without_another_change(ranks, tmp_path):
    ranks(2).run(trains_saves_and_resumes, tmp_path)
