"""All-reducing integer sums over replicas, a chunk at a time, with no second copy of them."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from ductile.parallel.replicas.stage import Stage, batches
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


class Chunk(nn.Module):
    """Slices of flat int64 sums. To a reduction plan they are a module's parameters, which here take no memory."""

    def __init__(self, parts: Sequence[tuple[Tensor, slice]]) -> None:
        super().__init__()
        self._parts = {str(index): part for index, part in enumerate(parts)}
        self.sums = {name: flat[part] for name, (flat, part) in self._parts.items()}
        for name, sums in self.sums.items():
            self.register_parameter(name, nn.Parameter(sums.new_empty((), dtype=torch.float32).expand(len(sums))))

    def write(self, totals: Mapping[str, Tensor], unit: float) -> None:
        """Store totals x unit in `floats_in` the sums. That overwrites only this chunk and earlier ones."""
        for name, (flat, part) in self._parts.items():
            torch.mul(totals[name], unit, out=floats_in(flat)[part])

    def unwrite(self, unit: float, *, keep: bool) -> None:
        """Make the sums integers again, after later chunks. They get the totals if `keep`, and otherwise zeros."""
        for flat, part in self._parts.values():
            flat[part] = floats_in(flat)[part] * (1 / unit) if keep else 0


def floats_in(flat: Tensor) -> Tensor:
    """An fp32 tensor of the same length, in the first half of an int64 tensor's memory."""
    return flat.view(torch.float32)[: len(flat)]


def chunks_of(flats: Sequence[Tensor], length: int) -> Iterator[Chunk]:
    named = {str(index): flat for index, flat in enumerate(flats)}
    return (Chunk([(named[name], part) for name, part in batch]) for batch in batches(named, length))
