"""Rendering the report as a self-contained page with inline SVG and no script. Jinja escapes every value."""

import datetime
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from ductile.report import chart as geometry
from ductile.report.chart import Chart, Line, chart, number
from ductile.report.run import Points, RunHistory, Samples

MAX_RUNS = 8  # the page has as many colours

# The trainer's own metrics, each with its chart's title and whether its y axis starts at zero. They follow the loss and
# the metrics of the objective and of callbacks.
_TRAINERS = {
    "grad_norm": ("Gradient norm, before clipping", True),
    "lr": ("Learning rate", True),
    "all_tokens_per_second": ("Throughput, in tokens a second", True),
    "tokens_per_second": ("Throughput, in targets a second", True),
    "mfu": ("Model FLOPs utilisation", True),
    "busiest_expert": ("Expert load: the busiest expert over its layer's mean", True),
    "balance_loss": ("Balance loss", False),
    "loss_scale": ("Loss scale", True),
    "peak_memory_mb": ("Peak memory of a rank, in MB", True),
}


def render(run: RunHistory) -> str:
    """Return the page of one run."""
    steps = _steps([run], [mark.step for mark in run.marks])
    by_metric: dict[str, list[Line]] = {}
    for name in _names([run]):
        metric, label = _metric_of(name)
        by_metric.setdefault(metric, []).append(Line(label, run.curves[name], len(by_metric[metric]) % MAX_RUNS))
    return _page(
        "run.html",
        run=run,
        facts=_facts(run),
        charts=[_chart(metric, "", lines, steps) for metric, lines in by_metric.items()],
        loads={layer: _cells(counts) for layer, counts in run.loads.items() if sum(counts)},
        samples=_by_prompt([(f"step {step:,}", samples) for step, samples in run.samples]),
    )


def render_comparison(runs: Sequence[RunHistory]) -> str:
    """Return the page that compares runs."""
    steps, charts = _steps(runs, []), []
    for name in _names(runs):
        lines = [Line(run.name, run.curves[name], colour) for colour, run in enumerate(runs) if name in run.curves]
        metric, label = _metric_of(name)
        charts.append(_chart(metric, "" if label == "training" else f": {label}", lines, steps))
    facts = _side_by_side([_facts(run) for run in runs], "")
    facts["first step with another loss"] = ["", *(_parting(runs[0], run) for run in runs[1:])]
    settings = _side_by_side([run.settings for run in runs], "null")
    newest = [(f"{run.name}, step {step:,}", samples) for run in runs for step, samples in run.samples[-1:]]
    return _page(
        "comparison.html",
        runs=runs,
        facts=facts,
        differences={key: values for key, values in settings.items() if len(set(values)) > 1 and key != "output"},
        charts=charts,
        samples=_by_prompt(newest),
    )


def _page(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ductile.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    environment.globals["box"] = geometry
    return environment.get_template(template).render(values)


def _steps(runs: Sequence[RunHistory], marks: Sequence[float]) -> tuple[float, float]:
    """Return the ends of the step axis."""
    steps = [points[end][0] for run in runs for points in run.curves.values() for end in (0, -1)]
    shown = [max(min(steps) - 1, 0), *steps, *marks]
    return min(shown), max(shown)


def _names(runs: Sequence[RunHistory]) -> list[str]:
    """Return the curves to draw, in order. A metric's evaluations follow it."""
    names = dict.fromkeys(name for run in runs for name in run.curves if name != "epoch")
    own = (metric for metric, _ in map(_metric_of, names) if metric not in _TRAINERS)
    places = {metric: place for place, metric in enumerate(dict.fromkeys(["loss", *own, *_TRAINERS]))}
    return sorted(names, key=lambda name: (places[_metric_of(name)[0]], name.startswith("eval_"), "/" in name))


def _metric_of(name: str) -> tuple[str, str]:
    """Return a curve's metric, and the data that it is measured on."""
    if not name.startswith("eval_"):
        return name, "training"
    metric, _, source = name.removeprefix("eval_").partition("/")
    return metric, f"evaluation on {source}" if source else "evaluation"


def _chart(metric: str, suffix: str, lines: Sequence[Line], steps: tuple[float, float]) -> Chart:
    words = "KL" if metric == "kl" else metric[:1].upper() + metric[1:].replace("_", " ")
    title, from_zero = _TRAINERS.get(metric, (words, False))
    return chart(title + suffix, lines, steps, from_zero=from_zero)


def _facts(run: RunHistory) -> dict[str, str]:
    last = {name: points[-1][1] for name, points in run.curves.items()}
    facts = {"last step": number(_steps([run], [])[1])}
    facts |= {"epoch": f"{last['epoch']:.2f}"} if "epoch" in last else {}
    for name in _names([run]):
        metric, label = _metric_of(name)
        if name == "loss" or (label == "evaluation" and not metric.endswith("_reward")):
            facts[name.replace("eval_", "evaluation ", 1).replace("_", " ")] = f"{last[name]:.4f}"
    if run.best:
        value = dict(run.curves.get(run.best.metric, ())).get(run.best.step)
        facts[f"best {run.best.metric}"] = ("" if value is None else f"{value:.4f} ") + f"at step {run.best.step:,}"
    for name, label in (("all_tokens", "tokens"), ("tokens", "targets"), ("skipped", "skipped steps")):
        facts |= {label: number(run.totals[name])} if name in run.totals else {}
    return facts | {
        "time in steps": str(datetime.timedelta(seconds=round(run.totals.get("seconds", 0)))),
        "restarts": number(len(run.marks)),
    }


def _side_by_side(columns: Sequence[Mapping[str, str]], missing: str) -> dict[str, list[str]]:
    return {key: [column.get(key, missing) for column in columns] for keys in columns for key in keys}


def _parting(first: RunHistory, second: RunHistory) -> str:
    """Say at which of the steps that both runs have their losses first differ."""
    theirs = dict(second.curves.get("loss", ()))
    shared: Points = [point for point in first.curves.get("loss", ()) if point[0] in theirs]
    differing = (number(step) for step, loss in shared if loss != theirs[step])
    return next(differing, f"none of {len(shared):,}")


def _by_prompt(evaluations: Sequence[tuple[str, Samples]]) -> list[tuple[str, list[tuple[str, str]]]]:
    """Return each prompt with its labelled answers. Two chats may end in the same message, and stay apart."""
    answers: dict[tuple[str, int], list[tuple[str, str]]] = {}
    for label, samples in evaluations:
        seen = Counter[str]()
        for prompt, answer in samples:
            answers.setdefault((prompt, seen[prompt]), []).append((label, answer))
            seen[prompt] += 1
    return [(prompt, labelled) for (prompt, _), labelled in answers.items()]


def _cells(counts: Sequence[int]) -> list[tuple[int, float]]:
    """Return each expert's token count, and that count's ratio to the layer's mean."""
    total = sum(counts)
    return [(count, count * len(counts) / total) for count in counts]
