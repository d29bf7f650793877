"""The output head fused with a loss for each token, so that only one chunk of logits is in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.autograd import first_order
from ductile.kernels.linears import linear
from ductile.kernels.loss import cross_entropy, rows_at_once, top_tokens
from ductile.kernels.matmul import matmul
from ductile.nn.vocabulary import SplitVocabulary

Transform = Callable[[Tensor], Tensor]
ChunkLoss = Callable[[slice, Tensor, Tensor | None], Tensor]
"""`loss(chunk, logits, factors)` returns each row's loss. With factors, it overwrites the logits with the gradient of
sum(factor x loss). The logits are the head's output, before any transform."""

IGNORED = -100
"""The label of a position that the loss ignores."""

_MIN_CHUNK_ROWS = 512


@dataclass(frozen=True, eq=False)
class Offsets:
    """A term that is added to the logits of a few tokens, such as those whose rows are trained in a frozen head."""

    tokens: Tensor  # [count]
    values: Tensor  # [..., count], with the leading dims of the hidden states


@dataclass(frozen=True, eq=False)
class Logits:
    """The logits `transform(linear(hidden, weight, bias))` of some tokens, which are never computed all at once.

    Without a weight, `hidden` is the logits, because the model has computed them itself. The transform is elementwise.

    With a `vocabulary`, the tensors describe this tensor rank's slice of the logits, and every use is collective. The
    input of a `weight` is still whole, and a loss may also use it as it would on one rank.
    """

    hidden: Tensor  # [tokens, width]
    weight: Tensor | None = None  # [vocabulary, width]
    bias: Tensor | None = None
    transform: Transform | None = None
    offsets: Offsets | None = None  # added before the transform
    vocabulary: SplitVocabulary | None = None

    def split_over(self, vocabulary: SplitVocabulary) -> "Logits":
        """These logits, if the head is this rank's slice while the offsets and the head's input are whole."""
        if offsets := self.offsets:
            places, here = vocabulary.locate(offsets.tokens)
            offsets = Offsets(places, vocabulary.ranks.share(offsets.values).where(here, 0))
        return replace(self, offsets=offsets, vocabulary=vocabulary)

    @property
    def are_given(self) -> bool:
        """Whether `hidden` is all the logits, so that plain torch can compute a loss from it."""
        return self.weight is None and self.vocabulary is None

    def rows(self, chunk: slice) -> Tensor:
        """Compute the logits of some of the tokens, over the whole vocabulary."""
        return self.vocabulary.join(self.own_rows(chunk)) if self.vocabulary else self.own_rows(chunk)

    def own_rows(self, chunk: slice) -> Tensor:
        """This rank's slice of `rows`."""
        hidden = self._for_slice(self.hidden[chunk])
        raw = hidden if self.weight is None else linear(hidden, self.weight, self.bias)
        return self.final(raw.index_add(1, self.offsets.tokens, self.offsets.values[chunk]) if self.offsets else raw)

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        """The tensors that the logits are computed from, as the autograd functions below take them."""
        offsets = (self.offsets.values, self.offsets.tokens) if self.offsets else (None, None)
        return self._for_slice(self.hidden), self.weight, self.bias, *offsets

    def _for_slice(self, hidden: Tensor) -> Tensor:
        """Each slice of the head gives its input only a part of the gradient."""
        return self.vocabulary.ranks.share(hidden) if self.vocabulary and self.weight is not None else hidden

    def final(self, raw: Tensor) -> Tensor:
        return self.transform(raw) if self.transform else raw

    def copy(self) -> "Logits":
        """Return these logits with their own copy of the head, which outlives the forward pass of a sharded model."""
        weight, bias = (None if tensor is None else tensor.detach().clone() for tensor in (self.weight, self.bias))
        return replace(self, hidden=self.hidden.detach(), weight=weight, bias=bias)


