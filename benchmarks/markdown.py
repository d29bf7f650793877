"""The page's blocks."""

import math
import textwrap
from collections.abc import Iterable, Sequence

from benchmarks.compare import Ratio


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *others = ("|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (head, *rows))
    return "\n".join([first, "|" + "---|" * len(head), *others])


def blocks(*parts: str) -> str:
    """Headings, tables and paragraphs, of which the last are wrapped. Empty parts are left out."""
    wrap = textwrap.TextWrapper(128, break_long_words=False, break_on_hyphens=False).fill
    return "\n\n".join(part if part[0] in "#|!" else wrap(" ".join(part.split())) for part in parts if part) + "\n"


def yes(holds: bool) -> str:
    return "yes" if holds else "**no**"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def digits(number: float) -> str:
    """Three significant ones at least, and never an exponent, for figures that a GPU moves by orders of magnitude."""
    places = next((places for places in range(6) if abs(number) >= 10 ** (2 - places)), 6)
    return f"{number:,.{places}f}"


def pair(ratio: Ratio) -> str:
    """Speed and memory, rounded against Ductile, so that a miss never reads as the target."""
    speed, memory = math.floor(round(ratio.speed * 100, 9)), math.ceil(round(ratio.memory * 100, 9))
    return f"{speed / 100:.2f}x, {memory / 100:.2f}x"
