"""What attention must do beyond equalling its reference."""

import sys
import types

import pytest
import torch

from ductile.kernels import choice
from ductile.kernels.attention import Band, Options, attend, attention, cudnn_attention, flash_attention_3
from ductile.kernels.gpu.flash import libraries
from ductile.kernels.trials.attention import Heads, trials
from ductile.kernels.trials.trial import Mismatch, with_gradients
from tests.kernels.cases.attention import CASES, case, reference, starts_of
from tests.kernels.cases.case import assert_equals_reference
from tests.support.toy import assert_close

CPU, SCALE = torch.device("cpu"), 0.3
FAR = 2**31 + 64


def drawn(device, length=21, *, rows=2, heads=(4, 2), width=16, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    shapes = [(rows, length, count, width) for count in (*heads, heads[1])]
    return [torch.randn(shape, generator=generator).to(device, dtype).transpose(1, 2) for shape in shapes]


def band_of(documents, device=CPU, window=None):
    return Band.of(len(documents), sum(documents[0]), device, starts=starts_of(documents), window=window)


def by(form, band, **options):
    return lambda *inputs: form(*inputs, None, band, Options(SCALE, **options))


def assert_like_the_reference(form, inputs, documents, window=None, softcap=None, exact=True):
    def expected(*heads_first):
        inputs = (tensor.transpose(1, 2) for tensor in heads_first)
        return reference(*inputs, documents=documents, window=window, softcap=softcap, scale=SCALE)

    actual = with_gradients(
        by(form, band_of(documents, inputs[0].device, window), softcap=softcap, exact=exact), inputs
    )
    wanted = with_gradients(expected, [tensor.cpu().double() for tensor in inputs])
    assert_close({index: tensor.cpu() for index, tensor in enumerate(actual)}, dict(enumerate(wanted)), 2e-2)


@pytest.mark.parametrize("window", [None, 1, 3, 7, 9])
def test_a_band_says_which_queries_and_keys_meet(window):
    band = band_of([[4, 1, 2], [7]], window=window)
    documents, places = torch.tensor([[0, 0, 0, 0, 1, 2, 2], [0] * 7]), torch.arange(7)
    distances = places[:, None] - places
    expected = (documents[:, :, None] == documents[:, None]) & (distances >= 0) & (distances < (window or 7))
    assert torch.equal(band.mask(slice(None), slice(None))[:, 0], expected)
    assert torch.equal(band.limits[..., 1], places + expected.sum(dim=1))
    assert (band.offsets.tolist(), band.longest) == ([0, 4, 5, 7, 14], 7)


def test_rows_of_one_document_in_a_window_as_long_are_plainly_causal():
    assert band_of([[7], [7]], window=7).is_causal
    assert not band_of([[7], [7]], window=6).is_causal
    assert not band_of([[7], [6, 1]]).is_causal


@pytest.mark.parametrize(("documents", "window"), [([[260]], 2), ([[3] * 84 + [2, 3, 3]], None)])
def test_the_first_query_of_a_block_sees_its_oldest_key(documents, window):
    """The plain form's second block starts at query 256, which here looks back as far as any query can."""
    inputs = drawn(CPU, 260, rows=1, heads=(1, 1), dtype=torch.float32)
    actual = by(attention.plain, band_of(documents, window=window))(*inputs)
    expected = reference(
        *(tensor.transpose(1, 2) for tensor in inputs), documents=documents, window=window, scale=SCALE
    )
    torch.testing.assert_close(actual, expected)


LONG = [
    case("long", [[700, 3, 297], [1000]], (4, 2), (64, 64), window=600),
    case("long and wide", [[513, 256], [128, 641]], (2, 1), (128, 128), sinks=True),
    case("long with narrower values", [[1, 420]], (1, 1), (192, 128), softcap=3.0),
]


@pytest.mark.parametrize("hopper", [True, False])
@pytest.mark.parametrize("case", [*CASES, *LONG], ids=lambda case: case.name)
@pytest.mark.slow
def test_the_tiles_of_each_kind_of_gpu_give_the_reference(triton_back_end, monkeypatch, case, hopper):
    if hopper and triton_back_end.name == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("these tiles need Hopper's shared memory")
    monkeypatch.setattr("ductile.kernels.gpu.attention.is_hopper", lambda _: hopper)
    assert_equals_reference(triton_back_end, case)


@pytest.mark.parametrize(("dim", "stride", "length"), [(0, FAR, 3), (1, FAR, 3), (2, FAR, 2), (2, 2**23 - 16, 258)])
def test_offsets_past_2_to_the_31_are_read(triton_back_end, dim, stride, length):
    def spread(tensor):  # The pages between are never touched.
        strides = [stride if index == dim else 16 * (index < 3) * (1 + 3 * index) + (index == 3) for index in range(4)]
        return (
            tensor.new_empty(stride * (tensor.shape[dim] - 1) + 2**10).as_strided(tensor.shape, strides).copy_(tensor)
        )

    rows, heads = 1 + (dim == 0), 1 + (dim == 1)
    near = drawn(triton_back_end.device, length, rows=rows, heads=(heads, heads))[0]
    kernel = by(triton_back_end(attention), band_of([[length]] * rows, triton_back_end.device, window=4))
    assert all(map(torch.equal, with_gradients(kernel, [spread(near)] * 3), with_gradients(kernel, [near] * 3)))


def test_a_document_does_not_depend_on_the_values_of_its_neighbours(back_end):
    inputs, form = drawn(back_end.device), by(back_end(attention), band_of([[8, 6, 7]] * 2, back_end.device))
    others = [100 * tensor for tensor in inputs]
    for other, tensor in zip(others, inputs, strict=True):
        other[:, :, 8:14] = tensor[:, :, 8:14]
    (out, *gradients), (other_out, *other_gradients) = with_gradients(form, inputs), with_gradients(form, others)
    assert torch.equal(out[:, 8:14], other_out[:, 8:14])
    assert all(torch.equal(a[:, :, 8:14], b[:, :, 8:14]) for a, b in zip(gradients, other_gradients, strict=True))


def test_large_scores_do_not_overflow_and_a_nan_is_not_hidden(back_end):
    query, key, value = drawn(back_end.device)
    for softcap in (None, 5.0):
        form = by(back_end(attention), band_of([[8, 13]] * 2, back_end.device), softcap=softcap)
        assert all(tensor.isfinite().all() for tensor in with_gradients(form, [query * 1e4, key, value]))
    key[0, 0, 9, 0] = torch.nan
    assert form(query, key, value)[0, 9:, 0].isnan().all()


def test_the_kernels_copy_neither_inputs_nor_results(triton_back_end):
    inputs = [tensor.requires_grad_() for tensor in drawn(triton_back_end.device)]
    out = by(triton_back_end(attention), band_of([[21]] * 2, triton_back_end.device))(*inputs)
    assert [t.data_ptr() for t in out.grad_fn.saved_tensors[:3]] == [t.data_ptr() for t in inputs]
    assert out.is_contiguous()
    assert all(gradient.transpose(1, 2).is_contiguous() for gradient in torch.autograd.grad(out, inputs, out))


def test_backward_drops_what_forward_dropped_and_leaves_the_random_stream_alone():
    inputs, band = drawn(CPU, 300, rows=1, heads=(2, 1), width=4, dtype=torch.float64), band_of([[280, 20]])

    def dropping(*inputs):
        torch.manual_seed(0)
        return by(attention.plain, band, dropout=0.4)(*inputs)

    leaves = [tensor.requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(dropping, leaves, fast_mode=True)
    out = dropping(*leaves)
    assert not torch.allclose(out, by(attention.plain, band)(*leaves))
    torch.rand(1)
    state = torch.get_rng_state()
    out.sum().backward()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)])
