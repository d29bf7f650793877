"""Arithmetic on the steps that the sides of a training benchmark logged.

A side is a dict with its `name`, its `steps` as lines of metrics, and its `role`:

    ours      Ductile as the page's summary reports it
    inexact   Ductile with `exact: false`
    variant   Ductile with other settings
    default   a peer that is fully sharded, as it is by default
    kept      a peer that keeps its weights all-gathered through a step
"""

from dataclasses import dataclass
from typing import Any

Side = dict[str, Any]

WARM_UP_STEPS = 1
PEERS = "default", "kept"
LOSS_TOLERANCE, FALL_TOLERANCE = 0.01, 0.2
# NF4 changes the model, so its loss starts higher and has further to fall.
NF4_LOSS_TOLERANCE, NF4_FALL_TOLERANCE = 0.1, 0.35


@dataclass(frozen=True)
class Ratio:
    """Ductile's speed and peak memory, divided by those of one other side."""

    other: Side
    speed: float
    memory: float


def timed(side: Side, clock: str) -> list[float]:
    return [step[clock] for step in side["steps"][WARM_UP_STEPS:]]


def with_role(result: dict[str, Any], *roles: str) -> list[Side]:
    return [side for side in result["sides"] if side["role"] in roles]


def ratio(ours: Side, other: Side, clock: str) -> Ratio:
    """Compare only the steps that both ran: extra steps give more chances at a fast one, and a higher peak."""
    mine, theirs = zip(*zip(ours["steps"], other["steps"], strict=False), strict=True)
    my_time, their_time = (min(step[clock] for step in steps[WARM_UP_STEPS:]) for steps in (mine, theirs))
    return Ratio(other, their_time / my_time, mine[-1]["peak_memory_mb"] / theirs[-1]["peak_memory_mb"])


def against_fastest(result: dict[str, Any], *roles: str) -> Ratio | None:
    (ours,) = with_role(result, "ours")
    ratios = [ratio(ours, other, result["clock"]) for other in with_role(result, *roles)]
    return min(ratios, key=lambda ratio: ratio.speed, default=None)


def share_of_limit(result: dict[str, Any], side: Side) -> float:
    return result["limit_seconds"] / min(timed(side, result["clock"]))


def loss_faults(result: dict[str, Any]) -> list[str]:
    """Describe each side whose losses show that it did not do the same work as Ductile.

    A few steps move a loss only a little, so a side that never updated its weights could still end close to Ductile.
    Every step has the same rows, though, so the loss of such a side would not fall at all.
    """
    (ours,) = with_role(result, "ours")
    faults = []
    for other in (side for side in result["sides"] if side is not ours):
        one_nf4 = ("quantize=nf4" in ours["options"]) != ("quantize=nf4" in other["options"])
        loss_bound, fall_bound = (
            (NF4_LOSS_TOLERANCE, NF4_FALL_TOLERANCE) if one_nf4 else (LOSS_TOLERANCE, FALL_TOLERANCE)
        )
        last = min(len(ours["steps"]), len(other["steps"]))
        (my_first, mine), (their_first, theirs) = (
            (side["steps"][0]["loss"], side["steps"][last - 1]["loss"]) for side in (ours, other)
        )
        fall, their_fall = my_first - mine, their_first - theirs
        # The condition tests for agreement, so that a NaN fails it.
        if not (fall > 0 and abs(mine - theirs) <= loss_bound * mine and abs(fall - their_fall) <= fall_bound * fall):
            faults.append(
                f"by step {last} the loss went from {my_first:.4f} to {mine:.4f} for {ours['name']}, "
                f"and from {their_first:.4f} to {theirs:.4f} for {other['name']}"
            )
    return faults
