"""The random values that plain torch would draw for a whole tensor, a block at a time.

Note [Exact draws]
Recording a random fill keeps the generator's state, and then draws and discards the values, so that whatever is built
next gets the values that it gets under DDP. Replaying starts from the kept state.

On CPU, `uniform_` takes its numbers from the generator in order. So does `normal_`, in groups of 16, and it draws the
last 16 again if the size is no multiple of 16. So both can be drawn in chunks. `trunc_normal_` makes several whole
draws and combines them element by element, so it runs on each block and is handed that block's part of each draw.
An accelerator's values depend on the tensor's size, so there one whole tensor is drawn.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

LARGEST_DRAW = 256 << 20  # bytes. A larger fill gets other random values than in plain torch
_CHUNK = 1 << 16  # values; a multiple of 16

Fill = Callable[..., object]  # fills a tensor in place, and takes `generator=`


@dataclass(frozen=True)
class DrawStart:
    """Where a generator stood before a fill."""

    device_type: str
    state: bytes

    @staticmethod
    def of(generator: torch.Generator) -> DrawStart:
        return DrawStart(generator.device.type, bytes(generator.get_state().tolist()))

    def generator(self) -> torch.Generator:
        generator = torch.Generator(self.device_type)
        generator.set_state(torch.frombuffer(bytearray(self.state), dtype=torch.uint8))
        return generator


def default_generator(device: torch.device) -> torch.Generator | None:
    """None for a kind of device on which tables do not train."""
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.cuda.default_generators[index]
    return None


def skip_draw(fill: Fill, count: int, dtype: torch.dtype, generator: torch.Generator, rejects: bool) -> None:
    """Leave `generator` where filling `count` values would. A fill that `rejects` samples draws several times."""
    if generator.device.type != "cpu":
        fill(torch.empty(count, dtype=dtype, device=generator.device), generator=generator)
    elif rejects:
        draws = _RepeatedDraws(DrawStart.of(generator), count)
        for start in range(0, count, _CHUNK):
            draws.run(fill, torch.empty(min(_CHUNK, count - start), dtype=dtype, device="cpu"), start)
        generator.set_state(draws.generator.get_state())
    else:
        _Draw(fill, count, dtype, generator).finish()


def replayer(
    fill: Fill, count: int, dtype: torch.dtype, start: DrawStart, rejects: bool
) -> Callable[[Tensor, int], None]:
    """A function that fills a block, given the place of its first value among the `count`. Places must ascend."""
    if rejects and start.device_type == "cpu":
        return partial(_RepeatedDraws(start, count).run, fill)
    return _Draw(fill, count, dtype, start.generator()).read_into


class _Draw:
    """One fill of `count` values, read from front to back."""

    def __init__(self, fill: Fill, count: int, dtype: torch.dtype, generator: torch.Generator) -> None:
        self._fill = fill
        self._count = count
        self._generator = generator
        self._chunk = torch.empty(0, dtype=dtype, device="cpu")
        self._drawn = 0  # the count of values so far, of which the chunk holds the last

    def _draw_chunk(self) -> None:
        size = self._count - self._drawn
        device = self._generator.device
        if device.type == "cpu" and size >= _CHUNK + 16:  # the last chunk must not be shorter than a group of 16
            size = _CHUNK
        chunk = torch.empty(size, dtype=self._chunk.dtype, device=device)
        self._fill(chunk, generator=self._generator)
        self._chunk = chunk.cpu()
        self._drawn += size

    def read_into(self, block: Tensor, start: int) -> None:
        unfilled = block.view(-1)
        while len(unfilled):
            while self._drawn <= start:
                self._draw_chunk()
            offset = start - (self._drawn - len(self._chunk))
            values = self._chunk[offset : offset + len(unfilled)]
            unfilled[: len(values)] = values
            unfilled = unfilled[len(values) :]
            start += len(values)

    def finish(self) -> None:
        while self._drawn < self._count:
            self._draw_chunk()


class _RepeatedDraws(TorchFunctionMode):
    """Answers a fill's n-th `normal_` or `uniform_` on a block with that block's part of the n-th whole draw."""

    def __init__(self, start: DrawStart, count: int) -> None:
        super().__init__()
        self._count = count
        self.generator = start.generator()  # as the last of `_draws` leaves it
        self._draws: list[_Draw] = []
        self._start = 0  # the place of the present block's first value
        self._calls = 0  # the draws that the fill has made for that block

    def run(self, fill: Fill, block: Tensor, start: int) -> None:
        self._start = start
        self._calls = 0
        with self:
            fill(block)
        assert self._calls, "torch's `trunc_normal_` no longer draws with `normal_` or `uniform_`"

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (Tensor.normal_, Tensor.uniform_):
            return func(*args, **kwargs)
        block, *arguments = args

        def fill(chunk: Tensor, generator: torch.Generator) -> None:
            func(chunk, *arguments, **kwargs | {"generator": generator})

        if self._calls == len(self._draws):  # no earlier block has needed this many draws
            self._draws.append(_Draw(fill, self._count, block.dtype, self.generator.clone_state()))
            _Draw(fill, self._count, block.dtype, self.generator).finish()
        self._draws[self._calls].read_into(block, self._start)
        self._calls += 1
        return block
