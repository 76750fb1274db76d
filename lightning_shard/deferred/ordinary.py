"""Giving a tensor object other contents, while it keeps its attributes, its hooks and its place in autograd's graph."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from lightning_shard import compat

_CONTENTS = ("unbuilt_storage", "origin", "_is_param")  # the attributes that describe a `Deferred`


def replace_contents(tensor: Tensor, contents: Tensor) -> None:
    """`tensor` takes the class and data of `contents`, which is left with the old ones."""
    with compat.plain_torch_functions(), compat.rehooking_in_backward(tensor):
        compat.swap_contents(tensor, contents)
        old = {name: vars(tensor).pop(name) for name in _CONTENTS if name in vars(tensor)}
        vars(tensor).update(vars(contents))
        vars(contents).clear()
        vars(contents).update(old)


def replace_leaf(leaf: Tensor, contents: Tensor) -> None:
    """`replace_contents`, for a leaf that keeps its gradient, and gets those from graphs that were built on it."""
    with compat.plain_torch_functions():
        gradient = leaf.grad
        reference = weakref.ref(leaf)
        replace_contents(leaf, contents)
        if gradient is not None and (gradient.shape, gradient.dtype) == (leaf.shape, leaf.dtype):
            leaf.grad = gradient

        def pass_on(gradient: Tensor) -> None:
            target = reference()
            if target is not None:
                target.backward(gradient)

        if contents.requires_grad:  # an `autograd.Function` may have been applied to it, and be running now
            contents.register_hook(pass_on)


class AsCopyOf(torch.autograd.Function):
    """`values`, with the gradient of a copy of `origin`."""

    @staticmethod
    def forward(context: Any, values: Tensor, origin: Tensor) -> Tensor:
        context.device = origin.device
        return values.data

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient.to(context.device)


class WithLostOrigin(torch.autograd.Function):
    """`values`, with a backward pass that raises, since the tensor that they came from has other contents now."""

    @staticmethod
    def forward(context: object, values: Tensor) -> Tensor:
        return values.data

    @staticmethod
    def backward(context: object, gradient: Tensor) -> None:
        raise RuntimeError(
            "A gradient reached a view or a copy of a table's weight that was made before the table was sharded or "
            "given other data. Make it where it is used or, if it needs no gradient, from `weight.detach()`."
        )
