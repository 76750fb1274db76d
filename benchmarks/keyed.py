"""Keyed tables on the criteo workload with its ids hashed to 64 bits, beside ordinary tables and TorchRec's."""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import contenders
from benchmarks.workloads import STEPS, WORKLOADS, Clock, Model
from lightning_shard import KeyedEmbeddingBag
from lightning_shard.keyed.hashing import mix
from tests.models import Batches, make_trainer

CRITEO = WORKLOADS["criteo"]


def hashed(workload):
    return [([mix(own) for own in ids], labels) for ids, labels in workload.batches()]


def times(clock):
    """The median and the mean, in milliseconds."""
    return clock.milliseconds(), np.diff(clock.ticks)[-STEPS:].mean() * 1e3


def ordinary(workload):
    return times(contenders.train(workload)[1])


def keyed(workload, room=1):
    """Each table has `room` times as many slots as the ordinary one has rows."""
    model, clock = Model(workload), Clock()
    for index, rows in enumerate(workload.rows):
        model.tables[index] = KeyedEmbeddingBag(room * rows, workload.width, mode="sum", sparse=True, device="meta")
    with contenders.quietly(), warnings.catch_warnings(action="ignore"):
        make_trainer(callbacks=[clock]).fit(model, Batches(hashed(workload)))
    return times(clock)


def managed_collision(workload):
    """Its module maps keys to rows, evicting every tenth step, in front of its fused tables."""
    dist.init_process_group("gloo", rank=0, world_size=1)
    model, optimizer = contenders.build_torchrec(workload, table_wise=True)
    batches = contenders.as_jagged(workload.batches())
    from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.modules import mc_modules as mc

    names, cpu = batches[0][0].keys(), torch.device("cpu")
    sizes = dict(zip(names, workload.rows, strict=True))
    remap = mc.ManagedCollisionCollection(
        {name: mc.MCHManagedCollisionModule(rows, cpu, mc.LRU_EvictionPolicy(), 10) for name, rows in sizes.items()},
        [EmbeddingBagConfig(rows, workload.width, name, feature_names=[name]) for name, rows in sizes.items()],
    )
    clock = Clock()
    for ids, labels in batches:  # it takes no negative keys
        keys = KeyedJaggedTensor(keys=names, values=mix(ids.values()) & (1 << 62) - 1, lengths=ids.lengths())
        optimizer.zero_grad()
        model(remap(keys), labels).backward()
        remap.evict()
        optimizer.step()
        clock.tick()
    return times(clock)


def compare(field, size, rounds=3):
    results = [{name: contenders.on_fresh_ranks(run, size) for name, run in field.items()} for _ in range(rounds)]
    medians = {name: np.median([own[name] for own in results], axis=0) for name in field}
    for name, (median, mean) in medians.items():
        print(f"{f'{name}, {size} ranks':40} {median:8.1f} {mean:8.1f}")
    return medians.values()


def run():
    print(f"{'ms a step':40} {'median':>8} {'mean':>8}")
    plain, ours = compare({"ordinary": partial(ordinary, CRITEO), "keyed": partial(keyed, CRITEO)}, 2)
    print(f"Keyed tables take {ours[0] / plain[0]:.2f}x as long (at most 1.4x)")
    tenth = replace(CRITEO, rows=tuple(min(rows, 100_000) for rows in CRITEO.rows))
    small, large = compare({"capped at 100,000": partial(keyed, tenth), "10x that": partial(keyed, tenth, 10)}, 2)
    print(f"Ten times the capacity takes {large[0] / small[0]:.2f}x as long")
    ours, peer = compare({"keyed": partial(keyed, CRITEO), "managed collision": partial(managed_collision, CRITEO)}, 1)
    print(f"{peer[1] / ours[1]:.1f}x as fast as managed collision, by mean times (at least 3x)")
    for min_count in (1, 2):
        table = KeyedEmbeddingBag(3200, 1, min_count=min_count)
        print(f"min_count={min_count}: {sum(x.nbytes for x in table.buffers()) / 3200:g} bytes a slot (at most 24)")
