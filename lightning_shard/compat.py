"""The private torch names that the package uses, apart from patched ones.

`tests/trainer/private_names.py` lists each with its reason, and `tests/test_compat.py` fails when one moves.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import attrgetter
from sys import _current_frames as current_frames
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd.graph import Node
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
from torch.distributed.distributed_c10d import _world
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import record_function
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

__all__ = ["StorageInfo", "current_frames", "no_dispatch", "tree_leaves", "tree_map_only"]

DDP_IGNORE = "_ddp_params_and_buffers_to_ignore"
no_torch_function: Any = torch._C._disabled_torch_function_impl
plain_torch_functions = torch._C.DisableTorchFunctionSubclass
# `autograd.Function.apply` without its Python wrapper, which is slow, is for `torch.func`, and is patched during a run.
direct_apply: Any = vars(torch._C._FunctionBase)["apply"]
in_function_transform = torch._C._are_functorch_transforms_active  # whether `torch.vmap` or its like is running
is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]


def wrapper_tensor(
    cls: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device, like: Tensor | None = None
) -> Any:
    """An instance of a tensor subclass that has a shape and no storage. `like` lends its strides."""
    if like is None:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
    return Tensor._make_wrapper_subclass(cls, shape, like.stride(), like.storage_offset(), dtype=dtype, device=device)


def strided_wrapper_tensor(
    cls: type[Tensor],
    shape: Sequence[int],
    stride: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Any:
    """It is never an inference tensor, since it may be kept beyond an evaluation."""
    with torch.inference_mode(False):
        tensor = Tensor._make_wrapper_subclass(cls, shape, stride, offset, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # or C++ code, such as `to_dlpack`, would get a null pointer
    return tensor


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Swap two tensors' classes and data. Each object keeps its attributes and its gradient hooks.

    `torch.utils.swap_tensors` would refuse a tensor that has a view, a graph or a weak reference.
    """
    torch._C._swap_tensor_impl(first, second)  # first, since it can refuse
    first.__class__, second.__class__ = type(second), type(first)
    with plain_torch_functions():
        for tensor in (first, second):  # assigning the hooks registers them with the new data
            if tensor._backward_hooks is not None:
                tensor._backward_hooks = tensor._backward_hooks
            if tensor._post_accumulate_grad_hooks is not None:
                tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


version = attrgetter("_version")  # of a tensor: a count that rises with every in-place change
_UNLABELLED = nullcontext()
labeller: Callable[[str], AbstractContextManager[object]] | None = None  # takes the profiler's place, in benchmarks


def profiler_label(name: str) -> AbstractContextManager[object]:
    """A label for `torch.profiler`, which costs nothing while no profiler runs."""
    if labeller is not None:
        return labeller(name)
    if torch.autograd._profiler_enabled():
        return record_function(f"lightning_shard::{name}")
    return _UNLABELLED


def is_shared(tensor: Tensor, known: int = 1) -> bool:
    """Whether more tensors use its storage than the `known` ones, itself included."""
    users = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return users > known + 1  # the storage's Python object counts too


class without_autocast:
    """`torch.autocast(enabled=False)` for both kinds of device, at a fraction of its cost."""

    def __enter__(self) -> None:
        self._on_cpu = torch.is_autocast_enabled("cpu")
        self._on_cuda = torch.is_autocast_enabled("cuda")
        torch.set_autocast_enabled("cpu", False)
        torch.set_autocast_enabled("cuda", False)

    def __exit__(self, *_: object) -> None:
        torch.set_autocast_enabled("cpu", self._on_cpu)
        torch.set_autocast_enabled("cuda", self._on_cuda)


def outside_function_transforms() -> AbstractContextManager[object]:
    if in_function_transform():
        return temporarily_clear_interpreter_stack()
    return nullcontext()


@contextmanager
def plainly() -> Iterator[None]:
    """Without the modes of the code that happens to be running on this rank."""
    with (
        outside_function_transforms(),
        torch.inference_mode(False),
        torch.no_grad(),
        without_autocast(),
        plain_torch_functions(),
    ):
        yield


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Traced by torch 2.11, `torch.compiler.is_exporting` is true under `torch.compile` as well."""
    return torch.compiler.is_exporting()


def has_saved_tensor_hooks() -> bool:
    """As inside a region of activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def will_accumulate(node: Node | None) -> bool:
    """Whether the running backward pass feeds this leaf's node. `torch.autograd.grad` for other inputs does not."""
    return node is not None and torch._C._will_engine_execute_node(node)


def feeds_leaf(node: Node | None) -> bool:
    """`will_accumulate`, also where `torch.autograd.grad` asks for this very leaf, which torch refuses to answer."""
    try:
        return will_accumulate(node)
    except RuntimeError:
        return False


def with_gradient_hooks(parameters: Sequence[Tensor]) -> list[int]:
    """The positions of those that have any."""
    return [index for index, x in enumerate(parameters) if x._backward_hooks or x._post_accumulate_grad_hooks]


