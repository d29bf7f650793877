"""How far a real model's losses with fixed sums are from those with floating sums, beside two floating runs."""

import statistics
import tempfile
from dataclasses import replace
from typing import Any

from benchmarks.cases.training import dense
from benchmarks.harness.case import Case
from benchmarks.harness.sides import Side, run_side
from benchmarks.harness.work import write_rows
from benchmarks.page.markdown import blocks, table
from benchmarks.page.tables import batch_of

RUNS = {"`float` on 1 replica": ("float", 1), "`float` on 2": ("float", 2), "`fixed` on 2": ("fixed", 2)}
# Any change of rounding is amplified by chance, so two such distances agree only roughly.
_MOST_RATIO = 2


def measure(quick: bool = False) -> dict[str, Any]:
    losses = {}
    with tempfile.TemporaryDirectory() as folder:
        work = replace(dense.job(folder, quick), steps=4 if quick else 30, step_rows=4, length=32)
        write_rows(work)
        for name, (sums, replicas) in RUNS.items():
            options = f"sums={sums}", f"layout.replicas={min(replicas, work.ranks)}"
            losses[name] = [line["loss"] for line in run_side(work, Side(name, "variant", options))]
    return {"work": {"step_rows": work.step_rows, "length": work.length, "steps": work.steps}, "losses": losses}


def _distances(result: dict[str, Any]) -> dict[tuple[str, str], list[float]]:
    """The absolute differences of each step's loss: first between the floating runs, then of the fixed run to each."""
    (one, two, fixed), losses = RUNS, result["losses"]
    pairs = (two, one), (fixed, one), (fixed, two)
    return {(a, b): [abs(x - y) for x, y in zip(losses[a], losses[b], strict=True)] for a, b in pairs}


def faults(result: dict[str, Any]) -> list[str]:
    floating, *fixed = map(statistics.fmean, _distances(result).values())
    if max(fixed) <= _MOST_RATIO * floating or result["work"]["steps"] < 30:
        return []
    return [f"fixed sums move the loss by {max(fixed):.1e} on average, and the replica count by {floating:.1e}"]


def section(result: dict[str, Any]) -> str:
    rows = (
        [" and ".join(pair), f"{statistics.fmean(each):.1e}", f"{max(each):.1e}"]
        for pair, each in _distances(result).items()
    )
    return blocks(
        f"""`python -m benchmarks rounding`: SmolLM2-135M with AdamW in bf16, for {result["work"]["steps"]} steps on new
        rows of the example speeches, {batch_of(result)}. The yardstick for fixed sums is the distance between two
        replica counts with floating sums. A loss changes only once a master weight rounds to another bf16 value, so a
        short run can show no difference at all.""",
        table(["Runs", "Mean difference of a step's loss", "Largest"], rows),
    )


CASE = Case("Losses with fixed sums", 56, 4.0, measure, section, faults, needs_bf16=True)
