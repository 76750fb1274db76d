"""The earlier paths of modules whose names users have stored.

A pickle names the module of each class and function in it, and so does a LightningCLI config. Checkpoints hold such
pickles as hyperparameters. Ordinary files are opened by `torch.load`, and configs by jsonargparse, with no call to this
package, so the old paths are entered in `sys.modules`, where every reader looks.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

_MOVED = {
    # Release 0.1.0
    "lightning_shard.state.resharding": "lightning_shard.reshard.moves",
    # Release 0.2.0
    "lightning_shard.nn.keyed.modules": "lightning_shard.keyed.modules",
    "lightning_shard.nn.quantized.weight": "lightning_shard.serving.quantized_weight",
    "lightning_shard.scores.functions": "lightning_shard.scoring.functions",
    "lightning_shard.store.keyed.policy": "lightning_shard.keyed.policy",
}


def register_old_paths() -> None:
    for old_path, new_path in _MOVED.items():
        sys.modules[old_path] = importlib.import_module(new_path)
        # If a pickle is the first to import this package, Python then asks for the module's parent, which has gone too.
        old_package = old_path.rpartition(".")[0]
        sys.modules.setdefault(old_package, ModuleType(old_package))