def cross_entropy_sum(logits: Logits, labels: Tensor, weights: Tensor, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    """Return sum(weight x cross-entropy) in fp32, and whether each label is the most likely token.

    The gradients are computed during forward. `scale` is the expected gradient of the result, such as a loss scale:
    applying it this early keeps small fp16 gradients from underflowing. Backward corrects for any other value.
    """
    if logits.are_given:
        losses = F.cross_entropy(logits.hidden.float(), labels, reduction="none")
        return (losses * weights).sum(), top_tokens(logits.hidden.detach()) == labels
    tops = torch.empty_like(labels)

    def chunk_loss(chunk: slice, raw: Tensor, factors: Tensor | None) -> Tensor:
        if logits.vocabulary:
            losses, tops[chunk] = _over_slices(raw, labels[chunk], factors, logits.transform, logits.vocabulary)
            return losses
        tops[chunk] = top_tokens(raw)  # Models only scale, shift and soft-cap their logits, which keeps the order.
        return _cross_entropies(raw, labels[chunk], factors, logits.transform)

    return weighted_sum(logits, chunk_loss, weights, scale), tops == labels


def weighted_sum(logits: Logits, chunk_loss: ChunkLoss, weights: Tensor, scale: float) -> Tensor:
    """Return sum(weight x loss) for logits that are not given. `scale` is as in `cross_entropy_sum`."""
    inputs = logits.inputs
    wanted = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in inputs]
    return _WeightedSum.apply(chunk_loss, weights, scale, wanted, *inputs)


def log_probabilities(logits: Logits, labels: Tensor) -> Tensor:
    """Return each label's log-probability in fp32. Backward computes the logits again, a chunk at a time."""
    if logits.are_given:
        return -F.cross_entropy(logits.hidden.float(), labels, reduction="none")

    def chunk_loss(chunk: slice, raw: Tensor, factors: Tensor | None) -> Tensor:
        if logits.vocabulary:
            return _over_slices(raw, labels[chunk], factors, logits.transform, logits.vocabulary)[0]
        return _cross_entropies(raw, labels[chunk], factors, logits.transform)

    return -_EachLoss.apply(chunk_loss, *logits.inputs)


def chunk_rows(targets: int, width: int, device: torch.device) -> int:
    """The number of rows in a chunk of logits, chosen so that a chunk is about as large as the head's weight gradient.

    With several chunks, that gradient is accumulated in an fp32 buffer, so up to four chunks need as much memory as one
    large one. A GPU, where each pass over that buffer is costly, therefore runs up to four as one.
    """
    rows = max(width, _MIN_CHUNK_ROWS)
    return targets if device.type != "cpu" and rows < targets <= 4 * rows else rows


def slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _through_head(
    inputs: Sequence[Any], loss: ChunkLoss, factors: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """Return each row's loss, and the `wanted` gradients of sum(factor x loss) for the `Logits.inputs`."""
    hidden, weight, bias, offsets, tokens = inputs
    width = 0 if weight is None else weight.shape[1]  # Keeps the ranks in step: their slices' widths may differ.
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    d_hidden = torch.empty_like(hidden) if wanted[0] else None
    d_bias = hidden.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None
    d_weight, d_offsets = None, torch.empty_like(offsets) if wanted[3] else None
    for chunk in [*slices(len(hidden), chunk_rows(len(hidden), width, hidden.device))] or [slice(0, 0)]:
        logits = hidden[chunk].clone() if weight is None else linear(hidden[chunk], weight, bias)
        if offsets is not None:
            logits.index_add_(1, tokens, offsets[chunk])
        losses[chunk] = loss(chunk, logits, None if factors is None else factors[chunk])
        if d_offsets is not None:
            d_offsets[chunk] = logits.index_select(1, tokens)
        if d_hidden is not None and weight is None:
            d_hidden[chunk] = logits
        elif d_hidden is not None:
            matmul(logits, weight, out=d_hidden[chunk])
        if d_bias is not None:
            d_bias += logits.sum(dim=0, dtype=torch.float32)
        if wanted[1] and d_weight is None:
            d_weight = matmul(logits.T, hidden[chunk])
        elif d_weight is not None:
            d_weight = d_weight.float()
            d_weight.add_(matmul(logits.T, hidden[chunk]))
        del logits  # before the next chunk's are allocated
    gradients = d_hidden, d_weight, d_bias, d_offsets, None
    return losses, [
        None if gradient is None else gradient.to(hidden.dtype if weight is None else weight.dtype)
        for gradient in gradients
    ]


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, loss: ChunkLoss, weights: Tensor, scale: float, wanted: list[bool], *inputs: Tensor | None
    ) -> Tensor:
        factors, ctx.scale = weights * scale if any(wanted) else None, scale
        losses, ctx.gradients = _through_head(inputs, loss, factors, wanted)
        return (losses * weights).sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        factor = d_loss / ctx.scale
        if factor.device.type != "cpu" or factor != 1:
            gradients = [None if gradient is None else gradient.mul_(factor) for gradient in gradients]
        return None, None, None, None, *gradients


