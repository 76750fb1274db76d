"""`lightning-shard plan`."""

from __future__ import annotations

import argparse
import logging
import pkgutil
import sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import LightningModule

from lightning_shard.comm.channel import Channel
from lightning_shard.nn.model import ShardedModel
from lightning_shard.optim.adapter import OptimizerAdapter
from lightning_shard.optim.in_backward import with_leaves_of
from lightning_shard.phase import Phase, Phases
from lightning_shard.plan.options import KERNELS, parse_tables
from lightning_shard.plan.picture import render_html, render_svg
from lightning_shard.plan.plan import ShardingPlan
from lightning_shard.plan.planner import make_plan
from lightning_shard.plan.sizes import parse_size
from lightning_shard.plan.specs import Cluster, UpdateSpec
from lightning_shard.plan.table_list import read_tables
from lightning_shard.reshard import planning
from lightning_shard.trainer.packages import package_of
from lightning_shard.trainer.patches import deferring_tables, recording_initializers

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


def add_command(commands: Any) -> None:
    plan = commands.add_parser("plan", help="plan for any cluster, without allocating a table")
    source = plan.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", metavar="CLASS_PATH", help="a LightningModule, such as my_package.models.Ranker")
    source.add_argument("--tables", metavar="FILE", type=Path, help="a YAML list of tables with name, rows and cols")
    plan.add_argument("--init-args", metavar="YAML", default="{}", help="the model's arguments, such as '{width: 64}'")
    plan.add_argument("--options", metavar="YAML", default="{}", help="the strategy's `tables`, for --model")
    plan.add_argument("--ranks", type=int, required=True, help="ranks over all hosts")
    plan.add_argument("--hosts", type=int, default=1, help="hosts (default: 1)")
    plan.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="(default: cpu)")
    plan.add_argument("--memory", help="of each rank's device, such as 8GiB (default: no limit)")
    plan.add_argument("--kernel", choices=KERNELS, default="auto", help="(default: auto)")
    plan.add_argument("--optimizer", choices=list(_UPDATES), help="(default: the model's own, or adagrad)")
    plan.add_argument("--batch-size", type=int, default=Cluster.batch_size, help="samples a rank (default: 1024)")
    plan.add_argument("--json", metavar="FILE", type=Path, help="write the plan, for the strategy's `plan=`")
    plan.add_argument("--picture", metavar="FILE", type=Path, help="draw which rank holds what, as .svg or .html")
    plan.set_defaults(run=_plan)


def _plan(args: argparse.Namespace) -> None:
    if min(args.ranks, args.hosts, args.batch_size) < 1 or args.ranks % args.hosts:
        raise ValueError("--ranks, --hosts and --batch-size must be above 0, and --ranks a multiple of --hosts.")
    if args.picture and args.picture.suffix.lower() not in _PICTURES:
        raise ValueError(f"--picture must end in .svg or .html, not {args.picture.name!r}.")
    cluster = Cluster(
        world_size=args.ranks,
        ranks_per_host=args.ranks // args.hosts,
        device=args.device,
        memory=None if args.memory is None else parse_size(args.memory),
        batch_size=args.batch_size,
        kernel=args.kernel,
    )
    if args.model:
        plan = _plan_model(args, cluster)
    else:
        specs, options = read_tables(args.tables, _UPDATES[args.optimizer or "adagrad"])
        plan = make_plan(specs, cluster, options)
    print(plan)
    if args.json:
        plan.save(args.json)
    if args.picture:
        args.picture.write_text(_PICTURES[args.picture.suffix.lower()](plan), encoding="utf-8")


def _plan_model(args: argparse.Namespace, cluster: Cluster) -> ShardingPlan:
    model = _build_model(args.model, yaml.safe_load(args.init_args))
    channel = Channel(0, 1, torch.device("cpu"), timedelta(0))
    with recording_initializers():
        sharded = ShardedModel.attach(model, channel, Phases())
    planning.assign_options(sharded, planning.Settings(tables=parse_tables(yaml.safe_load(args.options))))
    adapters = []
    if args.optimizer is None:
        package = package_of(model)
        logging.getLogger(f"{package.name}.utilities.rank_zero").setLevel(logging.WARNING)  # the Trainer's banner
        model.trainer = package.get("Trainer")(accelerator="cpu", devices=1, max_steps=1, barebones=True)
        model.trainer.strategy.connect(model)
        try:
            with sharded.engine.phases.entering(Phase.BUILDING_OPTIMIZERS):
                optimizers, _ = package.get("core.optimizer._init_optimizers_and_lr_schedulers")(model)
        except Exception as error:
            raise ValueError(f"The model's optimizers cannot be built here ({error}). Give --optimizer.") from error
        adapters = [OptimizerAdapter(leaf, channel, False, ()) for leaf in with_leaves_of(optimizers, sharded)]
    specs = planning.table_specs(sharded, adapters)
    if args.optimizer is not None:
        specs = [replace(spec, update=_UPDATES[args.optimizer]) for spec in specs]
    options = {name: table.options for name, table in sharded.tables.items()}
    return make_plan(specs, planning.with_dense_model(cluster, model, adapters), options, unsharded=sharded.unsharded)


def _build_model(class_path: str, init_args: Any) -> LightningModule:
    sys.path.insert(0, str(Path.cwd()))
    try:
        with deferring_tables():
            model = pkgutil.resolve_name(class_path)(**init_args)
            if not isinstance(model, package_of(model).get("LightningModule")):
                raise TypeError("it is not a LightningModule")
            model.configure_model()
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(f"Cannot build {class_path}: {error}. Check --model and --init-args.") from error
    return model
