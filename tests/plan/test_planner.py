import itertools
import pickle
import random
import re
import statistics
from dataclasses import replace

import pytest

from benchmarks.planner import ADAGRAD, busiest, greedy_by_lookups, greedy_by_size, lower_bound, random_model
from lightning_shard.plan.layout import check_table
from lightning_shard.plan.options import SHARDINGS, TableOptions, parse_tables
from lightning_shard.plan.placement import Shard
from lightning_shard.plan.planner import DoesNotFitError, adopt_plan, make_plan
from lightning_shard.plan.sizes import parse_size
from lightning_shard.plan.specs import Cluster, TableSpec, UpdateSpec

MiB = 2**20
ADAMW = UpdateSpec(rule="dense", state_per_element=2)


def table(name="user", rows=1_000_000, cols=64, update=ADAGRAD, **fields):
    return TableSpec(name=name, rows=rows, cols=cols, update=update, **fields)


def cluster(ranks=2, per_host=None, **fields):
    return Cluster(world_size=ranks, ranks_per_host=per_host or ranks, **fields)


def plan_one(spec, machines, **options):
    return make_plan([spec], machines, {spec.name: TableOptions(**options)})


def ranks_of(plan, name="user"):
    return [shard.rank for shard in plan.tables[name].shards]


def fullest(plan):
    return max(plan.memory(rank).total for rank in range(plan.cluster.world_size))


def tour(sharding):
    specs = [table(name, rows) for name, rows in zip("abcd", (4096, 4096, 1024, 1024), strict=True)]
    plan = make_plan(specs, cluster(), dict.fromkeys("abcd", TableOptions(sharding=sharding)))
    shards = [shard for placed in plan.tables.values() for shard in placed.shards]
    return [[(len(shard.rows), len(shard.cols)) for shard in shards if shard.rank == rank] for rank in (0, 1)]


@pytest.mark.parametrize(
    ("sharding", "held"),
    [
        ("auto", [(4096, 64), (1024, 64)]),
        ("table_wise", [(4096, 64), (1024, 64)]),
        ("row_wise", [(2048, 64), (2048, 64), (512, 64), (512, 64)]),
        ("column_wise", [(4096, 32), (4096, 32), (1024, 32), (1024, 32)]),
        ("data_parallel", [(4096, 64), (4096, 64), (1024, 64), (1024, 64)]),
    ],
)
def test_two_large_and_two_small_tables_divide_equally_over_two_ranks(sharding, held):
    assert tour(sharding) == [held, held]


def test_ranks_are_used_in_shard_order_and_sizes_need_not_divide():
    shards = plan_one(table(cols=8), cluster(4), sharding="column_wise", ranks=[2, 0, 3]).tables["user"].shards
    assert [(shard.rank, shard.cols) for shard in shards] == [(2, range(3)), (0, range(3, 6)), (3, range(6, 8))]


def test_a_table_with_fewer_rows_than_ranks_gets_fewer_shards():
    assert ranks_of(plan_one(table(rows=3), cluster(8), sharding="row_wise")) == [0, 1, 2]


def test_table_row_wise_tables_each_take_one_host():
    options = dict.fromkeys("ab", TableOptions(sharding="table_row_wise"))
    plan = make_plan([table("a"), table("b")], cluster(4, 2), options)
    assert [ranks_of(plan, name) for name in "ab"] == [[0, 1], [2, 3]]


