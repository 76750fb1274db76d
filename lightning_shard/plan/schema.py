"""The pydantic base class and the field types that plan files and table lists share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Self

from pydantic import BaseModel, PlainValidator, ValidationError, ValidationInfo, model_validator

from lightning_shard.plan import limits
from lightning_shard.plan.messages import shown
from lightning_shard.plan.options import SHARDINGS, STORAGES, choice, distinct_ranks, half_dtype, positive_number
from lightning_shard.plan.typed_values import flag, whole_number


class Entry(BaseModel):
    """One object in a file. Its fields are the keys that it may have."""

    @classmethod
    def parse(cls, data: object) -> Self:
        """Raises a KeyError with the missing keys, or a ValueError about the first wrong value."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problems = error.errors()
        if missing := [problem["loc"][-1] for problem in problems if problem["type"] == "missing"]:
            raise KeyError(*missing)
        first = problems[0]
        if first["type"] == "value_error":  # one of this package's messages
            raise first["ctx"]["error"]
        raise ValueError(f"{first['loc'][-1]}: {first['msg']}, not {shown(first['input'])}.")

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: object) -> dict[str, object]:
        return cls.given_values(mapping(data))

    @classmethod
    def given_values(cls, data: Mapping[str, object]) -> dict[str, object]:
        """The items that have a value. A key must be known even if it has none."""
        known = cls.model_fields
        for key in data:
            if key not in known:
                raise ValueError(f"Unknown key {shown(key)}. Choose from: {', '.join(known)}.")
        return {key: value for key, value in data.items() if value is not None}


def mapping(value: object) -> Mapping[str, object]:
    if not isinstance(value, Mapping):
        raise ValueError(f"Expected an object in braces, not {shown(value)}.")
    return value


def read_by(read: Callable[..., object], *arguments: object) -> PlainValidator:
    """A validator that calls `read(key, value, *arguments)`, so that an error can name the key."""

    def validate(value: object, info: ValidationInfo) -> object:
        return read(info.field_name, value, *arguments)

    return PlainValidator(validate)


def one_of(valid: Sequence[str]) -> PlainValidator:
    return read_by(choice, valid)


def whole(least: int, most: int) -> PlainValidator:
    return read_by(whole_number, least, most)


def _limited_number(key: str, value: object, most: int) -> float:
    number = positive_number(key, value, math.inf)
    if number > most:
        raise ValueError(f"{key} is {shown(value)}, and the limit is {most:,}.")
    return number


def _ranks(value: object) -> list[int]:
    if isinstance(value, list):
        value = [whole_number("A rank", rank, 0, limits.MOST_RANKS - 1) for rank in value]
    return distinct_ranks(value)


def _stored_dtype(key: str, value: object) -> str:
    half_dtype(key, value)
    return "bfloat16"


Rows = Annotated[int, whole(1, limits.MOST_ROWS)]
Cols = Annotated[int, whole(1, limits.MOST_COLS)]
Flag = Annotated[bool, read_by(flag)]
Sharding = Annotated[str, one_of(SHARDINGS)]
Storage = Annotated[str, one_of(STORAGES)]
Ranks = Annotated[list[int], PlainValidator(_ranks)]
Share = Annotated[float, read_by(positive_number, 1)]
CacheSize = Annotated[float, read_by(_limited_number, 10**30)]
PerSample = Annotated[float, read_by(_limited_number, limits.MOST_COUNT)]
StoredDtype = Annotated[str, read_by(_stored_dtype)]
