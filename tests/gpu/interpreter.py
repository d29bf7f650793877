"""Triton's interpreter, which runs a kernel's own source on host memory, made to compute as a GPU does.

It shows indexing, masks, roundings and the order of sums. It does not show races, or a tensor core's own rounding.
"""

import dataclasses
import functools
import inspect
import math
import os

import numpy as np
import torch

_MMA_DEPTH = 16  # how many products a tensor core adds before it rounds to its accumulator
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_LAUNCH_OPTIONS = {"num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "enable_reflect_ftz"}
_FUNCTIONS = {"exp": np.exp, "exp2": np.exp2, "log": np.log, "log2": np.log2, "sin": np.sin, "cos": np.cos}
_LIBDEVICE = _FUNCTIONS | {
    "tanh": np.tanh,
    "expm1": np.expm1,
    "log1p": np.log1p,
    "erf": np.vectorize(math.erf),
    "pow": np.power,
    "rint": np.rint,
    "nearbyint": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "sqrt": np.sqrt,
    "sqrt_rn": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcp_rn": np.reciprocal,
    "add_rn": np.add,
    "sub_rn": np.subtract,
    "mul_rn": np.multiply,
    "div_rn": np.divide,
    "fma": lambda x, y, z: x * y + z,
    "fma_rn": lambda x, y, z: x * y + z,
}


@functools.cache
def install():
    """Before any kernel is imported, since `triton.jit` decides then whether to interpret."""
    os.environ["TRITON_INTERPRET"] = "1"
    global tl, engine
    import triton.language as tl
    from triton.runtime import interpreter as engine

    if not isinstance(tl.sum, engine.InterpretedFunction):
        raise RuntimeError("Triton was imported before its interpreter was chosen. Import this module first")
    _repair_arithmetic()
    _supply_libdevice()
    _do_setup_once()
    _remember_types()
    engine.InterpretedFunction.run = lambda kernel, *args, grid, warmup, **options: run(kernel, grid, args, options)


def run(kernel, grid, args, options):
    for _ in programs(kernel, grid, args, options):
        pass


def programs(kernel, grid, args, options):
    """Runs one launch, and yields after each of its programs. Tensors are used where they lie."""
    function = kernel.rewrite()
    signature = _signature(function)
    bound = signature.bind(*args, **{name: value for name, value in options.items() if name not in _LAUNCH_OPTIONS})
    bound.apply_defaults()
    grid = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
    if any(size > limit for size, limit in zip(grid, _GRID_LIMITS, strict=True)):
        raise RuntimeError(f"CUDA refuses the grid {grid} of {kernel.__name__}")
    arguments = {name: _argument(x, signature.parameters[name].annotation) for name, x in bound.arguments.items()}
    engine.interpreter_builder.set_grid_dim(*grid)
    for place in np.ndindex(*grid):
        engine.interpreter_builder.set_grid_idx(*place)
        with np.errstate(all="ignore"):  # A GPU overflows in silence, also in lanes that are masked off.
            function(**arguments)
        yield


_signature = functools.cache(inspect.signature)


def _argument(value, annotation):
    """With the type that a compiled kernel gives it. The interpreter would leave a float in double precision."""
    if annotation is tl.constexpr or "constexpr" in str(annotation):
        return value
    if isinstance(value, bool | float) or (isinstance(value, int) and isinstance(annotation, tl.dtype)):
        usual = tl.int1 if isinstance(value, bool) else tl.float32
        dtype = annotation if isinstance(annotation, tl.dtype) else usual
        return tl.tensor(engine.TensorHandle(np.array([value], engine._get_np_dtype(dtype)), dtype), dtype)
    return engine._implicit_cvt(value)


# The interpreter keeps bf16 as uint16, computes on those integers, and truncates where it should round.
def _is_bf16(x):
    return x.dtype.scalar.name == "bf16"


def _wide(x):
    if not _is_bf16(x):
        return x
    return engine.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(values, dtype):
    if dtype.name != "bf16":
        return engine.TensorHandle(values.astype(engine._get_np_dtype(dtype), copy=False), dtype)
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32)
    nearest_even = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return engine.TensorHandle(np.where(np.isnan(values), 0x7FFF, nearest_even).astype(np.uint16), dtype)


def _in_double(function, *operands):
    """Rounded once, so that the result does not depend on which of numpy's loops a value falls in."""
    return _rounded(function(*(_wide(x).data.astype(np.float64) for x in operands)), operands[0].dtype.scalar)


