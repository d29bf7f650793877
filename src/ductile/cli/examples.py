"""What `ductile data` says about preference pairs and labelled rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ductile.data.rows import Row
from ductile.errors import some
from ductile.models.score_head import ScoreHead
from ductile.nn.loss import IGNORED

_SHOWN = 20  # classes or numbers


def example_facts(rows: Sequence[Row], head: ScoreHead | None) -> Iterator[tuple[str, str]]:
    """Describe the rows that are used, so neither those that are left out nor those that are held out."""
    if rows[0].paired or head is None:
        longer = sum(row.documents[0] > row.documents[1] for row in rows)
        yield "answers", f"the chosen one is the longer in {longer / len(rows):.1%} of the pairs"
    elif head.problem_type == "regression":
        yield "labels", _ranges(rows, head.labels)
    else:
        counts = np.zeros(len(head.labels), np.int64)
        for row in rows:
            counts[_classes(row, head)] += 1
        order = np.argsort(-counts, kind="stable")
        shares = (f"{head.labels[at]}: {counts[at]:,} ({counts[at] / len(rows):.1%})" for at in order)
        several = " (a row may have any number of them)" * _is_multi_label(head)
        yield "classes", some(shares, _SHOWN) + several


def example_title(row: Row, head: ScoreHead | None) -> str:
    weight = [] if row.weights[0] == 1 else [f"the weight {row.weights[0]:g}"]
    if row.paired or head is None:
        margin = [f"the margin {row.values[0]:g}"] if head and row.values[0] else []
        return ", and ".join([f"has {row.documents[0]:,} and {row.documents[1]:,} tokens", *margin, *weight])
    if head.problem_type == "regression":
        label = some((f"{value:g}" for value in row.values), _SHOWN)
    else:
        label = some((head.labels[number] for number in _classes(row, head)), _SHOWN)
    label = f"[{label}]" if len(row.values) > 1 or _is_multi_label(head) else label
    return ", and ".join([f"has {len(row):,} tokens", f"the label {label}", *weight])


def example_text(row: Row, show: Callable[[Row], str]) -> str:
    """Return a labelled row's text, which has no targets, or a pair's two sequences."""
    plain = replace(row, weights=np.ones(len(row)))
    if not row.paired:
        return show(replace(plain, labels=np.full_like(row.labels, IGNORED)))
    chosen, rejected = plain.part(0, row.documents[0]), plain.part(row.documents[0], len(row))
    return f"-------- chosen\n{show(chosen)}\n-------- rejected\n{show(rejected)}"


def _is_multi_label(head: ScoreHead) -> bool:
    return head.problem_type == "multi_label_classification"


def _classes(row: Row, head: ScoreHead) -> list[int]:
    return np.flatnonzero(row.values).tolist() if _is_multi_label(head) else [int(row.values[0])]


def _ranges(rows: Sequence[Row], names: Sequence[str]) -> str:
    least, most, total = np.full(len(names), np.inf), np.full(len(names), -np.inf), np.zeros(len(names))
    for row in rows:
        least, most, total = np.minimum(least, row.values), np.maximum(most, row.values), total + row.values
    columns = zip(least, most, total / len(rows), strict=True)
    ranges = [f"{low:g} to {high:g} (mean {mean:.4g})" for low, high, mean in columns]
    return ranges[0] if len(names) == 1 else some(map(": ".join, zip(names, ranges, strict=True)), _SHOWN)
