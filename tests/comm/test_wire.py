"""Every rank's segment of every data collective starts on a 16-byte boundary."""

import random
import re
from collections import defaultdict
from contextlib import ExitStack
from datetime import timedelta
from itertools import accumulate
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lightning_shard
from lightning_shard import Reshard
from lightning_shard.comm import packing, wire
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.mesh import Mesh
from tests.models import Zoo, fit
from tests.ranks import CPU, SIMULATED, rank, world


def starts(tensor, sizes):
    return [tensor.data_ptr() + tensor.element_size() * start for start in accumulate(sizes, initial=0)]


def even_starts(tensor):
    assert tensor.numel() % world() == 0
    return starts(tensor, [tensor.numel() // world()] * world())


ADDRESSES = {
    "all_to_all_single": lambda got, sent, got_sizes, sent_sizes: starts(got, got_sizes) + starts(sent, sent_sizes),
    wire.ALL_GATHER: lambda whole, part: [*even_starts(whole), part.data_ptr()],
    "all_reduce": even_starts,
}


class Odd(Zoo):
    def __init__(self):
        super().__init__("adamw")
        self.user, self.item = torch.nn.Embedding(37, 7), torch.nn.Embedding(53, 65)
        self.bags["tags"] = torch.nn.EmbeddingBag(41, 5, mode="mean")
        self.bags["history"] = torch.nn.EmbeddingBag(211, 13, mode="sum")


def recorded_run(precision, wire_dtype):
    """The addresses in torch.distributed's calls, by what the package said it was waiting for."""
    addresses, purposes, waiting_for = defaultdict(list), [], Channel.waiting_for

    def noting(channel, what):
        purposes.append(what)
        return waiting_for(channel, what)

    def recording(name, real):
        def call(*args, **kwargs):
            if args[0].dim():  # Lightning reduces scalars of its own, such as the loaders' lengths
                addresses[name, purposes[-1]] += ADDRESSES[name](*args)
            return real(*args, **kwargs)

        return call

    tables = {
        "user": {"sharding": "row_wise"},
        "item": {"sharding": "column_wise"},
        "bias": {"sharding": "data_parallel"},
        "bags.tags": {"sharding": "row_wise"},
        "bags.history": {"sharding": "table_wise", "ranks": [1]},
    }
    moves = Reshard(at={2: {"user": {"sharding": "column_wise"}, "item": {"sharding": "row_wise"}}})
    strategy = {"partition_optimizer": True, "wire_dtype": wire_dtype}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Channel, "waiting_for", noting))
        for name in ADDRESSES:
            stack.enter_context(mock.patch.object(dist, name, recording(name, getattr(dist, name))))
        trainer = fit(Odd(), tables, strategy=strategy, precision=precision, callbacks=[moves], gradient_clip_val=1.0)
        trainer.strategy.full_state_dict()
    return dict(addresses)


@pytest.mark.parametrize(("precision", "wire_dtype"), [("bf16-true", None), ("32-true", "fp16")])
def test_every_offset_of_a_16_bit_run_with_odd_widths_is_aligned(ranks, precision, wire_dtype):
    for calls in ranks(3).run(recorded_run, precision, wire_dtype):
        assert {name for name, _ in calls} == set(ADDRESSES)
        for traffic in ("ids", "rows", "gradients", "partitioned parameters", "moving", "whole tables"):
            assert any(traffic in purpose for _, purpose in calls), (traffic, list(calls))
        assert [call for call, addresses in calls.items() if any(address % 16 for address in addresses)] == []


def test_no_other_file_calls_a_data_collective():
    collective = re.compile(r"\b(?:dist|distributed)\.(?:all_to_all|all_reduce|all_gather(?!_object)|reduce_scatter)")
    files = Path(lightning_shard.__file__).parent.rglob("*.py")
    assert [file.name for file in files if collective.search(file.read_text())] == ["wire.py"]


