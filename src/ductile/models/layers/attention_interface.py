"""Our attention, as an implementation that is registered with transformers.

A pre-hook on the model marks each call that has token ids, perhaps positions, and no mask or cache. The mark is a
padding mask that hides nothing. Given a mask, transformers does not search the positions for packed documents, which
would cost a host sync. Our mask function sees the mark, and passes the layers a `Band` in place of a dense mask. In any
other call, the model's own mask and attention functions run.

A context rank marks its calls itself. Its tokens are a slice of the rows, and its band covers the whole rows.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import masking_utils

from ductile.internals import (
    attention_implementation,
    causal_mask_settings,
    eager_attention_of,
    set_attention_implementation,
)
from ductile.kernels.attention import Band, Options
from ductile.transport.device import upload

NAMES = {"sdpa": "ductile_sdpa", "eager": "ductile_eager"}
"""For each implementation that ours can replace, the name under which ours is then registered."""

_MARK, _ON_HOST = "_ductile_call", "_ductile_on_host"
# Keyword arguments that a model passes on to its attention function, but that do not affect attention.
_PASSED_ON = {
    *("position_ids", "use_cache", "return_dict", "labels", "shift_labels", "logits_to_keep", "num_items_in_batch"),
    *("output_hidden_states", "output_router_logits"),
}

Serve = Callable[["AttentionCall"], Tensor | None]
"""Computes attention, or returns None to leave that to the model's own function."""


@dataclass(eq=False)
class _Call:
    positions: Tensor | None
    serve: Serve
    length: int  # of the rows that attention runs on
    seen: bool = False  # whether our mask function has seen the mark


@dataclass(frozen=True, eq=False)
class _BandMask:
    """Deliberately not a tensor: a model that reads or alters its mask must fail, not compute something else."""

    band: Band
    serve: Serve


@dataclass(frozen=True, eq=False)
class AttentionCall:
    """A layer's call of its attention function."""

    own: str  # the implementation that the model had
    module: nn.Module
    inputs: tuple[Tensor, Tensor, Tensor]
    band: Band
    keywords: dict[str, Any]

    @property
    def sinks(self) -> Tensor | None:
        return self.keywords.get("s_aux")

    def options(self, exact: bool, tokens: int | None = None) -> Options | None:
        """The options for our attention, or None if the call asks for anything that ours does not compute.

        `tokens` is the length that the inputs must have, if they are a slice of the band's rows.
        """
        (query, key, value), given = self.inputs, self.keywords
        # `sliding_window` can be ignored: the band includes it, and sdpa and eager also take it from the mask alone.
        unknown = _given(given) - _PASSED_ON - {"scaling", "softcap", "dropout", "s_aux", "sliding_window", "is_causal"}
        causal = getattr(self.module, "is_causal", True) and given.get("is_causal") is not False
        if unknown or not causal or not query.ndim == key.ndim == value.ndim == 4:
            return None
        (rows, heads, length, width), key_heads = query.shape, key.shape[1]
        fits = key.shape == (rows, key_heads, length, width) and value.shape[:3] == key.shape[:3]
        fits &= heads % key_heads == 0
        fits &= (len(self.band.limits), tokens or self.band.limits.shape[1]) == (rows, length)
        fits &= self.sinks is None or self.sinks.shape == (heads,)
        scale = width**-0.5 if given.get("scaling") is None else given["scaling"]
        if not fits or isinstance(scale, Tensor):
            return None
        return Options(float(scale), given.get("softcap"), given.get("dropout") or 0.0, exact)

    def by_own_function(self) -> Any:
        query, everything = self.inputs[0], slice(None)
        mask = self.band.mask(everything, everything)
        if self.own == "eager":
            mask = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
        return _own_attention(self.own, self.module)(self.module, *self.inputs, mask, **self.keywords)


def install(model: Any, serve: Serve, reads_positions: bool) -> list[RemovableHandle]:
    """Switch the model to our attention, and return the hooks that this adds.

    `reads_positions` says whether the model's own masks separate documents where the positions restart.
    """
    register(model)
    return [
        model.register_forward_pre_hook(functools.partial(_mark, serve, reads_positions), with_kwargs=True),
        model.register_forward_hook(_require_mark_seen, with_kwargs=True),
    ]


def register(model: Any) -> None:
    """Let the model take a `marked_mask`. In a call without one, its own functions still run."""
    for own, name in NAMES.items():
        transformers.AttentionInterface.register(name, functools.partial(_attention, own))
        transformers.AttentionMaskInterface.register(name, functools.partial(_mask, own))
    # Image and audio towers have configs of other types. The public setter would change those too.
    kinds = type(model.config), type(model.config.get_text_config())
    for config in (getattr(module, "config", None) for module in model.modules()):
        if isinstance(config, kinds) and attention_implementation(config) in NAMES:
            set_attention_implementation(config, NAMES[attention_implementation(config)])


