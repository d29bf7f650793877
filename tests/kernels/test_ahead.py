"""The Triton kernels, compiled for real GPUs at Llama-8B's and Qwen3-30B-A3B's sizes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ductile.kernels.gpu
from tests.support.paths import ROOT

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # that one block may have


def compile_and_check(arch, *cases):
    """Returns the names of the kernels that those cases launch."""
    command = [sys.executable, "-m", "tests.kernels.ahead", str(arch), *cases]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    kernels = [*map(json.loads, done.stdout.splitlines())]
    assert [k for k in kernels if k["spilled"] or k["float_atomics"] or k["shared"] > SHARED_BYTES[arch]] == []
    assert [k for k in kernels if arch == 90 and k["matmul"] and not k["wgmma"]] == []
    assert [k for k in kernels if k["grid"][0] >= 2**31 or max(k["grid"][1:], default=0) >= 2**16] == []
    return {kernel["kernel"] for kernel in kernels}


@pytest.mark.slow
def test_gradient_accumulation_builds_with_no_spills_and_no_float_atomics():
    assert compile_and_check(90, "state_sums", "state_integers") == {"add_parts", "add_integers", "divide_or_clamp"}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("arch", [90, 80])
def test_every_kernel_builds_with_no_spills_and_no_float_atomics(arch):
    sources = "".join(path.read_text() for path in Path(ductile.kernels.gpu.__file__).parent.rglob("*.py"))
    assert compile_and_check(arch) >= set(re.findall(r"(?<!def )\blaunch\(\s*(\w+)", sources))
