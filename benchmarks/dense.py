"""Full training of SmolLM2-135M with AdamW, beside FSDP2 and DeepSpeed's ZeRO-3."""

import tempfile
from importlib.util import find_spec
from typing import Any

from benchmarks.common import Work
from benchmarks.compare import loss_faults
from benchmarks.markdown import blocks
from benchmarks.models import shrunk
from benchmarks.sides import Side, batch_of, run_sides, sides_table

OURS = Side("Ductile", "ours")
faults = loss_faults


def job(folder: str, quick: bool) -> Work:
    return shrunk(Work(folder), "llama") if quick else Work(folder)


def kept_peers() -> list[Side]:
    if not find_spec("deepspeed"):
        raise ModuleNotFoundError('DeepSpeed is one of the peers. Run: pip install ".[benchmarks]"')
    return [Side("FSDP2, kept", "kept", ("keep",), "fsdp2"), Side("DeepSpeed ZeRO-3, kept", "kept", ("keep",), "zero3")]


def measure(quick: bool = False) -> dict[str, Any]:
    # The sides of a target's ratio run close together, because the host's speed drifts.
    sides = [
        Side("Ductile, `keep_gathered: false`", "variant", ("keep_gathered=false",)),
        Side("Ductile, `exact: false`", "inexact", ("exact=false",)),
        OURS,
        *kept_peers(),
        Side("FSDP2", "default", (), "fsdp2", slow=True),
    ]
    with tempfile.TemporaryDirectory() as folder:
        return run_sides(job(folder, quick), sides)


def section(result: dict[str, Any]) -> str:
    return blocks(
        "## Dense",
        f"`python -m benchmarks dense`: SmolLM2-135M with AdamW, {batch_of(result)}.",
        sides_table(result),
        """ZeRO-3 is kept by a persistence threshold above every parameter's size, and by `coalesce_grad_reduction`.
        It overlaps communication, uses
        torch's fused AdamW, and sums gradients in bf16, which is its default. The other sides sum them in fp32.""",
        """`exact: false` is the backend's reduce-scatter, in fp32. On CPUs only the exact exchange has shared memory,
        so there their ratio does not say what exactness costs on a network or on GPUs.""",
    )
