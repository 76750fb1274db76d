import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from lightning_shard.plan import limits, plan_file
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.placement import Shard
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.planner import make_plan
from lightning_shard.plan.specs import Cluster, Traffic, UpdateSpec
from lightning_shard.plan.table_list import read_tables

HERE = Path(__file__).parent
ADAGRAD = UpdateSpec(rule="adagrad", state_per_element=1)


def with_shards(*shards, **fields):
    listed = [{"rank": rank, "rows": rows, "cols": cols} for rank, rows, cols in shards]
    return {"cluster": {"world_size": 4}, "tables": {"user": {"rows": 10, "cols": 4, "shards": listed, **fields}}}


def test_a_plan_comes_back_equal_from_its_file(tmp_path):
    specs, options = read_tables(HERE / "tables.yaml", ADAGRAD)
    cluster = Cluster(world_size=4, ranks_per_host=2, memory=2**33, dense_weights=5)
    traffic = {"user": Traffic(ids=9.5, bags=9.5, edges=(0, 7, specs[0].rows), rows=(3.0, 4.5))}
    plan = make_plan(specs, cluster, options, unsharded={"wörter": "it has max_norm"}, traffic=traffic)
    plan.save(tmp_path / "plan.json")
    assert ShardingPlan.read(tmp_path / "plan.json") == plan
    assert json.loads((tmp_path / "plan.json").read_bytes()) == plan.to_dict()


def test_a_file_in_format_1_always_loads():
    plan = ShardingPlan.read(HERE / "plan_format_1.json")
    assert plan.tables["user"].shards[1] == Shard(1, range(5_000_000, 10_000_000), range(64))
    assert (plan.tables["history"].storage, plan.tables["history"].max_l1_cache_size) == ("disk", 256)
    assert plan.tables["country"].replicated
    assert plan.specs["user"].update == ADAGRAD


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding):
    for name, read in (("plan_format_1.json", ShardingPlan.read), ("tables.yaml", lambda f: read_tables(f, ADAGRAD))):
        (tmp_path / name).write_text((HERE / name).read_text(), encoding=encoding, newline="\r\n")
        assert read(tmp_path / name) == read(HERE / name)


def test_a_minimal_plan_needs_only_its_shards_in_any_order():
    shards = [{"rank": 0, "rows": [3, 10], "cols": [0, 4]}, {"rank": 1, "rows": [0, 3], "cols": [0, 4]}]
    plan = ShardingPlan.from_dict({"tables": {"user": {"shards": shards}}})
    table = plan.tables["user"]
    assert (table.rows, table.cols, table.sharding, plan.cluster.world_size) == (10, 4, "row_wise", 2)
    assert [shard.rank for shard in table.shards] == [1, 0]


def test_ranks_stand_for_an_even_split():
    entry = {"rows": 10, "cols": 4, "sharding": "column-wise", "ranks": [1, 0]}
    shards = ShardingPlan.from_dict({"tables": {"user": entry}}).tables["user"].shards
    assert shards == (Shard(1, range(10), range(2)), Shard(0, range(10), range(2, 4)))


def test_edited_shards_overrule_a_stale_sharding_name():
    data = with_shards((0, [0, 10], [0, 2]), (1, [0, 10], [2, 4]), sharding="table_wise")
    assert ShardingPlan.from_dict(data).tables["user"].sharding == "column_wise"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (with_shards((0, [0, 4], [0, 4]), (1, [5, 10], [0, 4])), r"gap.*rows \[4, 5\)"),
        (with_shards((0, [0, 9], [0, 4])), r"gap.*rows \[9, 10\)"),
        (with_shards((0, [0, 6], [0, 4]), (1, [5, 10], [0, 4])), "overlap"),
        (with_shards((0, [0, 10], [0, 4]), (1, [0, 10], [0, 4])), "overlap"),
        (with_shards((0, [0, 11], [0, 4])), "outside"),
        (with_shards((0, [0, 5], [0, 4]), (1, [5, 10], [0, 2]), (2, [5, 10], [2, 4])), "must form a grid"),
        (with_shards((0, [0, 5], [0, 2]), (1, [5, 10], [2, 4])), "every cell"),
        (with_shards((0, [0, 5], [0, 4]), (0, [5, 10], [0, 4])), "rank 0 has two shards"),
        (with_shards((4, [0, 10], [0, 4])), "no rank 4"),
        (with_shards((0, [0, 10.5], [0, 4])), "whole number"),
        (with_shards((0, 10, [0, 4])), r"\[start, stop\]"),
        (with_shards((0, [0, 5], [0, 4]), sharding="data_parallel"), "whole on the device"),
        (with_shards((0, [0, 10], [0, 4]), storag="disk"), "Unknown key 'storag'"),
        (with_shards(), "at least one shard"),
        ({"tables": {"user": {"ranks": [0]}}}, "lacks the key 'rows'"),
    ],
)
def test_a_badly_edited_plan_is_refused_naming_the_table(data, message):
    with pytest.raises(ValueError, match=f"'user'.*{message}"):
        ShardingPlan.from_dict(data)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2, "anything": 1}', "Upgrade"),
        ('{"tables": {},}', "line 1"),
        ('{"tables": {"a": {}, "a": {}}}', "'a' appears twice"),
        ("[]", "Expected an object"),
    ],
)
def test_a_file_that_is_no_readable_plan_is_refused_naming_the_file(tmp_path, text, message):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(ValueError, match=f"plan.json.*{message}"):
        ShardingPlan.read(tmp_path / "plan.json")


