"""Counting the simulated device's memory at real shapes, without using any.

A large tensor is hollow: it has addresses, but no page behind them is ever written. An operator on one only allocates
its results, whose shapes come from the meta device. So its values are zeros, and mean nothing. Small tensors, such as
indices and sizes, are computed as ever, and routers spread their tokens evenly.

What is counted is what `torch.cuda.max_memory_allocated` counts, apart from the scratch memory inside CUDA's operators.
"""

import functools
import mmap
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from ductile.kernels import choice, routing
from ductile.kernels.trials import proof
from tests.gpu import interpreter
from tests.gpu.simulated import counts, kernels, memory, nccl, operators

_LARGEST_FLOATS, _LARGEST_INTEGERS = 1 << 14, 1 << 22  # the bytes of a tensor that is not hollow
_BLOCK = 512  # CUDA's allocator rounds each size up to this.
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, without which it refuses to map more than it has
_MOST_REAL_BYTES = 4e9
_plain_mmap = mmap.mmap


@dataclass
class Usage:
    """Live bytes, by the line of code that allocated them."""

    live: Counter = field(default_factory=Counter)
    now: int = 0
    peak: int = 0
    at_peak: Counter = field(default_factory=Counter)

    def change(self, site, size):
        self.live[site] += size
        self.now += size
        if self.now > self.peak:
            self.peak, self.at_peak = self.now, +self.live


class _Block:
    """One allocation, which lasts as long as its `owner`."""

    def __init__(self, usage, owner, size):
        self._usage, self._site, self._size = usage, None, 0
        self.resize(size)
        weakref.finalize(owner, self.resize, 0).atexit = False

    def resize(self, size):
        self._usage.change(self._site, -self._size)
        self._site, self._size = size and counts.caller(), -(-size // _BLOCK) * _BLOCK
        self._usage.change(self._site, self._size)


class _Hollow(memory.Storage):
    freed = False

    def nbytes(self):
        return 0 if self.freed else self.capacity

    size = nbytes

    def resize_(self, size):
        assert size in (0, self.capacity)
        self.freed = not size
        self.block.resize(size)
        return self


@contextmanager
def hollow():
    """Gives the `Usage` of the device, and that of the host's buffers for it. Every kernel passes its trial untried."""
    device, host, process = Usage(), Usage(), psutil.Process()
    over, resize, before = memory.Storage.over, memory.Storage.resize_, process.memory_info().rss

    def allocate(pages):
        storage = over(pages)
        storage.block = _Block(device, storage, pages.nbytes())
        return storage

    def reallocate(storage, size):
        storage.block.resize(size)
        return resize(storage, size)

    class HostPages(_plain_mmap):
        def __new__(cls, file, length, *args, **options):
            if file != -1:
                return _plain_mmap(file, length, *args, **options)
            if process.memory_info().rss - before > _MOST_REAL_BYTES:
                raise MemoryError("the host writes to its buffers, so counting them would fill this machine")
            _Block(host, pages := super().__new__(cls, -1, length, mmap.MAP_PRIVATE | _NO_RESERVE), length)
            return pages

    replacements = [
        (memory.Storage, "over", allocate),
        (memory.Storage, "resize_", reallocate),
        (mmap, "mmap", HostPages),
        (operators, "_compute", functools.partial(_compute, operators._compute)),
        (operators, "_transfer", functools.partial(_transfer, operators._transfer)),
        (kernels, "fill_new", Tensor.zero_),
        (interpreter, "run", _launch),
        (proof, "_fault", lambda trial, device: None),
        *((dist, name, functools.partial(_collective, getattr(dist, name))) for name in nccl.NAMES),
    ]
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(choice.trusted))
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield device, host


def _is_large(tensor):
    return tensor.nbytes > (_LARGEST_FLOATS if tensor.is_floating_point() else _LARGEST_INTEGERS)


def _is_hollow(tensor):
    return tensor.is_sim and isinstance(tensor.untyped_storage(), _Hollow)


