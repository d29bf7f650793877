"""The divergence between a student's and a teacher's next-token distributions, with both heads run in chunks."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.loss import rows_at_once, top_tokens
from ductile.nn.loss import Logits, slices, weighted_sum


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

        def losses_of(logits: Tensor, theirs: Tensor, rows: slice) -> Tensor:
            kl, cross_entropy = self._terms(logits, theirs, labels[rows])
            parts[:, rows] = torch.stack([kl, cross_entropy, top_tokens(logits.detach()) == labels[rows]]).detach()
            return kl * ((1 - self.share) * self.temperature**2) + cross_entropy * self.share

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
