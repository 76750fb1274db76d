"""`--init-args`: a model's arguments, from YAML."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable

import yaml

from lightning_shard.plan import typed_yaml
from lightning_shard.plan.messages import shown
from lightning_shard.plan.typed_values import FLAGS, whole_number
from lightning_shard.plan.typed_yaml import Unquoted

# 40.000 counts as an integer, so that `whole_number` refuses it as ambiguous.
_INTEGER = re.compile(r"[-+]?\d[\d_]*|[-+]?[1-9]\d{0,2}(,\d{3})+|[-+]?\d+[eE]\+?\d{1,2}|[-+]?[1-9]\d{0,2}\.000")
_REAL = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_YAML_NUMBER = re.compile(r"[-+]?(0x[\da-fA-F]+|0b[01]+|\.(inf|Inf|INF))|\.(nan|NaN|NAN)")


def parse_init_args(text: str, build: Callable[..., object]) -> dict[str, object]:
    """An argument that `build` declares as a str, an int or a float is read as that, and any other by its spelling."""
    given = typed_yaml.load(text)
    if typed_yaml.is_empty(given):
        return {}
    if not isinstance(given, dict):
        raise ValueError(f"Expected names and values, such as '{{width: 64}}', not {shown(text)}.")
    declared = {name: _declared_type(parameter) for name, parameter in inspect.signature(build).parameters.items()}
    return {str(name): _python_value(name, value, declared.get(name)) for name, value in given.items()}


def _declared_type(parameter: inspect.Parameter) -> str | None:
    """The name of the type in the parameter's annotation, or else of its default's type."""
    annotation = parameter.annotation
    if annotation is parameter.empty:
        if type(parameter.default) is int:
            return None  # a default such as `dropout=0` may stand for a float
        annotation = type(parameter.default)
    if isinstance(annotation, type):
        return annotation.__name__
    return str(annotation).removesuffix(" | None")


def _python_value(what: str, value: object, declared: str | None = None) -> object:
    if isinstance(value, list):
        return [_python_value(what, item) for item in value]
    if isinstance(value, dict):
        return {_python_key(key): _python_value(f"{what}.{key}", item) for key, item in value.items()}
    if typed_yaml.is_empty(value):
        return None
    if isinstance(value, Unquoted):
        return _scalar(what, str(value), declared)
    return value


def _scalar(what: str, text: str, declared: str | None) -> object:
    if declared == "str":
        return text
    if declared == "float" and _REAL.fullmatch(text):
        return float(text.replace("_", ""))
    if _YAML_NUMBER.fullmatch(text):
        return yaml.safe_load(text)
    if _INTEGER.fullmatch(text) or (declared == "int" and text[0].isdigit()):
        return whole_number(what, text, None, 2**64)
    if _REAL.fullmatch(text):
        return float(text.replace("_", ""))
    return FLAGS.get(text.lower(), text)


def _python_key(key: object) -> object:
    if not isinstance(key, Unquoted):
        return key
    return int(key) if re.fullmatch(r"0|-?[1-9]\d*", key) else str(key)
