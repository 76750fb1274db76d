"""The `lightning-shard` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import yaml

from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.cli import checkpoints, plan


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="lightning-shard", description="Plan, inspect and export sharded tables.")
    commands = parser.add_subparsers(dest="command", required=True)
    plan.add_command(commands)
    checkpoints.add_commands(commands)
    args = parser.parse_args(arguments)
    try:
        args.run(args)
    except (ValueError, OSError, ImportError, CheckpointError, yaml.YAMLError) as error:
        # The library's errors name Python arguments, and here the user needs the flags.
        message = str(error).replace("pass weights_only=False", "pass --trust")
        message = message.replace("pass tables=[...]", "pass --table for each")
        message = message.replace("pass max_shard_size='5GB'", "pass --max-shard-size 5GB")
        message = message.replace("pass module=NAME", "pass --module NAME")
        sys.exit(f"lightning-shard {args.command}: {message}")
