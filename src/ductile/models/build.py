"""Building a transformers model whose parameters take no memory."""

import copy
import functools
import re
from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ductile.internals import initialise, kept_in_fp32, model_from_config, own_buffers, write_count
from ductile.layout.copy import Fill
from ductile.models.deepseek_v4.connections import use_our_connections
from ductile.models.description import refusing
from ductile.models.layers.replace import use_our_kernels
from ductile.models.moe.experts import fill_hash_tables, route_experts
from ductile.nn.initial import random_weights
from ductile.nn.seeds import derive_seed
from ductile.parallel.kernel_setup import KERNEL_HOOK


def build_on_meta(config: Any, dtype: torch.dtype, seed: int = 0, architecture: Any = None) -> Any:
    """The model as `from_pretrained(dtype=dtype)` makes it, with real buffers and meta parameters.

    To build a model again, give its class as `architecture`: its config may be only the text part of the original.
    """
    config = copy.deepcopy(config)
    # The stock grouped experts need aligned sizes, and sdpa cannot cap attention logits.
    options = {"experts_implementation": "eager"}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    with refusing(f"the {config.model_type} model cannot be built from its config"), torch.device("meta"):
        auto = functools.partial(transformers.AutoModelForCausalLM.from_config, trust_remote_code=False)
        model = (functools.partial(model_from_config, architecture) if architecture else auto)(
            config, dtype=dtype, **options
        )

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
    # Buffers such as rotary frequencies are in no file. The model's own initialiser computes them.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed("buffers", seed))
        model.initialize_weights()
    route_experts(model)
    use_our_connections(model)
    vars(model)[KERNEL_HOOK] = use_our_kernels
    return model.train()


def initial_weights(model: Any, seed: int) -> Fill:
    """Random weights with the distributions of the model's own initialiser. Buffers are set at once."""
    owners: dict[nn.Module, Any] = {}
    for module in model.modules():  # outermost first, so that the innermost model wins
        if isinstance(module, transformers.PreTrainedModel):
            owners.update(dict.fromkeys(module.modules(), module))
    construct = functools.partial(_constructed, model, seed)
    saved = model.state_dict(keep_vars=True)  # Keeps the bits: a resume would not bring any other buffer back.
    if unwritten := [name for name, b in model.named_buffers() if name in saved and not write_count(b) and not b.any()]:
        for name, value in construct(unwritten).items():
            model.get_buffer(name).copy_(value)
    fill_hash_tables(model, seed)
    return random_weights(model, seed, lambda module: initialise(owners[module], module), construct)


def _constructed(model: Any, seed: int, names: Collection[str]) -> dict[str, Tensor]:
    """Tensors that only their module's constructor fills. It runs again, and other parameters are dropped as made."""
    kept = {(type(model.get_submodule(path)), key) for path, _, key in (name.rpartition(".") for name in names)}

    def drop(module: nn.Module, key: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or (type(module), key) in kept:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(drop), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(derive_seed("constructed", seed))
        with refusing(f"the {model.config.model_type} model cannot be given random weights"):
            again = model_from_config(type(model), copy.deepcopy(model.config), dtype=torch.float32)
    tensors = dict(again.named_parameters(remove_duplicate=False)) | dict(again.named_buffers(remove_duplicate=False))
    return {name: tensors[name].detach() for name in names if not tensors[name].is_meta}
