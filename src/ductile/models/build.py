"""Building a transformers model for `shard`, and drawing random initial weights for it."""

import copy
import functools
from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ductile.internals import initialise, model_from_config, write_count
from ductile.layout.copy import Fill
from ductile.models.context.probe import require_sliceable
from ductile.models.description import refusing
from ductile.models.layers.replace import use_our_kernels
from ductile.models.meta import meta_model
from ductile.models.moe.experts import fill_hash_tables
from ductile.nn.initial import random_weights
from ductile.nn.seeds import derive_seed
from ductile.parallel.context.ranks import CONTEXT_HOOK
from ductile.parallel.kernel_setup import KERNEL_HOOK


def build_on_meta(config: Any, dtype: torch.dtype, seed: int = 0, architecture: Any = None) -> Any:
    """The `meta_model` of a config, marked so that `shard` replaces its layers by the kernels of the device."""
    model = meta_model(config, dtype, seed, architecture)
    vars(model).update({KERNEL_HOOK: use_our_kernels, CONTEXT_HOOK: require_sliceable})
    return model


def initial_weights(model: Any, seed: int) -> Fill:
    """Random weights with the distributions of the model's own initialiser. Buffers are filled immediately."""
    models: dict[nn.Module, Any] = {}
    for module in model.modules():  # outermost first, so that the innermost model wins
        if isinstance(module, transformers.PreTrainedModel):
            models.update(dict.fromkeys(module.modules(), module))
    construct = functools.partial(_constructed, model, seed)
    saved = model.state_dict(keep_vars=True)  # Keeps the bits: a resume restores only the persistent buffers.
    if unwritten := [name for name, b in model.named_buffers() if name in saved and not write_count(b) and not b.any()]:
        for name, value in construct(unwritten).items():
            model.get_buffer(name).copy_(value)
    fill_hash_tables(model, seed)
    return random_weights(model, seed, lambda module: initialise(models[module], module), construct)


def _constructed(model: Any, seed: int, names: Collection[str]) -> dict[str, Tensor]:
    """The tensors that only a constructor fills. The model is built again, dropping other parameters as they appear."""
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
