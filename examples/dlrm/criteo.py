"""Criteo's click logs as batches of arrays: streamed from its files, or generated in their shape."""

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

COUNTS = 13
MISSING = -1
# How many different ids each feature has in the data of Criteo's Kaggle challenge.
DISTINCT_IDS = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)
# For each field of a line: its pattern, and the same in words.
FIELDS = {
    "label": (r"[01]", "0 or 1"),
    **{f"I{n + 1}": (r"(-?\d{1,18}(\.0)?)?", "a whole number or empty") for n in range(COUNTS)},
    **{f"C{n + 1}": (r"([0-9a-fA-F]{8})?", "8 hex digits or empty") for n in range(len(DISTINCT_IDS))},
}


class CriteoError(ValueError):
    """A file that is not in Criteo's format."""


class Batch(NamedTuple):
    clicked: np.ndarray  # [batch], 0 or 1
    counts: np.ndarray  # [batch, 13], 0 where the field is empty
    ids: np.ndarray  # [batch, 26], MISSING where the field is empty


def read_share(files: Sequence[Path], batch_size: int, reader: int = 0, readers: int = 1) -> Iterator[Batch]:
    """One reader's share of the files. Together, the readers see every row once.

    Files are dealt out whole, as far as they go round. Every reader opens the rest, and they take turns at the batches.
    """
    dealt = len(files) - len(files) % readers
    for path in files[reader:dealt:readers]:
        yield from read_file(path, batch_size)
    for path in files[dealt:]:
        yield from read_file(path, batch_size, reader, readers)


def read_file(path: Path, batch_size: int, first: int = 0, step: int = 1) -> Iterator[Batch]:
    """Every `step`th batch of a file, plain or compressed, holding only a few megabytes of it at a time."""
    try:
        for index, (line, rows) in enumerate(_slices(path, batch_size)):
            if index % step == first and len((batch := _decode(path, line, rows)).clicked):
                yield batch
    except (OSError, UnicodeError, pa.ArrowInvalid) as error:
        if wrong := re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+)", str(error)):
            line, expected, found = wrong.groups()
            raise CriteoError(
                f"{path}, line {line}: found {found} fields, not {expected}. A row has a label, 13 counts and 26 ids."
            ) from None
        raise CriteoError(f"Cannot read {path}: {error}") from None


def _slices(path: Path, size: int) -> Iterator[tuple[int, pa.Table]]:
    """Runs of `size` lines as text fields, each with the number of its first line."""
    with pa.input_stream(path) as stream:  # decompresses by the file's extension
        start = stream.read(4096)
    encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf8"
    lines = start.decode(encoding, errors="replace").lstrip("\ufeff").splitlines()
    delimiter = max("\t,;", key="".join(lines).count)
    has_headings = bool(lines) and re.split(r"\W+", lines[0].strip('"').lower())[:40] == list(map(str.lower, FIELDS))
    line, waiting = 1 + has_headings, pa.schema(dict.fromkeys(FIELDS, pa.binary())).empty_table()
    with csv.open_csv(
        path,
        # Arrow knows the number of a bad line only on one thread. Empty lines are kept so that the numbers stay true.
        csv.ReadOptions(column_names=list(FIELDS), skip_rows=int(has_headings), encoding=encoding, use_threads=False),
        csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
        csv.ConvertOptions(column_types=waiting.schema, null_values=[""], strings_can_be_null=True),
    ) as blocks:
        for block in blocks:
            waiting = pa.concat_tables([waiting, pa.table(block)])
            while len(waiting) >= size:
                yield line, waiting[:size]
                line, waiting = line + size, waiting[size:]
    if len(waiting):
        yield line, waiting


def _decode(path: Path, line: int, rows: pa.Table) -> Batch:
    filled = np.any([column.is_valid().to_numpy() for column in rows.columns], axis=0)  # False on an empty line
    for name, (pattern, expected) in FIELDS.items():
        texts = rows[name].fill_null(b"")
        wrong = filled & ~pc.match_substring_regex(texts, f"^{pattern}$").to_numpy()
        if wrong.any():
            index = int(wrong.argmax())
            text = texts[index].as_py().decode(errors="replace")
            raise CriteoError(f"{path}, line {line + index}: {name} is {text!r}, but must be {expected}.")
    label, *columns = (column.cast(pa.string()) for column in rows.filter(filled).columns)
    counts = [column.cast(pa.float32()).fill_null(0) for column in columns[:COUNTS]]
    ids = [pc.binary_join_element_wise("0x", text, "").cast(pa.int64()).fill_null(MISSING) for text in columns[COUNTS:]]
    return Batch(np.array(label.cast(pa.int64())), np.stack(counts, axis=1), np.stack(ids, axis=1))


def generate(batch_size: int, seed: Sequence[int]) -> Batch:
    """Made-up rows. As in the real logs, a few ids are very common, and some fields are empty."""
    random, features = np.random.default_rng(seed), len(DISTINCT_IDS)
    popularity = (random.zipf(1.2, (batch_size, features)) - 1) % DISTINCT_IDS  # 0 is the most common
    ids = (popularity * features + np.arange(features)) * 2654435761 % 2**32  # scattered, like hashes
    ids[random.random(ids.shape) < 0.05] = MISSING
    counts = np.floor(random.lognormal(1, 1.5, (batch_size, COUNTS))).astype(np.float32)
    logits = 0.5 * np.sin(ids).sum(1) + 0.4 * np.log1p(counts[:, :3]).sum(1) - 3  # something to learn from both
    return Batch((random.logistic(size=batch_size) < logits).astype(np.int64), counts, ids)
