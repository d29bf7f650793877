"""Training some tokens' rows of a frozen embedding or head. The rows are a small parameter that overrides the weight's.

Neither the weight nor its gradient is ever copied or formed, so the cost grows only with the number of those tokens.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ductile.errors import InputError
from ductile.internals import own_parameters
from ductile.models.deferred import DeferredLogits
from ductile.models.tokens.tables import TokenTable
from ductile.nn.loss import Offsets
from ductile.nn.projection import ROWS_OFF, TOKEN_ROWS


def install_rows(table: TokenTable, ids: Sequence[int], rows: nn.Parameter) -> None:
    """Make the table use `rows` for the tokens `ids`, which are in ascending order."""
    module = table.module
    own_parameters(module)[TOKEN_ROWS] = rows
    module.register_buffer("token_ids", torch.tensor(ids, device="cpu"), persistent=False)
    if isinstance(module, nn.Embedding):
        vars(module)["forward"] = functools.partial(_embed, module)
    else:
        module.register_forward_hook(_correct_logits)


def _embed(embedding: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Run the module's own forward, which may scale or normalise what it looks up."""
    if vars(embedding).get(ROWS_OFF):
        return type(embedding).forward(embedding, *args, **kwargs)
    with _LookUp(embedding) as look_up:
        out = type(embedding).forward(embedding, *args, **kwargs)
    if not look_up.seen:
        raise InputError(f"single rows of a {type(embedding).__name__} cannot be trained. Name it in lora.train")
    return out


class _LookUp(TorchFunctionMode):
    """Puts the trained rows into the result of a look-up in one embedding."""

    def __init__(self, embedding: Any) -> None:
        super().__init__()
        self._embedding, self.seen = embedding, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out, embedding = func(*args, **(kwargs or {})), self._embedding
        if func is not F.embedding or args[1] is not embedding.weight:
            return out
        self.seen, tokens, ids = True, args[0].long().contiguous(), embedding.token_ids
        slots = torch.searchsorted(ids, tokens).clamp_(max=len(ids) - 1)
        # A turn token occurs many times in a row of data, so backward adds its gradients in fp32.
        trained = F.embedding(slots, embedding.token_rows.float()).to(out.dtype)
        return trained.where((ids.take(slots) == tokens).unsqueeze(-1), out)


def _correct_logits(head: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    """Add what the trained rows change. While they equal the weight's, the logits keep their bits."""
    if vars(head).get(ROWS_OFF):
        return logits
    change = head.token_rows - head.weight.index_select(0, head.token_ids)
    offsets = Offsets(head.token_ids, F.linear(inputs[0], change))
    if isinstance(logits, DeferredLogits):
        return DeferredLogits.of(replace(logits.head, offsets=offsets))
    return logits.index_add(-1, offsets.tokens, offsets.values)
