"""The speed and memory that Ductile aims at, and whether the results reach them."""

from dataclasses import dataclass
from typing import Any

from benchmarks import compare
from benchmarks.compare import Ratio

LONG_GOAL = 0.75  # of the matrix-product limit


@dataclass(frozen=True)
class Target:
    label: str
    benchmark: str
    speed: float  # at least
    memory: float | None  # at most
    against: tuple[str, ...] = compare.PEERS


TARGETS = (
    Target("SmolLM2-135M, full training", "dense", 2.0, 0.8),
    Target("its Muon update", "muon", 4.0, 1.0),
    Target("Granite MoE, NF4 and LoRA", "lora", 4.0, 0.35),
    Target("a 208M MoE, full training", "moe", 2.0, 1.0),
    Target("the dense job, exact", "dense", 0.95, None, ("inexact",)),
)


@dataclass(frozen=True)
class Verdict:
    fastest: Ratio
    default: Ratio | None
    share: float
    other_share: float
    misses: tuple[str, ...]


def judge(target: Target, result: dict[str, Any]) -> Verdict:
    fastest = compare.against_fastest(result, *target.against)
    assert fastest
    default = compare.against_fastest(result, "default") if "default" in target.against else None
    holds = {
        "speed": fastest.speed >= target.speed,
        "memory": target.memory is None or fastest.memory <= target.memory,
        "loss": not compare.loss_faults(result),
    }
    shares = (compare.share_of_limit(result, side) for side in (*compare.with_role(result, "ours"), fastest.other))
    return Verdict(fastest, default, *shares, tuple(what for what, held in holds.items() if not held))
