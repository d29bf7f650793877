"""Arithmetic on a GPU benchmark's result: each side's figures, whether the comparison is fair, and the targets."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from benchmarks.gpu.jobs import TIMED_STEPS, WARM_UP_STEPS
from benchmarks.harness import compare
from benchmarks.harness.compare import Side

# Each is over the fastest peer, in no more memory.
SPEED_TARGETS = {"dense": 1.1, "packed": 1.1, "moe": 1.5, "lora": 2.0, "dpo": 1.1, "offload": 1.0}
EXACT_TARGET = 0.9  # of the speed with `exact: false`


@dataclass(frozen=True)
class Verdict:
    """Ductile's speed and peak memory divided by those of one other side."""

    other: str
    role: str
    target: float
    speed: float
    memory: float
    misses: tuple[str, ...]


def has_finished(side: Side) -> bool:
    return len(side["steps"]) == WARM_UP_STEPS + TIMED_STEPS


def seconds(side: Side) -> float:
    return statistics.median(step["seconds"] for step in side["steps"][WARM_UP_STEPS:])


def memory(side: Side) -> float:
    return side["steps"][-1]["peak_memory_mb"]


def figures(side: Side, result: dict[str, Any], host: dict[str, Any]) -> dict[str, float | None] | None:
    """Return a finished side's figures per GPU. The MFU is None for a GPU whose peak FLOPs are not known."""
    if not has_finished(side):
        return None
    job, times = result["job"], [step["seconds"] for step in side["steps"][WARM_UP_STEPS:]]
    gpu_seconds, peak = seconds(side) * job["ranks"], host.get("peak_flops")
    return {
        "tokens_a_second": job["step_rows"] * job["length"] * (2 if job["name"] == "dpo" else 1) / gpu_seconds,
        "mfu": result["step_flops"] / gpu_seconds / peak if peak else None,
        "spread": max(times) / min(times) - 1,
        "peak_memory_mb": memory(side),
        "first_loss": _loss(side["steps"][0]),
        "last_loss": _loss(side["steps"][-1]),
    }


def judge(result: dict[str, Any]) -> list[Verdict]:
    """Compare Ductile with the fastest peer and with `exact: false`, where both sides finished."""
    verdicts = []
    for role, target in (("peer", SPEED_TARGETS[result["job"]["name"]]), ("inexact", EXACT_TARGET)):
        if (mine := _finished(result, "ours")) and (others := _finished(result, role)):
            ours, other = mine[0], min(others, key=seconds)
            speed, share = seconds(other) / seconds(ours), memory(ours) / memory(other)
            holds = {"speed": speed >= target, "memory": role == "inexact" or share <= 1}
            holds["loss"] = not _different_work(ours, other)
            misses = tuple(what for what, held in holds.items() if not held)
            verdicts.append(Verdict(other["name"], role, target, speed, share, misses))
    return verdicts


def faults(result: dict[str, Any]) -> list[str]:
    """List the reasons why the result cannot be trusted. One peer may fail, as long as another finishes."""
    ours, peers = compare.with_role(result, "ours", "inexact"), compare.with_role(result, "peer")
    found = [f"{side['name']} did not finish: {side['fault']}" for side in ours if not has_finished(side)]
    if peers and not _finished(result, "peer"):
        found.append("no peer finished")
    for exact in _finished(result, "ours"):
        found += [fault for other in _finished(result, "inexact", "peer") for fault in _different_work(exact, other)]
    return found


def _finished(result: dict[str, Any], *roles: str) -> list[Side]:
    return [*filter(has_finished, compare.with_role(result, *roles))]


def _loss(step: dict[str, Any]) -> float:
    """Ductile logs a loss that is not finite as null."""
    return math.nan if step["loss"] is None else step["loss"]


def _different_work(ours: Side, other: Side) -> list[str]:
    if (mine := ours["steps"][0]["tokens"]) != (theirs := other["steps"][0]["tokens"]):
        return [f"a step has {mine} targets for {ours['name']}, and {theirs} for {other['name']}"]
    sides = [side | {"steps": [{"loss": _loss(step)} for step in side["steps"]]} for side in (ours, other)]
    return compare.loss_faults({"sides": sides})
