"""Learning-rate schedules and the fp16 loss scale. Both are pure, so resuming them needs no replay."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from ductile.errors import InputError

ScheduleKind = Literal["constant", "linear", "cosine", "wsd"]
SMALLEST_LOSS_SCALE = 2.0**-16


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, and then a learning-rate factor that is constant or falls from 1 towards `final`.

    The factor would reach `final` at the end of the last step. `wsd` (warm-up, stable, decay) falls linearly over only
    the last `decay_steps`, by default a tenth of the steps.
    """

    kind: ScheduleKind
    steps: int
    warmup_steps: int = 0
    decay_steps: int | None = None
    final: float = 0.0

    def __post_init__(self) -> None:
        if self.kind not in ("constant", "linear", "cosine", "wsd"):
            raise InputError(f"a schedule is constant, linear, cosine or wsd, not {self.kind}")
        if self.steps < 1 or self.warmup_steps < 0 or (self.decay_steps or 0) < 0 or not 0 <= self.final <= 1:
            raise InputError(f"a schedule needs a step, no negative lengths, and a final factor from 0 to 1: {self}")

    def __call__(self, step: int) -> float:
        """The factor on the learning rate in this step, counted from 1."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        if self.kind == "constant":
            return 1.0
        start = self.warmup_steps
        if self.kind == "wsd":
            start = max(start, self.steps - (-(-self.steps // 10) if self.decay_steps is None else self.decay_steps))
        # Progress is measured at the step's start, so that the last step still moves the weights.
        done = min(max(step - 1 - start, 0) / max(self.steps - start, 1), 1.0)
        left = (1 + math.cos(math.pi * done)) / 2 if self.kind == "cosine" else 1 - done
        return self.final + (1 - self.final) * left


@dataclass(frozen=True)
class LossScale:
    """The fp16 loss scale. Losses are sums, not means, so it starts low and may fall below 1, to 2^-16."""

    scale: float = 16.0
    good_windows: int = 0
    growth_interval: int = 200

    def after(self, *, overflow: bool) -> "LossScale":
        """The scale for the next window."""
        if overflow:
            return replace(self, scale=max(self.scale / 2, min(self.scale, SMALLEST_LOSS_SCALE)), good_windows=0)
        if self.good_windows + 1 >= self.growth_interval:
            return replace(self, scale=self.scale * 2, good_windows=0)
        return replace(self, good_windows=self.good_windows + 1)
