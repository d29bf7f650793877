"""Markdown blocks and number formats. `make gpu` uses them too, so this module imports only the standard library."""

import math
import textwrap
from collections.abc import Iterable, Sequence


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *others = ("|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (head, *rows))
    return "\n".join([first, "|" + "---|" * len(head), *others])


def blocks(*parts: str) -> str:
    """Join headings, tables and paragraphs. Paragraphs are wrapped, and empty parts are left out."""
    wrap = textwrap.TextWrapper(128, break_long_words=False, break_on_hyphens=False).fill
    return "\n\n".join(part if part[0] in "#|!" else wrap(" ".join(part.split())) for part in parts if part) + "\n"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def digits(number: float) -> str:
    """Format a number with at least three significant digits and no exponent."""
    places = next((places for places in range(6) if abs(number) >= 10 ** (2 - places)), 6)
    return f"{number:,.{places}f}"


def speedup(speed: float) -> str:
    """Format Ductile's speed over another side's, rounded down. A slowdown is marked."""
    return f"{math.floor(round(speed * 100, 9)) / 100:.2f}x" + " (**slower**)" * (speed < 1)


def pair(speed: float, memory: float) -> str:
    """Format Ductile's speed and memory over another side's, both rounded against Ductile."""
    return f"{speedup(speed)}, {math.ceil(round(memory * 100, 9)) / 100:.2f}x"


def slower_than(other: str, where: Sequence[str], extra_work: str) -> str:
    """Return a paragraph that says where Ductile is slower, or nothing if it is nowhere slower."""
    return (
        f"**Ductile is slower than {other} {' and '.join(where)}.** {extra_work} The gap has not been profiled."
        if where
        else ""
    )
