"""What `lightning-shard inspect` prints of a checkpoint directory or a file of changes."""

from __future__ import annotations

import os
from contextlib import closing

from lightning_shard.checkpoint import contents, files
from lightning_shard.checkpoint.files import Location, StorageOptions
from lightning_shard.checkpoint.reader import Reader
from lightning_shard.plan.sizes import format_size
from lightning_shard.serving.changes_file import ROWS, read_changes

_NO_PLAN = "This release cannot read the saved plan. A resumed run makes a new one."


def describe(directory: Location, verify: bool = False, storage_options: StorageOptions = None) -> str:
    if os.fspath(directory).endswith(".safetensors") and not files.is_directory(directory, storage_options):
        return _describe_changes(directory, storage_options)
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


def _describe_changes(file: Location, storage_options: StorageOptions) -> str:
    """Reading it always verifies its checksum."""
    index, stored = read_changes(file, storage_options)
    changed = {key: entry for key, entry in index["tensors"].items() if entry["stored_as"] is not None}
    lines = [f"Changes {file}, format {index['format']}", f"{len(changed)} of {len(index['tensors'])} tensors change"]
    width = max(map(len, changed), default=0)
    for key, entry in changed.items():
        height = entry["shape"][0] if entry["shape"] else 1
        rows = stored[entry["stored_as"] + ROWS]
        kind = rows.dtype if entry["bits"] is None else f"int{entry['bits']}"
        lines.append(f"{key:<{width}}  {len(rows):,} of {height:,} rows  {kind}")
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
