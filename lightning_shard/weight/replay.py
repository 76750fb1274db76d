"""Reads of whole tables that activation checkpointing may repeat. See Note [Recomputation replays]."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from types import MethodType
from typing import Any

from torch import Tensor

from lightning_shard import compat
from lightning_shard.lookup import regions
from lightning_shard.store.table import Table
from lightning_shard.weight.remote.nodes import Detached, Leaf, Local
from lightning_shard.weight.remote.requests import Request
from lightning_shard.weight.remote.service import Service


def ask(service: Service, table: Table, request: Request) -> Any:
    """`Service.ask`, for a read of `table` or of what is derived from it."""
    return ask_all(service, table, [request])[0]


def ask_all(service: Service, table: Table, requests: Sequence[Request]) -> list[Any]:
    inside = regions.current()
    if inside is None:
        return service.ask_all(requests)
    questions = [list(_parts(request)) for request in requests]
    if inside.replaying is None:
        answers = service.ask_all(requests)
    else:
        answers = [inside.replaying.replay(question, table.name) for question in questions]
    for question, answer in zip(questions, answers, strict=True):
        inside.record(question, answer)
    return compat.tree_map_only(Tensor, Tensor.clone, answers)  # which the caller may write to


def gathered(service: Service, table: Table, leaf: Leaf) -> Tensor | None:
    """`Service.gathered_for`, which may have gained or lost the leaf by the time of a recomputation."""
    inside = regions.current()
    if inside is None:
        return service.gathered_for(leaf)
    question = ("gathered", leaf.key)
    if inside.replaying is None:
        whole = service.gathered_for(leaf)
    else:
        whole = inside.replaying.replay(question, table.name)
    inside.record(question, whole)
    return whole


def _parts(value: object) -> Iterator[object]:
    """The tensors and plain values in a request, leaving out whether gradients flow through it."""
    if isinstance(value, Detached):
        yield from _parts(value.node)
    elif isinstance(value, Local):
        yield from _parts(value.value)
    elif isinstance(value, MethodType):
        yield from _parts(value.__self__)
    elif isinstance(value, dict):
        yield from _parts(list(value.items()))
    elif is_dataclass(value):
        yield type(value)
        yield from _parts([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _parts(item)
    else:
        yield value
