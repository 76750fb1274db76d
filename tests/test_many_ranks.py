"""What is done differently on many ranks gives the same result, and costs what a thousand can bear."""

import random
from collections import Counter
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.ranks import layouts, reshard_cost
from lightning_shard.checkpoint import reader
from lightning_shard.comm import headers
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.mesh import Mesh
from lightning_shard.reshard import transfer
from tests.legs import STEPS, error_of, leg
from tests.models import Zoo, assert_same, everywhere, fit, train_plainly
from tests.ranks import Ranks, rank, world
from tests.trainer.helpers import MIXED
from tests.trainer.injection import Case, struck_fit


@pytest.mark.parametrize("size", [33, 36, 37, 128, 1000, 1024])
def test_relayed_headers_each_reach_their_receiver_in_few_messages(size):
    travelled = np.zeros(size, dtype=int)
    for hop in headers.relay_hops(size):
        assert max(Counter(np.concatenate([bundle.distances for bundle in hop])).values()) == 1
        for bundle in hop:
            travelled[bundle.distances] += bundle.shift
    assert travelled.tolist() == list(range(size))
    assert headers.header_cost(size)[0] <= 2 * size**0.5


def relays():
    def words(sender, receiver, length):
        return [1000 * sender + receiver + 1] * (sender % 3 * length)

    with mock.patch.object(headers, "MOST_DIRECT", 1):
        channel, others = Channel(Mesh.join(torch.device("cpu"), world(), timedelta(seconds=60))), range(world())
        for length in (1, 6, 40, 40, 600, 1):
            columns = list(zip(*(words(rank(), other, length) for other in others), strict=True))
            received = channel.all_to_all_words("a test", headers.Contents([rank()], columns))
            assert [np.trim_zeros(row, "b") for row in received[:, 1:].tolist()] == [
                words(other, rank(), length) for other in others
            ]
            assert received[:, 0].tolist() == list(others)
        assert_same(fit(Zoo(), MIXED), train_plainly(Zoo()))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_real_ranks_train_on_relayed_headers(ranks, size):
    ranks(size).run(relays)


def fails_with_relays(phase, folder):
    with mock.patch.object(headers, "MOST_DIRECT", 1):
        return struck_fit(Case(phase, "error", (1,)), folder)[0]


@pytest.mark.parametrize("phase", ["on_before_backward", "in_backward"])
def test_a_failure_is_heard_through_relayed_headers(tmp_path, phase):
    with Ranks(3) as pool:
        assert all("no luck" in ending for ending in pool.run(fails_with_relays, phase, tmp_path, seconds=60))


@pytest.mark.parametrize("seed", range(20))
def test_a_pairs_rows_are_spread_evenly_over_the_turns_once_each_and_in_order(seed):
    draw = random.Random(seed)
    blocks = [(draw.randint(1, 10 ** draw.randint(0, 4)), draw.randint(1, 999)) for _ in range(draw.randint(1, 6))]
    turns, load = draw.randint(1, 300), Counter()
    pieces = list(transfer.spread(blocks, turns))
    assert [(i, row) for _, i, rows in pieces for row in rows] == [
        (i, row) for i, (count, _) in enumerate(blocks) for row in range(count)
    ]
    for turn, index, rows in pieces:
        load[turn] += len(rows) * blocks[index][1]
    assert max(load) < turns
    assert max(load.values()) <= load.total() / turns + max(width for _, width in blocks) + 1


@pytest.mark.parametrize("size", [8, 128, 1024])
def test_the_collectives_of_a_reshard_follow_the_bytes_and_not_the_ranks(size):
    places = layouts(size)
    assert reshard_cost(places["on rank 0"], places["on rank 1"], size) == (1280, 20 << 30)
    assert reshard_cost(places["rows"], places["columns"], size)[0] <= 1280 / min(size, 32)


def saves(path):
    leg(Zoo(), everywhere("row_wise"), save=path)


def resumes_with_many_files(path):
    with (
        mock.patch.object(reader, "_MOST_HELD", 1),
        mock.patch.object(Path, "read_bytes", autospec=True, side_effect=Path.read_bytes) as reads,
        mock.patch.object(reader.Reader, "_check_file", autospec=True, side_effect=reader.Reader._check_file) as checks,
    ):
        assert_same(leg(Zoo(seed=1), MIXED, path), train_plainly(Zoo(), 2 * STEPS))
    return sum(call.args[0].name == ".metadata" for call in reads.call_args_list), checks.call_count


def resume_error(path):
    with mock.patch.object(reader, "_MOST_HELD", 1):
        return error_of(leg, Zoo(), MIXED, path)


def test_one_rank_reads_the_index_and_each_file_is_checked_once(ranks, tmp_path):
    ranks(3).run(saves, tmp_path / "a")
    assert ranks(3).run(resumes_with_many_files, tmp_path / "a") == [(1, 1), (0, 1), (0, 1)]
    (file,) = (tmp_path / "a").glob("__2_*")
    file.unlink()
    assert all(f"{file} is missing" in error for error in ranks(3).run(resume_error, tmp_path / "a"))
