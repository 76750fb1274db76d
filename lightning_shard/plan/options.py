"""What a user may ask for one table, and how the keys of `tables=` find their tables."""

from __future__ import annotations

import ast
import difflib
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase

from lightning_shard.plan.messages import errors_about
from lightning_shard.plan.typed_values import as_float

SHARDINGS = ("auto", "table_wise", "row_wise", "column_wise", "table_row_wise", "grid", "data_parallel")
STORAGES = ("device", "host", "disk")
KERNELS = ("auto", "fbgemm", "numba", "torch", "triton")

# The torch.nn.init functions that treat every element alike, with their arguments. The others scale by the tensor's
# shape, and would see a block of rows instead of the table.
_INITIALIZERS = {
    "zeros": (),
    "ones": (),
    "constant": ("val",),
    "uniform": ("a", "b"),
    "normal": ("mean", "std"),
    "trunc_normal": ("mean", "std", "a", "b"),
}


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """How to place and train one table. The planner decides whatever is left unset.

    Args:
        sharding: One of auto, table_wise, row_wise, column_wise, table_row_wise, grid and data_parallel.
        ranks: The ranks that hold the table, in shard order. With sharding "auto", the ranks that it may use.
        storage: Where shards live: device, host (RAM) or disk. Unset, on the device unless the model would not fit.
        cache_load_factor: The share of an offloaded shard's rows that is cached on the device. Unset, 0.2.
        max_l1_cache_size: A cap on the cache of each offloaded shard, in MiB. Unset, no cap.
        ids_per_sample: How many ids a sample looks up on average, as a hint to the planner. Unset, 1.
        queries_per_sample: How many queries a sample scores against all rows, as in a full softmax, as a hint to the
            planner. Unset, none, or `ids_per_sample` if the table is tied to a Linear.
        sparse_updates: Whether Adam and AdamW update only the rows that a step used.
        init: How to fill a table that has no values yet: a function that fills a block of rows in place, or text
            that names a torch.nn.init function, such as "zeros" or "normal(std=0.01)".
        dtype: "bf16" stores a float32 table's rows at half size, and rounds their updates stochastically. Lookups,
            gradients and optimizer state stay float32. Unset, rows are stored in the model's dtype.
    """

    sharding: str = "auto"
    ranks: list[int] | None = None
    storage: str | None = None
    cache_load_factor: float | None = None
    max_l1_cache_size: float | None = None
    ids_per_sample: float | None = None
    sparse_updates: bool | None = None
    init: str | Callable | None = None
    queries_per_sample: float | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        self._set("sharding", choice("sharding", "auto" if self.sharding is None else self.sharding, SHARDINGS))
        if self.storage is not None:
            self._set("storage", choice("storage", self.storage, STORAGES))
        if self.ranks is not None:
            self._set("ranks", distinct_ranks(self.ranks))
        if self.cache_load_factor is not None:
            self._set("cache_load_factor", positive_number("cache_load_factor", self.cache_load_factor, 1))
        for name in ("max_l1_cache_size", "ids_per_sample", "queries_per_sample"):
            if (value := getattr(self, name)) is not None:
                self._set(name, positive_number(name, value, math.inf))
        if not isinstance(self.sparse_updates, bool | None):
            raise ValueError(f"sparse_updates must be true or false, not {self.sparse_updates!r}.")
        if self.init is not None and not callable(self.init):
            parse_init(self.init)
        if self.dtype is not None:
            self._set("dtype", half_dtype("dtype", self.dtype))
        self._refuse_contradictions()

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)  # the class is frozen

    def _refuse_contradictions(self) -> None:
        if self.sharding == "table_wise" and self.ranks and len(self.ranks) > 1:
            raise ValueError(
                f"A table_wise table lives on one rank, but ranks={self.ranks}. Name one rank, or use sharding='auto' "
                "to let the planner choose among them."
            )
        if self.sharding == "data_parallel" and self.storage in ("host", "disk"):
            raise ValueError(
                f"A data_parallel table stays on the device, so it cannot have storage={self.storage!r}. "
                "Drop storage, or choose another sharding."
            )
        if self.sharding == "data_parallel" and self.ranks and sorted(self.ranks) != list(range(len(self.ranks))):
            raise ValueError(f"A data_parallel table is copied to every rank, not to {self.ranks}. Drop ranks.")


def choice(what: str, value: object, valid: Sequence[str]) -> str:
    """The member of `valid` that `value` spells, whatever its case, hyphens or spaces."""
    if isinstance(value, str):
        spelled = re.sub(r"[-\s]+", "_", value.strip().lower())
        if spelled in valid:
            return spelled
    raise ValueError(f"Unknown {what} {value!r}. Choose from: {', '.join(valid)}.")


def half_dtype(what: str, value: object) -> str:
    """Returns "bf16" for any spelling of it. Rows can be stored in no other dtype, apart from the model's."""
    if str(value).strip().lower().removeprefix("torch.") not in ("bf16", "bfloat16"):
        raise ValueError(f"{what} must be 'bf16', or unset to store rows in the model's dtype; got {value!r}.")
    return "bf16"


