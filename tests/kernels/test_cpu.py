"""Each CPU kernel against plain torch."""

import functools
import os
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from ductile.kernels import layers, linears, updates
from ductile.kernels.cpu.attention import NativeAttention
from ductile.kernels.cpu.native import library, matmul
from ductile.kernels.cpu.projection import AdaptedMatmul
from ductile.kernels.cpu.sdpa import _CausalAttention, with_fast_attention
from ductile.kernels.loss import cross_entropy
from ductile.kernels.nf4 import decode_nf4
from ductile.kernels.projection import Weight, project
from ductile.kernels.state import add_in_order
from ductile.nn.loss import Logits, cross_entropy_sum
from ductile.nn.projection import Adapter, Projection
from ductile.nn.quant import nf4
from ductile.optim.newton_schulz import orthogonalise
from ductile.optim.norm import tensor_norms
from ductile.state.options import Muon
from tests.support.toy import assert_close, assert_same_bits

pytestmark = pytest.mark.skipif(
    not (torch.cpu._is_avx512_bf16_supported() and shutil.which(os.environ.get("CC", "gcc")))
    or os.environ.get("CC") == "false",
    reason="the kernels need AVX-512 bf16 and a compiler",
)


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    monkeypatch.setattr(matmul, "_has_amx", lambda: False)
    assert library.available()
    torch.manual_seed(0)


def drawn(*shape):
    return torch.randn(shape).bfloat16()


def shifted(tensor):
    """The same values at an odd address, with NaN on both sides."""
    room = torch.full((tensor.numel() + 128,), torch.nan, dtype=tensor.dtype)
    return room[33 : 33 + tensor.numel()].view(tensor.shape).copy_(tensor)


def results(function, inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*inputs)
    mix = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return dict(enumerate([out.detach(), *torch.autograd.grad(out, inputs, mix.to(out.dtype))]))


def check(function, reference, inputs, tolerance=6e-3):
    """Close to fp64, and the same bits at other addresses and on three threads."""
    actual = results(function, inputs)
    assert_close(actual, results(reference, [tensor.double() for tensor in inputs]), tolerance)
    assert_same_bits(results(function, [*map(shifted, inputs)]), actual)
    torch.set_num_threads(3)
    try:
        assert_same_bits(results(function, inputs), actual)
    finally:
        torch.set_num_threads(1)
    return actual


def without_kernels(monkeypatch, function):
    with monkeypatch.context() as patch:
        patch.setattr(library, "_kernels", dict)
        return function()


@pytest.mark.parametrize("sizes", [(1, 1, 1), (7, 38, 22), (64, 64, 64), (33, 1, 65), (530, 2101, 35), (3, 37, 4200)])
def test_a_linear_layer_equals_torchs(sizes):
    rows, inputs, outputs = sizes
    check(linears.linear, F.linear, [drawn(1, rows, inputs), drawn(outputs, inputs), drawn(outputs)])


def test_layers_of_one_input_equal_torchs_even_if_one_goes_unused():
    def used(outs):
        return torch.cat([outs[0], outs[2]], dim=-1)

    def layers_of(q, bias, v):
        return [(q, bias), (torch.ones_like(q, requires_grad=True), None), (v, None)]

    check(
        lambda x, *weights: used(linears.linears.kernel(x, layers_of(*weights))),
        lambda x, *weights: used([F.linear(x, *layer) for layer in layers_of(*weights)]),
        [drawn(2, 13, 38), drawn(40, 38), drawn(40), drawn(22, 38)],
    )


@pytest.mark.parametrize("sizes", [(13, 38, 22), (64, 64, 96)])
def test_a_feed_forward_equals_its_plain_form(sizes):
    def plain(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    rows, width, inner = sizes
    inputs = [drawn(1, rows, width), drawn(inner, width) / 6, drawn(inner, width), drawn(width, inner)]
    check(linears.feed_forward.kernel, plain, inputs, 0.01)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("line", "lines", "block"), [(32, 1, 32), (96, 38, 64), (2112, 70, 128), (64, 2051, 32)])
