"""`ductile plan`'s memory beside the peaks that the training benchmarks stored, and its time for large jobs."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import transformers

from benchmarks.harness import results
from benchmarks.harness.case import Case
from benchmarks.harness.compare import with_role
from benchmarks.harness.processes import python
from benchmarks.harness.work import Work, write_recipe
from benchmarks.page.markdown import blocks, table
from ductile.planning.layouts import plan
from ductile.recipe.parser import read_recipe

JOBS = {"dense": "dense", "fp32": "dense in fp32", "muon": "Muon", "moe": "mixture", "lora": "LoRA"}
AUTO = "recompute=auto", "offload=auto"
DENSE_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}


def estimates(label: str, result: dict[str, Any]) -> list[dict[str, Any]]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(result["config"]))
        work = Work(folder, folder, **result["work"])
        for side in with_role(result, "ours", "inexact", "variant"):
            recipe = read_recipe(Path(write_recipe(work, label)), side["options"])
            estimate = plan(recipe, work.ranks, None, None)["layout"]["memory"] / 1e6
            name = label + side["name"].removeprefix("Ductile")
            rows.append({"name": name, "estimate_mb": estimate, "peak_mb": side["steps"][-1]["peak_memory_mb"]})
    return rows


def search_seconds(config: transformers.PreTrainedConfig, ranks: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        recipe = write_recipe(Work(folder, folder, step_rows=ranks, length=4096), "large")
        started = time.perf_counter()
        python("-m", "ductile", "plan", recipe, "device=cuda", *AUTO, "--memory", "80GB", "--ranks", str(ranks))
        return time.perf_counter() - started


def measure(quick: bool = False) -> dict[str, Any]:
    stored = results.load(results.places(quick).results)
    jobs = [row for name, label in JOBS.items() if name in stored for row in estimates(label, stored[name]["result"])]
    if not jobs:
        raise RuntimeError(f"there are no peaks to compare with. First run one of: {', '.join(JOBS)}")
    ranks = 8 if quick else 1024
    large = {
        "a dense 70B model": transformers.LlamaConfig(**DENSE_70B, num_attention_heads=64, num_key_value_heads=8),
        "a 671B mixture": transformers.DeepseekV3Config(),
    }
    return {"jobs": jobs, "ranks": ranks, "seconds": {name: search_seconds(c, ranks) for name, c in large.items()}}


def section(result: dict[str, Any]) -> str:
    rows = (
        [job["name"], f"{job['estimate_mb']:,.0f}", f"{job['estimate_mb'] / job['peak_mb'] - 1:+.0%}"]
        for job in result["jobs"]
    )
    answers = " and ".join(f"{seconds:.0f} s for {name}" for name, seconds in result["seconds"].items())
    return blocks(
        "`python -m benchmarks plan`: the memory that `ductile plan` estimates for the training jobs above.",
        table(["Job", "Estimated MB per rank", "Error against the measured peak"], rows),
        f"""The estimate has two constants for a CPU, for the process itself and for heap fragmentation. They were
        chosen to fit the bf16 jobs. With `--memory` and {result["ranks"]:,} ranks, the command answers
        in {answers}, imports included.""",
    )


# It comes last, because it reads the results of the training cases.
CASE = Case("`ductile plan`", 1000, 0.5, measure, section)
