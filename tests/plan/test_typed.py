"""Files and arguments as people type them give the right plan, or a short error that names the cause."""

import json
import random
from dataclasses import astuple
from pathlib import Path
from xml.etree import ElementTree

import lightning as L
import pytest
import torch
from torch import nn

from lightning_shard import KeyedEmbedding, KeyedEmbeddingBag, ShardingPlan
from lightning_shard.cli import main
from lightning_shard.plan import limits
from lightning_shard.plan.picture import render_html, render_svg
from lightning_shard.plan.planner import make_plan
from lightning_shard.plan.sizes import parse_size
from lightning_shard.plan.specs import Cluster, TableSpec, UpdateSpec
from lightning_shard.plan.table_list import parse_options, read_tables
from lightning_shard.plan.typed_values import whole_number

HERE = Path(__file__).parent
BOMB = "- &a0 [x, x]\n" + "".join(f"- &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
CHAIN = "- &a0 [x]\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(40))


@pytest.fixture
def tables(tmp_path):
    def read(text):
        (tmp_path / "tables.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_tables(tmp_path / "tables.yaml", UpdateSpec())

    return read


@pytest.fixture
def command(tmp_path):
    def run(*arguments):
        main(["plan", "--ranks", "2", *arguments, "--json", str(tmp_path / "out.json")])
        return ShardingPlan.read(tmp_path / "out.json")

    return run


def test_a_whole_number_reads_back_from_every_spelling():
    draw = random.Random(0)
    for number in (draw.randrange(10 ** draw.randrange(1, 19)) for _ in range(300)):
        grouped = [f"{number:,}".replace(",", mark) for mark in ",_ '\N{NO-BREAK SPACE}" + "." * (number >= 10**6)]
        spellings = [*grouped, f"00{number}", f" {number}.0", f"{number}0e-1", number]
        assert {whole_number("rows", text, 0) for text in spellings} == {number}


def test_names_stay_as_typed(tables):
    names = ["no", "on", "1.10", "null", "~", "007", "1e3", "2024-01-01", "12:30", "=", ".inf", "0x1F", "TRUE"]
    specs, options = tables("".join(f"- name: {name}\n  rows: 40,000\n  cols: 4\n  pooled: Yes\n" for name in names))
    assert [(spec.name, spec.rows, spec.poolable) for spec in specs] == [(name, 40_000, True) for name in names]
    assert list(options) == names and {type(name) for name in options} == {str}


def test_every_table_option_can_be_typed():
    text = "sharding: row_wise, ranks: [1, 0], storage: host, cache_load_factor: .5, max_l1_cache_size: 1e3, "
    text += "ids_per_sample: 2, sparse_updates: no, init: zeros, queries_per_sample: 3, dtype: bfloat16"
    options = parse_options(f"{{a: {{{text}}}}}")["a"]
    assert astuple(options) == ("row_wise", [1, 0], "host", 0.5, 1000, 2, False, "zeros", 3, "bf16")


def test_anchors_share_settings(tables):
    text = "- &a {name: a, rows: 9, cols: 4, ranks: [0,100], storage: }\n"
    text += "- &b {<<: *a, name: b}\n- {<<: *b, name: c, rows: 5}"
    specs, options = tables(text)
    assert [(spec.name, spec.rows) for spec in specs] == [("a", 9), ("b", 9), ("c", 5)]
    assert options["c"].ranks == [0, 100]


BAD_LISTS = [
    ("- {name: a, rows: 40,000, cols: 4}", "40,000, whose comma"),
    ("- {name: a, rows: 9, cols: 4, ids_per_sample: 1,5}", "1,5, whose comma"),
    ("- {name: a, rows: 40.000, cols: 4}", "40.000, whose point"),
    ("- name: a\n  rows: 4,5\n  cols: 4", "comma"),
    ("- {name: a, rows: 9, cols: 4, shardng: }", "Unknown key 'shardng'"),
    ("- {name: a, rows:9, cols: 4}", "space after the colon"),
    ("- {name: a, rows: 9, Rows: 8, cols: 4}", "'rows' twice"),
    ("tables: [{name: a, rows: 9, cols: 4}]\nranks:", "Unknown key 'ranks'"),
    ("- {name: [a], rows: 9, cols: 4}", "name must be text"),
    ("- {name: a, rows: 9, cols: 4, pooled: !!bool perhaps}", "tag"),
    ("- {name: a, rows: 9, cols: 4, min_count: 2}", "keyed: true"),
    ("- {name: a, rows: 1e30, cols: 4}", "limit is 10,000,000,000,000"),
    ("- {name: a, rows: 1e999999999, cols: 4}", "limit is"),
    ("- {name: a, rows: 1e12, cols: 1e6}", "limit is 1,000,000,000,000,000"),
    ("- {name: a, rows: 9, cols: 4, ranks: [40000000]}", "limit is 65,535"),
    ("- {name: a, rows: 9, cols: 4, ids_per_sample: 1e300}", "limit is 1,000,000,000"),
    ("[" * 100_000, "limit of 32 levels"),
    (CHAIN, "limit of 32 levels"),
    (BOMB, "aliases.*limit of 4 MiB"),
    ("&a [*a]", r"alias \*a"),
    ("user,item,label\n" + "12345,67890,1\n" * 400_000, "limit of 4 MiB"),
    ("user,item,label\n" + "12345,67890,1\n" * 10_000, "Expected a list"),
    ("- {name: größe, rows: 9, cols: 4}".encode("cp1252"), "UTF-8"),
    ('- {name: "\\e[2J", rows: 0, cols: 4}', r"\(\\x1b\[2J\)"),
]


@pytest.mark.parametrize(("text", "message"), BAD_LISTS, ids=[message for _, message in BAD_LISTS])
def test_a_list_that_cannot_be_meant_is_refused_in_one_short_line(tables, text, message):
    with pytest.raises(ValueError, match=f"tables.yaml.*{message}") as error:
        tables(text)
    assert str(error.value).isprintable() and len(str(error.value)) < 900


def plan_with(table='"rows": 9, "cols": 4, "ranks": [0]', rest=""):
    return f'{{"tables": {{"a": {{{table}}}}}{rest}}}'


BAD_PLANS = [
    (plan_with('"rows": 40.000, "cols": 4, "ranks": [0]'), "40.000, whose point"),
    (plan_with('"rows": 40,000, "cols": 4, "ranks": [0]'), "no comma"),
    (plan_with('"cols": 4, "shards": [{"rank": 0, "rows": [0, 40,500]}]'), "no comma"),
    (plan_with('"rows": 1e30, "cols": 4, "ranks": [0]'), "limit is"),
    (plan_with('"cols": 4, "shards": [{"rank": 0, "rows": [0, 1e30]}]'), "limit is"),
    (plan_with('"rows": 9, "cols": 4, "shards": [{"rank": 40000000}]'), "limit is 65,535"),
    (plan_with('"rows": 9, "cols": 4, "ranks": [40000000]'), "limit is 65,535"),
    (plan_with('"rows": 9, "cols": 4, "ranks": [0], "storge": null'), "Unknown key 'storge'"),
    (plan_with(rest=', "cluster": {"world_size": 1e9}'), "limit is 65,536"),
    (plan_with(rest=', "cluster": {"memory": 8.000}'), "point"),
    (plan_with(rest=', "traffic": {"a": {"ids": 1, "bags": 1, "edges": [0, 9], "rows": [1], "x": null}}'), "key 'x'"),
    (plan_with(rest=', "traffic": {"a": {"ids": NaN, "bags": 1, "edges": [0, 9], "rows": [1]}}'), "A count"),
    ("[" * 100_000, "limit of 32 levels"),
    ("[" * 33 + "]" * 33, "limit of 32 levels"),
]


@pytest.mark.parametrize(("text", "message"), BAD_PLANS, ids=[message for _, message in BAD_PLANS])
def test_a_plan_that_cannot_be_meant_is_refused(tmp_path, text, message):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(ValueError, match=f"plan.json.*{message}"):
        ShardingPlan.read(tmp_path / "plan.json")


def test_three_decimals_are_decimals_where_a_fraction_makes_sense(tmp_path):
    (tmp_path / "plan.json").write_text(plan_with('"rows": "1,000", "cols": 4, "ranks": [0], "ids_per_sample": 1.125'))
    plan = ShardingPlan.read(tmp_path / "plan.json")
    assert (plan.tables["a"].rows, plan.ids_per_sample, parse_size("1.500 GB")) == (1000, {"a": 1.125}, 15 * 10**8)


def test_the_limits_on_tables_and_on_a_plans_size_are_stated(tables, monkeypatch):
    monkeypatch.setattr(limits, "MOST_TABLES", 3)
    for read in (
        lambda: tables((HERE / "tables.yaml").read_text()),
        lambda: ShardingPlan.read(HERE / "plan_format_1.json"),
    ):
        with pytest.raises(ValueError, match="4 tables, and the limit is 3"):
            read()
    monkeypatch.setattr(limits, "MOST_JSON_BYTES", 100)
    with pytest.raises(ValueError, match="larger than the limit"):
        ShardingPlan.read(HERE / "plan_format_1.json")


ODD = [None, True, -1, 0, 1, 0.5, 1e-300, 1e9, 1e13, 1e300, 10**400, float("nan"), "", "x", "1,5", [], [[]], [1], {}]


def slots_in(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        yield from slots_in(item) if isinstance(item, dict | list) else ()


@pytest.mark.parametrize("rounds", [150, pytest.param(600, marks=pytest.mark.slow)])
def test_any_one_odd_value_gives_a_plan_that_can_be_shown_or_a_value_error(tables, rounds):
    draw, outcomes = random.Random(0), set()
    listed = {"name": "a", "rows": 64, "cols": 4, "dtype": "bf16", "pooled": True, "ranks": [1, 0], "storage": "disk"}
    listed |= {"ids_per_sample": 2, "queries_per_sample": 1, "max_l1_cache_size": 1, "cache_load_factor": 0.5}
    for round_ in range(rounds):
        data = json.loads((HERE / "plan_format_1.json").read_text() if round_ % 2 else json.dumps([listed]))
        owner, key = draw.choice(list(slots_in(data)))
        owner[key] = draw.choice(ODD)
        try:
            specs, options = ((), {}) if round_ % 2 else tables(json.dumps(data))
            plan = (
                ShardingPlan.from_dict(data)
                if round_ % 2
                else make_plan(specs, Cluster(world_size=2, ranks_per_host=2), options)
            )
        except ValueError:
            outcomes.add("refused")
            continue
        assert "nan" not in str(plan).partition("rank  memory")[2]
        assert ShardingPlan.from_dict(plan.to_dict()).tables == plan.tables
        outcomes.add("planned")
    assert outcomes == {"refused", "planned"}


def test_any_name_gives_a_valid_picture_a_printable_report_and_a_file_that_reads_back(tmp_path):
    draw, odd = random.Random(0), "\x00\x1b\n\r\t\x7f\x85\ud800\uffff\u202e<>&\"'\\é表😀a"
    names = list({"".join(draw.choices(odd, k=5)) for _ in range(12)})
    specs, cluster = [TableSpec(name=name, rows=9, cols=4) for name in names], Cluster(world_size=2, ranks_per_host=2)
    plan = make_plan(specs, cluster, {}, unsharded={odd: odd})
    assert ElementTree.fromstring(render_svg(plan)).tag.endswith("svg")
    assert (str(plan) + render_html(plan)).replace("\n", "").isprintable()
    assert len({line.index("9 x 4") for line in str(plan).splitlines()[3 : 3 + len(names)]}) == 1
    plan.save(tmp_path / "plan.json")
    assert ShardingPlan.read(tmp_path / "plan.json") == plan


class Sized(L.LightningModule):
    def __init__(self, rows=9, title: str = "", scale: float = 1.0, extra=None, min_count=0):
        super().__init__()
        Sized.given = {"rows": rows, "title": title, "scale": scale, "extra": extra}
        self.no = KeyedEmbeddingBag(rows, 4, min_count=min_count) if min_count else nn.Embedding(rows, 4)
        self.on = KeyedEmbedding(rows, 4)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters())


MODEL = "--model", f"{__name__}.Sized"


def test_a_models_arguments_and_options_are_read_as_typed(command):
    arguments = "{rows: 1e3, title: 1.10, scale: 2.000, extra: {no: [010, 1e-3, true, '5', ~, 12:30], 3: 1.125}}"
    plan = command(*MODEL, "--init-args", arguments, "--options", "{no: {ranks: [1]}}", "--batch-size", "4,096")
    extra = {"no": [10, 0.001, True, "5", None, "12:30"], 3: 1.125}
    assert repr(Sized.given) == repr({"rows": 1000, "title": "1.10", "scale": 2.0, "extra": extra})
    assert (plan.tables["no"].shards[0].rank, plan.cluster.batch_size) == (1, 4096)


def test_a_keyed_table_in_a_list_is_planned_as_its_module_is(command, tmp_path):
    text = "- {name: no, rows: 1000, cols: 4, keyed: true, min_count: 2, pooled: true}\n"
    text += "- {name: on, rows: 1000, cols: 4, keyed: yes}"
    (tmp_path / "keyed.yaml").write_text(text)
    listed = command("--tables", str(tmp_path / "keyed.yaml"))
    built = command(*MODEL, "--init-args", "{rows: 1000, min_count: 2}")
    assert (listed.specs, listed.tables) == (built.specs, built.tables)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--init-args", "{rows: 40,000}"), "--init-args.*comma"),
        (("--init-args", "{extra: [1,000,000]}"), "--init-args.*comma"),
        (("--init-args", "{rows: 40.000}"), "--init-args.*point"),
        (("--init-args", "{rows: 1, rows: 2}"), "repeats the key"),
        (("--init-args", "{rows: 1e18}"), "Cannot build|limit"),
        (("--init-args", "rows=5"), "Expected names and values"),
        (("--options", "{no: {shardng: }}"), "--options.*Unknown key 'shardng'"),
        (("--options", BOMB), "--options.*limit"),
        (("--ranks", "1e9"), "--ranks.*limit is 16,384"),
        (("--batch-size", "1.024"), "--batch-size.*point"),
        (("--memory", "1,5GB"), "--memory.*comma"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistyped_argument_is_named(command, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command(*MODEL, *arguments)


def test_the_command_neither_overwrites_its_input_nor_ignores_an_argument(command, tmp_path):
    (tmp_path / "out.json").write_text(text := '[{"name": "a", "rows": 9, "cols": 4}]')
    with pytest.raises(SystemExit, match="different files"):
        command("--tables", str(tmp_path / "out.json"))
    assert (tmp_path / "out.json").read_text() == text
    with pytest.raises(SystemExit, match="are for --model"):
        command("--tables", str(HERE / "tables.yaml"), "--options", "{user: {ranks: [0]}}")
