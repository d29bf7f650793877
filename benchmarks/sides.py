"""Running one job on each side of a training benchmark, and the table of what they did."""

import json
import shutil
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import transformers

from benchmarks import compare, limit
from benchmarks.common import Work, on_ranks, output_of, python, read_metrics, write_recipe, write_rows
from benchmarks.markdown import digits, table

_METRICS = "loss", "tokens", "seconds", "update_seconds", "peak_memory_mb"


@dataclass(frozen=True)
class Side:
    name: str
    role: str  # as `compare` lists them
    options: tuple[str, ...] = ()  # recipe overrides, or the peer's own
    program: str = "ductile"  # or a peer's module
    slow: bool = False  # gets only two timed steps


def run_sides(work: Work, sides: list[Side], clock: str = "seconds") -> dict[str, Any]:
    """`clock` is the metric that the sides compete on."""
    write_rows(replace(work, steps=1))  # one window for every step, so that only training can move the loss
    config = transformers.AutoConfig.from_pretrained(work.model)
    result = {
        "work": {key: value for key, value in asdict(work).items() if key not in ("folder", "model")},
        "config": json.loads(config.to_json_string()),
        "clock": clock,
        "limit_seconds": limit.seconds(work, config),
        "sides": [],
    }
    for side in sides:
        started = time.perf_counter()
        lines = _run(replace(work, steps=compare.WARM_UP_STEPS + 2) if side.slow else work, side)
        steps = [{key: line[key] for key in _METRICS} for line in lines]
        result["sides"].append({"name": side.name, "role": side.role, "options": [*side.options], "steps": steps})
        times = ", ".join(digits(step[clock]) for step in steps)
        print(f"  {side.name}: {times} s; {time.perf_counter() - started:.0f} s in all", flush=True)
    # It is timed within seconds, so a busy spell of the host would make every share look better than it is.
    result["limit_seconds"] = min(result["limit_seconds"], limit.seconds(work, config))
    return result


def _run(work: Work, side: Side) -> list[dict[str, Any]]:
    if side.program != "ductile":
        return on_ranks(f"benchmarks.{side.program}", work.ranks, {"job": asdict(work), "options": side.options})
    python("-m", "ductile", "train", write_recipe(work, side.name), *side.options, "--ranks", str(work.ranks))
    lines = read_metrics(work, side.name)
    shutil.rmtree(output_of(work, side.name))
    return lines


def sides_table(result: dict[str, Any]) -> str:
    whole, rows = result["clock"] == "seconds", []
    tokens = result["sides"][0]["steps"][0]["tokens"]

    def speed(seconds: float) -> str:
        return digits(tokens / seconds if whole else seconds)

    for side in result["sides"]:
        times, steps = compare.timed(side, result["clock"]), side["steps"]
        spread = f"{max(times) / min(times) - 1:.0%} over {len(times)}"
        share, memory = f"{compare.share_of_limit(result, side):.0%}", f"{steps[-1]['peak_memory_mb']:,.0f}"
        losses = ", ".join(f"{step['loss']:.3f}" for step in steps)
        rows.append([side["name"], speed(min(times)), spread, share, memory, losses])
    rows.append(["the limit", speed(result["limit_seconds"]), "", "", "", ""])
    first = "Tokens a second" if whole else "Seconds"
    return table(["", first, "Spread", "Share of the limit", "MB a rank", "Loss by step"], rows)


def batch_of(result: dict[str, Any]) -> str:
    return "{step_rows} rows of {length} tokens a step".format(**result["work"])