def _dot(builder, a, b, accumulator, precision, *_):
    """Each run of 16 products is added in double precision, and then rounded into the accumulator.

    So a row's result depends neither on its neighbours nor on the BLAS library, but as on a GPU it does depend on
    where along the summed dimension its terms lie.
    """
    left, right, total = _wide(a).data, _wide(b).data, accumulator.data
    if a.dtype.scalar.name == "fp32" and precision.name == "TF32":
        left, right = ((x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) for x in (left, right))
    left, right = left.astype(np.float64), right.astype(np.float64)
    for start in range(0, left.shape[-1], _MMA_DEPTH):
        span = slice(start, start + _MMA_DEPTH)
        total = (left[..., span] @ right[..., span, :] + total).astype(total.dtype)
    return engine.TensorHandle(total, accumulator.dtype.scalar)


def _repair_arithmetic():
    builder, handle = engine.InterpreterBuilder, engine.TensorHandle

    def binary_op(self, a, b, op):
        values = op(_wide(a).data, _wide(b).data)
        if values.dtype == bool:
            return handle(values, tl.int1)
        return _rounded(values, a.dtype.scalar)

    def clamp(self, x, low, high, propagate_nan):
        upper, lower = (np.fmax, np.fmin) if propagate_nan.name == "NONE" else (np.maximum, np.minimum)
        return binary_op(self, binary_op(self, x, low, upper), high, lower)

    def shift_right_signed(self, a, b):
        signed = engine._get_signed_np_dtype(a.data.dtype)
        return _rounded(a.data.astype(signed) >> b.data.astype(signed), a.dtype.scalar)

    def total(self, x):
        values = np.sum(_wide(x.handle).data, axis=self.axis, keepdims=self.keep_dims)
        return self.to_tensor(_rounded(np.asarray(values), x.dtype).data, x.dtype)

    builder.cast_impl = lambda self, x, to: _rounded(_wide(x).data, to.scalar)
    builder.get_bf16 = lambda self, value: _rounded(np.array([value]), tl.bfloat16)
    builder.unary_op = lambda self, x, op: _rounded(op(_wide(x).data), x.dtype.scalar)
    builder.binary_op, builder.create_ashr, builder.create_dot = binary_op, shift_right_signed, _dot
    builder.create_fma = lambda self, *operands: _in_double(_LIBDEVICE["fma"], *operands)
    builder.create_maxnumf = lambda self, a, b: binary_op(self, a, b, np.fmax)
    builder.create_minnumf = lambda self, a, b: binary_op(self, a, b, np.fmin)
    builder.create_clampf = clamp
    for name, function in _FUNCTIONS.items():
        setattr(builder, f"create_{name}", functools.partialmethod(lambda self, f, x: _in_double(f, x), function))
    engine.ReduceOps.sum = total


def _supply_libdevice():
    from triton.language.extra import libdevice

    def call(function, *operands):
        operands = [engine.interpreter_semantic.to_tensor(x) for x in operands]
        if any(x.dtype not in (tl.float32, tl.float64) for x in operands):
            raise TypeError("libdevice takes only fp32 and fp64")
        largest = max(operands, key=lambda x: x.handle.data.size + len(x.shape))
        return tl.tensor(_in_double(function, *(x.handle for x in operands)), largest.type)

    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, functools.partial(call, function))


def _do_setup_once():
    """The interpreter would patch all of `triton.language` again at each call of a function such as `tl.sum`."""
    builder, scope = engine.interpreter_builder, engine._LangPatchScope()
    for namespace in (tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base):
        engine._patch_builtin(namespace, builder, scope)
    engine._patch_lang_tensor(tl.tensor, scope)
    for namespace in (tl, tl.core):
        engine._patch_lang_core(namespace, scope)
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # Triton 3.6's fails with numpy 2.4
    engine.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)

    # These checks of overflow are computed and then ignored, unless Triton is in debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    engine.TensorHandle.__post_init__ = lambda self: None


def _remember_types():
    """The interpreter would spend most of its time on building the same few types again, for every operation."""
    numpy_dtype, numpy_dtypes, blocks, tensors = engine._get_np_dtype, {}, {}, {}
    make_block, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    broadcast = engine.TritonSemantic.broadcast_impl_value

    def look_up(dtype):
        name = dtype.scalar.name
        return numpy_dtypes[name] if name in numpy_dtypes else numpy_dtypes.setdefault(name, numpy_dtype(dtype))

    def block(self, element, shape):
        key = element.name, *[getattr(size, "value", size) for size in getattr(shape, "values", shape)]
        if key not in blocks:
            make_block(self, element, shape)
            blocks[key] = vars(self).copy()
        self.__dict__ = blocks[key].copy()

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        self.__dict__ = {**tensors[type.name], "handle": handle}

    def sizes(x):
        return x.type.shape.values if x.type.is_block() else []

    def broadcast_unless_alike(self, a, b):
        return (a, b) if sizes(a) == sizes(b) else broadcast(self, a, b)

    engine._get_np_dtype, tl.block_type.__init__, tl.tensor.__init__ = look_up, block, tensor
    engine.TritonSemantic.broadcast_impl_value = broadcast_unless_alike


if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # torch and transformers may import triton at any time