def gradient_hooks(parameter: Tensor) -> tuple[list[Callable], list[Callable]]:
    """Those of `register_hook`, and those of `register_post_accumulate_grad_hook`."""
    before = parameter._backward_hooks or {}
    after = parameter._post_accumulate_grad_hooks or {}
    return list(before.values()), list(after.values())


def hook_first_and_once(parameter: Tensor, hook: Callable[[Tensor], Tensor | None]) -> None:
    """`register_hook`, ahead of the hooks that it has, and for one call."""

    def once(gradient: Tensor) -> Tensor | None:
        handle.remove()
        return hook(gradient)

    earlier = dict(parameter._backward_hooks or {})
    handle = parameter.register_hook(once)
    hooks = handle.hooks_dict_ref()
    for key in earlier:  # autograd goes by the order of insertion, and takes no notice of `move_to_end`
        hooks[key] = hooks.pop(key)


@contextmanager
def without_gradient_hooks(parameter: Tensor) -> Iterator[None]:
    with ExitStack() as stack:
        for hooks in filter(None, (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


def move_step_hooks_inside(before: RemovableHandle, after: RemovableHandle) -> None:
    """Of an optimizer's hooks, make these the last before its step and the first after it."""
    for handle, is_last in ((before, True), (after, False)):
        hooks = handle.hooks_dict_ref()
        if isinstance(hooks, OrderedDict) and handle.id in hooks:
            hooks.move_to_end(handle.id, is_last)


def after_backward(callback: Callable[[], object]) -> None:
    """Run `callback` when the running backward pass ends, ahead of callbacks that are queued later."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]


_ONE = torch.ones((), device="cpu")


def increment(counters: list[Tensor]) -> None:
    """Add 1 to tensors on the host. A plain number would be made into a tensor for each of them."""
    torch._foreach_add_(counters, _ONE, alpha=1)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """False for wrappers that skip `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_state_dict_pre_hooks")


def in_backward_optimizers(parameter: Tensor) -> Sequence[torch.optim.Optimizer]:
    """Those that `torch.distributed.optim._apply_optimizer_in_backward` gave it."""
    return vars(parameter).get("_in_backward_optimizers", ())


def any_in_backward_optimizers(parameters: Sequence[Tensor]) -> bool:
    return bool([x for x in parameters if "_in_backward_optimizers" in x.__dict__])


def in_backward_arguments(parameter: Tensor, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """What one of them was built with."""
    return vars(parameter)["_optimizer_kwargs"][in_backward_optimizers(parameter).index(optimizer)]


def _in_backward_registry() -> ModuleType:
    from torch.distributed.optim import apply_optimizer_in_backward  # slow, and needed only if it is in use

    return apply_optimizer_in_backward


@contextmanager
def without_in_backward_hooks(parameter: Tensor) -> Iterator[None]:
    """Set aside the hooks from which torch steps those optimizers."""
    with ExitStack() as stack:
        for handle in _in_backward_registry().param_to_optim_hook_handle_map.get(parameter, ()):
            hooks = handle.hooks_dict_ref() or {}
            if handle.id in hooks:
                stack.callback(hooks.update, {handle.id: hooks.pop(handle.id)})
        yield


@contextmanager
def rehooking_in_backward(parameter: Tensor) -> Iterator[None]:
    """Around `swap_tensors`, which refuses a tensor that torch's registry refers to, and would orphan its hooks."""
    hooks: list[Callable] = []
    if in_backward_optimizers(parameter):
        registry = _in_backward_registry()
        hooks = [x.hooks_dict_ref()[x.id] for x in registry.param_to_optim_hook_handle_map.pop(parameter, ())]
        registry.param_to_acc_grad_map.pop(parameter, None)
    yield
    if hooks and parameter.requires_grad:
        with torch.inference_mode(False), torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(parameter).node
        registry.param_to_acc_grad_map[parameter] = node
        registry.param_to_optim_hook_handle_map[parameter] = [node.register_hook(hook) for hook in hooks]


def process_groups() -> list[tuple[ProcessGroup, str]]:
    """Those that this rank is in, each with the name that all its ranks know it by."""
    return list(_world.pg_names.items())


def collectives_started(group: Any) -> int:
    """How many this rank has started on a process group; 0 on back ends other than gloo and NCCL."""
    try:
        return group._get_sequence_number_for_group()
    except RuntimeError:
        return 0


def ranks_of_running_ddp() -> int:
    """1 outside the forward of a DistributedDataParallel wrapper."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    return 1 if wrapper is None else wrapper.process_group.size()


def release_ddp(wrapper: DistributedDataParallel) -> None:
    """Stop a DistributedDataParallel wrapper from reducing its parameters' gradients."""
    wrapper._remove_autograd_hooks()


def ddp_forward_may_wait(wrapper: DistributedDataParallel) -> bool:
    """Whether its next forward may start with a collective: a broadcast of buffers or, once, of the buckets' order."""
    will_rebuild_buckets = not (wrapper._has_rebuilt_buckets or wrapper.find_unused_parameters)
    return will_rebuild_buckets or wrapper.will_sync_module_buffers()


def sync_ddp_buffers(wrapper: DistributedDataParallel) -> None:
    wrapper._sync_buffers()
