"""The experts' GPU kernel, against one row at a time in fp64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from ductile.kernels.experts import ExpertGroups, ExpertStack, Gate, experts_kernel
from ductile.kernels.projection import Factors, Weight
from tests.support.toy import assert_close, assert_same_bits

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
COUNTS = torch.tensor([[67, 0, 66], [0, 0, 0], [1, 5, 2]])  # by expert and source
GATES = {
    "swiglu": (Gate(), lambda g, u: g * g.sigmoid() * u),
    "geglu": (Gate("gelu_tanh"), lambda g, u: F.gelu(g, approximate="tanh") * u),
    "gpt-oss": (
        Gate(halves="interleaved", alpha=1.702, limit=1.0, offset=1.0),
        lambda g, u: g.clamp(max=1) * (1.702 * g.clamp(max=1)).sigmoid() * (u.clamp(-1, 1) + 1),
    ),
    "limited": (Gate(limit=0.5, limit_after=True), lambda g, u: F.silu(g).clamp(max=0.5) * u.clamp(-0.5, 0.5)),
    "no gate": (Gate("relu_squared", None), lambda x: x.clamp(min=0) ** 2),
}


class Layer:
    """Random experts and rows. An adapter is a rank, a dtype, and the up projection's outputs that it adds to."""

    def __init__(self, back_end, gate="swiglu", dtype=BF16, sizes=(38, 22), counts=COUNTS, adapters=(), **form):
        torch.manual_seed(0)
        self.back_end, self.device, self.counts = back_end, back_end.device, counts
        (gate, self.by_hand), (width, inner), count = GATES[gate], sizes, int(counts.sum())
        up = self._weight(inner * (2 if gate.halves else 1), width, dtype, adapters, **form)
        down = self._weight(width, inner, dtype, [(*adapter[:2], None) for adapter in adapters[:1]], **form)
        self.stack = ExpertStack(up, gate, down, dtype)
        owned = ([w.values, w.bias, *(t for f in w.adapters for t in (f.a, f.b))] for w in (up, down))
        self.trained = [tensor for tensors in owned for tensor in tensors if tensor is not None]
        self.tokens, self.d_results = self._drawn(dtype, 29, width), self._drawn(dtype, count, width)
        self.index, self.places = torch.randint(29, (count,)), torch.randperm(count)
        self.group_of = torch.arange(counts.numel()).repeat_interleave(counts.flatten())

    def _drawn(self, dtype, *shape, scale=1.0):
        return (torch.randn(shape) * scale).to(self.device, dtype)

    def _weight(self, outputs, inputs, dtype, adapters, transposed=False, bias=False, dropout=0.0):
        experts, factors = len(self.counts), []
        values = self._drawn(dtype, experts, *(inputs, outputs)[:: 1 if transposed else -1], scale=inputs**-0.5)
        for rank, own, some in adapters:
            a = self._drawn(own, experts, rank, inputs, scale=inputs**-0.5)
            b = self._drawn(own, experts, len(range(outputs)[some or slice(None)]), rank, scale=rank**-0.5)
            factors.append(Factors(a, b, 0.7, dropout, some))
        matrix, biases = values.mT if transposed else values, self._drawn(dtype, experts, outputs) if bias else None
        return Weight(outputs, inputs, [values], lambda: matrix, transposed, biases, factors)

    def run(self, source=None, idle=(), merged=False, sums=FP32):
        """The results, the rows' gradients and the weights'. One source alone writes them, and keeps its order."""
        rows, counts, places, d_results = torch.arange(len(self.index)), self.counts, self.places, self.d_results
        gradients = [torch.zeros_like(t, dtype=sums) for t in self.trained]
        if source is not None:
            rows, counts = self.rows_of(source), counts[:, source : source + 1]
            places, d_results = torch.arange(len(rows)), d_results[places[rows]]
            gradients = [torch.full_like(t, torch.nan) for t in self.trained]
        tensors = F.pad(counts.flatten().cumsum(0), (1, 0)), self.index[rows], places, rows + 2**61
        starts, index, places, seeds = (tensor.to(self.device) for tensor in tensors)
        kernel = self.back_end(experts_kernel)(self.stack)
        results = kernel.forward(
            self.tokens, ExpertGroups(starts, counts.shape[1], index, places, lambda: seeds, merged)
        )
        by_weight = dict(zip(self.trained, gradients, strict=True))
        d_rows = kernel.backward(d_results, by_weight, adding=source is None, idle=idle)
        return [tensor.cpu() for tensor in (results, d_rows, *gradients)]

    def rows_of(self, source):
        return (self.group_of % self.counts.shape[1] == source).nonzero()[:, 0]

    def expected(self):
        wide = {tensor: tensor.cpu().double().requires_grad_() for tensor in self.trained}
        experts = self.group_of // self.counts.shape[1]

        def project(x, weight):
            out = torch.einsum("ni,nio->no" if weight.transposed else "ni,noi->no", x, wide[weight.values][experts])
            for f in weight.adapters:
                term = torch.einsum("nr,nor->no", torch.einsum("ni,nri->nr", x, wide[f.a][experts]), wide[f.b][experts])
                out[:, f.outputs or slice(None)] += 0.7 * term
            return out if weight.bias is None else out + wide[weight.bias][experts]

        x = self.tokens.cpu().double()[self.index].requires_grad_()
        hidden = project(x, self.stack.up)
        halves = {"apart": hidden.chunk(2, 1), "interleaved": (hidden[:, ::2], hidden[:, 1::2]), None: [hidden]}
        out = project(self.by_hand(*halves[self.stack.gate.halves]), self.stack.down)
        d_x, *gradients = torch.autograd.grad(out, [x, *wide.values()], self.d_results.cpu().double()[self.places])
        return [out.detach()[self.places.argsort()], d_x[self.places.argsort()], *gradients]


