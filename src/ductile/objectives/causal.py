"""A sharded transformers model's loss on one microbatch."""

from typing import Any

import torch
from torch import Tensor, nn

from ductile.internals import own_buffers
from ductile.models.deferred import DeferredLogits, deferring
from ductile.models.layers.attention_interface import upload_positions
from ductile.models.probe import require_packable
from ductile.nn.loss import IGNORED, cross_entropy_sum, head_cross_entropy_sum
from ductile.parallel.model import ShardedModel
from ductile.transport.device import upload


class CausalLoss:
    """The weighted sum of next-token cross-entropies, with the head applied only at targets and in chunks."""

    def __init__(self, model: ShardedModel) -> None:
        self._model = model
        module: Any = model.module
        self._head = module.get_output_embeddings()
        self._rotaries = [
            (
                member,
                {key: value for key, value in vars(member).items() if type(value) in (int, float)},
                {**own_buffers(member)},
            )
            for member in module.modules()
            if any(key.endswith("max_seq_len_cached") for key in vars(member))
        ]

    def __call__(
        self,
        input_ids: Tensor,
        labels: Tensor,
        weights: Tensor | None = None,
        *,
        scale: float = 1.0,
        positions: Tensor | None = None,
    ) -> Tensor:
        """One round's forward. Pass the window's `scale`.

        The tensors are [rows, length], padded on the right. Labels are not shifted, and -100 marks those to ignore.
        For packed rows, `positions` starts again from 0 at each document. Documents then neither see nor predict each
        other, and a model that cannot keep them apart is refused.
        """
        length, device = input_ids.shape[1], self._model.group.device
        wanted, packed = labels[:, 1:] != IGNORED, {}
        if positions is not None:
            wanted, packed = wanted & (positions[:, 1:] != 0), {"position_ids": upload_positions(positions, device)}
        rows, before = wanted.nonzero(as_tuple=True)
        places = upload(rows * length + before, device)
        targets = upload(labels[rows, before + 1].long(), device)
        factors = torch.ones(len(rows)) if weights is None else weights[rows, before + 1]
        factors = upload(factors.float(), device)

        self._reset_rotaries()
        with self._model.forward_pass():
            if packed:
                require_packable(self._model.module)
            with deferring(self._head):
                # No mask is needed: padding comes last, and no position sees a later one. With a mask or a cache,
                # transformers would also stop telling documents apart by their positions.
                ids = upload(input_ids, device)
                logits = self._model.module(input_ids=ids, use_cache=False, return_dict=True, **packed).logits
            if isinstance(logits, DeferredLogits):
                if logits.value is None and logits.shape[:-1] == input_ids.shape:
                    head = logits.head
                    transform = head.transform if head.operations else None
                    hidden = _at(head.hidden, places)
                    return head_cross_entropy_sum(hidden, head.weight, head.bias, targets, factors, transform, scale)
                logits = logits.computed()
            return cross_entropy_sum(_at(logits[:, -length:], places), targets, factors)

    def _reset_rotaries(self) -> None:
        """Keeps the bits: dynamic RoPE remembers the longest row that this rank has seen."""
        for member, numbers, buffers in self._rotaries:
            for key in [key for key in vars(member) if key.endswith("max_seq_len_cached")]:
                nn.Module.__delattr__(member, key)
            vars(member).update(numbers)
            own_buffers(member).update(buffers)


def _at(values: Tensor, positions: Tensor) -> Tensor:
    # Keeps the bits: on several threads, the backward of values[positions] adds in an order of its own.
    return values.flatten(0, 1).index_select(0, positions)
