"""FSDP2's collectives, announced like the tables'. See Note [Headers come before collectives].

Note [Any rank may gather a block]
A rank that calls a block asks for its all-gather, as it would for a lookup. A rank that does not want that block joins
from its next header: it sends its shards and drops what arrives, and FSDP2 never hears of it. So ranks may have unequal
numbers of batches, or call the model alone. But all ranks must reduce the same blocks' gradients, in one order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from lightning_shard import compat
from lightning_shard.comm import wire
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.turns import GATHERING
from lightning_shard.fsdp.internals import Block
from lightning_shard.lookup.call_sites import call_site
from lightning_shard.lookup.engine import LookupEngine
from lightning_shard.tensors.dtensors import whole_values

_REDUCING = "the gradients of a block under FSDP2"
_END_OF_BACKWARD = -1  # in the place of a block's number
_ADVICE = (
    "Under FSDP2, the loss must depend on the same blocks on every rank. Make the module that chooses among them one "
    "block, as in `shard_dense=[MixtureLayer]`."
)


class _ReduceHeader(NamedTuple):
    block: int
    collectives: int  # that this rank has started in this backward pass, DDP's included
    with_gradients: Sequence[int]  # the positions of parameters in the block


class BlockCollectives:
    """For the blocks that have parameters, on more than one rank."""

    def __init__(self, blocks: Sequence[Block], engine: LookupEngine) -> None:
        self._blocks = blocks
        self._engine = engine
        self._earlier_collectives: int | None = None  # during a backward pass of the strategy's: the count before it
        self._all_gathers = 0
        self._hook: RemovableHandle | None = None
        for number, block in enumerate(blocks):
            block.module.set_custom_all_gather(_AllGather(number, self._ask))
            block.call_before_reducing(partial(self._agree_on_gradients, number))

    def _ask(self, number: int, output: Tensor, part: Tensor, async_op: bool) -> dist.Work | None:
        channel = self._engine.channel
        if output.numel() != part.numel() * channel.mesh.size:
            raise ValueError("`reshard_after_forward` must be True or False, since blocks are gathered from all ranks.")
        in_backward = compat.in_backward()  # which may run on a thread of autograd's
        is_in_step = in_backward or self._engine.phases.in_forward_or_evaluation
        with ExitStack() as stack:
            if channel.is_standby or not in_backward:
                stack.enter_context(channel.session())
            with _on_default_stream(channel.mesh.device):  # it may serve lookups, and FSDP2 has switched streams
                channel.open_all_gather(number, None if is_in_step else str(call_site()))
            return self._all_gather(output, part, async_op and not channel.is_standby)

    def join(self, number: int) -> None:
        """See Note [Any rank may gather a block]."""
        channel = self._engine.channel
        with torch.no_grad():
            part = self._blocks[number].all_gather_input(channel.mesh.device)
            self._all_gather(part.new_empty(len(part) * channel.mesh.size), part, async_op=False)

    def begin_backward(self, loss: Tensor) -> None:
        self._earlier_collectives = self._count_collectives()
        if loss.requires_grad:
            # This callback comes before DDP's, in which a rank that has run out of blocks would answer no other.
            self._hook = loss.register_hook(lambda _: compat.after_backward(self._meet_at_end))

    def end_backward(self) -> None:
        """A collective. FSDP2's own callback has reduced the blocks whose inputs need no gradient."""
        self._meet_at_end()
        self.reset()

    def reset(self) -> None:
        self._earlier_collectives = None
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _meet_at_end(self) -> None:
        """A rank that has reduced fewer blocks than another finds out here."""
        self._meet(_END_OF_BACKWARD, [])

    def _count_collectives(self) -> int:
        """Without the blocks' all-gathers, which a rank may join while it waits with its count."""
        return compat.collectives_started(self._engine.channel.mesh.data_group) - self._all_gathers

    def _all_gather(self, output: Tensor, part: Tensor, async_op: bool) -> dist.Work | None:
        channel = self._engine.channel
        channel.link.bytes_sent += len(output) - len(part)
        earlier = compat.collectives_started(channel.mesh.data_group)
        with channel.waiting_for(GATHERING):
            work = getattr(dist, wire.ALL_GATHER)(output, part, group=channel.data_group, async_op=async_op)
        self._all_gathers += compat.collectives_started(channel.mesh.data_group) - earlier
        return work

    def _agree_on_gradients(self, number: int) -> None:
        """FSDP2 sends the gradients that exist, end to end, so ranks that lack one would mix up the others."""
        block = self._blocks[number]
        if torch.is_grad_enabled():  # a second backward pass would read the block's parameters once they are freed
            raise RuntimeError(
                f"FSDP2 does not support `create_graph=True`, as in a gradient penalty, and block '{block.name}' is "
                "under it. Use `partition_optimizer=True` instead of `shard_dense`."
            )
        own = block.with_gradients()
        if self._earlier_collectives is None:
            if own:
                raise RuntimeError(
                    f"A backward pass that the strategy did not start reached block '{block.name}', which is under "
                    "FSDP2. Use `self.manual_backward(loss)` or `fabric.backward(loss)`, or `strategy.unshard()` first."
                )
            return  # `torch.autograd.grad`, for other tensors
        headers = self._meet(number, own)
        anywhere = {position for header in headers for position in header.with_gradients}
        for position in anywhere.difference(own):
            block.give_zero_gradient(position)
        if anywhere:
            ranks = len(headers)
            whole = sum(block.parameters[position].nbytes for position in anywhere)
            self._engine.channel.link.bytes_sent += whole * (ranks - 1) // ranks

    def _meet(self, number: int, with_gradients: list[int]) -> list[_ReduceHeader]:
        channel = self._engine.channel
        assert self._earlier_collectives is not None
        collectives = self._count_collectives() - self._earlier_collectives
        headers = channel.all_gather_headers(_REDUCING, _ReduceHeader(number, collectives, with_gradients))
        # No `RankError`: reporting these closes the connections if a reduction of DDP's is left pending.
        for rank, header in enumerate(headers):
            if header.block != headers[0].block:
                first, other = self._label(headers[0].block), self._label(header.block)
                raise RuntimeError(f"Rank 0 has reached {first}, and rank {rank} {other}. {_ADVICE}")
        if number != _END_OF_BACKWARD and len({header.collectives for header in headers}) > 1:
            raise RuntimeError(f"At {self._label(number)}, only some ranks have begun DDP's reduction. {_ADVICE}")
        return headers

    def _label(self, number: int) -> str:
        if number == _END_OF_BACKWARD:
            return "the end of its backward pass"
        return f"the gradients of block '{self._blocks[number].name}'"


class _AllGather:
    """What `FSDPModule.set_custom_all_gather` takes."""

    def __init__(self, number: int, ask: Callable[[int, Tensor, Tensor, bool], dist.Work | None]) -> None:
        self._number = number
        self._ask = ask

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, async_op: bool = False
    ) -> dist.Work | None:
        return self._ask(self._number, output_tensor.view(torch.uint8), input_tensor.view(torch.uint8), async_op)


@torch.no_grad()
def gather_whole(channel: Channel, tensor: DTensor, point: str = "the dense parameters to be gathered") -> Tensor:
    """A collective. On CPU."""
    channel.exchange_headers(point)
    with channel.waiting_for(point):
        return whole_values(tensor).cpu()


def _on_default_stream(device: torch.device) -> AbstractContextManager[object]:
    if device.type != "cuda":
        return nullcontext()
    return torch.cuda.stream(torch.cuda.default_stream(device))
