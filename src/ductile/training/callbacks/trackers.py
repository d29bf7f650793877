"""Sending a run's metrics to TensorBoard and to Weights & Biases. `metrics.jsonl` is the record; these are copies."""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import xxhash

from ductile.data.source import one_line
from ductile.errors import InputError
from ductile.recipe.keys import Recipe
from ductile.redaction import redact
from ductile.run.journal import read_starts
from ductile.training.callbacks.reporter import Reporter


class _Tracker(Protocol):
    def log(self, step: int, scalars: dict[str, float]) -> None: ...
    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, recipe: Recipe, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A killed job may have logged steps that are now done again.
        self._writer = SummaryWriter(os.path.expanduser(recipe.logging.tensorboard or ""), purge_step=step + 1)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, recipe: Recipe, step: int) -> None:
        import wandb

        sys.argv[:] = map(redact, sys.argv)  # W&B records the command line
        # Every job of a run continues one W&B run, which is named by the first start.
        identity = xxhash.xxh3_64_hexdigest(repr(read_starts(recipe.output)[:1]).encode())
        self._run = wandb.init(
            project=recipe.logging.wandb,
            id=identity,
            name=recipe.output,
            resume="allow",
            config=recipe.shown(),
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._run.define_metric("*", step_metric="step")  # W&B's own step cannot go back, as a resume may

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def close(self) -> None:
        self._run.finish()


# By the key in `logging`, which is also the name of the package and of the extra.
_TRACKERS: dict[str, Callable[[Recipe, int], _Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


def check_trackers(recipe: Recipe) -> None:
    for name in _asked(recipe):
        # W&B leaves a folder of its own name in the working directory, which is no package.
        if not getattr(importlib.util.find_spec(name), "origin", None):
            raise InputError(f"logging.{name} needs the `{name}` package: install Ductile's extra of that name")


def with_trackers(reporter: Reporter, recipe: Recipe) -> Reporter:
    return _Tracking(reporter, recipe) if _asked(recipe) else reporter


def scalars_of(metrics: Mapping[str, Any]) -> dict[str, float]:
    """A line of the metrics as numbers to draw."""
    scalars = {key: float(value) for key, value in metrics.items() if isinstance(value, int | float) and key != "step"}
    if scalars.get("seconds") and "tokens" in scalars:
        scalars["tokens_per_second"] = scalars["tokens"] / scalars["seconds"]
    if loads := [counts for counts in metrics.get("expert_load", {}).values() if sum(counts)]:
        scalars["busiest_expert"] = max(max(counts) * len(counts) / sum(counts) for counts in loads)
    return scalars


def _asked(recipe: Recipe) -> list[str]:
    return [name for name in _TRACKERS if getattr(recipe.logging, name)]


class _Tracking(Reporter):
    """Trackers open when training begins, so a refused job leaves no trace in them."""

    def __init__(self, inner: Reporter, recipe: Recipe) -> None:
        self._inner, self._recipe, self._unopened = inner, recipe, _asked(recipe)
        self._trackers: dict[str, _Tracker] = {}

    def say(self, line: str) -> None:
        self._inner.say(line)

    def warn(self, line: str) -> None:
        self._inner.warn(line)

    def watch(self, label: str) -> Any:
        return self._inner.watch(label)

    def progress(self, steps_done: float, steps: int) -> None:
        while self._unopened:
            with self._surviving(name := self._unopened.pop()):
                self._trackers[name] = _TRACKERS[name](self._recipe, int(steps_done))
        self._inner.progress(steps_done, steps)

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        for name, tracker in [*self._trackers.items()]:
            with self._surviving(name):
                tracker.log(metrics["step"], scalars_of(metrics))
        self._inner.step(metrics, steps)

    def close(self, exit_code: int = 0) -> None:
        for name, tracker in [*self._trackers.items()]:
            with self._surviving(name):
                tracker.close()
        self._inner.close(exit_code)

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        """Only rank 0 is here, and a service that is down must not cost the others their work."""
        try:
            yield
        except Exception as error:
            self._trackers.pop(name, None)
            self.say(f"logging.{name} failed, and the run goes on without it: {one_line(error)}")
