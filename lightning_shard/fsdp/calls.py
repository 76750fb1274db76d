"""Calls of blocks that do more than FSDP2 expects: they change their parameters, or leave a loss aside."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from lightning_shard import compat
from lightning_shard.fsdp.internals import Block, next_node_number, node_number
from lightning_shard.tensors.dtensors import local_values, read_own_rows

UNWRITTEN_VERSION = "_unwritten_version"  # an attribute of a gathered parameter: its version at the start of a call
_MOST_CALLS = 1 << 14  # that are remembered, which is far more than one graph has


class _Call(NamedTuple):
    block: Block
    nodes: range  # autograd numbers its nodes as they are made, and runs the highest first


class BlockCalls:
    def __init__(self, blocks: Sequence[Block], stack: ExitStack) -> None:
        """`stack` removes its hooks."""
        self._first_nodes: dict[nn.Module, int] = {}
        self._calls: deque[_Call] = deque(maxlen=_MOST_CALLS)
        self._last_written: Block | None = None
        for block in blocks:
            for module in block.modules:
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, block)))
                stack.enter_context(module.register_forward_hook(partial(self._keep_writes, block), prepend=True))
                stack.enter_context(module.register_forward_hook(partial(self._leave, block)))

    @torch.compiler.disable
    def _enter(self, block: Block, module: nn.Module, args: object) -> None:
        for _, gathered in block.gathered_parameters:
            setattr(gathered, UNWRITTEN_VERSION, _version(gathered))
        self._first_nodes[module] = next_node_number()

    @torch.compiler.disable
    @torch.no_grad()
    def _keep_writes(self, block: Block, *_: object) -> None:
        """Before FSDP2 frees the gathered parameters. Gemma 3n, for one, clamps some of them in each call."""
        for shard, gathered in block.gathered_parameters:
            if getattr(gathered, UNWRITTEN_VERSION) != _version(gathered):
                own = local_values(shard)
                rows = read_own_rows(shard, gathered).to(own.device)
                own.copy_(torch.where(rows == own.to(rows.dtype), own, rows))  # `rows` may have fewer bits
                self._last_written = block

    @torch.compiler.disable
    def _leave(self, block: Block, module: nn.Module, args: object, output: object) -> None:
        if torch.is_grad_enabled() and not compat.in_backward():
            self._calls.append(_Call(block, range(self._first_nodes[module], next_node_number())))

    def gather_in_time(self, loss: Tensor) -> None:
        """Before a backward pass, make it gather each block at the first of the block's nodes that it runs.

        FSDP2 does so at the block's output. A loss that the block has left aside, such as one that balances experts,
        can come sooner, and would read freed memory.
        """
        if self._last_written is not None:
            self._last_written.await_writes()
            self._last_written = None
        nodes = _nodes_under(loss)
        numbers = sorted(nodes)
        for call in reversed(self._calls):  # in which a block comes before those inside it
            earlier = bisect_left(numbers, call.nodes.stop)
            if not earlier:
                break
            if numbers[earlier - 1] in call.nodes:
                nodes[numbers[earlier - 1]].register_prehook(call.block.gather_for_backward)


def _version(gathered: Tensor) -> int:
    return 0 if gathered.is_inference() else compat.version(gathered)


def _nodes_under(loss: Tensor) -> dict[int, Node]:
    """By their numbers."""
    seen: set[Node] = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(child for child, _ in node.next_functions)
    return {node_number(node): node for node in seen}
