"""Building a transformers model whose parameters take no memory."""

import copy
import re
from typing import Any

import torch
import transformers
from torch import nn

from ductile.layout.copy import Fill
from ductile.models.source import refusing
from ductile.nn.attention import with_fast_attention
from ductile.nn.initial import random_weights
from ductile.nn.seeds import derive_seed
from ductile.parallel.unit import default_units


def build_on_meta(config: Any, dtype: torch.dtype, seed: int = 0) -> Any:
    """The model as `from_pretrained(dtype=dtype)` makes it, with real buffers and meta parameters."""
    config = copy.deepcopy(config)
    # The stock grouped experts need aligned sizes, and sdpa cannot cap attention logits.
    options = {"experts_implementation": "eager"}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    with refusing(f"the {config.model_type} model cannot be built from its config"), torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False, **options)

    in_fp32 = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]

    def dtype_of(name: str, tensor: torch.Tensor) -> torch.dtype:
        kept = tensor.is_floating_point() and any(re.search(pattern, name) for pattern in in_fp32)
        return torch.float32 if kept else tensor.dtype

    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(dtype_of(name, parameter))
    for prefix, module in model.named_modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_meta:
                module._buffers[name] = torch.zeros_like(
                    buffer, dtype=dtype_of(f"{prefix}.{name}", buffer), device="cpu"
                )
    # Buffers such as rotary frequencies are in no file. The model's own initialiser computes them.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed("buffers", seed))
        model.initialize_weights()
    if dtype == torch.bfloat16:
        for layer in default_units(model):
            layer.forward = with_fast_attention(layer.forward)
    return model.train()


def initial_weights(model: Any, seed: int) -> Fill:
    """Random weights with the distributions of the model's own initialiser."""
    owners: dict[nn.Module, Any] = {}
    for module in model.modules():  # outermost first, so that the innermost model wins
        if isinstance(module, transformers.PreTrainedModel):
            owners.update(dict.fromkeys(module.modules(), module))
    return random_weights(model, seed, lambda module: owners[module]._init_weights(module))
