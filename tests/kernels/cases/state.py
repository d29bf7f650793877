import torch

from ductile.kernels import state
from tests.kernels.cases.case import Case, meta


def added(back_end, first, second, rows, one):
    back_end(state.add_in_order)([(first, rows), (second, [one]), (first[:0], [one[:0]]), (second, [])])
    return first, second


def adding(sums, parts):
    return Case(
        f"add_in_order of {parts} to {sums}",
        lambda: [*(torch.randn(n, dtype=sums) for n in (4104, 7)), *(torch.randn(s).to(parts) for s in [(9, 4104), 7])],
        added,
        lambda first, second, rows, one: (first + rows.sum(0), second + one),
        1e-6,
    )


CASES = [adding(torch.float32, torch.bfloat16), adding(torch.float64, torch.float16)]


def flat(dtype, length=4096 * 14336 // 8):
    return meta(length, dtype=dtype).detach()


def state_sums(back_end):
    back_end(state.add_in_order)([(flat(torch.float32), [flat(torch.bfloat16)] * 8)])


REAL_SIZES = [state_sums]
