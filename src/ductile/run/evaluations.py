"""What a run remembers of its evaluations: the first one, the best one, and how long that has gone unbeaten."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ductile.errors import InputError, some
from ductile.recipe.keys import Recipe
from ductile.state.schema import AnyFloat

MARKS = ("eval_loss", "samples", "initial", "skipped")
"""Fields whose presence in a line of the metrics says that its step was evaluated, or made no update."""


@dataclass(frozen=True)
class Best:
    step: int
    checkpoint: str  # the name that it has if it was saved
    value: AnyFloat
    contest: str  # the metric, its direction and the data. Only values of one contest are compared
    unimproved: int = 0  # the evaluations since the last improvement of more than `min_delta`


@dataclass(frozen=True)
class Evaluations:
    step: int | None = None  # the last step whose evaluation is counted here
    data: str = ""  # the fingerprint of the rows that it was on
    initial: dict[str, Any] | None = None  # the metrics before the first step, until that step's line has them
    best: Best | None = None

    def after(self, step: int, checkpoint: str, metrics: Mapping[str, Any], recipe: Recipe) -> "Evaluations":
        """Count a step's evaluation. The one before the first step has no checkpoint, and is never the best."""
        name, sign, stopping = recipe.best.metric, recipe.best.sign, recipe.early_stopping
        numbers = [key for key, value in metrics.items() if isinstance(value, int | float | None)]
        if name not in numbers and (recipe.checkpoint.keep_best or stopping):
            raise InputError(f"best.metric is {name}, and an evaluation has the metrics {some(numbers, 20)}")
        if name in numbers and recipe.best.known_sign is None:
            raise InputError(f"best.metric is {name}. Set best.goal to max if higher is better, or else to min")
        if not step or name not in numbers:
            return replace(self, step=step, initial=None if step else dict(metrics))
        best, value = self.best_for(recipe), metrics[name]
        if value is None or not math.isfinite(value):
            return replace(self, step=step, best=best and replace(best, unimproved=best.unimproved + 1))
        gain = sign * (value - best.value) if best else math.inf
        unimproved = best.unimproved + 1 if best and gain <= (stopping.min_delta if stopping else 0) else 0
        best = best if best and gain <= 0 else Best(step, checkpoint, value, self._contest(recipe))
        return replace(self, step=step, best=replace(best, unimproved=unimproved))

    def best_for(self, recipe: Recipe) -> Best | None:
        return self.best if self.best and self.best.contest == self._contest(recipe) else None

    def out_of_patience(self, recipe: Recipe) -> bool:
        best, stopping = self.best_for(recipe), recipe.early_stopping
        return bool(best and stopping and best.unimproved >= stopping.patience)

    def _contest(self, recipe: Recipe) -> str:
        return f"{recipe.best.metric} {recipe.best.sign} {self.data}"


def is_evaluated(line: Mapping[str, Any]) -> bool:
    """Whether a line of the metrics has its step's evaluation."""
    return "eval_loss" in line or "samples" in line
