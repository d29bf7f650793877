"""Choosing the grid of a window's integer sums, and judging whether its gradients suited it.

Each microbatch's gradient is rounded to a multiple of 2**exponent, and added as a 64-bit integer. Keeps the bits:
nothing here depends on the layout. The exponent follows from the loss scale, the first microbatch's weight, the weight
that the caller expects, and earlier windows. The verdict follows from the totals and from the largest single addend,
and never from a partial sum.
"""

import math
import sys
from dataclasses import dataclass, field

from ductile.errors import StateError
from ductile.state.schema import AnyFloat

_BITS = 48  # The grid is 2**-48 of the scaled weight, as long as the mean gradient's largest values are 2**-12 to 1.
_SMALLEST = 12
_SLACK = 12  # A grid may be this many bits coarser than the best one.
_GROWTH = 4  # the most bits by which one window that fitted can make the next grid coarser
_FEWEST_BITS = 8  # A tensor whose largest addend has fewer is rounded worse than by bf16.
_LIMIT = 2.0**63 - 2.0**41  # This leaves room for rounding the addends up, and the sum to fp32.
_MOST_EXPONENT = 126  # so that the grid and its reciprocal are normal fp32 numbers
_GUESSED_MICROBATCHES = 16


@dataclass(frozen=True)
class Forecast:
    """What earlier windows have shown about the size of the next one's sums."""

    weight: float = 0.0  # a window's weight, over the weight that was expected if one was given. 0 means unknown
    shift: int | None = None  # the bits by which the grid is coarser than 2**-48 of the scaled weight


@dataclass(frozen=True)
class FixedPoint:
    """What gives a window's integer sums their meaning: a sum s stands for s x 2**exponent.

    In an empty window, only the forecast counts.
    """

    forecast: Forecast = field(default_factory=Forecast)
    exponent: int = 0
    expected_weight: float = 0.0  # 0 if none was given
    # The largest magnitude in any one microbatch's gradient, by parameter. A NaN counts as infinite.
    peaks: dict[str, AnyFloat] = field(default_factory=dict, hash=False)
    shares: int = 1  # the most ranks that have shared one of the microbatches. Each of them may give a sum an addend

    @staticmethod
    def opened(forecast: Forecast, scale: float, first_weight: float, expected_weight: float) -> "FixedPoint":
        """The grid of a window whose first microbatch has `first_weight`."""
        guess = forecast.weight * (expected_weight or 1) or expected_weight or _GUESSED_MICROBATCHES * first_weight
        unit = _log2(scale) + _log2(max(guess, first_weight) or 1.0)
        return FixedPoint(forecast, _exponent(unit, forecast.shift or 0), expected_weight)

    def review(self, scale: float, weight: float, addends: int) -> tuple[Forecast, str | None]:
        """Return the next window's forecast, and why this window's sums cannot be used, if they cannot.

        With that forecast, the same window would fit. A window that makes no update leaves the forecast as it is.
        """
        forecast, bound = self.forecast, max(self.peaks.values(), default=0.0) * addends
        if not 0 < bound < math.inf:
            return forecast, None
        unit = _log2(scale) + _log2(weight) if weight else self.exponent + _BITS - (forecast.shift or 0)
        size = _log2(bound) - unit
        best = max(size, min(0, size + _SMALLEST))
        # One window of tiny gradients needs no finer grid: the optimizer's state still has the size of earlier ones.
        enough = best if forecast.shift is None else max(best, min(0, forecast.shift))
        ratio = min(weight / (self.expected_weight or 1), sys.float_info.max) or forecast.weight
        if self.lost(addends):
            return Forecast(ratio, enough), "large"
        if self.exponent > _exponent(unit, enough) + _SLACK:
            return Forecast(ratio, enough), "small"
        if not weight:
            return forecast, None
        shift = best if forecast.shift is None else min(max(best, forecast.shift - 1), forecast.shift + _GROWTH)
        return Forecast(max(ratio, forecast.weight / 2), shift), None

    def lost(self, addends: int) -> list[str]:
        """The parameters with an addend that is not finite, or so large that this many of it could overflow."""
        return [name for name, peak in self.peaks.items() if peak * addends >= _LIMIT * 2.0**self.exponent]

    def too_small(self) -> tuple[str, ...]:
        """The parameters whose gradients are not zero, but have few bits or none on the grid."""
        return tuple(name for name, peak in self.peaks.items() if 0 < peak < 2.0 ** (self.exponent + _FEWEST_BITS))

    def check(self) -> None:
        if abs(self.exponent) > _MOST_EXPONENT or abs(self.forecast.shift or 0) > 1 << 16:
            raise StateError(f"no window has the grid 2^{self.exponent} with the shift {self.forecast.shift}")
        if not 1 <= self.shares < 1 << 32:
            raise StateError(f"a microbatch cannot have been shared by {self.shares} ranks")
        for weight in (self.expected_weight, self.forecast.weight):
            if not 0 <= weight < math.inf:
                raise StateError(f"an expected weight must be finite and not negative, not {weight}")
        for name, peak in self.peaks.items():
            if not peak >= 0:
                raise StateError(f"the largest magnitude in the gradient of {name} cannot be {peak}")


def _log2(value: float) -> int:
    """Rounded down, and exact on every platform."""
    return math.frexp(min(value, sys.float_info.max))[1] - 1


def _exponent(unit: int, shift: int) -> int:
    return min(max(unit + shift - _BITS, -_MOST_EXPONENT), _MOST_EXPONENT)
