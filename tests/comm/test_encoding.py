import random
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pytest

from lightning_shard.comm.encoding import decode, encode
from lightning_shard.comm.request_headers import RequestHeader, RouteSizes, decode_routes, encode_routes


class Colour(IntEnum):
    RED = 0
    GREEN = 1


class Everything(NamedTuple):
    numbers: Sequence[int]
    flag: bool
    more: Sequence[int]
    colour: Colour
    number: int
    last: Sequence[int]


@pytest.mark.parametrize("seed", range(20))
def test_a_header_comes_back_from_its_integers(seed):
    draw = random.Random(seed)

    def numbers(count):
        return [draw.randrange(-(2**63), 2**63) for _ in range(count)]

    def some():
        return numbers(draw.randrange(4))

    flag, colour = draw.random() < 0.5, draw.choice(list(Colour))
    header = Everything(some(), flag, some(), colour, *numbers(1), some())
    received = decode(Everything, [int(value) for value in encode(header)])
    assert received == header
    assert received.flag is flag and received.colour is colour


def test_the_last_sequence_takes_no_room_for_its_length():
    assert encode(RequestHeader(1, 2, [])) == [1, 2]
    assert encode(RequestHeader(1, 2, [3, 4])) == [1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(30))
def test_an_owner_finds_what_each_rank_asks_whichever_routes_they_have(seed):
    draw = random.Random(seed)
    ranks = draw.choice([1, 2, 5, 40])
    owner = draw.randrange(ranks)
    words, asked = np.zeros((ranks, 12 + draw.randrange(5)), dtype=np.int64), {}
    for sender in range(ranks):
        routes = []
        for label in range(4) if seed % 3 == 0 else sorted(draw.sample(range(4), draw.randrange(5))):
            rows = [draw.choice([0, 0, 1, 9]) for _ in range(ranks)]
            routes.append(RouteSizes(label, [3 * count for count in rows], rows))
            if rows[owner]:
                sizes = asked.setdefault(label, RouteSizes(label, [0] * ranks, [0] * ranks))
                sizes.keys[sender], sizes.rows[sender] = 3 * rows[owner], rows[owner]
        words[sender, : 3 * len(routes)] = [column[owner] for column in encode_routes(routes)]
    assert decode_routes(words) == sorted(asked.values())
