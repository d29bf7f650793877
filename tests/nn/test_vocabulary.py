"""The losses over a split vocabulary, against plain torch on the whole logits."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from ductile.nn.collectives import TensorRanks
from ductile.nn.distillation import Divergence
from ductile.nn.loss import Logits, Offsets, cross_entropy_sum, log_probabilities
from ductile.nn.vocabulary import SplitVocabulary
from tests.support.toy import assert_close, assert_same_bits

TRAINED = torch.tensor([0, 3, 17, 18])


def soft_cap(logits):
    return (logits * 0.7 / 3).tanh() * 3


class Head:
    """A head and its input, drawn alike on every rank."""

    def __init__(self, size, rows, width=6, transform=None, dtype=torch.float32):
        torch.manual_seed(size)
        shapes = {"hidden": (rows, width), "weight": (size, width), "bias": (size,), "offsets": (rows, len(TRAINED))}
        self.tensors = {name: torch.randn(shape).to(dtype).requires_grad_() for name, shape in shapes.items()}
        self.labels, self.weights, self.transform = torch.randint(size, (rows,)), torch.rand(rows), transform

    def plain(self):
        hidden, weight, bias, offsets = (tensor.double() for tensor in self.tensors.values())
        logits = (hidden @ weight.T + bias).index_add(1, TRAINED, offsets)
        return self.transform(logits) if self.transform else logits

    def whole(self):
        hidden, weight, bias, offsets = self.tensors.values()
        return Logits(hidden, weight, bias, self.transform, Offsets(TRAINED, offsets))

    def split(self, group, computed=False):
        (hidden, weight, bias, offsets), ranks = self.tensors.values(), TensorRanks(group)
        head = hidden, ranks.take(weight, 0), ranks.take(bias, 0)
        head = (F.linear(ranks.share(hidden), *head[1:]), None, None) if computed else head
        return Logits(*head, self.transform, Offsets(TRAINED, offsets)).split_over(SplitVocabulary(ranks, len(weight)))

    def with_gradients(self, loss, scale=1.0):
        gradients = torch.autograd.grad(loss * scale, [*self.tensors.values()])
        return {"loss": loss.detach()} | {
            name: g.float() / scale for name, g in zip(self.tensors, gradients, strict=True)
        }


def cross_entropies(group):
    found = {}
    for (size, rows), transform, computed in itertools.product(
        [(101, 530), (50257, 7)], [None, soft_cap], [False, True]
    ):
        head = Head(size, rows, transform=transform)
        head.labels[::3] = head.plain().argmax(dim=1)[::3]
        losses = F.cross_entropy(head.plain(), head.labels, reduction="none")
        expected = head.with_gradients((losses * head.weights).sum())
        loss, hits = cross_entropy_sum(head.split(group, computed), head.labels, head.weights, scale=4.0)
        assert_close(actual := head.with_gradients(loss), expected, 1e-5)
        assert torch.equal(hits, head.plain().argmax(dim=1) == head.labels)
        logs = log_probabilities(head.split(group, computed), head.labels)
        assert_close(head.with_gradients(-logs @ head.weights), expected, 1e-5)
        torch.testing.assert_close(head.split(group, computed).rows(slice(2, 5)), head.plain()[2:5].float())
        found |= {(size, bool(transform), computed, name): tensor for name, tensor in actual.items()}
    return found


def test_the_cross_entropy_is_plain_torchs_and_has_the_same_bits_on_every_rank(ranks):
    first, *others = ranks.run(3, cross_entropies)
    for other in others:
        assert_same_bits(other, first)


def in_half_precision(group):
    for dtype, scale, tolerance in [(torch.bfloat16, 1.0, 0.03), (torch.float16, 2.0**20, 0.004)]:
        head = Head(2309, 40, dtype=dtype)
        head.weights /= scale  # Without the scale, these gradients would underflow in fp16.
        loss = F.cross_entropy(head.plain(), head.labels, reduction="none") @ head.weights.double()
        actual = cross_entropy_sum(head.split(group), head.labels, head.weights, scale)[0]
        assert_close(head.with_gradients(actual, scale), head.with_gradients(loss, scale), tolerance)


def test_half_precision_rounds_and_a_loss_scale_keeps_small_gradients(ranks):
    ranks.run(2, in_half_precision)


def at_the_edges(group):
    vocabulary = SplitVocabulary(TensorRanks(group), 11)

    def loss_of(logits, labels):
        mine = Logits(vocabulary.ranks.take(logits, 1)).split_over(vocabulary)
        return cross_entropy_sum(mine, torch.tensor(labels, dtype=torch.int64), torch.ones(len(labels)))

    tied = torch.zeros(4, 11).index_fill(1, torch.tensor([5, 6, 9]), 1.0)
    assert loss_of(tied, [5, 6, 9, 0])[1].tolist() == [True, False, False, False]
    far = torch.zeros(2, 11).index_fill(1, torch.tensor([10]), 3e4).requires_grad_()
    loss = loss_of(far, [0, 10])[0]
    assert loss == 3e4 and torch.autograd.grad(loss, far)[0].tolist() == [[-1, *[0] * 9, 1], [0] * 11]
    loss = loss_of(none := torch.zeros(0, 11, requires_grad=True), [])[0]
    assert loss == 0 and torch.autograd.grad(loss, none)[0].shape == (0, 11)
    for outside in (11, -1):
        with pytest.raises(IndexError):
            loss_of(tied[:1], [outside])
        with pytest.raises(IndexError):
            vocabulary.look_up(torch.ones(len(vocabulary.mine), 2), torch.tensor([outside]))


def test_ties_extreme_logits_no_targets_and_unknown_tokens(ranks):
    ranks.run(3, at_the_edges)


def divergences(group):
    settings = [Divergence(), Divergence(reverse=True, temperature=2.0, share=0.3)]
    layouts = [(True, True), (True, False), (False, True)]
    for size, divergence, (ours, theirs) in itertools.product([101, 128, 96, 40], settings, layouts):
        student, teacher = Head(101, 9, transform=soft_cap), Head(size, 9, width=10)
        student.labels[::2] = student.plain().argmax(dim=1)[::2]
        logs = [(h.plain()[:, : min(size, 101)] / divergence.temperature).log_softmax(1) for h in (student, teacher)]
        kl = F.kl_div(*logs[:: -1 if divergence.reverse else 1], reduction="none", log_target=True).sum(dim=1)
        entropy = F.cross_entropy(student.plain(), student.labels, reduction="none")
        expected = (1 - divergence.share) * divergence.temperature**2 * kl + divergence.share * entropy
        with torch.no_grad():
            target = (teacher.split(group) if theirs else teacher.whole()).copy()
        loss, parts = divergence.sum(
            student.split(group) if ours else student.whole(), target, student.labels, student.weights, 2.0
        )
        assert_close(student.with_gradients(loss), student.with_gradients(expected @ student.weights.double()), 1e-5)
        hits = student.plain().argmax(dim=1) == student.labels
        torch.testing.assert_close(parts, torch.stack([kl, entropy, hits]).float())


def test_distillation_from_a_teacher_of_any_width_and_vocabulary_split_or_not(ranks):
    ranks.run(3, divergences)
