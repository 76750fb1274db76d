"""Criteo's click logs, shared out over the ranks and their loader workers."""

import glob
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import lightning as L
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from .criteo import Batch, generate, read_share


class Stream(IterableDataset):
    """Each worker of each rank is one reader. Readers may get different amounts: the strategy allows for that."""

    def __init__(self, read: Callable[[int, int], Iterator[Batch]], rank: int, world_size: int) -> None:
        self.read, self.rank, self.world_size = read, rank, world_size

    def __iter__(self) -> Iterator[Batch]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        return self.read(worker * self.world_size + self.rank, workers * self.world_size)


class Criteo(L.LightningDataModule):
    """Streams Criteo's files or, given none, generates rows of the same shape.

    Args:
        train: A file or a glob, such as "logs/day_*.gz".
        val: The same, for validation.
        batch_size: Rows a rank a step.
        workers: Loader processes a rank.
        generated_batches: Without files, the training batches to generate over all ranks. Validation gets a tenth.
    """

    def __init__(
        self,
        train: str | None = None,
        val: str | None = None,
        batch_size: int = 512,
        workers: int = 0,
        generated_batches: int = 400,
    ) -> None:
        super().__init__()
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
        self.train_files, self.val_files = find_files(train), find_files(val)
        self.batch_size, self.workers, self.generated_batches = batch_size, workers, generated_batches
        self.generated = not (train or val)

    def setup(self, stage: str) -> None:
        if self.generated:
            rank_zero_info("No --data.train or --data.val: using generated rows. The metrics say nothing about Criteo.")
        elif stage == "fit" and not self.train_files:
            raise ValueError("There is nothing to train on. Give --data.train as well as --data.val.")

    def train_dataloader(self) -> DataLoader:
        return self._loader(self.train_files, self.generated_batches, seed=0)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        if not (self.generated or self.val_files):
            return []
        return self._loader(self.val_files, max(1, self.generated_batches // 10), seed=1)

    def _loader(self, files: list[Path], batches: int, seed: int) -> DataLoader:
        if self.generated:
            read = partial(generate_share, batches, self.batch_size, seed)
        else:
            read = partial(read_share, files, self.batch_size)
        stream = Stream(read, self.trainer.global_rank, self.trainer.world_size)
        on_gpu = self.trainer.strategy.root_device.type == "cuda"
        return DataLoader(stream, batch_size=None, num_workers=self.workers, pin_memory=on_gpu)


def find_files(pattern: str | None) -> list[Path]:
    if not pattern:
        return []
    path = Path(pattern).expanduser()
    files = [path] if path.is_file() else sorted(filter(Path.is_file, map(Path, glob.glob(str(path)))))
    if not files:
        raise FileNotFoundError(f"No file matches {pattern!r}. Give a file, or a glob such as 'logs/day_*.gz'.")
    return files


def generate_share(batches: int, batch_size: int, seed: int, reader: int, readers: int) -> Iterator[Batch]:
    return (generate(batch_size, seed=(seed, index)) for index in range(reader, batches, readers))
