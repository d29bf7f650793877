"""Launching Triton's kernels on the simulated device, through the interpreter."""

from contextlib import contextmanager
from unittest import mock

import torch

from tests.gpu import interpreter
from tests.gpu.simulated import counts, memory

_generator = torch.Generator()
_skippable = None  # while only counting, the kinds of launch that have been seen to write nothing but floats


@contextmanager
def only_counting():
    """Inside, launches and syncs are counted as ever, but floats mean nothing, and so kernels take almost no time.

    Floats steer the host only by being finite, and by which experts they choose. So a kernel that writes only floats is
    skipped, and new memory holds small random values for it to have written. One that writes integers, such as sizes
    and indices, runs in full.
    """
    global _skippable
    _skippable = set()
    _generator.manual_seed(0)
    try:
        yield
    finally:
        _skippable = None


def fill_new(host):
    if _skippable is not None and host.is_floating_point():
        host.uniform_(-0.1, 0.1, generator=_generator)
    else:
        memory.poison(host)


def install():
    interpreter.install()
    interpreter.run = _launch


def _launch(kernel, grid, args, options):
    tensors = [value for value in (*args, *options.values()) if isinstance(value, torch.Tensor)]
    if not all(map(memory.is_ours, tensors)):
        raise ValueError(f"Pointer argument of {kernel.__name__} cannot be accessed from Triton (cpu tensor?)")
    if any(tensor.numel() and memory.is_freed(tensor) for tensor in tensors):
        raise RuntimeError(f"an illegal memory access: {kernel.__name__} got a tensor whose storage has been freed")
    counts.note("kernels", kernel.__name__)
    programs = interpreter.programs(kernel, grid, args, options)
    if _skippable is not None:
        kind = kernel, *(getattr(x, "dtype", x) for x in (*args, *options.values()) if type(x) not in (int, float))
        if kind in _skippable or _writes_only_floats(programs):
            return _skippable.add(kind)
    for _ in programs:
        pass


def _writes_only_floats(programs):
    """Judged by the first program that writes anything."""
    builder = interpreter.engine.interpreter_builder
    with (
        mock.patch.object(builder, "create_masked_store", wraps=builder.create_masked_store) as stores,
        mock.patch.object(builder, "create_atomic_rmw", wraps=builder.create_atomic_rmw) as atomics,
    ):
        for _ in programs:
            if stores.called or atomics.called:
                break
    floats = [call.args[0].get_element_ty().is_floating() for call in stores.call_args_list]
    return stores.called and all(floats) and not atomics.called
