"""The trials of the multi-tensor kernels, which must match their plain forms on the host bit for bit."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ductile.kernels import state
from ductile.kernels.choice import Operation
from ductile.kernels.trials.trial import Mismatch, Trial, random_tensors, require_same_bits

# The pieces are: whole blocks and a tail, the same at an unaligned address, an empty one, and a few denormals.
_PIECES = (slice(0, 4133), slice(4141, 6200), slice(6208, 6208), slice(6256, 6259))
_LENGTH = 6272


def sum_trials(dtype: torch.dtype) -> list[Trial]:
    """The trials of gradient accumulation, for gradients that are computed in this dtype."""
    parts = torch.float32 if dtype == torch.float64 else dtype  # The kernel leaves fp64 parts to the plain form.
    adding = [Trial("add_in_order", _try_adding, (parts,)), Trial("add_rounded", _try_rounding, (parts,))]
    return [*adding, Trial("divide", _try_dividing)]


def norm_trials(clamps: bool) -> list[Trial]:
    trials = [Trial("largest_magnitudes", _try_largest), Trial("sum_squares", _try_squares)]
    return [*trials, Trial("clamp", _try_clamping)] if clamps else trials


def buffers(*dtypes: torch.dtype) -> list[Tensor]:
    """One random host tensor for each dtype, with magnitudes from denormal to large."""
    values = random_tensors(torch.device("cpu"), torch.float64, *[(_LENGTH,)] * len(dtypes))
    sizes = 10.0 ** (torch.arange(_LENGTH, dtype=torch.float64, device="cpu") % 45 - 42)
    return [(tensor * sizes).to(dtype) for tensor, dtype in zip(values, dtypes, strict=True)]


def require_plain_bits(
    operation: Operation[..., Any], device: torch.device, inputs: Sequence[Tensor], arguments: Callable[..., Any]
) -> None:
    """Check that a kernel matches its plain form bit for bit, and writes nothing between the pieces.

    `arguments` builds the operation's arguments from a list that has, for each piece, its slice of every input.
    """

    def results(function: Callable[..., Any], place: torch.device) -> list[Tensor]:
        copies = [tensor.to(place, copy=True) for tensor in inputs]
        result = function(*arguments([[tensor[piece] for tensor in copies] for piece in _PIECES]))
        if result is NotImplemented:
            raise Mismatch("it declined its trial's tensors")
        return copies if result is None else [*copies, result]

    expected = results(operation.plain, torch.device("cpu"))
    require_same_bits(results(operation.on("gpu"), device), expected, "differs from its plain form")


def _try_adding(device: torch.device, dtype: torch.dtype) -> None:
    inputs = buffers(torch.float32, *[dtype] * 5)
    require_plain_bits(state.add_in_order, device, inputs, lambda rows: [[(sums, parts) for sums, *parts in rows]])


def _try_rounding(device: torch.device, dtype: torch.dtype) -> None:
    def additions(rows: Sequence[Sequence[Tensor]]) -> list[object]:
        peaks = rows[0][1]
        return [[(state.IntegerSums(row[0], 2.0**56, peaks, index), row[2:]) for index, row in enumerate(rows)]]

    sums, parts = torch.arange(_LENGTH, device="cpu") << 49, buffers(*[dtype] * 3)
    parts[0][:5] = torch.tensor([0.5, 1.5, -2.5, 2.0**23 - 0.5, 2.0**63], device="cpu") * 2.0**-56
    parts[1][_PIECES[1].start + 9] = torch.nan
    require_plain_bits(state.add_rounded, device, [sums, torch.zeros_like(sums, dtype=torch.int32), *parts], additions)


def _try_dividing(device: torch.device) -> None:
    require_plain_bits(state.divide, device, buffers(torch.float32), lambda rows: [_firsts(rows), 4093.0])


def _try_clamping(device: torch.device) -> None:
    require_plain_bits(state.clamp, device, buffers(torch.float32), lambda rows: [_firsts(rows), 0.3])


def _try_largest(device: torch.device) -> None:
    (values,) = buffers(torch.float32)
    values[_PIECES[1].start + 9] = torch.nan
    require_plain_bits(state.largest_magnitudes, device, [values], lambda rows: [_firsts(rows)])


def _try_squares(device: torch.device) -> None:
    def totals(sum_squares: Callable[..., Tensor], values: Tensor) -> list[int]:
        halves = sum_squares([values[piece] for piece in _PIECES], largest.to(values.device)).tolist()
        return [(high << state.LOW_BITS) + low for high, low in halves]

    (values,) = buffers(torch.float32)
    largest = state.largest_magnitudes.plain([values[piece] for piece in _PIECES])
    if totals(state.sum_squares.on("gpu"), values.to(device)) != totals(state.sum_squares.plain, values):
        raise Mismatch("it differs from its plain form")


def _firsts(rows: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [row[0] for row in rows]
