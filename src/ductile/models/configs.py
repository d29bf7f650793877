"""Reading sizes from a transformers config. Their names differ by family, and their values may differ by layer."""

from typing import Any

CHOICES = "num_experts_per_tok", "top_k_experts", "moe_k"
"""The names of the number of experts that a token is routed to."""


def layer_configs(config: Any) -> list[Any]:
    """Each layer's config, or the one for all. A field that differs by layer raises if it is read from the model's."""
    return [*config.per_layer_config] if config.is_heterogeneous else [config]


def setting(config: Any, *keys: str) -> int:
    """The first of these fields that is a non-zero integer, or 0. If the layers differ, it is their largest."""
    values = ((getattr(layer, key, None) for key in keys) for layer in layer_configs(config))
    return max(next((value for value in each if isinstance(value, int) and value), 0) for each in values)