class _EachLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: ChunkLoss, *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.loss = loss
        return _through_head(inputs, loss, None, [False] * len(inputs))[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_through_head(ctx.saved_tensors, ctx.loss, d_losses.contiguous(), ctx.needs_input_grad[1:])[1]


def _cross_entropies(logits: Tensor, labels: Tensor, factors: Tensor | None, transform: Transform | None) -> Tensor:
    """Each row's cross-entropy. With `factors`, the logits are overwritten by the gradient of sum(factor x loss)."""
    if transform is None:
        return cross_entropy(logits, labels, factors)
    losses, step = logits.new_empty(len(logits), dtype=torch.float32), rows_at_once(logits)
    for rows in slices(len(logits), step):
        with torch.set_grad_enabled(factors is not None):
            final = transform(raw := logits[rows].detach().requires_grad_())
        gradient = final.detach().clone(memory_format=torch.contiguous_format)
        losses[rows] = cross_entropy(gradient, labels[rows], None if factors is None else factors[rows])
        if factors is not None:
            logits[rows] = torch.autograd.grad(final, raw, gradient)[0]
    return losses


def top_of_slice(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's most likely token in a slice of the logits, and its logit in fp32."""
    tops = top_tokens(logits)
    return tops, logits.gather(1, tops[:, None])[:, 0].float()


def top_of_all(tops: Tensor, logits: Tensor, vocabulary: SplitVocabulary) -> Tensor:
    """The most likely tokens, from every rank's `top_of_slice` as [ranks, rows]. The first of equals wins."""
    ranks = logits.argmax(dim=0)
    return ranks * len(vocabulary.tokens_of(0)) + tops.gather(0, ranks[None])[0].long()


def _over_slices(
    logits: Tensor, labels: Tensor, factors: Tensor | None, transform: Transform | None, vocabulary: SplitVocabulary
) -> tuple[Tensor, Tensor]:
    """Collective. `_cross_entropies` for a slice of the logits, and each row's most likely token.

    A rank takes the cross-entropy within its slice, against the label if that lies there and else against its own top
    token. One all-gather of five numbers a row then gives the loss, and the share of the probability that lies in each
    slice. The gradient is the slice's own times that share, except in the column that stood for the label.
    """
    (places, here), (tops, top_logits) = vocabulary.locate(labels), top_of_slice(logits)
    columns = places.where(here, tops)
    with torch.enable_grad():
        raw = logits.gather(1, columns[:, None]).requires_grad_()
        chosen = (transform(raw) if transform else raw)[:, 0].float()
    mine = torch.stack([_cross_entropies(logits, columns, None, transform), chosen.detach(), here, tops, top_logits])
    within, all_chosen, holds, all_tops, all_top_logits = vocabulary.ranks.stack(mine).unbind(1)
    above_label = all_chosen - all_chosen.where(holds > 0, 0).sum(dim=0)
    masses = within + above_label  # the log of each slice's probability over the label's
    losses, rank = masses.logsumexp(dim=0), vocabulary.ranks.group.rank
    if factors is not None:
        _cross_entropies(logits, columns, factors * (masses[rank] - losses).exp(), transform)
        d_chosen = (-losses).expm1().where(here, (above_label[rank] - losses).exp()) * factors
        logits.scatter_(1, columns[:, None], torch.autograd.grad(chosen, raw, d_chosen)[0])
    return losses, top_of_all(all_tops, all_top_logits, vocabulary)
