"""What the layers' kernels must do beyond equalling their references."""

import pytest
import torch

from ductile.kernels.layers import rms_norm, rotate, swiglu
from ductile.kernels.loss import cross_entropy
from tests.support.toy import assert_close

FAR = 2**31 + 64


def spread(tensor, dim):
    """The same values, with the second entry of that dim past 2^31 elements. The pages between are never touched."""
    strides = [FAR if index == dim else stride for index, stride in enumerate(tensor.stride())]
    return tensor.new_empty(FAR + tensor.numel()).as_strided(tensor.shape, strides).copy_(tensor)


def drawn(back_end, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(back_end.device)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_rope_reads_offsets_past_2_to_the_31(triton_back_end, dim):
    query, angles, kernel = drawn(triton_back_end, 2, 2, 2, 8), drawn(triton_back_end, 1, 2, 8), triton_back_end(rotate)
    far, near = kernel(spread(query, dim), query, angles, angles)
    assert torch.equal(far, near)


def test_the_cross_entropy_reads_and_writes_offsets_past_2_to_the_31(triton_back_end):
    near, device = drawn(triton_back_end, 2, 101), triton_back_end.device
    far, rest = spread(near, 0), (torch.tensor([3, 100], device=device), torch.ones(2, device=device))
    assert torch.equal(*(triton_back_end(cross_entropy)(logits, *rest) for logits in (far, near)))
    assert torch.equal(far, near)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_last_rows_of_a_tensor_past_2_to_the_31_are_right():
    x = torch.randn(2**31 // 4096 + 8, 4096, dtype=torch.bfloat16, device="cuda")
    for kernel in swiglu.on("cuda"), lambda rows: rms_norm.on("cuda")(rows, x[0], 1e-6):
        whole, last = x.detach().requires_grad_(), x[-8:].clone().requires_grad_()
        outs = kernel(whole), kernel(last)
        gradients = torch.autograd.grad(outs, [whole, last], [out.detach() for out in outs])
        assert all(torch.equal(of_all[-8:], of_last) for of_all, of_last in (outs, gradients))


def test_a_norms_weight_gradient_is_right_when_a_program_takes_several_tiles(triton_back_end, monkeypatch):
    monkeypatch.setattr("ductile.kernels.gpu.rowwise.norm._MOST_PARTS", 2)
    x, weight = drawn(triton_back_end, 23, 1000), drawn(triton_back_end, 1000).requires_grad_()
    (actual,) = torch.autograd.grad(triton_back_end(rms_norm)(x, weight, 0.1), weight, x)
    expected = (torch.nn.functional.rms_norm(x.double(), (1000,), eps=0.1) * x.double()).sum(dim=0)
    assert_close({0: actual}, {0: expected}, 4e-3)


@pytest.mark.parametrize("label", [-100, 101])
def test_a_label_outside_the_vocabulary_spoils_its_own_row_on_a_gpu(triton_back_end, label):
    logits, device = drawn(triton_back_end, 2, 101), triton_back_end.device
    losses = triton_back_end(cross_entropy)(logits, torch.tensor([label, 0], device=device), torch.ones(2).to(device))
    assert losses.isnan().tolist() == logits.isnan().all(dim=1).tolist() == [True, False]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_not_hidden(back_end, bad):
    x = drawn(back_end, 2, 38)
    x[1, 3] = bad
    labels = torch.zeros(2, dtype=torch.int64, device=back_end.device)
    for out in back_end(swiglu)(x), back_end(rms_norm)(x, x[0], 1e-6), back_end(cross_entropy)(x, labels, None):
        assert out[0].isfinite().all() and not out[1].isfinite().all()


def test_no_rows_give_no_rows_and_a_gradient_of_zero(back_end):
    x, weight = drawn(back_end, 0, 38).requires_grad_(), drawn(back_end, 38).requires_grad_()
    out = back_end(swiglu)(back_end(rms_norm)(x, weight, 1e-6))
    assert out.shape == (0, 19)
    assert not torch.autograd.grad(out.sum(), weight)[0].any()
