"""How the tensors of a Hugging Face folder differ from those of the module that is started from it.

The folder's names are those of a model somewhere inside the module. And transformers stores some tensors in parts or
under older names. The common forms are undone here, and `check_complete` reports the others.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from lightning_shard.checkpoint.mismatches import shape_of
from lightning_shard.checkpoint.pretrained import prefix_of, pretrained_models
from lightning_shard.checkpoint.safetensors_reader import Safetensor
from lightning_shard.checkpoint.warm_renaming import Renames, first_few, is_left_out, module_of, rule_for

# The ending of a stored key, and that of the model's tensor which it is, or is a part of.
_STORED_FORMS = {
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"(?<=\.)shard_(?P<part>\d+)\.weight$": "weight",
    r"experts\.(?P<expert>\d+)\.(?P<part>gate|up)_proj\.weight$": "experts.gate_up_proj",
    r"experts\.(?P<expert>\d+)\.down_proj\.weight$": "experts.down_proj",
}
_PART_NUMBERS = {"gate": 0, "up": 1}

_Parts = dict[tuple[int, int], Safetensor]  # by the number of the expert, and of the part within it


def in_model_form(
    state: Mapping[str, Safetensor], model_state: Mapping[str, object], rename: Renames
) -> dict[str, Safetensor]:
    """`state` with its parts joined, unless the model has them apart too. Nothing is read."""
    result = dict(state)
    for pattern, ending in _STORED_FORMS.items():
        if any(re.search(pattern, key) for key in model_state):
            continue
        wholes: dict[str, _Parts] = {}
        for key in state:
            match = re.search(pattern, key)
            if match is not None and not is_left_out(key, rename):
                fields = {"expert": "0", "part": "0"} | match.groupdict()
                place = int(fields["expert"]), int(_PART_NUMBERS.get(fields["part"], fields["part"]))
                wholes.setdefault(key[: match.start()] + ending, {})[place] = result.pop(key)
        for key, parts in wholes.items():
            if key in result:
                raise ValueError(f"The folder holds '{key}' twice, also as {first_few(x.key for x in parts.values())}.")
            result[key] = _joined(key, parts, is_stacked="expert" in pattern)
            if not is_left_out(key, rename):
                _check_joined(result[key], model_state)
    return result


def _joined(key: str, parts: _Parts, is_stacked: bool) -> Safetensor:
    """Each expert's parts lie end to end. With `is_stacked`, the experts make a new first dimension."""
    first = next(iter(parts.values()))
    experts, parts_each = (1 + max(numbers) for numbers in zip(*parts, strict=True))
    chunks = []
    heights = [0] * experts
    for (expert, _), part in sorted(parts.items()):
        (chunk,) = part.chunks
        chunk = replace(chunk, offset=(heights[expert], *chunk.offset[1:]))
        heights[expert] += chunk.shape[0]
        if is_stacked:
            chunk = replace(chunk, offset=(expert, *chunk.offset), shape=(1, *chunk.shape))
        chunks.append(chunk)

    kinds = {(part.shape[1:], part.dtype) for part in parts.values()}
    if len(parts) != experts * parts_each or len(kinds) > 1 or len(set(heights)) > 1:
        raise ValueError(
            f"The parts of '{key}', such as '{first.key}', do not make one tensor: some are missing, or have another "
            "shape or dtype. Download or write the folder again."
        )
    shape = torch.Size((heights[0], *first.shape[1:]))
    if is_stacked:
        shape = torch.Size((experts, *shape))
    return Safetensor(None, key, shape, first.dtype, tuple(chunks))


def _check_joined(tensor: Safetensor, model_state: Mapping[str, object]) -> None:
    """Without its last parts, it would pass for a tensor that has since grown."""
    ending = tensor.key.split(".")[-2:]
    shapes = [shape_of(value) for key, value in model_state.items() if key.split(".")[-2:] == ending]
    if shapes and tensor.shape not in shapes:
        raise ValueError(
            f"The parts of '{tensor.key}' make the shape {tuple(tensor.shape)}, and the model has {shapes[0]}. "
            f"Some are missing, or the config differs. To skip it, pass rename={{{module_of(tensor.key)!r}: None}}."
        )


