"""A transformers model by name, ready for `shard`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ductile.layout.copy import Fill
from ductile.models.build import build_on_meta, initial_weights
from ductile.models.limits import require_causal
from ductile.models.pretrained import PretrainedWeights
from ductile.models.source import Description, find_model, find_weights


@dataclass(frozen=True, eq=False)
class OpenModel:
    module: Any  # with its parameters on the meta device
    weights: Fill  # for `shard`
    files: Mapping[str, bytes]  # the config and the tokenizer: give them to `save` as attachments, and `export` works


def open_model(model: str, dtype: torch.dtype = torch.float32, *, random_seed: int | None = None) -> OpenModel:
    """A causal language model from a folder or a Hub name, to compute in `dtype`. No weights are read yet.

    With `random_seed`, its weights are drawn afresh, as its own initialiser would draw them.
    """
    folder = find_model(model)
    description = Description.read(model, folder)
    module = build_on_meta(description.config(), dtype, random_seed or 0)
    return OpenModel(module, weights_for(module, model, folder, random_seed), description.files)


def weights_for(module: Any, model: str, folder: Path, random_seed: int | None) -> Fill:
    require_causal(module)
    if random_seed is not None:
        return initial_weights(module, random_seed)
    weights = PretrainedWeights(module, find_weights(model, folder), model)
    weights.load_buffers(module)
    return weights
