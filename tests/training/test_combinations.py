"""Every "yes" in the table of what combines, in docs/hosts.md.

A case runs some features under some layouts, stopped inside a window, and continues without those layouts. It must end
on the bytes of an unbroken run, and on the losses of a single rank to rounding.
"""

import itertools
import json
import math
import re

import pytest

from tests.gpu.runs import GpuRuns
from tests.objectives import reference
from tests.support import tiny
from tests.support.paths import ROOT
from tests.support.runs import HEADS, Runs, assert_same_run

EXPERT, REPLICAS, TENSOR, CONTEXT, RECOMPUTE, OFFLOAD = COLUMNS = (
    "Expert parallelism",
    "Replicas",
    "Tensor parallelism",
    "Context parallelism",
    "`recompute`",
    "`offload`",
)
DEGREES = {EXPERT: "expert", REPLICAS: "replicas", TENSOR: "tensor", CONTEXT: "context"}
ROUNDING = TENSOR, CONTEXT  # The bits depend on these degrees.

MHC, INEXACT = "Hyper-connections", "`exact: false`"
WORKS = {
    "pre-training": {
        "Muon": ["optimizer.name=muon"],
        "Packing": ["data.pack=true", "data.max_length=24"],
        "Router balancing": ["moe={balance_loss: 0.1, bias_rate: 0.01}"],
        "`keep_gathered`": ["keep_gathered=true"],
        "Evaluation": ["data.holdout=2"],
    },
    "dpo": {
        "LoRA": ["lora={rank: 4, targets: all}"],
        "Quantised weights": ["quantize=nf4"],
        "DPO": ["objective={name: dpo}"],
    },
    "distill": {
        "Distillation": ["objective={{name: distill, teacher: {teacher}}}"],
        "AdamW": ["optimizer.name=adamw"],
        "fp16": ["precision=fp16"],
    },
    "reward": {
        "Score heads": ["objective={name: reward}"],
        "No master weights": ["optimizer.masters=false"],
    },
    "hyper-connections": {MHC: []},
    "inexact": {INEXACT: ["exact=false"]},
}


def cases():
    """Each work meets each layout, and over the works each layout meets each other. No case needs over four ranks."""
    for work, partner in zip(WORKS, itertools.cycle((CONTEXT, TENSOR, REPLICAS))):
        for group in ({EXPERT, partner}, DEGREES.keys() - {EXPERT, partner}):
            yield work, frozenset({*group, RECOMPUTE, OFFLOAD} - ({CONTEXT} if MHC in WORKS[work] else set()))


def table():
    """The page's cells by (row, column)."""
    section = (ROOT / "docs/hosts.md").read_text().partition("## What combines")[2].partition("\n## ")[0]
    lines = [re.sub(r"\[(.*?)]\(.*?\)", r"\1", line) for line in section.splitlines() if line.startswith("| ")]
    (_, *columns), *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    assert tuple(columns) == COLUMNS
    return {(row, column): cell for row, *cells in rows for column, cell in zip(columns, cells, strict=True)}


def test_the_table_is_complete_and_each_yes_has_a_case():
    run = {pair for work, layouts in cases() for pair in itertools.product([*WORKS[work], *layouts], layouts)}
    cells = table()
    assert {row for row, _ in cells} == {*COLUMNS, *itertools.chain(*WORKS.values())}
    assert {pair for pair, cell in cells.items() if cell.startswith("yes")} == {(a, b) for a, b in run if a != b}
    assert all(cell for (row, column), cell in cells.items() if row != column)


def prepared(kind, pool, folder, work):
    one_layer = {"num_hidden_layers": 1} if kind is GpuRuns else {}
    if MHC in WORKS[work]:
        model = tiny.save_deepseek_v4(folder / "model")
    elif "Router balancing" in WORKS[work]:
        model = tiny.save_mixture(folder / "model", "deepseek_v3", **{"first_k_dense_replace": 0} | one_layer)
    else:
        model = tiny.save_mixture(folder / "model", "qwen3_moe", **HEADS | {"hidden_size": 64} | one_layer)
    teacher = json.dumps(str(tiny.save_model(folder / "teacher", "qwen3", **HEADS | one_layer)))
    keys = [key.format(teacher=teacher) if "teacher" in key else key for key in itertools.chain(*WORKS[work].values())]
    runs = kind(pool, folder, model, reference.pairs(8) if work in ("dpo", "reward") else None)
    return runs, ["steps=2", "batch.step_rows=3", "sums=fixed", "optimizer.lr=1e-3", "optimizer.eps=1e-4", *keys]


def ranks_and_layout(layouts):
    degrees = {DEGREES[name]: 2 for name in layouts if name in DEGREES}
    return math.prod(degrees.values()), f"layout={json.dumps(degrees)}"


def assert_combines(runs, keys, layouts, *lean):
    plain = [*keys, "recompute=false", "offload=none"]
    fewest = ranks_and_layout(layouts.intersection(ROUNDING))
    runs.train("moved", *ranks_and_layout(layouts), *keys, *lean, stop=4)
    runs.train("moved", *fewest, *plain)
    runs.train("unbroken", *fewest, *plain)
    if "exact=false" not in keys:
        assert_same_run(runs, "moved")
    alone = "alone" if fewest[0] > 1 else "unbroken"
    if fewest[0] > 1:
        runs.train(alone, 1, *plain)
    tolerance = 1e-2 if "precision=fp16" in keys else 1e-4
    for ours, theirs in zip(runs.metrics("moved"), runs.metrics(alone), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=tolerance)
        assert ours["grad_norm"] > 0


CASES = [
    pytest.param(work, layouts, id=f"{work} with {' and '.join(DEGREES[name] for name in DEGREES if name in layouts)}")
    for work, layouts in cases()
]


@pytest.mark.slow
@pytest.mark.parametrize(("work", "layouts"), CASES)
def test_on_cpus(ranks, tmp_path, work, layouts):
    assert_combines(*prepared(Runs, ranks, tmp_path, work), layouts, "recompute=selective")


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("work", "layouts"), CASES)
def test_on_gpus_with_offload(gpu_ranks, tmp_path, work, layouts):
    assert_combines(*prepared(GpuRuns, gpu_ranks, tmp_path, work), layouts, "recompute=offload", "offload=all")
