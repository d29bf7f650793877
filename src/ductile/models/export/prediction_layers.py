"""Growing the embedding and the head that a layer for multi-token prediction (MTP) may have of its own."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ductile.files.header import Spec
from ductile.layout.copy import Fill
from ductile.models.tokens.tables import tables_of
from ductile.models.tokens.vocabulary import NewTokens

_OWN_TABLE = re.compile(r"(^|\.)(mtp|layers\.\d+)\.(.*\.)?(embed_tokens|tok_emb|(?P<head>(lm_)?head))\.weight$")


def rows_to_append(model: Any, weights: Fill, new: NewTokens | None, kept: Iterable[Spec]) -> dict[str, Tensor]:
    """The model's rows of new tokens, for each untrained table that needs them to fit the vocabulary."""
    rows = {}
    for spec in kept:
        if new and (found := _OWN_TABLE.search(spec.name)):
            table = tables_of(model)[-1 if found["head"] else 0]
            if spec.shape == (new.stored_rows, table.width) and table.rows > new.stored_rows:
                rows[spec.name] = table.read(weights, range(new.stored_rows, table.rows))
    return rows
