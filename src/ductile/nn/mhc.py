"""Manifold-constrained hyper-connections (arXiv 2512.24880): a residual of n streams X. For each token, in fp32,

    z    = rmsnorm(vec(X)) Phi
    pre  = sigmoid(a0 z_pre + b_pre)           post = 2 sigmoid(a1 z_post + b_post)
    R    = Sinkhorn(exp(a2 z_res + b_res))     columns, then rows
    X'_i = sum_j R_ij X_j + post_i F(sum_j pre_j X_j)

`read_streams` saves only the streams and 2n + n*n + 1 numbers per token for backward. `reference` is the same
maths, written plainly.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_CPU_ELEMENTS = 1 << 19  # the streams are processed in chunks of this size, so that their fp32 copy stays in the cache


@dataclass(frozen=True)
class Mixing:
    iterations: int = 20
    norm_eps: float = 1e-6
    eps: float = 0.0  # transformers adds this to `pre`, to the first normalisation's result and to each divisor
    transposed: bool = False  # as in transformers, the logits are those of R's transpose


def read_streams(
    streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, mixing: Mixing
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns F's input [..., width], post [..., n], R [..., n, n] and the streams [..., n, width] again.

    `weight` is Phi's transpose. Pass the returned streams only to `write_streams`, because backward adds to their
    gradient in place.
    """
    *tokens, n, width = streams.shape
    work = torch.promote_types(streams.dtype, torch.float32)
    flat = streams.reshape(-1, n, width)
    with torch.autocast(streams.device.type, enabled=False):
        read, post, mix, again = _Read.apply(flat, weight.to(work), bias.to(work), scale.to(work), mixing)
    return read.view(*tokens, width), post.view(*tokens, n), mix.view(*tokens, n, n), again.view(streams.shape)


def write_streams(streams: Tensor, result: Tensor, post: Tensor, mix: Tensor) -> Tensor:
    """The new streams X', given F's result."""
    *_, n, width = streams.shape
    flat = streams.reshape(-1, n, width), result.reshape(-1, 1, width), post.reshape(-1, n, 1), mix.reshape(-1, n, n)
    with torch.autocast(streams.device.type, enabled=False):
        return _Write.apply(*flat).view(streams.shape)


def sinkhorn(logits: Tensor, mixing: Mixing) -> Tensor:
    """Sinkhorn normalisation of [rows, columns, tokens]. With the tokens last, each step is one vectorised pass."""
    if mixing.eps:
        mix = logits.softmax(dim=0) + mixing.eps
        mix = mix / (mix.sum(dim=1, keepdim=True) + mixing.eps)
    else:
        # Done in log space, the first iteration leaves an entry of 1 / n^2 or more in each row and column: no sum is 0.
        mix = logits.log_softmax(dim=0).softmax(dim=1)
    return _LaterIterations.apply(mix, mixing)


class _LaterIterations(torch.autograd.Function):
    """The Sinkhorn iterations after the first. On such small steps, autograd's overhead would exceed the arithmetic."""

    @staticmethod
    def forward(ctx: Any, mix: Tensor, mixing: Mixing) -> Tensor:
        ctx.steps, eps = [], mix.new_tensor(mixing.eps)
        for dim in (0, 1) * (mixing.iterations - 1):
            total = mix.sum(dim=dim, keepdim=True).add_(eps)
            ctx.steps.append((dim, total, mix := mix / total))
        return mix.clone()

    @staticmethod
    def backward(ctx: Any, d_mix: Tensor) -> tuple[Tensor, None]:
        d_mix = d_mix.clone(memory_format=torch.contiguous_format)
        for dim, total, mix in reversed(ctx.steps):
            d_mix.sub_((d_mix * mix).sum(dim=dim, keepdim=True)).div_(total)
        return d_mix, None


def _pre(z: Tensor, bias: Tensor, scale: Tensor, n: int, mixing: Mixing) -> Tensor:
    return torch.addcmul(bias[:n], z[:, :n], scale[0]).sigmoid() + mixing.eps


def _post_and_mix(z: Tensor, bias: Tensor, scale: Tensor, n: int, mixing: Mixing) -> tuple[Tensor, Tensor]:
    post = 2 * torch.addcmul(bias[n : 2 * n], z[:, n : 2 * n], scale[1]).sigmoid()
    logits = torch.addcmul(bias[2 * n :], z[:, 2 * n :], scale[2]).unflatten(1, (n, n))
    logits = logits.permute(2, 1, 0) if mixing.transposed else logits.permute(1, 2, 0)
    return post, sinkhorn(logits.contiguous(), mixing).permute(2, 0, 1).contiguous()


