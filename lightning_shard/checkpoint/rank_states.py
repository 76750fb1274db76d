"""What each rank saves for itself: the positions of its loaders, and the states of its random-number generators."""

from __future__ import annotations

from typing import Any

from lightning_shard.checkpoint import contents
from lightning_shard.checkpoint.files import LOADERS_BY_RANK, Saved
from lightning_shard.checkpoint.generators import GENERATORS

# A file has a list by rank under each of these keys. A directory has an object for each rank, such as "loaders.3".
_OBJECT_NAMES = {LOADERS_BY_RANK: "loaders", GENERATORS: "generators"}


def add_to_file(checkpoint: dict[str, Any], loaders: list[object], generators: list[object]) -> None:
    """Put the ranks' states into the dict of an ordinary checkpoint file."""
    if generators and all(generators):
        checkpoint[GENERATORS] = generators
    if any(loaders):
        checkpoint[LOADERS_BY_RANK] = loaders
        if len(loaders) == 1:  # where a Trainer with another strategy looks for them
            contents.fit_loop_state(checkpoint)[contents.LOADERS] = loaders[0]


class RankStates:
    """One kind of them, from a directory or a file. A directory's are read only when they are asked for."""

    def __init__(self, saved: Saved, key: str, weights_only: bool | None) -> None:
        """`key` is `LOADERS_BY_RANK` or `GENERATORS`. That entry is taken out of the checkpoint dict."""
        self._reader = saved.reader
        self._name = _OBJECT_NAMES[key]
        self._weights_only = weights_only
        self._in_file = saved.contents.pop(key, ())

    @property
    def world_size(self) -> int:
        """The count of ranks that they were saved on, or 0 if the checkpoint has none."""
        if self._reader is None:
            return len(self._in_file)
        manifest = self._reader.manifest
        if any(name.startswith(f"{self._name}.") for name in manifest["objects"]):
            return manifest["world_size"]
        return 0

    def of_rank(self, rank: int) -> Any:
        """None if that rank had nothing to save."""
        if self._reader is None:
            return self._in_file[rank]
        name = f"{self._name}.{rank}"
        if name not in self._reader.manifest["objects"]:
            return None
        return self._reader.load_object(name, self._weights_only)

    def of_all_ranks(self) -> list[object]:
        return [self.of_rank(rank) for rank in range(self.world_size)]