def test_the_trial_passes(triton_back_end, dtype, monkeypatch):
    kernel = attention.on("cuda")
    monkeypatch.setattr(attention, "on", lambda _: kernel)
    for trial in trials(Heads(1, 24, 16, capped=True, sinks=True), triton_back_end.device, dtype, exact=True):
        trial.run(triton_back_end.device, *trial.settings)


def test_the_trial_catches_a_kernel_that_ignores_the_band(monkeypatch):
    def wrong(query, key, value, sinks, band, options):
        return attention.plain(query, key, value, sinks, Band.of(*band.limits.shape[:2], CPU), options)

    monkeypatch.setattr(attention, "on", lambda _: wrong)
    (trial,) = trials(Heads(2, 64, 64, capped=False, sinks=False), CPU, torch.bfloat16, exact=True)
    with pytest.raises(Mismatch, match="differs from its plain form"):
        trial.run(CPU, *trial.settings)


def mock_of_flash_attention_3(calls):
    """The arguments and the checks of its `flash_attn_interface`, over the reference."""

    def flash_attn_func(q, k, v, softmax_scale=None, causal=False, **rest):
        return compute(q, k, v, [[q.shape[1]]] * len(q), softmax_scale, causal, **rest)

    def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **rest):
        assert q.ndim == 3 and cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
        assert type(max_seqlen_q) is int and max_seqlen_q == max_seqlen_k >= cu_seqlens_q.diff().max()
        return compute(q[None], k[None], v[None], [cu_seqlens_q.diff().tolist()], **rest)[0]

    def compute(q, k, v, documents, softmax_scale, causal, *, window_size, softcap, num_splits, deterministic):
        assert causal and q.itemsize == 2 and q.shape[3] % 8 == 0 and (q.shape[3] <= 192 or not deterministic)
        calls.append((deterministic, num_splits))
        window = None if window_size[0] < 0 else window_size[0] + 1  # It counts the keys before the query's own.
        inputs = (tensor.float() for tensor in (q, k, v))
        return reference(*inputs, documents=documents, window=window, softcap=softcap, scale=softmax_scale).to(q.dtype)

    return types.SimpleNamespace(flash_attn_func=flash_attn_func, flash_attn_varlen_func=flash_attn_varlen_func)


