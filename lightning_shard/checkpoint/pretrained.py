"""The transformers models inside a module, and what a checkpoint notes of them. Transformers is never imported."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any, TypedDict

from torch import nn

PRETRAINED = "lightning_shard.pretrained"  # an entry of the checkpoint dict: a `Description` by each model's name
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"


class Description(TypedDict):
    """What a Hugging Face folder needs beside the weights."""

    files: dict[str, str]  # the text of each, by its name
    tied: list[str]  # the keys that `from_pretrained` ties to others by itself


def pretrained_models(module: nn.Module) -> dict[str, Any]:
    """The outermost ones, by their names."""
    models: dict[str, Any] = {}
    for name, child in module.named_modules():
        is_inner = any(name.startswith(prefix_of(outer)) for outer in models)
        # The class is asked, since a wrapper such as `torch.compile`'s passes attributes on.
        if not is_inner and hasattr(type(child), "base_model_prefix") and hasattr(child, "config"):
            models[name] = child
    return models


def prefix_of(module_name: str) -> str:
    """What the module's keys begin with."""
    return f"{module_name}." if module_name else ""


def pretrained_entry(module: nn.Module) -> dict[str, dict[str, Description]]:
    """To add to the checkpoint dict. It is empty for a module without such models."""
    descriptions = {name: _describe(model) for name, model in pretrained_models(module).items()}
    return {PRETRAINED: descriptions} if descriptions else {}


def _describe(model: Any) -> Description:
    files = {}
    with suppress(Exception):  # a config may hold anything, and must not cost a run its checkpoint
        config = json.loads(model.config.to_json_string())
        # As `save_pretrained` does. Sharding gives the model a subclass, which transformers would not know.
        config["architectures"] = [_own_class_name(model)]
        config["dtype"] = str(model.dtype).removeprefix("torch.")
        files[CONFIG] = json.dumps(config, indent=2, sort_keys=True) + "\n"
        if model.can_generate():
            files[GENERATION_CONFIG] = model.generation_config.to_json_string()

    parameters = dict(model.named_parameters(remove_duplicate=False))
    declared = getattr(model, "all_tied_weights_keys", {})
    tied = [key for key, source in declared.items() if key in parameters and parameters[key] is parameters.get(source)]
    return {"files": files, "tied": tied}


def _own_class_name(model: nn.Module) -> str:
    classes = [kind for kind in type(model).__mro__ if not kind.__module__.startswith(("torch.", "lightning_shard."))]
    return classes[0].__name__.removeprefix("FSDP")
