import re
from importlib import import_module

from tests.examples import printed


def two_days(folder):
    return printed(folder, import_module("two_days").main, [])


def test_the_patched_server_has_the_recall_of_a_fresh_one(ranks, tmp_path):
    output, _ = ranks(2).run(two_days, tmp_path)
    rows = {}
    for kind, figures in re.findall(r"^(float32|int8|int4) +(.*)$", output, re.MULTILINE):
        full, changes, monday, patched, fresh = map(float, figures.replace(",", "").split())
        assert patched == fresh > monday > 0.05 and changes < full / 3
        rows[kind] = full, fresh
    assert rows["int8"][0] < rows["float32"][0] / 2.5 and rows["int4"][0] < rows["float32"][0] / 4
    assert abs(rows["int8"][1] - rows["float32"][1]) < 0.002
    assert list(tmp_path.iterdir()) == []
