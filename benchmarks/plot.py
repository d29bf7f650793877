"""The page's plot: each target's two sides, as shares of the matrix-product limit."""

import math
from html import escape

from benchmarks.targets import LONG_GOAL, Target, Verdict

# Middle tones and no background, so that it reads on a light page and on a dark one.
_INK, _OURS, _OTHER, _TARGET = "#787f88", "#2f81f7", "#8c959f", "#d9730d"
_WIDTH, _LEFT, _RIGHT, _TOP, _ROW, _BAR = 800, 215, 30, 44, 50, 15


def svg(verdicts: dict[Target, Verdict | None]) -> str:
    known = {target: verdict for target, verdict in verdicts.items() if verdict}
    largest = max([1, *(max(v.share, v.other_share, _needed(t, v)) for t, v in known.items())])
    step = 0.25 * math.ceil(largest / 2)
    ticks, bottom = math.ceil(largest / step), _TOP + _ROW * len(verdicts)

    def x(share: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * share / (ticks * step)

    parts = [_box(_LEFT, 10, 14, 12, _OURS), _text(_LEFT + 20, 21, "Ductile")]
    parts += [_box(_LEFT + 95, 10, 14, 12, _OTHER), _text(_LEFT + 115, 21, "the fastest other side")]
    parts += [_box(_LEFT + 285, 6, 3, 20, _TARGET), _text(_LEFT + 295, 21, "the target")]
    parts += [_line(_LEFT + 395, 6, 26, 'stroke-dasharray="4 3"'), _text(_LEFT + 404, 21, "the long goal")]
    for share in (tick * step for tick in range(ticks + 1)):
        parts += [
            _line(x(share), _TOP, bottom, 'opacity="0.3"'),
            _text(x(share), bottom + 17, f"{share:.0%}", "middle"),
        ]
    parts.append(_line(x(LONG_GOAL), _TOP, bottom, 'stroke-dasharray="4 3"'))
    parts.append(_text(x(ticks * step / 2), bottom + 38, "share of the matrix-product limit", "middle"))
    for row, (target, verdict) in enumerate(verdicts.items()):
        middle = _TOP + _ROW * (row + 0.5)
        parts.append(_text(_LEFT - 10, middle + 4, target.label, "end"))
        if verdict is None:
            parts.append(_text(_LEFT + 8, middle + 4, "not measured"))
            continue
        parts.append(_box(_LEFT, middle - _BAR - 1, x(verdict.share) - _LEFT, _BAR, _OURS))
        parts.append(_box(_LEFT, middle + 1, x(verdict.other_share) - _LEFT, _BAR, _OTHER))
        parts.append(_box(x(_needed(target, verdict)) - 1.5, middle - _BAR - 5, 3, _BAR + 6, _TARGET))
    size = f'width="{_WIDTH}" height="{bottom + 48}" viewBox="0 0 {_WIDTH} {bottom + 48}"'
    font = f'font-family="Helvetica, Arial, DejaVu Sans, sans-serif" font-size="13" fill="{_INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>\n"])


def _needed(target: Target, verdict: Verdict) -> float:
    """The share at which Ductile would just reach the target's speed."""
    return verdict.share * target.speed / verdict.fastest.speed


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _line(x: float, top: float, bottom: float, style: str) -> str:
    return f'<path d="M{x:.1f} {top}V{bottom}" stroke="{_INK}" {style}/>'


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'
