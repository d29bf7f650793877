"""Converting dataclasses to and from JSON, with validation."""

import functools
from typing import Annotated, Any, TypeVar

import torch
from pydantic import PlainSerializer, PlainValidator, TypeAdapter, ValidationError

from ductile.files.dtypes import DTYPE_NAMES, DTYPES

T = TypeVar("T")


def _parse_dtype(name: object) -> torch.dtype:
    if not isinstance(name, str) or name not in DTYPES:
        raise ValueError(f"unknown dtype {name}")
    return DTYPES[name]


DType = Annotated[torch.dtype, PlainValidator(_parse_dtype), PlainSerializer(DTYPE_NAMES.__getitem__, return_type=str)]

AnyFloat = Annotated[float, PlainSerializer(lambda value: repr(float(value)), return_type=str)]
"""A float that may be infinite or NaN, for which JSON has no number."""


@functools.cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def to_json(value: object) -> Any:
    """Convert a dataclass to lists, dicts and scalars."""
    kind: type = type(value)
    return _adapter(kind).dump_python(value, mode="json")


def from_json(kind: type[T], data: object) -> T:
    """Build a dataclass from JSON data. Raises ValueError with one line about the first invalid field."""
    key: type = kind
    try:
        return _adapter(key).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")) from None
