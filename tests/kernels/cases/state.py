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


def pieces_of(values):
    """More than one program's worth, a ragged piece at an odd address, an empty one, and a single element."""
    return [*values.split([20_001, 2_100, 0, 1])]


def values(dtype=torch.float32):
    return torch.randn(22_102).to(dtype)


def in_place(operation, argument):
    def run(back_end, flat):
        back_end(operation)(pieces_of(flat), argument)
        return flat

    return run


def norms(back_end, flat):
    largest = back_end(state.largest_magnitudes)(pieces := pieces_of(flat))
    high, low = back_end(state.sum_squares)(pieces, largest).cpu().double().unbind(1)
    shifts = torch.tensor([state.shift_of(magnitude, flat.dtype) for magnitude in largest.tolist()])
    return largest, torch.ldexp((high * 2**31 + low).sqrt(), -shifts)


def plain_norms(flat):
    padded = torch.nn.utils.rnn.pad_sequence(pieces_of(flat), batch_first=True)
    return padded.abs().amax(1), padded.norm(dim=1)


CASES = [
    adding(torch.float32, torch.bfloat16),
    adding(torch.float64, torch.float16),
    Case("divide", lambda: [values()], in_place(state.divide, 7.3), lambda x: x / 7.3, 1e-6),
    Case("divide fp64", lambda: [values(torch.float64)], in_place(state.divide, 7.3), lambda x: x / 7.3, 1e-15),
    Case("clamp", lambda: [values(torch.bfloat16)], in_place(state.clamp, 0.5), lambda x: x.clamp(-0.5, 0.5), 1e-15),
    Case("norms", lambda: [values()], norms, plain_norms, 1e-7),
    Case("norms fp16", lambda: [values(torch.float16)], norms, plain_norms, 1e-7),
]


def flat(dtype=torch.float32, length=4096 * 14336 // 8):
    return meta(length, dtype=dtype).detach()


def state_sums(back_end):
    back_end(state.add_in_order)([(flat(), [flat(torch.bfloat16)] * 8)])
    back_end(state.divide)([flat()], 3.0)


def state_integers(back_end):
    sums = state.IntegerSums(flat(torch.int64), 2.0**30, flat(torch.int32, 9), 3)
    for dtype in (torch.bfloat16, torch.float32):
        back_end(state.add_rounded)([(sums, [flat(dtype)] * 8)])


def state_norms(back_end):
    pieces = [flat(), flat(length=2**32)]
    back_end(state.clamp)(pieces, 1.0)
    back_end(state.sum_squares)(pieces, back_end(state.largest_magnitudes)(pieces))


REAL_SIZES = [state_sums, state_integers, state_norms]
