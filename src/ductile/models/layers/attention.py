"""Switching a transformers model to our attention on a GPU, if a probe shows that the results are the same."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ductile.kernels.attention import attend
from ductile.kernels.trials.attention import Heads, trials
from ductile.kernels.trials.trial import Trial
from ductile.layout.context import even_runs, query_heads
from ductile.models.configs import layer_configs
from ductile.models.layers.attention_interface import AttentionCall, install
from ductile.models.layers.attention_probe import probe
from ductile.parallel.kernel_setup import GRID


def use_our_attention(model: Any, device: torch.device, dtype: torch.dtype, exact: bool) -> list[Trial]:
    """Returns the trials of the kernels that the model will use. A model that fails the probe is left as it is."""
    if (verdict := probe(model)) is None:
        return []
    install(model, functools.partial(_serve, exact), verdict.reads_positions)
    kinds = dict.fromkeys(kind for heads in verdict.heads for kind in (heads, *_on_each_rank(model, heads)))
    return [trial for heads in kinds for trial in trials(heads, device, dtype, exact)]


def _on_each_rank(model: Any, heads: Heads) -> list[Heads]:
    """A tensor or context rank may have only some of a key head's query heads. Kernels are specialised on how many."""
    if (grid := vars(model).get(GRID)) is None:
        return []
    counts = {getattr(layer, "num_attention_heads", 0) for layer in layer_configs(model.config.get_text_config())}
    shares = (query_heads(n // grid.tensor, rank, grid.context) for n in sorted(counts) for rank in range(grid.context))
    return [
        replace(heads, group=queries // keys) for share in shares for queries, keys in even_runs(share, heads.group)
    ]


def _serve(exact: bool, request: AttentionCall) -> Tensor | None:
    options = request.options(exact)
    return None if options is None else attend(*request.inputs, request.sinks, request.band, options)
