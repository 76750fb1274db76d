"""The commands that read checkpoints. Their paths stay text, since `Path` would spoil a URL."""

from __future__ import annotations

import argparse
import json

from lightning_shard.serving import changes_file, export, summary, tables
from lightning_shard.serving.packed_rows import BITS

_SOURCE = "a checkpoint directory or file, at a path or an fsspec URL"


def add_commands(commands: argparse._SubParsersAction) -> None:
    inspect = commands.add_parser("inspect", help="show a checkpoint's tables, plan, step and size, or changed rows")
    inspect.add_argument("directory", help="a path or an fsspec URL")
    inspect.add_argument("--verify", action="store_true", help="read all the data and check its checksums")
    inspect.set_defaults(run=_inspect)

    consolidate = commands.add_parser("consolidate", help="write a checkpoint as one file, or as a Hugging Face folder")
    consolidate.add_argument("directory", help=_SOURCE)
    consolidate.add_argument("file", help="a .ckpt, a .safetensors for the weights alone, or a folder")
    consolidate.add_argument("--quantize", choices=list(BITS), help="write the weights alone, for load_quantized")
    consolidate.add_argument("--table", action="append", metavar="NAME", help="a table to quantize (default: all)")
    consolidate.add_argument("--max-shard-size", metavar="SIZE", help="write a folder, in pieces such as 5GB")
    consolidate.add_argument("--module", metavar="NAME", help="the folder's module (default: the transformers model)")
    consolidate.set_defaults(run=_consolidate)

    one_table = commands.add_parser("export", help="write one table as a NumPy file")
    one_table.add_argument("checkpoint", help=_SOURCE)
    one_table.add_argument("file", help="NAME.npy. A keyed table's keys go to NAME.keys.npy")
    one_table.add_argument("--table", required=True, metavar="NAME", help="its name in the module")
    one_table.add_argument("--max-idle-steps", type=int, metavar="N", help="replaces a keyed table's saved one")
    one_table.set_defaults(run=_export)

    changes = commands.add_parser("changes", help="write what differs between two checkpoints, for apply_changes")
    changes.add_argument("before", help=f"the weights that the server has: {_SOURCE}")
    changes.add_argument("after", help="a later checkpoint")
    changes.add_argument("file", help="NAME.safetensors")
    changes.add_argument("--quantize", choices=list(BITS), help="for a module from load_quantized")
    changes.add_argument("--table", action="append", metavar="NAME", help="a table to quantize (default: all)")
    changes.set_defaults(run=_changes)

    for command in (inspect, consolidate, one_table, changes):
        command.add_argument(
            "--storage-options",
            type=_json_object,
            metavar="JSON",
            help='for fsspec, such as \'{"profile": "training"}\'',
        )
    for command in (consolidate, one_table, changes):
        command.add_argument(
            "--target-options", type=_json_object, metavar="JSON", help="the same for the file, if it needs others"
        )
        command.add_argument("--trust", action="store_true", help="allow objects whose loading can run code")


def _json_object(text: str) -> dict[str, object]:
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):  # the text is not repeated, as it may hold a secret
        raise argparse.ArgumentTypeError('needs a JSON object, such as \'{"profile": "training"}\'')
    return options


def _inspect(args: argparse.Namespace) -> None:
    print(summary.describe(args.directory, args.verify, args.storage_options))


def _consolidate(args: argparse.Namespace) -> None:
    export.consolidate(
        args.directory,
        args.file,
        args.quantize,
        tables=args.table,
        max_shard_size=args.max_shard_size,
        module=args.module,
        weights_only=not args.trust,
        storage_options=args.storage_options,
        target_options=args.target_options,
    )
    print(f"Wrote {args.file}")


def _changes(args: argparse.Namespace) -> None:
    changes_file.export_changes(
        args.before,
        args.after,
        args.file,
        args.quantize,
        tables=args.table,
        weights_only=not args.trust,
        storage_options=args.storage_options,
        target_options=args.target_options,
    )
    print(f"Wrote {args.file}")


def _export(args: argparse.Namespace) -> None:
    written = tables.export_table(
        args.checkpoint,
        args.table,
        args.file,
        max_idle_steps=args.max_idle_steps,
        weights_only=not args.trust,
        storage_options=args.storage_options,
        target_options=args.target_options,
    )
    for file in written:
        print(f"Wrote {file}")
