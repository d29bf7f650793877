"""All-reducing integer sums over replicas, a chunk at a time, with no second copy of them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ductile.parallel.replicas.stage import Stage
from ductile.state.progress import Schema, Share


class IntegerStage(Stage):
    """Adds flat int64 tensors exactly, and returns their sums rounded to fp32.

    Each rank adds up one slice, and all-gathers it only after rounding. So a value travels as 8 bytes and then as 4.
    """

    def reduce(
        self, gradients: Mapping[str, Tensor], share: Share, schema: Schema
    ) -> tuple[dict[str, Tensor], int | float]:
        group, arriving, gathering = self.group, {}, {}
        with group.together(repr(schema)) as vote:
            pass
        vote.agreed("the chunk of sums to add")
        for name, values in gradients.items():
            size = -(-len(values) // group.world)
            lengths = [min(size, max(0, len(values) - rank * size)) for rank in range(group.world)]
            mine = lengths[group.rank]
            arriving[name] = size, mine, group.all_to_all(values, lengths, [mine] * group.world)
        for name, (size, mine, pending) in arriving.items():
            total, *others = pending.wait().view(group.world, mine)
            for other in others:
                total.add_(other)
            rounded = total.new_empty(size, dtype=torch.float32)
            rounded[:mine] = total
            gathering[name] = group.all_gather(rounded)
        results = {name: pending.wait().view(-1)[: len(gradients[name])] for name, pending in gathering.items()}
        return results, group.world


def floats_in(flat: Tensor) -> Tensor:
    """An fp32 tensor of the same length, in the first half of an int64 tensor's memory."""
    return flat.view(torch.float32)[: len(flat)]
