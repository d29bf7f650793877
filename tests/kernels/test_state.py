"""The kernels that walk a table of flat tensors."""

import math

import pytest
import torch

from ductile.kernels import state, updates
from ductile.kernels.trials import matmul as matmul_trials
from ductile.kernels.trials import state as state_trials
from ductile.kernels.trials import updates as update_trials
from ductile.kernels.trials.trial import Mismatch

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


@pytest.mark.parametrize(
    "trial",
    [
        *state_trials.sum_trials(FP16),
        *state_trials.norm_trials(clamps=True),
        *update_trials.adamw_trials(BF16, FP32, amsgrad=True, cautious=True),
        *update_trials.adamw_trials(FP16, FP16, amsgrad=False, cautious=False),
        *update_trials.muon_trials(BF16, FP32, BF16, nesterov=True, cautious=True),
        *update_trials.muon_trials(BF16, BF16, FP64, nesterov=False, cautious=False),
        *(pytest.param(trial, marks=pytest.mark.slow) for trial in matmul_trials.trials(FP32)),
    ],
    ids=lambda trial: trial.kernel,
)
def test_each_kernel_passes_its_trial_in_the_rarer_dtypes(triton_back_end, trial):
    trial.run(triton_back_end.device, *trial.settings)


def test_a_trial_notices_a_kernel_that_flushes_denormals(monkeypatch):
    def flushing(pieces, divisor):
        for piece in pieces:
            piece.masked_fill_(piece.abs() < torch.finfo(FP32).tiny, 0).div_(divisor)

    monkeypatch.setattr(state.divide, "on", lambda _: flushing)
    (trial,) = (trial for trial in state_trials.sum_trials(BF16) if trial.kernel == "divide")
    with pytest.raises(Mismatch, match="differs from its plain form"):
        trial.run(torch.device("cpu"))


def test_parts_are_added_one_at_a_time_in_order(back_end):
    parts = torch.tensor([2.0**24, 1, 1, -(2.0**24), 1, 0.5]).to(back_end.device, BF16)[:, None].repeat(1, 2_056)
    forward, backward = torch.zeros(2, 2_056, device=back_end.device)
    back_end(state.add_in_order)([(forward, parts), (backward, [*parts][::-1])])
    assert (forward.unique().tolist(), backward.unique().tolist()) == ([1.5], [4.0])


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_rounded_parts_add_up_to_pythons_integers_and_leave_their_largest_magnitude(back_end, dtype):
    generator, factor = torch.Generator().manual_seed(0), 2.0**20
    parts = (torch.randn(3, 2_075, generator=generator) * 2.0 ** (torch.arange(2_075) % 36 - 26)).to(dtype)
    parts[0, :4] = torch.tensor([0.5, 1.5, -2.5, -3.5]) / factor
    expected = [2**60 + sum(round(value * factor) for value in column) for column in parts.T.tolist()]
    peaks = torch.tensor([0, 1e30, 0]).view(torch.int32).to(back_end.device)
    totals, on_device = torch.full((2, 2_075), 2**60, device=back_end.device), parts.to(back_end.device)
    first, second = (state.IntegerSums(total, factor, peaks, index) for index, total in enumerate(totals))
    back_end(state.add_rounded)([(first, on_device), (second, [*on_device][::-1]), (first[:0], on_device[:, :0])])
    assert totals.tolist() == [expected] * 2
    assert peaks.view(FP32).tolist() == torch.tensor([parts.abs().max().item(), 1e30, 0]).tolist()


@pytest.mark.parametrize(("bad", "peak"), [(math.nan, math.inf), (-math.inf, math.inf), (-(2.0**43), 2.0**43)])
def test_a_value_that_no_integer_holds_adds_nothing_and_shows_in_the_peak(back_end, bad, peak):
    totals, peaks = (torch.zeros(2, dtype=dtype, device=back_end.device) for dtype in (torch.int64, torch.int32))
    part = torch.tensor([bad, 1.0]).to(back_end.device, BF16)
    back_end(state.add_rounded)([(state.IntegerSums(totals, 2.0**20, peaks, 1), [part])])
    assert (totals.tolist(), peaks.view(FP32).tolist()) == ([0, 2**20], [0, peak])


@pytest.mark.parametrize(
    ("dtype", "exponent"), [(FP32, 0), (FP32, -135), (FP32, 120), (FP64, -1060), (FP64, 1000), (BF16, 9), (FP16, -20)]
)
def test_the_sum_of_squares_is_the_exact_integer_wherever_it_is_cut(back_end, dtype, exponent):
    values = torch.randn(4_200, dtype=FP64, generator=torch.Generator().manual_seed(0)).mul(2.0**exponent).to(dtype)
    top = values.abs().max().item()
    shift = min(28 - math.frexp(top)[1], 1023 if dtype == FP64 else 127)
    scaled = (values.double() * 2.0**shift).to(torch.promote_types(dtype, FP32))
    expected = sum(map(int, (scaled * scaled).tolist()))

    values = values.to(back_end.device)
    pieces = [values, values[:77], values[77:]]
    largest = back_end(state.largest_magnitudes)(pieces)
    assert largest[0].item() == largest[1:].max().item() == top
    halves = back_end(state.sum_squares)(pieces, largest[:1].expand(3)).tolist()
    whole, first, second = ((high << 31) + low for high, low in halves)
    assert whole == first + second == expected


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_value_that_is_not_finite_marks_its_own_tensor_alone(back_end, bad):
    pieces = [torch.ones(2_050, dtype=dtype, device=back_end.device) for dtype in (FP32, BF16, FP32)]
    pieces[0][3] = pieces[1][-1] = bad
    largest = back_end(state.largest_magnitudes)(pieces)
    assert largest.tolist() == [math.inf, math.inf, 1]
    sums = [(high << 31) + low for high, low in back_end(state.sum_squares)(pieces, largest).tolist()]
    assert sums == [0, 0, 2_050 << 54]


def test_the_end_of_a_tensor_of_more_than_two_billion_elements_is_reached(triton_back_end, monkeypatch):
    from ductile.kernels.gpu import state as kernels

    def only_the_last_program(kernel, grid, table, *arguments, launch=kernels.launch, **options):
        table[0] = 1 - grid[0]  # the number of the row's first program
        launch(kernel, (1,), table, *arguments, **options)

    monkeypatch.setattr(kernels, "launch", only_the_last_program)
    values = torch.empty(2**31 + 2_100, dtype=BF16, device=triton_back_end.device)  # Most of it is never touched.
    values[-2_200:] = 3
    triton_back_end(state.clamp)([values], 2.0)
    assert values[-2_200:].tolist() == [3] * 100 + [2] * 2_100


def test_tensors_that_addresses_cannot_describe_are_left_to_the_plain_forms(triton_back_end):
    values = torch.ones(8, device=triton_back_end.device)
    assert state.divide.on("cuda")([values[::2]], 2.0) is NotImplemented
    assert state.add_in_order.on("cuda")([(values[:4], [values[4:7]])]) is NotImplemented
    assert state.add_in_order.on("cuda")([(values[:4], [values[4:], values[4:].bfloat16()])]) is NotImplemented
    piece = updates.UpdatePiece(values[:4], values[5:], None, 0.1, 0.0)
    assert updates.apply_updates.on("cuda")([piece], False) is NotImplemented
    assert values.tolist() == [1] * 8