@pytest.fixture
def flash_calls(monkeypatch):
    calls = []
    monkeypatch.setitem(sys.modules, "flash_attn_interface", mock_of_flash_attention_3(calls))
    monkeypatch.setattr(libraries, "has_flash_attention_3", lambda _: True)
    monkeypatch.setattr(flash_attention_3, "on", lambda _: libraries.flash_attention_3)
    # CPU tensors stand in for a GPU's.
    monkeypatch.setattr("ductile.kernels.attention.banded_attention", lambda *_: None)
    return calls


@pytest.fixture(params=["mock", "cuda"])
def flash_device(request):
    if request.param == "mock":
        request.getfixturevalue("flash_calls")
        return CPU
    if not torch.cuda.is_available() or not libraries.has_flash_attention_3(torch.device("cuda", 0)):
        pytest.skip("needs FlashAttention-3 and a Hopper GPU")
    return torch.device("cuda", 0)


@pytest.mark.parametrize("documents", [[[21], [21]], [[21], [5, 1, 15]]])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (1, None), (4, 1.5)])
def test_flash_attention_3_equals_the_reference(flash_device, documents, window, softcap):
    inputs = drawn(flash_device, width=64)
    assert_like_the_reference(libraries.flash_attention_3, inputs, documents, window, softcap)


@pytest.mark.slow
def test_flash_attention_3_has_a_trial_under_its_own_name(flash_device):
    _, trial = trials(Heads(2, 64, 64, capped=False, sinks=False), flash_device, torch.bfloat16, exact=True)
    assert trial.kernel == "flash_attention_3"
    trial.run(flash_device, *trial.settings)


def test_flash_attention_3_is_deterministic_unless_exact_is_off(flash_calls):
    for exact in (True, False):
        by(attend, band_of([[21]] * 2), exact=exact)(*drawn(CPU))
    assert flash_calls == [(True, 1), (False, 1)]


