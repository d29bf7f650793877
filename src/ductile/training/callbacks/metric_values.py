"""The numbers, texts and samples in a line of the metrics, to which a callback may have added any JSON data."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

_NOT_VALUES = ("step", "initial", "expert_load")


def numbers_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the logged numbers. One inside a mapping is named `outer/inner`."""
    return {
        name: float(value)
        for name, value in _leaves(metrics)
        if isinstance(value, float) or (isinstance(value, int) and abs(value) < sys.float_info.max)
    }


def scalars_of(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the numbers to draw: the logged ones, and the rates that follow from them."""
    scalars = numbers_in(metrics)
    for name in ("tokens", "all_tokens"):
        if scalars.get("seconds") and name in scalars:
            scalars[f"{name}_per_second"] = scalars[name] / scalars["seconds"]
    if loads := [counts for counts in metrics.get("expert_load", {}).values() if sum(counts)]:
        scalars["busiest_expert"] = max(max(counts) * len(counts) / sum(counts) for counts in loads)
    return scalars


def texts_in(metrics: Mapping[str, Any]) -> dict[str, str]:
    return {name: value for name, value in _leaves(metrics) if isinstance(value, str)}


def samples_in(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return each prompt with its answer."""
    samples = metrics.get("samples")
    return [
        (str(sample.get("prompt", "")), str(sample["answer"]))
        for sample in (samples if isinstance(samples, list) else ())
        if isinstance(sample, dict) and "answer" in sample
    ]


def _leaves(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if (name := f"{prefix}{key}") not in _NOT_VALUES:
            yield from _leaves(value, f"{name}/") if isinstance(value, dict) else [(name, value)]
