"""What FSDP2 assumes of a block's call: that it only reads its parameters, and that the loss uses only its output."""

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
from lightning_shard.fsdp import guards
from lightning_shard.fsdp.internals import Block, next_node_number, node_number

_MOST_CALLS = 1 << 14  # that are remembered, which is far more than one graph has


class _Call(NamedTuple):
    block: Block
    nodes: range  # autograd numbers its nodes as they are made, and runs the highest first


class BlockCalls:
    def __init__(self, blocks: Sequence[Block], stack: ExitStack) -> None:
        """`stack` removes its hooks."""
        self._first_nodes: dict[nn.Module, int] = {}
        self._calls: deque[_Call] = deque(maxlen=_MOST_CALLS)
        for block in blocks:
            for module in block.modules:
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, block)))
                stack.enter_context(module.register_forward_hook(partial(self._leave, block)))

    @torch.compiler.disable
    def _enter(self, block: Block, module: nn.Module, args: object) -> None:
        guards.watch_gathered(block)
        self._first_nodes[module] = next_node_number()

    @torch.compiler.disable
    def _leave(self, block: Block, module: nn.Module, args: object, output: object) -> None:
        guards.refuse_writes(block)
        if torch.is_grad_enabled() and not compat.in_backward():
            self._calls.append(_Call(block, range(self._first_nodes[module], next_node_number())))

    def gather_in_time(self, loss: Tensor) -> None:
        """Before a backward pass, make it gather each block at the first of the block's nodes that it runs.

        FSDP2 does so at the block's output. A loss that the block has left aside, such as one that balances experts,
        can come sooner, and would read freed memory.
        """
        nodes = _nodes_under(loss)
        numbers = sorted(nodes)
        for call in reversed(self._calls):  # in which a block comes before those inside it
            earlier = bisect_left(numbers, call.nodes.stop)
            if not earlier:
                break
            if numbers[earlier - 1] in call.nodes:
                nodes[numbers[earlier - 1]].register_prehook(call.block.gather_for_backward)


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
