"""All that the package needs of FSDP2 beyond its public interface."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.distributed import _composable_state
from torch.distributed._composable import contract as _contract
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_init
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.tensor import DTensor, _redistribute


@contextmanager
def leaving_out(choose: Callable[[list[nn.Module]], tuple[Collection[nn.Module], Collection[Any]]]) -> Iterator[None]:
    """Inside it, `fully_shard` skips the modules and parameters that `choose` names, given the modules it found."""
    stock = _fsdp_init._get_managed_states

    def get_managed_states(modules: list[nn.Module], ignored_params: set[Any] | None = None) -> Any:
        left_modules, left_parameters = choose(modules)
        modules = [module for module in modules if module not in left_modules]
        return stock(modules, {*(ignored_params or ()), *left_parameters})

    _fsdp_init._get_managed_states = get_managed_states
    try:
        yield
    finally:
        _fsdp_init._get_managed_states = stock


def replace_operators(read_number: Callable[[DTensor], object], are_equal: Callable[[Tensor, Tensor], bool]) -> None:
    """For DTensors, from now on. `read_number` serves `item()`, `float()`, and an argument such as `alpha`."""
    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    handlers[torch.ops.aten._local_scalar_dense.default] = lambda operator, args, kwargs: read_number(*args)
    handlers[torch.ops.aten.equal.default] = lambda operator, args, kwargs: are_equal(*args)


def call_before_redistributing(callback: Callable[[bool], None]) -> None:
    """From now on, before a DTensor's parts are exchanged. It is told whether an operator wants a view of its rows."""
    dispatcher: Any = DTensor._op_dispatcher
    for_operator = dispatcher.redistribute_local_args
    for_user = _redistribute.redistribute_local_tensor

    def redistribute_local_args(op_info: Any, suggested_input_schema: Any, *args: object) -> None:
        present = [spec for spec in op_info.flat_args_schema if hasattr(spec, "placements")]
        pairs = zip(present, suggested_input_schema.args_spec, strict=False)
        leaving = [placement for spec, wanted in pairs for placement in _leaving(spec, wanted)]
        if leaving:
            callback(suggested_input_schema.op.is_view and leaving[0].is_shard())
        for_operator(op_info, suggested_input_schema, *args)

    def redistribute_local_tensor(local_tensor: Tensor, current_spec: Any, target_spec: Any, **options: Any) -> Tensor:
        if _leaving(current_spec, target_spec):
            callback(False)
        return for_user(local_tensor, current_spec, target_spec, **options)

    dispatcher.redistribute_local_args = redistribute_local_args
    _redistribute.redistribute_local_tensor = redistribute_local_tensor


def _leaving(spec: Any, wanted: Any) -> list[Any]:
    """The placements that it takes a collective to change."""
    pairs = zip(spec.placements, wanted.placements, strict=True)
    return [placement for placement, other in pairs if placement != other and not placement.is_replicate()]


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