def marked_mask(
    shape: tuple[int, ...], device: torch.device, serve: Serve, positions: Tensor | None, length: int
) -> Tensor:
    """The `attention_mask` with which a call's attention goes to `serve`, for rows of that length and positions."""
    mask = torch.ones(shape, dtype=torch.bool, device=device)
    setattr(mask, _MARK, _Call(positions, serve, length))
    return mask


def require_mark_seen(attention_mask: Tensor) -> None:
    """After a call that was given a `marked_mask`. A copy of that mask has no mark, and would leave `serve` out."""
    if not getattr(attention_mask, _MARK).seen:
        raise RuntimeError("a hook or a wrapper replaced the attention mask that says which tokens see each other")


def upload_positions(positions: Tensor, device: torch.device) -> Tensor:
    """Copy positions to the device. The result keeps the host copy, so that finding documents needs no host sync."""
    uploaded = upload(positions, device)
    if uploaded is not positions:
        setattr(uploaded, _ON_HOST, positions)
    return uploaded


def _given(keywords: dict[str, Any]) -> set[str]:
    return {name for name, value in keywords.items() if value is not None and value is not False}


def _mark(serve: Serve, reads_positions: bool, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tokens = next((t for t in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if t is not None), None)
    if tokens is None or len(args) > 1 or _given(kwargs) - _PASSED_ON - {"input_ids", "inputs_embeds"}:
        return None
    configs = model.config, model.config.get_text_config()
    caches = kwargs.get("use_cache")
    if caches or (caches is None and any(getattr(config, "use_cache", False) for config in configs)):
        return None
    if kwargs.get("is_causal") is False or any(config.output_attentions for config in configs):
        return None
    if torch.compiler.is_compiling() or (not tokens.is_meta and torch.is_autocast_enabled(tokens.device.type)):
        return None
    positions, shape = kwargs.get("position_ids"), tokens.shape[:2]
    if tokens.ndim < 2 or (positions is not None and positions.shape not in (shape, (1, shape[1]))):
        return None
    positions = getattr(positions, _ON_HOST, positions) if reads_positions else None
    return args, {**kwargs, "attention_mask": marked_mask(shape, tokens.device, serve, positions, shape[1])}


def _require_mark_seen(model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    """A copy of the padding mask has no mark. With it, transformers would let documents see each other."""
    call = getattr(kwargs.get("attention_mask"), _MARK, None)
    if call is not None and call.positions is not None and not call.seen:
        raise RuntimeError("a hook or a wrapper replaced the attention mask that keeps this row's documents apart")


def _mask(own: str, **given: Any) -> Any:
    padding: Any = given.get("attention_mask")
    if (call := getattr(padding, _MARK, None)) is None:
        return transformers.AttentionMaskInterface()[own](**given)
    (rows, tokens), length, call.seen = padding.shape, call.length, True
    sizes = [given[name] for name in ("batch_size", "q_length", "kv_length", "q_offset", "kv_offset")]
    pattern = causal_mask_settings(masking_utils, given["mask_function"])
    if sizes != [rows, tokens, tokens, 0, 0] or pattern is None:
        raise RuntimeError("this model's attention mask is not a causal band, though it was when it was sharded")
    starts = _starts(call.positions, length, pattern.get("chunk_size"))
    starts = None if starts is None else starts.expand(rows, length)
    return _BandMask(
        Band.of(rows, length, padding.device, starts=starts, window=pattern.get("sliding_window")), call.serve
    )


def _starts(positions: Tensor | None, length: int, chunk: int | None) -> Tensor | None:
    """A mask of the tokens at which a document or an attention chunk starts."""
    if positions is None:
        return None if chunk is None else torch.arange(length, device="cpu")[None] % chunk == 0
    starts = positions.diff(prepend=positions[:, :1] - 1) != 1
    if chunk is None:
        return starts
    places = torch.arange(length, device=positions.device)
    if hasattr(masking_utils, "remap_positions_for_packed_sequence"):  # Newer versions count chunks in each document.
        places = torch.where(starts.any(), positions, places)
    return starts | (places % chunk == 0)


def _attention(
    own: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **keywords: Any,
) -> Any:
    if args or not isinstance(attention_mask, _BandMask):
        return _own_attention(own, module)(module, query, key, value, attention_mask, *args, **keywords)
    request = AttentionCall(own, module, (query, key, value), attention_mask.band, keywords)
    out = attention_mask.serve(request)
    return request.by_own_function() if out is None else (out, None)


def _own_attention(own: str, module: nn.Module) -> Callable[..., Any]:
    return eager_attention_of(module) if own == "eager" else transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS[own]
