"""Running one job on each side of a training benchmark."""

import json
import shutil
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import transformers

from benchmarks.harness import compare, limit
from benchmarks.harness.processes import on_ranks, python
from benchmarks.harness.work import Work, output_of, read_metrics, write_recipe, write_rows

_METRICS = "loss", "tokens", "seconds", "update_seconds", "peak_memory_mb"


@dataclass(frozen=True)
class Side:
    name: str
    role: str  # one of those that `compare` lists
    options: tuple[str, ...] = ()  # recipe overrides for Ductile, or options of the peer's program
    peer: str | None = None  # a module in `peers/`, or None for Ductile
    slow: bool = False  # A slow side runs only two timed steps.


def run_sides(
    work: Work,
    sides: list[Side],
    clock: str = "seconds",
    *,
    write_data: Callable[[Work], None] = write_rows,
    count_matmuls: Callable[[Work, Any], Counter[limit.Matmul]] = limit.step_matmuls,
) -> dict[str, Any]:
    """Run the job on each side in turn, and return the case's result.

    `clock` is the metric that is compared. `write_data` writes one step's rows to `work.data`. `count_matmuls` takes
    the job and the model's config, and counts the matmuls that `clock` covers. A peer's program passes `serve` a
    function of `job` and `options`, which returns a dict of `_METRICS` for each step.
    """
    write_data(replace(work, steps=1))  # Every step has the same rows, so only training can move the loss.
    config = transformers.AutoConfig.from_pretrained(work.model)
    matmuls = count_matmuls(work, config)
    result = {
        "work": {key: value for key, value in asdict(work).items() if key not in ("folder", "model")},
        "config": json.loads(config.to_json_string()),
        "clock": clock,
        "limit_seconds": limit.seconds(work, matmuls),
        "sides": [],
    }
    for side in sides:
        started = time.perf_counter()
        lines = run_side(replace(work, steps=compare.WARM_UP_STEPS + 2) if side.slow else work, side)
        steps = [{key: line[key] for key in _METRICS} for line in lines]
        result["sides"].append({"name": side.name, "role": side.role, "options": [*side.options], "steps": steps})
        times = ", ".join(f"{step[clock]:.3g}" for step in steps)
        print(f"  {side.name}: {times} s; {time.perf_counter() - started:.0f} s in all", flush=True)
    # The limit is measured twice, because a moment of load on the host would inflate every side's share of it.
    result["limit_seconds"] = min(result["limit_seconds"], limit.seconds(work, matmuls))
    return result


def run_side(work: Work, side: Side) -> list[dict[str, Any]]:
    """Run the job on one side, and return each step's metrics."""
    if side.peer:
        return on_ranks(f"benchmarks.peers.{side.peer}", work.ranks, {"job": asdict(work), "options": side.options})
    python("-m", "ductile", "train", write_recipe(work, side.name), *side.options, "--ranks", str(work.ranks))
    lines = read_metrics(work, side.name)
    shutil.rmtree(output_of(work, side.name))
    return lines
