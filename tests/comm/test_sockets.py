"""Headers travel over Unix sockets if every rank can reach every other, and a wait there always ends."""

import os
import sys
import threading
import time
import uuid
from contextlib import nullcontext, suppress
from datetime import timedelta
from itertools import chain, repeat
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

from lightning_shard.comm import sockets
from lightning_shard.comm.headers import Contents, Headers
from lightning_shard.comm.mesh import Mesh
from lightning_shard.comm.sockets import Exchange, HostSockets
from lightning_shard.tuning import Poller
from tests.ranks import rank, world

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="abstract socket addresses are Linux's")


def connect(name):
    with mock.patch.object(sockets, "MOST_RANKS", 32):
        return HostSockets.connect(dist.group.WORLD, name)


def exchange(own, turn=0, seconds=60):
    outgoing, incoming = np.arange(world())[:, None] + [10 * rank(), turn], np.zeros((world(), 2), dtype=np.int64)
    Exchange(own, outgoing, incoming, timedelta(seconds=seconds)).wait()
    return incoming


def exchanges(name):
    own, others = connect(name), [other for other in range(world()) if other != rank()]
    for turn in range(200):
        if turn % 50 == rank():
            time.sleep(0.01)
        assert exchange(own, turn)[others].tolist() == [[10 * other + rank(), turn + rank()] for other in others]


def test_messages_arrive_in_order_at_their_own_receivers(ranks):
    ranks(3).run(exchanges, uuid.uuid4().hex)


def obstacles(name):
    elsewhere = connect(f"{name}/elsewhere" if rank() == 2 else name)  # as if it were on another host
    with mock.patch.object(sockets, "_new_socket", side_effect=PermissionError) if rank() == 1 else nullcontext():
        return elsewhere, connect(f"{name}/forbidden")


def test_one_rank_out_of_reach_sends_all_back_to_gloo(ranks):
    assert ranks(3).run(obstacles, uuid.uuid4().hex) == [(None, None)] * 3


def meets_strangers(name, greetings):
    real, strangers = HostSockets._call, []

    def call_after_strangers(own, *arguments):
        for greeting in greetings if rank() == 1 else ():
            strangers.append(stranger := sockets._new_socket())
            with suppress(BlockingIOError):  # the queue is full
                stranger.connect(f"\0{name}/0")
                if greeting:
                    stranger.send(greeting)
        return real(own, *arguments)

    with mock.patch.object(HostSockets, "_call", call_after_strangers):
        own = connect(name)
    for stranger in strangers:
        stranger.close()
    return own and exchange(own, seconds=10)[1 - rank()].tolist()


def test_a_stranger_is_turned_away_whether_it_is_silent_or_names_a_rank(ranks):
    greetings = [b"", bytes([1]), bytes(32) + bytes([1])]
    assert ranks(2).run(meets_strangers, uuid.uuid4().hex, greetings) == [[10, 0], [1, 1]]


def test_strangers_that_fill_the_queue_send_all_back_to_gloo(ranks):
    assert ranks(2).run(meets_strangers, uuid.uuid4().hex, [b""] * 200) == [None, None]


def meets_another_user(name, doubter):
    with mock.patch.object(sockets, "_user_of", return_value=os.geteuid() + 1) if rank() == doubter else nullcontext():
        return connect(name)


@pytest.mark.parametrize("doubter", [0, 1], ids=["listener", "caller"])
def test_neither_end_talks_to_another_user(ranks, doubter):
    assert ranks(2).run(meets_another_user, uuid.uuid4().hex, doubter) == [None, None]


def endings(name):
    late, stopped, lost = (connect(f"{name}/{case}") for case in range(3))
    if rank() == 0:
        with pytest.raises(dist.DistError, match=r"Timed out .* ranks \[1\]"):
            exchange(late, seconds=0.05)
        headers = Headers(Mesh(size=2), 4, late)
        headers.start(0, 0, Contents(), timedelta(seconds=1))
        signalled = chain([KeyboardInterrupt], repeat(False))  # just after it has read the peer's header
        with mock.patch.object(Exchange, "is_completed", side_effect=signalled), pytest.raises(KeyboardInterrupt):
            headers.finish(Poller())
        threading.Timer(0.05, stopped.shut_down).start()
        for own in (stopped, lost):
            with pytest.raises(dist.DistError, match="connection to rank 1 was closed"):
                exchange(own)
    del lost
    dist.barrier()


def test_a_wait_ends_at_its_timeout_at_a_signal_when_shut_down_and_when_the_peer_is_gone(ranks):
    ranks(2).run(endings, uuid.uuid4().hex)
