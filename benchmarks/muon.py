"""The Muon update of SmolLM2-135M, beside torch.optim.Muon on FSDP2."""

import tempfile
from dataclasses import replace
from typing import Any

from benchmarks import dense
from benchmarks.compare import loss_faults
from benchmarks.markdown import blocks
from benchmarks.sides import Side, batch_of, run_sides, sides_table

faults = loss_faults


def measure(quick: bool = False) -> dict[str, Any]:
    sides = [
        Side("Ductile, `gram: true`", "variant", ("optimizer.muon.gram=true",)),
        Side("Ductile", "ours"),
        Side("`torch.optim.Muon` on FSDP2", "default", (), "fsdp2"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        # At this rate the loss of so few tokens falls by far more than its rounding error.
        work = replace(dense.job(folder, quick), optimizer="muon", steps=3, step_rows=2, length=128, lr=3e-4)
        return run_sides(work, sides, clock="update_seconds")


def section(result: dict[str, Any]) -> str:
    return blocks(
        "## Muon",
        f"""`python -m benchmarks muon`: one update of SmolLM2-135M, with the norm, the clipping and AdamW's part. Its
        cost does not depend on the rows, so the job has only {batch_of(result)}. Keeping weights gathered is no part of
        an update, so the peer has one setting.""",
        sides_table(result),
        """The Gram form is not the default, because in bf16 it can double the rounding error. It needs fewer operations
        than the plain iterations, as does computing half of a symmetric product, so a share can pass 100%.""",
    )
