"""A model's blocks as a whole, from the set-up of a run until `unshard()`."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, ClassVar, TypeVar
from weakref import WeakSet

from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from lightning_shard import compat
from lightning_shard.comm.channel import Channel
from lightning_shard.fsdp import guards, hooks
from lightning_shard.fsdp.calls import BlockCalls
from lightning_shard.fsdp.collectives import BlockCollectives, gather_whole
from lightning_shard.fsdp.internals import Block, blocks_of, leaving_out
from lightning_shard.fsdp.sharding import places_of_parameters, put
from lightning_shard.lookup.engine import LookupEngine

_DTENSOR_PACKAGE = "torch.distributed.tensor."
T = TypeVar("T")


class DenseBlocks:
    """It is false if the model has no block, and its methods then do nothing."""

    _live: ClassVar[WeakSet[DenseBlocks]] = WeakSet()

    def __init__(self, model: nn.Module, engine: LookupEngine) -> None:
        self._model = model
        self._engine = engine
        self._blocks = blocks_of(model)
        self._root: Block | None = None
        self._hooks = ExitStack()
        with_parameters = [block for block in self._blocks if block.parameters]
        self.collectives: BlockCollectives | None = None
        if with_parameters and engine.channel.mesh.size > 1:
            self.collectives = BlockCollectives(with_parameters, engine)
        hooks.register(self._blocks, engine, self._hooks)
        self._calls = BlockCalls(with_parameters, self._hooks)
        if self.collectives is not None:
            guards.install(self._channels)
        self._live.add(self)

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def are_current(self) -> bool:
        return [block.module for block in blocks_of(self._model)] == [block.module for block in self._blocks]

    def connect(self, channel: Channel) -> None:
        if self.collectives is not None:
            channel.serve_block = self.collectives.join

    @classmethod
    def of(cls, parameter: DTensor) -> DenseBlocks:
        for blocks in cls._live:
            if any(parameter is own for own in blocks.parameters):
                return blocks
        raise ValueError("This DTensor is no parameter of a model that ShardedEmbeddingStrategy has set up.")

    @classmethod
    def _channels(cls) -> list[Channel]:
        return [blocks.channel for blocks in cls._live if blocks.collectives is not None]

    @property
    def channel(self) -> Channel:
        return self._engine.channel

    @property
    def parameters(self) -> list[DTensor]:
        return [parameter for block in self._blocks for parameter in block.parameters]

    @property
    def parameters_by_block(self) -> list[list[DTensor]]:
        return [block.parameters for block in self._blocks]

    def start(self) -> None:
        """Once the parameters have their last dtype. Blocks share buffers and prefetch each other under one root."""
        inner = {part for block in self._blocks for part in block.module.modules() if part is not block.module}
        outermost = [block for block in self._blocks if block.module not in inner]
        if not outermost or any(block.has_run for block in self._blocks):
            return
        if len(outermost) == 1 and len(outermost[0].modules) == 1:
            outermost[0].choose_as_root()
            return
        root = _Root(module for block in outermost for module in block.modules)
        with leaving_out(lambda taken: (taken, set())):
            fully_shard(root, mesh=self.parameters[0].device_mesh)
        self._root = Block("", root)
        self._root.choose_as_root()

    def run(self, step: Callable[[], T]) -> T:
        """A forward pass. Inside one call of the root, each block's all-gather overlaps the block before it."""
        if self._root is None:
            return step()
        outputs: list[T] = []
        self._root.module(lambda: outputs.append(step()))
        return outputs[0]

    def begin_backward(self, loss: Tensor) -> None:
        if isinstance(loss, DTensor):
            raise RuntimeError(f"The loss is a DTensor. {hooks.OUTSIDE_ITS_BLOCK}")
        for parameter in self.parameters:
            if compat.gradient_hooks(parameter)[0]:
                name = next(name for name, own in self._model.named_parameters() if own is parameter)
                raise RuntimeError(
                    f"'{name}' has a hook from `register_hook`, which FSDP2 never calls. Use "
                    "`register_post_accumulate_grad_hook`, or change the gradient in `on_after_backward`."
                )
        if self:
            self._calls.gather_in_time(loss)
        if self.collectives is not None:
            self.collectives.begin_backward(loss)

    def end_backward(self) -> None:
        """A collective."""
        if self.collectives is not None:
            self.collectives.end_backward()

    def prepare_update(self) -> None:
        """A collective. A slower rank may still be gathering the present values."""
        self.channel.exchange_headers("the optimizer's step of the dense blocks")
        self.reshard()

    def reshard(self) -> None:
        """A block may stay gathered after its forward pass. That copy would go stale, and hide the real parameters."""
        for block in self._blocks:
            block.module.reshard()

    def advise(self, error: BaseException) -> None:
        """Torch's error for a DTensor among ordinary tensors names neither the cause nor the fix."""
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        has_sign = "DTensor" in str(error) or "data is not allocated" in str(error)  # as from `torch.tensor`
        is_from_dtensor = has_sign or any(name.startswith(_DTENSOR_PACKAGE) for name in modules)
        is_explained = "FSDP2" in str(error) or hooks.OUTSIDE_ITS_BLOCK in getattr(error, "__notes__", ())
        if self and is_from_dtensor and not is_explained:
            error.add_note(hooks.OUTSIDE_ITS_BLOCK)

    def reset(self) -> None:
        """At the end of a run, which may have failed anywhere."""
        if self._root is not None:
            self._root.reset()
        for block in self._blocks:
            block.reset()
        if self.collectives is not None:
            self.collectives.reset()

    def close(self) -> None:
        """The blocks stay under FSDP2."""
        self._hooks.close()
        self._live.discard(self)

    def unshard(self, keeps_values: bool) -> None:
        """A collective. Make the blocks plain modules on CPU. Without `keeps_values`, their parameters are empty."""
        self.reshard()
        places = places_of_parameters(self._model)
        for shard in self.parameters:
            whole = gather_whole(self.channel, shard)
            values = whole if keeps_values else whole.new_empty(0)
            put(places[shard], nn.Parameter(values, shard.requires_grad))
        self.close()
        for block in self._blocks:
            block.remove()
        self._blocks = []


class _Root(nn.Module):
    """Holds the outermost blocks, so that the user's own module keeps its class."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, step: Callable[[], None]) -> None:
        step()


def with_whole_values(channel: Channel, state: dict[str, Any]) -> dict[str, Any]:
    """A collective. A state dict, with its DTensors gathered one at a time."""
    for key, value in state.items():
        if isinstance(value, DTensor):
            state[key] = gather_whole(channel, value)
    return state