def names_in_model(
    saved_keys: Collection[str], model: nn.Module, model_state: Mapping[str, object], rename: Renames
) -> dict[str, str]:
    """The model's keys for those of the folder that `rename` does not name, in the module that has the most of them.

    A new name for "" says where to look for that module.
    """
    keys = [key for key in saved_keys if not rule_for(key, rename)]
    root = prefix_of(rename.get("") or "")
    # `torch.compile` adds a level to the names of the module that it wraps.
    model_keys = {key.replace("_orig_mod.", ""): key for key in model_state if key.startswith(root)}
    # The folder's model may have a head, or a vision tower, around the one that is trained here.
    bodies = {"model", *(inner.base_model_prefix for inner in pretrained_models(model).values())}
    spellings = [("", ""), ("model.language_model.", "model."), ("model.language_model.", "")]
    spellings += [(f"{body}.", "") for body in sorted(bodies)]

    endings: dict[str, list[tuple[str, str]]] = {}  # for each way to end a key, the modules before it and the keys
    for plain_key, model_key in model_keys.items():
        for dot in re.finditer(r"^|\.", plain_key):
            endings.setdefault(plain_key[dot.end() :], []).append((plain_key[: dot.start()], model_key))

    candidates: dict[str, dict[str, str]] = {"": {}}  # by module, the names under its best spelling
    for old, new in spellings:
        found: dict[str, dict[str, str]] = {}
        for key in keys:
            for module, model_key in endings.get(re.sub(f"^{re.escape(old)}", new, key), ()):
                found.setdefault(module, {})[key] = model_key
        for module, names in found.items():
            candidates[module] = max(candidates.get(module, {}), names, key=len)

    most = max(map(len, candidates.values()))
    best = {module: names for module, names in candidates.items() if len(names) == most}
    targets = {frozenset(id(model_state[key]) for key in names.values()) for names in best.values()}
    if len(targets) > 1 and "" not in best:
        places = sorted(best)
        raise ValueError(
            f"The folder's names fit several modules: {first_few(places)}. Choose one, as with "
            f"rename={{'': {places[0]!r}}}. A second WarmStart can fill another."
        )
    return next(iter(best.values()))


def check_sizes(model: nn.Module, loaded: Mapping[Tensor, Safetensor]) -> None:
    """In a transformers model, only a vocabulary may have grown. More rows elsewhere mean that the config differs."""
    for name, inner in pretrained_models(model).items():
        table_rows = {len(module.weight) for module in inner.modules() if isinstance(module, nn.Embedding)}
        for key, parameter in inner.named_parameters():
            stored = loaded.get(parameter)
            if stored is not None and stored.shape != parameter.shape and len(parameter) not in table_rows:
                raise ValueError(
                    f"'{prefix_of(name)}{key}' has shape {shape_of(parameter)} in the model and {shape_of(stored)} in "
                    "the folder. Build the model from the folder's config. To start this layer fresh, pass "
                    f"rename={{{module_of(stored.key)!r}: None}} to WarmStart."
                )


def check_complete(model: nn.Module, loaded: Collection[Tensor], unused: Sequence[str]) -> None:
    """Raise if a transformers model lacks weights while the folder has some to spare, which may be the same ones.

    With none to spare it warns, since layers may have been added. A new task's head and pooler start fresh in silence.
    """
    loaded = set(loaded)
    for name, inner in pretrained_models(model).items():
        if loaded.isdisjoint(inner.parameters()):  # another tower, which the folder is not for
            continue
        body = set(getattr(inner, inner.base_model_prefix, inner).parameters())
        missing = []
        for key, parameter in inner.named_parameters():
            is_needed = key.startswith("lm_head.") or (parameter in body and "pooler." not in key)
            if is_needed and parameter not in loaded:
                missing.append(prefix_of(name) + key)
        if missing and not unused:
            message = f"Nothing in the folder is loaded into {first_few(missing)}. Is the model built from its config?"
            warnings.warn(message, stacklevel=2)
        elif missing:
            raise ValueError(
                f"The folder has nothing for {first_few(missing)}, and the model nothing for {first_few(unused)}. "
                "If these are the same weights, map their names with `rename`, or load the folder with "
                "`from_pretrained` and write it with `save_pretrained(..., save_original_format=False)`. If not, skip "
                f"the folder's, as with rename={{{module_of(unused[0])!r}: None}}."
            )
