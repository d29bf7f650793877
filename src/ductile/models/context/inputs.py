"""The arguments with which a transformers model runs on one slice of its rows."""

import functools
from typing import Any

import torch
from torch import Tensor

from ductile.kernels.attention import attend
from ductile.layout.context import TokenSlice
from ductile.models.layers.attention_interface import AttentionCall, Serve, marked_mask
from ductile.parallel.context.heads import attend_across
from ductile.parallel.context.ranks import Slices
from ductile.transport.device import upload, without_autocast

_FIXED_ROPE = {"default", "linear", "llama3", "yarn", "proportional"}


def spare_places(model: Any) -> int:
    """1 if the model's RoPE may depend on the row's length, and otherwise 0.

    Such a RoPE looks for the largest position that it is given. So every slice gets padding that has that position.
    """
    kinds = [vars(module).get("rope_type") for module in model.modules()]
    kinds = [each for kind in kinds if kind for each in (kind.values() if isinstance(kind, dict) else [kind])]
    return int(not _FIXED_ROPE.issuperset(kinds))


def sliced_inputs(
    slices: Slices, input_ids: Tensor, positions: Tensor | None, padding: int | None, *, exact: bool
) -> dict[str, Tensor]:
    """The model's keyword arguments for this rank's slice. `positions` is given for packed rows only.

    By default a slice is padded with a token of the row. Padding attends to nothing, so with the zero embedding of a
    padding token it would stay zero in every layer, and a model's square root of its norm would have no gradient.
    """
    serve, padding = functools.partial(_serve, slices, exact), int(input_ids[0, 0]) if padding is None else padding
    inputs = inputs_of(slices.mine, input_ids, positions, padding, serve, slices.group.device)
    slices.mark(inputs["attention_mask"])
    return inputs


def inputs_of(
    mine: TokenSlice, input_ids: Tensor, positions: Tensor | None, padding: int, serve: Serve, device: torch.device
) -> dict[str, Tensor]:
    """The model's keyword arguments for a slice. `serve` gets the slice's heads, and the band of the whole rows."""
    places = torch.arange(mine.length, device="cpu")[None] if positions is None else positions
    return {
        "input_ids": upload(mine.take(input_ids, padding), device),
        "position_ids": upload(mine.take(places, places.max()), device),
        "attention_mask": marked_mask((len(input_ids), mine.width), device, serve, positions, mine.length),
    }


def _serve(slices: Slices, exact: bool, request: AttentionCall) -> Tensor:
    if (options := request.options(exact, slices.mine.width)) is None:
        raise RuntimeError("this model's attention asks for more than it did when it was sharded")

    def kernel(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        return attend(query, key, value, sinks, request.band, options)

    with without_autocast(slices.group.device):  # Under autocast, the exchange casts all to the values' dtype.
        return attend_across(slices, kernel, *request.inputs, request.sinks)
