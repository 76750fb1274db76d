"""Keeping the user's optimizer in charge of sharded tables.

Its object, groups, settings, state and scheduler all stay. Hooks on `step` act once the closure has run. For a known
optimizer they apply the tables' row updates, and until it returns its groups hold only the dense parameters and the
shards that it steps itself.

Note [Other optimizers step whole tables]
Nothing short of running an optimizer shows whether it may be given a shard: it may use a norm only when that is large,
or only after many steps. So any that `known.py` does not list runs its own code on whole tables, as a hook would.
What it derives from them stays sharded, and what it keeps in its state is packed after each step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_shard import compat
from lightning_shard.comm.channel import Channel
from lightning_shard.compat import profiler_label
from lightning_shard.optim import known, sizes, table_step
from lightning_shard.optim.checksums import checksums_of_step
from lightning_shard.optim.dense_shards import stepping_shards
from lightning_shard.optim.half_tables import stepping_in_float32
from lightning_shard.optim.known import Group
from lightning_shard.optim.partition import Partition
from lightning_shard.optim.row_updates import update_rows
from lightning_shard.optim.rules import rule_for
from lightning_shard.optim.table_state import TableState
from lightning_shard.optim.wrappers import parameters_of, replacing_method
from lightning_shard.plan.specs import UpdateSpec
from lightning_shard.store.table import Table, table_of
from lightning_shard.weight.remote.service import service_of
from lightning_shard.weight.writes import drop_gradient


class OptimizerAdapter:
    """Adapts one optimizer of the user's to the tables in its groups."""

    def __init__(self, optimizer: Optimizer, channel: Channel, partition: bool, keep_whole: Collection[Tensor]) -> None:
        """`partition` asks to split the state of the dense parameters, except for those in `keep_whole`."""
        self.optimizer = optimizer
        self.state = TableState(optimizer)
        self.partition = Partition(optimizer, channel, partition, keep_whole)
        self._channel = channel
        self._is_known = known.is_known(optimizer)
        self._step_hooks: tuple[RemovableHandle, RemovableHandle] | None = None  # during a run

        # As of the last call of `groups`:
        self._member_ids: list[tuple[int, ...]] | None = None  # of each group and its parameters
        self._table_groups: dict[Table, Group] = {}
        self._dense: list[list[Tensor]] = []  # each group's other parameters
        self._in_blocks: list[DTensor] = []  # those of them that are under FSDP2

        # The step that is being applied:
        self._undo = ExitStack()  # of what was changed for the optimizer's own step
        self._is_applying = False
        self._has_whole_tables = False  # see Note [Other optimizers step whole tables]
        self._checksums: list[object] | None = None  # from before it began
        self._has_stepped = False

        self.partition.add_new_parameters()

    def groups(self) -> dict[Table, Group]:
        """The optimizer's tables. Checked each time, since groups can be added or replaced during a fit."""
        member_ids = [(id(group), *map(id, group["params"])) for group in self.optimizer.param_groups]
        # Outside a run, a parameter can also become a table or cease to be one.
        if member_ids != self._member_ids or self._step_hooks is None:
            self._read_groups()
            self._member_ids = member_ids
        return self._table_groups

    def _read_groups(self) -> None:
        table_groups = {}
        dense: list[list[Tensor]] = []
        for group in self.optimizer.param_groups:
            dense.append([])
            for parameter in group["params"]:
                table = table_of(parameter)
                if table is None:
                    dense[-1].append(parameter)
                else:
                    table_groups[table] = group
        self._table_groups = table_groups
        self._dense = dense
        self._in_blocks = [parameter for members in dense for parameter in members if isinstance(parameter, DTensor)]

    # For planning and saving

    def describe(self, table: Table, group: Group) -> UpdateSpec:
        """Give the table its update rule, and say what that needs."""
        table.rule = rule_for(self.optimizer, group, table)
        return sizes.update_spec(self.optimizer, self.state, table, group)

    @property
    def is_partway(self) -> bool:
        """Whether a step has begun to write and not ended. See Note [A checkpoint holds one whole step]."""
        if not self._is_applying:
            return False
        return self._checksums is None or self._checksums != checksums_of_step(self.optimizer, self.state)

    @contextmanager
    def without_table_state(self) -> Iterator[None]:
        state = self.optimizer.state
        weights = [table.weight for table in self.groups() if table.weight in state]
        aside: dict[Tensor, object] = {weight: state.pop(weight) for weight in weights}
        try:
            yield
        finally:
            state.update(aside)

    def mark_stepped(self) -> None:
        for table in self.groups():
            table.gradient.mark_stepped()

    # The hooks

    @contextmanager
    def hooked(self, on_update: Callable[[], None]) -> Iterator[None]:
        """Around a run. `on_update` is called when a step has been applied in full."""
        optimizer = self.optimizer
        with ExitStack() as stack:
            if compat.has_hooks(optimizer):
                before = stack.enter_context(optimizer.register_step_pre_hook(self._before_step))
                after = stack.enter_context(optimizer.register_step_post_hook(partial(self._after_step, on_update)))
                self._step_hooks = before, after
            if type(optimizer).zero_grad is Optimizer.zero_grad and "zero_grad" not in vars(optimizer):
                stack.enter_context(replacing_method(optimizer, "zero_grad", self._zero_grad))
            stack.callback(self.restore_parameters)
            stack.callback(setattr, self, "_step_hooks", None)
            self._member_ids = None
            self.order_hooks()
            yield

    def order_hooks(self) -> None:
        """Only the step itself is given shards: the user's hooks run around these, whenever they were registered."""
        if self._step_hooks is not None:
            compat.move_step_hooks_inside(*self._step_hooks)

    def _zero_grad(self, set_to_none: bool = True) -> None:
        """The stock method would build a whole gradient for each table, only to see that there is one."""
        if not set_to_none:
            Optimizer.zero_grad(self.optimizer, set_to_none)
            for table in self.groups():
                table.note_zeroed_gradient()
            return
        with compat.plain_torch_functions():
            for parameter in parameters_of(self.optimizer):
                own_table = table_of(parameter)
                if own_table is None:
                    parameter.grad = None
                else:
                    drop_gradient(own_table, service_of(own_table))

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        """Begin the update now or, if a closure is yet to run forward and backward, after it."""
        if optimizer is not self.optimizer:  # a copy, which shares its hooks
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")  # the optimizer itself is `args[0]`
        if closure is None:
            self._begin_update()
            return None

        def closure_then_update() -> object:
            self._end_writes()  # an optimizer such as LBFGS calls its closure again after it has written
            loss = closure()
            self._begin_update()
            if self._is_known or not (self.groups() or self._in_blocks):
                return loss
            return _mean_loss(loss, self._channel)

        if len(args) > 1:
            return (args[0], closure_then_update, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_update}

    @torch.no_grad()
    @torch.compiler.disable
    def _begin_update(self) -> None:
        """Update the tables that have a `RowRule`, and set up the rest for the optimizer's own code."""
        self.restore_parameters()  # after a step that raised, or from a subclass's step around its parent's
        groups = self.groups()
        if groups:
            table_step.finish_reads(groups)
        is_first_step = not (self._has_stepped or self._is_applying)
        self._is_applying = True
        self._checksums = None

        is_skipped = getattr(self.optimizer, "found_inf", 0)  # a GradScaler leaves the skipping to a fused optimizer
        changing = [table for table in groups if not table.has_fixed_rows]
        if changing and not is_skipped:
            table_step.let_rows_change(changing, groups, self.state)
        stepped = table_step.sort_by_rule(self.optimizer, groups)
        if stepped.by_rows and not is_skipped:
            with profiler_label("update_rows"):
                update_rows(self.optimizer, self.state, stepped.by_rows, self._channel)

        if self._is_known:
            self.state.pack_loose(stepped.by_optimizer)
        self.partition.add_new_parameters()
        # The first step can run out of memory before it writes. Checksums let a save tell; later steps skip their cost.
        if is_first_step and not (stepped.by_rows or changing):
            self._checksums = checksums_of_step(self.optimizer, self.state)
        if groups:
            self._give_tables(stepped, groups)
        if self._in_blocks:
            self._undo.enter_context(stepping_shards(self.optimizer, self._in_blocks))
        self.partition.narrow()

    def _give_tables(self, stepped: table_step.SteppedTables, groups: dict[Table, Group]) -> None:
        """Until the step returns, a known optimizer has the shards that it is to step, and any other whole tables."""
        for table in stepped.by_optimizer:
            if table.codec.rounds:
                self._undo.enter_context(stepping_in_float32(table))
        if self._is_known:
            for table in stepped.by_optimizer:
                table_step.fit_to_shard(self.optimizer, table, groups[table])
                self._undo.enter_context(self.state.lending(table))
            self._replace_tables({table: table.local for table in stepped.by_optimizer}, groups)
            return
        service = service_of(next(iter(groups)))
        service.is_stepping_whole = True
        self._has_whole_tables = True
        self._undo.callback(setattr, service, "is_stepping_whole", False)
        self._undo.callback(service.forget_gathered)
        if stepped.by_rows:
            self._replace_tables({table: table.weight for table in stepped.by_optimizer}, groups)

    def _replace_tables(self, tensors: dict[Table, Tensor], groups: dict[Table, Group]) -> None:
        """Until the step returns, the groups have these tensors in the tables' places, and no other tables."""
        for group, dense in zip(self.optimizer.param_groups, self._dense, strict=True):
            self._undo.callback(group.__setitem__, "params", group["params"])
            group["params"] = dense + [tensor for table, tensor in tensors.items() if groups[table] is group]

    @torch.no_grad()
    @torch.compiler.disable
    def _after_step(self, on_update: Callable[[], None], optimizer: Optimizer, args: object, kwargs: object) -> None:
        if optimizer is not self.optimizer:
            return
        with profiler_label("gather_parameters"):
            self.partition.gather()
        self._end_writes()
        if not self._is_known:
            self.state.pack_loose(self.groups())
        self._is_applying = False
        self._has_stepped = True
        on_update()

    def _end_writes(self) -> None:
        """A collective, if the optimizer has been given whole tables. Another rank may still be asking for them."""
        if self._has_whole_tables:
            self._channel.exchange_headers("the end of the optimizer's step")
        self.restore_parameters()

    def restore_parameters(self) -> None:
        """Undo what was narrowed, copied and replaced for the optimizer's own step."""
        self.partition.widen()
        self._has_whole_tables = False
        self._undo.close()


def _mean_loss(loss: object, channel: Channel) -> object:
    """A collective. An optimizer such as LBFGS steers by the loss, which must then be the same on all ranks."""
    number = loss if isinstance(loss, Tensor) and loss.numel() == 1 else None
    value = math.nan if number is None else number.item()
    # A header carries integers, so the loss travels as the bits of a float64.
    bits = torch.tensor(value, dtype=torch.float64, device="cpu").view(torch.int64)
    bits_by_rank = channel.all_gather_int("the other ranks' losses", int(bits))
    if number is None or channel.mesh.size == 1:
        return loss
    losses = torch.tensor(bits_by_rank, device="cpu").view(torch.float64)
    return torch.full_like(number, losses.mean().item())
