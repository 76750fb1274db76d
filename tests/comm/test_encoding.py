import random
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import pytest

from lightning_shard.comm.encoding import decode, encode
from lightning_shard.comm.request_headers import LookupHeader, RouteSize


class Colour(IntEnum):
    RED = 0
    GREEN = 1


class Everything(NamedTuple):
    numbers: Sequence[int]
    flag: bool
    routes: Sequence[RouteSize]
    colour: Colour
    number: int
    last: Sequence[RouteSize]


@pytest.mark.parametrize("seed", range(20))
def test_a_header_comes_back_from_its_integers(seed):
    draw = random.Random(seed)

    def numbers(count):
        return [draw.randrange(-(2**63), 2**63) for _ in range(count)]

    def routes():
        return [RouteSize(*numbers(3)) for _ in range(draw.randrange(3))]

    flag, colour = draw.random() < 0.5, draw.choice(list(Colour))
    header = Everything(numbers(draw.randrange(4)), flag, routes(), colour, *numbers(1), routes())
    received = decode(Everything, [int(value) for value in encode(header)])
    assert received == header
    assert received.flag is flag and received.colour is colour


def test_the_last_sequence_takes_no_room_for_its_length():
    assert encode(LookupHeader([])) == []
    assert encode(LookupHeader([RouteSize(1, 2, 3)])) == [1, 2, 3]
