"""Every operation, on every back end, against a reference in fp64."""

import pytest
import torch

from tests.kernels.cases.case import of_every_family
from tests.support.toy import assert_close


def results(function, inputs):
    outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else [*outputs]
    found = {f"output {index}": out.detach().cpu() for index, out in enumerate(outputs)}
    if leaves := {index: tensor for index, tensor in enumerate(inputs) if tensor.requires_grad}:
        generator = torch.Generator().manual_seed(1)
        mixes = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outputs]
        gradients = torch.autograd.grad(outputs, [*leaves.values()], mixes)
        found |= {f"gradient {index}": gradient.cpu() for index, gradient in zip(leaves, gradients, strict=True)}
    return found


def copied(tensor, device, wide=False):
    dtype = torch.float64 if wide and tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(device, dtype, copy=True).requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("case", of_every_family("CASES"), ids=lambda case: case.name)
def test_an_operation_equals_its_reference(back_end, case):
    torch.manual_seed(0)
    inputs = case.inputs()
    actual = results(lambda *given: case.run(back_end, *given), [copied(t, back_end.device) for t in inputs])
    expected = results(case.reference, [copied(t, "cpu", wide=True) for t in inputs])
    assert {name: t.shape for name, t in actual.items()} == {name: t.shape for name, t in expected.items()}
    for name in expected:
        assert_close({name: actual[name]}, {name: expected[name]}, case.tolerance)
