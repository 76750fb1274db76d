"""`lightning-shard plan`."""

from __future__ import annotations

import argparse
import logging
import pkgutil
import sys
from dataclasses import replace
from pathlib import Path

from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard.cli.init_args import parse_init_args
from lightning_shard.comm.channel import Channel
from lightning_shard.comm.mesh import Mesh
from lightning_shard.fsdp.choice import choose_blocks
from lightning_shard.kinds import KINDS, deferring_tables
from lightning_shard.nn.model import ShardedModel
from lightning_shard.nn.patching import recording_initializers
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.in_backward import with_leaves_of
from lightning_shard.phase import Phases
from lightning_shard.plan.limits import MOST_COLS, MOST_COUNT, MOST_PLANNED_RANKS, MOST_ROWS, check_size
from lightning_shard.plan.messages import brief, errors_about
from lightning_shard.plan.options import KERNELS
from lightning_shard.plan.picture import render_html, render_svg
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.planner import make_plan
from lightning_shard.plan.sizes import parse_size
from lightning_shard.plan.specs import Cluster, UpdateSpec
from lightning_shard.plan.table_list import parse_options, read_tables
from lightning_shard.plan.typed_values import whole_number
from lightning_shard.reshard import planning
from lightning_shard.trainer.packages import package_of
from lightning_shard.weight.showing import LazyOptimizerState

_UPDATES = {
    "none": UpdateSpec(),
    "sgd": UpdateSpec(rule="sgd"),
    "sgd_momentum": UpdateSpec(rule="dense", state_per_element=1),
    "adagrad": UpdateSpec(rule="adagrad", state_per_element=1),
    "row_wise_adagrad": UpdateSpec(rule="row_wise_adagrad", state_per_row=1),
    "adam": UpdateSpec(rule="dense", state_per_element=2),
    "sparse_adam": UpdateSpec(rule="adam", state_per_element=2),
}
_PICTURES = {".svg": render_svg, ".html": render_html}


def add_command(commands: argparse._SubParsersAction) -> None:
    plan = commands.add_parser("plan", help="plan for any cluster, without allocating a table")
    source = plan.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", metavar="CLASS_PATH", help="a LightningModule, such as my_package.models.Ranker")
    source.add_argument("--tables", metavar="FILE", type=Path, help="a YAML list of tables with name, rows and cols")
    plan.add_argument("--init-args", metavar="YAML", help="the model's arguments, such as '{width: 64}'")
    plan.add_argument("--options", metavar="YAML", help="the strategy's `tables`, for --model")
    plan.add_argument(
        "--shard-dense", nargs="*", metavar="BLOCK", help="the strategy's `shard_dense`: alone, or with names or globs"
    )
    plan.add_argument("--ranks", required=True, help="ranks over all hosts")
    plan.add_argument("--hosts", default=1, help="hosts (default: 1)")
    plan.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="(default: cpu)")
    plan.add_argument("--memory", help="of each rank's device, such as 8GiB (default: no limit)")
    plan.add_argument("--kernel", choices=KERNELS, default="auto", help="(default: auto)")
    plan.add_argument(
        "--optimizer", type=_optimizer, choices=list(_UPDATES), help="(default: the model's own, or adagrad)"
    )
    plan.add_argument("--batch-size", default=Cluster.batch_size, help="samples a rank (default: 1024)")
    plan.add_argument("--json", metavar="FILE", type=Path, help="write the plan, for the strategy's `plan=`")
    plan.add_argument("--picture", metavar="FILE", type=Path, help="draw which rank holds what, as .svg or .html")
    plan.set_defaults(run=_plan)


def _optimizer(typed: str) -> str:
    """A class's name, such as RowWiseAdagrad or AdamW, stands for its choice."""
    choices = {name.replace("_", ""): name for name in _UPDATES} | {"adamw": "adam"}
    return choices.get(typed.lower().replace("_", "").replace("-", ""), typed)


def _plan(args: argparse.Namespace) -> None:
    _check_files(args)
    cluster = _cluster(args)
    if args.model is not None:
        plan = _plan_model(args, cluster)
    else:
        specs, options = read_tables(args.tables, _UPDATES[args.optimizer or "adagrad"])
        plan = make_plan(specs, cluster, options)
    print(plan)
    if args.json:
        plan.save(args.json)
    if args.picture:
        render = _PICTURES[args.picture.suffix.lower()]
        args.picture.write_text(render(plan), encoding="utf-8")