def _parts(streams: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split the tensors into matching chunks of tokens."""
    step = max(1, (_CPU_ELEMENTS if streams.is_cpu else 1 << 27) // (streams.shape[1] * streams.shape[2]))
    return zip(*(tensor.split(step) for tensor in (streams, *others)), strict=True)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, mixing: Mixing
    ) -> tuple[Tensor, ...]:
        tokens, n, width = streams.shape
        read, z, factors = (
            streams.new_empty(tokens, width),
            bias.new_empty(tokens, len(bias)),
            bias.new_empty(tokens, 1),
        )
        for x, read_part, z_part, factor in _parts(streams, read, z, factors):
            flat = (x := x.to(weight.dtype)).flatten(1)
            # The norm is one factor per token, so it scales the matmul's small output instead of the streams.
            squares = torch.linalg.vector_norm(flat, dim=1, keepdim=True).square_()
            torch.rsqrt(squares.div_(n * width).add_(mixing.norm_eps), out=factor)
            torch.mul(flat @ weight.T, factor, out=z_part)
            read_part.copy_(torch.bmm(_pre(z_part, bias, scale, n, mixing)[:, None], x)[:, 0])
        ctx.save_for_backward(streams, weight, bias, scale, z, factors)
        ctx.mixing = mixing
        return read, *_post_and_mix(z, bias, scale, n, mixing), streams.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_read: Tensor, d_post: Tensor, d_mix: Tensor, d_again: Tensor) -> tuple[Tensor | None, ...]:
        streams, weight, bias, scale, z, factors = ctx.saved_tensors
        _, n, width = streams.shape
        d_read = d_read[:, None]
        d_pre = torch.cat([torch.bmm(d.to(z.dtype), x.to(z.dtype).mT)[:, 0] for x, d in _parts(streams, d_read)])
        with torch.enable_grad():
            z, bias, scale = (tensor.detach().requires_grad_() for tensor in (z, bias, scale))
            gates = _pre(z, bias, scale, n, ctx.mixing), *_post_and_mix(z, bias, scale, n, ctx.mixing)
        d_z, d_bias, d_scale = torch.autograd.grad(gates, [z, bias, scale], [d_pre, d_post, d_mix])

        # The gates were fp32. With bf16 streams, these last matmuls are bf16 like those of any other layer.
        dtype = torch.bfloat16 if streams.dtype == torch.bfloat16 else weight.dtype
        flat, d_products = streams.flatten(1).to(dtype), (d_z * factors).to(dtype)
        shrink = (d_z * z).sum(dim=1, keepdim=True) * factors.square() / (-n * width)  # through the norm
        d_streams = d_again.flatten(1).to(dtype).addmm_(d_products, weight.to(dtype))
        d_streams = d_streams.addcmul_(flat, shrink.to(dtype)).view(streams.shape)
        d_streams.addcmul_(gates[0].detach().to(dtype)[:, :, None], d_read.to(dtype))
        d_weight = (d_products.T @ flat).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return d_streams.to(streams.dtype), d_weight, d_bias, d_scale, None


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, streams: Tensor, result: Tensor, post: Tensor, mix: Tensor) -> Tensor:
        ctx.save_for_backward(streams, result, post, mix)
        out = torch.empty_like(streams, memory_format=torch.contiguous_format)
        for x, part, y, gate, r in _parts(streams, out, result, post, mix):
            part.copy_(torch.bmm(r, x.to(r.dtype)).addcmul_(gate, y.to(r.dtype)))
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
        saved = ctx.saved_tensors
        gradients = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in saved]
        for x, y, gate, r, d, d_x, d_y, d_gate, d_r in _parts(*saved, d_out, *gradients):
            d = d.to(r.dtype)
            d_x.copy_(torch.bmm(r.mT, d))
            d_y.copy_(torch.bmm(gate.mT, d))
            d_gate.copy_(torch.bmm(y.to(r.dtype), d.mT).mT)
            d_r.copy_(torch.bmm(d, x.to(r.dtype).mT))
        return tuple(gradients)


def reference(
    streams: Tensor, function: Callable[[Tensor], Tensor], weight: Tensor, bias: Tensor, scale: Tensor, mixing: Mixing
) -> Tensor:
    """The new streams X', by the formulas. It is slow, saves every iteration, and overflows on large logits."""
    n, flat = streams.shape[-2], streams.flatten(-2)
    z = flat / (flat.square().mean(dim=-1, keepdim=True) + mixing.norm_eps).sqrt() @ weight.T
    pre = (scale[0] * z[..., :n] + bias[:n]).sigmoid() + mixing.eps
    post = 2 * (scale[1] * z[..., n : 2 * n] + bias[n : 2 * n]).sigmoid()
    mix = (scale[2] * z[..., 2 * n :] + bias[2 * n :]).unflatten(-1, (n, n)).exp()
    mix = mix.mT if mixing.transposed else mix
    for iteration in range(mixing.iterations):
        columns = mix.sum(dim=-2, keepdim=True)
        mix = mix / (columns + mixing.eps) if iteration else mix / columns + mixing.eps
        mix = mix / (mix.sum(dim=-1, keepdim=True) + mixing.eps)
    return mix @ streams + post[..., None] * function((pre[..., None] * streams).sum(dim=-2))[..., None, :]
