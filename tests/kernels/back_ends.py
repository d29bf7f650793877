"""The ways to run an operation."""

from dataclasses import dataclass

import pytest
import torch

from ductile.kernels.cpu.native import library
from tests.gpu import interpreter

TRITON = ["interpreter", "cuda"]
ALL = ["plain", "cpu", *TRITON]


@dataclass(frozen=True)
class BackEnd:
    name: str
    device: torch.device

    def __call__(self, operation):
        """The operation on this back end. A Triton kernel must take what it is given; a CPU's may leave it."""
        if self.name == "plain":
            return operation.plain
        if self.name == "cpu":
            return operation

        def run(*args, **kwargs):
            result = operation.on("cuda")(*args, **kwargs)
            assert result is not NotImplemented, f"the kernel declined the arguments of {operation.name}"
            return result

        return run


def named(name):
    if name == "cpu" and not library.available():
        pytest.skip("the CPU kernels need AVX-512 bf16 and a compiler")
    if name in TRITON and torch.cuda.is_available() != (name == "cuda"):
        pytest.skip("needs a GPU" if name == "cuda" else "there is a real GPU to run on")
    if name == "interpreter":
        interpreter.install()
    return BackEnd(name, torch.device("cuda", 0) if name == "cuda" else torch.device("cpu"))