class Block:
    """One call of `fully_shard`. If that was for a list of modules, this is about all of them."""

    def __init__(self, name: str, module: Any) -> None:
        self.name = name
        self.module = module
        self._state: Any = module._get_fsdp_state()
        self._group: Any = self._state._fsdp_param_group  # None if the block has no parameters of its own
        self._entries: list[Any] = [] if self._group is None else self._group.fsdp_params

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        return self._state._modules

    @property
    def owners(self) -> list[nn.Module]:
        """The modules that have its parameters."""
        infos = [entry._module_info for entry in self._entries]
        return list(dict.fromkeys(module for info in infos for module in (info.module, *info.shared_modules)))

    @property
    def parameters(self) -> list[DTensor]:
        """The sharded ones, also while the modules show gathered ones."""
        return [entry.sharded_param for entry in self._entries]

    @property
    def gathered_parameters(self) -> list[tuple[DTensor, Tensor]]:
        """Each sharded one, with what its module shows during a call. There are none before the first call."""
        made = [entry for entry in self._entries if hasattr(entry, "_unsharded_param")]
        return [(entry.sharded_param, entry._unsharded_param) for entry in made]

    @property
    def compute_dtype(self) -> torch.dtype | None:
        """The `param_dtype` of its `MixedPrecisionPolicy`."""
        return self._state._mp_policy.param_dtype

    @property
    def has_run(self) -> bool:
        """Whether FSDP2 has already decided which block is its root."""
        return self._state._is_root is not None

    def choose_as_root(self) -> None:
        """Its first call would, but a block inside it may be called before, or another rank may gather one."""
        self._state._lazy_init()

    def all_gather_input(self, device: torch.device) -> Tensor:
        """The bytes that this rank would send. Reading them changes nothing, whatever the block is doing."""
        parts = []
        for entry in self._entries:
            shard = entry._sharded_param_data  # flat, and padded to the length of the first rank's
            if hasattr(shard, "fsdp_pre_all_gather"):
                raise RuntimeError(
                    f"Only some ranks call block '{self.name}', whose parameters have an all-gather of their own. "
                    "Call it equally often on every rank, and pass `pad_evaluation=True`."
                )
            parts.append(shard.to(device, entry.param_dtype or shard.dtype).view(torch.uint8))
        return torch.cat(parts)

    def await_writes(self) -> None:
        """Later all-gathers of all blocks, which have a stream of their own, wait for what this stream has written."""
        self._state._comm_ctx.all_gather_copy_in_stream.wait_stream(self._state._device_handle.current_stream())

    # The gradients

    def gather_for_backward(self, *_: object) -> None:
        """As FSDP2's hook on the block's output does. A second call does nothing."""
        self._state._pre_backward(None)

    def call_before_reducing(self, callback: Callable[[], None]) -> None:
        """Before each reduce-scatter, and also where there is no gradient for one. It replaces an earlier callback."""
        group = self._group

        def post_backward(*args: object) -> None:
            if group.reduce_grads:
                callback()
            type(group).post_backward(group, *args)

        group.post_backward = post_backward

    def with_gradients(self) -> list[int]:
        """The positions of the parameters that have a gradient to reduce."""
        positions = []
        for position, entry in enumerate(self._entries):
            gathered = getattr(entry, "_unsharded_param", None)
            held_back = getattr(entry, "unsharded_accumulated_grad", None)
            if held_back is not None or (gathered is not None and gathered.grad is not None):
                positions.append(position)
        return positions

    def give_zero_gradient(self, position: int) -> None:
        gathered = getattr(self._entries[position], "_unsharded_param", None)
        if gathered is None:
            raise RuntimeError(f"Block '{self.name}' has gradients on other ranks, and this one has never called it.")
        gathered.grad = torch.zeros_like(gathered, dtype=gathered.grad_dtype)

    # Leaving a state

    def reset(self) -> None:
        """Forget a forward or backward pass that an exception has cut short. Call it on every block."""
        state = self._state
        if state._is_root and hasattr(self.module, "reset_iter_state"):  # new in torch 2.13
            self.module.reset_iter_state()
        state._training_state = TrainingState.IDLE
        state._state_ctx.iter_forward_root = None
        state._state_ctx.post_backward_final_callback_queued = False
        if self._group is not None:
            self._group._training_state = TrainingState.IDLE
            self._group._all_gather_result = None
            self._group.reshard()
        for _, gathered in self.gathered_parameters:
            gathered.grad = None

    def remove(self) -> None:
        """Undo `fully_shard`, apart from the parameters."""
        hooks = [self._state._pre_forward_hook_handle, self._state._post_forward_hook_handle]
        if self._group is not None:
            hooks += self._group._module_to_pre_save_state_dict_hook_handle.values()
            hooks += self._group._module_to_pre_load_state_dict_hook_handle.values()
        for hook in hooks:
            hook.remove()
        for module in self.modules:
            _, module.__class__ = type(module).__bases__
            del _composable_state._module_state_mapping[module]
            forget_calls(module)
            for part in module.modules():
                vars(part).pop("_is_fsdp_managed_module", None)
                vars(part).pop("_fsdp_use_orig_params", None)


def forget_calls(module: nn.Module) -> None:
    """Drop torch's record that `fully_shard` was applied, which forbids a second call."""
    keys = _contract.__globals__
    for name in (keys["STATE_KEY"], keys["REGISTRY_KEY"]):
        vars(module).pop(name, None)


def blocks_of(model: nn.Module) -> list[Block]:
    """Each comes before the blocks that are inside it."""
    blocks: list[Block] = []
    seen: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, FSDPModule) and module not in seen:
            blocks.append(Block(name, module))
            seen.update(blocks[-1].modules)
    return blocks
