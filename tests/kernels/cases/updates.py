import torch

from ductile.kernels import updates
from tests.kernels.cases.case import Case
from tests.kernels.cases.state import flat

LENGTHS = [4_100, 2_051, 0, 1]  # The second is at an address that suits fp32 vectors, and not bf16's.


def drawn(*dtypes):
    return lambda: [torch.randn(sum(LENGTHS)).to(dtype) for dtype in dtypes]


def rows(*tensors):
    return zip(*(tensor.split(LENGTHS) for tensor in tensors), strict=True)


def adamw(state, amsgrad, cautious, tolerance):
    def run(back_end, weight, gradient, mean, square, largest, copy):
        tensors = weight, gradient, mean, square.abs_(), largest.abs_(), copy
        pieces = [
            updates.AdamWPiece(*row[:4], row[4] if amsgrad else None, row[5], 0.7, 3, 0.5) for row in rows(*tensors)
        ]
        back_end(updates.adamw)(pieces, updates.AdamWRule(0.1, (0.8, 0.9), 1e-3, cautious))
        assert torch.equal(copy, weight.to(copy.dtype))
        return tensors[:5]

    def reference(weight, gradient, mean, square, largest, _):
        gradient = 0.7 * gradient
        mean, square = 0.8 * mean + 0.2 * gradient, 0.9 * square.abs() + 0.1 * gradient**2
        largest = largest.abs().maximum(square) if amsgrad else largest.abs()
        step = mean / (1 - 0.8**3) / (((largest if amsgrad else square) / (1 - 0.9**3)).sqrt() + 1e-3)
        decayed = weight * (weight * mean >= 0) if cautious else weight
        return weight - 0.1 * (step + 0.5 * decayed), gradient, mean, square, largest

    inputs = drawn(state, torch.float32, state, state, state, torch.bfloat16)
    return Case(f"adamw in {state}, amsgrad {amsgrad}, cautious {cautious}", inputs, run, reference, tolerance)


def muon(state, direction, ahead, cautious, tolerance):
    def run(back_end, momentum, gradient, out, weight, update):
        moving = [updates.MomentumPiece(*row, 0.7, 0.3) for row in rows(momentum, gradient, out)]
        back_end(updates.move_momentum)(moving, 0.9, ahead)
        changing = [updates.UpdatePiece(*row, None, 0.2, 0.1) for row in rows(weight, update)]
        back_end(updates.apply_updates)(changing, cautious)
        return momentum, gradient, out, weight

    def reference(momentum, gradient, _, weight, update):
        gradient = 0.7 * gradient
        momentum = 0.9 * momentum + 0.3 * gradient
        decayed = weight * (weight * update >= 0) if cautious else weight
        out = momentum if ahead is None else 0.9 * momentum + ahead * gradient
        return momentum, gradient, out, weight - 0.1 * decayed - 0.2 * update

    inputs = drawn(state, torch.float32, direction, state, direction)
    return Case(f"muon's passes in {state} and {direction}", inputs, run, reference, tolerance)


CASES = [
    adamw(torch.float32, False, False, 1e-6),
    adamw(torch.float32, True, True, 1e-6),
    adamw(torch.bfloat16, True, False, 1e-2),
    muon(torch.float32, torch.float64, 0.6, True, 1e-6),
    muon(torch.float32, torch.bfloat16, None, False, 1e-2),
]


def updates_by_adamw(back_end):
    for largest, copy, cautious in [(None, None, False), (flat(), flat(torch.bfloat16), True)]:
        piece = updates.AdamWPiece(flat(), flat(), flat(), flat(), largest, copy, 0.5, 1, 0.1)
        back_end(updates.adamw)([piece], updates.AdamWRule(0.1, (0.9, 0.95), 1e-8, cautious))


def updates_by_muon(back_end):
    back_end(updates.move_momentum)([updates.MomentumPiece(flat(), flat(), flat(torch.bfloat16), 0.5, 0.1)], 0.9, 0.1)
    back_end(updates.apply_updates)([updates.UpdatePiece(flat(), flat(torch.bfloat16), None, 0.1, 0.1)], False)


REAL_SIZES = [updates_by_adamw, updates_by_muon]