def _allocate(like):
    """Zeros on the device, with the shape, strides and dtype of a meta tensor."""
    if not _is_large(like):
        return memory.on_device(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu").zero_())
    pages = _plain_mmap(-1, like.untyped_storage().nbytes(), mmap.MAP_PRIVATE | _NO_RESERVE)
    offset = like.storage_offset()
    tensor = memory.on_device(torch.frombuffer(pages, dtype=like.dtype).as_strided(like.shape, like.stride(), offset))
    tensor.untyped_storage().__class__ = _Hollow
    return tensor


def _compute(compute, operator, name, args, kwargs, ours):
    skipped = any(map(_is_hollow, ours))
    schema = operator._schema
    if schema.is_mutable and all(result.alias_info for result in schema.returns):
        if not skipped:
            return compute(operator, name, args, kwargs, ours)
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        written = [given[each.name] for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        return tuple(written) if schema.returns[1:] else written[0] if schema.returns else None
    shapes = _on_meta(operator, _described(args), _described([*kwargs.items()]))
    if shapes is None or not (skipped or any(map(_is_large, operators._tensors_in([shapes])))):
        result = compute(operator, name, args, kwargs, ours)
    else:
        result = operators._each(_allocate, shapes)
    if name == "topk" and args[2:3] in ((), (-1,), (args[0].ndim - 1,)):
        _spread(memory.on_host(result[1]), args[0].shape[-1])
    return result


def _spread(choices, experts):
    """Give all experts the same load, and each token experts that lie far apart, so that it visits the most ranks."""
    count = choices.shape[-1]
    tokens = torch.arange(choices.numel() // count).view(*choices.shape[:-1], 1)
    choices.copy_((tokens + torch.arange(count) * (experts // count)) % experts)


@dataclass(frozen=True)
class _Layout:
    shape: tuple
    strides: tuple
    dtype: torch.dtype


@dataclass(frozen=True)
class _Constant:
    value: object
    kind: type  # since 1 == 1.0 == True


def _described(value):
    """A hashable form of an operator's arguments."""
    if isinstance(value, Tensor):
        return _Layout(tuple(value.shape), value.stride(), value.dtype)
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else _Constant(value, type(value))


@functools.lru_cache(maxsize=4096)  # Layers repeat their operators.
def _on_meta(operator, args, kwargs):
    """The operator's results as meta tensors, or None if their shapes depend on values."""

    def rebuilt(value):
        if isinstance(value, _Layout):
            return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
        if isinstance(value, tuple):
            return [*map(rebuilt, value)]
        return torch.device("meta") if value.kind is torch.device else value.value

    try:
        return operator(*rebuilt(args), **dict(rebuilt(kwargs)))
    except (NotImplementedError, RuntimeError):
        return None


def _transfer(transfer, name, args, kwargs):
    if not _is_large(args[0]):
        return transfer(name, args, kwargs)
    if name == "copy_":
        return args[0]
    like = torch.empty_like(args[0], dtype=kwargs.get("dtype"), device="meta")
    if kwargs["device"].type != "cpu":
        return like if kwargs["device"].type == "meta" else _allocate(like)
    return torch.frombuffer(mmap.mmap(-1, like.nbytes), dtype=like.dtype).as_strided(like.shape, like.stride())


def _launch(kernel, grid, args, options):
    """Only the sort of a router's choices gives values that decide a shape."""
    if kernel.__name__ == "_sort_choices":
        *results, chosen = map(memory.on_host, args[:5])
        for result, values in zip(results, routing.sort_choices.plain(chosen, len(results[0]) - 1), strict=True):
            result.copy_(values)


class _InFlight(dist.Work):
    """As NCCL does, it holds a collective's tensors until it has been waited for."""

    def __init__(self, tensors):
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout=None):
        self._tensors = None
        return True


def _collective(collective, *args, **options):
    if not any(map(_is_hollow, tensors := operators._tensors_in(args))):
        return collective(*args, **options)
    return _InFlight(tensors) if options.get("async_op") else None
