"""Whether our attention computes what a transformers model's own does.

No config field says so: a model may add biases, overlay its mask, or pick keys by an index. So a copy runs each kind of
its layers on the CPU, with random weights, first with its own attention and then with ours.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ductile.internals import attention_implementation, set_attention_implementation
from ductile.kernels.attention import attention
from ductile.kernels.trials.attention import Heads
from ductile.models.isolation import probing
from ductile.models.layers.attention_interface import NAMES, AttentionCall, install
from ductile.models.probe import output_of, packed_sample, random_copy, stop_after_each_kind
from ductile.nn.experts import routing_of

# Upper limits on the copy's config. Windows and chunks have an effect only if they are shorter than the sample.
_SHRUNK = {"sliding_window": 21, "attention_chunk_size": 34}
_SHRUNK |= {"floor_scale": 8}  # the place from which Llama 4 scales its queries
# Feed-forwards only cost time, and so do the states and the chunks of a Mamba layer's scan.
_SHRUNK |= dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_intermediate_size"], 16)
_SHRUNK |= dict.fromkeys(["mamba_d_state", "ssm_state_size", "state_size", "mamba_chunk_size", "chunk_size"], 8)
_WIDTHS = "hidden_size", "num_attention_heads", "num_key_value_heads"
_PADDED_LENGTH = 12
_OWN = {ours: theirs for theirs, ours in NAMES.items()}


@dataclass(frozen=True)
class Verdict:
    heads: tuple[Heads, ...]  # each configuration of attention heads in the model
    reads_positions: bool  # whether its masks keep documents apart


_verdicts: dict[object, Verdict | None] = {}


def probe(model: Any) -> Verdict | None:
    """What our attention needs to know about the model, or None if the model must keep its own."""
    if (own := own_attention(model)) not in NAMES:
        return None
    key = type(model), own, model.config.to_json_string()
    if key not in _verdicts:
        with probing():
            _verdicts[key] = _try(model)
    return _verdicts[key]


def own_attention(model: Any) -> str:
    """The name of the attention implementation that the model had before it was given ours."""
    name = attention_implementation(model.config.get_text_config())
    return _OWN.get(name, name)


def small_copies(original: Any) -> Iterator[Any]:
    """A narrow random copy, and then one of full width.

    The first may not run, if other sizes in the config depend on those that it changes.
    """
    for narrow in (True, False):
        try:
            model = _small_copy(original, narrow)
        except Exception:
            continue
        yield model


def _try(original: Any) -> Verdict | None:
    for model in small_copies(original):
        try:
            stop_after_each_kind(model)
            calls = _calls(model)
            expected = [output_of(model, **call) for call in calls]
        except Exception:
            continue
        with suppress(Exception):
            return _compare(model, calls, expected)
        break
    return None


def _small_copy(original: Any, narrow: bool) -> Any:
    """A random copy. `narrow` reduces it to as few as two key heads, keeping the head size and the GQA group size."""
    config = copy.deepcopy(original.config)
    for part in (config, text := config.get_text_config()):  # The config may be shared with a model that has ours.
        name = attention_implementation(part)
        set_attention_implementation(part, _OWN.get(name, name))
    vars(text).update({name: min(n, size) for name, size in _SHRUNK.items() if type(n := vars(text).get(name)) is int})
    if narrow:
        sizes = {name: getattr(text, name) for name in _WIDTHS if hasattr(text, name)}
        common, fewest = math.gcd(*sizes.values()), min(sizes.values())
        divisor = max((d for d in range(2, fewest // 2 + 1) if common % d == 0), default=1)
        for name, size in sizes.items():
            setattr(text, name, size // divisor)
    model = random_copy(type(original), config)
    if attention_implementation(model.config.get_text_config()) != attention_implementation(text):
        raise ValueError("the copy has another attention than the original")
    # Rounding can change a router's choice, so the experts are zeroed to make that choice irrelevant.
    for parameter in (p for module in model.modules() if routing_of(module) for p in module.parameters()):
        parameter.data = parameter.new_zeros(()).expand(parameter.shape)
    return model


def _calls(model: Any) -> list[dict[str, Tensor]]:
    ids, positions = packed_sample(model)
    padding = torch.arange(_PADDED_LENGTH)[None] != 2
    return [
        {"input_ids": ids, "position_ids": positions},
        {"input_ids": ids},
        {"input_ids": ids[:, :_PADDED_LENGTH], "attention_mask": padding.long()},  # runs the model's own attention
    ]


def _compare(model: Any, calls: list[dict[str, Tensor]], expected: list[Tensor]) -> Verdict | None:
    heads: list[Heads] = []

    def serve(request: AttentionCall) -> Tensor:
        if (options := request.options(exact=True)) is None:
            raise ValueError("it asks for more than our attention computes")
        # The model's scores may be too small to show a cap, or too large to show a sink.
        louder = replace(request, inputs=_of_all_magnitudes(request.inputs, options.scale))
        ours = attention.plain(*louder.inputs, louder.sinks, louder.band, options)
        if not is_close(ours, louder.by_own_function()[0]):
            raise ValueError("its own function computes something else")
        heads.append(Heads.of(*request.inputs, request.sinks, options))
        return attention.plain(*request.inputs, request.sinks, request.band, options)

    for reads_positions in (True, False):
        hooks = install(model, serve, reads_positions)
        if all(is_close(output_of(model, **call), out) for call, out in zip(calls, expected, strict=True)):
            return Verdict(tuple(dict.fromkeys(heads)), reads_positions) if heads else None
        for hook in hooks:
            hook.remove()
    return None


def _of_all_magnitudes(inputs: tuple[Tensor, Tensor, Tensor], scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Random inputs of the same shapes. The scores' standard deviation grows from 0.1 to 30 along the queries."""
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype) for tensor in inputs)
    spreads = torch.logspace(-1, 1.5, query.shape[2], dtype=query.dtype)[:, None]
    return query * spreads / (scale * query.shape[3] ** 0.5), key, value


def is_close(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).norm() < 1e-4 * theirs.norm())  # Rounding gives 1e-6.
