"""A stable counting sort of a router's choices, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ductile.kernels.gpu.launch import launch
from ductile.kernels.routing import SortedChoices

_BLOCK = 2048


def sort_choices(chosen: Tensor, experts: int) -> SortedChoices:
    count = chosen.numel()
    if count > 2**31 - 2 * _BLOCK:
        return NotImplemented
    starts = chosen.new_empty(experts + 1, dtype=torch.int64)
    result = SortedChoices(starts, *(starts.new_empty(count) for _ in range(3)))
    sizes = count, experts, max(chosen.shape[1], 1)
    launch(_sort_choices, (experts + 1,), *result, chosen.long().contiguous(), *sizes, _BLOCK, num_warps=16)
    return result


@triton.jit(do_not_specialize=["count", "experts"])
def _sort_choices(starts, order, tokens, rows, chosen, count, experts, CHOICES: tl.constexpr, BLOCK: tl.constexpr):
    """A program reads all choices twice: to count those of earlier experts, and then to list its own expert's."""
    expert = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in tl.range(0, count, BLOCK, num_stages=3):
        earlier += (_keys(chosen, first + tl.arange(0, BLOCK), count, experts) < expert).to(tl.int32)
    row = tl.sum(earlier)
    tl.store(starts + expert, row)
    for first in tl.range(0, count, BLOCK, num_stages=3):
        places = first + tl.arange(0, BLOCK)
        mine = (_keys(chosen, places, count, experts) == expert) & (places < count)
        theirs = row + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(order + theirs, places, mine)
        tl.store(tokens + theirs, places // CHOICES, mine)
        tl.store(rows + places, theirs, mine)
        row += tl.sum(mine.to(tl.int32))


@triton.jit
def _keys(chosen, places, count, experts):
    """Load expert indices. An invalid one becomes `experts`, so that it sorts last."""
    values = tl.load(chosen + places, places < count, 0)
    return tl.where((places < count) & (values >= 0) & (values < experts), values.to(tl.int32), experts)
