"""A line of the metrics as the lines that `ductile train` prints."""

import datetime
from collections.abc import Iterator, Mapping
from typing import Any

from ductile.training.callbacks.metric_values import numbers_in, samples_in

# These have a form of their own in a step's line, or are left to the report.
_OWN_FORM = ("loss", "grad_norm", "lr", "balance_loss", "epoch", "mfu", "skipped")
_NOT_PRINTED = ("tokens", "all_tokens", "weight", "seconds", "update_seconds", "peak_memory_mb", "loss_scale")
_NOT_PRINTED_REWARDS = ("chosen_reward", "rejected_reward")


def metric_lines(metrics: Mapping[str, Any], steps: int, seconds_left: float | None) -> Iterator[str]:
    """Yield the step's line, one for its evaluation, and one for each named source of that."""
    start = f"step {metrics['step']:>{len(str(steps))}}/{steps}"
    others: list[str] = []  # the metrics of the objective and of callbacks
    by_source: dict[str, list[str]] = {}
    undefined = {name: None for name, value in metrics.items() if name.startswith("eval_loss") and value is None}
    for name, value in (undefined | numbers_in(metrics)).items():
        metric, _, source = name.removeprefix("eval_").partition("/")
        if name not in (*_OWN_FORM, *_NOT_PRINTED) and metric not in _NOT_PRINTED_REWARDS:
            parts = by_source.setdefault(source, []) if name.startswith("eval_") else others
            parts.append(f"{name} {_number(value)}")
    if "loss" in metrics:
        yield "  ".join([start, *_outcome(metrics, others), *_pace(metrics, seconds_left)])
    elif others:
        by_source.setdefault("", []).extend(others)
    for parts in by_source.values():
        yield "  ".join([start, *parts])


def sample_lines(metrics: Mapping[str, Any]) -> Iterator[str]:
    """Each line of a sample begins with a bar, so that no answer can pass for a line of the log."""
    for number, sample in enumerate(samples_in(metrics), 1):
        for part, text in zip(("prompt", "answer"), sample, strict=True):
            label = f"{part} {number}"
            for index, line in enumerate(text.split("\n")):
                yield f"  {'' if index else label:<{len(label)}} | {line}"


def _outcome(metrics: Mapping[str, Any], others: list[str]) -> list[str]:
    if metrics.get("skipped"):
        return ["skipped: the gradient was not finite"]
    if metrics["loss"] is None:
        return ["no targets with weight, so no update"]
    parts = [f"loss {metrics['loss']:.4f}", *others, f"grad_norm {metrics['grad_norm']:.3f}", f"lr {metrics['lr']:.2e}"]
    return parts if metrics.get("balance_loss") is None else [*parts, f"balance {metrics['balance_loss']:.3f}"]


def _pace(metrics: Mapping[str, Any], seconds_left: float | None) -> Iterator[str]:
    if "all_tokens" in metrics:  # A resume may report a line that an earlier release logged.
        yield f"epoch {metrics['epoch']:.2f}"
        yield f"{metrics['all_tokens'] / metrics['seconds']:,.0f} tokens/s"
        yield f"MFU {metrics['mfu']:.1%}"
    if seconds_left:
        yield f"{datetime.timedelta(seconds=round(min(seconds_left, 1e12)))} left"


def _number(value: float | None) -> str:
    if value is None:
        return "none"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4f}" if not value or 1e-3 <= abs(value) < 1e4 else f"{value:.4g}"