def distinct_ranks(value: object) -> list[int]:
    ranks = []
    if isinstance(value, Iterable):
        with suppress(TypeError):
            ranks = [operator.index(rank) for rank in value]
    if not ranks or min(ranks) < 0 or len(set(ranks)) < len(ranks):
        raise ValueError(f"ranks must be a list of different ranks, counted from 0, such as [0, 1]; got {value!r}.")
    return ranks


def positive_number(what: str, value: object, most: float) -> float:
    number = as_float(value)
    if not 0 < number <= most or math.isinf(number):
        limit = "" if math.isinf(most) else f" and at most {most}"
        raise ValueError(f"{what} must be a number above 0{limit}, not {value!r}.")
    return number


def parse_tables(tables: Mapping[str, TableOptions | Mapping] | None) -> dict[str, TableOptions]:
    """Turn the values of `tables=` into checked `TableOptions`."""
    if tables is None:
        return {}
    if not isinstance(tables, Mapping):
        raise ValueError(
            f"tables must map names to options, as in {{'user': {{'sharding': 'row_wise'}}}}; got {tables!r}."
        )
    parsed = {}
    for key, value in tables.items():
        with errors_about(f"Table {key!r}"):
            parsed[str(key)] = _as_options(value)
    return parsed


def _as_options(value: object) -> TableOptions:
    if isinstance(value, TableOptions):
        return value
    if not isinstance(value, Mapping):
        raise ValueError(f"Expected TableOptions or a dict such as {{'sharding': 'row_wise'}}, not {value!r}.")
    valid = [field.name for field in fields(TableOptions)]
    for option in value:
        if option not in valid:
            raise ValueError(f"Unknown option {option!r}. Choose from: {', '.join(valid)}.")
    return TableOptions(**value)


def resolve_options(
    tables: dict[str, TableOptions],
    names: Sequence[str],
    unsharded: Mapping[str, str] = {},
    aliases: Mapping[str, str] = {},
) -> dict[str, TableOptions]:
    """The options of each table in `names` that some key of `tables` matches.

    An exact name beats a glob. Among globs, the one with the most literal characters wins, and then the one written
    first. The winner is used whole: options are not merged. `aliases` maps other names of a table to its own, and
    `unsharded` maps the tables that stay with DDP to the reason.
    """
    known = {name: name for name in (*names, *unsharded)} | dict(aliases)
    exact: dict[str, TableOptions] = {}
    globbed: dict[str, TableOptions] = {}
    for key in sorted(tables, key=_literal_characters, reverse=True):
        if key in known:
            name = known[key]
            if name in unsharded:
                raise ValueError(f"Table {key!r} cannot be sharded: {unsharded[name]}. Remove it from `tables`.")
            if exact.setdefault(name, tables[key]) != tables[key]:
                raise ValueError(f"Table {name!r} has several names, and `tables` gives them different options.")
        elif matches := [name for spelling, name in known.items() if fnmatchcase(spelling, key)]:
            for name in matches:
                globbed.setdefault(name, tables[key])
        else:
            nearest = ", ".join(map(repr, difflib.get_close_matches(key, known, n=5, cutoff=0)))
            hint = f"The nearest names are {nearest}." if known else "The model has no Embedding or EmbeddingBag."
            raise ValueError(f"The key {key!r} of `tables` matches no table. {hint}")
    chosen = globbed | exact
    return {name: chosen[name] for name in names if name in chosen}


def _literal_characters(glob: str) -> int:
    return len(re.sub(r"\[.+?\]|[*?]", "", glob))


def parse_init(text: str) -> tuple[str, dict[str, float]]:
    """The function's name without its underscore, and its arguments by name."""
    try:
        return _parse_call(text)
    except (AttributeError, KeyError, SyntaxError, TypeError, ValueError):
        forms = ", ".join(f"{name}({', '.join(keys)})" if keys else name for name, keys in _INITIALIZERS.items())
        raise ValueError(
            f"Cannot use init={text!r}. Give a function that fills a block of rows in place, or one of these with "
            f"numbers as arguments: {forms}."
        ) from None


def _parse_call(text: str) -> tuple[str, dict[str, float]]:
    call = ast.parse(text.strip(), mode="eval").body
    if not isinstance(call, ast.Call):  # a name without brackets
        call = ast.Call(call, [], [])
    name = re.sub(r"^(torch\.)?(nn\.)?(init\.)?|_$", "", ast.unparse(call.func).lower())
    parameters = _INITIALIZERS[name]
    arguments = dict(zip(parameters, map(ast.literal_eval, call.args), strict=False))
    arguments |= {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    if len(arguments) != len(call.args) + len(call.keywords):
        raise TypeError("An argument is repeated, or there are too many.")
    if not all(key in parameters and isinstance(value, int | float) for key, value in arguments.items()):
        raise TypeError("An argument is unknown, or is no number.")
    if name == "constant" and not arguments:
        raise TypeError("The constant is missing.")
    return name, arguments
