"""The divergence between a student's and a teacher's next-token distributions, with both heads run in chunks."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.loss import rows_at_once, top_tokens
from ductile.nn.loss import Logits, slices, top_of_all, top_of_slice, weighted_sum
from ductile.nn.vocabulary import SplitVocabulary


@dataclass(frozen=True)
class Divergence:
    """A token's loss is (1 - share) x temperature^2 x KL + share x cross-entropy."""

    reverse: bool = False  # KL(student || teacher) in place of KL(teacher || student)
    temperature: float = 1.0
    share: float = 0.0

    def sum(
        self, student: Logits, teacher: Logits, labels: Tensor, weights: Tensor, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return sum(weight x loss), and each token's KL, cross-entropy and top-1 hit as a [3, tokens] tensor."""
        parts = weights.new_empty(3, len(labels))
        if student.vocabulary:
            over_slices = _OverSlices(self, student, student.vocabulary, teacher, labels, parts)
            return weighted_sum(student, over_slices, weights, scale), parts

        def losses_of(logits: Tensor, theirs: Tensor, rows: slice) -> Tensor:
            kl, cross_entropy = self._terms(logits, theirs, labels[rows])
            parts[:, rows] = torch.stack([kl, cross_entropy, top_tokens(logits.detach()) == labels[rows]]).detach()
            return self.mix(kl, cross_entropy)

        def chunk_loss(chunk: slice, raw: Tensor, factors: Tensor | None) -> Tensor:
            losses, theirs = raw.new_empty(len(raw), dtype=torch.float32), teacher.rows(chunk)
            for rows in slices(len(raw), rows_at_once(raw)):
                with torch.set_grad_enabled(factors is not None):
                    leaf = raw[rows].detach().requires_grad_()
                    whole = slice(chunk.start + rows.start, chunk.start + rows.stop)
                    loss = losses_of(student.final(leaf), theirs[rows], whole)
                losses[rows] = loss.detach()
                if factors is not None:
                    raw[rows] = torch.autograd.grad(loss, leaf, factors[rows])[0]
            return losses

        if student.weight is None:
            return (losses_of(student.hidden, teacher.rows(slice(None)), slice(None)) * weights).sum(), parts
        return weighted_sum(student, chunk_loss, weights, scale), parts

    def mix(self, kl: Tensor, cross_entropy: Tensor) -> Tensor:
        return kl * ((1 - self.share) * self.temperature**2) + cross_entropy * self.share

    def _terms(self, student: Tensor, teacher: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Models of one family pad their vocabularies to different sizes, so the KL is over the tokens of both."""
        shared, plain = min(student.shape[1], teacher.shape[1]), F.log_softmax(student, dim=1, dtype=torch.float32)
        same = self.temperature == 1 and shared == student.shape[1]
        ours = plain if same else self._softened(student[:, :shared])
        theirs = self._softened(teacher[:, :shared])
        first, second = (ours, theirs) if self.reverse else (theirs, ours)
        return (first.exp() * (first - second)).sum(dim=1), -plain.gather(1, labels[:, None])[:, 0]

    def _softened(self, logits: Tensor) -> Tensor:
        return F.log_softmax(logits.float() / self.temperature, dim=1)


@dataclass(frozen=True, eq=False)
class _OverSlices:
    """The `ChunkLoss` of a student whose vocabulary is split. It takes one all-gather of a few numbers a row.

    By the chain rule, the KL is that between the two models' probabilities of the slices, plus the expected KL within
    a slice.
    """

    divergence: Divergence
    student: Logits
    vocabulary: SplitVocabulary
    teacher: Logits
    labels: Tensor
    parts: Tensor

    def __call__(self, chunk: slice, raw: Tensor, factors: Tensor | None) -> Tensor:
        labels, (theirs, shared) = self.labels[chunk], self._teacher_rows(chunk)
        (places, here), steps = self.vocabulary.locate(labels), [*slices(len(raw), rows_at_once(raw))]

        def summary(logits: Tensor, rows: slice) -> Tensor:
            return self._summary(self.student.final(logits), theirs[rows], places[rows], here[rows])

        mine = raw.new_empty(7, len(raw), dtype=torch.float32)
        for rows in steps:
            mine[:5, rows] = summary(raw[rows], rows)
        mine[5], mine[6] = top_of_slice(raw)
        gathered = self.vocabulary.ranks.stack(mine)
        with torch.set_grad_enabled(factors is not None):
            kl, cross_entropy = self._terms(summaries := gathered[:, :5].detach().requires_grad_(), shared)
            losses = self.divergence.mix(kl, cross_entropy)
        hits = top_of_all(gathered[:, 5], gathered[:, 6], self.vocabulary) == labels
        self.parts[:, chunk] = torch.stack([kl, cross_entropy, hits]).detach()
        if factors is not None:
            d_mine = torch.autograd.grad(losses, summaries, factors)[0][self.vocabulary.ranks.group.rank]
            for rows in steps:
                with torch.enable_grad():
                    again = summary(leaf := raw[rows].detach().requires_grad_(), rows)
                raw[rows] = torch.autograd.grad(again, leaf, d_mine[:, rows])[0]
        return losses.detach()

    def _teacher_rows(self, chunk: slice) -> tuple[Tensor, int]:
        """The teacher's logits for those tokens of the student's slice that it has, and the size of its vocabulary."""
        logits, mine = self.teacher.own_rows(chunk), self.vocabulary.mine
        if split := self.teacher.vocabulary:
            return split.move(logits, self.vocabulary), split.size
        return logits[:, mine.start : mine.stop], logits.shape[1]

    def _summary(self, student: Tensor, teacher: Tensor, places: Tensor, here: Tensor) -> Tensor:
        """A slice's log-sum-exp and label's logit; then the log-sum-exps of both sides of the KL, and its own KL."""
        student, divergence = student.float(), self.divergence
        chosen = student.gather(1, places[:, None])[:, 0].where(here, 0)
        if not teacher.shape[1]:
            return F.pad(torch.stack([student.logsumexp(dim=1), chosen]), (0, 0, 0, 3))
        ours, theirs = (logits[:, : teacher.shape[1]].float() / divergence.temperature for logits in (student, teacher))
        first, second = (ours, theirs) if divergence.reverse else (theirs, ours)
        kl = _kl(first, second, dim=1)
        return torch.stack([student.logsumexp(dim=1), chosen, first.logsumexp(dim=1), second.logsumexp(dim=1), kl])

    def _terms(self, summaries: Tensor, shared: int) -> tuple[Tensor, Tensor]:
        """The KL and the cross-entropy, from [ranks, 5, rows]. The last slices may have none of the `shared` tokens."""
        taking_part = sum(self.vocabulary.tokens_of(rank).start < shared for rank in range(len(summaries)))
        first, second, within = summaries[:taking_part, 2:].unbind(1)
        kl = _kl(first, second, dim=0) + (first.softmax(dim=0) * within).sum(dim=0)
        return kl, summaries[:, 0].logsumexp(dim=0) - summaries[:, 1].sum(dim=0)


def _kl(first: Tensor, second: Tensor, dim: int) -> Tensor:
    first, second = first.log_softmax(dim), second.log_softmax(dim)
    return (first.exp() * (first - second)).sum(dim)
