"""How long a row of tokens may be for a transformers model."""

from typing import Any

from torch import nn


def position_limit(model: Any) -> int | None:
    """The size of the model's table of position embeddings. None if it has no hard limit, as with RoPE."""
    config = model.config.get_text_config()
    size = _stated_positions(config)
    if size is None or getattr(config, "rope_parameters", None):
        return None
    for name, table in model.named_modules():
        if "position" in name and isinstance(table, nn.Embedding) and table.padding_idx is not None:
            return min(size, table.num_embeddings - table.padding_idx - 1)  # positions start after the padding index
    return size


def context_length(model: Any) -> int | None:
    """The most tokens that the model was made for. None if its config does not say, as with a recurrent model."""
    config = model.config.get_text_config()
    size, rope = position_limit(model) or _stated_positions(config), getattr(config, "rope_parameters", None) or {}
    if size and rope.get("rope_type") == "yarn":  # users add YaRN without raising max_position_embeddings
        return max(size, int(rope.get("original_max_position_embeddings", 0) * (rope.get("factor") or 1)))
    return size


def _stated_positions(config: Any) -> int | None:
    sizes = (getattr(config, key, None) for key in ("max_position_embeddings", "max_target_positions", "max_seq_len"))
    return next((size for size in sizes if size and size > 0), None)
