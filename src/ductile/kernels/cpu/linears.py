"""Linear layers on the C matmul.

They run hundreds of times a pass, each time with a cold cache, so Python overhead matters. They therefore create no
views, and layers that belong together share one autograd node.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.internals import has_gradient_hooks
from ductile.kernels.autograd import first_order, kept
from ductile.kernels.cpu.native.library import CallQueue, takes
from ductile.kernels.cpu.native.matmul import STORE, is_native, strided


def _fits(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if weight.ndim != 2 or not input.ndim or input.shape[-1] != weight.shape[1]:
        return False
    return (
        is_native(input, weight) if bias is None else bias.shape == weight.shape[:1] and is_native(input, weight, bias)
    )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _Linears.apply(input, weight, bias)[0] if _fits(input, weight, bias) else NotImplemented


def linears(input: Tensor, layers: Sequence[tuple[Tensor, Tensor | None]]) -> Sequence[Tensor]:
    if not all(_fits(input, *layer) for layer in layers):
        return NotImplemented
    return _Linears.apply(input, *(tensor for layer in layers for tensor in layer))


def feed_forward(input: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    alike = gate.shape == up.shape and down.shape[1:] == gate.shape[:1]
    fits = alike and _fits(input, gate) and is_native(up, down)
    return _FeedForward.apply(input, gate, up, down) if fits else NotImplemented


def embedding(table: Tensor, tokens: Tensor, padding: int | None) -> Tensor:
    """Look up with a sparse gradient, which is added to a tied head's gradient without a second dense tensor."""
    if not takes(table) or table.grad_fn is None:
        return NotImplemented
    distinct, places = tokens.unique(return_inverse=True)  # so that a token's gradients are added in fp32
    rows = F.embedding(distinct, table, padding, sparse=True)
    return rows.float().index_select(0, places.flatten()).to(rows.dtype).view(*tokens.shape, rows.shape[1])


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        x, weights, (for_x, *for_parameters) = x.contiguous(), [*map(strided, parameters[::2])], ctx.needs_input_grad
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if any(for_parameters[::2]) else None, *(w if for_x else None for w in weights))
        ctx.given = parameters[::2]
        calls = CallQueue()
        outs = tuple(kept(_queue_linear, calls, x, *layer) for layer in zip(weights, parameters[1::2], strict=True))
        calls.run()
        return outs

    @staticmethod
    @first_order
    def backward(ctx: Any, *d_outs: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, *weights), wanted = ctx.saved_tensors, ctx.needs_input_grad
        calls, d_x = CallQueue(), None
        gradients: list[Tensor | None] = [None] * (2 * len(weights))
        for index, d_out in ((index, d.contiguous()) for index, d in enumerate(d_outs) if d is not None):
            if wanted[0]:
                d_x = _input_gradient(calls, d_out, weights[index], d_x)
            if wanted[2 * index + 1]:
                gradients[2 * index] = _weight_gradient(calls, d_out, x, ctx.given[index])
            if wanted[2 * index + 2]:
                gradients[2 * index + 1] = d_out.view(-1, d_out.shape[-1]).sum(dim=0)
        calls.run()
        return d_x, *gradients


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *given: Tensor) -> Tensor:
        calls, x, weights = CallQueue(), x.contiguous(), [*map(strided, given)]
        gate, up = kept(_queue_linear, calls, x, weights[0]), kept(_queue_linear, calls, x, weights[1])
        gated, width = torch.empty_like(gate), gate.shape[-1]
        calls.add("swiglu", gate, up, width, gated, gate.numel() // width, width)
        _, for_gate, for_up, for_down = ctx.needs_input_grad
        ctx.save_for_backward(x if for_gate or for_up else None, gate, up, gated if for_down else None, *weights)
        ctx.given = given
        out = kept(_queue_linear, calls, gated, weights[2])
        calls.run()
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate, up, gated, *weights), (for_x, *wanted), given = ctx.saved_tensors, ctx.needs_input_grad, ctx.given
        calls, d_out, width = CallQueue(), d_out.contiguous(), gate.shape[-1]
        d_down = _weight_gradient(calls, d_out, gated, given[2]) if wanted[2] else None
        d_gate, d_up = torch.empty_like(gate), _input_gradient(calls, d_out, weights[2])
        calls.add("swiglu_backward", gate, up, width, d_up, d_gate, d_up, gate.numel() // width, width)
        d_x, gradients = None, []
        for index, d_hidden in enumerate((d_gate, d_up)):
            d_x = _input_gradient(calls, d_hidden, weights[index], d_x) if for_x else None
            gradients.append(_weight_gradient(calls, d_hidden, x, given[index]) if wanted[index] else None)
        calls.run()
        return d_x, *gradients, d_down


def _queue_linear(calls: CallQueue, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    (outputs, inputs), (by_output, by_input) = weight.shape, weight.stride()
    out, sizes = x.new_empty((*x.shape[:-1], outputs)), (x.numel() // inputs, inputs, outputs)
    added = None if bias is None else bias.contiguous()
    operands = x, inputs, 1, weight, by_input, by_output
    calls.add("product", *operands, *sizes, out, outputs, STORE, added, 0, 1.0, 1.0)
    return out


def _input_gradient(calls: CallQueue, d_out: Tensor, weight: Tensor, so_far: Tensor | None = None) -> Tensor:
    (outputs, inputs), (by_output, by_input) = weight.shape, weight.stride()
    d_x = d_out.new_empty((*d_out.shape[:-1], inputs)) if so_far is None else so_far
    operands, sizes = (d_out, outputs, 1, weight, by_output, by_input), (d_out.numel() // outputs, outputs, inputs)
    calls.add("product", *operands, *sizes, d_x, inputs, STORE, so_far, inputs, 1.0, 1.0)
    return d_x


def _weight_gradient(calls: CallQueue, d_out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    # A hook may hold on to the gradient, and the buffer is reused.
    buffer = None if has_gradient_hooks(weight) else vars(weight).get("_gradient_buffer")
    outputs, inputs = d_out.shape[-1], x.shape[-1]
    out, sizes = buffer() if buffer else d_out.new_empty((outputs, inputs)), (outputs, x.numel() // inputs, inputs)
    calls.add("product", d_out, 1, outputs, x.contiguous(), inputs, 1, *sizes, out, inputs, STORE, None, 0, 1.0, 0.0)
    return out
