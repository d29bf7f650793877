"""The two matrices that have a row for each token: the input embedding and the language-model head."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ductile.layout.copy import Fill
from ductile.layout.piece import Box, Span


@dataclass(frozen=True, eq=False)
class TokenTable:
    path: str  # the module's name in the model
    module: Any
    name: str  # the first name of its weight, which for a tied head is the embedding's
    rows: int
    width: int

    @property
    def tied(self) -> bool:
        """Whether this is a head that uses the embedding's weight."""
        return self.name != f"{self.path}.weight"

    def span_of(self, ids: Sequence[int]) -> Span:
        """Return the span of some tokens' rows, in the order of `ids`."""
        runs = ([id_ for _, id_ in run] for _, run in itertools.groupby(enumerate(ids), lambda at: at[1] - at[0]))
        return Span.of(*(Box((run[0], 0), (len(run), self.width)) for run in runs))

    def read(self, weights: Fill, ids: Sequence[int]) -> Tensor:
        """Return some tokens' rows, in fp32."""
        rows = torch.empty(len(ids), self.width, dtype=torch.float32, device="cpu")
        weights(self.name, self.span_of(ids), rows.view(-1))
        return rows


def tables_of(model: Any) -> list[TokenTable]:
    """Return a transformers model's embedding and then its head, of which a model with a score head has none."""
    if not hasattr(model, "get_input_embeddings"):
        return []
    paths = {module: path for path, module in model.named_modules()}
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [
        TokenTable(paths[module], module, names.get(module.weight, f"{paths[module]}.weight"), *module.weight.shape)
        for module in (model.get_input_embeddings(), model.get_output_embeddings())
        if isinstance(module, nn.Embedding | nn.Linear)
    ]
