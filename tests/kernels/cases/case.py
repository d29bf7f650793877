"""What each family of operations gives the tests that are common to all.

A module in this folder has `CASES`, and `REAL_SIZES`: functions that call operations, forward and backward, on meta
tensors of real models' sizes. Each launch that they make is compiled ahead.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.support.toy import assert_close


@dataclass(frozen=True)
class Case:
    """`run(back_end, *inputs)` and `reference(*inputs)` give a tensor or several. The reference gets floating inputs in
    fp64 on the CPU, and uses nothing of Ductile. Gradients are compared for the inputs that require one."""

    name: str
    inputs: Callable  # gives CPU tensors, and may draw from torch's generator
    run: Callable
    reference: Callable
    tolerance: float


def drawn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype).requires_grad_()


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def of_every_family(name):
    families = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)]) if found.name != "case"]
    return [item for family in families for item in getattr(importlib.import_module(f"{__package__}.{family}"), name)]


def _results(function, inputs):
    outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else [*outputs]
    found = {f"output {index}": out.detach().cpu() for index, out in enumerate(outputs)}
    if leaves := {index: tensor for index, tensor in enumerate(inputs) if tensor.requires_grad}:
        generator = torch.Generator().manual_seed(1)
        mixes = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outputs]
        gradients = torch.autograd.grad(outputs, [*leaves.values()], mixes)
        found |= {f"gradient {index}": gradient.cpu() for index, gradient in zip(leaves, gradients, strict=True)}
    return found


def _copied(tensor, device, wide=False):
    dtype = torch.float64 if wide and tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(device, dtype, copy=True).requires_grad_(tensor.requires_grad)


def assert_equals_reference(back_end, case):
    torch.manual_seed(0)
    inputs = case.inputs()
    actual = _results(lambda *given: case.run(back_end, *given), [_copied(t, back_end.device) for t in inputs])
    expected = _results(case.reference, [_copied(t, "cpu", wide=True) for t in inputs])
    assert {name: t.shape for name, t in actual.items()} == {name: t.shape for name, t in expected.items()}
    for name in expected:
        assert_close({name: actual[name]}, {name: expected[name]}, case.tolerance)