def test_a_matmul_that_decodes_nf4_has_the_bits_of_one_that_is_given_the_values(line, lines, block, transposed):
    outputs, inputs = (line, lines) if transposed else (lines, line)
    plain = Projection("weight", outputs, inputs, torch.bfloat16, adapters=(Adapter(3, 6.0),))
    packed, blocks = replace(plain, packing=nf4.Nf4Format(block, transposed)), line * lines // block
    words = {"weight_codes": torch.randint(256, (blocks, block // 2), dtype=torch.uint8)}
    words["weight_scales"] = torch.rand(blocks, 1).view(torch.uint8)
    assert packed.packed(words)

    def with_weights(projection, weights):
        return lambda rows, a, b: projection(weights | {"lora_A": a, "lora_B": b}, rows, True)

    given, tensors = (
        {"weight": packed.matrix(words, torch.bfloat16)},
        [drawn(19, inputs), drawn(3, inputs), drawn(outputs, 3)],
    )
    assert_same_bits(results(with_weights(packed, words), tensors), results(with_weights(plain, given), tensors))


def test_a_matmuls_bits_depend_on_neither_the_operands_order_in_memory_nor_the_other_rows():
    left, right = drawn(45, 77), drawn(77, 70)
    expected = matmul.matmul(left, right)
    for a in (left, left.T.contiguous().T, torch.stack([left, left], dim=2)[..., 0]):
        for b in (right, right.T.contiguous().T):
            assert torch.equal(matmul.matmul(a, b), expected)
    assert torch.equal(matmul.matmul(left[3:8], right[:, 31:]), expected[3:8, 31:])
    room = torch.ones(50, 80)
    matmul.add_matmul(room[:45, :70], left, right)
    assert torch.equal(room, F.pad(expected.float(), (0, 10, 0, 5)) + 1)


@pytest.mark.parametrize("size", [5, 32, 101, 600])
def test_a_symmetric_matmul_equals_the_whole_one(size):
    x = drawn(size, 2060 if size == 600 else 41)
    gram = matmul.matmul(x, x.T)
    expected = matmul.matmul(x, x.T, gram, beta=0.5, alpha=-2)
    assert torch.equal(matmul.symmetric_matmul(x, x.T, gram, beta=0.5, alpha=-2), expected)


@pytest.mark.parametrize(("length", "width", "value_width"), [(1, 8, 8), (7, 10, 6), (64, 64, 64), (203, 33, 70)])
def test_both_attentions_equal_torchs(length, width, value_width):
    def reference(*inputs):
        return F.scaled_dot_product_attention(*inputs, is_causal=True, scale=0.2, enable_gqa=True).transpose(1, 2)

    inputs = [drawn(2, 6, length, width), drawn(2, 2, length, width), drawn(2, 2, length, value_width)]
    actual = check(lambda *heads: NativeAttention.apply(*heads, 0.2, None), reference, inputs)
    assert_close(results(lambda *heads: _CausalAttention.apply(*heads, 0.2), inputs), actual, 0.015)


def mask_of(documents, window):
    ids, at = (
        torch.tensor([[n for n, size in enumerate(row) for _ in range(size)] for row in documents]),
        torch.arange(203),
    )
    return ((ids[:, :, None] == ids[:, None]) & (at <= at[:, None]) & (at > at[:, None] - window))[:, None]


@pytest.mark.parametrize(
    ("documents", "window"),
    [([[1, 1, 31, 64, 7, 98, 1], [203]], 203), ([[203]], 37), ([[203]], 1), ([[96, 107], [150, 53]], 70)],
)
def test_attention_within_documents_and_windows_equals_torchs(documents, window):
    def attend(*heads):
        return F.scaled_dot_product_attention(*heads, mask_of(documents, window), scale=0.2, enable_gqa=True)

    inputs = [drawn(2, 4, 203, 33), drawn(2, 2, 203, 33), drawn(2, 2, 203, 18)]
    with mock.patch.object(NativeAttention, "apply", wraps=NativeAttention.apply) as kernel:
        if window > 1:
            check(with_fast_attention(attend), attend, inputs)
        else:  # Only the values have a gradient.
            assert torch.equal(with_fast_attention(attend)(*inputs), inputs[2].repeat_interleave(2, dim=1))
    assert kernel.called


@pytest.mark.parametrize("place", [(50, 45), (50, 50), (50, 51), (150, 99), (7, slice(None))])
def test_any_other_mask_is_left_to_torch(place):
    mask, heads, attend = mask_of([[100, 103]], 203), drawn(3, 1, 2, 203, 8), F.scaled_dot_product_attention
    with_fast_attention(attend)(*heads, mask)
    mask[0, 0][place] ^= True
    assert torch.equal(with_fast_attention(attend)(*heads, mask), attend(*heads, mask))


@pytest.mark.parametrize("shape", [(1, 3), (2, 150, 38), (5, 64)])
def test_the_norm_and_the_gate_equal_their_plain_forms(shape):
    def norm(x, weight):
        return F.rms_norm(x, x.shape[-1:], weight, 0.1)

    x, other, weight = drawn(*shape) * 4, drawn(*shape), drawn(shape[-1])
    out = check(lambda *inputs: layers.rms_norm(*inputs, 0.1), norm, [x, weight])[0]
    assert_close({0: out}, {0: layers.rms_norm.plain(x, weight, 0.1)}, 1e-3)
    apart = check(layers.swiglu, layers.swiglu.plain, [x, other])
    fused = check(layers.swiglu, layers.swiglu.plain, [torch.cat([x, other], dim=-1)])
    assert_same_bits(fused, {0: apart[0], 1: torch.cat([apart[1], apart[2]], dim=-1)})


def test_combining_a_tokens_experts_equals_its_plain_form():
    check(
        lambda *inputs: layers.combine.kernel(*inputs, torch.bfloat16),
        lambda *inputs: layers.combine.plain(*inputs, torch.float64),
        [drawn(7, 3, 38), drawn(7, 3)],
    )


@pytest.mark.parametrize(("rows", "width"), [(1, 10), (2, 64)])
def test_rotary_positions_have_the_bits_of_their_plain_form(rows, width):
    x, angles = drawn(2, 3, 5, width), (drawn(rows, 5, width), drawn(rows, 5, width))
    heads = [x, drawn(2, 5, 1, width).transpose(1, 2)]
    actual = results(lambda *heads: torch.cat(layers.rotate.kernel(*heads, *angles), dim=1), heads)
    expected = results(lambda *heads: torch.cat(layers.rotate.plain(*heads, *angles), dim=1), heads)
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("transform", [None, lambda z: z / 4, lambda z: torch.tanh(z / 3) * 3])
def test_the_head_equals_full_logits(transform):
    labels, weights = torch.randint(2309, (37,)), torch.rand(37)

    def reference(*inputs):
        return (
            F.cross_entropy((transform or torch.clone)(F.linear(*inputs)), labels, reduction="none") * weights
        ).sum()

    inputs = [drawn(37, 38), drawn(2309, 38) / 8, drawn(2309)]
    check(lambda *inputs: cross_entropy_sum(Logits(*inputs, transform), labels, weights)[0], reference, inputs, 0.01)
    with pytest.raises(RuntimeError, match="out of bounds"):
        cross_entropy_sum(Logits(*inputs, transform), labels + 2309, weights)


@pytest.mark.parametrize(("label", "taken"), [(-1, False), (0, True), (37, True), (38, False)])
def test_only_labels_inside_the_vocabulary_reach_the_kernel(label, taken):
    assert (cross_entropy.kernel(drawn(2, 38), torch.tensor([label, 5]), None) is not NotImplemented) == taken


@pytest.mark.parametrize("sizes", [(9, 38, 22, 3), (1, 5, 7, 1), (520, 2060, 70, 40)])
def test_an_adapter_equals_its_plain_form(sizes):
    count, inputs, outputs, rank = sizes
    projection = Projection("weight", outputs, inputs, torch.bfloat16, bias="bias", adapters=(Adapter(rank, 6.0),))

    def adapted(rows, *weights):
        return projection(dict(zip(("weight", "bias", "lora_A", "lora_B"), weights, strict=True)), rows, True)

    def reference(rows, weight, bias, a, b):
        return rows @ weight.T + bias + 6.0 / rank * (rows @ a.T @ b.T)

    shapes = (count, inputs), (outputs, inputs), (outputs,), (rank, inputs), (outputs, rank)
    check(adapted, reference, [drawn(*shape) for shape in shapes])


def test_a_weight_without_values_never_reaches_the_kernel():
    """The kernel is mocked, since it would crash on a meta tensor's null address."""

    def result(matrix):
        return project.kernel(drawn(3, 8), Weight(4, 8, [matrix], lambda: matrix))

    with mock.patch.object(AdaptedMatmul, "apply", return_value="the kernel ran"):
        assert result(drawn(4, 8)) == "the kernel ran"
        assert result(drawn(4, 8).to("meta")) is NotImplemented


def test_an_adapter_far_smaller_than_its_base_does_not_round_away():
    projection = Projection("weight", 256, 256, torch.bfloat16, adapters=(Adapter(8, 8.0),))
    rows, a, b = drawn(128, 256), drawn(8, 256), drawn(256, 8) / 8192
    weights = {"weight": drawn(256, 256), "lora_A": a}
    with_it, without = (projection(weights | {"lora_B": factor}, rows, True).double() for factor in (b, b * 0))
    term = rows.double() @ a.double().T @ b.double().T
    assert ((with_it - without) * term).sum() / term.square().sum() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_not_hidden(bad):
    x = drawn(1, 1, 4, 8)
    x[..., 2, 3] = bad
    labels, clean = torch.zeros(4, dtype=torch.int64), drawn(1, 1, 4, 8)
    for out in (
        layers.swiglu(x, clean),
        layers.rms_norm(x, drawn(8), 1e-6),
        NativeAttention.apply(x, clean, clean, 1.0, None),
        cross_entropy_sum(Logits(x[0, 0], drawn(5, 8)), labels, torch.ones(4))[0],
    ):
        assert not out.isfinite().all()


@pytest.mark.parametrize("block", [32, 64, 256])
def test_nf4_is_decoded_to_the_same_bits(block):
    codes = torch.randint(256, (67, block // 2), dtype=torch.uint8)
    inputs = codes, torch.rand(67, 1) * torch.logspace(-42, 30, 67)[:, None], torch.bfloat16
    assert torch.equal(decode_nf4.kernel(*inputs), decode_nf4.plain(*inputs))


@pytest.mark.parametrize(("gain", "nesterov"), [(0.05, 0.05), (0.05, None), (1.0, 1.0), (0.7, 1.0), (0.7, None)])
def test_sums_norms_and_muons_passes_have_torchs_bits(alone, monkeypatch, gain, nesterov):
    start, parts = torch.randn(4, 3001) * torch.logspace(-41, 3, 3001), drawn(3, 3001)

    def run():
        sums, weight, gradient, momentum = start.clone()
        add_in_order([(sums, parts)])
        direction = torch.empty_like(parts[0])
        updates.move_momentum([updates.MomentumPiece(momentum, gradient, direction, 0.3, gain)], 0.95, nesterov)
        updates.apply_updates([updates.UpdatePiece(weight, direction, None, 0.013, 0.07)], False)
        norms = torch.tensor(
            tensor_norms([sums, gradient[:40], torch.full((5000,), 1.999)], alone), dtype=torch.float64
        )
        return dict(enumerate([sums, weight, momentum, direction, norms]))

    assert_same_bits(run(), without_kernels(monkeypatch, run))


@pytest.mark.parametrize("shape", [(38, 101), (101, 38)])
@pytest.mark.parametrize(("gram", "bf16_error"), [(False, 0.05), (True, 0.16)])
def test_orthogonalising_is_as_accurate_as_with_torchs_matmuls(monkeypatch, shape, gram, bf16_error):
    matrix = drawn(*shape)
    # A Newton-Schulz step applies its polynomial to the singular values.
    left, values, right = torch.linalg.svd(matrix.double() / matrix.double().norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = left * values @ right

    def error():
        return (orthogonalise(matrix, Muon(gram=gram)) - expected).norm() / expected.norm()

    assert error() < min(bf16_error, 1.2 * without_kernels(monkeypatch, error))


@pytest.mark.parametrize("size", [1e2, 1e4, 1e5])
def test_attentions_backward_holds_at_huge_scores(size):
    query, key, value, d_out = drawn(1, 2, 40, 16) * size, drawn(1, 2, 40, 16) * size, *drawn(2, 1, 2, 40, 16)
    exact = value.double().requires_grad_()
    F.scaled_dot_product_attention(query.double(), key.double(), exact, is_causal=True).backward(d_out.double())
    out = NativeAttention.apply(query.requires_grad_(), key, value.requires_grad_(), 0.25, None)
    out.transpose(1, 2).backward(d_out)
    assert query.grad.isfinite().all()
    assert_close({"value": value.grad.double()}, {"value": exact.grad}, 0.01)


def test_attention_takes_its_scale_as_a_tensor_too():
    attend, heads = with_fast_attention(F.scaled_dot_product_attention), drawn(3, 1, 2, 9, 8)
    assert torch.equal(*(attend(*heads, is_causal=True, scale=scale) for scale in (0.5, torch.tensor(0.5))))


@pytest.mark.filterwarnings("error")
def test_with_no_compiler_and_no_cache_torch_does_the_work_in_silence(tmp_path, monkeypatch, capfd, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(library, "_kernels", functools.cache(library._kernels.__wrapped__))
    x = torch.ones(2, 2).bfloat16()
    assert (library.kernels_in_use(), linears.linear(x, x).sum().item()) == ("torch", 8)
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")