def message(sender, receiver):
    values = torch.arange(40.0) + 10 * sender + receiver
    if sender == receiver == 1:
        return []
    return [
        values.bfloat16()[1 : 4 + sender],
        values[:0].view(0, 3),
        values.long().view(8, 5)[:, 1:4],
        values.to(torch.uint8)[:receiver],
        values.double()[7],
    ]


def exchanges():
    mesh = Mesh.join(torch.device("cpu"), world(), timedelta(seconds=60)) if world() > 1 else Mesh()
    channel = Channel(mesh)
    wanted = [message(sender, rank()) for sender in range(world())]
    expected = [[wire.TensorSpec(tuple(tensor.shape), tensor.dtype) for tensor in tensors] for tensors in wanted]
    arrived = wire.all_to_all(channel, "a test", [message(rank(), other) for other in range(world())], expected)
    torch.testing.assert_close(arrived, wanted, atol=0, rtol=0)

    own = [torch.full((3, 1), rank() + 1.0).bfloat16(), torch.full((2,), 2.0).bfloat16()]
    sums = wire.all_sum(channel, "a test", own)
    assert [tensor.tolist() for tensor in sums] == [[[sum(range(world() + 1))]] * 3, [2 * world()] * 2]


def dealt(seed, sender):
    """Up to three tensors, each with its count of rows for each rank."""
    shapes, own = random.Random(seed), random.Random(1000 * seed + sender + 1)
    tensors = []
    for _ in range(shapes.randint(0, 3)):
        dtype, width = shapes.choice([torch.bfloat16, torch.int32, torch.float64]), shapes.choice([(), (3,), (8,)])
        counts = [own.choice([0, 0, 1, 4, 7, 8]) for _ in range(world())]
        values = torch.randint(100, (sum(counts) + 1, *width), generator=torch.Generator().manual_seed(seed + sender))
        tensors.append((values.to(dtype)[1:], counts))
    return tensors


def deals(sliced_on):
    with mock.patch.object(packing, "MOST_SLICED", 8 if rank() in sliced_on else 0):
        deal_and_gather()


def deal_and_gather():
    channel = Channel(Mesh.join(torch.device("cpu"), world(), timedelta(seconds=60)))
    spy = mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single)
    for seed in range(60):
        by_tensor = zip(*(dealt(seed, sender) for sender in range(world())), strict=True)
        pieces = [[tensor.split(counts)[rank()] for tensor, counts in senders] for senders in by_tensor]
        wanted = [torch.cat(own) for own in pieces]
        expected = [
            (wire.TensorSpec(tuple(whole.shape), whole.dtype), [len(piece) for piece in own])
            for whole, own in zip(wanted, pieces, strict=True)
        ]
        with spy as collective:
            arrived = wire.all_to_all_split(channel, "a test", dealt(seed, rank()), expected)
        torch.testing.assert_close(arrived, wanted, atol=0, rtol=0)
        assert not any(address % 16 for address in ADDRESSES["all_to_all_single"](*collective.call_args.args))

        by_tensor = list(zip(*(dealt(seed, sender) for sender in range(world())), strict=True))
        counts = [[len(tensor) for tensor, _ in senders] for senders in by_tensor]
        gathered = wire.all_gather_split(channel, "a test", [tensor for tensor, _ in dealt(seed, rank())], counts)
        wanted = [torch.cat([tensor for tensor, _ in senders]) for senders in by_tensor]
        torch.testing.assert_close(gathered, wanted, atol=0, rtol=0)


@pytest.mark.parametrize("hardware", [CPU, SIMULATED], ids=["cpu", "simulated"])
def test_rows_dealt_to_the_ranks_arrive_in_rank_order_from_aligned_segments(ranks, hardware):
    for sliced_on in [(0, 1, 2), (1,), ()]:
        ranks(3, hardware).run(deals, sliced_on)


@pytest.mark.parametrize("size", [1, 3])
def test_odd_empty_and_strided_tensors_arrive_without_their_padding(ranks, size):
    ranks(size).run(exchanges)
