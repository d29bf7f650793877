"""The cross-entropy in one launch, which reads the logits twice and writes them once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ductile.kernels.gpu.launch import launch, takes

_BLOCK = 8192


def cross_entropy(logits: Tensor, labels: Tensor, factors: Tensor | None) -> Tensor:
    if not takes(logits) or labels.dtype != torch.int64:
        return NotImplemented
    rows, vocabulary = logits.shape
    losses, block = logits.new_empty(rows, dtype=torch.float32), min(_BLOCK, triton.next_power_of_2(vocabulary))
    labels, factors = labels.expand(rows).contiguous(), None if factors is None else factors.expand(rows).contiguous()
    sizes = logits.stride(0), vocabulary
    launch(_cross_entropy, (rows,), logits, labels, factors, losses, *sizes, block, num_warps=max(1, block // 512))
    return losses


@triton.jit
def _cross_entropy(logits, labels, factors, losses, stride, vocabulary, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    label = tl.load(labels + row)
    # A kernel cannot raise. A label outside the vocabulary gives NaN, which the optimizer step refuses.
    known = (label >= 0) & (label < vocabulary)
    chosen = tl.where(known, tl.load(logits + label, known, 0.0).to(tl.float32), float("nan"))
    largest = tl.full((), -3e38, tl.float32)  # finite, so that a block of masked logits gives 0 and not NaN
    total = tl.zeros((), tl.float32)
    for start in range(0, vocabulary, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(logits + at, at < vocabulary, float("-inf")).to(tl.float32)
        grown = tl.maximum(largest, tl.max(x))
        total = total * tl.exp(largest - grown) + tl.sum(tl.exp(x - grown))
        largest = grown
    log_total = tl.log(total)
    tl.store(losses + row, log_total - (chosen - largest))
    if factors is not None:
        tl.debug_barrier()  # Every thread has read the label's logit before one overwrites it.
        factor = tl.where(known, tl.load(factors + row).to(tl.float32), float("nan"))
        for start in range(0, vocabulary, BLOCK):
            at = start + tl.arange(0, BLOCK)
            probability = tl.exp(tl.load(logits + at, at < vocabulary, 0.0).to(tl.float32) - largest - log_total)
            gradient = tl.where(at == label, probability - 1.0, probability) * factor
            tl.store(logits + at, gradient.to(logits.dtype.element_ty), at < vocabulary)
