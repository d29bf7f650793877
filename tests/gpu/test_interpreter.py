"""The interpreter computes as a GPU does. Where there is a GPU, these tests check that claim on it."""

import pytest
import torch

from tests.kernels import back_ends


@pytest.fixture(params=back_ends.TRITON)
def device(request):
    return back_ends.named(request.param).device


@pytest.fixture
def samples(device):
    from tests.gpu import samples

    return samples


def drawn(device, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def elementwise(samples, what, x, y, dtype=None):
    out = torch.empty_like(x, dtype=dtype)
    samples.elementwise[(1,)](x, y, out, what, len(x), enable_fp_fusion=False)
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casts_round_to_the_nearest_even_value(samples, device, dtype):
    x = drawn(device, 1024)
    x[:8] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 2 - 2**-23, 3.4e38, -torch.inf, torch.nan, -0.0, 1e-7])
    torch.testing.assert_close(elementwise(samples, "copy", x, x, dtype), x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_bf16_arithmetic_rounds_after_each_operation(samples, device):
    a, b = drawn(device, 2, 256, dtype=torch.bfloat16)
    assert torch.equal(elementwise(samples, "arithmetic", a, b), torch.where(a < b, -a * b + 0.5, a - b))


def test_fma_rounds_once(samples, device):
    a, b = drawn(device, 2, 256)
    assert torch.equal(elementwise(samples, "fma", a, b), (a.double() * b.double() - (a * b).double()).float())


def test_maximum_ignores_nan(samples, device):
    a = drawn(device, 32)
    assert torch.equal(elementwise(samples, "maximum", a, torch.full_like(a, torch.nan)), a)


def test_libdevice_is_there(samples, device):
    a = drawn(device, 32)
    torch.testing.assert_close(elementwise(samples, "tanh", a, a), a.tanh())


def test_a_float_argument_is_fp32(samples, device):
    x, out = drawn(device, 50, dtype=torch.bfloat16), torch.empty(50, device=device)
    samples.scale[(2,)](x, out, 0.1, 50, 32)
    assert torch.equal(out, x.float() * 0.1)


def product(samples, a, b, precision="ieee"):
    out = torch.empty(32, 32, device=a.device)
    samples.matmul[(1,)](a, b, out, len(b), precision, 32)
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_row_of_a_dot_does_not_depend_on_its_place(samples, device, dtype):
    a, b = drawn(device, 32, 96, dtype=dtype), drawn(device, 96, 32, dtype=dtype)
    torch.testing.assert_close(product(samples, a, b).double(), a.double() @ b.double(), rtol=0, atol=5e-5)
    assert torch.equal(product(samples, a.roll(5, 0), b), product(samples, a, b).roll(5, 0))


def test_a_dot_depends_on_the_order_of_its_terms(samples, device):
    a, b = drawn(device, 32, 96, dtype=torch.bfloat16), drawn(device, 96, 32, dtype=torch.bfloat16)
    assert not torch.equal(product(samples, a.roll(5, 1), b.roll(5, 0)), product(samples, a, b))


def test_tf32_loses_bits(samples, device):
    a, b = drawn(device, 32, 96), drawn(device, 96, 32)
    assert 1e-3 < (product(samples, a, b, "tf32") - product(samples, a, b)).abs().max() < 1e-1
