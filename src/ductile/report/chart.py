"""The geometry of a line chart. The page's template draws it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ductile.report.run import Points

WIDTH, HEIGHT = 520, 240
LEFT, RIGHT, TOP, BOTTOM = 58, 506, 24, 214
MAX_POINTS = 1000


@dataclass(frozen=True)
class Axis:
    """A linear map from data values to SVG coordinates."""

    low: float
    high: float
    start: float  # the coordinate at which `low` is drawn
    end: float
    whole: bool = False  # ticks only at whole numbers

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        rough = (self.high - self.low) / 6
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = max(next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough), self.whole)
        values = (count * gap for count in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1))
        return [(self(value), number(value)) for value in values]


@dataclass(frozen=True)
class Line:
    label: str
    points: Points
    colour: int


@dataclass(frozen=True)
class Chart:
    title: str
    lines: Sequence[Line]
    x: Axis
    y: Axis


def chart(title: str, lines: Sequence[Line], steps: tuple[float, float], *, from_zero: bool) -> Chart:
    values = [value for line in lines for _, value in line.points]
    low, high = min(values), max(values)
    margin = max((high - low) / 20, abs(high) / 1000) or 1.0
    y = Axis(0.0 if from_zero and low >= 0 else low - margin, high + margin, BOTTOM, TOP)
    thin = [replace(line, points=thinned(line.points)) for line in lines]
    return Chart(title, thin, Axis(steps[0], max(steps[1], steps[0] + 1), LEFT, RIGHT, whole=True), y)


def thinned(points: Points) -> Points:
    """Downsample to the lowest and highest point of each stretch, which keeps the page small and every spike."""
    if len(points) <= MAX_POINTS:
        return points
    size = -(-2 * len(points) // MAX_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    kept = {pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)}
    return sorted(kept | {points[0], points[-1]})


def number(value: float) -> str:
    if value and not 1e-3 <= abs(value) < 1e15:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
