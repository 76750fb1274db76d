"""Keeping the user's optimizer in charge of sharded tables.

Its object, groups, settings, state and scheduler all stay. Hooks on `step` apply the tables' row updates once the
closure has run, and hide those gradients from the optimizer until it returns.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, SparseAdam
from torch.utils.hooks import RemovableHandle

from lightning_shard import compat
from lightning_shard.comm.channel import Channel
from lightning_shard.compat import profiler_label
from lightning_shard.lookup.engine import engine_of
from lightning_shard.lookup.keyed import admit
from lightning_shard.nn.view.writes import drop_gradient
from lightning_shard.optim.checksums import checksums
from lightning_shard.optim.half_tables import loading_state_in_float32, round_back, show_float32_copy
from lightning_shard.optim.partition import Partition
from lightning_shard.optim.probe import OptimizerTraits, probe
from lightning_shard.optim.row_updates import update_rows
from lightning_shard.optim.row_wise_adagrad import RowWiseAdagrad
from lightning_shard.optim.rules import Group, RowRule, rule_for, rules_for
from lightning_shard.optim.table_state import TableState
from lightning_shard.optim.wrappers import replacing_method
from lightning_shard.phase import Phase, Phases
from lightning_shard.plan.specs import UpdateSpec
from lightning_shard.remote.nodes import Weight
from lightning_shard.remote.service import service_of
from lightning_shard.store.keyed.table import KeyedTable, keyed
from lightning_shard.store.table import Table, absorb_assigned_data, table_of


class OptimizerAdapter:
    """Adapts one optimizer of the user's to the tables in its groups."""

    def __init__(self, optimizer: Optimizer, channel: Channel, partition: bool, keep_whole: Collection[Tensor]) -> None:
        self.optimizer, self._channel, self._keep_whole = optimizer, channel, keep_whole
        self.state = TableState(optimizer)
        self.partition = Partition(optimizer, channel)
        # Row-wise state is small and needs whole rows; SparseAdam takes no dense parameters.
        self._partitions = partition and channel.size > 1 and not isinstance(optimizer, RowWiseAdagrad | SparseAdam)
        self._traits: dict[int, OptimizerTraits] = {}
        self._groups: tuple[Any, dict[Table, Group]] | None = None  # kept only during a run
        self._hidden: dict[Table, Tensor | None] = {}
        self._widened: list[Table] = []  # half-size tables, while the optimizer steps a float32 copy
        self._phases: Phases | None = None  # while its step shows the shards
        self._step_hooks: tuple[RemovableHandle, RemovableHandle] | None = None
        self._has_stepped = self._is_applying = False
        self._checksums: list[Any] | None = None  # from before the step that is being applied
        self._partition_new_parameters()

    @property
    def is_partway(self) -> bool:
        """Whether a step has begun to write and not ended. See Note [A checkpoint holds one whole step]."""
        return self._is_applying and (self._checksums is None or self._checksums != checksums(self.optimizer))

    @property
    def has_stock_zero_grad(self) -> bool:
        """During a run."""
        return self.optimizer.zero_grad == self._zero_grad

    def groups(self) -> dict[Table, Group]:
        """The optimizer's tables. Read anew each time, since groups can be added or replaced during a fit."""
        members = [(id(group), *map(id, group["params"])) for group in self.optimizer.param_groups]
        if self._groups is None or self._groups[0] != members or self._step_hooks is None:
            found = ((table_of(x), group) for group in self.optimizer.param_groups for x in group["params"])
            self._groups = members, {table: group for table, group in found if table is not None}
        return self._groups[1]

    def traits(self, group: Group) -> OptimizerTraits:
        index = next(index for index, other in enumerate(self.optimizer.param_groups) if other is group)
        if index not in self._traits:
            self._traits[index] = probe(self.optimizer, group, self._channel.device)
        return self._traits[index]

    def describe(self, table: Table, group: Group) -> UpdateSpec:
        table.rule = rule = rule_for(self.optimizer, group, table)
        if not table.weight.requires_grad:
            dimensions = [array.dim() for array in self.state.arrays(table).values()]
        elif issubclass(rule, RowRule):
            dimensions = list(rule.for_step(self.optimizer, group).state_layout.values())
        else:
            dimensions = [2] * len(self.traits(group).arrays)
        name = rule.name if table.weight.requires_grad else "none"
        return UpdateSpec(rule=name, state_per_element=dimensions.count(2), state_per_row=dimensions.count(1))

    def state_names(self, table: Table, group: Group) -> Collection[str]:
        """Of the arrays that the optimizer itself keeps for a table."""
        rule = rule_for(self.optimizer, group, table)
        is_by_rows = issubclass(rule, RowRule)
        return rule.for_step(self.optimizer, group).state_layout if is_by_rows else self.traits(group).arrays  # type: ignore[attr-defined]

    def dense_state_bytes(self) -> int:
        total = 0.0
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if table_of(parameter) is not None or not parameter.requires_grad:
                    continue
                if isinstance(self.optimizer, RowWiseAdagrad):
                    total += parameter.shape[:1].numel() * parameter.element_size()
                else:
                    ranks = self._channel.size if parameter in self.partition.parts else 1
                    total += len(self.traits(group).arrays) * parameter.nbytes / ranks
        return int(total)

    def check(self, table: Table, group: Group, replicated: bool) -> None:
        """Refuse to split a table under an optimizer whose mathematics that would change."""
        if table.rule.needs_dense_gradient and not replicated and (obstacle := self.traits(group).obstacle):
            otherwise = "" if table.bookkeeping_bytes else ", or make it data_parallel"  # a keyed table cannot be
            raise ValueError(
                f"Table '{table.name}' cannot be sharded under this optimizer: {obstacle}. Train the table with an "
                f"element-wise optimizer such as Adagrad or Adam{otherwise}."
            )

    @contextmanager
    def hooked(self, on_update: Callable[[], None]) -> Iterator[None]:
        """`on_update` is called when a step has been applied in full."""
        with ExitStack() as stack:
            if compat.has_hooks(self.optimizer):
                self._step_hooks = (
                    stack.enter_context(self.optimizer.register_step_pre_hook(self._before_step)),
                    stack.enter_context(self.optimizer.register_step_post_hook(partial(self._after_step, on_update))),
                )
                stack.enter_context(self.optimizer.register_state_dict_pre_hook(self._before_state_dict))
                stack.enter_context(loading_state_in_float32(self.optimizer))
            if type(self.optimizer).zero_grad is Optimizer.zero_grad and "zero_grad" not in vars(self.optimizer):
                stack.enter_context(replacing_method(self.optimizer, "zero_grad", self._zero_grad))
            stack.callback(self.restore_parameters)
            stack.callback(setattr, self, "_step_hooks", None)
            self._groups = None
            yield

    def order_hooks(self) -> None:
        """Only the step itself sees the shards: the user's hooks run around these, whenever they were registered."""
        if self._step_hooks is not None:
            compat.move_step_hooks_inside(*self._step_hooks)

    @contextmanager
    def without_table_state(self) -> Iterator[None]:
        state = self.optimizer.state
        aside: dict[Tensor, Any] = {t.weight: state.pop(t.weight) for t in self.groups() if t.weight in state}
        try:
            yield
        finally:
            state.update(aside)

    def mark_stepped(self) -> None:
        for table in self.groups():
            table.unstepped = False

    def _zero_grad(self, set_to_none: bool = True) -> None:
        """The stock method would build a whole gradient for each table, only to see that there is one."""
        if not set_to_none:
            Optimizer.zero_grad(self.optimizer, set_to_none)
            for table in keyed(self.groups()):
                table.is_pending = False
            return
        with compat.plain_torch_functions():
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    if (own := table_of(parameter)) is None:
                        parameter.grad = None
                    else:
                        drop_gradient(own, own.engine.service)

    def _before_state_dict(self, _: Optimizer) -> None:
        for table in self.groups():
            self.state.give_arrays(table)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if optimizer is not self.optimizer:  # a twin from `probe`
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._prepare()
            return None
        self._show_shards(self.groups())

        def closure_then_prepare() -> Any:  # the closure runs forward and backward, inside the step
            self.restore_parameters()
            loss = closure()
            self._prepare()
            return loss

        if len(args) > 1:
            return (args[0], closure_then_prepare, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_prepare}

    def _show_shards(self, tables: Collection[Table]) -> None:
        if tables and self._phases is None:
            self._phases = engine_of(next(iter(tables))).phases
            self._phases.begin(Phase.UPDATING)

    @torch.no_grad()
    @torch.compiler.disable
    def _prepare(self) -> None:
        by_rows, halves, groups = {}, [], self.groups()
        if groups:
            service = service_of(next(iter(groups)))
            service.engine.flush()  # a step that Lightning does not know of may find queued lookups
            service.prepare_change(Weight, "the optimizer's step")
        self._show_shards(groups)
        is_first = not (self._has_stepped or self._is_applying)
        self._is_applying, self._checksums = True, None
        is_skipped = getattr(self.optimizer, "found_inf", 0)  # a GradScaler leaves the skipping to a fused optimizer
        if (tables := keyed(groups)) and not is_skipped:
            self._admit(tables, groups)
        for table, rule in zip(groups, rules_for(self.optimizer, groups), strict=True):
            table.rule, table.unstepped = rule, False
            if table.is_deferred and rule.needs_dense_gradient:
                table.engine.deferred.build()
            if table.is_deferred or (table.weight.grad is not None and not rule.needs_dense_gradient):
                by_rows[table] = groups[table]
            elif table.weight.grad is not None:
                self._leave_to_optimizer(table, groups[table], table.weight.grad)
                if table.is_half and table not in self._widened:
                    halves.append(table)
        if by_rows and not is_skipped:
            with profiler_label("update_rows"):
                absorb_assigned_data(by_rows)
                update_rows(self.optimizer, self.state, by_rows, self._channel)
        for table in by_rows:
            if not table.is_deferred:
                self._hidden[table], table.weight.grad = table.weight.grad, None
        self._partition_new_parameters()
        # The first step can run out of memory before it writes. Checksums let a save tell; later steps skip their cost.
        if is_first and not (by_rows or tables):
            self._checksums = checksums(self.optimizer)
        for table in halves:
            show_float32_copy(table)
            self._widened.append(table)
        self.partition.narrow()

    def _admit(self, tables: list[KeyedTable], groups: dict[Table, Group]) -> None:
        with profiler_label("admit_keys"):
            for table in tables:
                table.resets.stepping(table.weight, self.optimizer, groups[table])
            admit(tables)

    def _leave_to_optimizer(self, table: Table, group: Group, gradient: Tensor) -> None:
        self.check(table, group, table.replicated)
        if gradient.is_sparse:
            table.weight.grad = gradient.to_dense()
        table.take_block()
        state, device = self.optimizer.state.get(table.weight, {}), gradient.device
        if (group.get("fused") or group.get("capturable")) and isinstance(state.get("step"), Tensor):
            state["step"] = state["step"].to(device)  # it was made before the table had a place, or the table moved
        for name in ("grad_scale", "found_inf"):  # a fused optimizer would copy these to the host without waiting
            if device.type == "cpu" and isinstance(value := getattr(self.optimizer, name, None), Tensor):
                setattr(self.optimizer, name, value.cpu())

    @torch.no_grad()
    @torch.compiler.disable
    def _after_step(self, on_update: Callable[[], None], optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer is self.optimizer:
            with profiler_label("gather_parameters"):
                self.partition.gather()
            self.restore_parameters()
            self._is_applying, self._has_stepped = False, True
            on_update()

    def restore_parameters(self) -> None:
        """Undo what was narrowed, copied and hidden for the optimizer's own step."""
        self.partition.widen()
        while self._widened:
            round_back(self._widened.pop())
        with compat.plain_torch_functions():
            for table, gradient in self._hidden.items():
                table.weight.grad = gradient
        phases, self._hidden, self._phases = self._phases, {}, None
        if phases is not None:
            phases.end(Phase.UPDATING)

    def _partition_new_parameters(self) -> None:
        if not self._partitions:
            return
        new: dict[Tensor, Sequence[str]] = {}
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if parameter in self.partition.parts or parameter in self._keep_whole or table_of(parameter):
                    continue
                if obstacle := self.traits(group).obstacle:
                    raise ValueError(f"partition_optimizer=True needs an element-wise optimizer, but {obstacle}.")
                new[parameter] = self.traits(group).arrays
        self.partition.add(new)
