import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_shard import cli
from lightning_shard.deferred import initializer
from lightning_shard.plan.options import TableOptions, parse_tables, resolve_options
from lightning_shard.plan.sizes import format_size, parse_size

ROWS, COLUMNS, WHOLE = (TableOptions(sharding=name) for name in ("row_wise", "column_wise", "table_wise"))
NAMES = ["user", "features.age", "features.city"]


@pytest.mark.parametrize("spelling", ["row_wise", "row-wise", "ROW_WISE", " Row wise "])
def test_a_sharding_name_may_be_spelled_loosely(spelling):
    assert TableOptions(sharding=spelling) == ROWS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sharding": "rows"}, "Choose from: auto, table_wise, row_wise"),
        ({"storage": "ssd"}, "Choose from: device, host, disk"),
        ({"shardng": "grid"}, "'shardng'. Choose from: sharding, ranks"),
        ({"ranks": [0, 0]}, "different ranks"),
        ({"ranks": [-1]}, "counted from 0"),
        ({"ranks": []}, "list of"),
        ({"ranks": 1}, "list of"),
        ({"cache_load_factor": 1.5}, "at most 1"),
        ({"max_l1_cache_size": 0}, "above 0"),
        ({"ids_per_sample": float("nan")}, "above 0"),
        ({"sparse_updates": "no"}, "true or false"),
        ({"sharding": "table_wise", "ranks": [0, 1]}, "one rank"),
        ({"sharding": "data_parallel", "storage": "disk"}, "stays on the device"),
        ({"sharding": "data_parallel", "ranks": [1]}, "every rank"),
        ("row_wise", "a dict such as"),
    ],
)
def test_a_bad_option_names_the_table_and_what_is_valid(options, message):
    with pytest.raises(ValueError, match=f"Table 'user'.*{message}"):
        parse_tables({"user": options})


@pytest.mark.parametrize(
    ("text", "low", "high"),
    [
        ("zeros", 0, 0),
        ("torch.nn.init.zeros_", 0, 0),
        ("constant(3)", 3, 3),
        ("uniform(-0.05, 0.05)", -0.05, 0.05),
        ("normal(mean=5, std=1e-2)", 4.9, 5.1),
    ],
)
def test_init_text_names_a_function_that_fills_a_block(text, low, high):
    import torch

    block = torch.full((8, 4), 99.0)
    pickle.loads(pickle.dumps(initializer(text)))(block)
    assert low <= block.min() <= block.max() <= high


@pytest.mark.parametrize("text", ["", "xavier_uniform", "normal(sigma=1)", "normal(x)", "zeros(1)", "constant", "(", 3])
def test_bad_init_text_fails_when_the_options_are_built(text):
    with pytest.raises(ValueError, match=r"normal\(mean, std\)"):
        TableOptions(init=text)


def test_an_exact_name_beats_a_glob_and_a_specific_glob_beats_a_vague_one():
    tables = {"*": WHOLE, "features.*": ROWS, "features.city": COLUMNS}
    expected = {"user": WHOLE, "features.age": ROWS, "features.city": COLUMNS}
    assert resolve_options(tables, NAMES) == resolve_options(dict(reversed(tables.items())), NAMES) == expected


def test_tables_that_no_key_matches_get_no_entry():
    assert resolve_options({"user": ROWS}, NAMES) == {"user": ROWS}


def test_a_key_that_matches_nothing_lists_the_nearest_names():
    with pytest.raises(ValueError, match=r"'usr'.*nearest names are 'user'"):
        resolve_options({"usr": ROWS}, NAMES)


def test_an_unsharded_table_is_refused_by_name_and_skipped_by_a_glob():
    unsharded = {"words": "it is tied to a Linear"}
    assert resolve_options({"wor*": ROWS}, NAMES, unsharded) == {}
    with pytest.raises(ValueError, match="tied to a Linear"):
        resolve_options({"words": ROWS}, NAMES, unsharded)


def test_a_second_name_reaches_the_same_table():
    aliases = {"buyer": "user"}
    assert resolve_options({"buyer": ROWS, "u*": WHOLE}, NAMES, aliases=aliases) == {"user": ROWS}
    with pytest.raises(ValueError, match="different options"):
        resolve_options({"buyer": ROWS, "user": WHOLE}, NAMES, aliases=aliases)


@pytest.mark.parametrize(
    ("size", "expected"),
    [("8GiB", 2**33), ("8 GB", 8e9), ("1.5 mib", 1.5 * 2**20), ("1_000 bytes", 1000), ("1e9", 1e9), (4096, 4096)],
)
def test_sizes_are_read_as_typed(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize("size", ["", "GiB", "8 gigs", "1,5 GB", "-1", 0, 0.5, True, None, float("inf")])
def test_what_is_not_a_size_is_refused(size):
    with pytest.raises(ValueError, match="8GiB"):
        parse_size(size)


def test_sizes_are_shown_in_binary_units():
    assert [format_size(size) for size in (0, 1023, 1536, 2**33)] == ["0 B", "1023 B", "1.5 KiB", "8.0 GiB"]


def test_planning_for_a_thousand_gpus_needs_no_gpu_no_process_group_and_no_tensor(tmp_path, capsys):
    class NoOperators(TorchDispatchMode):
        def __torch_dispatch__(self, func, *_):
            raise AssertionError(f"planning ran {func}")

    (tmp_path / "tables.yaml").write_text("- {name: huge, rows: 10000000000, cols: 256}")
    with NoOperators():
        cli.main(["plan", f"--tables={tmp_path / 'tables.yaml'}", "--ranks=1024", "--hosts=128", "--device=cuda"])
    assert "on 1,024 cuda ranks" in capsys.readouterr().out.replace("1024", "1,024")
    assert not torch.distributed.is_initialized() and not torch.cuda.is_initialized()
