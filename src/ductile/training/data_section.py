"""The recipe's `data` keys."""

from typing import Annotated

from pydantic import Field

from ductile.training.section import Positive, Section, Text


class Data(Section):
    train: Text
    eval: Text | None = None
    max_length: Annotated[Positive, Field(ge=2)] = 512
    pack: bool = False
    shuffle: bool = True
