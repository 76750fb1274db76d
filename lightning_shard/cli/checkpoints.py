"""The commands that read checkpoints."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from lightning_shard.checkpoint import export


def add_commands(commands: Any) -> None:
    inspect = commands.add_parser("inspect", help="show a checkpoint's tables, plan, step and size")
    inspect.add_argument("directory", type=Path)
    inspect.add_argument("--verify", action="store_true", help="read all the data and check its checksums")
    inspect.set_defaults(run=lambda args: print(export.describe(args.directory, args.verify)))

    consolidate = commands.add_parser("consolidate", help="write a checkpoint directory as one ordinary file")
    consolidate.add_argument("directory", type=Path)
    consolidate.add_argument("file", type=Path, help="a .ckpt, or a .safetensors for the weights alone")
    consolidate.add_argument("--trust", action="store_true", help="allow objects whose loading can run code")
    consolidate.set_defaults(run=_consolidate)


def _consolidate(args: argparse.Namespace) -> None:
    export.consolidate(args.directory, args.file, weights_only=not args.trust)
    print(f"Wrote {args.file}")
