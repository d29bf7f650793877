"""Triton's interpreter, which runs a kernel's own source on CPU tensors, with its faults repaired."""

import functools
import os
import warnings

import numpy as np
import torch


@functools.cache
def install():
    """Before any kernel is imported, since `triton.jit` decides then whether to interpret."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    # It keeps bf16 as uint16, computes on those integers, and truncates where it should round.
    def wide(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(x):
        values = np.asarray(x.data, np.float32)
        bits = values.view(np.uint32)
        rounded = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
        return handle(np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16), tl.bfloat16)

    def binary_op(self, a, b, op):
        out = binary(self, wide(a), wide(b), op)
        return narrow(out) if a.dtype.scalar == tl.bfloat16 and out.data.dtype != bool else out

    builder.cast_impl = lambda self, x, to: narrow(wide(x)) if to.scalar == tl.bfloat16 else cast(self, wide(x), to)
    builder.create_dot = lambda self, a, b, *rest: dot(self, wide(a), wide(b), *rest)
    builder.binary_op = binary_op

    # A GPU overflows and divides by zero in silence, also in lanes that are masked off.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")


if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # torch and transformers may import triton at any time
