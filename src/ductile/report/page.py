"""Rendering the report as a self-contained page with inline SVG and no script. Jinja escapes every value."""

import datetime
from collections.abc import Iterator, Sequence
from importlib.resources import files

import jinja2

from ductile.report import chart as geometry
from ductile.report.chart import Chart, Line, chart, number
from ductile.report.run import Run

# For each chart: its title, whether its y axis starts at zero, and the label of each metric that it draws.
_CHARTS = (
    ("Loss", False, {"loss": "training", "eval_loss": "evaluation"}),
    ("Gradient norm, before clipping", True, {"grad_norm": "norm"}),
    ("Learning rate", True, {"lr": "rate"}),
    ("Throughput, in targets a second", True, {"tokens_per_second": "targets a second"}),
    ("Expert load: the busiest expert over its layer's mean", True, {"busiest_expert": "times the mean"}),
    ("Balance loss", False, {"balance_loss": "balance"}),
    ("Peak memory of a rank, in MB", True, {"peak_memory_mb": "MB"}),
)


def render(run: Run) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = number
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    steps = [points[end][0] for points in run.curves.values() for end in (0, -1)]
    shown = [min(steps) - 1, *steps, *(mark.step for mark in run.marks)]
    return template.render(
        run=run,
        facts=_facts(run, max(steps)),
        charts=[*_charts(run, (min(shown), max(shown)))],
        loads={layer: _cells(counts) for layer, counts in run.loads.items() if sum(counts)},
        box=geometry,
    )


def _facts(run: Run, last: float) -> dict[str, str]:
    totals = {name: sum(value for _, value in run.curves.get(name, ())) for name in ("tokens", "seconds")}
    facts = {"last step": number(last)}
    for name, label in (("loss", "loss"), ("eval_loss", "evaluation loss")):
        if name in run.curves:
            facts[label] = f"{run.curves[name][-1][1]:.4f}"
    return facts | {
        "targets": number(totals["tokens"]),
        "time in steps": str(datetime.timedelta(seconds=round(totals["seconds"]))),
        "restarts": number(len(run.marks)),
    }


def _charts(run: Run, steps: tuple[float, float]) -> Iterator[Chart]:
    for title, from_zero, labels in _CHARTS:
        if lines := [Line(label, run.curves[name]) for name, label in labels.items() if name in run.curves]:
            yield chart(title, lines, steps, from_zero=from_zero)


def _cells(counts: Sequence[int]) -> list[tuple[int, float]]:
    """Return each expert's token count, and that count's ratio to the layer's mean."""
    total = sum(counts)
    return [(count, count * len(counts) / total) for count in counts]
