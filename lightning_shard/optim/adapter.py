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
import warnings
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
from lightning_shard.kinds import by_kind
from lightning_shard.optim import known
from lightning_shard.optim.checksums import checksum
from lightning_shard.optim.half_tables import stepping_in_float32
from lightning_shard.optim.known import Group
from lightning_shard.optim.partition import Partition
from lightning_shard.optim.row_updates import update_rows
from lightning_shard.optim.row_wise_adagrad import RowWiseAdagrad
from lightning_shard.optim.rules import RowRule, rule_for, rules_for
from lightning_shard.optim.state_shapes import dimensions_of
from lightning_shard.optim.table_state import TableState
from lightning_shard.optim.wrappers import parameters_of, replacing_method
from lightning_shard.phase import Phase
from lightning_shard.plan.specs import UpdateSpec
from lightning_shard.store.table import Table, local_of, table_of
from lightning_shard.weight.gradients import keep_stray_gradient
from lightning_shard.weight.remote.nodes import is_stepped
from lightning_shard.weight.remote.service import engine_of, service_of
from lightning_shard.weight.writes import drop_gradient


class OptimizerAdapter:
    """Adapts one optimizer of the user's to the tables in its groups."""

    def __init__(self, optimizer: Optimizer, channel: Channel, partition: bool, keep_whole: Collection[Tensor]) -> None:
        self.optimizer, self._channel, self._keep_whole = optimizer, channel, keep_whole
        self.state = TableState(optimizer)
        self.partition = Partition(optimizer, channel)
        # Row-wise state is small and needs whole rows; SparseAdam takes no dense parameters.
        self._partitions = (
            partition and channel.mesh.size > 1 and not isinstance(optimizer, RowWiseAdagrad | SparseAdam)
        )
        self._is_known = known.is_known(optimizer)
        self._groups: tuple[Any, dict[Table, Group]] | None = None  # kept only during a run
        self._dense: list[list[Tensor]] = []  # each group's other parameters, as of the last `groups()`
        self._stepping = ExitStack()  # undoes what was changed for the optimizer's own step
        self._step_hooks: tuple[RemovableHandle, RemovableHandle] | None = None
        self._has_stepped = self._is_applying = self._is_writing_whole = False
        self._checksums: list[Any] | None = None  # from before the step that is being applied
        self._partition_new_parameters()

    @property
    def is_partway(self) -> bool:
        """Whether a step has begun to write and not ended. See Note [A checkpoint holds one whole step]."""
        return self._is_applying and (self._checksums is None or self._checksums != self._take_checksums())

    def groups(self) -> dict[Table, Group]:
        """The optimizer's tables. Read anew each time, since groups can be added or replaced during a fit."""
        members = [(id(group), *map(id, group["params"])) for group in self.optimizer.param_groups]
        if self._groups is None or self._groups[0] != members or self._step_hooks is None:
            found = ((table_of(x), group) for group in self.optimizer.param_groups for x in group["params"])
            self._groups = members, {table: group for table, group in found if table is not None}
            self._dense = [[x for x in group["params"] if table_of(x) is None] for group in self.optimizer.param_groups]
        return self._groups[1]

    def describe(self, table: Table, group: Group) -> UpdateSpec:
        table.rule = rule = rule_for(self.optimizer, group, table)
        if not table.weight.requires_grad:
            dimensions = [array.dim() for array in self.state.arrays(table).values()]
            dimensions += [dimensions_of(table, array.shape) for array in self.state.loose(table).values()]
        elif issubclass(rule, RowRule):
            dimensions = list(rule.for_step(self.optimizer, group).state_layout.values())
        else:
            dimensions = [known.dimensions(self.optimizer)] * known.count_arrays(self.optimizer, group)
        name = rule.name if table.weight.requires_grad else "none"
        return UpdateSpec(rule=name, state_per_element=dimensions.count(2), state_per_row=dimensions.count(1))

    def dense_state_bytes(self) -> int:
        total = 0.0
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if table_of(parameter) is not None or not parameter.requires_grad:
                    continue
                if isinstance(self.optimizer, RowWiseAdagrad):
                    total += parameter.shape[:1].numel() * parameter.element_size()
                else:
                    ranks = self._channel.mesh.size if parameter in self.partition.parts else 1
                    total += known.count_arrays(self.optimizer, group) * parameter.nbytes / ranks
        return int(total)

    @contextmanager
    def hooked(self, on_update: Callable[[], None]) -> Iterator[None]:
        """`on_update` is called when a step has been applied in full."""
        with ExitStack() as stack:
            if compat.has_hooks(self.optimizer):
                self._step_hooks = (
                    stack.enter_context(self.optimizer.register_step_pre_hook(self._before_step)),
                    stack.enter_context(self.optimizer.register_step_post_hook(partial(self._after_step, on_update))),
                )
            if type(self.optimizer).zero_grad is Optimizer.zero_grad and "zero_grad" not in vars(self.optimizer):
                stack.enter_context(replacing_method(self.optimizer, "zero_grad", self._zero_grad))
            stack.callback(self.restore_parameters)
            stack.callback(setattr, self, "_step_hooks", None)
            self._groups = None
            self.order_hooks()
            yield

    def order_hooks(self) -> None:
        """Only the step itself is given shards: the user's hooks run around these, whenever they were registered."""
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
            table.gradient.mark_stepped()

    def _zero_grad(self, set_to_none: bool = True) -> None:
        """The stock method would build a whole gradient for each table, only to see that there is one."""
        if not set_to_none:
            Optimizer.zero_grad(self.optimizer, set_to_none)
            for table in self.groups():
                table.note_zeroed_gradient()
            return
        with compat.plain_torch_functions():
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    if (own := table_of(parameter)) is None:
                        parameter.grad = None
                    else:
                        drop_gradient(own, service_of(own))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if optimizer is not self.optimizer:  # a copy, which shares its hooks
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._prepare()
            return None

        def closure_then_prepare() -> Any:  # the closure runs forward and backward, inside the step
            self._end_writes()
            loss = closure()
            self._prepare()
            return loss if self._is_known or not self.groups() else _mean_loss(loss, self._channel)

        if len(args) > 1:
            return (args[0], closure_then_prepare, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_prepare}

    @torch.no_grad()
    @torch.compiler.disable
    def _prepare(self) -> None:
        self.restore_parameters()  # after a step that raised, or from a subclass's step around its parent's
        groups = self.groups()
        if groups:
            self._prepare_tables(groups)
        is_first = not (self._has_stepped or self._is_applying)
        self._is_applying, self._checksums = True, None
        is_skipped = getattr(self.optimizer, "found_inf", 0)  # a GradScaler leaves the skipping to a fused optimizer
        changing = [table for table in groups if not table.has_fixed_rows]
        if changing and not is_skipped:
            self._let_rows_change(changing, groups)
        by_rows, by_optimizer = self._sort_by_rule(groups)
        if by_rows and not is_skipped:
            with profiler_label("update_rows"):
                update_rows(self.optimizer, self.state, by_rows, self._channel)
        if self._is_known:
            self.state.pack_loose(by_optimizer)
        self._partition_new_parameters()
        # The first step can run out of memory before it writes. Checksums let a save tell; later steps skip their cost.
        if is_first and not (by_rows or changing):
            self._checksums = self._take_checksums()
        for table in by_optimizer:
            if table.codec.rounds:
                self._stepping.enter_context(stepping_in_float32(table))
        if self._is_known:
            for table in by_optimizer:
                self._fit_to_shard(table, groups[table])
                self._stepping.enter_context(self.state.lending(table))
        elif groups:
            self._give_whole_tables(groups)
        if groups and (self._is_known or by_rows):
            self._replace_tables({x: x.local if self._is_known else x.weight for x in by_optimizer}, groups)
        self.partition.narrow()

    def _prepare_tables(self, groups: dict[Table, Group]) -> None:
        service = service_of(next(iter(groups)))
        if Phase.SHARDS in service.engine.phases:
            raise RuntimeError("An optimizer cannot step inside `local_shards()`. End that `with` block first.")
        service.engine.flush()  # a step that Lightning does not know of may find queued lookups
        service.prepare_change("the optimizer's step", is_stepped)
        with compat.plain_torch_functions():
            for table in [x for x in service.engine.replicated_tables if x.weight.grad is not None]:
                keep_stray_gradient(table)

    def _sort_by_rule(self, groups: dict[Table, Group]) -> tuple[dict[Table, Group], list[Table]]:
        """Of the tables that have a gradient: those that a `RowRule` steps, and those that the optimizer does."""
        by_rows, by_optimizer = {}, []
        for table, rule in zip(groups, rules_for(self.optimizer, groups), strict=True):
            table.rule = rule
            table.gradient.mark_stepped()
            if table.gradient.is_unsummed and rule.needs_dense_gradient:
                engine_of(table).unsummed.build()
            if table.gradient.exists:
                if rule.needs_dense_gradient:
                    by_optimizer.append(table)
                else:
                    by_rows[table] = groups[table]
        return by_rows, by_optimizer

    def _take_checksums(self) -> list[Any]:
        values: list[Any] = []
        for parameter in parameters_of(self.optimizer):
            table = table_of(parameter)
            if local_of(parameter).grad is not None:
                arrays = {} if table is None else self.state.arrays_for_read(table)
                values += [local_of(parameter), *(self.optimizer.state.get(parameter, {}) | arrays).values()]
        return list(map(checksum, values))

    def _let_rows_change(self, tables: list[Table], groups: dict[Table, Group]) -> None:
        self.state.pack_loose(tables)
        for kind, own in by_kind(tables).items():
            kind.before_step({table: groups[table] for table in own}, self.state)

    def _replace_tables(self, stepped: dict[Table, Tensor], groups: dict[Table, Group]) -> None:
        """Until the step returns, the groups have these tensors in the tables' places, and no others."""
        for group, dense in zip(self.optimizer.param_groups, self._dense, strict=True):
            self._stepping.callback(group.__setitem__, "params", group["params"])
            group["params"] = dense + [tensor for table, tensor in stepped.items() if groups[table] is group]

    def _fit_to_shard(self, table: Table, group: Group) -> None:
        if (gradient := table.gradient.value) is not None and gradient.is_sparse:
            table.gradient.value = gradient.to_dense()
        state, device = self.optimizer.state.get(table.weight, {}), table.shard_for_write().device
        if (group.get("fused") or group.get("capturable")) and isinstance(state.get("step"), Tensor):
            state["step"] = state["step"].to(device)  # it was made before the table had a place, or the table moved
        for name in ("grad_scale", "found_inf"):  # a fused optimizer would copy these to the host without waiting
            if device.type == "cpu" and isinstance(value := getattr(self.optimizer, name, None), Tensor):
                setattr(self.optimizer, name, value.cpu())

    def _give_whole_tables(self, groups: dict[Table, Group]) -> None:
        service = service_of(next(iter(groups)))
        service.is_stepping_whole = self._is_writing_whole = True
        self._stepping.callback(setattr, service, "is_stepping_whole", False)
        self._stepping.callback(service.forget_gathered)

    def _end_writes(self) -> None:
        """A collective, if the optimizer has been given whole tables. Another rank may still be asking for them."""
        if self._is_writing_whole:
            self._channel.exchange_headers("the end of the optimizer's step")
        self.restore_parameters()

    @torch.no_grad()
    @torch.compiler.disable
    def _after_step(self, on_update: Callable[[], None], optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer is not self.optimizer:
            return
        with profiler_label("gather_parameters"):
            self.partition.gather()
        self._end_writes()
        if not self._is_known:
            self.state.pack_loose(self.groups())
        self._is_applying, self._has_stepped = False, True
        on_update()

    def restore_parameters(self) -> None:
        """Undo what was narrowed, copied and replaced for the optimizer's own step."""
        self.partition.widen()
        self._is_writing_whole = False
        self._stepping.close()

    def _partition_new_parameters(self) -> None:
        if not self._partitions:
            return
        if not self._is_known:
            self._partitions = False
            _decline_partition(self.optimizer)
            return
        new: dict[Tensor, Sequence[str]] = {}
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if parameter in self.partition.parts or parameter in self._keep_whole or table_of(parameter):
                    continue
                new[parameter] = known.array_names(self.optimizer, group)
        self.partition.add(new)


def _decline_partition(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    if all(map(table_of, parameters_of(optimizer))):
        return
    if type(optimizer).__module__.startswith("torch.optim"):
        raise ValueError(f"partition_optimizer=True needs an element-wise optimizer, but {name} uses whole tensors.")
    warnings.warn(
        f"partition_optimizer=True splits the state of torch's element-wise optimizers, such as AdamW. {name} may give "
        "another result when a tensor is split, so each rank keeps all of its state for the dense parameters.",
        stacklevel=2,
    )


def _mean_loss(loss: Any, channel: Channel) -> Any:
    """A collective. An optimizer such as LBFGS steers by the loss, which must then be the same on all ranks."""
    is_number = isinstance(loss, Tensor) and loss.numel() == 1
    bits = torch.tensor(loss.item() if is_number else math.nan, dtype=torch.float64, device="cpu").view(torch.int64)
    heard = channel.all_gather_int("the other ranks' losses", int(bits))
    mean = torch.tensor(heard, device="cpu").view(torch.float64).mean().item()
    return torch.full_like(loss, mean) if is_number and channel.mesh.size > 1 else loss
