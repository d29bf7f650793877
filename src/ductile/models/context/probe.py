"""Finding out by experiment whether a transformers model can run on slices of its rows.

It can if tokens meet nowhere but in the attention interface, and if `position_ids` alone tells a token its place. So a
small copy runs a row whole, and then one slice at a time, with the attention's results replayed from the whole row.
Each slice must give every attention call, and the head, what its tokens gave them before.
"""

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.kernels.attention import attention
from ductile.layout.context import TokenSlice
from ductile.models.context.inputs import inputs_of, spare_places
from ductile.models.deferred import deferring
from ductile.models.isolation import probing
from ductile.models.layers.attention_interface import NAMES, AttentionCall, register
from ductile.models.layers.attention_probe import is_close, own_attention, probe, small_copies
from ductile.models.probe import packed_sample

_DEGREE = 3
_NOT_CAUSAL_ATTENTION = (
    "it does not compute plain causal attention in transformers' attention interface, where the heads are exchanged"
)
_MIXES_TOKENS = (
    "a slice of a row does not give what the whole row gives. It mixes tokens outside its attention, as convolutions "
    "and recurrences do, or it does not take their places from position_ids"
)

_objections: dict[object, str | None] = {}


def require_sliceable(model: Any, degree: int) -> None:
    """Refuse a model that context parallelism would train wrongly. It reads no weights."""
    if degree > 1 and (objection := objection_to_slicing(model)):
        raise InputError(
            f"the context degree (layout.context) must be 1 for this {model.config.model_type} model: {objection}"
        )


def objection_to_slicing(model: Any) -> str | None:
    """Why the model cannot run on slices of its rows, or None if it can."""
    own, config = own_attention(model), model.config.get_text_config()
    if own not in NAMES:
        return f"its attention implementation is {own}, and must be sdpa or eager"
    for key in ("layerdrop", "decoder_layerdrop"):
        if getattr(config, key, 0):
            return f"its {key} is not 0, so the ranks of a row would skip different layers"
    if (kind := (type(model), own, model.config.to_json_string())) not in _objections:
        with probing():
            _objections[kind] = _try(model) if probe(model) else _NOT_CAUSAL_ATTENTION
    return _objections[kind]


def _try(original: Any) -> str | None:
    for model in small_copies(original):
        try:
            ids = packed_sample(model)[0]
            expected = _run(model, {"input_ids": ids})
        except Exception:
            continue
        with suppress(Exception):
            if all(_comparisons(model, ids, *expected)):
                return None
        return _MIXES_TOKENS
    return "a small copy of it does not run, so it cannot be shown to work on slices of a row"


def _comparisons(model: Any, ids: Tensor, hidden: Tensor, scores: Tensor | None) -> Iterator[bool]:
    register(model)
    recording, length, cpu = _Recording(), ids.shape[1], torch.device("cpu")
    padding = 0 if scores is None else model.config.get_text_config().pad_token_id or 0
    whole = _run(model, inputs_of(TokenSlice(length), ids, None, padding, recording.record, cpu))[0]
    yield is_close(whole, hidden)
    for rank in range(_DEGREE):
        mine, calls = TokenSlice(length, rank, _DEGREE, spare_places(model)), iter(recording.calls)
        replay = functools.partial(_replay, mine, calls)
        ours, our_scores = _run(model, inputs_of(mine, ids, None, padding, replay, cpu))
        yield _is_slice(mine, ours, whole) and next(calls, None) is None
    yield scores is None or (our_scores is not None and is_close(our_scores, scores))  # The last slice has the score.


@dataclass
class _Recording:
    calls: list[tuple[AttentionCall, Tensor]] = field(default_factory=list)

    def record(self, request: AttentionCall) -> Tensor:
        if (options := request.options(exact=True)) is None:
            raise ValueError("it asks for more than our attention computes")
        self.calls.append((request, out := attention.plain(*request.inputs, request.sinks, request.band, options)))
        return out.clone()


def _replay(mine: TokenSlice, calls: Iterator[tuple[AttentionCall, Tensor]], request: AttentionCall) -> Tensor:
    whole, out = next(calls)
    pairs = zip(request.inputs, whole.inputs, strict=True)
    same = all(_is_slice(mine, ours.transpose(1, 2), theirs.transpose(1, 2)) for ours, theirs in pairs)
    same &= request.options(True, mine.width) == whole.options(True) and request.band.limits.equal(whole.band.limits)
    if not same:
        raise ValueError("the slice's attention has other inputs")
    return mine.take(out, 0)


def _is_slice(mine: TokenSlice, ours: Tensor, whole: Tensor) -> bool:
    tokens = mine.tokens
    return ours.shape[1] == mine.width and is_close(ours[:, : len(tokens)], whole[:, tokens.start : tokens.stop])


def _run(model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
    """The input of the model's head, and its scores if that is a score head. No logits are computed."""
    language_head, seen = model.get_output_embeddings(), []
    head = model.score if language_head is None else language_head
    with head.register_forward_pre_hook(lambda _, args: seen.append(args[0])), deferring(language_head):
        output = model(**inputs, use_cache=False, return_dict=True)
    return seen[-1], output.logits if language_head is None else None
