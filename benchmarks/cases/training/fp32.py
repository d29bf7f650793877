"""The dense job in fp32, which is the default on a CPU without bf16 instructions."""

import tempfile
from dataclasses import replace
from typing import Any

from benchmarks.cases.training import dense
from benchmarks.harness import compare
from benchmarks.harness.case import Case
from benchmarks.harness.sides import run_sides
from benchmarks.page.markdown import blocks
from benchmarks.page.tables import sides_table


def measure(quick: bool = False) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        work = replace(dense.job(folder, quick), precision="fp32", steps=4)
        return run_sides(work, [dense.OURS, *dense.kept_peers()])


def section(result: dict[str, Any]) -> str:
    ratio = compare.against_fastest(result, *compare.PEERS)
    assert ratio
    return blocks(
        """`python -m benchmarks fp32`: the dense job in fp32, which is the default on a CPU without bf16
        instructions. Ductile's CPU kernels for matmuls, attention and layers take only bf16, so here all sides use
        torch's.""",
        sides_table(result),
        f"""Matmuls take most of [the step](#profile): a side that ran at the matmul limit would be only
        {1 / compare.share_of_limit(result, ratio.other):.2f} times as fast as the faster peer.""",
    )


CASE = Case("Dense in fp32", 20, 12.0, measure, section, compare.loss_faults, summary="SmolLM2-135M, in fp32")