def assert_all_close(actual, expected, tolerance):
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_close({str(number): ours}, {str(number): theirs}, tolerance)


def assert_all_the_same(actual, expected):
    assert_same_bits(*({str(n): tensor for n, tensor in enumerate(tensors)} for tensors in (actual, expected)))


HALVES = [(3, BF16, slice(0, None, 2)), (5, FP32, slice(1, None, 2))]
FORMS = [
    pytest.param({}, 0.01, id="plain"),
    pytest.param({"gate": "gpt-oss", "dtype": FP32, "transposed": True, "bias": True}, 1e-5, id="gpt-oss"),
    pytest.param({"gate": "no gate", "dtype": FP16, "adapters": [(3, FP16, None)]}, 0.002, id="no gate, LoRA"),
    *(
        pytest.param(form, tolerance, id=name, marks=pytest.mark.slow)
        for name, form, tolerance in [
            ("LoRA on halves", {"gate": "geglu", "adapters": HALVES, "bias": True}, 0.01),
            ("fp32 LoRA", {"adapters": [(40, FP32, None), (2, BF16, None)], "transposed": True}, 0.01),
            ("limited", {"gate": "limited", "dtype": FP32}, 1e-5),
            ("many tiles", {"sizes": (264, 136), "counts": torch.tensor([[130, 1], [0, 9], [640, 300]])}, 0.01),
        ]
    ),
]


@pytest.mark.parametrize(("form", "tolerance"), FORMS)
def test_experts_equal_their_reference(triton_back_end, form, tolerance):
    layer = Layer(triton_back_end, **form)
    assert_all_close(layer.run(), layer.expected(), tolerance)


