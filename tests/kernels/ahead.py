"""Compiling the kernels for GPUs that are not here, exactly as their launches at real sizes would, with no driver.

`python -m tests.kernels.ahead ARCH [NAME...]` prints a JSON line for each kernel that the `REAL_SIZES` functions with
one of these names in theirs launch. It needs a process of its own, since the tests' Triton interprets.
"""

import json
import os
import re
import subprocess
import sys
import tempfile

os.environ.pop("TRITON_INTERPRET", None)

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from ductile.kernels.gpu import launch
from ductile.transport import device


class OnMeta:
    """Stands for the meta device's back end, as `BackEnd` does for the others."""

    name, device = "meta", "meta"

    def __call__(self, operation):
        return operation.on("meta")


def built(kernel, arguments, options, arch):
    target = GPUTarget("cuda", arch, 32)
    back_end = make_backend(target)
    bound, specialisation, _ = create_function_from_signature(kernel.signature, kernel.params, back_end)(
        *arguments, **options
    )
    parsed, signature, constants, attributes = kernel._pack_args(back_end, options, bound, specialisation, options)
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target=target, options=parsed.__dict__)


def cost_of(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = binary.asm["ptx"]
    return {
        "registers": registers,
        "spilled": stack,
        "shared": binary.metadata.shared,
        "matmul": "tt.dot" in binary.asm["ttir"],
        "wgmma": "wgmma.mma_async" in ptx,
        "vector_loads": bool(re.search(r"ld\.global\S*\.v[24]|cp\.async", ptx)),
        "float_atomics": bool(re.search(r"\b(atom|red)\.\S*\.b?f(16|32|64)", ptx)),
    }


def main(arch, *names):
    seen = set()

    def record(kernel, grid, *arguments, **options):
        binary = built(kernel, arguments, options, int(arch))
        if binary.hash not in seen:
            seen.add(binary.hash)
            line = {"case": case.__name__, "kernel": kernel.__name__, "grid": grid, **cost_of(binary)}
            print(json.dumps(line), flush=True)

    launch.launch = record  # before the kernels' modules import it
    device.is_hopper = lambda _: arch == "90"
    from tests.kernels.cases.case import of_every_family

    for case in of_every_family("REAL_SIZES"):
        if not names or any(name in case.__name__ for name in names):
            case(OnMeta())


if __name__ == "__main__":
    main(*sys.argv[1:])
