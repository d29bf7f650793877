"""The page's plot: the share of the matmul limit that Ductile and its fastest peer reach in each training case."""

import math
from html import escape

# Middle tones and no background, so that it reads on a light page and on a dark one.
_INK, _OURS, _PEER = "#787f88", "#2f81f7", "#8c959f"
_WIDTH, _LEFT, _RIGHT, _TOP, _ROW, _BAR = 800, 215, 30, 44, 50, 15


def svg(shares: dict[str, tuple[float, float] | None]) -> str:
    """Draw a pair of bars for each label. None stands for a case that has not been measured."""
    largest = max([1, *(max(pair) for pair in shares.values() if pair)])
    step = 0.25 * math.ceil(largest / 2)
    ticks, bottom = math.ceil(largest / step), _TOP + _ROW * len(shares)

    def x(share: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * share / (ticks * step)

    parts = [_box(_LEFT, 10, 14, 12, _OURS), _text(_LEFT + 20, 21, "Ductile")]
    parts += [_box(_LEFT + 95, 10, 14, 12, _PEER), _text(_LEFT + 115, 21, "the fastest peer")]
    for share in (tick * step for tick in range(ticks + 1)):
        parts += [_grid_line(x(share), _TOP, bottom), _text(x(share), bottom + 17, f"{share:.0%}", "middle")]
    parts.append(_text(x(ticks * step / 2), bottom + 38, "share of the matmul limit", "middle"))
    for row, (label, pair) in enumerate(shares.items()):
        middle = _TOP + _ROW * (row + 0.5)
        parts.append(_text(_LEFT - 10, middle + 4, label, "end"))
        if pair is None:
            parts.append(_text(_LEFT + 8, middle + 4, "not measured"))
            continue
        parts.append(_box(_LEFT, middle - _BAR - 1, x(pair[0]) - _LEFT, _BAR, _OURS))
        parts.append(_box(_LEFT, middle + 1, x(pair[1]) - _LEFT, _BAR, _PEER))
    size = f'width="{_WIDTH}" height="{bottom + 48}" viewBox="0 0 {_WIDTH} {bottom + 48}"'
    font = f'font-family="Helvetica, Arial, DejaVu Sans, sans-serif" font-size="13" fill="{_INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>\n"])


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _grid_line(x: float, top: float, bottom: float) -> str:
    return f'<path d="M{x:.1f} {top}V{bottom}" stroke="{_INK}" opacity="0.3"/>'


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'
