"""The dense job in fp32, which is the default on a CPU without bf16 instructions."""

import tempfile
from dataclasses import replace
from typing import Any

from benchmarks import compare, dense
from benchmarks.markdown import blocks, pair
from benchmarks.sides import run_sides, sides_table

faults = compare.loss_faults


def measure(quick: bool = False) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        work = replace(dense.job(folder, quick), precision="fp32", steps=4)
        return run_sides(work, [dense.OURS, *dense.kept_peers()])


def section(result: dict[str, Any]) -> str:
    ratio = compare.against_fastest(result, *compare.PEERS)
    assert ratio
    return blocks(
        "## Dense in fp32",
        """`python -m benchmarks fp32`: the same job, its kept peers and its limit, in fp32. That is the default on
        a CPU without bf16 instructions. Ductile's kernels for products, attention and layers take only bf16.""",
        sides_table(result),
        f"""Against the faster peer that is {pair(ratio)}. A side at the limit would be
        {1 / compare.share_of_limit(result, ratio.other):.2f} times as fast as that peer.""",
    )
