import re
from importlib import import_module

from tests.examples import printed


def two_days(folder):
    return printed(folder, import_module("two_days").main, [])


def test_the_example_grows_its_tables_and_int8_costs_under_a_thousandth_of_auroc(ranks, tmp_path):
    output, _ = ranks(2).run(two_days, tmp_path)
    assert re.search(r"film +loaded, grown from [\d,]+ to 9,066 rows; optimizer state kept", output)
    rows = re.findall(r"^(float32|int8|int4) +([\d,]+) +(\S+)$", output, re.MULTILINE)
    size, auroc = ({row[0]: float(row[column].replace(",", "")) for row in rows} for column in (1, 2))
    assert auroc["float32"] > 0.76
    assert abs(auroc["int8"] - auroc["float32"]) < 0.001 and abs(auroc["int4"] - auroc["float32"]) < 0.005
    assert size["int8"] < size["float32"] / 3 and size["int4"] < size["float32"] / 5
    assert list(tmp_path.iterdir()) == []
