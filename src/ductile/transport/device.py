"""Everything that differs between a CPU and a GPU, apart from kernels. No other module names a type of GPU.

Any device but the CPU is a GPU, and is reached through its module in torch, such as `torch.cuda`.
"""

import ctypes
import functools
import importlib.metadata
import logging
import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.internals import cpu_has_amx, cpu_has_avx512_bf16
from ductile.transport.waits import waiting

GPU_TYPE = "cuda"
"""The device type that the settings `auto` and `cuda` choose. The tests put a simulated type here."""

_CUBLAS_VARIABLES = "CUBLAS_WORKSPACE_CONFIG", "CUBLASLT_WORKSPACE_SIZE", "NVIDIA_TF32_OVERRIDE"
_HOST_REGISTER_PORTABLE, _NOT_READY = 1, 600  # from CUDA's headers


def _module(device: torch.device | str) -> Any:
    return torch.get_device_module(device)


def _is_gpu(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def gpu_count() -> int:
    return _module(GPU_TYPE).device_count() if _module(GPU_TYPE).is_available() else 0


def device_type(setting: str) -> str:
    """The device type that a setting of auto, cpu or cuda selects on this host."""
    if setting not in ("auto", "cpu", "cuda"):
        raise InputError(f"the device must be auto, cpu or cuda, not {setting}")
    return "cpu" if setting == "cpu" or (setting == "auto" and not gpu_count()) else GPU_TYPE


def device_of_backend(backend: str) -> torch.device:
    """The device on which a process group of this backend expects its tensors."""
    return torch.device(GPU_TYPE if "nccl" in backend else "cpu")


def with_index(device: torch.device) -> torch.device:
    """The device with an index. A GPU that is given without one is the current GPU."""
    if not _is_gpu(device) or device.index is not None:
        return device
    return torch.device(device.type, _module(device).current_device())


def make_current(device: torch.device) -> None:
    """Make a GPU this thread's current one. Triton launches on the current GPU, wherever its arguments are."""
    if _is_gpu(device):
        _module(device).set_device(device)


def make_deterministic(device: torch.device) -> None:
    """Keeps the bits: from now on this process uses only kernels that give the same result every time.

    cuBLAS's workspace and precision are left alone, and `describe` reports them. Any setting of them is deterministic,
    since torch gives every stream a workspace of its own. And torch reads the workspace's size only at its first
    matmul, so a setting made here would hold in some processes and not in others.
    """
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    make_current(device)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if on else nullcontext()


def describe(device: torch.device) -> dict[str, str]:
    """The facts about a device and its libraries that the bits depend on. It creates no context on a GPU."""
    if not _is_gpu(device):
        extras = {"bf16": cpu_has_avx512_bf16(), "AMX": cpu_has_amx()}
        words = ["CPU", torch.backends.cpu.get_cpu_capability(), *(name for name, has in extras.items() if has)]
        return {"processor": " ".join(words), "torch": str(torch.__version__)}
    properties = _module(device).get_device_properties(device)
    facts = {
        "processor": properties.name,
        # cuBLAS and attention kernels split their reductions by this count.
        "multiprocessors": str(properties.multi_processor_count),
        "torch": str(torch.__version__),
        "Triton": _version_of("triton", "pytorch-triton"),
        "FlashAttention-3": _version_of("flash_attn_3"),
    }
    return facts | _cuda_libraries() if device.type == "cuda" else facts


def _cuda_libraries() -> dict[str, str]:
    try:
        cudnn = str(torch.backends.cudnn.version())
    except RuntimeError:  # cuDNN does not match this torch, which matters only to a model that calls it.
        cudnn = "unusable"
    return {
        "CUDA": str(torch.version.cuda),
        "cuBLAS": _cublas_version(),
        "cuDNN": cudnn,
        "the matmul settings": _matmul_settings(),
    }


def _loaded(library: str) -> ctypes.CDLL:
    """The copy of one of CUDA's libraries that torch has loaded."""
    return ctypes.CDLL(f"lib{library}.so.{str(torch.version.cuda).partition('.')[0]}", os.RTLD_NOLOAD)


def _cublas_version() -> str:
    """Ask the loaded library, because LD_LIBRARY_PATH may have replaced the one that was installed with torch."""
    with suppress(OSError, AttributeError):
        library = _loaded("cublas")
        parts = [ctypes.c_int() for _ in ("major", "minor", "patch")]
        if not any(library.cublasGetProperty(which, ctypes.byref(part)) for which, part in enumerate(parts)):
            return ".".join(str(part.value) for part in parts)
    return "unknown"


def _version_of(*distributions: str) -> str:
    for distribution in distributions:  # Importing the package would take a second.
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(distribution)
    return "none"


def _matmul_settings() -> str:
    """The matmul settings that differ from torch's defaults."""
    matmul = torch.backends.cuda.matmul
    changed = {
        "TF32": matmul.fp32_precision == "tf32",
        "fp16 accumulation": matmul.allow_fp16_accumulation,
        "fp32 reduction for bf16": not matmul.allow_bf16_reduced_precision_reduction,
        "fp32 reduction for fp16": not matmul.allow_fp16_reduced_precision_reduction,
    }
    variables = [f"{name}={os.environ[name]}" for name in _CUBLAS_VARIABLES if name in os.environ]
    return ", ".join([*(name for name, on in changed.items() if on), *variables]) or "default"


def has_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for bf16 matmuls."""
    if device.type == "cpu":
        return cpu_has_avx512_bf16()
    return _module(device).get_device_properties(device).major >= 8


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def total_memory(gpu: torch.device) -> int:
    return _module(gpu).get_device_properties(gpu).total_memory


def available_memory(gpu: torch.device) -> int:
    """The bytes that are free, or that this process's allocator has cached. It creates a context on the GPU."""
    module = _module(gpu)
    return module.mem_get_info(gpu)[0] + module.memory_reserved(gpu) - module.memory_allocated(gpu)


def peak_memory(gpu: torch.device) -> int:
    """The most bytes that this process's tensors have taken at once."""
    return _module(gpu).max_memory_allocated(gpu)


def generator_of(device: torch.device) -> torch.Generator:
    """The generator that torch's random operations on this device draw from."""
    if device.type == "cpu":
        return torch.default_generator
    return _module(device).default_generators[with_index(device).index]


def seed_generators(seed: int) -> None:
    """Seed the CPU's generator, and the current GPU's if this process uses one."""
    torch.default_generator.manual_seed(seed)
    if _module(GPU_TYPE).is_initialized():
        _module(GPU_TYPE).manual_seed(seed)


def synchronize(device: torch.device) -> None:
    """Make the host wait for the current stream, which may be queued behind a collective."""
    if _is_gpu(device):
        with waiting(for_gpu=True):
            _module(device).current_stream(device).synchronize()


def record_event(gpu: torch.device, event: Any = None) -> Any:
    """Record an event on the current stream. Pass an old event to reuse it."""
    event = _module(gpu).Event() if event is None else event
    event.record(_module(gpu).current_stream(gpu))
    return event


def has_happened(event: Any) -> bool:
    """Whether the stream has passed this event.

    The driver can block while another thread's call is stuck. torch's own query would then hold the GIL, so this calls
    the driver directly.
    """
    if isinstance(event, torch.cuda.Event) and torch.version.cuda:
        return _driver().cuEventQuery(ctypes.c_void_p(event.cuda_event)) != _NOT_READY
    return event.query()


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def side_stream(device: torch.device) -> AbstractContextManager[Any]:
    """A context with a new stream, whose work does not wait for what is queued on the current stream."""
    make_current(device)  # A new thread starts on GPU 0, where leaving the stream would create a context.
    return nullcontext() if device.type == "cpu" else _module(device).stream(_module(device).Stream(device))


def current_stream(gpu: torch.device) -> Any:
    return _module(gpu).current_stream(gpu)


def copy_stream(gpu: torch.device) -> Any:
    """A stream for copies that overlap with kernels.

    torch hands out the streams of each priority in turn from a small pool. With another priority than the default,
    this is not also the stream of a rescue, or of NCCL.
    """
    return _module(gpu).Stream(gpu, priority=-1)


def on_stream(gpu: torch.device, stream: Any) -> AbstractContextManager[Any]:
    return _module(gpu).stream(stream)


def host_buffer(like: Tensor) -> Tensor:
    """Host memory for copies of a flat tensor. For a GPU tensor it is pinned."""
    if like.is_cpu:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    return host_zeros(like.nbytes // like.dtype.itemsize, like.dtype, like.device).view(like.shape)


def host_zeros(length: int, dtype: torch.dtype, gpu: torch.device, streams: Sequence[Any] = ()) -> Tensor:
    """Host memory that is pinned until its last view is freed, and until `streams` have then finished their copies.

    torch's own pinned memory would round each size up to a power of two, and never give it back.
    """
    if not length:
        return torch.empty(0, dtype=dtype, device="cpu")
    pages = mmap.mmap(-1, length * dtype.itemsize, mmap.MAP_PRIVATE)  # They are not shared, as CUDA pins whole pages.
    array = np.frombuffer(pages, np.uint8)  # The tensor's storage holds it.
    buffer = torch.frombuffer(array, dtype=dtype)
    if gpu.type == "cuda":
        pages.madvise(mmap.MADV_DONTFORK)  # After a fork, a write could move a page away from where the GPU reads it.
        runtime, address = torch.cuda.cudart(), buffer.data_ptr()
        if int(runtime.cudaHostRegister(address, buffer.nbytes, _HOST_REGISTER_PORTABLE)):
            _loaded("cudart").cudaGetLastError()  # clears the error, which the next kernel launch would raise
            _warn_of_pageable_memory()
        else:
            weakref.finalize(array, _unpin, runtime, address, streams, pages).atexit = False
    return buffer


@functools.cache
def _warn_of_pageable_memory() -> None:
    logging.getLogger("ductile").warning("CUDA could not pin some host memory, so copies to and from it are slower.")


def _unpin(runtime: Any, address: int, streams: Sequence[Any], pages: mmap.mmap) -> None:
    """Holding `pages` keeps them mapped until they are unpinned."""
    for stream in streams:
        stream.synchronize()
    runtime.cudaHostUnregister(address)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a device without blocking the host. A copy from pageable memory would wait for all queued kernels."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=device.type != "cpu")


def download(tensor: Tensor) -> Tensor:
    """Copy to the host. This sync may be queued behind a collective, so the watchdog times it."""
    with waiting(for_gpu=True):
        return tensor.detach().cpu()


def download_together(*values: Any) -> list[Any]:
    """The same values with every tensor copied to the host, in a single host sync."""
    on_device = {id(value): value.detach() for value in values if isinstance(value, Tensor) and not value.is_cpu}
    if on_device:
        parts = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in on_device.values()]
        arrived = download(torch.cat(parts) if parts[1:] else parts[0]).split([len(part) for part in parts])
        for (key, like), part in zip(on_device.items(), arrived, strict=True):
            on_device[key] = part.clone().view(like.dtype).view(like.shape)
    return [on_device.get(id(value), value) for value in values]
