"""The validated types of recipe values, and the base class of a recipe's sections."""

import fractions
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _with_numbers(value: object) -> object:
    """The parser leaves numbers as text for the schema to convert, but these values have no schema."""
    if isinstance(value, dict):
        return {key: _with_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_numbers(inner) for inner in value]
    if isinstance(value, str) and re.fullmatch(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?", value, re.ASCII):
        return float(value) if re.search("[.eE]", value) else int(value)
    return value


Number = BeforeValidator(_reject_bool)
Positive = Annotated[int, Number, Field(ge=1, lt=2**62)]
Count = Annotated[int, Number, Field(ge=0, lt=2**62)]
Amount = Annotated[float, Number, Field(ge=0)]
Limit = Annotated[float, Number, Field(gt=0)]
Fraction = Annotated[float, Number, Field(ge=0, lt=1)]
Share = Annotated[float, Number, Field(gt=0, lt=1)]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Edges = tuple[Annotated[int, Number], ...]
Settings = Annotated[
    dict[Text, JsonValue], BeforeValidator(lambda value: _with_numbers({} if value is None else value))
]
Precision = Literal["fp32", "bf16", "fp16"]


def one_or_more(value: object) -> object:
    """Read a string as a list with commas, which is how the command line gives one."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def off_as(level: object) -> BeforeValidator:
    """Read both `false` and `none` as the level that turns a key off, since neighbouring keys differ in its name."""
    return BeforeValidator(lambda value: level if value is False or value == "none" else value)


def exactly(number: float) -> fractions.Fraction:
    """Return a number as it was written, so that 0.1 of 30 is 3 and not a little more."""
    return fractions.Fraction(repr(number))


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, value: Any) -> Any:
        return {} if value is None else value
