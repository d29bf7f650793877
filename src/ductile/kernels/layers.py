"""The operations of a transformer layer between its matmuls: RMSNorm, SwiGLU, RoPE, and the sum over experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.choice import Operation


@Operation
def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float | None = None) -> Tensor:
    """RMSNorm as in Llama. With an `offset` it is Gemma's: the weight is offset, and only the result is rounded."""
    wide = x.float()
    normed = wide * (wide.square().mean(dim=-1, keepdim=True) + eps).rsqrt()
    return weight * normed.to(x.dtype) if offset is None else (normed * (weight.float() + offset)).to(x.dtype)


@Operation
def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """silu(gate) x up. Without `up`, the first argument holds the gate and then up along its last dim."""
    gate, up = gate.chunk(2, dim=-1) if up is None else (gate, up)
    return F.silu(gate) * up


@Operation
def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate-half RoPE on [rows, heads, length, width]. `cos` and `sin` are [rows or 1, length, width]."""

    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]

    return rotated(query), rotated(key)


def is_plain_rotation(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether the shapes are those that `rotate` documents, and `cos` and `sin` need no gradient."""
    if x.ndim != 4 or x.shape[3] % 2 or cos.requires_grad or sin.requires_grad:
        return False
    return cos.shape == sin.shape and cos.shape[1:] == x.shape[2:] and cos.shape[0] in (1, x.shape[0])


@Operation
def combine(rows: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's weighted sum of its expert outputs. `rows` is [tokens, choices, width].

    Keeps the bits: a token's outputs are added in the order of its choices.
    """
    return (rows * weights[..., None]).sum(dim=1).to(dtype)


@Operation
def sum_of_choices(rows: Tensor) -> Tensor:
    """`combine` with weights of 1, outside autograd."""
    return rows.sum(dim=1)
