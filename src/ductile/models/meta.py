"""Constructing a transformers model on the meta device, where its parameters take no memory."""

import copy
import functools
import re
from typing import Any

import torch
import transformers

from ductile.internals import kept_in_fp32, model_from_config, own_buffers
from ductile.models.architectures import remove_towers, trained_wrapper
from ductile.models.deepseek_v4.connections import use_our_connections
from ductile.models.description import refusing
from ductile.models.moe.experts import route_experts
from ductile.nn.seeds import derive_seed


def meta_model(config: Any, dtype: torch.dtype, seed: int = 0, architecture: Any = None) -> Any:
    """The model as `from_pretrained(dtype=dtype)` makes it, with real buffers and meta parameters.

    To copy a model, pass its class as `architecture`, because its config may be only the text part of the original.
    A multimodal model that `AutoModelForCausalLM` does not know is built in its published class, without its towers.
    """
    config, wrapper = copy.deepcopy(config), trained_wrapper(config)
    architecture = architecture or wrapper
    # The grouped experts of transformers need aligned sizes, and sdpa cannot soft-cap attention logits.
    options = {"experts_implementation": "eager"}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    with refusing(f"the {config.model_type} model cannot be built from its config"), torch.device("meta"):
        auto = functools.partial(transformers.AutoModelForCausalLM.from_config, trust_remote_code=False)
        model = (functools.partial(model_from_config, architecture) if architecture else auto)(
            config, dtype=dtype, **options
        )
    if type(model) is wrapper:
        remove_towers(model)

    in_fp32 = [pattern.replace("*", ".*") for pattern in kept_in_fp32(model, dtype)]

    def dtype_of(name: str, tensor: torch.Tensor) -> torch.dtype:
        kept = tensor.is_floating_point() and any(re.search(pattern, name) for pattern in in_fp32)
        return torch.float32 if kept else tensor.dtype

    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(dtype_of(name, parameter))
    for prefix, module in model.named_modules():
        for name, buffer in own_buffers(module).items():
            if buffer is not None and buffer.is_meta:
                own_buffers(module)[name] = torch.zeros_like(
                    buffer, dtype=dtype_of(f"{prefix}.{name}", buffer), device="cpu"
                )
    # Buffers such as rotary frequencies are not stored, so the model's own initialiser computes them.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed("buffers", seed))
        model.initialize_weights()
    route_experts(model)
    use_our_connections(model)
    return model.train()
