"""The step time and memory of fixed sums beside floating ones, on two replicas."""

import tempfile
from dataclasses import replace
from typing import Any

from benchmarks.cases.training import dense
from benchmarks.harness import compare
from benchmarks.harness.case import Case
from benchmarks.harness.sides import Side, run_side
from benchmarks.harness.work import write_rows
from benchmarks.page.markdown import blocks, table
from benchmarks.page.tables import batch_of

_KEYS = "seconds", "update_seconds", "peak_memory_mb"


def measure(quick: bool = False) -> dict[str, Any]:
    sides = {}
    with tempfile.TemporaryDirectory() as folder:
        work = replace(dense.job(folder, quick), steps=5)
        write_rows(replace(work, steps=1))
        for sums in ("float", "fixed"):
            lines = run_side(work, Side(sums, "variant", (f"sums={sums}", f"layout.replicas={work.ranks}")))
            sides[sums] = {"steps": [{key: line[key] for key in _KEYS} for line in lines]}
    return {"work": {"step_rows": work.step_rows, "length": work.length, "ranks": work.ranks}, "sides": sides}


def section(result: dict[str, Any]) -> str:
    rows, sides = [], result["sides"]
    for name, side in sides.items():
        times, updates = compare.timed(side, "seconds"), compare.timed(side, "update_seconds")
        spread, memory = f"{max(times) / min(times) - 1:.0%} over {len(times)}", side["steps"][-1]["peak_memory_mb"]
        rows.append([f"`sums: {name}`", f"{min(times):.2f}", spread, f"{min(updates):.2f}", f"{memory:,.0f}"])
    ratio = compare.ratio(sides["fixed"], sides["float"], "seconds")
    return blocks(
        f"""`python -m benchmarks sums`: the dense job on {result["work"]["ranks"]} replicas of one rank,
        {batch_of(result)}. The replicas' all-reduce goes through gloo within one host, so a network's bandwidth does
        not show.""",
        table(["", "Seconds a step", "Spread", "Of which the all-reduce and the update", "Peak MB per rank"], rows),
        f"""With [fixed sums](exactness.md#fixed-sums), the step's time changes by {1 / ratio.speed - 1:+.1%}, and the
        peak memory by {ratio.memory - 1:+.1%}.""",
    )


CASE = Case("Fixed sums", 55, 3.0, measure, section, needs_bf16=True)
