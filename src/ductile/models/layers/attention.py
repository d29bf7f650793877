"""Switching a transformers model to our attention on a GPU, if a probe shows that the results are the same."""

import functools
from typing import Any

import torch
from torch import Tensor

from ductile.kernels.attention import attend
from ductile.kernels.trials.attention import trials
from ductile.kernels.trials.trial import Trial
from ductile.models.layers.attention_interface import AttentionCall, install
from ductile.models.layers.attention_probe import probe


def use_our_attention(model: Any, device: torch.device, dtype: torch.dtype, exact: bool) -> list[Trial]:
    """Returns the trials of the kernels that the model will use. A model that fails the probe is left as it is."""
    if (verdict := probe(model)) is None:
        return []
    install(model, functools.partial(_serve, exact), verdict.reads_positions)
    return [trial for heads in verdict.heads for trial in trials(heads, device, dtype, exact)]


def _serve(exact: bool, request: AttentionCall) -> Tensor | None:
    options = request.options(exact)
    return None if options is None else attend(*request.inputs, request.sinks, request.band, options)
