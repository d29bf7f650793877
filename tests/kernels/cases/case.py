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
