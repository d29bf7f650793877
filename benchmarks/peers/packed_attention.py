"""The GPU peer's attention within packed documents. Its masks and offsets are built before the timing starts."""

import inspect
import itertools
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

_VARLEN_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters  # not in torch 2.11


def _flex(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, scaling: float, **_: Any) -> Any:
    return flex_attention(query, key, value, block_mask=mask, scale=scaling, enable_gqa=True).transpose(1, 2), None


def _varlen(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, edges: Tensor, **row: Any
) -> Any:
    query, key, value = (heads[0].transpose(0, 1) for heads in (query, key, value))  # [length, heads, width]
    options = {"scale": scaling, "window_size": (-1, 0)}
    if _VARLEN_GROUPS_HEADS:
        options["enable_gqa"] = True
    else:
        key, value = (heads.repeat_interleave(module.num_key_value_groups, dim=1) for heads in (key, value))
    return varlen.varlen_attn(query, key, value, edges, edges, row["longest"], row["longest"], **options)[None], None


def implementation(options: list[str]) -> str:
    """Return the `attn_implementation`. Stock sdpa finds the documents by their positions, and builds a dense mask."""
    for option, function in (("flex", _flex), ("varlen", _varlen)):
        if option in options:
            transformers.AttentionInterface.register(name := f"documents_by_{option}", function)
            return name
    return "sdpa"


def arguments(rows: list[list[int]], options: list[str], device: torch.device) -> list[dict[str, Any]]:
    """Return the model's keyword arguments for each row of document lengths, all of one shape to avoid recompiles."""
    most, longest, found = max(map(len, rows)), max(map(max, rows)), []
    for lengths in rows:
        positions = torch.cat([torch.arange(length, device=device) for length in lengths])
        found.append(row := {"position_ids": positions[None]})
        if "varlen" in options:
            edges = [0, *itertools.accumulate(lengths + [0] * (most - len(lengths)))]
            row |= {"edges": torch.tensor(edges, dtype=torch.int32, device=device), "longest": longest}
        if "flex" in options:
            row["attention_mask"] = _block_mask((positions == 0).cumsum(0, dtype=torch.int32))
    return found


def _block_mask(document: Tensor) -> Any:
    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (document[query] == document[key])

    return create_block_mask(sees, None, None, len(document), len(document), document.device)
