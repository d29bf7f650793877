"""Which class of transformers is trained for a config, and how it relates to a multimodal model's published class."""

from typing import Any

import torch
import transformers
from torch import nn

from ductile.internals import own_children


def is_language_model(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or wrapper_class(config) is not None


def wrapper_class(config: Any) -> Any:
    """The class that holds a multimodal config's towers and its language model, or None if there is none."""
    if type(config) not in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING or config.is_encoder_decoder:
        return None
    return transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]


def trained_wrapper(config: Any) -> Any:
    """The `wrapper_class` of a config for which `AutoModelForCausalLM` has no class, and otherwise None."""
    return None if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else wrapper_class(config)


class _RemovedTower(nn.Module):
    device = torch.device("cpu")  # A wrapper may look this up before it sees that there is nothing to encode.


def remove_towers(wrapper: Any) -> None:
    """Replace the image and audio towers by empty modules. Text never reaches them, so they need no memory.

    A tower is a module outside the language model that has a config of its own.
    """
    config = wrapper.config
    own = type(config), type(config.get_text_config())

    def remove_below(parent: nn.Module) -> None:
        for name, child in list(parent.named_children()):
            kinds = {type(module.config) for module in child.modules() if hasattr(module, "config")}
            if not hasattr(child, "config") or type(child.config) is own[0]:
                remove_below(child)
            elif kinds.isdisjoint(own):
                own_children(parent)[name] = _RemovedTower()

    remove_below(wrapper)


def paths_in_wrapper(model: Any, wrapper: Any) -> dict[str, str]:
    """Where each child of a language model lies in the wrapper that it was published in."""
    paths = {}
    for name, child in model.named_children():
        head = wrapper.get_output_embeddings() if child is model.get_output_embeddings() else None
        matches = (path for path, m in wrapper.named_modules() if (m is head if head else type(m) is type(child)))
        paths[name] = next(matches, name)
    return paths
