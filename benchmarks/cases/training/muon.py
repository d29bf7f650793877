"""One Muon optimizer step for SmolLM2-135M, beside torch.optim.Muon on FSDP2."""

import tempfile
from dataclasses import replace
from typing import Any

from benchmarks.cases.training import dense
from benchmarks.harness.case import Case
from benchmarks.harness.compare import loss_faults
from benchmarks.harness.limit import muon_matmuls
from benchmarks.harness.sides import Side, run_sides
from benchmarks.page.markdown import blocks
from benchmarks.page.tables import batch_of, sides_table


def measure(quick: bool = False) -> dict[str, Any]:
    sides = [
        Side("Ductile, `gram: true`", "variant", ("optimizer.muon.gram=true",)),
        Side("Ductile", "ours"),
        Side("`torch.optim.Muon` on FSDP2", "default", (), "fsdp2"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        # At this learning rate the loss of so few tokens falls by far more than its rounding error.
        work = replace(dense.job(folder, quick), optimizer="muon", steps=3, step_rows=2, length=128, lr=3e-4)
        return run_sides(work, sides, clock="update_seconds", count_matmuls=muon_matmuls)


def section(result: dict[str, Any]) -> str:
    return blocks(
        f"""`python -m benchmarks muon`: one optimizer step for SmolLM2-135M, including the gradient norm, clipping, and
        AdamW for the other parameters. Its cost does not depend on the batch, so the job has only {batch_of(result)}.
        Keeping weights gathered does not affect an optimizer step, so the peer has one setting.""",
        sides_table(result),
        """`gram: true` is not the default, because in bf16 it can double the rounding error. It needs fewer FLOPs than
        the standard Newton-Schulz iterations, and so does computing only half of a symmetric matmul, so a share can
        pass 100%.""",
    )


CASE = Case("Muon", 30, 1.5, measure, section, loss_faults, needs_bf16=True, summary="SmolLM2-135M, a Muon step")
