"""What `lightning-shard inspect` prints of a checkpoint directory."""

from __future__ import annotations

from contextlib import closing

from lightning_shard.checkpoint import contents, files
from lightning_shard.checkpoint.files import Location, StorageOptions
from lightning_shard.checkpoint.reader import Reader
from lightning_shard.plan.sizes import format_size

_NO_PLAN = "This release cannot read the saved plan. A resumed run makes a new one."


def describe(directory: Location, verify: bool = False, storage_options: StorageOptions = None) -> str:
    with closing(Reader(directory, storage_options=storage_options)) as reader:
        manifest = reader.manifest
        lines = [
            f"Checkpoint {reader.directory}, format {manifest['format']}",
            f"Step {manifest['global_step']}, epoch {manifest['epoch']}, world size {manifest['world_size']}",
            f"Size {format_size(sum(manifest['files'].values()))}",
            "",
            *_table_lines(reader),
            "",
            str(contents.saved_plan(reader) or _NO_PLAN),
        ]
        if verify:
            with files.progress(reader.item_bytes, "Verifying") as bar:
                count = reader.verify(bar.update)
            lines += ["", f"Verified: all {count} items match their checksums."]
    return "\n".join(lines)


def _table_lines(reader: Reader) -> list[str]:
    """Each table goes by the name that `export --table` takes."""
    tables = {}
    for key in reader.manifest["tables"]:
        tables[key.removeprefix("state_dict.").removesuffix(".weight")] = reader.tensor(key)
    width = max(map(len, tables), default=0)
    return [
        f"{name:<{width}}  {table.shape[0]:,} × {table.shape[1]:,}  {table.dtype}" for name, table in tables.items()
    ]
