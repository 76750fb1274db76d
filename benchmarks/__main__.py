"""`python -m benchmarks [NAME ...]`. Run nothing else meanwhile."""

import argparse
import importlib
import sys

NAMES = [
    "steps",
    "variations",
    "phases",
    "overhead",
    "kernels",
    "scaling",
    "wire",
    "plans",
    "planner",
    "checkpoints",
    "warm_start",
    "changes",
    "resharding",
    "ranks",
    "many_ranks",
    "whole_table",
    "scoring",
    "large_model",
    "keyed",
    "table_stats",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)} (default: all)")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"unknown benchmark {unknown.pop()!r}; choose from {', '.join(NAMES)}")
    sys.stdout.reconfigure(line_buffering=True)
    for name in names:
        print(f"\n== {name}")
        importlib.import_module(f"benchmarks.{name}").run()