def test_a_table_list_gives_specs_and_options():
    specs, options = read_tables(HERE / "tables.yaml", ADAGRAD)
    assert [(spec.name, spec.rows, spec.poolable) for spec in specs[:3]] == [
        ("user", 20_000_000, False),
        ("item", 5_000_000, False),
        ("history", 8_000_000, True),
    ]
    assert options["item"] == TableOptions(sharding="column_wise", ranks=[2, 0])
    assert specs[3].dtype == "bfloat16"


def test_sparse_updates_in_a_table_list_spare_adam_the_dense_gradient(tmp_path):
    (tmp_path / "tables.yaml").write_text("- {name: 007, rows: 010, cols: 4, sparse_updates: true}")
    adam = UpdateSpec(rule="dense", state_per_element=2)
    (spec,), _ = read_tables(tmp_path / "tables.yaml", adam)
    assert (spec.name, spec.rows, spec.update) == ("007", 10, replace(adam, rule="adam"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Expected a list"),
        ("- {name: a, rows: 5}", r"table 1 \(a\).*no cols"),
        ("- {name: a, rows: 1.5, cols: 4}", "rows must be a whole number"),
        ("- {name: a, rows: 5, dim: 4}", "'dim'. Choose from: name, rows, cols"),
        ("- {name: a, rows: 5, cols: 4, sharding: rows}", "Choose from: auto"),
        ("- {name: a, rows: 5, cols: 4}\n- {name: a, rows: 5, cols: 4}", "table 2.*same name"),
        ("- name: a\n  rows: 5\n  cols: 4\n  name: b", "Line 4 repeats"),
        ("- {name: a", "line 1"),
    ],
)
def test_a_bad_table_list_says_where_and_why(tmp_path, text, message):
    (tmp_path / "tables.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"(?s)tables.yaml.*{message}"):
        read_tables(tmp_path / "tables.yaml", ADAGRAD)


@pytest.mark.parametrize("value", ["[]", "{}", "0", '{"a":[]}'])
def test_a_huge_file_that_is_no_plan_is_refused_before_it_is_parsed(tmp_path, value):
    values = f"{value}," * (10_000_000 // (len(value) + 1))
    (tmp_path / "plan.json").write_text(f'{{"tables": [{values}0]}}')
    with mock.patch.object(json, "loads", side_effect=AssertionError), pytest.raises(ValueError, match="more values"):
        ShardingPlan.read(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("start", "item", "count", "end", "message"),
    [
        ('{"tables": {', '"a": {"rows": 9, "cols": 4, "ranks": [0]}', 100_001, "}}", "100,001 tables, and the limit"),
        ('{"tables": {"a": {"shards": [', '{"rank": 0}', 70_000, "]}}}", "70,000 shards, and the limit is 65,536"),
        ('{"tables": {"a": {"ranks": [', "0", 110_000, "]}}}", "more values"),
        ('{"tables": [', '"rank", []', 1_100_000, "]}", "more values"),
        ('{"tables": [', "[]", 10, "," + "[" * 31 + "]" * 31 + "]}", "limit of 32 levels"),
    ],
    ids=["tables", "shards", "ranks", "no tables", "nesting"],
)
def test_a_plan_past_a_limit_is_refused_before_it_is_parsed(tmp_path, start, item, count, end, message):
    (tmp_path / "plan.json").write_text(start + ",".join([item] * count) + end)
    with mock.patch.object(json, "loads", side_effect=AssertionError), pytest.raises(ValueError, match=message):
        ShardingPlan.read(tmp_path / "plan.json")


def test_names_that_look_like_json_do_not_count_towards_a_limit(tmp_path):
    names = ["[" * 40, '"' + "{" * 40, "\\", '\\"' + "[" * 40, '"ranks": [', "rank", "shards"]
    plan = ShardingPlan.from_dict({"tables": {name: {"rows": 9, "cols": 4, "ranks": [0]} for name in names}})
    plan.save(tmp_path / "plan.json")
    with mock.patch.object(limits, "MOST_TABLES", len(names)):
        assert ShardingPlan.read(tmp_path / "plan.json") == plan


def test_shards_do_not_count_towards_that_limit(tmp_path):
    table = {"rows": 1000, "cols": 4, "sharding": "row_wise", "ranks": list(range(100))}
    plan = ShardingPlan.from_dict({"tables": {"user": table}})
    plan.save(tmp_path / "plan.json")
    with mock.patch.multiple(plan_file, _SPARE_CONTAINERS=10, _SPARE_VALUES=40):
        assert ShardingPlan.read(tmp_path / "plan.json") == plan
