"""What the planner needs to know of an optimizer: how it updates a table, and how much state it keeps."""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor
from torch.optim import Optimizer

from lightning_shard.optim import known
from lightning_shard.optim.known import Group
from lightning_shard.optim.partition import Partition
from lightning_shard.optim.row_wise_adagrad import RowWiseAdagrad
from lightning_shard.optim.rules import RowRule
from lightning_shard.optim.state_shapes import dimensions_of
from lightning_shard.optim.table_state import TableState
from lightning_shard.plan.specs import UpdateSpec
from lightning_shard.store.kernels.rule import UpdateRule
from lightning_shard.store.table import Table, table_of
from lightning_shard.tensors.dtensors import bytes_on_a_rank


def update_spec(optimizer: Optimizer, state: TableState, table: Table, group: Group) -> UpdateSpec:
    """For a table whose `rule` has been set."""
    rule: type[UpdateRule] = table.rule
    name = rule.name
    if not table.weight.requires_grad:  # it keeps the state that it has, and gains none
        name = "none"
        dimensions = [array.dim() for array in state.arrays(table).values()]
        dimensions += [dimensions_of(table, array.shape) for array in state.loose(table).values()]
    elif issubclass(rule, RowRule):
        dimensions = list(rule.for_step(optimizer, group).state_layout.values())
    else:
        dimensions = [known.dimensions(optimizer)] * known.count_arrays(optimizer, group)
    return UpdateSpec(rule=name, state_per_element=dimensions.count(2), state_per_row=dimensions.count(1))


def dense_state_bytes(optimizer: Optimizer, partition: Partition, ranks: int, in_blocks: Collection[Tensor]) -> int:
    """On one rank, for the parameters that are not tables. Those `in_blocks` are under FSDP2."""
    total = 0.0
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if table_of(parameter) is not None or not parameter.requires_grad or not parameter.numel():
                continue
            share = bytes_on_a_rank(parameter, ranks if parameter in in_blocks else 1)
            if isinstance(optimizer, RowWiseAdagrad):
                total += share / parameter.shape[1:].numel()
            else:
                sharers = ranks if parameter in partition.parts else 1
                total += known.count_arrays(optimizer, group) * share / sharers
    return int(total)