@pytest.mark.parametrize(
    ("form", "sums"),
    [
        ({}, FP32),
        pytest.param({"dtype": FP32, "bias": True}, torch.float64, marks=pytest.mark.slow),
        pytest.param({"adapters": [(3, BF16, None), *HALVES], "dropout": 0.3}, FP32, marks=pytest.mark.slow),
    ],
)
def test_sources_together_have_the_bits_of_each_alone_and_an_idle_ones_nan_is_left_out(triton_back_end, form, sums):
    layer = Layer(triton_back_end, **form)
    layer.d_results[layer.places[layer.rows_of(1)]] = torch.nan
    results, d_rows, *actual = layer.run(idle={1}, sums=sums)
    expected = [torch.zeros_like(total) for total in actual]
    for source in (0, 2):
        alone, places = layer.run(source), layer.places[layer.rows_of(source)]
        assert_all_the_same(alone[:2], [results[places], d_rows[places]])
        expected = [total + gradient for total, gradient in zip(expected, alone[2:], strict=True)]
    assert_all_the_same(actual, expected)


def test_merged_sources_are_equal_to_rounding(triton_back_end):
    layer = Layer(triton_back_end)
    assert_all_close(layer.run(merged=True), layer.expected(), 0.01)


def test_a_row_that_chose_no_expert_gives_nan(triton_back_end):
    layer = Layer(triton_back_end, counts=torch.tensor([[3], [6]]))
    layer.counts = torch.tensor([[3], [4]])
    results, _, *gradients = layer.run()
    assert results[layer.places].isnan().all(dim=1).tolist() == [False] * 7 + [True] * 2
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_an_adapter_far_smaller_than_its_base_does_not_round_away(triton_back_end):
    layer = Layer(triton_back_end, sizes=(64, 32), counts=torch.tensor([[128]]), adapters=[(8, BF16, None)])
    layer.stack.up.adapters[0].b.zero_()
    b = layer.stack.down.adapters[0].b.div_(2048)
    with_it, expected = layer.run()[0].double(), layer.expected()[0]
    b.zero_()
    actual, expected = with_it - layer.run()[0].double(), expected - layer.expected()[0]
    assert (actual * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.2)


def test_dropout_keeps_its_share_and_backward_draws_the_same_mask(triton_back_end):
    """With identity adapters on zero matrices, the expert is relu(dropout(x)) squared, with dropout again."""
    layer = Layer(triton_back_end, "no gate", FP32, (32, 32), torch.tensor([[64]]), [(32, FP32, None)], dropout=0.25)
    for weight in (layer.stack.up, layer.stack.down):
        weight.values.zero_()
        weight.adapters[0].a.copy_(torch.eye(32) * 0.75 / 0.7)
        weight.adapters[0].b.copy_(torch.eye(32))
    layer.tokens.fill_(1), layer.d_results.fill_(1)
    results, d_rows, _, d_a, *_ = layer.run()
    kept = results.round()
    assert_all_close([results, d_rows, d_a[0].diagonal()], [kept, 2 * kept, 2 * kept.sum(dim=0) * 0.7 / 0.75], 1e-5)
    assert kept.mean() == pytest.approx(0.75**2, abs=0.04)
    assert len(kept.unique(dim=0)) == 64 and kept.unique(dim=1).shape[1] == 32


def test_offsets_may_pass_2_to_the_31(triton_back_end):
    """Only the few pages that are used ever get memory on the host."""
    layer = Layer(triton_back_end, counts=torch.tensor([[2], [1], [3]]))
    expected, up, room = layer.run(), layer.stack.up, layer.tokens.new_empty(2**31 + 2**20)
    spread = room.as_strided(up.values.shape, (2**30 + 16, up.inputs, 1)).copy_(up.values)
    layer.stack = replace(layer.stack, up=replace(up, matrix=lambda: spread))
    far = 2**31 // 38 + 2**10
    room[far * 38 :][: 29 * 38] = layer.tokens.flatten()
    layer.tokens, layer.index = room[: (far + 29) * 38].view(-1, 38), layer.index + far
    assert_all_the_same(layer.run(), expected)
