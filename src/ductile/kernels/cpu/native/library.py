"""Compiling the C kernels on first use, and calling them.

They need an x86 CPU with AVX-512 bf16, and a C compiler with OpenMP: `$CC`, or else `cc`. If either is missing, or with
`CC=false`, torch's own operations run instead.
"""

import ctypes
import functools
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from ductile.internals import cpu_has_amx, cpu_has_avx512_bf16

_FOLDER = Path(__file__).parent
# Keeps the bits: with no contraction and no fast maths, the source alone decides how each value is rounded.
_FLAGS = (
    *("-O2", "-std=gnu11", "-shared", "-fPIC", "-fopenmp", "-fno-strict-aliasing", "-Wl,-Bsymbolic"),
    *("-fno-fast-math", "-fno-unsafe-math-optimizations", "-ffp-contract=off"),
    *("-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512bf16"),
)
_AS_TORCH = ("sums.c",)  # These give torch's own bits, so a change to them is no change to a run.
_COMPILE_SECONDS = 300
_KERNEL = re.compile(r"^int (\w+)\((i64 threads,[^)]*)\)", re.MULTILINE)
_VALUES = frozenset({int, float, type(None)})  # `isinstance(value, Tensor)` is slow for these types.
_PLAIN = (Tensor, torch.nn.Parameter)

Argument = Tensor | int | float | ctypes.Array[Any] | None


def kernels_in_use() -> str:
    """The name under which checkpoints record the CPU kernels, since a run's bits depend on them."""
    amx = " with AMX products" if cpu_has_amx() else ""
    return f"ductile {_digest(*_AS_TORCH)[:8]}{amx}" if available() else "torch"


def available() -> bool:
    return bool(_kernels())


def takes(*tensors: Tensor, dtype: torch.dtype = torch.bfloat16) -> bool:
    """Whether the C kernels are available, and these are non-empty CPU tensors of this dtype and of no subclass."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.dtype != dtype or not tensor.is_cpu or not tensor.numel():
            return False
    return not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu") and available()


def call(name: str, *arguments: Argument) -> None:
    """Call a C kernel, passing tensors by address. The caller is responsible for their sizes and strides."""
    calls = CallQueue()
    calls.add(name, *arguments)
    calls.run()


class CallQueue:
    """Kernel calls that run back to back. A kernel evicts Python from the cache, so code between two is slow."""

    def __init__(self) -> None:
        self._calls: list[tuple[str, list[Any], object]] = []

    def add(self, name: str, *arguments: Argument) -> None:
        values = [a if type(a) in _VALUES or not isinstance(a, Tensor) else a.data_ptr() for a in arguments]
        self._calls.append((name, values, arguments))  # `arguments` keeps the tensors alive.

    def run(self) -> None:
        kernels, threads = (
            _kernels() if self._calls else {},
            torch.get_num_threads(),
        )  # An empty queue compiles nothing.
        for name, values, _ in self._calls:
            if kernels[name](threads, *values):
                raise MemoryError(f"the kernel {name} could not allocate its buffers")


def integers(*values: int) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(values))(*values)


@functools.cache
def _digest(*left_out: str) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(_FOLDER.glob("*.[ch]")) if path.name not in left_out)
    return xxhash.xxh3_64_hexdigest(sources + repr(_FLAGS).encode())


@functools.cache
def _kernels() -> dict[str, Callable[..., int]]:
    library = _load() if cpu_has_avx512_bf16() else None
    kernels = {}
    for source in _FOLDER.glob("*.c") if library else ():
        for name, parameters in _KERNEL.findall(source.read_text()):
            kernel = kernels[name] = getattr(library, name)
            kernel.argtypes = [
                ctypes.c_void_p if "*" in parameter else ctypes.c_double if "double" in parameter else ctypes.c_int64
                for parameter in parameters.split(",")
            ]
    return kernels


def _load() -> ctypes.CDLL | None:
    compiler = os.environ.get("CC") or "cc"
    name = f"{_digest()}-{xxhash.xxh32_hexdigest(os.fsencode(compiler))}.so"
    cache = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "ductile", "kernels").absolute()
    with suppress(OSError):
        return ctypes.CDLL(str(cache / name))
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
    for folder in (cache, None):  # The cache may be read-only, or on a file system mounted noexec.
        with (
            suppress(OSError, ValueError, subprocess.SubprocessError),
            tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch,
        ):
            built = Path(scratch, name)
            command = [*shlex.split(compiler), *_FLAGS, "-o", str(built), *sorted(map(str, _FOLDER.glob("*.c"))), "-lm"]
            subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL, timeout=_COMPILE_SECONDS)
            # Ranks may compile at once. The first file wins, since on NFS replacing it would break those who loaded it.
            if folder:
                with built.open("rb") as file:
                    os.fsync(file.fileno())
                with suppress(OSError):
                    os.link(built, cache / name)
                with suppress(OSError):
                    return ctypes.CDLL(str(cache / name))
            return ctypes.CDLL(str(built))
    return None
