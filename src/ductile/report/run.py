"""Reading a run folder's metrics, restarts and recipe for the report."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ductile.errors import InputError
from ductile.files.lines import read_lines
from ductile.files.location import locate
from ductile.redaction import redact
from ductile.run.folder import RECIPE
from ductile.run.journal import Start, read_objects, read_starts
from ductile.run.metrics import METRICS
from ductile.training.callbacks.trackers import scalars_of

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Mark:
    """A restart, which may also be a change of layout."""

    start: Start
    changes: list[str]

    @property
    def step(self) -> float:
        """The mark's position on the step axis. A restart inside a window is drawn halfway between two steps."""
        return self.start.step + (0.5 if self.start.microbatches else 0)

    @property
    def where(self) -> str:
        step, done = self.start.step, self.start.microbatches
        return f"inside step {step + 1:,}, after microbatch {done:,}" if done else f"after step {step:,}"


@dataclass(frozen=True)
class Run:
    name: str
    recipe: str
    curves: Mapping[str, Points]
    loads: Mapping[str, list[int]]  # each expert's tokens over the run, by layer
    starts: Sequence[Start]

    @property
    def marks(self) -> list[Mark]:
        first = [Mark(start, []) for start in self.starts[:1] if start.resumed]
        return first + [Mark(now, [*_changes(before, now)]) for before, now in itertools.pairwise(self.starts)]


def read_run(output: str) -> Run:
    recipe = redact(b"".join(read_lines(locate(output) / RECIPE)).decode(errors="replace"))
    curves: dict[str, Points] = defaultdict(list)
    loads: dict[str, list[int]] = {}
    for metrics in read_objects(output, METRICS):
        try:
            _add(metrics, curves, loads)
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"{METRICS} of {output} has a line that Ductile did not write: {metrics!r:.80}") from None
    if not curves:
        cause = "has not finished a step yet" if recipe else f"is not a run folder: it has no {METRICS}"
        raise InputError(f"{output} {cause}")
    return Run(output, recipe, dict(curves), loads, read_starts(output))


def _add(metrics: Mapping[str, Any], curves: dict[str, Points], loads: dict[str, list[int]]) -> None:
    step = int(metrics["step"])
    for name, value in scalars_of(metrics).items():
        if math.isfinite(value):
            curves[name].append((float(step), value))
    for layer, counts in metrics.get("expert_load", {}).items():
        loads[layer] = [a + int(b) for a, b in zip(loads.get(layer, [0] * len(counts)), counts, strict=True)]


def _changes(before: Start, now: Start) -> Iterator[str]:
    for key in before.layout | now.layout:
        if (old := before.layout.get(key, "none")) != (new := now.layout.get(key, "none")):
            yield f"{key}: {old} → {new}"
