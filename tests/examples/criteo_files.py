"""Small files in Criteo's format."""

import gzip


def line(number, label=None):
    """The first count says which row this is."""
    counts = [str(number), "", "-1", *["4"] * 10]
    ids = ["ffffffff", "", "0000001e", *[f"{number % 7:08x}"] * 23]
    return "\t".join([str(number % 2 if label is None else label), *counts, *ids]) + "\n"


def write(path, content):
    data = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def write_rows(path, numbers):
    return write(path, "".join(map(line, numbers)))