def test_a_grid_gives_each_host_a_column_band():
    shards = plan_one(table(), cluster(6, 2), sharding="grid").tables["user"].shards
    assert len({(shard.rank // 2, shard.cols) for shard in shards}) == len({shard.cols for shard in shards}) == 3


def test_a_grid_on_one_host_is_as_square_as_possible():
    shards = plan_one(table(), cluster(6), sharding="grid").tables["user"].shards
    assert (len({shard.rows for shard in shards}), len({shard.cols for shard in shards})) == (3, 2)


def test_ranks_without_a_sharding_restrict_the_planner():
    assert sorted(ranks_of(plan_one(table(), cluster(4), ranks=[3, 1]))) == [1, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": [4]}, "ranks are 0 to 3"),
        ({"sharding": "data_parallel", "ranks": [0, 1]}, "every rank"),
        ({"sharding": "table_row_wise", "ranks": [1, 2]}, "several hosts"),
        ({"storage": "disk", "max_l1_cache_size": 1e-6}, "less than one row"),
    ],
)
def test_options_that_the_cluster_cannot_meet_name_the_table(options, message):
    with pytest.raises(ValueError, match=f"'user'.*{message}"):
        plan_one(table(), cluster(4, 2), **options)


def test_an_optimizer_that_steps_every_row_is_refused_on_disk_but_not_on_the_host():
    assert plan_one(table(update=ADAMW), cluster(), storage="host").tables["user"].storage == "host"
    with pytest.raises(ValueError, match=r"'user'.*sparse_updates=True"):
        plan_one(table(update=ADAMW), cluster(), storage="disk")


def test_other_tables_are_planned_around_pinned_ones():
    plan = make_plan([table(name) for name in "abcdef"], cluster(), dict.fromkeys("abc", TableOptions(ranks=[0])))
    assert [ranks_of(plan, name) for name in "abcdef"] == [[0]] * 3 + [[1]] * 3


def test_kept_tables_stay_exactly_as_they_are():
    kept = plan_one(table(), cluster(3), sharding="column_wise", ranks=[2, 0]).tables
    plan = make_plan([table(), table("item", rows=500)], cluster(3), {"user": TableOptions(ranks=[1])}, keep=kept)
    assert plan.tables["user"] == kept["user"]
    assert ranks_of(plan, "item") == [1]


def test_no_tables_and_one_rank_both_plan():
    assert make_plan([], cluster(dense_weights=7), {}).memory(1).total == 7
    for sharding in SHARDINGS:
        assert ranks_of(plan_one(table(), cluster(1), sharding=sharding)) == [0]


def test_each_table_gets_the_kernel_that_can_run_it():
    specs = [table("even"), table("odd", cols=10)]
    plan = make_plan(specs, cluster(kernel="fbgemm"), {})
    assert [placed.kernel for placed in plan.tables.values()] == ["fbgemm", "torch"]


@pytest.mark.parametrize("rule", ["sgd", "adagrad", "row_wise_adagrad"])
@pytest.mark.parametrize(("device", "kernel"), [("cpu", "numba"), ("cuda", "triton")])
def test_the_automatic_kernel_follows_the_device(device, kernel, rule):
    plan = plan_one(table(update=UpdateSpec(rule=rule)), cluster(device=device, kernel="auto"), sharding="table_wise")
    assert plan.tables["user"].kernel == kernel


def test_tables_stay_whole_when_that_balances_about_as_well():
    specs = [table(f"table{index}", rows=10 ** (1 + index % 6) + index) for index in range(26)]
    assert {placed.sharding for placed in make_plan(specs, cluster(), {}).tables.values()} == {"table_wise"}


def test_a_table_that_dominates_the_step_is_split_and_the_others_are_not():
    specs = [table(), *(table(name, rows=100) for name in "abc")]
    plan = make_plan(specs, cluster(4), {"user": TableOptions(ids_per_sample=30)})
    assert [len(placed.shards) for placed in plan.tables.values()] == [4, 1, 1, 1]


def test_a_table_that_fits_no_rank_is_split_before_anything_is_offloaded():
    specs = [table(), *(table(f"busy{index}", rows=10_000) for index in range(7))]
    plan = make_plan(specs, cluster(4, memory=145 * MiB), {})
    assert len(ranks_of(plan)) == 4
    assert {placed.storage for placed in plan.tables.values()} == {"device"}
    assert fullest(plan) <= 145 * MiB


@pytest.mark.parametrize(
    ("machines", "storage"),
    [({}, "disk"), ({"device": "cuda"}, "host"), ({"device": "cuda", "host_memory": 100 * MiB}, "disk")],
)
def test_only_as_much_is_offloaded_as_must_be(machines, storage):
    plan = make_plan([table("small", rows=50_000), table()], cluster(memory=100 * MiB, **machines), {})
    assert [placed.storage for placed in plan.tables.values()] == ["device", storage]
    assert fullest(plan) <= 100 * MiB


def test_a_model_that_cannot_fit_says_by_how_much_and_what_would_help():
    with pytest.raises(DoesNotFitError) as caught:
        make_plan([table("small", rows=1000, update=ADAMW), table(update=ADAMW)], cluster(memory=100 * MiB), {})
    message = str(caught.value)
    assert re.search(r"has 100.0 MiB, a shortfall of 39\d\.\d MiB", message)
    assert message.index("user: ") < message.index("small: ")
    assert all(remedy in message for remedy in ("memory_per_rank", "about 10 instead of 2", "sparse_updates=True"))


def test_too_little_disk_is_an_error():
    with pytest.raises(DoesNotFitError, match=r"of disk and has 100\.0 MiB"):
        plan_one(table(), cluster(disk=100 * MiB), storage="disk")


def awkward_model(seed):
    rng = random.Random(seed)
    ranks = rng.choice([1, 2, 3, 4, 6, 8])
    specs, options = [], {}
    for name in map(str, range(rng.randint(1, 8))):
        rows, cols = int(10 ** rng.uniform(0, 6.5)), rng.choice([1, 3, 10, 64])
        update = rng.choice([ADAGRAD, ADAGRAD, ADAMW, UpdateSpec()])
        specs.append(table(name, rows, cols, update, poolable=rng.random() < 0.5))
        sharding = rng.choice(SHARDINGS) if rng.random() < 0.4 else "auto"
        options[name] = {"sharding": sharding, "ids_per_sample": rng.choice([1, 1, 30])}
        if sharding in ("auto", "row_wise", "grid") and rng.random() < 0.3:
            options[name]["ranks"] = rng.sample(range(ranks), rng.randint(1, ranks))
    machines = cluster(ranks, rng.choice([2, ranks]), device=rng.choice(["cpu", "cuda"]), dense_weights=10_000)
    unlimited = make_plan(specs, machines, parse_tables(options))
    return specs, replace(machines, memory=int(fullest(unlimited) * rng.uniform(0.1, 1.1))), parse_tables(options)


@pytest.mark.parametrize("seed", range(60))
def test_a_plan_is_valid_and_fits_or_the_error_names_a_size_that_does(seed):
    specs, machines, options = awkward_model(seed)
    try:
        plan = make_plan(specs, machines, options)
    except DoesNotFitError as error:
        enough = parse_size(re.search(r"memory_per_rank of at least ([\d.]+ \w+)", str(error))[1])
        plan = make_plan(specs, replace(machines, memory=enough), options)
    assert fullest(plan) <= plan.cluster.memory
    for name, placed in plan.tables.items():
        check_table(name, placed, machines.world_size)
        assert options[name].sharding in ("auto", placed.sharding)
        assert set(ranks_of(plan, name)) <= set(options[name].ranks or range(machines.world_size))


def test_the_same_inputs_give_the_same_plan_and_it_pickles():
    plan = make_plan(*random_model(3, 30, 16))
    assert plan == make_plan(*random_model(3, 30, 16)) == pickle.loads(pickle.dumps(plan))


SIZES = [(20, 2), (20, 8), (20, 32), (20, 128), (50, 4), (50, 64), (100, 8), (100, 32), (300, 16), (1000, 2)]


@pytest.mark.parametrize("sizes", [SIZES[:3], pytest.param(SIZES, marks=pytest.mark.slow)], ids=["small", "all"])
def test_plans_are_near_the_lower_bound_and_never_worse_than_greedy_ones(sizes):
    ratios = []
    for seed, (tables, ranks) in enumerate(sizes):
        plan = make_plan(*random_model(seed, tables, ranks, device=("cpu", "cuda")[seed % 3 == 2]))
        assert busiest(plan) <= min(busiest(greedy_by_size(plan)), busiest(greedy_by_lookups(plan))) * (1 + 1e-9)
        ratios.append(busiest(plan) / lower_bound(plan))
    assert min(ratios) >= 1 - 1e-9
    assert statistics.median(ratios) <= 1.05


def test_whole_tables_are_placed_almost_as_well_as_by_trying_every_way():
    specs, machines, options = random_model(5, 6, 3)
    whole = {spec.name: replace(options.get(spec.name, TableOptions()), sharding="table_wise") for spec in specs}
    plan = make_plan(specs, machines, whole)

    def placed_on(ranks):
        shards = {s.name: (Shard(rank, range(s.rows), range(s.cols)),) for s, rank in zip(specs, ranks, strict=True)}
        return replace(plan, tables={name: replace(plan.tables[name], shards=shards[name]) for name in shards})

    assert busiest(plan) <= 1.01 * min(busiest(placed_on(ranks)) for ranks in itertools.product(range(3), repeat=6))


def test_an_adopted_plan_keeps_its_placements_and_takes_the_new_optimizer():
    saved = plan_one(table(update=UpdateSpec()), cluster(), sharding="row_wise", ranks=[1, 0])
    plan = adopt_plan(saved, [table()], cluster(kernel="fbgemm"), {})
    assert plan.tables["user"] == replace(saved.tables["user"], kernel="fbgemm")
    assert (saved.memory(0).optimizer_state, plan.memory(0).optimizer_state) == (0, plan.memory(0).weights)


def test_an_adopted_data_parallel_table_is_on_every_present_rank():
    saved = plan_one(table(), cluster(2), sharding="data_parallel")
    assert ranks_of(adopt_plan(saved, [table()], cluster(3), {})) == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "sharding", "ranks", "storage"),
    [
        ({}, "data_parallel", [0, 1], "device"),
        ({"ids_per_sample": 5, "storage": "device"}, "data_parallel", [0, 1], "device"),
        ({"sharding": "column_wise"}, "column_wise", [0, 1], "device"),
        ({"ranks": [1]}, "table_wise", [1], "device"),
        ({"storage": "disk"}, "row_wise", [0, 1], "disk"),
    ],
)
def test_a_table_that_a_plan_lists_as_unsharded_follows_its_options(options, sharding, ranks, storage):
    saved = make_plan([], cluster(), {}, unsharded={"user": "it is tied"})
    plan = adopt_plan(saved, [table()], cluster(), {"user": TableOptions(**options)})
    assert (plan.tables["user"].sharding, ranks_of(plan), plan.tables["user"].storage) == (sharding, ranks, storage)
    assert plan.ids_per_sample.get("user") == options.get("ids_per_sample")


def test_a_table_that_a_plan_both_places_and_lists_as_unsharded_is_placed():
    saved = replace(plan_one(table(), cluster(), sharding="column_wise"), unsharded={"user": "it is tied"})
    assert adopt_plan(saved, [table()], cluster(), {}).tables == saved.tables


@pytest.mark.parametrize(
    ("specs", "machines", "message"),
    [
        ([], cluster(), "'user', which is not in the model"),
        ([table(), table("item")], cluster(), "no place for the model's table 'item'"),
        ([table(rows=5)], cluster(), "'user' as 1000000 x 64, but in the model it is 5 x 64"),
        ([table()], cluster(1), "'user'.*no rank 1"),
        ([table()], cluster(memory=MiB), "does not fit"),
    ],
)
def test_a_plan_for_another_model_or_cluster_is_refused(specs, machines, message):
    with pytest.raises(ValueError, match=message):
        adopt_plan(plan_one(table(), cluster(), sharding="row_wise"), specs, machines, {})
