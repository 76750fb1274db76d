import numpy as np
import pytest

from examples.dlrm.criteo import FIELDS, MISSING, CriteoError, generate, read_file, read_share
from tests.examples.criteo_files import line, write, write_rows


def numbers_in(batches):
    return [int(number) for batch in batches for number in batch.counts[:, 0]]


TEXT = line(0) + line(1)
SAME = {
    "plain.txt": TEXT,
    "compressed.gz": TEXT,
    "windows.txt": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "unicode.txt": TEXT.encode("utf-16"),
    "empty lines.txt": "\n" + TEXT.replace("\n", "\n\n"),
    "unterminated.txt": TEXT[:-1],
    "sample.csv": ",".join(FIELDS) + "\n" + TEXT.replace("\t4\t", "\t4.0\t").replace("\t", ","),
}


@pytest.mark.parametrize("name", SAME)
def test_fields_are_decoded_alike_from_every_form_of_a_file(name, tmp_path):
    (batch,) = read_file(write(tmp_path / name, SAME[name]), 8)
    assert batch.clicked.tolist() == [0, 1]
    assert batch.counts.tolist() == [[number, 0, -1, *[4] * 10] for number in (0, 1)]
    assert batch.ids.tolist() == [[2**32 - 1, MISSING, 30, *[number] * 23] for number in (0, 1)]


def test_batches_are_full_and_in_order_across_the_blocks_of_a_long_file(tmp_path):
    batches = list(read_file(write_rows(tmp_path / "day.gz", range(10_000)), 3000))
    assert [len(batch.clicked) for batch in batches] == [3000, 3000, 3000, 1000]
    assert numbers_in(batches) == list(range(10_000))


@pytest.mark.parametrize("before", [0, 9000])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (line(1, label=2), "label is '2', but must be 0 or 1"),
        (line(1).replace("-1", "2,508"), "I3 is '2,508', but must be a whole number"),
        (line(1).replace("0000001e", "1.00E+05"), r"C3 is '1.00E\+05', but must be 8 hex digits"),
        (line(1)[:-3] + "\n", "C26 is '000000', but must be 8 hex digits"),
        (line(1)[2:], "found 39 fields, not 40"),
        (line(1)[:-1] + "\t\n", "found 41 fields, not 40"),
    ],
    ids=["label", "count", "id", "cut short", "too few", "too many"],
)
def test_a_malformed_row_is_named_by_file_and_line(row, message, before, tmp_path):
    path = write(tmp_path / "day_3.gz", "\t".join(FIELDS) + "\n\n" + line(0) * before + row + line(0))
    with pytest.raises(CriteoError, match=f"day_3.gz, line {before + 3}: {message}"):
        list(read_file(path, 4096))


def test_an_interrupted_download_is_an_error_and_not_a_short_file(tmp_path):
    path = write_rows(tmp_path / "day.gz", range(10_000))
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(CriteoError, match=r"Cannot read .*day.gz: Truncated"):
        list(read_file(path, 4096))


@pytest.mark.parametrize("readers", [1, 2, 3, 4])
def test_readers_share_out_every_row_once_however_many_files_there_are(readers, tmp_path):
    files = [write_rows(tmp_path / f"{rows.start}.txt", rows) for rows in (range(50), range(50, 57), range(57, 100))]
    shares = [numbers_in(read_share(files, 10, reader, readers)) for reader in range(readers)]
    assert all(shares)
    assert sorted(number for share in shares for number in share) == list(range(100))


def test_generated_rows_are_skewed_and_have_the_form_of_real_ones(tmp_path):
    (real,) = read_file(write_rows(tmp_path / "day.txt", range(2000)), 2000)
    made = generate(2000, seed=[0])
    assert [(array.shape, array.dtype) for array in made] == [(array.shape, array.dtype) for array in real]
    _, uses = np.unique(made.ids[:, 2], return_counts=True)
    assert uses.max() > 200 and np.median(uses) == 1
    assert MISSING in made.ids
