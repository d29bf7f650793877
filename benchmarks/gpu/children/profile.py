"""Profile one step of a recipe on one rank: `python -m benchmarks.gpu.children.profile RECIPE [key=value]...`."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import ductile
from benchmarks.gpu.findings import note
from benchmarks.gpu.jobs import WARM_UP_STEPS
from ductile.launch.worker import quieten_libraries, train
from ductile.recipe.parser import read_recipe
from ductile.training.callbacks.reporter import Reporter
from ductile.training.job import Request

_MOST_ROWS, _NAME_CHARACTERS = 40, 160


class _Enough(BaseException):
    """Leaves the trainer before it saves."""


class _Profiler(Reporter):
    """After the warm-up come a step with no profiler, one that traces the device, and one that traces the host."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._seconds, self._trace = device, math.nan, tracer(device)

    def warn(self, line: str) -> None:
        print(line)

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        stage = metrics["step"] - WARM_UP_STEPS
        if stage == 1:
            self._seconds = metrics["seconds"]
            note(step_ms=1000 * self._seconds, update_ms=1000 * metrics["update_seconds"])
            self._trace.start()
        elif stage == 2:
            self._trace.stop()
            note(**self._device_time())
            self._trace = tracer(torch.device("cpu"))
            self._trace.start()
        elif stage == 3:
            self._trace.stop()
            note(host=slowest((event.name, event.self_cpu_time_total) for event in self._trace.events()))
            raise _Enough

    def _device_time(self) -> dict[str, Any]:
        """Tracing slows the host and hardly the kernels, so the idle share is that of the step before."""
        events = kernels_of(self._trace, self._device)
        busy = covered((event.time_range.start, event.time_range.end) for event in events) / 1e6
        kernels = slowest((event.name, event.time_range.elapsed_us()) for event in events)
        return {"launches": len(events), "idle_share": max(0.0, 1 - busy / self._seconds), "kernels": kernels}


def tracer(device: torch.device) -> profile:
    return profile(activities=[ProfilerActivity.CPU if device.type == "cpu" else ProfilerActivity.CUDA])


def kernels_of(trace: profile, device: torch.device) -> list[Any]:
    """Return the trace's kernels, copies and fills. In a rehearsal, torch's outermost operators stand in for them."""
    if device.type == "cpu":
        return [event for event in trace.events() if not event.cpu_parent]
    if kernels := [e for e in trace.events() if e.device_type == DeviceType.CUDA and not e.is_user_annotation]:
        return kernels
    raise RuntimeError("the profiler saw no kernels. Is CUPTI allowed on this host?")


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """Return the length of the spans' union, since kernels on different streams overlap."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total, reached = total + max(0.0, end - max(start, reached)), max(reached, end)
    return total


def slowest(calls: Iterable[tuple[str, float]]) -> list[dict[str, Any]]:
    """Total the calls, each a name and its microseconds, and return the names that took longest."""
    times = defaultdict(list)
    for name, taken in calls:
        times[name].append(taken)
    total = sum(map(sum, times.values()))
    return [
        {
            "name": name[:_NAME_CHARACTERS],
            "calls": len(each),
            "ms": round(sum(each) / 1000, 3),
            "share": sum(each) / total,
        }
        for name, each in sorted(times.items(), key=lambda item: -sum(item[1]))[:_MOST_ROWS]
    ]


def main(path: str, *overrides: str) -> None:
    quieten_libraries()
    recipe = read_recipe(Path(path), [*overrides, "logging.every_steps=1", f"steps={WARM_UP_STEPS + 4}"])
    with ductile.start(recipe.device) as group:
        try:
            train(Request(recipe), group, _Profiler(group.device))
        except _Enough:
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
