"""Finding out by experiment whether a transformers model is causal, and whether it keeps packed documents apart.

No config field says either for every family. So a copy of the model, with random weights that take almost no memory,
runs a short row on the CPU. Hybrid models mix kinds of layer, so the copy runs until each kind has been seen.
"""

import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ductile.errors import InputError
from ductile.internals import own_parameters, tree_leaves
from ductile.models.architectures import trained_wrapper
from ductile.models.description import refusing
from ductile.models.isolation import probing
from ductile.models.limits import position_limit
from ductile.models.meta import meta_model
from ductile.parallel.unit import default_units

_TOLERANCE = 1e-4  # Rounding changes an output by about 1e-6 of its norm, and a leak between tokens by about 1.
_CAUSAL_LAYERS = 8  # Every run checks causality as it starts, so that check looks no deeper than this.
# The lengths of two documents. Compressed attention sees a document only after a whole block of up to 128 tokens.
_FIRST, _SECOND = 131, 9

_packable: weakref.WeakKeyDictionary[nn.Module, bool | None] = weakref.WeakKeyDictionary()


def require_causal(model: Any) -> None:
    """Refuse a model that sees later tokens: it would learn to copy its targets, and would see the padding."""
    if type(model) is trained_wrapper(model.config):
        _require_text_suffices(model)
    if is_causal(model) is False:
        switches = [key for key in ("is_decoder", "is_causal", "causal") if getattr(model.config, key, None) is False]
        raise InputError(
            f"this {model.config.model_type} model is not causal: what it computes for a token depends on the later "
            "ones or on their number" + (f". Set {switches[0]} to true in its config" if switches else "")
        )


def _require_text_suffices(wrapper: Any) -> None:
    with refusing(f"this {wrapper.config.model_type} model cannot be trained on text alone"), probing():
        model = random_copy(type(wrapper), wrapper.config).train()
        with stop_after_each_kind(model, 1):
            output_of(model, input_ids=_token_ids(model, 3))


def is_packable(model: Any) -> bool:
    if model not in _packable:
        _packable[model] = keeps_documents_apart(model)
    return bool(_packable[model])


def require_packable(model: Any) -> None:
    if not is_packable(model):
        cause = "cannot be shown to keep documents apart" if _packable[model] is None else "lets one change the next"
        raise InputError(f"documents cannot be packed: this {model.config.model_type} model {cause}. Leave packing off")


def is_causal(original: Any) -> bool | None:
    """Whether the output for a row's first tokens is independent of the rest. None if the copy cannot run."""
    # Beyond its trained length, dynamic RoPE rightly depends on the length of the row.
    trained = getattr(original.config.get_text_config(), "max_position_embeddings", None) or 0
    length = trained if 1 < trained < 8 else 8

    def start_is_unchanged() -> bool | None:
        short, long = (output_of(model, input_ids=_token_ids(model, n)) for n in (min(3, length - 1), length))
        return _agree(long[tuple(slice(size) for size in short.shape)], short)

    with suppress(Exception), probing():
        model = random_copy(type(original), original.config)
        with stop_after_each_kind(model, _CAUSAL_LAYERS):
            if start_is_unchanged():
                return True
        return start_is_unchanged()  # A layer may work on groups of tokens, so only the logits can prove a leak.
    return None


def keeps_documents_apart(original: Any) -> bool | None:
    """Whether a document has the same output after another one as it has alone. None if the copy cannot run.

    Restarting the positions is enough for plain attention, but not for recurrences, convolutions or compressed
    attention.
    """
    with suppress(Exception), probing():
        model = random_copy(type(original), original.config)
        ids, positions = packed_sample(model)
        with stop_after_each_kind(model):
            alone = output_of(model, input_ids=ids[:, -_SECOND:])
            packed = output_of(model, input_ids=ids, position_ids=positions)
        return _agree(packed[tuple(slice(-size, None) for size in alone.shape)], alone)
    return None


def random_copy(architecture: Any, config: Any) -> Any:
    """An fp32 model on the CPU, with random weights that take almost no memory."""
    model = meta_model(config, torch.float32, architecture=architecture).eval()
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            own_parameters(module)[name] = nn.Parameter(_random_like(parameter, generator), requires_grad=False)
    return model


class _Stopped(Exception):
    """Ends a forward pass early, and carries a layer's output."""


def stop_after_each_kind(model: Any, depth: int | None = None) -> RemovableHandle:
    """Make `output_of` return as soon as one layer of each kind has run, of the kinds in the first `depth` layers."""

    def stop(module: nn.Module, inputs: Any, output: Any) -> None:
        raise _Stopped(next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)))

    kinds: dict[object, nn.Module] = {}
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    for index, layer in enumerate(default_units(model)[:depth]):
        shapes = tuple((name, parameter.shape) for name, parameter in layer.named_parameters())
        kinds.setdefault((shapes, tuple(layer_types[index : index + 1])), layer)
    return [*kinds.values()][-1].register_forward_hook(stop)


def output_of(model: Any, **inputs: Tensor) -> Tensor:
    """The logits, or the output of the layer at which `stop_after_each_kind` stops the model."""
    try:
        return model(**inputs, use_cache=False, return_dict=True).logits
    except _Stopped as stopped:
        return stopped.args[0]


def packed_sample(model: Any) -> tuple[Tensor, Tensor]:
    """The token ids and the positions of a row with a long document and a short one."""
    first = min(_FIRST, (position_limit(model) or _FIRST + _SECOND) - _SECOND)
    return _token_ids(model, first + _SECOND), torch.cat([torch.arange(first), torch.arange(_SECOND)])[None]


def _token_ids(model: Any, length: int) -> Tensor:
    return torch.arange(3, 3 + length)[None] % model.config.get_text_config().vocab_size


def _agree(actual: Tensor, expected: Tensor) -> bool | None:
    """None if the outputs are not finite, or are zero, which shows nothing."""
    change = (actual - expected).norm() / expected.norm()
    return bool(change < _TOLERANCE) if change.isfinite() else None


def _random_like(like: Tensor, generator: torch.Generator) -> Tensor:
    """Random values whose rows overlap in memory, so that a model of any size fits."""
    values = torch.randn(sum(like.shape) + 1, generator=generator)
    values = values * 0.5 * max(like.shape[-2:]) ** -0.5 if like.ndim > 1 else 1 + 0.1 * values
    return values.to(like.dtype).as_strided(like.shape, [1] * like.ndim)
