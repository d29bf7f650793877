"""Full training of SmolLM2-135M with AdamW, beside FSDP2 and DeepSpeed's ZeRO-3."""

import tempfile
from importlib.util import find_spec
from typing import Any

from benchmarks.harness.case import Case
from benchmarks.harness.compare import against_fastest, loss_faults
from benchmarks.harness.models import shrunk
from benchmarks.harness.sides import Side, run_sides
from benchmarks.harness.work import Work
from benchmarks.page.markdown import blocks, pair
from benchmarks.page.tables import batch_of, sides_table

OURS = Side("Ductile", "ours")


def job(folder: str, quick: bool) -> Work:
    return shrunk(Work(folder), "llama") if quick else Work(folder)


def kept_peers() -> list[Side]:
    if not find_spec("deepspeed"):
        raise ModuleNotFoundError('DeepSpeed is one of the peers. Run: pip install ".[benchmarks]"')
    return [Side("FSDP2, kept", "kept", ("keep",), "fsdp2"), Side("DeepSpeed ZeRO-3, kept", "kept", ("keep",), "zero3")]


def measure(quick: bool = False) -> dict[str, Any]:
    # Ductile runs next to the sides that it is compared with, because the host's speed drifts.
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
    exact = against_fastest(result, "inexact")
    return blocks(
        f"`python -m benchmarks dense`: SmolLM2-135M with AdamW, {batch_of(result)}.",
        sides_table(result),
        """ZeRO-3 keeps its weights gathered through a persistence threshold above every parameter's size, and reduces
        once per step through `coalesce_grad_reduction`. It overlaps communication, uses torch's fused AdamW, and
        accumulates gradients in bf16, which is its default. The other sides accumulate them in fp32.""",
        f"""`exact: false` uses the backend's reduce-scatter, in fp32. Against it, the default's speed and memory are
        {pair(exact.speed, exact.memory)}. On CPUs only the exact path uses shared memory, so that ratio does not say
        what exactness costs on a network or on GPUs.""",
    )


CASE = Case("Dense", 10, 6.5, measure, section, loss_faults, needs_bf16=True, summary="SmolLM2-135M, full training")
