"""Small Triton kernels for testing the interpreter and the simulated device. Import this only once either is set up."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def scale(x, out, factor, length, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < length) * factor, at < length)


@triton.jit
def double_through_table(addresses, BLOCK: tl.constexpr):
    at = tl.load(addresses + tl.program_id(0)).to(tl.pointer_type(tl.float32)) + tl.arange(0, BLOCK)
    tl.store(at, 2 * tl.load(at))


@triton.jit
def matmul(a, b, out, depth, PRECISION: tl.constexpr, SIZE: tl.constexpr):
    """[SIZE, depth] by [depth, SIZE], in a loop whose bound is known only at run time."""
    i = tl.arange(0, SIZE)
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for start in range(0, depth, SIZE):
        left = tl.load(a + i[:, None] * depth + start + i[None, :])
        total = tl.dot(left, tl.load(b + (start + i[:, None]) * SIZE + i[None, :]), total, input_precision=PRECISION)
    tl.store(out + i[:, None] * SIZE + i[None, :], total)


@triton.jit
def elementwise(x, y, out, WHAT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    a, b = tl.load(x + at), tl.load(y + at)
    if WHAT == "copy":
        result = a
    elif WHAT == "arithmetic":
        result = tl.where(a < b, -a * b + 0.5, a - b)
    elif WHAT == "fma":
        result = tl.fma(a, b, -(a * b))
    elif WHAT == "maximum":
        result = tl.maximum(a, b)
    else:
        result = libdevice.tanh(a)
    tl.store(out + at, result)
