"""The tokens of a microbatch that are predicted, with their logits."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.data.microbatch import Microbatch
from ductile.nn.loss import Logits
from ductile.parallel.context.ranks import Slices
from ductile.transport.device import upload


@dataclass(frozen=True, eq=False)
class Targets:
    """The tokens of a microbatch that are predicted, in its order. The tensors are on the model's device."""

    logits: Logits
    labels: Tensor
    weights: Tensor
    places: Tensor  # of the token before each, in the flattened microbatch


@dataclass(frozen=True, eq=False)
class OwnTargets(Targets):
    """The targets that this rank's tokens predict. Without context parallelism, those are all."""

    slices: Slices | None

    @staticmethod
    def places_in(batch: Microbatch, slices: Slices | None) -> tuple[Tensor, Tensor]:
        """The places of the tokens that predict them, in the flattened microbatch and in the flattened slice."""
        length = batch.input_ids.shape[1]
        tokens, width = (slices.mine.tokens, slices.mine.width) if slices else (range(length), length)
        rows, before = batch.targets[:, tokens.start + 1 : tokens.stop + 1].nonzero(as_tuple=True)
        return rows * length + tokens.start + before, rows * width + before

    def total(self, values: Tensor) -> Tensor:
        """Collective. From a sum over these targets to the sum over the microbatch's. It is differentiable."""
        return self.slices.total(values) if self.slices else values

    def of_all_ranks(self, batch: Microbatch) -> Targets:
        """Collective. All the microbatch's targets. Only their hidden states travel, and not their logits."""
        if (slices := self.slices) is None:
            return self
        places, device = self.places_in(batch, None)[0], self.places.device
        holders = places % slices.mine.length // slices.mine.size
        counts = holders.bincount(minlength=slices.group.world)
        most = max(1, int(counts.max()))
        # Each target's row among those that are gathered: its holder's come in the microbatch's order.
        in_order = holders.argsort(stable=True).argsort()
        rows = upload(holders * most + in_order - (counts.cumsum(0) - counts)[holders], device)

        def joined(values: Tensor) -> Tensor:
            return slices.gather(F.pad(values, (0, 0, 0, most - len(values)))).flatten(0, 1).index_select(0, rows)

        logits = replace(self.logits, hidden=joined(self.logits.hidden))
        if offsets := logits.offsets:
            logits = replace(logits, offsets=replace(offsets, values=joined(offsets.values)))
        labels = upload(batch.labels.flatten()[places + 1].to(torch.int64), device)
        weights = upload(batch.weights.flatten()[places + 1].float(), device)
        return Targets(logits, labels, weights, upload(places, device))