def _cluster(args: argparse.Namespace) -> Cluster:
    ranks = whole_number("--ranks", args.ranks, 1, MOST_PLANNED_RANKS)
    hosts = whole_number("--hosts", args.hosts, 1, MOST_PLANNED_RANKS)
    if ranks % hosts:
        raise ValueError(f"--ranks counts the ranks of all hosts, so it must be a multiple of --hosts, not {ranks}.")
    memory = None
    if args.memory is not None:
        with errors_about("--memory"):
            memory = parse_size(args.memory)
    return Cluster(
        world_size=ranks,
        ranks_per_host=ranks // hosts,
        device=args.device,
        memory=memory,
        batch_size=whole_number("--batch-size", args.batch_size, 1, MOST_COUNT),
        kernel=args.kernel,
    )


def _check_files(args: argparse.Namespace) -> None:
    if args.picture and args.picture.suffix.lower() not in _PICTURES:
        raise ValueError(f"--picture must end in .svg or .html, not {args.picture.name!r}.")
    if args.tables and {args.init_args, args.options} - {None, "{}"}:
        raise ValueError("--init-args and --options are for --model. With --tables, put the options in the file.")
    if args.tables and args.shard_dense is not None:
        raise ValueError("--shard-dense is for --model. A list of tables has no dense part.")
    files = [file.resolve() for file in (args.tables, args.json, args.picture) if file]
    if len(set(files)) < len(files):
        raise ValueError("--tables, --json and --picture must be different files, or one would overwrite another.")


def _plan_model(args: argparse.Namespace, cluster: Cluster) -> ShardingPlan:
    with errors_about("--options"):
        tables = parse_options(args.options or "")
    model = _build_model(args.model, args.init_args or "")
    channel = Channel(Mesh())
    with recording_initializers():
        sharded = ShardedModel.attach(model, KINDS, channel, Phases())
    planning.assign_options(sharded, planning.Settings(tables=tables))
    adapters = []
    if args.optimizer is None:
        optimizers = with_leaves_of(_build_optimizers(model), sharded)
        adapters = [OptimizerAdapter(optimizer, channel, False, ()) for optimizer in optimizers]
    specs = planning.table_specs(sharded, adapters)
    for spec in specs:
        with errors_about(f"Table {spec.name!r}"):
            rows = whole_number("rows", spec.rows, 1, MOST_ROWS)
            cols = whole_number("cols", spec.cols, 1, MOST_COLS)
            check_size(rows, cols)
    if args.optimizer is not None:
        specs = [replace(spec, update=_UPDATES[args.optimizer]) for spec in specs]
    options = {name: table.options for name, table in sharded.tables.items()}
    blocks = _blocks(model, sharded, args, cluster)
    cluster = planning.with_dense_model(cluster, model, adapters, blocks)
    if blocks:
        options = planning.spreading_large_tables(specs, options)
    return make_plan(specs, cluster, options, unsharded=sharded.unsharded)


def _blocks(
    model: LightningModule, sharded: ShardedModel, args: argparse.Namespace, cluster: Cluster
) -> list[list[Tensor]]:
    """The parameters that `shard_dense` would put in each block."""
    if args.shard_dense is None or cluster.world_size == 1:
        return []
    taken: set[Tensor] = {table.weight for table in sharded.tables.values()}
    chosen = choose_blocks(model, tuple(args.shard_dense) or True, taken)
    blocks: list[list[Tensor]] = []
    for module in reversed(list(model.modules())):  # an inner block keeps its parameters
        if module in chosen:
            blocks.append(
                [parameter for parameter in module.parameters() if parameter.dim() and parameter not in taken]
            )
            taken.update(blocks[-1])
    return blocks


def _build_optimizers(model: LightningModule) -> list[Optimizer]:
    """Call `configure_optimizers`, which may use `self.trainer`, without allocating state for any table."""
    package = package_of(model)
    logging.getLogger(f"{package.name}.utilities.rank_zero").setLevel(logging.WARNING)  # hides the Trainer's banner
    model.trainer = package.get("Trainer")(accelerator="cpu", devices=1, max_steps=1, barebones=True)
    model.trainer.strategy.connect(model)
    try:
        with LazyOptimizerState():
            optimizers, _ = package.get("core.optimizer._init_optimizers_and_lr_schedulers")(model)
    except Exception as error:
        raise ValueError(f"The model's optimizers cannot be built here ({error}). Give --optimizer.") from error
    return optimizers


def _build_model(class_path: str, init_args: str) -> LightningModule:
    sys.path.insert(0, str(Path.cwd()))
    try:
        with deferring_tables(draws=False):
            build = pkgutil.resolve_name(class_path)
            with errors_about("--init-args"):
                arguments = parse_init_args(init_args, build)
            model = build(**arguments)
            if not isinstance(model, package_of(model).get("LightningModule")):
                raise TypeError("it is not a LightningModule")
            model.configure_model()
    except Exception as error:  # the user's code can raise anything for a wrong argument
        why = brief(error).removesuffix(".") or type(error).__name__
        raise ValueError(f"Cannot build {class_path}: {why}. Check --model and --init-args.") from error
    return model
