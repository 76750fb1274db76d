"""Checkpoints that must be refused."""

from pathlib import Path

from lightning_shard.checkpoint.reader import Reader


class RunsCode:
    """Unpickling it makes a file."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def flip_a_bit(directory, key):
    """In the first value of a tensor."""
    chunk = Reader(directory).manifest["tensors"][key]["chunks"][0]
    flip_at(directory / chunk["file"], chunk["start"] + chunk["values"])


def flip_at(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)
