"""Which rows a transformers model can be trained on."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ductile.errors import InputError
from ductile.internals import own_parameters, tree_leaves
from ductile.models.build import build_on_meta
from ductile.parallel.unit import default_units

_PROBED_LAYERS = 8


def position_limit(model: Any) -> int | None:
    """The most tokens that a row may have. Rotary positions go on for ever; a table of positions ends."""
    config = model.config.get_text_config()
    size = _stated_positions(config)
    if size is None or getattr(config, "rope_parameters", None):
        return None
    for name, table in model.named_modules():
        if "position" in name and isinstance(table, nn.Embedding) and table.padding_idx is not None:
            return min(size, table.num_embeddings - table.padding_idx - 1)  # positions start after the padding's
    return size


def context_length(model: Any) -> int | None:
    """The most tokens that the model was made for. None if its config does not say, as with a recurrent model."""
    config = model.config.get_text_config()
    size, rope = position_limit(model) or _stated_positions(config), getattr(config, "rope_parameters", None) or {}
    if size and rope.get("rope_type") == "yarn":  # which users add to a config without raising the number there
        return max(size, int(rope.get("original_max_position_embeddings", 0) * (rope.get("factor") or 1)))
    return size


def _stated_positions(config: Any) -> int | None:
    sizes = (getattr(config, key, None) for key in ("max_position_embeddings", "max_target_positions", "max_seq_len"))
    return next((size for size in sizes if size and size > 0), None)


def require_causal(model: Any) -> None:
    """A model that sees later tokens would learn to copy its targets, and would see the padding."""
    if looks_ahead(model):
        switches = [key for key in ("is_decoder", "is_causal", "causal") if getattr(model.config, key, None) is False]
        raise InputError(
            f"this {model.config.model_type} model is not causal: what it computes for a token depends on the later "
            "ones or on their number" + (f". Set {switches[0]} to true in its config" if switches else "")
        )


class _Reached(Exception):
    """Ends a forward pass early, with a layer's output."""


def looks_ahead(original: Any) -> bool | None:
    """Whether a row's start changes when the row goes on. None if the model cannot run here, on the CPU.

    No config field says this for every family, so a copy of the model runs its first layers on made-up weights.
    """
    config = original.config
    model = build_on_meta(config, torch.float32, architecture=type(original)).eval()
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            own_parameters(module)[name] = nn.Parameter(_made_up(parameter, generator), requires_grad=False)

    def stop(module: nn.Module, inputs: Any, output: Any) -> None:
        raise _Reached(next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)))

    def run(length: int) -> Any:
        ids = torch.arange(3, 3 + length)[None] % config.get_text_config().vocab_size
        try:
            return model(input_ids=ids, use_cache=False, return_dict=True).logits
        except _Reached as reached:
            return reached.args[0]

    def changes() -> bool | None:
        # Past its trained length, dynamic RoPE rightly depends on the length of the row.
        trained = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        length = trained if 1 < trained < 8 else 8
        short, long = run(min(3, length - 1)), run(length)
        change = (long[tuple(slice(size) for size in short.shape)] - short).norm() / short.norm()
        return bool(change > 1e-4) if change.isfinite() else None

    # Hybrids mix kinds of layer, so go on until each kind has run.
    kinds: dict[tuple[str, ...], nn.Module] = {}
    for layer in default_units(model)[:_PROBED_LAYERS]:
        kinds.setdefault(tuple(name for name, _ in layer.named_parameters()), layer)
    with suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):
        with [*kinds.values()][-1].register_forward_hook(stop):
            if changes() is False:
                return False
        return changes()  # a layer may work on groups of tokens, so only the logits can convict
    return None


def _made_up(like: Tensor, generator: torch.Generator) -> Tensor:
    """Random values whose rows overlap in memory, so that a model of any size fits."""
    values = torch.randn(sum(like.shape) + 1, generator=generator)
    values = values * 0.5 * max(like.shape[-2:]) ** -0.5 if like.ndim > 1 else 1 + 0.1 * values
    return values.to(like.dtype).as_strided(like.shape, [1] * like.ndim)
