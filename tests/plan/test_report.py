from xml.etree import ElementTree

import pytest

from benchmarks.planner import random_model
from lightning_shard.plan.options import TableOptions
from lightning_shard.plan.picture import render_html, render_svg
from lightning_shard.plan.planner import make_plan
from lightning_shard.plan.specs import Cluster, TableSpec

NAME = "<größe> & co"


def small_plan():
    specs = [TableSpec(name=NAME, rows=4096, cols=64)]
    options = {NAME: TableOptions(sharding="row_wise", ranks=[1, 0], storage="disk")}
    return make_plan(specs, Cluster(world_size=2, ranks_per_host=2), options, unsharded={"words": "it has max_norm"})


def test_the_report_shows_each_table_each_rank_and_what_was_left_out_in_ascii():
    report = str(small_plan())
    assert report.isascii()
    assert "4,096 x 64  1.0 MiB  row_wise  1,0    2,048 x 64  disk     torch" in report
    assert report.count("[################]") == 4
    assert "words: it has max_norm" in report


def test_the_report_of_a_thousand_tables_fits_a_screen():
    lines = str(make_plan(*random_model(0, 1000, 32))).splitlines()
    assert len(lines) <= 50
    assert max(map(len, lines)) <= 120
    assert any("980 smaller tables" in line for line in lines)


def test_the_picture_is_valid_xml_with_a_box_for_each_shard():
    titles = [node.text for node in ElementTree.fromstring(render_svg(small_plan())).findall(".//{*}title")]
    assert [title.split("]")[0] for title in titles if "[" in title] == [
        f"{NAME}[2048:4096, 0:64",
        f"{NAME}[0:2048, 0:64",
    ]


def test_the_page_holds_the_picture_and_every_table():
    page = render_html(small_plan())
    assert render_svg(small_plan()) in page
    assert "it has max_norm" in page
    assert NAME not in page


def test_a_plan_without_tables_can_be_shown():
    plan = make_plan([], Cluster(world_size=1, ranks_per_host=1), {})
    assert "0 tables" in str(plan)
    assert "0 tables" in render_html(plan)


@pytest.mark.parametrize(("limit", "bar", "share"), [(2**40, "." * 16, "under 1%"), (2**31, "#" * 8 + "." * 8, "50%")])
def test_the_memory_bar_is_the_share_of_the_limit(limit, bar, share):
    cluster = Cluster(world_size=1, ranks_per_host=1, memory=limit)
    plan = make_plan([TableSpec(name="a", rows=2**22, cols=64)], cluster, {})
    assert f"0  [{bar}]  1.0 GiB" in str(plan)
    assert f"({share})" in str(plan) and f"({share})" in render_svg(plan)
