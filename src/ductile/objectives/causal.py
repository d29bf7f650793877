"""Next-token prediction."""

import torch
from torch import Tensor

from ductile.data.microbatch import Microbatch
from ductile.objectives.language_model import LanguageModel
from ductile.objectives.objective import Loss, Objective
from ductile.parallel.model import ShardedModel


class Causal(Objective):
    """The targets' weighted cross-entropy."""

    one_pass = True

    def loss(self, batch: Microbatch, model: LanguageModel) -> Loss:
        loss, hits = model.cross_entropy(batch)
        return Loss(loss, batch.weight, {"token_accuracy": hits})


class CausalLoss:
    """The weighted sum of next-token cross-entropies, for a loop that has tensors of its own and no `Microbatch`."""

    def __init__(self, model: ShardedModel) -> None:
        self._model = LanguageModel(model)

    def __call__(
        self,
        input_ids: Tensor,
        labels: Tensor,
        weights: Tensor | None = None,
        *,
        scale: float = 1.0,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Collective. Run one round's forward pass. Pass the window's `scale`.

        The tensors are [rows, length], padded on the right. Labels are not shifted, and -100 marks those to ignore.
        For packed rows, `positions` starts again from 0 at each document. Documents then neither see nor predict each
        other, and a model that cannot keep them apart is refused.
        """
        ones, self._model.scale = torch.ones_like(labels), scale
        batch = Microbatch(input_ids, labels, ones if weights is None else weights, ones.bool(), 0, 0.0, positions)
        return self._model.cross_entropy(batch)[0]
