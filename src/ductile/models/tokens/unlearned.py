"""Telling from a model's weights which of its reserved tokens it has never learned.

A token that pretraining never saw gets no gradient as an input, so weight decay shrinks its row. As an output it gets
the same gradient as every other unseen token, so their rows become copies of each other. An adapter on the layers can
neither tell such tokens apart nor make one of them likely.
"""

import bisect
from collections.abc import Collection, Sequence

import numpy as np
from torch import Tensor, nn

from ductile.layout.copy import Fill
from ductile.models.tokens.new_rows import draw_rows, sample_rows
from ductile.models.tokens.tables import TokenTable

# SmolLM2's turn tokens are at 0.03 or less in the base model, and at 0.17 or more after instruction tuning.
_NEGLIGIBLE = 0.1
_NEIGHBOURS = 16


def never_learned(
    tables: Sequence[TokenTable], weights: Fill, tokens: Collection[int], reserved: Sequence[int]
) -> set[int]:
    """Return the `tokens` that have a row near zero, or near that of another of the ascending `reserved` ids."""
    found = set()
    for table in {table.name: table for table in tables}.values() if tokens else ():
        sample = sample_rows(table, weights, table.rows)
        size, spread = (np.median(np.linalg.norm(rows, axis=1)) for rows in (sample, sample - sample.mean(axis=0)))
        for token in tokens:
            at = bisect.bisect_left(reserved, token)
            others = [id_ for id_ in reserved[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS] if id_ != token]
            rows = table.read(weights, [token, *others]).numpy()
            nearest = np.linalg.norm(rows[1:] - rows[0], axis=1).min(initial=np.inf)
            if np.linalg.norm(rows[:1], axis=1)[0] < _NEGLIGIBLE * size or nearest < _NEGLIGIBLE * spread:
                found.add(token)
    return found


def with_blanks_drawn(reserved: Collection[int], table: TokenTable, weights: Fill, tokens: Sequence[int]) -> Tensor:
    """Return the rows of `tokens`, with a row of the usual length for each `reserved` one that an untied head lacks.

    A row near zero gives the same logit for any input, and would first have to grow as long as the others.
    """
    rows = table.read(weights, tokens)
    if isinstance(table.module, nn.Linear) and not table.tied:
        sample = sample_rows(table, weights, table.rows)
        least = _NEGLIGIBLE * np.median(np.linalg.norm(sample, axis=1))
        for at in np.flatnonzero(np.linalg.norm(rows.numpy(), axis=1) < least).tolist():
            if tokens[at] in reserved:
                rows[at] = draw_rows(sample, "head", [tokens[at]], 1.0)[0]
    return rows