def test_what_flash_attention_3_cannot_do_goes_to_the_next_kernel(flash_calls):
    band, inputs = band_of([[5, 16]] * 2), drawn(CPU)
    uncounted = Band(band.limits, None, packed=True, offsets=None, longest=21)
    for others in (drawn(CPU, width=10), drawn(CPU, width=256), drawn(CPU, dtype=torch.float32)):
        assert_like_the_reference(attend, others, [[5, 16]] * 2)
    assert torch.equal(by(attend, uncounted)(*inputs), by(attention.plain, band)(*inputs))
    attend(*inputs, torch.zeros(4), band, Options(SCALE))
    attend(*inputs, None, band, Options(SCALE, dropout=0.1))
    assert flash_calls == []
    for heads in (Heads(2, 64, 64, capped=False, sinks=True), Heads(2, 256, 256, capped=True, sinks=False)):
        assert [trial.kernel for trial in trials(heads, CPU, torch.bfloat16, exact=True)] == ["attention"]


def test_cudnn_gets_only_plain_rows_of_round_lengths_when_exact_is_off(monkeypatch):
    """On the meta device, where torch still checks the arguments of its operator."""
    meta = torch.device("meta")
    monkeypatch.setattr(libraries, "_torch_allows_cudnn", lambda *_: True)
    monkeypatch.setitem(choice.trusted, "meta", {cudnn_attention.name})

    def result(documents, exact=False, window=None):
        inputs = [tensor.requires_grad_() for tensor in drawn(meta, sum(documents))]
        return by(cudnn_attention.kernel, band_of([documents] * 2, meta, window), exact=exact)(*inputs)

    assert result([1024]).shape == (2, 1024, 4, 16)
    assert "Cudnn" in result([1024]).grad_fn.next_functions[0][0].name()
    for declined in result([1024], exact=True), result([1000]), result([24, 1000]), result([1024], window=9):
        assert declined is NotImplemented


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cudnn_is_reached_under_the_flag_for_determinism_and_leaves_it_set():
    device, before = torch.device("cuda", 0), torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        *_, trial = trials(Heads(2, 64, 64, capped=False, sinks=False), device, torch.bfloat16, exact=False)
        assert trial.kernel == "cudnn_attention"
        trial.run(device, *trial.settings)
        assert_like_the_reference(libraries.cudnn_attention, drawn(device, 512, width=64), [[512]] * 2, exact=False)
        assert torch.get_deterministic_debug_mode() == 2
    finally:
        torch.set_deterministic_debug_mode(before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("starts", "window"), [([], None), ([5, 40], None), ([5, 40], 9)])
def test_on_a_cpu_heads_that_lie_token_by_token_give_what_a_dense_mask_gives(dtype, starts, window):
    """That is how the heads reach a context rank."""
    marks = torch.zeros(2, 67, dtype=torch.bool)
    marks[1, starts] = True
    places, documents = torch.arange(67), marks.cumsum(dim=1)
    back = places[:, None] - places
    mask = (documents[:, :, None] == documents[:, None]) & (back >= 0) & (back < (window or 67))
    message = torch.randn(67, 2, 8, 32, generator=torch.Generator().manual_seed(0)).to(dtype).requires_grad_()
    heads, band = (
        message.permute(1, 2, 0, 3).split([4, 2, 2], dim=1),
        Band.of(2, 67, message.device, starts=marks, window=window),
    )
    ours = attend(*heads, None, band, Options(SCALE)).float()
    wide = (tensor.float() for tensor in heads)
    theirs = torch.nn.functional.scaled_dot_product_attention(*wide, mask[:, None], scale=SCALE, enable_gqa=True)
    results = [
        (out, *torch.autograd.grad(out.square().sum(), message, retain_graph=True))
        for out in (ours, theirs.transpose(1, 2))
    ]
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).float().norm() < (2e-2 if dtype.itemsize == 2 else 1e-5) * expected.float().norm()
